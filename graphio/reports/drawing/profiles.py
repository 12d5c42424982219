"""Gives drawn nodes the times that `tfl bench --profile --json` measured."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import read_bytes
from tfl.graphio.reports.drawing.scopes import DrawnNode
from tfl.graphio.text import decode_text

Kernel = tuple[float, list[str]]  # Its milliseconds and its nodes.


def read_profile(path: Path) -> list[Kernel]:
    """That of the fastest device."""
    try:
        results = json.loads(decode_text(read_bytes(path), str(path)))["results"]
        kernels = min(results, key=lambda result: float(result["median_ms"]))["profile"]
        return [(float(kernel["ms"]), list(map(str, kernel["nodes"]))) for kernel in kernels]
    except (ValueError, KeyError, TypeError):
        raise TflError(f"{path} is not the output of tfl bench --profile --json", code="data") from None


def timed(nodes: Sequence[DrawnNode], kernels: Sequence[Kernel]) -> list[DrawnNode]:
    """The nodes of one kernel share its time by their FLOPs."""
    owned: dict[str, list[DrawnNode]] = defaultdict(list)
    for node in nodes:
        owned[node.owner.removesuffix(".return")].append(node)
    times: dict[str, float] = defaultdict(float)
    for ms, names in kernels:
        shares = {node.name: (node.flops or 0) + (not node.is_steady) for name in names for node in owned[name]}
        for name, share in shares.items():
            times[name] += ms * share / (sum(shares.values()) or 1)
    if not times:
        raise TflError("the profile names none of this graph's nodes", help="measure this graph", code="data")
    return [node._replace(ms=times.get(node.name)) for node in nodes]
