"""Finds devices by name, and chooses one for `auto`. No compiler or driver is loaded until it is wanted."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from tfl.devices import compile_cost
from tfl.devices.compile_cost import Estimate
from tfl.devices.host.cores import thread_count
from tfl.devices.numpy.device import NumpyDevice
from tfl.devices.plugins.devices import KINDS, PluggedDevice
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.device import Choice, Device, Devices, Job
from tfl.graphio.diagnostics import TflError, announce, listed, suggest

if TYPE_CHECKING:
    from tfl.devices.cpu.cpu_device import CpuDevice
    from tfl.devices.opencl.probe import Probe
    from tfl.devices.opencl.unusable_gpus import UnusableGpu

_LARGE_STATE = 2**27  # Bytes of the variables that a step writes. numpy would hold them twice, and their gradients.
_SHORT_SESSION = 100  # Steps.
_TRIAL_SHARE = 0.4
_latest_probe: Probe | None = None


class Machine(Devices):
    """This machine's devices, one of which, or `auto`, is the user's choice."""

    def __init__(
        self, choice: str = "auto", world: World = ALONE, replicas: World = ALONE, precision: str = "float32"
    ) -> None:
        """A step is split over the ranks of `world`, or repeated on those of `replicas`."""
        self.host, self.world, self.replicas, self.precision = _open("numpy"), world, replicas, precision
        self.choice = None if choice.lower() == "auto" else self.named(choice)

    def named(self, name: str) -> Device:
        local_rank = max(self.world.local_rank, self.replicas.local_rank)
        if name.lower() == "opencl" and local_rank:  # The ranks of one machine take turns with its GPUs.
            gpus = _best_gpus()
            name = gpus[local_rank % len(gpus)] if gpus else name
        if re.fullmatch(r"cpu(:\d{1,4})?", name.lower()) and "cpu" not in KINDS:
            return _open_cpu(name.lower().removesuffix(":0"), thread_count(), self.precision)
        return _open(name.lower())

    def preferred(self, job: Job) -> Choice:
        if self.choice:
            return Choice(self.choice)
        if self.replicas.size == 1:
            return self._automatic(job)
        # The ranks choose alike and for good, or they would round differently and drift apart.
        kinds = set(self.replicas.gather(self._automatic(job._replace(is_repeatable=True)).device.kind))
        self.choice = self.named(kinds.pop()) if len(kinds) == 1 else self.host
        return Choice(self.choice)

    def _automatic(self, job: Job) -> Choice:
        """A GPU, else the C compiler, else an OpenCL driver for the CPU, if the job is long enough to repay it."""
        if any(instr.prim == "decode" for instr in job.program.instrs):  # numpy would decode each weight in each step.
            return Choice(self.named(_best_kind(opencl_pays=True)))
        estimate = Estimate(at_sizes(job.program, job.sizes) if job.sizes else job.program)
        replaced = sum(job.program.inputs[position].nbytes for position in job.lifetimes.replaces.values())
        if replaced >= _LARGE_STATE or not estimate.fits_unfused(self.host.memory_bytes):
            return Choice(self.named(_best_kind(opencl_pays=True)))
        if job.steps is not None and estimate.pays(job.steps, compile_cost.CPU):
            kind = _best_kind(estimate.pays(job.steps, compile_cost.OPENCL))
            return Choice(self.named(kind))
        if job.is_repeatable:
            return Choice(self.host)
        if estimate.pays(job.steps or _SHORT_SESSION, compile_cost.CACHED):
            device = self.named(_best_kind(opencl_pays=True))
            if device.has_compiled(job.program, job.lifetimes, job.sizes):
                return Choice(device)
        # A job that has run on numpy for a good part of what compiling takes will probably go on.
        return Choice(self.host, _TRIAL_SHARE * estimate.compile_seconds(compile_cost.CPU))


def _best_kind(opencl_pays: bool) -> str:
    if opencl_pays and _has_gpu():
        return "opencl"
    if usable_cpu():
        return "cpu"
    return "opencl" if opencl_pays and usable_opencl() else "numpy"


def _has_gpu() -> bool:
    from tfl.devices.opencl.vendors import may_have_gpu

    if not may_have_gpu() or not any(found.is_gpu and not found.problem for found in _probe().result().devices):
        return False
    return bool(_best_gpus())


def _best_gpus() -> list[str]:
    """The usable GPUs, without any that is built into the processor if there are others."""
    _confirm_probe()
    devices = enumerate(_probe().result().devices)
    kinds = {f"opencl:{index}": found.kind for index, found in devices if found.is_gpu and not found.problem}
    return [name for name, kind in kinds.items() if kind == "gpu"] or list(kinds)


def device_kinds() -> list[str]:
    return list(dict.fromkeys(["numpy", "opencl", "cpu", *KINDS]))


def usable_cpu() -> list[str]:
    """A plugin may have taken the name, which was once free."""
    return [] if "cpu" in KINDS or _cpu_problem() else ["cpu"]


def compiling_devices() -> list[str]:
    return [*usable_opencl(), *usable_cpu()]


@functools.cache
def _cpu_problem() -> TflError | None:
    from tfl.devices.cpu.threads import working_toolchain

    try:
        working_toolchain()
    except TflError as error:
        return error
    return None


@functools.cache
def _open_cpu(name: str, threads: int, precision: str) -> CpuDevice:
    from tfl.devices.cpu.cpu_device import CpuDevice
    from tfl.devices.cpu.threads import working_toolchain

    if problem := _cpu_problem():
        raise TflError(f"{name} is unusable: {problem.first.message}", help=problem.first.help, code="device")
    return CpuDevice(name, working_toolchain(), threads, precision)


def _probe(again: bool = False) -> Probe:
    from tfl.devices.opencl.probe import Probe

    global _latest_probe
    if again or _latest_probe is None:
        _latest_probe = Probe(again)
    return _latest_probe


@functools.cache
def _confirm_probe() -> None:
    """Makes the probe's answer agree with what the drivers list in this process. Loading them takes a while."""
    from tfl.devices.opencl.probe import description_of

    # A program that uses tfl.api may have started the loader by itself, and then no driver can be added.
    may_lack_one = "pyopencl" in sys.modules and _probe().added_library()
    if not (_probe().is_remembered or may_lack_one) or _probe().result().problem:
        return
    listing = None
    with contextlib.suppress(Exception):  # The new probe will say what is wrong.
        from tfl.devices.opencl.driver import list_devices

        listing = list(map(description_of, list_devices(_probe().added_library())))
    if _probe().is_remembered and listing != [found.description for found in _probe().result().devices]:
        _probe(again=True).result()
    if may_lack_one:
        _probe().confine_to(listing or [])


