"""How an op's arguments are read, by the annotations on its parameters.

An argument arrives as a literal, a Tensor, a Variable or a list of those. Parameters that fix a shape (`int`,
`Ints`, ...) get numbers, computed from constants, shapes and feeds while the program is built. Those that are
sizes may also come from an earlier stage of the step: see `host_queries.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import numpy as np

from tfl.engine.ops.data_dependent_sizes import decided_integers, each
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape, is_negative, is_symbolic, shapes_differ
from tfl.engine.program.dtypes import DTYPE_NAMES, FLOAT64, INT64, STRING, UINT64, dtype_called
from tfl.engine.program.elementwise import literal, same_type
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Known, Tensor, ancestors, constant
from tfl.engine.program.open_sizes import is_open, typical
from tfl.engine.program.static_values import MOST_FOLDED, evaluate
from tfl.graphio.diagnostics import suggest
from tfl.graphio.limits import MAX_RANK

Ints = Sequence[int]  # One integer stands for a list of one.
# The data may decide the next four.
Lengths = Sequence[int]  # As `Ints`.
Sizes = Sequence[int]  # Likewise, and none is negative.
Size = int
Amounts = Any  # An integer, or nested lists of them.
Static = Any  # A number, a word or nested lists.
Dimensions = Sequence[Any]  # A placeholder's shape: sizes, names and nulls.
Tensors = Tensor | list[Tensor]
Raw = Any  # Left as it is.
Padding = Any  # SAME, VALID or [[before, after], ...].
PadMode = str
Direction = str
DataFormat = str
ResizeMethod = str
Coordinates = str
Rounding = str
Combiner = str
OptimizerName = str
Word = Any  # A word if it is no node.
_Converter = Callable[[Any, str], Any]


class Body(Protocol):
    """A block given to a control op."""

    def __call__(self, *arguments: Tensors) -> Tensors: ...

    def returns_list(self) -> bool: ...

    def check_again(self, shapes: Sequence[Shape]) -> None:
        """Tells a graph that is being checked that a loop's state has these shapes, rather than its initial ones."""


# Parameters of these kinds take one of a few words, in any letter case.
WORDS: dict[str, Collection[str]] = {
    "DType": DTYPE_NAMES,
    "Padding": ("SAME", "VALID"),
    "PadMode": ("CONSTANT", "REFLECT", "SYMMETRIC", "EDGE", "WRAP"),
    "Combiner": ("replace", "add", "multiply", "maximum", "minimum"),
    "Direction": ("ASCENDING", "DESCENDING"),
    "DataFormat": ("NHWC", "NCHW", "NWC", "NCW", "NDHWC", "NCDHW"),
    "ResizeMethod": ("bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"),
    "Coordinates": (
        *("half_pixel", "align_corners", "asymmetric"),
        *("pytorch_half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn"),
    ),
    "Rounding": ("half_up", "half_down", "floor", "ceil"),
    "OptimizerName": ("sgd", "momentum", "adagrad", "rmsprop", "adam", "adamw"),
}


def find_word(kind: str, text: str) -> str | None:
    return next((word for word in WORDS[kind] if word.lower() == text.lower()), None)


def to_tensor(value: Any, name: str = "an argument") -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):  # What `optimize` has folded.
        return constant(value)
    if isinstance(value, Variable):
        return current_step().read(value)
    if isinstance(value, list) and not is_data(value):
        return stack_tensors([to_tensor(item, name) for item in value], 0)
    return _data_tensor(value, name)


