"""Fits PoCL's threads to the cores that this process may use. It reads these settings when it loads."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

# A container's quota and period, in version 2 and version 1 of Linux's control groups.
_QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in Path(name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def configure_pocl() -> None:
    if "POCL_MAX_PTHREAD_COUNT" in os.environ:
        return
    if usable_cores() == os.cpu_count():
        # Left alone, Linux often wakes two threads on one core, which halves the speed of a short step.
        os.environ.setdefault("POCL_AFFINITY", "1")
    else:
        os.environ["POCL_MAX_PTHREAD_COUNT"] = str(usable_cores())
