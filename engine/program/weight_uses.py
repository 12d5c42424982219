"""Finds the large weights of a Program, and makes it read them in a storage format."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tfl.engine.program.dtypes import FLOAT32, INT32, Array
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import Instr, Program, Tensor, bodies, constant, copy_instr, emit, replay, users_in
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.storage_formats import FORMATS, Encoding
from tfl.graphio.data.tensors.floats import is_float, is_half
from tfl.graphio.data.tensors.stored import Storage

# Elements. Smaller weights lie in a cache anyway, and are often the ones that a model is most sensitive to.
LEAST_QUANTIZED = 4096
_LEAST_KEPT_HALF = 2**16
# Of a model's usual weight. In 4 bits a smaller one would save little, and lose as much as a large one.
_MINOR = 0.2
_MOST_PADDING = 1.1  # Of a 16-bit weight that keeps its type.


class _Use(NamedTuple):
    inner: frozenset[int]  # The weight's axes that a product sums over. There are none where rows are looked up.
    has_channels_first: bool = False  # It is a convolution's filters, as [outputs, channels, taps...].


_Users = Mapping[Tensor, list[Instr]]


def _uses(x: Tensor, axes: Sequence[Collection[int]], users: _Users) -> Iterator[_Use]:
    """`x` is a view of a weight, and `axes` says which of the weight's axes each of its own stands for."""
    for instr in users[x]:
        position = instr.inputs.index(x)
        if instr.prim == "dot":
            *operands, result = instr.attrs["labels"]
            inner = [own for own, label in zip(axes, operands[position], strict=True) if label not in result]
            yield _Use(frozenset().union(*inner))
        elif instr.prim == "conv" and position == 1 and instr.attrs["sliding"].groups == 1:
            is_torch_like = [list(own) for own in axes] == [[axis] for axis in (*range(2, x.rank), 1, 0)]
            yield _Use(frozenset().union(*axes[:-1]), is_torch_like and min(x.shape[-2:]) > 1)
        elif instr.prim == "take" and position == 0:
            yield _Use(frozenset())
        elif instr.prim == "transpose":
            yield from _uses(instr.output, [axes[axis] for axis in instr.attrs["order"]], users)
        elif instr.prim == "cast" and instr.output.dtype == FLOAT32:
            yield from _uses(instr.output, axes, users)
        elif instr.prim == "reshape" and not is_open(instr.output.size):
            yield from _uses(instr.output, _reshaped_axes(x, instr.output, axes), users)
        elif x in instr.body_operands[instr.carried + instr.sliced :]:
            for body in bodies(instr):
                yield from _uses(body.inputs[instr.body_operands.index(x)], axes, users_in(body))


def _reshaped_axes(x: Tensor, result: Tensor, axes: Sequence[Collection[int]]) -> list[set[int]]:
    """A new axis stands for the old ones whose strides overlap its own."""

    def spans(tensor: Tensor) -> list[tuple[int, int]]:
        return [(math.prod(tensor.shape[i + 1 :]), math.prod(tensor.shape[i:])) for i in range(tensor.rank)]

    return [
        {a for own, (low, high) in zip(axes, spans(x), strict=True) if max(low, least) < min(high, most) for a in own}
        for least, most in spans(result)
    ]


def _encoding_for(weight: Tensor, uses: Sequence[_Use], format: str | None, stored: Storage | None) -> Encoding | None:
    """`stored` is how a float32 weight was restored, if that has fewer bits."""
    inner = next((use.inner for use in uses if use.inner), None)
    own = weight.dtype.name if is_half(weight.dtype) else stored.format if stored else None
    if format == "int4" and inner and not all(use.inner for use in uses):
        format = "int8"  # A table that is both a model's first layer and its last loses far more than the others.
    if stored and (given := FORMATS[stored.format]).ggml and (format is None or FORMATS[format].bits >= given.bits):
        return Encoding(stored.format, weight.shape, 1, stored.by_columns)
    if format is None or (own and "float" in format):  # Unasked, nothing may be lost.
        # A 16-bit table whose rows are only looked up is narrow as it is. Filters gain more from Winograd's method.
        if not own or weight.size < _LEAST_KEPT_HALF or (weight.rank > 2 if stored else not inner):
            return None
        format = own
    long = [axis for axis, size in enumerate(weight.shape) if size > 1]
    if not uses or len(long) < 2:
        return None
    inner = inner or frozenset(long[1:])
    split = next((axis for axis in long if (axis in inner) != (long[0] in inner)), long[-1])
    encoding = Encoding(format, weight.shape, split, long[0] in inner, uses[0].has_channels_first and split == 1)
    most = _MOST_PADDING * weight.nbytes if format == weight.dtype.name else weight.nbytes - 1
    return encoding if encoding.nbytes <= most else None


def choose_encodings(
    program: Program, steady: Collection[Tensor], format: str | None, stored: Mapping[Tensor, Storage] = {}
) -> dict[Tensor, Encoding]:
    """For the constants and the `steady` inputs. Without a `format`, only those get one that have 16 bits or are
    `stored` in fewer than their type has: their own."""
    constants = [instr.output for instr in program.instrs if instr.prim == "constant"]
    large = [
        x
        for x in (*steady, *constants)
        if is_float(x.dtype) and x.dtype.itemsize <= (4 if format or x in stored else 2) and x.size >= LEAST_QUANTIZED
    ]
    users = users_in(program) if large else {}
    uses = {x: list(_uses(x, [[i] for i in range(x.rank)], users)) for x in large if x not in program.outputs}
    multiplied = [x.size for x, own in uses.items() if own and all(use.inner for use in own)]
    usual = sum(size * size for size in multiplied) / max(sum(multiplied), 1)  # The size that most bytes lie in.
    found = {
        x: _encoding_for(x, own, "int8" if format == "int4" and x.size < _MINOR * usual else format, stored.get(x))
        for x, own in uses.items()
    }
    return {x: encoding for x, encoding in found.items() if encoding}


def with_encodings(
    program: Program, encodings: Mapping[Tensor, Encoding], constants: Mapping[Tensor, Array]
) -> Program:
    """The inputs among the `encodings` become words. For each constant among them, `constants` has its words."""
    inputs = [Tensor(INT32, encodings[x].stored_shape) if x in encodings else x.like() for x in program.inputs]
    stored = {new: old for old, new in zip(program.inputs, inputs, strict=True) if old in encodings}
    wide: dict[Tensor, Tensor] = {}  # What stands behind a 16-bit view of a weight, so that it is not rounded again.

    def narrowed(decoded: Tensor, like: Tensor) -> Tensor:
        wide[result := cast(decoded, like.dtype)] = decoded
        return result

    @functools.cache
    def decoded(x: Tensor) -> Tensor:
        """Just before its first use, so that numpy need not hold all the weights decoded at once."""
        return narrowed(encodings[stored[x]].decoded(x), stored[x]) if x in stored else x

    def rewrite(instr: Instr, operands: list[Tensor]) -> Sequence[Tensor]:
        result, operands = instr.output, list(map(decoded, operands))
        if result in constants:
            stored[words := constant(constants[result])] = result
            return [words]
        if operands and operands[0] in wide and is_half(operands[0].dtype):
            if instr.prim == "cast":
                return [cast(wide[operands[0]], result.dtype)]
            if instr.prim in ("transpose", "reshape", "take"):
                moved = emit(instr.prim, [wide[operands[0]], *operands[1:]], FLOAT32, result.shape, **instr.attrs)
                return [narrowed(moved, result)]
        return copy_instr(instr, operands)

    return Program(inputs, replay(program, inputs, rewrite))
