"""Measures the most that a device does in a second, so that a benchmark can say what share of that a step reaches."""

from __future__ import annotations

import json
import time
from typing import NamedTuple

from tfl.engine.graph.build import build_graph
from tfl.engine.runtime.device import Device, Devices
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import SourceFile
from tfl.graphio.syntax.document import parse_document

_FAST_GFLOPS = 1000  # Only a larger product keeps such a device busy.
_ROW = 2**10
_STREAMED_BYTES = 2**27  # More than the last cache of most processors and GPUs.
_LEAST_RUNS = 3


class Peaks(NamedTuple):
    gflops: float  # In a large matrix product.
    gb_per_s: float  # In the product of a large matrix and a vector.


def measure_peaks(device: Device, devices: Devices, seconds: float) -> Peaks:
    side, scale = (4096, 4) if device.rates.gflops > _FAST_GFLOPS else (1024, 1)
    rows = min(scale * _STREAMED_BYTES, device.largest_tensor_bytes // 2) // (4 * _ROW)
    # Each result feeds the next run. So it stays on the device, and cannot be computed once and kept.
    nodes = {
        "square": f"variable(ones([{side}, {side}]) / {side})",
        "product": f"variable(ones([{side}, {side}]))",
        "multiply": "group(assign(product, product @ square))",
        "table": f"variable(ones([{rows}, {_ROW}]))",
        "column": f"variable(ones([{_ROW}, 1]))",
        "stream": f"group(assign(column, reduce_mean(table @ column) / {_ROW} + zeros_like(column)))",
    }
    graph = build_graph(parse_document(SourceFile("peaks", json.dumps({"nodes": nodes}))))
    session = Session(graph, devices, device_of=lambda origin: device.name)
    return Peaks(
        2 * side**3 / _best_time(session, "multiply", seconds / 2) / 1e9,
        4 * rows * _ROW / _best_time(session, "stream", seconds / 2) / 1e9,
    )


def _best_time(session: Session, fetch: str, seconds: float) -> float:
    session.run([fetch])
    times: list[float] = []
    while len(times) < _LEAST_RUNS or sum(times) < seconds:
        start = time.perf_counter()
        session.run([fetch])
        times.append(time.perf_counter() - start)
    return min(times)
