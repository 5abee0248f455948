"""Monitoring a job that runs elsewhere, through its job directory."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pca_synth.errors import InputError, RunError
from pca_synth.events import Event, emit
from pca_synth.host_paths import to_windows_paths
from pca_synth.jobs import JobDirectory

TOOL_TIMEOUT_SECONDS = 60


def run_command(command: Sequence[object]) -> subprocess.CompletedProcess[str]:
    """Run a quick command of another tool. One that is absent or hangs counts as having failed."""
    arguments = [str(part) for part in command]
    try:
        return subprocess.run(
            arguments,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TOOL_TIMEOUT_SECONDS,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 127, "", str(error))


def get_last_line(text: str) -> str:
    return (text.strip().splitlines() or [""])[-1]


@contextmanager
def create_jobs_directory(parent: Path) -> Iterator[Path]:
    """Inside the output directory, the only one that the other side is sure to see."""
    directory = Path(tempfile.mkdtemp(prefix=".jobs-", dir=parent))
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


class JobMonitor:
    def __init__(self, job: JobDirectory, stage: str) -> None:
        self.job = job
        self.progress = Event("progress", stage, {"fraction": 0.0, "seconds_left": None})
        self.final_event: Event | None = None

    def read_events(self, forward: bool = True) -> None:
        """Read the job's new events and, with `forward`, emit them in this process."""
        for event in self.job.read_new_events():
            event = Event(event.kind, _translate_paths(event.message), _translate_paths(event.data))
            if event.kind in ("result", "error"):
                self.final_event = event
            elif event.kind == "progress":
                self.progress = event
            if forward and event.kind not in ("result", "error"):
                emit(event.kind, event.message, **event.data)

    def repeat_progress(self) -> None:
        """Lets a listener cancel while the job emits nothing."""
        emit("progress", self.progress.message, **self.progress.data)

    @property
    def is_final(self) -> bool:
        """Whether a retry is pointless: the job has succeeded, or its input is invalid."""
        return bool(self.final_event and self.final_event.data.get("status") != 1)

    def get_result(self, crash_message: str) -> Any:
        """What the operation returned. `crash_message` is raised if the job ended with no final event."""
        if self.final_event and self.final_event.kind == "result":
            return self.final_event.data["value"]
        if self.final_event and self.final_event.data["status"] == 2:
            raise InputError(self.final_event.message)
        raise RunError(self.final_event.message if self.final_event else crash_message)


def _translate_paths(value: Any) -> Any:
    if os.name != "nt":
        return value
    if isinstance(value, dict):
        return {key: _translate_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_translate_paths, value))
    return to_windows_paths(value) if isinstance(value, str) else value
