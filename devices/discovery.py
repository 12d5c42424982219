"""Finds devices by name, and chooses one for `auto`. Nothing of OpenCL is loaded until it is wanted."""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from tfl.devices.estimates import opencl_pays
from tfl.devices.numpy.device import NumpyDevice
from tfl.devices.plugged import KINDS, PluggedDevice
from tfl.engine.program.ir import Program
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.device import Device, Devices
from tfl.graphio.diagnostics import TflError, listed, suggest

if TYPE_CHECKING:
    from tfl.devices.opencl.probe import Probe


class Machine(Devices):
    """This machine's devices, one of which, or `auto`, is the user's choice."""

    def __init__(self, choice: str = "auto", world: World = ALONE, replicas: World = ALONE) -> None:
        """A step is split over the ranks of `world`, or repeated on those of `replicas`."""
        self.host, self.world, self.replicas = _open("numpy"), world, replicas
        self.choice = None if choice.lower() == "auto" else self.named(choice)

    def named(self, name: str) -> Device:
        local_rank = max(self.world.local_rank, self.replicas.local_rank)
        if name.lower() == "opencl" and local_rank:  # The ranks of one machine take turns with its GPUs.
            gpus = [name for name in usable_opencl() if _probe().result().devices[int(name.split(":")[1])].is_gpu]
            name = gpus[local_rank % len(gpus)] if gpus else name
        return _open(name.lower())

    def preferred(self, program: Program, steps: int) -> Device:
        if self.choice:
            return self.choice
        pays = all(self.replicas.gather(opencl_pays(program, steps) and bool(usable_opencl())))
        device = self.named("opencl") if pays else self.host
        if self.replicas.size > 1:  # They choose alike and for good, or they would round differently and drift apart.
            self.choice = device
        return device


def device_kinds() -> list[str]:
    return ["numpy", "opencl", *KINDS]


@functools.cache
def _probe() -> Probe:
    from tfl.devices.opencl.probe import Probe

    return Probe()


def usable_opencl() -> list[str]:
    """Best first."""
    return [f"opencl:{index}" for index, found in enumerate(_probe().result().devices) if found.problem is None]


@functools.cache
def _open(name: str) -> Device:
    match = re.fullmatch(r"(\w+)(?::(\d{1,4}))?", name)
    if match is None or match[1] not in device_kinds():
        help = "list it under --devices" if name.startswith("worker") else suggest(name, ["auto", *device_kinds()])
        raise TflError(f"there is no device called {name}", help=help, code="device")
    if match[1] in KINDS:
        return PluggedDevice(match[1], int(match[2])) if match[2] else _open(f"{name}:0")
    if match[1] == "numpy":
        return _open("numpy") if name == "numpy:0" else NumpyDevice(name)
    if match[2] is None:
        return _open(usable_opencl()[0] if _probe().survey and usable_opencl() else "opencl:0")
    return _open_opencl(int(match[2]))


def _open_opencl(index: int) -> Device:
    if _probe().survey:
        _require_usable(index)
    try:
        from tfl.devices.opencl.device import OpenCLDevice
        from tfl.devices.opencl.driver import list_devices

        return OpenCLDevice(f"opencl:{index}", list_devices()[index], lambda: _require_usable(index))
    except Exception as error:
        _require_usable(index)
        raise TflError(f"opencl:{index} cannot be opened: {error}", help="run `tfl devices`", code="device") from None


def _require_usable(index: int) -> None:
    from tfl.devices.opencl.probe import HOW_TO_GET_A_DRIVER

    devices, problem = _probe().result()
    if problem:
        raise TflError(
            f"there is no OpenCL device: {problem}", help=f"use --device numpy, or {HOW_TO_GET_A_DRIVER}", code="device"
        )
    if index >= len(devices):
        raise TflError(
            f"there is no device called opencl:{index}",
            help=f"there are {listed(['numpy', *usable_opencl()])}",
            code="device",
        )
    if devices[index].problem:
        raise TflError(
            f"opencl:{index} is unusable: {devices[index].problem}",
            help="use --device numpy; `tfl devices` checks again",
            code="device",
        )


def describe_devices() -> dict[str, Any]:
    """Every device, after trying the drivers afresh."""
    from tfl.devices.opencl.probe import HOW_TO_GET_A_DRIVER, Found, Probe

    found, problem = Probe(again=True).result()
    host = Found(f"numpy {np.__version__}", False, os.cpu_count() or 1, _open("numpy").memory_bytes, None)
    plugged = [(f"{kind}:0", Found(c.description, False, 1, c.memory_bytes, None)) for kind, c in KINDS.items()]
    devices = [
        {
            "name": name,
            "kind": "plugin" if name[:-2] in KINDS else "gpu" if d.is_gpu else "cpu",
            "usable": d.problem is None,
        }
        | {key: getattr(d, key) for key in ("description", "units", "memory_bytes", "problem")}
        for name, d in [("numpy", host), *((f"opencl:{index}", d) for index, d in enumerate(found)), *plugged]
    ]
    lacking = all(device.problem for device in found)
    return {
        "devices": devices,
        "problem": (problem or "no OpenCL device is usable") if lacking else None,
        "help": HOW_TO_GET_A_DRIVER if lacking else None,
    }
