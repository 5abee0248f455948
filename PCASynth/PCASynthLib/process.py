"""Child processes that are polled, without blocking, and that can keep running after Slicer exits."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import slicer

from pca_synth.events import Event
from pca_synth.jobs import JobDirectory, get_modification_time

CANCEL_TIMEOUT_SECONDS = 8.0
"""The time that a cancelled job has to save its state and exit, before it is killed."""
HEARTBEAT_TIMEOUT_SECONDS = 15.0
READ_TIMEOUT_SECONDS = 120.0
SCRATCH_PREFIX = "PCASynth-"


class EngineError(RuntimeError):
    """A job failed. The message gives the cause and the remedy; `status` is 2 for invalid input, else 1."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def killProcessTree(pid: int) -> None:
    """`pid` must be a process group leader, as every child that `Process` starts is."""
    if sys.platform == "win32":
        subprocess.run(
            ["taskkill", "/T", "/F", "/PID", str(pid)], creationflags=subprocess.CREATE_NO_WINDOW, check=False
        )
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def _omitScratchDirectory(message: str) -> str:
    """The engine knows a node only by its temporary copy, whose directory means nothing to the user."""
    prefix = re.escape(str(Path(slicer.app.temporaryPath, SCRATCH_PREFIX)))
    return re.sub(rf"{prefix}\w+[/\\]", "", message)


class Process:
    """An engine job or, with a `stage` name, any other command. Its output goes to `job.log`."""

    def __init__(self, job: JobDirectory, stage: str | None = None) -> None:
        self.job, self._stage = job, stage
        self._child: subprocess.Popen[bytes] | None = None
        self._finalEvent: Event | None = None
        self._killDeadline: float | None = None
        self._failureDeadline: float | None = None
        self._lastHeartbeatTime, self._secondsSinceHeartbeat, self._lastPollTime = 0.0, 0.0, time.monotonic()

    def start(self, command: Sequence[Any], environment: Mapping[str, str]) -> "Process":
        options: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
        # A file rather than a pipe, which would break when Slicer closes.
        with self.job.log.open("wb") as log:
            try:
                self._child = subprocess.Popen(
                    [str(part) for part in command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    cwd=self.job.path,
                    **options,
                )
            except OSError as error:
                raise EngineError(f"{command[0]} cannot be started: {error.strerror}. Set the engine up.") from error
        if not self._stage:
            # Written immediately, so that `findRunning` detects a job that is still starting.
            self.job.heartbeat.write_text(str(self._child.pid))
        return self

    @classmethod
    def findRunning(cls, job: JobDirectory) -> "Process | None":
        """The process of `job` if its heartbeat is recent, whichever Slicer instance started it."""
        heartbeatTime = get_modification_time(job.heartbeat)
        return cls(job) if heartbeatTime and time.time() - heartbeatTime < HEARTBEAT_TIMEOUT_SECONDS else None

    def poll(self) -> tuple[list[Event], bool]:
        """The new events, and whether the process has ended. A network share may fail for a while."""
        try:
            result = self._readState()
        except OSError:
            self._failureDeadline = self._failureDeadline or time.monotonic() + READ_TIMEOUT_SECONDS
            if time.monotonic() > self._failureDeadline:
                raise
            return [], False
        self._failureDeadline = None
        return result

    def _readState(self) -> tuple[list[Event], bool]:
        if self._killDeadline and time.monotonic() > self._killDeadline:
            self.kill()
        hasEnded = self._hasEnded()
        if hasEnded and self._killDeadline and self._child:
            killProcessTree(self._child.pid)
        if self._stage:
            detail = self.job.read_log_tail(1)[:100]
            return [
                Event("progress", self._stage, {"fraction": None, "seconds_left": None, "detail": detail})
            ], hasEnded
        events = [replace(event, message=_omitScratchDirectory(event.message)) for event in self.job.read_new_events()]
        self._finalEvent = next((event for event in events if event.kind in ("result", "error")), self._finalEvent)
        return events, hasEnded

    def _hasEnded(self) -> bool:
        if self._child:
            return self._child.poll() is not None
        heartbeatTime, now = get_modification_time(self.job.heartbeat), time.monotonic()
        # A long gap between polls means that the computer was suspended, and the job too.
        self._secondsSinceHeartbeat = (
            0.0
            if heartbeatTime != self._lastHeartbeatTime
            else self._secondsSinceHeartbeat + min(now - self._lastPollTime, 1.0)
        )
        self._lastHeartbeatTime, self._lastPollTime = heartbeatTime, now
        return not heartbeatTime or self._secondsSinceHeartbeat > HEARTBEAT_TIMEOUT_SECONDS

    def cancel(self) -> None:
        self.job.cancel.touch()
        self._killDeadline = self._killDeadline or time.monotonic() + (0 if self._stage else CANCEL_TIMEOUT_SECONDS)

    def kill(self) -> None:
        if self._child:
            killProcessTree(self._child.pid)
            self._child.wait()
        elif self.findRunning(self.job):
            with contextlib.suppress(OSError, ValueError):
                killProcessTree(int(self.job.heartbeat.read_text()))
        self.job.heartbeat.unlink(missing_ok=True)

    def getResult(self) -> Any:
        """The job's return value, once the process has ended. Raises `EngineError` if it failed."""
        status = self._child.returncode if self._child else None
        self.job.heartbeat.unlink(missing_ok=True)
        if self._finalEvent and self._finalEvent.kind == "result":
            return self._finalEvent.data["value"]
        if self._finalEvent:
            raise EngineError(self._finalEvent.message, self._finalEvent.data["status"])
        if self._stage and status == 0:
            return None
        if self._stage:
            raise EngineError(
                f"{self._stage} failed:\n{self.job.read_log_tail()}\n"
                "Check the internet connection and the free disk space, or install from a wheel directory."
            )
        raise EngineError(
            f"The engine stopped unexpectedly (status {status}), perhaps for lack of memory. "
            f"Finished work is kept: start again to continue.\n{self.job.read_log_tail()}"
        )
