"""What the NVIDIA driver reports, whichever torch is installed. Slicer imports this too."""

import re
import subprocess

TIMEOUT_SECONDS = 60
# The oldest Linux drivers that each major version of CUDA runs on.
MIN_DRIVER = {11: 450, 12: 525, 13: 580}
TURING_CAPABILITY = 7.5


def query_gpus(field: str) -> list[str]:
    """One value for each GPU, or none if there is no working driver."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in output.splitlines() if line.strip()]


def _query_versions(field: str) -> list[float]:
    return [float(match[0]) for value in query_gpus(field) if (match := re.match(r"\d+\.\d+", value))]


def has_pre_turing_gpu() -> bool:
    """Pascal and Volta, for which torch has kernels only in its build for CUDA 12.6."""
    return any(capability < TURING_CAPABILITY for capability in _query_versions("compute_cap"))


def is_driver_too_old(cuda_major_version: int) -> bool:
    return any(version < MIN_DRIVER.get(cuda_major_version, 0) for version in _query_versions("driver_version"))
