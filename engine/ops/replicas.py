"""Means over the ranks of a data-parallel step, each of which computes on its own share of the batch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from tfl.engine.program.calls import HOST, Callee, call, callee_of
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, Array
from tfl.engine.program.ir import Tensor, ancestors, on_behalf_of
from tfl.engine.program.world import World
from tfl.graphio.data.floats import is_float

_BUCKET_ELEMENTS = 2**23
_ALIGNMENT = 16  # Elements, so that each tensor in a bucket starts a cache line.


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
            callee = Callee(
                "the mean over ranks", {HOST: _MeanKernel(self.world, bucket, are_results)}, is_collective=True
            )
            # Each sum needs the one before it, so that all ranks make them in one order whatever their devices.
            with on_behalf_of(None):
                results = call(callee, [self.weight, *bucket, *self._last], bucket)
            self._last = [min(results, key=lambda result: result.size)]
            found.update(zip(bucket, results, strict=True))
        return [found[tensor] for tensor in tensors]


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