def usable_opencl() -> list[str]:
    """Best first."""
    _confirm_probe()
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
    _confirm_probe()
    if match[2] is None:
        return _first_opencl()
    return _open_opencl(int(match[2]))


def _first_opencl() -> Device:
    from tfl.devices.host.gpus import present_gpus

    # Without a GPU there is one likely choice, so compiling for it need not wait for the probe.
    has_choice = _probe().survey or present_gpus() or _probe().added_library()
    device = _open(usable_opencl()[0] if has_choice and usable_opencl() else "opencl:0")
    for gpu in unusable_gpus() if has_choice and device.hardware_kind != "gpu" else []:
        announce(f"opencl runs on {device.hardware}, since {gpu.gpu} is unusable: {gpu.problem}", help=gpu.help)
    return device


def unusable_gpus() -> list[UnusableGpu]:
    """It tries the drivers only where Linux shows a GPU."""
    from tfl.devices.host.gpus import present_gpus
    from tfl.devices.opencl.unusable_gpus import diagnose

    present = present_gpus()
    return diagnose(present, _probe().result()) if present or _latest_probe else []


def _open_opencl(index: int) -> Device:
    if _probe().survey:
        _require_usable(index)
    try:
        from tfl.devices.opencl.device import OpenCLDevice
        from tfl.devices.opencl.driver import list_devices

        device = list_devices(_probe().added_library())[index]
        return OpenCLDevice(f"opencl:{index}", device, lambda: _require_usable(index))
    except Exception as error:
        _require_usable(index)
        raise TflError(f"opencl:{index} cannot be opened: {error}", help="run `tfl devices`", code="device") from None


def _require_usable(index: int) -> None:
    from tfl.devices.opencl.probe import HOW_TO_GET_A_DRIVER

    devices, problem, _ = _probe().result()
    if problem:
        raise TflError(
            f"there is no OpenCL device: {problem}", help=f"use --device numpy, or {HOW_TO_GET_A_DRIVER}", code="device"
        )
    if index >= len(devices):
        raise TflError(
            f"there is no device called opencl:{index}",
            help=f"there are {listed(['numpy', *compiling_devices()])}",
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
    from tfl.devices.host.gpus import present_gpus
    from tfl.devices.opencl.probe import HOW_TO_GET_A_DRIVER, Found, Probe
    from tfl.devices.opencl.unusable_gpus import diagnose

    found, problem, _ = survey = Probe(again=True).result()
    memory, lack = _open("numpy").memory_bytes, _cpu_problem()
    listing = {"numpy": Found(NumpyDevice.description, "cpu", os.cpu_count() or 1, memory, None)}
    listing |= {f"opencl:{index}": device for index, device in enumerate(found)}
    precisions: dict[str, tuple[str, ...]] = {}
    if "cpu" not in KINDS:
        cpu = None if lack else _open_cpu("cpu", thread_count(), "float32")
        description, precisions = (cpu.description, {"cpu": cpu.precisions}) if cpu else ("C kernels", {})
        why = f"{lack.first.message}; {lack.first.help}" if lack else None
        listing["cpu"] = Found(description, "cpu", thread_count(), memory, why)
    listing |= {f"{kind}:0": Found(c.description, "plugin", 1, c.memory_bytes, None) for kind, c in KINDS.items()}
    devices = [
        {
            "name": name,
            "kind": "gpu" if d.is_gpu else d.kind,
            "usable": d.problem is None,
            "precisions": list(precisions.get(name, ["float32"])),
        }
        | {key: getattr(d, key) for key in ("description", "units", "memory_bytes", "problem")}
        for name, d in listing.items()
    ]
    lacking = all(device.problem for device in found)
    return {
        "devices": devices,
        "problem": (problem or "no OpenCL device is usable") if lacking else None,
        "help": HOW_TO_GET_A_DRIVER if lacking else None,
        "unusable_gpus": [gpu._asdict() for gpu in diagnose(present_gpus(), survey)],
    }
