"""Running the networks' own CPU kernels on as many threads as torch uses.

On Linux, numba and torch share one OpenMP team. A second thread pool would compete with that team's spinning threads.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from torch import Tensor

_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
compile_kernel = numba.njit(**_OPTIONS)
# Without OpenMP, numba aborts the process if two threads launch parallel kernels at once.
_LAUNCH_LOCK = threading.Lock()


def suits_cpu_kernels(features: Tensor) -> bool:
    """They are single-precision. Where a CPU has half precision, torch's kernels use it."""
    return features.is_cpu and features.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def count_parts(size: int, min_size: int) -> int:
    """One part for each thread, unless that would be smaller than `min_size`."""
    return max(min(torch.get_num_threads(), size // min_size), 1)


@compile_kernel
def get_part_bounds(size: int, part: int, part_count: int) -> tuple[int, int]:
    return size * part // part_count, size * (part + 1) // part_count


def _launch_parts(kernel: Any, part_count: int, first: Any, second: Any, third: Any, fourth: Any) -> None:
    for part in numba.prange(part_count):
        kernel(numba.intp(part), part_count, first, second, third, fourth)


@cache
def _compile_launcher(*argument_types: Any) -> Callable[..., None]:
    """The kernel is passed by address. Linked into a parallel loop, it would take four times as long to compile."""
    kernel_type = numba.types.FunctionType(numba.void(numba.intp, numba.intp, *argument_types))
    return numba.njit(numba.void(kernel_type, numba.intp, *argument_types), parallel=True, **_OPTIONS)(_launch_parts)


def run_parts(kernel: Callable[..., None], part_count: int, *arguments: Any) -> None:
    """`kernel(part, part_count, *arguments)` for each part, in parallel. There must be four `arguments`."""
    if part_count == 1:
        kernel(0, 1, *arguments)
        return
    with _LAUNCH_LOCK:
        thread_count = torch.get_num_threads()
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
        # On first use, numba sizes the shared team to every processor, whatever limit torch was given.
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        _compile_launcher(*map(numba.typeof, arguments))(kernel, part_count, *arguments)
