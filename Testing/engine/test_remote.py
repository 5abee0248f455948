"""Choosing where to run, and command lines for what cannot be run here. Stand-in programs play the tools."""

import csv
import os
import re
import shutil
import sys

import pytest
import torch

import pca_synth
from paths import ROOT
from pca_synth import host_paths, startup
from pca_synth.api import dispatch
from pca_synth.io.parallel import get_worker_count
from pca_synth.operations.projects import Learn, Train
from pca_synth.pipeline import train
from pca_synth.pipeline.devices import resolve_device
from pca_synth.remote.build_image import choose_torch_build
from pca_synth.remote.containers import Container
from pca_synth.remote.mounts import Mount, plan_mounts
from pca_synth.settings import RemoteSettings
from pca_synth.training.session import Session
from support import get_messages, run_cli

LABELS = f'{{"org.opencontainers.image.version": "{pca_synth.__version__}", "pca-synth.torch": "%s"}}'
GPU_TEMPLATE = "case $1 in *name) echo 'NVIDIA GPU';; *driver_version) echo %s;; *compute_cap) echo %s;; esac"
GPU_SCRIPT = GPU_TEMPLATE % ("470.82.01", "8.6")


@pytest.fixture
def install_script(tmp_path, monkeypatch):
    """Puts shell scripts on a PATH that has nothing else."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def install_script(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return install_script


@pytest.mark.parametrize(
    ("has_gpu", "image", "command", "expected"),
    [
        (True, "cuda", "train", "docker"),
        (True, "cpu", "train", "local"),
        (True, None, "train", "local"),
        (False, "cuda", "train", "local"),
        (True, "cuda", "learn", "local"),
    ],
)
def test_a_container_is_chosen_only_to_reach_a_gpu(install_script, events, has_gpu, image, command, expected):
    install_script("nvidia-smi", GPU_SCRIPT if has_gpu else "exit 9")
    install_script("docker", f"echo '{LABELS % image}'" if image else "exit 1")
    assert (
        dispatch.choose_target(Train("project") if command == "train" else Learn("a", "b", "c"), RemoteSettings())
        == expected
    )
    assert len(get_messages(events, "note")) == (command == "train" and expected == "local")


def test_an_image_that_cannot_compute_on_the_gpu_is_not_announced_as_using_it(install_script, events):
    install_script("nvidia-smi", GPU_SCRIPT)
    install_script("docker", f"case $1 in image) echo '{LABELS % 'cuda'}';; run) echo 'old driver' >&2; exit 1;; esac")
    assert dispatch.choose_target(Train("project"), RemoteSettings()) == "local"
    assert "old driver" in get_messages(events, "warning")[0] and "CPU" in get_messages(events, "note")[0]


@pytest.mark.parametrize(
    ("driver", "capability", "expected"),
    [("580.65.06", "7.5", "cuda"), ("580.65.06", "7.0", "cuda126"), ("535.54.03", "8.6", "cuda126"), (None, 0, "cpu")],
)
def test_the_image_gets_a_torch_build_that_fits_the_gpu_and_driver(install_script, driver, capability, expected):
    install_script("nvidia-smi", GPU_TEMPLATE % (driver, capability) if driver else "exit 9")
    assert choose_torch_build(None) == expected


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("docker", ["--gpus all", "--network none", "--shm-size 8g", f"--user {os.getuid()}:{os.getgid()}", "--rm"]),
        ("podman", ["--device nvidia.com/gpu=all", "--security-opt label=disable", "--network none"]),
        ("apptainer", ["--nv", "--net --network none", "--containall"]),
    ],
)
def test_each_engine_gets_its_own_gpu_flags(install_script, engine, flags):
    with_gpu, without = (
        " ".join(Container.from_engine(engine).build_command("name", [], gpu, [])) for gpu in (True, False)
    )
    assert all(flag in with_gpu for flag in flags) and flags[0] not in without


@pytest.mark.parametrize("path", ["/a b/c,d", '/say "hi"', "/né/患者", "/a:b", "/x,ro=false"])
def test_a_mount_argument_is_valid_csv_for_any_path(path):
    (fields,) = csv.reader([Mount(path, path, writable=False).argument])
    assert fields == ["type=bind", f"source={path}", f"destination={path}", "ro=true"]


def test_windows_drives_are_translated_to_and_from_container_paths():
    inside = host_paths.to_container_path("d:\\Scans, né\\case 1")
    assert inside == "/host/D/Scans, né/case 1" == str(host_paths.to_local_path("D:/Scans, né/case 1"))
    assert (
        host_paths.to_windows_paths(f"{inside}/host/X/ct.nii is damaged")
        == "D:/Scans, né/case 1/host/X/ct.nii is damaged"
    )
    assert host_paths.to_container_path("/data/C:/x") == "/data/C:/x"


def test_only_the_output_is_writable_and_a_detached_header_mounts_its_directory(tmp_path):
    for name in ("a/scan.mhd", "b/scan.nii.gz", "out/x"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    mounts = plan_mounts([tmp_path / "a/scan.mhd", tmp_path / "b/scan.nii.gz"], [tmp_path / "out"])
    assert {os.path.relpath(m.target, tmp_path): m.writable for m in mounts} == {
        "a": False,
        "b/scan.nii.gz": False,
        "out": True,
    }


def test_many_links_into_one_directory_make_one_mount(tmp_path):
    for name in ("store", "case", "out"):
        (tmp_path / name).mkdir()
    for number in range(50):
        (tmp_path / f"store/{number}").touch()
        (tmp_path / f"case/{number}").symlink_to(f"../store/{number}")
    (tmp_path / "case/loop").symlink_to(".")
    assert {os.path.relpath(m.target, tmp_path) for m in plan_mounts([tmp_path / "case"], [tmp_path / "out"])} == {
        "case",
        "store",
        "out",
    }


@pytest.mark.parametrize("target", ["docker", "podman", "apptainer", "slurm", "cloud"])
def test_an_unavailable_execution_target_is_refused_with_a_remedy(install_script, cohorts, tmp_path, target):
    result = run_cli("run", cohorts / "contoured", "--out", tmp_path / "out", "--on", target)
    assert result.exit_code == 2 and "local" in result.stderr and not (tmp_path / "out").exists()


def test_the_doctor_gives_each_problem_its_remedy(install_script, monkeypatch):
    install_script("nvidia-smi", GPU_SCRIPT)
    install_script("docker", "echo 'Cannot connect to the Docker daemon' >&2; exit 1")
    install_script(
        "podman",
        f"""case $1 in image) echo '{LABELS % "cuda"}';; run) echo 'unresolvable CDI devices' >&2; exit 126;; esac""",
    )
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 5e8))
    checks = {check.name: check for check in pca_synth.doctor()}
    statuses = {name: check.status for name, check in checks.items() if check.status != "ok"}
    assert statuses == {"Driver": "problem", "Docker": "advice", "Podman image": "problem", "Disk": "problem"}
    assert "525" in checks["Driver"].remedy and "nvidia-ctk" in checks["Podman image"].remedy
    assert all(checks[name].remedy for name in statuses) and sys.executable in checks["Engine"].finding
    assert run_cli("doctor").exit_code == 1


def test_gpu_out_of_memory_falls_back_to_a_smaller_network_or_raises(trained, tmp_path, monkeypatch, events):
    project, original = shutil.copytree(trained.project, tmp_path / "project"), Session.run

    def run_session(self, checkpoint):
        if self.card.architecture.channels[0] > 16:
            raise torch.OutOfMemoryError
        return original(self, checkpoint)

    monkeypatch.setattr(Session, "run", run_session)
    monkeypatch.setattr(train, "list_network_sizes", lambda _: ["large", "medium", "small"])
    assert pca_synth.train(project, steps=1, settings={"network": {"size": "auto"}}).steps == 1
    assert sum("ran out of memory" in warning for warning in get_messages(events, "warning")) == 2
    with pytest.raises(pca_synth.RunError, match=r"smaller network\.size"):
        pca_synth.train(project, steps=1, settings={"network": {"size": "large"}})


def test_a_gpu_without_kernels_gives_the_cpu_or_a_clear_error(monkeypatch, events):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nDetails")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    assert resolve_device("auto") == "cpu" and "no kernel image" in get_messages(events, "warning")[0]
    with pytest.raises(pca_synth.InputError, match="cannot compute on this GPU"):
        resolve_device("cuda")


def test_the_visible_gpus_reach_a_container(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "--env=CUDA_VISIBLE_DEVICES" in Container.from_engine("podman").build_command("name", [], True, [])


@pytest.mark.parametrize(("content", "expected"), [("max 100000", 8), ("250000 100000", 3), ("5000 100000", 1)])
def test_a_containers_cpu_quota_limits_the_workers(tmp_path, monkeypatch, content, expected):
    (tmp_path / "cpu.max").write_text(content)
    monkeypatch.setattr(startup, "CPU_QUOTA_FILE", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert get_worker_count() == expected


@pytest.mark.parametrize(("content", "expected"), [("max", 8), (str(4 * 2**30), 3), (str(2**30), 1)])
def test_a_containers_memory_limit_limits_the_workers(tmp_path, monkeypatch, content, expected):
    (tmp_path / "memory.max").write_text(content)
    monkeypatch.setattr(startup, "MEMORY_LIMIT_FILE", tmp_path / "memory.max")
    monkeypatch.setattr(startup, "CPU_QUOTA_FILE", tmp_path / "absent")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert get_worker_count() == expected


def test_the_image_pins_every_dependency_and_names_this_version():
    pinned = {line.partition("==")[0].lower() for line in (ROOT / "Docker/constraints.txt").read_text().splitlines()}
    assert {
        line.partition(">=")[0].lower() for line in (ROOT / "PCASynth/pca_synth/requirements.txt").read_text().split()
    } <= pinned
    for name in ("Dockerfile", "compose.yaml"):
        assert set(re.findall(r"(?:pca-synth:|VERSION=)([\d.]+)", (ROOT / "Docker" / name).read_text())) == {
            pca_synth.__version__
        }
