"""Choosing the thread count while training. A thread on a core that another program uses holds up all the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

TRIAL_STEPS, FIRST_TRIAL_STEP, STEPS_PER_CYCLE = 4, 8, 120


class ThreadTuner:
    """Now and then tries the other of all threads and half of them, and keeps the faster.

    The thread count affects rounding, so a run that must be reproducible has `is_enabled` false.
    """

    def __init__(self, is_enabled: bool) -> None:
        full_count = torch.get_num_threads()
        self._counts = [full_count, max(full_count // 2, 1) if is_enabled else full_count]
        """The one in use first."""
        self._step, self._durations = 0, list[float]()

    @contextmanager
    def time_step(self) -> Iterator[None]:
        phase, self._step = (self._step - FIRST_TRIAL_STEP) % STEPS_PER_CYCLE, self._step + 1
        if (count := self._counts[phase < TRIAL_STEPS]) != torch.get_num_threads():
            torch.set_num_threads(count)
        started = time.perf_counter()
        yield
        self._durations = [*self._durations[1 - 2 * TRIAL_STEPS :], time.perf_counter() - started]
        if phase == TRIAL_STEPS - 1 and median(self._durations[TRIAL_STEPS:]) < median(self._durations[:TRIAL_STEPS]):
            self._counts.reverse()

    def close(self) -> None:
        torch.set_num_threads(max(self._counts))
