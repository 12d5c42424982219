"""How an op refuses its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.program.dims import differ, format_shape
from tfl.engine.program.dtypes import Family, dtype_name
from tfl.engine.program.ir import Tensor
from tfl.graphio.data.tensors.floats import is_float, kind_of


class OpError(Exception):
    """A message that continues the op's name, such as "needs a matrix", and the tensors that it is about."""

    def __init__(self, message: str, *tensors: Tensor, help: str | None = None, code: str = "shape") -> None:
        super().__init__(message)
        self.message = message
        self.tensors = tensors
        self.help = help
        self.code = code

    def sentence(self, op: str) -> str:
        facts = [
            f"{tensor.origin.label if tensor.origin else 'an argument'} is "
            + (type_name(tensor) if self.code == "type" else format_shape(tensor.shape))
            for tensor in self.tensors
        ]
        return f"{op} {self.message}" + (f": {', '.join(facts)}" if facts else "")


def type_name(tensor: Tensor) -> str:
    if tensor.weak:
        return "a float" if is_float(tensor.dtype) else "an integer"
    return dtype_name(tensor.dtype)


def require(condition: bool, message: str, *tensors: Tensor, help: str | None = None) -> None:
    if not condition:
        raise OpError(message, *tensors, help=help, code="shape" if tensors else "argument")


def require_family(tensor: Tensor, family: Family) -> None:
    if kind_of(tensor.dtype) not in family.kinds:
        wanted = {"f": "float32", "i": "int32", "b": "bool"}.get(family.kinds[0])
        convertible = wanted and tensor.origin and tensor.dtype.kind != "T"
        help = f"convert it with cast({tensor.origin.label}, {wanted})" if convertible and tensor.origin else None
        raise OpError(f"needs {family.description}", tensor, help=help, code="type")


def require_rank(tensor: Tensor, rank: int, what: str) -> None:
    require(tensor.rank == rank, f"needs {what} to have rank {rank}", tensor)


def require_equal(a: int, b: int, what: str, *tensors: Tensor) -> None:
    require(not differ(a, b), f"needs {what} to agree", *tensors)


def normalize_axis(axis: int, tensor: Tensor, rank: int | None = None) -> int:
    rank = tensor.rank if rank is None else rank
    require(-rank <= axis < rank, f"has no axis {axis} to work on", tensor)
    return axis % rank


def normalize_axes(axes: Sequence[int] | None, tensor: Tensor) -> tuple[int, ...]:
    """Sorted and not negative. None stands for all."""
    if axes is None:
        return tuple(range(tensor.rank))
    result = sorted(normalize_axis(axis, tensor) for axis in axes)
    require(len(set(result)) == len(result), f"was given an axis twice in {list(axes)}", tensor)
    return tuple(result)
