"""Docker, Podman and Apptainer: their images, their command lines, and a job run in one."""

import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pca_synth import __version__
from pca_synth.errors import InputError
from pca_synth.host_paths import get_data_directory, to_container_path
from pca_synth.jobs import WORKER_MODULE, JobDirectory
from pca_synth.remote.monitoring import JobMonitor, get_last_line, run_command
from pca_synth.remote.mounts import Mount

ENGINES = ("docker", "podman", "apptainer")
IMAGE_VARIABLE = "PCASYNTH_IMAGE"
VERSION_LABEL, TORCH_LABEL = "org.opencontainers.image.version", "pca-synth.torch"
PYTHON, KERNEL_CACHE = "/opt/pcasynth/bin/python", "/tmp/numba"
# Replicas on several GPUs exchange gradients through it, and the engines' default is 64 MB.
SHARED_MEMORY = "8g"
GPU_FLAGS = {"docker": ["--gpus", "all"], "podman": ["--device", "nvidia.com/gpu=all"], "apptainer": ["--nv"]}
GPU_PROBE = "import torch; torch.ones(1, device='cuda').add(1).item()"
POLL_SECONDS, GRACE_SECONDS = 0.2, 3.0


def _list_tuning_variables() -> list[str]:
    """This computer's limits on threads and GPUs, and choice of numerical kernels, for a container too."""
    return [name for name in os.environ if name.startswith(("OMP_", "OPENBLAS_", "MKL_", "CUDA_VISIBLE_DEVICES"))]


def _prepare_kernel_cache() -> list[Mount]:
    """Without this mount, every container would spend half a minute compiling the numba kernels again."""
    directory = get_data_directory() / "container-kernels"
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return []
    return [Mount(str(directory), KERNEL_CACHE, writable=True)]


def _make_container_name() -> str:
    return f"pcasynth-{uuid.uuid4().hex[:12]}"


@dataclass(frozen=True)
class Container:
    engine: str
    image: str

    @classmethod
    def from_engine(cls, engine: str, image: str = "") -> "Container":
        default = (
            str(get_data_directory() / f"pca-synth-{__version__}.sif")
            if engine == "apptainer"
            else f"pca-synth:{__version__}"
        )
        image = image or os.environ.get(IMAGE_VARIABLE) or default
        return cls(engine, str(Path(image).absolute()) if engine == "apptainer" else image)

    def check_engine(self) -> None:
        if not shutil.which(self.engine):
            raise InputError(f"{self.engine} is not installed or not on the PATH. Install it, or use --on local.")
        process = run_command([self.engine, "--version" if self.engine == "apptainer" else "info"])
        if process.returncode:
            cause = get_last_line(process.stderr) or "no output"
            raise InputError(
                f"{self.engine} does not work: {cause.rstrip('.')}. Start it and check your permission to use it."
            )

    def check_image(self) -> dict[str, str]:
        """Returns its labels."""
        build = f"Build it with `pcasynth build-image --on {self.engine}`, or the Build image button."
        if self.engine == "apptainer":
            process = run_command([self.engine, "inspect", "--json", "--labels", self.image])
        else:
            process = run_command(
                [self.engine, "image", "inspect", "--format", "{{json .Config.Labels}}", "--", self.image]
            )
        if process.returncode:
            self.check_engine()
            raise InputError(f"{self.engine} has no image {self.image}. {build}")
        labels = json.loads(process.stdout) or {}
        labels = labels["data"]["attributes"].get("labels", {}) if self.engine == "apptainer" else labels
        if (version := labels.get(VERSION_LABEL)) != __version__:
            found = f"PCASynth {version}" if version else "no PCASynth"
            raise InputError(f"The image {self.image} holds {found}, but this is {__version__}. {build}")
        return labels

    def has_cuda_torch(self) -> bool:
        return self.check_image().get(TORCH_LABEL, "").startswith("cuda")

    def find_run_problem(self, gpu: bool) -> str | None:
        """Why the image cannot run, or with `gpu` cannot compute on it. None if it can."""
        program = ["-c", GPU_PROBE if gpu else "import pca_synth"]
        process = run_command(self.build_command(_make_container_name(), [], gpu, program))
        return get_last_line(process.stderr) or "no output" if process.returncode else None

    def build_command(self, name: str, mounts: Sequence[Mount], gpu: bool, program: Sequence[str]) -> list[str]:
        """Runs `program` in the image's Python, as this user, with no network and nothing else of this computer."""
        shared_options = [part for mount in mounts for part in ("--mount", mount.argument)] + (
            GPU_FLAGS[self.engine] if gpu else []
        )
        if self.engine == "apptainer":
            isolation = ["--containall", "--no-privs", "--no-eval", "--net", "--network", "none", "--pwd", "/"]
            return [self.engine, "exec", *isolation, *shared_options, self.image, PYTHON, *program]
        return [
            *(self.engine, "run", "--rm", "--name", name, "--pull", "never", "--network", "none"),
            *("--read-only", "--tmpfs", "/tmp:rw,exec,mode=1777", "--shm-size", SHARED_MEMORY, "--cap-drop", "all"),
            # Without SELinux labels, which could be set only by changing the user's files.
            *("--security-opt", "no-new-privileges", "--security-opt", "label=disable"),
            *self._get_user_options(),
            *(f"--env={variable}" for variable in _list_tuning_variables()),
            *shared_options,
            *("--entrypoint", PYTHON, self.image, *program),
        ]

    def _get_user_options(self) -> list[str]:
        if sys.platform == "win32":
            return []
        user = ["--user", f"{os.getuid()}:{os.getgid()}"]
        if self.engine == "podman":
            return ["--userns", "keep-id", *user] if os.getuid() else user
        # In rootless Docker, the container's root is the user.
        if "rootless" in run_command(["docker", "info", "--format", "{{.SecurityOptions}}"]).stdout:
            return ["--user", "0:0"]
        return user + [part for group in os.getgroups() for part in ("--group-add", str(group))]

    def run_job(self, job: JobDirectory, mounts: Sequence[Mount], gpu: bool) -> Any:
        """Execute a requested job, forward its events, and leave no container behind however it ends."""
        name, monitor = _make_container_name(), JobMonitor(job, f"Starting {self.engine}")
        program = ["-m", WORKER_MODULE, to_container_path(str(job.path))]
        command = self.build_command(name, [*mounts, *_prepare_kernel_cache()], gpu, program)
        job.owner.touch()
        forwarded = _list_tuning_variables()
        environment = os.environ | {f"APPTAINERENV_{variable}": os.environ[variable] for variable in forwarded}
        with job.log.open("wb") as log:
            client = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        try:
            while client.poll() is None:
                job.owner.touch()
                monitor.read_events()
                monitor.repeat_progress()
                with suppress(subprocess.TimeoutExpired):
                    client.wait(POLL_SECONDS)
            monitor.read_events()
        finally:
            if client.poll() is None or not monitor.final_event:
                self._stop_container(name, job, client)
        hint = "Run `pcasynth doctor`." if client.returncode != 137 else "It was killed, perhaps for lack of memory."
        return monitor.get_result(
            f"The container stopped (status {client.returncode}). {hint} "
            f"Finished work is kept: run the same command again to continue.\n{job.read_log_tail()}".strip()
        )

    def _stop_container(self, name: str, job: JobDirectory, client: subprocess.Popen[bytes]) -> None:
        job.cancel.touch()
        deadline = time.monotonic() + GRACE_SECONDS
        while client.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        if self.engine != "apptainer":
            run_command([self.engine, "kill", name])
            run_command([self.engine, "rm", "--force", name])
        client.kill()
        client.wait()
