"""Independent jobs on all cores. Threads suffice: the kernels and decompression release the interpreter lock."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

import numpy  # noqa: F401  (loads the BLAS library that `_THREAD_POOLS` must find)
from threadpoolctl import ThreadpoolController

from pca_synth.events import track_progress
from pca_synth.startup import count_usable_cores, read_memory_limit

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each worker holds a whole scan, so memory rather than cores sets the limit on large machines.
MAX_WORKERS, BYTES_PER_WORKER = 16, 2**30
# Created once, on import: listing the loaded libraries can deadlock with another thread that is loading one.
_THREAD_POOLS = ThreadpoolController()


def get_worker_count() -> int:
    return int(min(count_usable_cores(), MAX_WORKERS, max(read_memory_limit() / BYTES_PER_WORKER - 1, 1)))


def map_in_parallel(stage: str, job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`job` on every item, with progress. Results are in order, and the first error cancels the rest."""
    with _open_pool() as pool:
        return list(track_progress(stage, pool.map(bind_context(job), items), len(items)))


def map_without_progress(job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    with _open_pool() as pool:
        return list(pool.map(bind_context(job), items))


@contextmanager
def start_in_background(job: Callable[[], Result]) -> Iterator[Future[Result]]:
    """Runs `job` in another thread beside the block, which waits for it before it ends."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(copy_context().run, job)


def bind_context(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`function` with the calling thread's event listeners, for another thread to call."""
    context = copy_context()
    return lambda item: context.copy().run(function, item)


@contextmanager
def _open_pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(get_worker_count())
    try:
        with _THREAD_POOLS.limit(limits=1, user_api="blas"):
            yield pool
    finally:
        pool.shutdown(cancel_futures=True)
