"""Tries the OpenCL drivers in a child process, since a broken one can end the process that loads it."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfl.devices.cache.store import recall, remember
from tfl.devices.opencl import vendors

HOW_TO_GET_A_DRIVER = (
    # The wheel for macOS is linked to Apple's OpenCL, which loads no other driver.
    "take both pyopencl and PoCL from conda: conda install -c conda-forge pyopencl pocl"
    if sys.platform == "darwin"
    else "install your GPU's driver, or PoCL for the CPU: pip install 'pyopencl[pocl]', apt install pocl-opencl-icd, "
    "or conda install -c conda-forge pocl"
)
LOADED_TOO_EARLY = "this process had loaded OpenCL before tfl could add the driver"
_NO_LINKER = "PoCL needs the linker `ld` on the PATH; install binutils"
_UNKNOWN_CPU = "this PoCL is older than the CPU; install a newer one: conda install -c conda-forge pocl"
# It passes a wide vector to a built-in function, which a driver that mistakes the CPU gets wrong.
_TEST_KERNEL = "kernel void probe(global float16 *p) { p[0] = fabs(p[0]) + TOKEN; }"
_TIMEOUT_SECONDS = 120
_MOST_ATTEMPTS = 8
# tfl sets these itself.
_OWN_SETTINGS = ("POCL_CACHE_DIR", "POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_WORK_GROUP_SPECIALIZATION")
# How the settings begin with which loaders and drivers show or hide devices.
_DRIVER_SETTINGS = (
    "OCL_", "OPENCL_", "LD_", "DYLD_", "POCL_", "OCLGRIND_", "CUDA_", "NVIDIA_", "ROCR_", "HIP_", "HSA_", "GPU_",
    "AMD_", "ZE_", "ONEAPI_", "NEO", "CL_", "RUSTICL_", "MESA_", "DRI_", "GALLIUM_", "CLVK_", "VK_",
)  # fmt: skip
# These change when a GPU is plugged in or a driver is upgraded.
_SYSTEM_FILES = ("/dev/dri", "/dev/kfd", "/dev/nvidiactl", "/dev/dxg", "/etc/ld.so.cache")
_TRUSTED_SECONDS = 24 * 3600


class Found(NamedTuple):
    description: str
    kind: str  # As `driver.kind_of` says.
    units: int
    memory_bytes: int
    problem: str | None  # Why it is unusable.

    @property
    def is_gpu(self) -> bool:
        return self.kind.endswith("gpu")


class Survey(NamedTuple):
    devices: list[Found]  # The one at position N is opencl:N.
    problem: str | None  # Why there are none.
    left_out: str | None = None  # How the drivers failed with NVIDIA's unregistered one, which is then not added.

    @property
    def has_failure(self) -> bool:
        return bool(self.problem or self.left_out) or any(device.problem for device in self.devices)


def description_of(device: Any) -> str:
    description = f"{device.name.strip()} ({device.platform.name.strip()} {device.driver_version})"
    return description.replace("Portable Computing Language", "PoCL")


def _surroundings() -> str:
    """What is known to change the answer."""
    paths = [
        folder := vendors.vendor_folder(),
        *sorted(folder.glob("*.icd")),
        *filter(None, [vendors.nvidia_library()]),
    ]
    paths += [package, package / ".libs"] if (package := vendors.pyopencl_folder()) else []
    stamps = [(str(path), path.stat().st_mtime) for path in (*paths, *map(Path, _SYSTEM_FILES)) if path.exists()]
    names = sorted(name for name in os.environ if name.startswith(_DRIVER_SETTINGS) and name not in _OWN_SETTINGS)
    host = os.uname().nodename if hasattr(os, "uname") else ""
    return repr((sys.executable, shutil.which("ld"), [(name, os.environ[name]) for name in names], stamps, host))


class Probe:
    """The answer is remembered. While a first probe runs, its caller can get on with compiling.

    A failure may pass, as when a GPU is busy. So it is remembered only for as long as it has lasted so far.
    """

    def __init__(self, again: bool = False) -> None:
        self._key = _surroundings()
        stored = json.loads(recall("drivers", self._key) or "{}")
        self._failing_since: float | None = stored.get("failing_since")
        self.survey: Survey | None = None
        self.is_remembered = bool(stored) and not again and stored["tried"] <= time.time() < stored["until"]
        if self.is_remembered:
            self.survey = Survey(
                [Found(*device) for device in stored["devices"]], stored["problem"], stored.get("left_out")
            )
            return
        self._added = vendors.unregistered_nvidia()
        self._child = self._start(0)
        if self._failing_since is not None:  # The caller must not go ahead with a device that will probably fail.
            self.result()

    def _start(self, first: int) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", __name__, str(first), str(self._added or "")]
        # In a session of its own, so that Ctrl-C cannot be mistaken for a fault of the driver.
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )

    def result(self) -> Survey:
        if self.survey is None:
            self.survey = self._collect()
            if self._added and not self.survey.devices and self._child.returncode:
                # A library that nobody registered must not take the other drivers down with it.
                self._added, failure = None, self.survey.problem
                self._child = self._start(0)
                self.survey = self._collect()._replace(left_out=failure)
            now = time.time()
            since = (self._failing_since or now) if self.survey.has_failure else None
            until = now + (_TRUSTED_SECONDS if since is None else min(now - since, _TRUSTED_SECONDS))
            record = self.survey._asdict() | {"tried": now, "until": until, "failing_since": since}
            remember("drivers", self._key, json.dumps(record).encode())
        return self.survey

    def added_library(self) -> Path | None:
        """What this process must add to the drivers, to number the devices as the child did."""
        library = vendors.unregistered_nvidia()
        return None if library is None or self.result().left_out else library

    def confine_to(self, descriptions: Sequence[str]) -> None:
        """Devices that this process cannot see become unusable and go last, so that the others keep its numbers."""
        devices = self.result().devices
        seen = [device for device in devices if device.description in descriptions]
        unseen = [device._replace(problem=LOADED_TOO_EARLY) for device in devices if device not in seen]
        self.survey = self.result()._replace(devices=[*seen, *unseen])

    def _collect(self) -> Survey:
        devices: list[Found] = []
        for _ in range(_MOST_ATTEMPTS):
            try:
                output, errors = self._child.communicate(timeout=_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self._child.kill()
                output, errors = self._child.communicate()[0], "it hangs"
            reports = [json.loads(line.removeprefix("tfl ")) for line in output.splitlines() if line.startswith("tfl ")]
            lines = errors.strip().splitlines() or ["it ends the process"]
            # pyopencl ends the message of a failed build with its options, which say nothing of the fault.
            faults = (line for mark in ("^error: ", ": error: ", "Error: ") for line in lines if re.search(mark, line))
            cause = next(faults, lines[-1]).removeprefix("pyopencl._cl.")[:300]
            latest = {index: Found(*found) for index, found in reports}
            devices += latest.values()
            if self._child.returncode == 0 or not latest:
                return Survey(
                    devices, None if devices else "no OpenCL driver was found" if self._child.returncode == 0 else cause
                )
            lacks_linker = "pocl" in devices[-1].description.lower() and not shutil.which("ld")
            problem = _UNKNOWN_CPU if "unknown target CPU" in errors else f"a test kernel failed: {cause}"
            devices[-1] = devices[-1]._replace(problem=_NO_LINKER if lacks_linker else problem)
            self._child = self._start(len(devices))
        return Survey(devices, None)


def _try_devices(first: int, added: Path | None) -> None:
    """The child's side. It reports a device before trying it, in case the try ends the process."""
    import numpy as np

    from tfl.devices.opencl import driver

    devices = []
    with contextlib.suppress(driver.DriverError):
        devices = driver.list_devices(added)
    for index, device in list(enumerate(devices))[first:]:
        sizes = device.max_compute_units, device.global_mem_size
        found = Found(description_of(device), driver.kind_of(device), *sizes, None)
        print("tfl", json.dumps([index, found]), flush=True)
        opened = driver.Driver(device)
        # Unlike any kernel before it, so that a driver's cache cannot hide a missing linker.
        token, values = int.from_bytes(os.urandom(3)) // 2, np.arange(16, dtype=np.float32)
        kernel = driver.cl.Kernel(opened.compile(_TEST_KERNEL.replace("TOKEN", f"{token}.0f")), "probe")
        result = opened.upload(-values)
        kernel.set_arg(0, result.buffer)
        driver.cl.enqueue_nd_range_kernel(opened.queue, kernel, (1,), (1,))
        if not np.array_equal(result.to_host(), values + token):
            sys.exit("it gives a wrong result")


if __name__ == "__main__":
    _try_devices(int(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2] else None)
