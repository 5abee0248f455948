"""This process's limits, and its tuning at start-up."""

import atexit
import gc
import math
import os
from pathlib import Path

CPU_QUOTA_FILE, MEMORY_LIMIT_FILE = Path("/sys/fs/cgroup/cpu.max"), Path("/sys/fs/cgroup/memory.max")
HUGE_PAGE_FILE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
# GNU OpenMP's default is 300,000. A thread that spins so long uses up its turn on a core that another program shares.
SPIN_COUNT = 10_000


def count_usable_cores() -> int:
    """Those that this process may run on, within its container's CPU quota."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, _read_cpu_quota() or core_count)


def _read_kernel_setting(path: Path) -> list[str]:
    return path.read_text().split() if path.is_file() else ["max"]


def _read_cpu_quota() -> int | None:
    quota, *period = _read_kernel_setting(CPU_QUOTA_FILE)
    return None if quota == "max" else math.ceil(int(quota) / int(period[0]))


def read_memory_limit() -> float:
    """This container's limit in bytes, or infinity."""
    (limit,) = _read_kernel_setting(MEMORY_LIMIT_FILE)
    return math.inf if limit == "max" else int(limit)


def set_torch_defaults() -> None:
    """Has an effect only before torch is imported."""
    os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
    if _read_cpu_quota():
        # torch would start a thread for each of the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(count_usable_cores()))
    if "[madvise]" in _read_kernel_setting(HUGE_PAGE_FILE):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune_process() -> None:
    """For a process that executes one operation."""
    set_torch_defaults()
    # Cycle detection over the objects of torch and numba, while loading and on exit, takes most of a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
