"""Installing the engine's Python environment, and running the extension's engine source in it as a child process."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import qt
import slicer

import pca_synth
from pca_synth.host_paths import get_data_directory
from pca_synth.jobs import WORKER_MODULE, JobDirectory
from pca_synth.nvidia import has_pre_turing_gpu
from pca_synth.operations.base import Operation, PathLike
from pca_synth.operations.slicer_bridge import DescribeEngine
from pca_synth.operations.system import BuildImage, Doctor
from PCASynthLib.arguments import requirePath, resolvePaths, toAbsolutePath
from PCASynthLib.process import SCRATCH_PREFIX, EngineError, Process
from PCASynthLib.task import Steps, launchTask

ENGINE_SOURCE_DIRECTORY = Path(pca_synth.__file__).parent
PYTHON_SETTING = "PCASynth/EnginePython"
PYTHON_VARIABLE = "PCASYNTH_PYTHON"
UV_REQUIREMENT = "uv>=0.8,<1"


@contextmanager
def createScratchDirectory() -> Iterator[Path]:
    """A temporary directory that only the user can read, because it holds patient data."""
    with tempfile.TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=slicer.app.temporaryPath, ignore_cleanup_errors=True
    ) as name:
        yield Path(name)


def getInterpreterPath(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


class Engine:
    @property
    def python(self) -> str:
        """The engine's interpreter, or an empty string until one has been set up."""
        path = os.environ.get(PYTHON_VARIABLE) or str(qt.QSettings().value(PYTHON_SETTING, "") or "")
        return path if Path(path).is_file() else ""

    def install(self, wheels: PathLike | None = None, wait: bool = True, *, mirror: str | None = None) -> Any:
        """Install a private environment with the torch build for this computer, without asking for confirmation.

        With `wheels`, everything is installed from that directory and nothing is downloaded. `mirror` is the URL of
        a package index to use instead of PyPI. The engine in use stays until the new one has been checked.
        """
        return launchTask(self._installEnvironment(toAbsolutePath(wheels) if wheels else None, mirror), wait)

    def useExisting(self, python: PathLike, wait: bool = True) -> Any:
        """Select `python`, an interpreter or environment directory, after checking that the engine runs in it."""
        path = requirePath(python, "a Python interpreter")
        return launchTask(self._selectInterpreter(getInterpreterPath(path) if path.is_dir() else path), wait)

    def describe(self, wait: bool = True) -> Any:
        """The engine's version, its torch build and the visible GPUs."""
        return launchTask(self.call(DescribeEngine()), wait)

    def doctor(self, folder: PathLike | None = None, wait: bool = True) -> Any:
        """A list of checks, each with a `name`, a `status`, a `finding` and a `remedy`."""
        return launchTask(self.call(Doctor(folder or Path.home())), wait)

    def buildImage(
        self, on: str = "auto", wheels: PathLike | None = None, baseImage: str | None = None, wait: bool = True
    ) -> Any:
        """Build the container image for "docker", "podman" or "apptainer". Returns its name."""
        return launchTask(self.call(BuildImage(on, wheels=wheels, base_image=baseImage)), wait)

    def call(self, operation: Operation[Any], python: PathLike | None = None) -> Steps:
        """For `yield from`: run `operation` in a temporary job directory, and return its result as JSON values."""
        with createScratchDirectory() as scratchDirectory:
            return (yield self.start(JobDirectory(scratchDirectory), operation, python))

    def start(self, job: JobDirectory, operation: Operation[Any], python: PathLike | None = None) -> Process:
        operation = resolvePaths(operation)
        if not (python := python or self.python):
            raise EngineError('The engine is not set up. Press "Install engine", or call logic.engine.install().')
        job.write_request(operation)
        environment = _getChildEnvironment() | {"PYTHONPATH": str(ENGINE_SOURCE_DIRECTORY.parent), "PYTHONUTF8": "1"}
        return Process(job).start([python, "-m", WORKER_MODULE, job.path], environment)

    def _selectInterpreter(self, python: Path) -> Steps:
        description = yield from self.call(DescribeEngine(), python)
        qt.QSettings().setValue(PYTHON_SETTING, str(python))
        return description

    def _installEnvironment(self, wheels: Path | None, mirror: str | None) -> Steps:
        # uv fetches a Python that needs none of Slicer's launcher settings.
        request, dataDirectory = _getPythonRequest(), get_data_directory()
        # Two directories take turns, since a training may still be running in the present one.
        inUse = {self.python, str(qt.QSettings().value(PYTHON_SETTING, ""))}
        isFirstInUse = str(getInterpreterPath(dataDirectory / "engine")) in inUse
        environmentDirectory = dataDirectory / ("engine-2" if isFirstInUse else "engine")
        python = getInterpreterPath(environmentDirectory)
        indexOptions = ["--no-index", "--find-links", wheels] if wheels else ["--index-url", mirror] if mirror else []
        uvVariables = {"UV_PYTHON_INSTALL_DIR": str(dataDirectory / "python"), "UV_NO_CACHE": "1"}
        # A hospital's proxy has its certificate in the system's store. Older versions of uv read the first name.
        variables = _getChildEnvironment() | uvVariables | {"UV_NATIVE_TLS": "1", "UV_SYSTEM_CERTS": "1"}
        variables.setdefault("UV_COMPILE_BYTECODE", "1")
        with createScratchDirectory() as scratchDirectory:

            def startStage(stage: str, command: list[Any], variables: dict[str, str] = variables) -> Process:
                return Process(JobDirectory(scratchDirectory), stage).start(command, variables)

            uvDirectory, slicerPython = scratchDirectory / "uv", shutil.which("PythonSlicer") or sys.executable
            command = [slicerPython, "-m", "pip", "install", "--target", uvDirectory, *indexOptions, UV_REQUIREMENT]
            yield startStage("Installing uv", command, dict(os.environ))
            uv = next(path for path in uvDirectory.rglob("uv*") if path.name in ("uv", "uv.exe") and path.is_file())
            options: list[Any] = ["--offline"] if wheels else []
            command = [uv, "venv", "--clear", "--no-project", "--python", request, *options, environmentDirectory]
            yield startStage("Creating the environment", command)
            # A copy, because uv truncates a requirements file's path at a space.
            shutil.copy(ENGINE_SOURCE_DIRECTORY / "requirements.txt", scratchDirectory)
            options = [
                *(indexOptions or ["--torch-backend", chooseTorchBackend()]),
                "--requirements",
                "requirements.txt",
            ]
            command = [uv, "pip", "install", "--python", python, *options]
            yield startStage("Installing torch and the other libraries", command)
        return (yield from self._selectInterpreter(python))


def _getChildEnvironment() -> dict[str, str]:
    """The environment without the launcher's variables, which would make another Python load Slicer's libraries."""
    excludedNames = ("PYTHONHOME", "PYTHONPATH", "ITK_AUTOLOAD_PATH", "VIRTUAL_ENV")
    return {name: value for name, value in slicer.util.startupEnvironment().items() if name not in excludedNames}


def chooseTorchBackend() -> str:
    """uv's `auto` goes by the driver alone, and its newest builds have no kernels for Pascal or Volta."""
    return "cu126" if has_pre_turing_gpu() else "auto"


def _getPythonRequest() -> str:
    if sys.platform != "darwin":
        return ">=3.11,<3.14"
    # Slicer runs as an Intel program on Apple silicon, and torch no longer has builds for those.
    if subprocess.run(["/usr/sbin/sysctl", "-n", "hw.optional.arm64"], capture_output=True).stdout.strip() != b"1":
        raise EngineError("torch has no current build for Intel Macs. Use another computer.")
    return "cpython-3.12-macos-aarch64-none"
