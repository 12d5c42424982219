"""Variables, and what else a step knows about itself."""

from __future__ import annotations

from tfl.engine.ops.arguments import Raw, Sizes
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import format_shape, shapes_differ
from tfl.engine.program.dtypes import BOOL, FLOAT32, NUMBERS, DType
from tfl.engine.program.elementwise import adapt, same_type, settle, stop_gradient, typed
from tfl.engine.program.errors import require
from tfl.engine.program.ir import Tensor, constant
from tfl.graphio.data.tensors.floats import is_float

FAMILY = "State"


@op
def variable(
    initial_value: Tensor | None = None, trainable: bool = True, shape: Sizes | None = None, dtype: DType | None = None
) -> Variable:
    """A tensor that keeps its value from step to step. With only `shape` and `dtype`, it must be assigned or
    restored before it is read."""
    step = current_step()
    if initial_value is None:
        require(shape is not None, "needs an initial value, or a shape")
        like = Tensor(dtype or FLOAT32, tuple(shape or ()))
    else:
        like = initial_value = settle(initial_value) if dtype is None else adapt(initial_value, dtype)
        if shape is not None:
            like = initial_value = _fitted(initial_value, tuple(shape))
    return step.declare(step.node.name, like, initial_value, trainable and is_float(like.dtype))


def _fitted(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A scalar fills the shape; anything else must have it."""
    require(
        value.rank == 0 or not shapes_differ(value.shape, shape), f"needs a value of shape {format_shape(shape)}", value
    )
    return p.broadcast(value, shape)


def _write(ref: Variable, value: Tensor) -> Tensor:
    current_step().write({ref: value})
    return stop_gradient(value)


def _change(ref: Variable, value: Tensor) -> Tensor:
    value = same_type(ref.start, value)[1]
    require(
        not shapes_differ(ref.start.shape, value.shape) or value.rank == 0,
        "needs a value of the variable's shape",
        ref.start,
        value,
    )
    return p.broadcast(value, ref.start.shape)


@op
def assign(ref: Variable, value: Tensor) -> Tensor:
    """Writes `value` to a variable, and yields it."""
    return _write(ref, _change(ref, value))


@op
def assign_add(ref: Variable, value: Tensor) -> Tensor:
    """Adds `value` to a variable, and yields the sum."""
    return _write(ref, typed(current_step().read(ref), NUMBERS) + _change(ref, value))


@op
def assign_sub(ref: Variable, value: Tensor) -> Tensor:
    """Subtracts `value` from a variable, and yields the difference."""
    return _write(ref, current_step().read(ref) - _change(ref, value))


@op
def group(*inputs: Raw) -> None:
    """Runs all its inputs, and yields `null`."""


@op(adapts=True)
def global_step() -> Tensor:
    """The number of `run` or `train` steps completed. Like a literal, it takes the type of what it meets."""
    return current_step().number


@op
def training() -> Tensor:
    """True in a training step and under `--training`, except in a frozen scope."""
    step = current_step()
    return Tensor(BOOL, ()) if step.training is None else constant(step.training and not step.frozen(step.node.name))


@op
def collection(name: str) -> list[Tensor]:
    """The nodes tagged `collections=[name]`, in file order. `variables` and `trainable_variables` are built in."""
    raise AssertionError("collections are expanded while the graph is built")
