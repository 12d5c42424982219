"""Devices, buffers and compiled programs, through pyopencl."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfl.devices.cache.store import recall, remember, scratch_folder
from tfl.devices.compiler.target import Target
from tfl.devices.host.cores import configure_pocl, thread_count
from tfl.devices.opencl.vendors import registering
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import Array, DType
from tfl.engine.runtime.device import Resident, Stored
from tfl.graphio.diagnostics import TflError

# These are read when the libraries load. pyopencl's own caches would be outside ours, and take locks.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
# A damaged file in PoCL's cache would end the process, so it gets a fresh one, and tfl keeps the binaries. Unless it
# is told not to specialize them, PoCL compiles each again at its first launch.
os.environ["POCL_CACHE_DIR"] = str(scratch_folder())
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
configure_pocl()

import pyopencl  # noqa: E402

cl: Any = pyopencl
Buffer = Any
DriverError: type[Exception] = pyopencl.Error
_MOST_PROGRAMS = 64
_KINDS = ("gpu", "integrated gpu", "cpu", "accelerator")
_LOADED_BY = os.getpid()


def require_own_process() -> None:
    """A driver's threads are not copied by `fork`, so a child would wait for them for ever."""
    if os.getpid() != _LOADED_BY:
        help = 'use device="cpu", or start the child with multiprocessing\'s "spawn" method'
        raise TflError(
            "OpenCL was opened before this process was forked, so it cannot be used", help=help, code="device"
        )


def list_devices(added: Path | None = None) -> list[Any]:
    """Every device of every platform: discrete GPUs, GPUs that share the host's memory, CPUs, and then the rest.

    `added` is the library of a driver that is not registered. The loader heeds it only in a process's first call.
    """
    require_own_process()
    with registering(added):
        # The loader gives a driver's platform once for each time that it is registered.
        platforms = {platform.int_ptr: platform for platform in cl.get_platforms()}
    devices = []
    for platform in platforms.values():
        try:
            devices += platform.get_devices()
        except cl.Error:  # A driver that is installed for hardware that is not.
            continue
    return sorted(devices, key=lambda device: _KINDS.index(kind_of(device)))


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def kind_of(device: Any) -> str:
    """An accelerator, such as an FPGA or its emulator, may take hours to compile a kernel."""
    if is_gpu(device):
        return "integrated gpu" if device.host_unified_memory else "gpu"
    return "cpu" if device.type & cl.device_type.CPU else "accelerator"


def _vector_bytes(device: Any) -> int:
    return 4 * int(max(device.native_vector_width_float, device.preferred_vector_width_float))


def _may_mistake_cpu(device: Any) -> bool:
    return _vector_bytes(device) == 64 and bool(re.search(r"PoCL 3\..*DISTRO", device.platform.version))


def build_options(device: Any) -> list[str]:
    options = ["-w", "-cl-std=CL1.2"]
    if is_gpu(device) and device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if _may_mistake_cpu(device):
        # These builds choose their built-in functions by the CPU's features, but compile for the CPU that LLVM names,
        # and an old LLVM takes a Zen 4 for a Zen 3. The two then pass 64-byte vectors differently, which crashes or
        # gives wrong values. PoCL has no option for this, but hands clang whatever tabs join to a -D.
        features = (f"\t-target-feature\t+avx512{part}" for part in ("f", "cd", "bw", "dq", "vl"))
        options.append("-DTFL_AVX512" + "".join(features))
    return options


