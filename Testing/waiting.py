import time
from pathlib import Path


def wait_until(condition, timeout_seconds=120, pause=lambda: time.sleep(0.1)):
    """Polls until `condition` returns a truthy value, and returns it."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        pause()
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
