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
from typing import Any

import numpy as np

from tfl.devices.cache.store import recall, remember, scratch_folder
from tfl.devices.compiler.target import Target
from tfl.devices.host.cores import configure_pocl, thread_count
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


def list_devices() -> list[Any]:
    """Every device of every platform: discrete GPUs, GPUs that share the host's memory, CPUs, and then the rest."""
    require_own_process()
    devices = []
    for platform in cl.get_platforms():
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


def is_pocl(device: Any) -> bool:
    return "pocl" in device.platform.version.lower()


def _vector_bytes(device: Any) -> int:
    return 4 * int(max(device.native_vector_width_float, device.preferred_vector_width_float))


def _may_mistake_cpu(device: Any) -> bool:
    return _vector_bytes(device) == 64 and bool(re.search(r"PoCL 3\..*DISTRO", device.platform.version))


def build_options(device: Any) -> str:
    options = "-w -cl-std=CL1.2"
    if is_gpu(device):
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return options + " -cl-fp32-correctly-rounded-divide-sqrt" * bool(exact)
    if _may_mistake_cpu(device):
        # These builds choose their built-in functions by the CPU's features, but compile for the CPU that LLVM names,
        # and an old LLVM takes a Zen 4 for a Zen 3. The two then pass 64-byte vectors differently, which crashes or
        # gives wrong values. PoCL has no option for this, but hands clang whatever tabs join to a -D.
        features = (f"\t-target-feature\t+avx512{part}" for part in ("f", "cd", "bw", "dq", "vl"))
        return options + " -DTFL_AVX512" + "".join(features)
    return options


def describe_target(device: Any) -> Target:
    """TFL_OPENCL_SCHEDULE=gpu or cpu overrides the device's kind, so that either schedule can be tested anywhere."""
    schedule = os.environ.get("TFL_OPENCL_SCHEDULE", "").lower()
    # The remedy in `build_options` holds in the functions that one launch calls, and not in a kernel's own body. There,
    # even two vectors side by side must stay under 64 bytes.
    vector_bytes = 16 if schedule == "cpu" and _may_mistake_cpu(device) else _vector_bytes(device)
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
        in_process=not schedule
        and is_pocl(device)
        and bool(device.type & cl.device_type.CPU and device.host_unified_memory),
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
        copy = DeviceArray(self, array.dtype, array.shape, room, self._spare[room])
        cl.enqueue_copy(self._copying_queue, copy.buffer, _bytes_of(array))
        self._copying_queue.finish()
        self.sent_ahead[id(array)] = copy
        weakref.finalize(array, self.sent_ahead.pop, id(array), None)

    def allocate(self, nbytes: int) -> Buffer:
        require_own_process()
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def write(self, buffer: Buffer, array: Array) -> Any:
        """Queues a copy. The event that it gives must be kept until the queue is finished."""
        if array.size:
            return cl._cl._enqueue_write_buffer(self.queue, buffer, _bytes_of(array), is_blocking=False)
        return None

    def read(self, buffer: Buffer, array: Array, offset: int = 0, wait: bool = True) -> Any:
        require_own_process()
        if array.size:
            return cl._cl._enqueue_read_buffer(self.queue, buffer, _bytes_of(array), offset, is_blocking=wait)
        return None

    def upload(self, array: Array) -> DeviceArray:
        result = DeviceArray(self, array.dtype, array.shape, array.nbytes)
        if event := self.write(result.buffer, array):
            event.wait()
        return result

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
        return self._built(cl._cl._Program(self.context, source))

    def _load(self, binary: bytes | None) -> Any:
        with contextlib.suppress(DriverError):  # It may be from another machine that shares the cache.
            return self._built(cl._cl._Program(self.context, [self.device], [binary])) if binary else None
        return None

    def _built(self, program: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # pyopencl warns about any output of the compiler.
            try:
                program._build(self.options.encode(), [self.device])
            except DriverError as error:
                error.add_note(program.get_build_info(self.device, cl.program_build_info.LOG).strip())
                raise
        return program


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
    __slots__ = ("buffer", "driver", "dtype", "shape", "spare")

    def __init__(
        self, driver: Driver, dtype: DType, shape: Shape, nbytes: int, spare: list[Buffer] | None = None
    ) -> None:
        """Its buffer comes from `spare` and goes back there, so that a step that keeps the list allocates nothing."""
        self.driver, self.dtype, self.shape, self.spare = driver, dtype, shape, spare
        self.buffer = None
        self.buffer = spare.pop() if spare else driver.allocate(nbytes)

    def __del__(self) -> None:
        if self.buffer is not None and self.spare is not None:
            self.spare.append(self.buffer)

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.driver.read(self.buffer, array)
        return array

    def patched(self, indices: Array, rows: Array, in_place: bool) -> Stored:
        if not in_place or not rows.size:
            return super().patched(indices, rows, in_place) if rows.size else self
        places, last = np.unique(indices[::-1], return_index=True)  # Work-items must not race for a row.
        driver, rows = self.driver, rows[::-1][last]
        given = [driver.upload(array) for array in (places, rows)]
        kernel = cl.Kernel(driver.build(_PATCH), "patch")
        kernel.set_args(self.buffer, *(array.buffer for array in given))
        cl.enqueue_nd_range_kernel(driver.queue, kernel, (rows[0].nbytes, len(rows)), None).wait()
        return self