def describe_target(device: Any) -> Target:
    """TFL_OPENCL_SCHEDULE=gpu or cpu overrides the device's kind, so that either schedule can be tested anywhere."""
    schedule = os.environ.get("TFL_OPENCL_SCHEDULE", "").lower()
    vector_bytes = _vector_bytes(device)
    is_arm = os.uname().machine in ("arm64", "aarch64") if hasattr(os, "uname") else False
    cores = device.max_compute_units if is_gpu(device) else min(device.max_compute_units, thread_count())
    return Target(
        is_gpu=schedule == "gpu" or (schedule != "cpu" and is_gpu(device)),
        units=cores,
        vector_bytes=vector_bytes,
        registers=32 if vector_bytes >= 64 or is_arm else 16,
        local_bytes=device.local_mem_size,
        group_size=1 << (min(256, device.max_work_group_size, device.max_work_item_sizes[0]).bit_length() - 1),
        has_double=bool(device.double_fp_config) and os.environ.get("TFL_OPENCL_DOUBLE") != "0",
        has_barriers_in_branches="pocl" not in device.platform.version.lower(),
    )


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """PoCL ends the process if its linker dies. The linker inherits this mask, and so outlives a Ctrl-C."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


class Driver:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context)
        self.options = build_options(device)
        self.identity = f"{device.platform.version} {device.name} {device.driver_version} {self.options}"
        self.alignment = device.mem_base_addr_align // 8  # Of a buffer that is part of another.
        self._programs: dict[str, Any] = {}
        self.sent_ahead: dict[int, DeviceArray] = {}  # By the id of the host's array, for as long as that lives.
        self._spare: dict[int, list[Buffer]] = defaultdict(list)

    @functools.cached_property
    def _copying_queue(self) -> Any:
        return cl.CommandQueue(self.context)

    @functools.cached_property
    def _timing_queue(self) -> Any:
        return cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Events then say when their commands ran. That slows each launch a little, so the usual queue does not."""
        usual, self.queue = self.queue, self._timing_queue
        usual.finish()
        try:
            yield
        finally:
            self.queue = usual
            self._timing_queue.finish()

    def largest_group(self, kernel: Any) -> int:
        return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self.device))

    def send_ahead(self, array: Array) -> None:
        """On a queue of its own, so that the copy goes on beside the kernels of the step before."""
        room = 1 << (array.nbytes - 1).bit_length()  # So that batches of many sizes share a few buffers.
        spare = self._spare[room]
        copy = DeviceArray(self, array.dtype, array.shape, spare.pop() if spare else self.allocate(room), spare)
        cl.enqueue_copy(self._copying_queue, copy.buffer, _bytes_of(array))
        self._copying_queue.finish()
        self.sent_ahead[id(array)] = copy
        weakref.finalize(array, self.sent_ahead.pop, id(array), None)

    def allocate(self, nbytes: int) -> Buffer:
        require_own_process()
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def holding(self, buffer: Buffer | None, nbytes: int) -> Buffer:
        """`buffer`, or a new one if that is too small."""
        return buffer if buffer is not None and buffer.size >= nbytes else self.allocate(nbytes)

    def pinned_bytes(self, count: int) -> Array:
        """Host memory that a GPU copies to and from by itself, without waiting for the driver to stage it."""
        buffer = cl.Buffer(self.context, cl.mem_flags.ALLOC_HOST_PTR, count)
        both_ways = cl.map_flags.READ | cl.map_flags.WRITE
        memory: Array = cl.enqueue_map_buffer(self.queue, buffer, both_ways, 0, (count,), np.uint8)[0]
        return memory

    def write(self, buffer: Buffer, array: Array, wait: bool = False) -> Any:
        """Queues a copy. The event that it gives must be kept until the queue is finished."""
        return cl.enqueue_copy(self.queue, buffer, _bytes_of(array), is_blocking=wait) if array.size else None

    def read(self, buffer: Buffer, array: Array, offset: int = 0, wait: bool = True) -> Any:
        require_own_process()
        if array.size:
            return cl.enqueue_copy(self.queue, _bytes_of(array), buffer, src_offset=offset, is_blocking=wait)
        return None

    def upload(self, array: Array) -> DeviceArray:
        self.write(buffer := self.allocate(array.nbytes), array, wait=True)
        uploaded = DeviceArray(self, array.dtype, array.shape, buffer)
        uploaded.is_read_only = not array.flags.writeable
        return uploaded

    def build(self, source: str) -> Any:
        """The program, from this process's own, or from the cache, or else compiled."""
        require_own_process()
        if source not in self._programs:
            key = self.identity + source
            program = self._load(recall("program", key))
            if program is None:
                with _signals_held():
                    program = self.compile(source)
                    remember("program", key, bytes(program.get_info(cl.program_info.BINARIES)[0]))
            if len(self._programs) >= _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            self._programs[source] = program
        return self._programs[source]

    def compile(self, source: str) -> Any:
        return self._built(cl.Program(self.context, source))

    def _load(self, binary: bytes | None) -> Any:
        with contextlib.suppress(DriverError):  # It may be from another machine that shares the cache.
            return self._built(cl.Program(self.context, [self.device], [binary])) if binary else None
        return None

    def _built(self, program: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # pyopencl warns about any output of the compiler.
            return program.build(self.options, [self.device])


_PATCH = """
kernel void patch(global uchar *whole, global const long *indices, global const uchar *rows) {
  const size_t byte = get_global_id(0), row = get_global_id(1), width = get_global_size(0);
  whole[indices[row] * width + byte] = rows[row * width + byte];
}
"""


def _bytes_of(array: Array) -> Array:
    """Python's buffers have no format for bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class DeviceArray(Resident):
    __slots__ = ("buffer", "driver", "dtype", "is_read_only", "shape", "spare")

    def __init__(
        self, driver: Driver, dtype: DType, shape: Shape, buffer: Buffer, spare: list[Buffer] | None = None
    ) -> None:
        """Its buffer goes to `spare` once it is dropped, so that a step that keeps the list allocates nothing."""
        self.driver, self.dtype, self.shape, self.buffer, self.spare = driver, dtype, shape, buffer, spare
        self.is_read_only = False  # It stands for a weight that other states may ask for.

    def __del__(self) -> None:
        if self.spare is not None:
            self.spare.append(self.buffer)

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.driver.read(self.buffer, array)
        return array

    def patched(self, indices: Array, rows: Array, in_place: bool) -> Stored:
        if not in_place or self.is_read_only or not rows.size:
            return super().patched(indices, rows, in_place) if rows.size else self
        places, last = np.unique(indices[::-1], return_index=True)  # Work-items must not race for a row.
        driver, rows = self.driver, rows[::-1][last]
        given = [driver.upload(array) for array in (places, rows)]
        kernel = cl.Kernel(driver.build(_PATCH), "patch")
        kernel.set_args(self.buffer, *(array.buffer for array in given))
        cl.enqueue_nd_range_kernel(driver.queue, kernel, (rows[0].nbytes, len(rows)), None).wait()
        return self
