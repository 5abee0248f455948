"""`doctor`: what this computer can do, and the remedy for what it cannot."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

from pca_synth import __version__
from pca_synth.errors import InputError
from pca_synth.events import track_progress
from pca_synth.networks.pretrained import REMEDY, REPOSITORY, locate_weights
from pca_synth.nvidia import MIN_DRIVER, is_driver_too_old, query_gpus
from pca_synth.operations.system import Doctor
from pca_synth.remote.containers import ENGINES, GPU_PROBE, Container
from pca_synth.remote.monitoring import get_last_line, run_command
from pca_synth.remote.slurm import check_slurm

LIBRARIES = (
    "torch",
    "numba",
    "scipy",
    "SimpleITK",
    "pydicom",
    "pynetdicom",
    "shapely",
    "gdcm",
    "isal",
    "zlib_ng",
    "safetensors",
    "pydantic",
    "matplotlib",
)
MIN_FREE_GB, RECOMMENDED_FREE_GB = 1, 10


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "advice", "problem"]
    """With advice, PCASynth works, but could do more."""
    finding: str
    remedy: str = ""


def doctor(operation: Doctor) -> list[Check]:
    gpus = query_gpus("name")
    parts = [
        _check_libraries(),
        _check_weights(),
        _check_gpu(gpus),
        *(_check_container(Container.from_engine(name, operation.image), bool(gpus)) for name in ENGINES),
        _check_cluster(),
        _check_disk(Path(operation.folder)),
    ]
    checks = [check for part in track_progress("Checking", parts, len(parts)) for check in part]
    if not any(shutil.which(name) for name in ENGINES):
        checks.insert(
            -1,
            Check(
                "Containers",
                "advice",
                "No container engine.",
                "None is needed. To use one, install Docker, Podman or Apptainer.",
            ),
        )
    return checks


def _check_libraries() -> Iterator[Check]:
    for name in LIBRARIES:
        try:
            import_module(name)
        except (ImportError, OSError) as error:
            yield Check("Engine", "problem", f"{name} cannot be loaded: {error}.", "Install the engine again.")
            return
    yield Check(
        "Engine", "ok", f"PCASynth {__version__} with torch {sys.modules['torch'].__version__}, in {sys.executable}."
    )


def _check_weights() -> Iterator[Check]:
    try:
        yield Check("Weights", "ok", f"{REPOSITORY} is in {locate_weights(download=False).parent}.")
    except InputError:
        remedy = f"The slice network's first training downloads it. Without a network: {REMEDY}"
        yield Check("Weights", "advice", f"No intact copy of {REPOSITORY} is on this computer.", remedy)


def _check_gpu(gpus: list[str]) -> Iterator[Check]:
    if not gpus:
        remedy = "Work runs on the CPU. If there is an NVIDIA GPU, install its driver."
        yield Check("GPU", "advice", "No NVIDIA GPU or driver was found.", remedy)
        return
    yield Check("GPU", "ok", ", ".join(gpus) + ".")
    torch, driver = sys.modules.get("torch"), ", ".join(set(query_gpus("driver_version")))
    cuda = torch and torch.version.cuda
    if not cuda:
        remedy = "Install the engine again, or a CUDA build of torch, or run `pcasynth build-image`."
        yield Check("Driver", "advice", f"Driver {driver}, but this torch is built for the CPU alone.", remedy)
    elif is_driver_too_old(cuda_major_version := int(cuda.split(".")[0])):
        yield Check(
            "Driver",
            "problem",
            f"Driver {driver} is too old for torch's CUDA {cuda}.",
            f"Update it to {MIN_DRIVER[cuda_major_version]} or newer.",
        )
    elif (process := run_command([sys.executable, "-c", GPU_PROBE])).returncode:
        remedy = "Install a torch build for this GPU (for Pascal and Volta, that for CUDA 12.6), or use --device cpu."
        yield Check("Driver", "problem", f"torch cannot compute on the GPU: {get_last_line(process.stderr)}", remedy)
    else:
        yield Check("Driver", "ok", f"Driver {driver} runs torch's CUDA {cuda}.")


def _check_container(container: Container, has_gpu: bool) -> Iterator[Check]:
    name = container.engine.capitalize()
    if not shutil.which(container.engine):
        return
    try:
        container.check_engine()
        yield Check(name, "ok", get_last_line(run_command([container.engine, "--version"]).stdout))
        name += " image"
        is_cuda_image = container.has_cuda_torch()
    except InputError as error:
        finding, _, remedy = str(error).rpartition(". ")
        yield Check(name, "advice", finding + ".", remedy)
        return
    gpu = has_gpu and is_cuda_image
    if problem := container.find_run_problem(gpu):
        remedy = f"Check that {container.engine} runs other images, then build this one again on this computer."
        if gpu and container.engine != "apptainer":
            remedy += " It needs the NVIDIA Container Toolkit, and Podman also `nvidia-ctk cdi generate`."
        yield Check(name, "problem", f"{container.image} does not run: {problem}", remedy)
    elif has_gpu and not is_cuda_image:
        yield Check(
            name, "advice", f"{container.image} cannot use the GPU.", "Run `pcasynth build-image --torch cuda`."
        )
    else:
        yield Check(name, "ok", f"{container.image} runs{', with the GPU' if gpu else ''}.")


def _check_cluster() -> Iterator[Check]:
    if shutil.which("sbatch"):
        try:
            check_slurm()
            yield Check("Slurm", "ok", "The controller answers.")
        except InputError:
            yield Check(
                "Slurm", "advice", "sbatch is installed, but no controller answers.", "Ask the cluster's administrator."
            )


def _check_disk(directory: Path) -> Iterator[Check]:
    existing = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    free_gb = shutil.disk_usage(existing).free / 1e9
    finding = f"{free_gb:.1f} GB free in {existing}."
    if free_gb >= RECOMMENDED_FREE_GB:
        yield Check("Disk", "ok", finding)
    else:
        remedy = "Free some space, or use another disk: a project takes about 1 GB, and a GPU image up to 8 GB."
        yield Check("Disk", "problem" if free_gb < MIN_FREE_GB else "advice", finding, remedy)
