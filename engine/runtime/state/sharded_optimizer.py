"""Optimizer state of which each rank holds a part. Checkpoints hold it whole, for any number of ranks to resume."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping

import numpy as np

from tfl.engine.ops.replicas import part_length, whole_of
from tfl.engine.program.dtypes import Array
from tfl.engine.program.world import World
from tfl.engine.runtime.device import Stored, to_host


def has_parts(names: Iterable[str]) -> bool:
    return any(map(whole_of, names))


def take_parts(variables: MutableMapping[str, Stored], wanted: Iterable[str], world: World) -> None:
    """Replaces restored state by this rank's part of it, where a step wants only that."""
    for name in wanted:
        if name not in variables and (whole := whole_of(name)) and whole.name in variables:
            values = to_host(variables.pop(whole.name)).reshape(whole.shape).reshape(-1)
            length = part_length(values.size, world)
            own = values[world.rank * length :][:length]
            variables[name] = np.pad(own, (0, length - own.size))


def with_parts_joined(values: Mapping[str, Array], world: World) -> dict[str, Array]:
    """All ranks must ask together."""
    joined = dict(values)
    for name in sorted(values):
        if whole := whole_of(name):
            joined[whole.name] = world.join_parts(joined.pop(name))[: np.prod(whole.shape)].reshape(whole.shape)
    return joined
