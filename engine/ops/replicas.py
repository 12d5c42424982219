"""Means over the ranks of a data-parallel step, each of which computes on its own share of the batch."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program import primitives as p
from tfl.engine.program.calls import HOST, Callee, call, callee_of
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, Array
from tfl.engine.program.elementwise import cast, equal, select
from tfl.engine.program.ir import Tensor, ancestors, on_behalf_of
from tfl.engine.program.world import World
from tfl.graphio.data.tensors.floats import is_float

_BUCKET_ELEMENTS = 2**22
_ALIGNMENT = 16  # Elements, so that each tensor in a bucket starts a cache line.
# The sizes of the variables whose update the ranks share. A smaller one does not repay its two messages, and a larger
# one would not fit a message of an MPI before version 4.
_SHARED_SIZES = range(2**18, 2**28)
_PART = re.compile(r"(.+)/part of \[([\d, ]+)\]")


class Whole(NamedTuple):
    name: str
    shape: tuple[int, ...]


def part_name(name: str, shape: Sequence[int]) -> str:
    """For one rank's part of a variable."""
    return f"{name}/part of {list(shape)}"


def whole_of(name: str) -> Whole | None:
    match = _PART.fullmatch(name)
    return Whole(match[1], tuple(map(int, match[2].split(",")))) if match else None


def part_length(size: int, world: World) -> int:
    return ceil_div(size, world.size)


class Replicas:
    def __init__(self, world: World, weight: Tensor) -> None:
        """`weight` is this rank's part of the batch, from 0 to 1."""
        self.world, self.weight = world, weight
        self._last: list[Tensor] = []

    def means(self, tensors: Sequence[Tensor], are_results: bool = False) -> list[Tensor]:
        """They are packed into a few large buckets, since each sum has a fixed cost. Only results outlast the step."""
        buckets: list[list[Tensor]] = []
        room = 0
        for tensor in dict.fromkeys(tensors):
            if not buckets or tensor.size > room:
                buckets.append([])
                room = _BUCKET_ELEMENTS
            buckets[-1].append(tensor)
            room -= tensor.size
        found: dict[Tensor, Tensor] = {}
        for bucket in buckets:
            kernel = _MeanKernel(self.world, bucket, are_results)
            found.update(zip(bucket, self._call(kernel, [self.weight, *bucket], bucket), strict=True))
        return [found[tensor] for tensor in tensors]

    def gradient_means(self, gradients: Sequence[Tensor], in_parts: Sequence[bool]) -> list[Tensor]:
        """Of those that are `in_parts`, only this rank's part. The last layers' come first, as they are ready first."""
        parts = {i: self._part_of_mean(gradients[i]) for i in reversed(range(len(gradients))) if in_parts[i]}
        others = [i for i in reversed(range(len(gradients))) if i not in parts]
        found = parts | dict(zip(others, self.means([gradients[i] for i in others]), strict=True))
        return [found[i] for i in range(len(gradients))]

    def can_share(self, variable: Tensor) -> bool:
        return variable.size in _SHARED_SIZES and variable.dtype in (FLOAT32, FLOAT64)

    def own_part(self, x: Tensor) -> Tensor:
        length = part_length(x.size, self.world)
        return p.slice_axis(self._in_a_row(x), 0, self.world.rank * length, length)

    def joined(self, part: Tensor, shape: Sequence[int]) -> Tensor:
        like = Tensor(part.dtype, (part.size * self.world.size,))
        (whole,) = self._call(lambda own, *_: [self.world.join_parts(np.ascontiguousarray(own))], [part], [like])
        return p.reshape(p.slice_axis(whole, 0, 0, math.prod(shape)), shape)

    def _in_a_row(self, x: Tensor) -> Tensor:
        """Padded to a whole number of parts."""
        return p.pad_axis(p.reshape(x, (x.size,)), 0, 0, -x.size % self.world.size)

    def _part_of_mean(self, x: Tensor) -> Tensor:
        with on_behalf_of(x.origin):  # So that it is fused into the kernel that makes the gradient.
            weight = cast(self.weight, x.dtype)
            scaled = self._in_a_row(select(equal(weight, 0), 0, x * weight))
        like = Tensor(x.dtype, (part_length(x.size, self.world),))
        return self._call(lambda own, *_: [self.world.add_up_part(np.ascontiguousarray(own))], [scaled], [like])[0]

    def _call(self, kernel: Callable[..., Any], operands: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Tensor]:
        """Each call needs the one before it, so that all ranks make them in one order whatever their devices."""
        with on_behalf_of(None):
            results = call(
                Callee("the mean over ranks", {HOST: kernel}, is_collective=True), [*operands, *self._last], like
            )
        self._last = [min(results, key=lambda result: result.size)]
        return results


def differing(tensors: Sequence[Tensor], own: Collection[Tensor]) -> list[Tensor]:
    """The floats among `tensors` that depend on a rank's `own` tensors, other than through a mean over ranks."""
    reached = set(own)
    for instr in ancestors(tensors):
        if not reached.isdisjoint(instr.inputs) and not ((callee := callee_of(instr)) and callee.is_collective):
            reached.update(instr.outputs)
    return [tensor for tensor in tensors if tensor in reached and is_float(tensor.dtype)]


class _MeanKernel:
    def __init__(self, world: World, tensors: Sequence[Tensor], are_results: bool) -> None:
        self.world, self.like, self.are_results = world, [(x.dtype, x.shape) for x in tensors], are_results
        self.dtype = FLOAT64 if any(tensor.dtype == FLOAT64 for tensor in tensors) else FLOAT32

    @functools.cached_property
    def _bucket(self) -> tuple[Array, list[Array]]:
        """Its memory, which every step uses again, and each tensor's part."""
        sizes = [math.prod(shape) for _, shape in self.like]
        *starts, end = itertools.accumulate((ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        whole = np.zeros(end, self.dtype)
        return whole, [
            whole[i : i + n].reshape(shape) for i, n, (_, shape) in zip(starts, sizes, self.like, strict=True)
        ]

    def __call__(self, weight: Array, *operands: Array) -> list[Array]:
        (whole, parts), factor = self._bucket, self.dtype.type(weight)
        if factor:
            for part, value in zip(parts, operands, strict=False):
                np.multiply(value, factor, part)
        else:  # A rank without examples repeats another's, and must add nothing even if that gives an infinity.
            whole.fill(0)
        self.world.add_up(whole)
        return [part.astype(dtype, copy=self.are_results) for part, (dtype, _) in zip(parts, self.like, strict=True)]
