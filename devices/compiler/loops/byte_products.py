"""The nests of the precision int8, which multiplies rounded activations by a quantized weight's own integers.

    round_groups  float32 [..., terms] to int32 [..., terms / GROUP, RECORD]: a record for each group of activations.
    dot_groups    Records [rows..., groups..., RECORD] and a weight's words, to float32 [rows..., outputs].

A record is a signed byte for each activation, and then four words with which a product finishes the group. Its sum
begins at START, so that the sum's bits, read as a float, are that sum plus a constant. Times SCALE and plus BIAS, that
float is the sum in the activations' own units. TOTAL is the activations' sum, for weights that are not centred on 0.
For weights with a scale for each half of a group, START is that of the first half, and TOTAL that of the second.
`round_groups` in emit/c.inc writes records.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tfl.devices.compiler.loops import expr as x
from tfl.devices.compiler.loops.expr import Expr
from tfl.devices.compiler.loops.index import ZERO, Index, Var, flatten, is_long, joint
from tfl.devices.compiler.loops.nests import Home, Nest, Product, Store
from tfl.engine.program.dtypes import FLOAT32, INT32
from tfl.engine.program.ir import Instr, Tensor
from tfl.engine.program.storage_formats import GROUP, LANES

WORDS = GROUP // 4
START, SCALE, BIAS, TOTAL = range(WORDS, WORDS + 4)
RECORD = WORDS + 4

_Value = Callable[[Tensor, tuple[Index, ...]], Expr]


def rounding_nest(instr: Instr, homes: Sequence[Home], value: _Value) -> Nest:
    """Its one store has each activation as its value, and the row's first record as its place."""
    (home,), (source,) = homes, instr.inputs
    axes = [Var(size) for size in source.shape]
    at = tuple(axis.index for axis in axes)
    rounded = x.make("rounded", INT32, [value(source, at)], (instr.attrs["for_nibbles"], instr.attrs["in_halves"]))
    store = Store(home.region, home.at((*at[:-1], ZERO, ZERO)), rounded)
    return Nest([axis for axis in axes if is_long(axis.size)], [store])


def groups_product(instr: Instr, nest: Nest, at: Sequence[Index], value: _Value) -> Expr:
    """Gives the nest its product, whose terms are whole groups: a record's first word, and the column's first word."""
    (records, words), (*rows, column) = instr.inputs, at
    inner = [Var(size) for size in records.shape[len(rows) : -1]]
    record = value(records, (*rows, *(var.index for var in inner), ZERO))
    merged, values = x.merge_axes(inner, [*x.indices_in([record]), joint(inner)])
    first_word = value(words, (column // LANES, ZERO, ZERO, column % LANES))
    codes = x.make("codes", INT32, [first_word], instr.attrs["format"])
    nest.product = Product(x.substitute([record], values)[0], codes, merged)
    return x.make("accumulator", FLOAT32, index=flatten(at, instr.output.shape))
