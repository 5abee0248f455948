"""`build-image`: the engine's container image, from the engine's own files."""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pca_synth
from pca_synth.errors import InputError, RunError
from pca_synth.events import emit
from pca_synth.io.files import write_file_atomically
from pca_synth.jobs import JobDirectory
from pca_synth.networks.pretrained import WEIGHTS_FILE, locate_weights
from pca_synth.nvidia import has_pre_turing_gpu, is_driver_too_old, query_gpus
from pca_synth.operations.base import PathLike
from pca_synth.operations.system import BuildImage
from pca_synth.remote.containers import Container

# That of the pinned torch on PyPI.
DEFAULT_CUDA_MAJOR_VERSION = 13
SOURCE_DIRECTORY = Path(pca_synth.__file__).parent
# Installed, the Dockerfile is inside the package. In a clone it is at the top.
DOCKER_DIRECTORY = next(
    (path for path in (SOURCE_DIRECTORY / "container", SOURCE_DIRECTORY.parents[1] / "Docker") if path.is_dir()),
    SOURCE_DIRECTORY / "container",
)


def build_image(operation: BuildImage) -> str:
    on, torch, base_image = operation.on, operation.torch, operation.base_image
    wheels, image = operation.wheels, operation.image
    if wheels and not any(Path(wheels).glob("torch-*.whl")):
        raise InputError(f"{wheels} holds no wheel of torch. docs/running.md shows how to fill the directory.")
    torch = choose_torch_build(wheels) if torch == "auto" else torch
    if on == "apptainer":
        Container.from_engine(on).check_engine()
    builder = _find_builder([on] if on in ("docker", "podman") else ["docker", "podman"])
    tag = f"pca-synth:{pca_synth.__version__}" if on == "apptainer" else Container.from_engine(builder, image).image
    with tempfile.TemporaryDirectory(prefix="pcasynth-image-") as name:
        context = _stage_context(Path(name, "context"), wheels)
        variables = {"VERSION": pca_synth.__version__, "TORCH": torch} | (
            {"BASE_IMAGE": base_image} if base_image else {}
        )
        options = [f"--build-arg={key}={value}" for key, value in variables.items()] + ["--network=none"] * bool(wheels)
        _run_stage(
            "Building the image",
            [builder, "build", f"--tag={tag}", "--file", context / "Docker/Dockerfile", *options, context],
            name,
        )
        if on == "apptainer":
            archive, target = Path(name, "image.tar"), Container.from_engine(on, image).image
            _run_stage("Saving the image", [builder, "save", "--output", archive, tag], name)
            with write_file_atomically(Path(target)) as partial:
                _run_stage("Converting the image", [on, "build", partial, f"docker-archive:{archive}"], name)
            tag = target
    emit("note", f"Built {tag}, with torch for the {'CPU' if torch == 'cpu' else 'GPU'}.")
    return tag


def choose_torch_build(wheels: PathLike | None) -> str:
    if wheels:
        return "cuda" if any(Path(wheels).glob("nvidia_*.whl")) else "cpu"
    if not query_gpus("name"):
        return "cpu"
    return "cuda126" if has_pre_turing_gpu() or is_driver_too_old(DEFAULT_CUDA_MAJOR_VERSION) else "cuda"


def _find_builder(engines: list[str]) -> str:
    messages = []
    for engine in engines:
        try:
            Container.from_engine(engine).check_engine()
            return engine
        except InputError as error:
            messages.append(str(error))
    raise InputError(" ".join(messages))


def _stage_context(context: Path, wheels: PathLike | None) -> Path:
    """Laid out as the repository is, so that one Dockerfile serves both."""
    ignored = shutil.ignore_patterns("__pycache__", "container", "wheels", "weights")
    shutil.copytree(SOURCE_DIRECTORY, context / "PCASynth/pca_synth", ignore=ignored, copy_function=shutil.copyfile)
    shutil.copytree(DOCKER_DIRECTORY, context / "Docker", ignore=ignored, copy_function=shutil.copyfile)
    for wheel in Path(wheels).glob("*.whl") if wheels else ():
        (context / "Docker/wheels").mkdir(exist_ok=True)
        shutil.copyfile(wheel, context / "Docker/wheels" / wheel.name)
    try:
        weights = locate_weights()
    except InputError as error:
        emit("warning", f"The image may be unable to train the slice network. {error}")
    else:
        (context / "Docker/weights").mkdir()
        shutil.copyfile(weights, context / "Docker/weights" / WEIGHTS_FILE)
    return context


def _run_stage(stage: str, command: Sequence[object], directory: str) -> None:
    job = JobDirectory(Path(directory))
    with job.log.open("wb") as log:
        child = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        while child.poll() is None:
            emit("progress", stage, fraction=None, seconds_left=None, detail=job.read_log_tail(1)[:80])
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.5)
    finally:
        child.terminate()
    if child.returncode:
        raise RunError(
            f"{stage} failed:\n{job.read_log_tail()}\nCheck the network and the free disk space, or use --wheels."
        )
    emit("progress", stage, fraction=1.0, seconds_left=0)