def stack_tensors(items: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = items = same_type(*items)
    for item in others:
        require(not shapes_differ(first.shape, item.shape), "needs the items of a list to have one shape", first, item)
    return p.concat([p.reshape(item, (*first.shape[:axis], 1, *first.shape[axis:])) for item in items], axis)


def is_data(value: list[Any]) -> bool:
    return all(is_data(item) if isinstance(item, list) else not isinstance(item, Tensor | Variable) for item in value)


def _data_tensor(value: Any, name: str) -> Tensor:
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return constant(np.array(value, FLOAT64 if type(value) is float else INT64), weak=True)
    shape, items = [], [value]
    while items and all(isinstance(item, list) for item in items):
        require(len({len(item) for item in items}) == 1, f"needs the rows of {name} to be equally long")
        shape.append(len(items[0]))
        items = [element for item in items for element in item]
    require(len(shape) <= MAX_RANK, f"makes a tensor past the limit of rank {MAX_RANK}")
    kinds = {type(item) for item in items}
    require(list not in kinds, f"needs the rows of {name} to be equally deep")
    if kinds in ({bool}, {str}):
        return constant(np.array(items, STRING if str in kinds else bool).reshape(shape))
    numbers = [item for item in items if not is_symbolic(item) and not is_open(item)]
    if not {type(item) for item in numbers} <= {int, float}:
        found = "a mixture of types" if len(kinds) > 1 else "null" if items[0] is None else "this"
        raise OpError(f"needs a tensor for {name}, not {found}", code="type")
    if len(numbers) < len(items):
        return literal(np.array(items, object).reshape(shape)) if float not in kinds else _unknown_floats(value)
    least, most = (min(items), max(items)) if kinds == {int} else (0, 0)
    dtype = FLOAT64 if kinds != {int} else UINT64 if most >= 2**63 else INT64
    if (
        most >= 2**64
        or least < (0 if dtype == UINT64 else -(2**63))
        or any(type(x) is int and abs(x) > 1e308 for x in items)
    ):
        raise OpError("was given an integer too large for any type", help="write it as a float", code="type")
    return constant(np.array(items, dtype).reshape(shape), weak=True)


def _unknown_floats(value: list[Any]) -> Tensor:
    return stack_tensors([to_tensor(item) for item in value], 0)


def to_tensor_list(value: Any, name: str) -> list[Tensor]:
    if isinstance(value, list):
        return [to_tensor(item, name) for item in value]
    raise OpError(f"needs a list of tensors for {name}", help="write them in brackets, as [a, b]", code="argument")


def to_tensors(value: Any, name: str) -> Tensors:
    return to_tensor_list(value, name) if isinstance(value, list) and not is_data(value) else to_tensor(value, name)


def to_static(value: Any, name: str) -> Any:
    if isinstance(value, list):
        _require_few(value, name)
        return [to_static(item, name) for item in value]
    if not isinstance(value, Tensor | Variable):
        return value
    array = evaluate(tensor := to_tensor(value))
    if array is None and tensor.known != Known.WHEN_RUN:
        _require_foldable(tensor, name)
    if array is None:
        help = "it may depend on constants, shapes and feeds, but not on variables, randomness, the step or a loop"
        raise OpError(f"needs to know {name} before the step runs", help=help, code="argument")
    return array.tolist()


def _require_few(items: list[Any], name: str) -> None:
    sizes = [item.size for item in items if isinstance(item, Tensor)]
    fits = sum(typical(size) for size in sizes if not is_symbolic(size)) <= MOST_FOLDED
    require(fits, f"takes {name} from a list past the limit of {MOST_FOLDED:,} elements, too large to fold")


def _require_foldable(tensor: Tensor, name: str) -> None:
    fits = all(typical(instr.output.size) <= MOST_FOLDED for instr in ancestors([tensor]))
    require(fits, f"takes {name} from a constant past the limit of {MOST_FOLDED:,} elements, too large to fold")


def to_amounts(value: Any, name: str) -> Any:
    """As `to_static`, but integers may be ones that the data decides."""
    if isinstance(value, list):
        _require_few(value, name)
        return each(lambda item: to_amounts(item, name), value)
    if not isinstance(value, Tensor | Variable) or (tensor := to_tensor(value)).dtype.kind not in "iu":
        return to_static(value, name)
    if tensor.known == Known.ALWAYS and evaluate(tensor) is None:
        _require_foldable(tensor, name)
    return decided_integers(tensor).tolist()


def _wrong(name: str, expected: str, value: Any) -> OpError:
    shown = {None: "null", True: "true", False: "false"}[value] if value is None or type(value) is bool else value
    return OpError(f"needs {expected} for {name}, not {str(shown)[:60]}", code="argument")


def to_int(value: Any, name: str) -> Any:
    value = to_static(value, name)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not is_symbolic(value) and not is_open(value) and (type(value) is not int or abs(value) >= 2**63):
        raise _wrong(name, "an integer", value)
    return value


def to_length(value: Any, name: str) -> Any:
    return to_int(to_amounts(value, name), name)


def to_size(value: Any, name: str) -> Any:
    size = to_length(value, name)
    if is_negative(size):
        raise _wrong(name, "a size of 0 or more", size)
    return size


def _listed(convert: _Converter, read: _Converter = to_static) -> _Converter:
    def convert_all(value: Any, name: str) -> tuple[Any, ...]:
        value = read(value, name)
        return tuple(convert(item, name) for item in (value if isinstance(value, list) else [value]))

    return convert_all


def _instance(expected: str, *types: type) -> _Converter:
    def convert(value: Any, name: str) -> Any:
        value = to_static(value, name)
        if type(value) not in types and not (float in types and (is_symbolic(value) or is_open(value))):
            raise _wrong(name, expected, value)
        return types[0](value)

    return convert


def _word(kind: str) -> _Converter:
    def convert(value: Any, name: str) -> Any:
        value = to_static(value, name)
        if kind == "Padding" and isinstance(value, list):
            return value
        word = find_word(kind, value) if isinstance(value, str) else None
        if word is None:
            raise OpError(f"has no {name} called {value}", help=suggest(str(value), WORDS[kind]), code="argument")
        return dtype_called(word) if kind == "DType" else word

    return convert


def _variable(value: Any, name: str) -> Variable:
    if not isinstance(value, Variable):
        label = value.origin.label if isinstance(value, Tensor) and value.origin else "this"
        raise OpError(f"needs a variable, and {label} is not one", help="declare it with variable(...)", code="type")
    return value


CONVERTERS: dict[str, _Converter] = {
    **dict.fromkeys(("Tensor", "Operand"), to_tensor),
    **dict.fromkeys(("Raw", "Body"), lambda value, name: value),
    **dict.fromkeys(("Static", "Word"), to_static),
    **{kind: _word(kind) for kind in WORDS},
    "list[Tensor]": to_tensor_list,
    "Tensors": to_tensors,
    "Variable": _variable,
    "int": to_int,
    "Size": to_size,
    "Amounts": to_amounts,
    "Ints": _listed(to_int),
    "Lengths": _listed(to_int, to_amounts),
    "Sizes": _listed(to_size, to_amounts),
    "Dimensions": _listed(lambda item, name: item if item is None or isinstance(item, str) else to_size(item, name)),
    "float": _instance("a number", float, int),
    "bool": _instance("true or false", bool),
    "str": _instance("text", str),
}
