"""Ops that reach past one batch: to the whole data set, and to what was learnt from it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfl.engine.ops.arguments import Static
from tfl.engine.ops.indexing import gather
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import dims
from tfl.engine.program.checks import fail_if
from tfl.engine.program.dtypes import BOOL, INT32, INT64, NUMBERS, STRING
from tfl.engine.program.elementwise import cast, not_equal, same_type, typed
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Known, Tensor, ancestors, constant, emit
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.syntax.classes import COLUMN_NAMES

FAMILY = "Data sets"
_MADE_UP_CLASSES = list("abcdefgh")  # As many as a made-up dimension has elements.


@op
def concat_batches(input: Tensor) -> Tensor:
    """The same value. In a metric, or for `learnt`, its values in all the batches, joined along the first axis."""
    require(input.rank > 0, "needs a tensor whose first axis is the batch", input)
    return input


@op
def sum_batches(input: Tensor) -> Tensor:
    """The same value. In a metric, or for `learnt`, the sum of its values in all the batches."""
    return typed(input, NUMBERS)


@op(type_of="value")
def learnt(ref: Variable, value: Tensor) -> Tensor:
    """The variable's value. Unless it is restored, `train` first sets it to `value`, computed over the training
    examples through `sum_batches` or `concat_batches`."""
    value = same_type(ref.start, value)[1]
    require(not dims.shapes_differ(ref.start.shape, value.shape), "needs a value of the variable's shape", value)
    return current_step().read(ref)


def _class_lists(label: Tensor, column: int | None) -> list[list[str]]:
    """Empty until training has read the data."""
    lists = current_step().classes.get(_name(label), {})
    found = [names for key, names in lists.items() if key != COLUMN_NAMES and column in (None, int(key))]
    if not found and current_step().training is not None:
        if current_step().makes_up_classes:
            return [_MADE_UP_CLASSES]
        help = f"--restore the run that was trained on it, or list them under classes: {_name(label)}:"
        raise OpError(f"finds no class list for {_name(label)}", help=help, code="classes")
    return found


def _name(label: Tensor) -> str:
    is_placeholder = getattr(getattr(label.origin, "op", None), "name", None) == "placeholder"
    require(is_placeholder, "needs the placeholder whose data has the classes", label)
    return label.origin.name if label.origin else ""


class _Floats:
    def __contains__(self, tensor: Any) -> bool:
        return is_float(tensor.dtype)


def _chosen_from(index: Tensor) -> list[Tensor]:
    """The floats that were compared to choose it. None if the graph looks out for NaN itself."""
    instrs = ancestors([index], _Floats())
    if any(getattr(getattr(instr.origin, "op", None), "name", None) in ("is_nan", "is_finite") for instr in instrs):
        return []
    compared = dict.fromkeys(x for instr in instrs for x in instr.inputs if is_float(x.dtype))
    return [x for x in compared if x.known != Known.ALWAYS]


@op(type_of="label")
def class_name(index: Tensor, label: Tensor | None = None, column: int = 0, names: Static = None) -> Tensor:
    """The name of class `index` of the placeholder `label`, which need not be fed, or else in the list `names`. The
    step fails if the class was chosen from NaN."""
    require((label is None) != (names is None), "needs either a placeholder or a list of names")
    require(names is None or isinstance(names, list), "needs names to be a list")
    index = cast(index, INT32) if index.dtype == BOOL else index
    require(index.dtype.kind in "iu", "needs class numbers", index, help="take the argmax of the scores")
    for scores in _chosen_from(index):
        fail_if(not_equal(scores, scores), "its scores hold NaN, so there is no class to name", code="not-finite")
    if found := [names] if label is None else _class_lists(label, column):
        table = np.array(found[0], STRING) if current_step().has_strings else np.arange(len(found[0]), dtype=INT32)
        return gather(constant(table), index)
    return emit("unknown", [index], STRING, index.shape)


@op(adapts=True, type_of="label")
def class_number(label: Tensor, name: Static) -> Tensor:
    """The number of the class `name` in the list of the placeholder `label`, which need not be fed."""
    if not (found := _class_lists(label, 0)):
        return emit("unknown", [], INT64, ())
    require(str(name) in found[0], f"finds no class {name} in the list of {_name(label)}")
    return constant(np.array(found[0].index(str(name))), INT64, weak=True)


@op(adapts=True, type_of="label")
def class_count(label: Tensor, column: int | None = None) -> Tensor:
    """How many classes or words the placeholder `label` has. Of several columns, the largest count."""
    counts = map(len, _class_lists(label, column))
    unknown = dims.symbol(f"class_count({_name(label)}{'' if column is None else f', {column}'})")
    return constant(np.array(max(counts, default=unknown)), INT64, weak=True)
