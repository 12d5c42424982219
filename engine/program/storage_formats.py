"""The formats in which a large weight can be stored in fewer bits, while products compute in float32.

A weight is seen as a matrix [outputs, inner], and stored as 32-bit words [panels, blocks, rows, LANES]. A panel is
LANES outputs, and a block is BLOCK of their inner positions. Each word packs neighbouring weights of one output, the
first in its lowest bits. So a product reads memory straight through, a vector's lanes are outputs, and no sum crosses
lanes. An integer format has one more row in each block, which holds the scales of its two groups as bfloat16.
The formats of GGUF files have blocks of their own, which `ggml_blocks.py` describes. Nothing is rounded to those.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program import ggml_blocks as ggml
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape, ceil_div
from tfl.engine.program.dtypes import FLOAT32, INT32, UINT32, Array, dtype_called
from tfl.engine.program.ggml_blocks import Blocks
from tfl.engine.program.ir import Tensor, emit
from tfl.engine.program.registry import Kind, Primitive, any_types
from tfl.graphio.data.tensors.floats import float_limits

LANES = 16  # The widest vector.
GROUP = ggml.GROUP  # Weights that share a scale.
BLOCK = 2 * GROUP


class Format(NamedTuple):
    bits: int
    limit: float = 0  # It takes only weights that are smaller than this.
    many: int = 8  # Of a group's weights, far more than the format rounds to 0 in a trained model.
    # For integers: where a group's largest weight may land, in steps. The one that gives the least error is taken.
    reaches: tuple[float, ...] = ()
    ggml: Blocks | None = None

    @property
    def is_scaled(self) -> bool:
        return bool(self.reaches or self.ggml)

    @property
    def block(self) -> int:
        return self.ggml.weights if self.ggml else BLOCK

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def rows(self) -> int:
        return self.block * self.bits // 32 + (self.ggml.scale_rows if self.ggml else self.is_scaled)


_MASK = 20  # Trained weights are smaller. A mask, or data in its own units, would round its neighbours coarsely.
FORMATS = {
    # There is one more integer below 0 than above, so the largest weight goes to that side.
    "int8": Format(8, _MASK, reaches=(-128, -127, -126, -125, -124)),
    "int4": Format(4, _MASK, many=28, reaches=(-8, -7, -7.5, -8.5, -9)),
    "bfloat16": Format(16, 3.38e38),
    "float16": Format(16, 65504),
    "Q8_0": Format(8, ggml=ggml.Q8_0),
    "Q4_0": Format(4, ggml=ggml.Q4_0),
    "Q5_0": Format(5, ggml=ggml.Q5_0),
    "Q4_K": Format(4, ggml=ggml.Q4_K),
    "Q5_K": Format(5, ggml=ggml.Q5_K),
    "Q6_K": Format(6, ggml=ggml.Q6_K),
}
QUANTIZED_TO = [name for name, format in FORMATS.items() if not format.ggml]
MOST_SPOILED = 0.01
_SAMPLE, _FEW_VALUES = 4096, 16


class Encoding(NamedTuple):
    """How one weight is stored. Its axes before `split` are one side of the matrix, and the others the other."""

    format: str
    shape: Shape
    split: int
    inner_first: bool
    # Its second axis is stored after the later ones. PyTorch's filters then have groups of one pixel's channels.
    channels_last: bool = False

    @property
    def sides(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])

    @property
    def matrix_shape(self) -> tuple[int, int]:
        first, second = self.sides
        return (second, first) if self.inner_first else (first, second)

    @property
    def stored_shape(self) -> Shape:
        (outputs, inner), format = self.matrix_shape, FORMATS[self.format]
        return ceil_div(outputs, LANES), ceil_div(inner, format.block), format.rows, LANES

    @property
    def nbytes(self) -> int:
        return 4 * math.prod(self.stored_shape)

    def matrix_of(self, weight: Array) -> Array:
        weight = np.moveaxis(weight, 1, -1) if self.channels_last else weight
        return weight.reshape(self.sides).T if self.inner_first else weight.reshape(self.sides)

    def decoded(self, words: Tensor) -> Tensor:
        """The weight again, as float32."""
        matrix = emit("decode", (words,), FLOAT32, self.matrix_shape, format=self.format)
        if self.channels_last:
            return p.move_axis(p.reshape(matrix, (self.shape[0], *self.shape[2:], self.shape[1])), -1, 1)
        return p.reshape(p.matrix_transpose(matrix) if self.inner_first else matrix, self.shape)


def spoiled_share(matrix: Array, name: str) -> float:
    """The share of the groups that would have many of their weights rounded to 0. It is infinite if the matrix holds
    what the format must not round at all. A weight whose share is above MOST_SPOILED stays as it is."""
    if matrix.dtype.name == name:
        return 0
    format, sizes = FORMATS[name], np.abs(_padded(matrix, 1, GROUP).astype(FLOAT32)).reshape(-1, GROUP).T.copy()
    largest = sizes.max(axis=0)
    if not largest.max() < format.limit:
        return math.inf
    least = largest / 2**format.bits if format.is_scaled else float_limits(dtype_called(name)).tiny / 64
    return float(np.mean(((sizes > 0) & (sizes < least)).sum(axis=0) >= format.many))


def is_discrete(weight: Array, name: str) -> bool:
    """Whether it is a mask or a table of codes, whose few or whole values the format would not keep exactly."""
    if weight.dtype.name == name:
        return False
    places = np.random.default_rng(0).integers(0, weight.size, _SAMPLE)
    values = np.unique(weight[np.unravel_index(places, weight.shape)].astype(FLOAT32))
    if len(values) <= _FEW_VALUES:  # The sample may have missed a mask's rare value.
        values = np.unique(weight.astype(FLOAT32))
    is_kept = not FORMATS[name].is_scaled and np.array_equal(as_half(values, name), values)
    return not is_kept and len(values) > 1 and (len(values) <= _FEW_VALUES or np.array_equal(values, np.rint(values)))


def quantized(matrix: Array, name: str) -> tuple[Array, Array]:
    """int8 codes [outputs, groups, GROUP] and float32 scales [outputs, groups, 1], whose products are near `matrix`.

    The last group is filled up with zeros.
    """
    bits, reaches = FORMATS[name].bits, FORMATS[name].reaches
    groups = _padded(matrix, 1, GROUP).astype(FLOAT32).reshape(len(matrix), -1, GROUP)
    groups = np.ascontiguousarray(np.moveaxis(groups, -1, 0))  # numpy is slow along a short last axis.
    lowest, highest = groups.min(axis=0), groups.max(axis=0)
    largest = np.where(-lowest > highest, lowest, highest)

    def codes_for(scales: Array) -> Array:
        codes = groups / np.where(scales == 0, 1, scales)
        return np.asarray(np.clip(np.rint(codes, out=codes), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, out=codes))

    scales, unit = largest / np.float32(reaches[0]), np.where(largest == 0, 1, largest)
    shares, best = groups / unit, np.zeros_like(largest)  # As shares of the largest, their squares cannot overflow.
    for reach in reaches:
        codes = codes_for(largest / np.float32(reach))
        # With these codes, least squares gives the scale, and how much of the group's squares it explains.
        overlap, norm = np.einsum("gij,gij->ij", codes, shares), np.einsum("gij,gij->ij", codes, codes)
        fitted = overlap / np.maximum(norm, 1)
        scales = np.where(fitted * overlap > best, fitted * unit, scales)
        best = np.maximum(best, fitted * overlap)
    scales = scales.astype(dtype_called("bfloat16")).astype(FLOAT32)
    return np.moveaxis(codes_for(scales).astype(np.int8), 0, -1), scales[..., None]


def _padded(matrix: Array, outputs: int, inner: int) -> Array:
    """To a multiple of each."""
    padding = [(0, -len(matrix) % outputs), (0, -matrix.shape[1] % inner)]
    return np.pad(matrix, padding) if any(after for _, after in padding) else matrix


def as_half(matrix: Array, name: str) -> Array:
    return matrix if matrix.dtype.name == name else matrix.astype(FLOAT32).astype(dtype_called(name))


def _words(fields: Array, blocks: int) -> Array:
    """[outputs, blocks, rows], from an output's fields in order."""
    return np.ascontiguousarray(fields).reshape(len(fields), blocks, -1).view(INT32)


