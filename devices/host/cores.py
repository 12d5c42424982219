"""The cores that this process may use, and the settings that make libraries keep to them when they load."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from tfl.graphio.diagnostics import TflError

# A container's quota and period, in version 2 and version 1 of Linux's control groups.
_QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
_MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MOST_THREADS = 1024
_THREAD_SETTINGS = ("TFL_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    cores = len(allowed_cores())
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in Path(name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def thread_count() -> int:
    """How many threads a device on this processor runs."""
    text = os.environ.get("TFL_THREADS", "").strip()
    if text and not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MOST_THREADS):
        raise TflError(f"TFL_THREADS is {text}, and must be a number from 1 to {MOST_THREADS}", code="format")
    return int(text) if text else usable_cores()


@contextlib.contextmanager
def threads_set_to(count: int) -> Iterator[None]:
    before, os.environ["TFL_THREADS"] = os.environ.get("TFL_THREADS", ""), str(count)
    try:
        yield
    finally:
        os.environ["TFL_THREADS"] = before


@functools.cache
def host_memory_bytes() -> int:
    try:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (ImportError, ValueError):
        return 2**46
    for name in _MEMORY_LIMIT_FILES:  # Past a container's limit the system kills the process without a word.
        with contextlib.suppress(OSError, ValueError):
            installed = min(installed, int(Path(name).read_text()))
    return min(installed, limit) if limit > 0 else installed


def take_share_of_cores(position: int, sharers: int) -> None:
    """Confines this process to its part of the cores that `sharers` processes may all use."""
    cores, threads = allowed_cores(), max(1, usable_cores() // sharers)
    count = max(1, len(cores) // sharers)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores[position * count % len(cores) :][:count])
    for name in _THREAD_SETTINGS:
        os.environ.setdefault(name, str(threads))


def configure_blas() -> None:
    """After a product, OpenBLAS's threads spin for 2**28 cycles, on cores that a compiled kernel may need next."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")


def configure_pocl() -> None:
    if "POCL_MAX_PTHREAD_COUNT" in os.environ:
        return
    if thread_count() == os.cpu_count():
        # Left alone, Linux often wakes two threads on one core, which halves the speed of a short step.
        os.environ.setdefault("POCL_AFFINITY", "1")
    else:
        os.environ["POCL_MAX_PTHREAD_COUNT"] = str(min(thread_count(), usable_cores()))


@functools.cache
def second_cache_bytes() -> int | None:
    """Of one core, where Linux says."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return None
