"""Searches for sizes that a graph takes, where it declares an axis open that must really be, say, 48 long."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

_COMMON = (16, 32, 48, 64, 28, 96, 128, 224, 256, 112, 160, 192, 299, 320, 384, 416, 512, 640, 1024)
_ROOMY = 64  # For the other axes, while one is searched. A stack of strides may leave nothing of the usual 8.
_NODE_BUDGET = 30_000  # Nodes traced over all tries, which takes some seconds.
_LEAST_TRIES, _MOST_TRIES = 8, 600


def workable_sizes(
    free: Sequence[str], lengths: Sequence[str], misfit: Callable[[Mapping[str, int]], str | None], nodes: int
) -> dict[str, int] | None:
    """Changes to the `free` sizes on which `misfit` gives no message, or None if none are found. `lengths` are those
    that are no batch."""
    message = misfit({}) if free else None
    if message is None:
        return {}
    if message == misfit(dict.fromkeys(free, _ROOMY + 1)) and not re.search(r"\[.*\d.*\]", message):
        return {}  # It mentions no shape, and the sizes make no difference.
    mentioned = [int(number) for number in re.findall(r"\b[1-9]\d{0,4}\b", message)]
    tries = min(max(_NODE_BUDGET // nodes, _LEAST_TRIES), _MOST_TRIES)
    candidates = itertools.islice(_candidates(free, lengths or free, mentioned), tries)
    return next((changes for changes in candidates if misfit(changes) is None), None)


def _candidates(free: Sequence[str], lengths: Sequence[str], mentioned: Sequence[int]) -> Iterator[dict[str, int]]:
    likely = list(dict.fromkeys([*_COMMON, *mentioned]))
    for sizes in (likely, [size for size in range(1, 101) if size not in likely]):
        yield from (dict.fromkeys(lengths, size) for size in sizes)
        for name in free if len(free) > 1 else ():
            yield from (dict.fromkeys(lengths, _ROOMY) | {name: size} for size in sizes)