def encode(matrix: Array, name: str) -> Array:
    matrix = _padded(matrix, LANES, BLOCK)
    blocks = matrix.shape[1] // BLOCK
    if FORMATS[name].is_scaled:
        codes, scales = quantized(matrix, name)
        fields: Any = codes if FORMATS[name].bits == 8 else (codes[..., ::2] & 15) | (codes[..., 1::2] << 4)
        words = np.concatenate([_words(fields, blocks), _words(scales.astype(dtype_called("bfloat16")), blocks)], -1)
    else:
        words = _words(as_half(matrix, name), blocks)
    return np.ascontiguousarray(np.moveaxis(words.reshape(-1, LANES, blocks, FORMATS[name].rows), 1, -1))


def move_into(words: Array, stored: Array, name: str) -> None:
    """Fills `words` with the bits of a matrix that is in the format already: 16-bit floats, or the bytes of blocks."""
    (panels, count, rows, _), blocks = words.shape, FORMATS[name].ggml
    if blocks is None:
        fields = np.ascontiguousarray(_padded(stored, LANES, BLOCK)).view(INT32)
        words.reshape(panels, -1, LANES)[...] = fields.reshape(panels, LANES, -1).transpose(0, 2, 1)
        return
    data = _padded(stored, LANES, blocks.nbytes).reshape(-1, blocks.nbytes)
    given = np.ascontiguousarray(_padded(data, 1, 4)).view(UINT32).reshape(panels, LANES, count, -1)
    scales, *planes = blocks.parts(given.transpose(3, 0, 2, 1).copy().reshape(given.shape[-1], -1))
    line = np.dtype((np.void, 4 * LANES))  # numpy is slow along a short last axis.
    lines = words.view(line).reshape(-1, rows).T
    lines[: len(scales)], groups = (
        scales.view(line),
        lines[len(scales) :].reshape(blocks.weights // GROUP, -1, panels * count),
    )
    for first, plane in zip((0, 4), planes, strict=False):
        own = plane.view(line).reshape(len(groups), -1, panels * count)
        groups[:, first : first + own.shape[1]] = own


def decode(words: Array, name: str, shape: Shape) -> Array:
    if blocks := FORMATS[name].ggml:
        rows = words.transpose(2, 0, 3, 1).reshape(words.shape[2], -1).view(UINT32)
        return ggml.weights_of(rows, blocks, FORMATS[name].bits).reshape(len(words) * LANES, -1)[: shape[0], : shape[1]]
    words = np.ascontiguousarray(np.moveaxis(words, -1, 1)).reshape(-1, *words.shape[1:3])
    if FORMATS[name].is_scaled:
        codes, scales = words[..., :-1].view(np.int8), words[..., -1:].view(dtype_called("bfloat16"))
        codes = codes if FORMATS[name].bits == 8 else np.stack([codes << 4 >> 4, codes >> 4], -1)
        values = codes.reshape(*scales.shape, GROUP) * scales.astype(FLOAT32)[..., None]
    else:
        values = words.view(dtype_called(name)).astype(FLOAT32)
    return np.asarray(values.reshape(len(words), -1)[: shape[0], : shape[1]])


Primitive(
    "decode",
    Kind.COPY,
    {"format": str},
    reference=lambda out, words, format: decode(words, format, out.shape),
    types_fit=any_types,
    compiles=True,
    folds=False,  # That would store the weight wide again.
)
