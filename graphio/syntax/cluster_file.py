"""Reads a cluster file: devices that need not exist here, and the links between them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from tfl.graphio.diagnostics import Location, SourceFile, TflError
from tfl.graphio.files import read_bytes
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.tree import Mapping, Scalar, Tree
from tfl.graphio.syntax.yaml_reader import read_tree
from tfl.graphio.text import decode_text

_MOST_BYTES = 2**24


class Links(NamedTuple):
    gb_per_s: float = 12.0  # Between two devices of one worker.
    latency_us: float = 10.0
    network_gb_per_s: float = 1.2  # Between workers.
    network_latency_us: float = 100.0


class Described(NamedTuple):
    name: str
    location: Location
    gflops: float
    memory_gb: float = math.inf
    gb_per_s: float | None = None
    float64: bool = True


class Cluster(NamedTuple):
    devices: list[Described]
    links: Links


def read_cluster(path: str | Path) -> Cluster:
    source = SourceFile(str(path), decode_text(read_bytes(path, _MOST_BYTES), str(path)))
    tree = read_tree(source)
    top = fields.mapping(tree, "a cluster file", ("devices", "links")).entries if isinstance(tree, Mapping) else {}
    devices = None if fields.is_null(top.get("devices")) else fields.mapping(top["devices"], "devices")
    if not devices or not devices.entries:
        help = 'write one as devices: {"opencl:0": {gflops: 5000, memory_gb: 8}}'
        raise TflError(f"{path} describes no devices", Location(source, 1, 1), help, "format")
    links = {} if fields.is_null(top.get("links")) else fields.mapping(top["links"], "links", Links._fields).entries
    return Cluster(
        [_device(name, devices.keys[name], entry) for name, entry in devices.entries.items()],
        Links(**{key: _amount(value, key) for key, value in links.items()}),
    )


def _device(name: str, location: Location, tree: Tree) -> Described:
    entries = dict(fields.mapping(tree, f"the device {name}", Described._fields[2:]).entries)
    if "gflops" not in entries:
        raise TflError(f"the device {name} needs gflops", location, "give its speed in matrix products", "format")
    has_double = fields.boolean(entries.pop("float64"), "float64") if "float64" in entries else True
    return Described(name, location, **{key: _amount(value, key) for key, value in entries.items()}, float64=has_double)


def _amount(tree: Tree, key: str) -> float:
    value, may_be_zero = tree.value if isinstance(tree, Scalar) else None, key.endswith("_us")
    if isinstance(value, bool | str | None) or not (0 if may_be_zero else 1e-12) <= value < 1e30:
        raise fields.wrong_value(tree, key, "a number of 0 or more" if may_be_zero else "a number above 0")
    return float(value)
