"""The cores that this process may use, and the settings that make libraries keep to them when they load."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tfl.graphio.diagnostics import TflError

_OWN_GROUPS, _GROUP_TREE = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# A quota and its period, and a limit of memory, in version 2 and version 1 of Linux's control groups.
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
_MEMORY_LIMIT_FILES = (["memory.max"], ["memory.limit_in_bytes"])
MOST_THREADS = 1024
_THREAD_SETTINGS = ("TFL_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    return min([len(allowed_cores()), *_core_quotas()])


@functools.cache
def _core_quotas() -> list[int]:
    return [math.ceil(quota / period) for quota, period in _group_limits("cpu", _QUOTA_FILES) if quota > 0]


def _group_limits(controller: str, spellings: Iterable[list[str]]) -> Iterator[list[int]]:
    """The numbers that this process's control group sets, and each group above it. A container's limits are at the
    root of the tree that it sees, and those of systemd and Slurm are further down."""
    try:
        memberships = [line.split(":", 2) for line in os.fsdecode(_OWN_GROUPS.read_bytes()).splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and controller not in controllers.split(","):  # Version 2 names none.
            continue
        root, group = _GROUP_TREE / controller if controllers else _GROUP_TREE, Path(path.lstrip("/"))
        for folder, files in itertools.product((group, *group.parents), spellings):
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
                yield [int(word) for name in files for word in (root / folder / name).read_text().split()]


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
    for (allowed,) in _group_limits("memory", _MEMORY_LIMIT_FILES):  # Past one, the process is killed without a word.
        installed = min(installed, allowed)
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
def processor_name() -> str:
    import platform

    with contextlib.suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return " ".join(line.partition(":")[2].split())
    return platform.processor() or platform.machine()


@functools.cache
def second_cache_bytes() -> int | None:
    """Of one core, where Linux says."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return None
