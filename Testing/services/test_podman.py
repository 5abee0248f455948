"""The real Dockerfile, built and run by the real Podman."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pca_synth
from paths import FAST_SETTINGS
from pca_synth.remote.containers import PYTHON, Container
from pca_synth.remote.mounts import plan_mounts
from slicer_backend import run_script
from support import hash_files, run_cli
from waiting import wait_until

OPTIONS = {"structures": "Parotid_L,Parotid_R", "settings": FAST_SETTINGS}
TRAIN_IN_SLICER = """
import sys
from PCASynthTrain import PCASynthTrainLogic

logic = PCASynthTrainLogic()
task = logic.train(sys.argv[1], steps=int(sys.argv[2]), on="podman", wait=False)
if len(sys.argv) > 3:
    task.observe(lambda task, event: event and event.kind == "metric" and task.cancel())
task.observe(lambda _, event: event and event.kind == "note" and print(event.message))
try:
    task.wait()
finally:
    print(task.state, logic.chart.GetNthPlotSeriesNode(0).GetTableNode().GetNumberOfRows())
"""


def run_podman(*arguments):
    return subprocess.run(["podman", *arguments], capture_output=True, text=True, check=True).stdout


def list_containers():
    return run_podman("ps", "--all", "--filter", "name=pcasynth-", "--format", "{{.Names}}").split()


def hash_results(project):
    return {path: digest for path, digest in hash_files(project).items() if not Path(path).name.startswith(".")}


@pytest.fixture(scope="module")
def learnt(cohorts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    pca_synth.learn(cohorts / "contoured", cohorts / "population", directory, **OPTIONS)
    return directory


@pytest.fixture
def project(learnt, image, tmp_path):
    yield shutil.copytree(learnt, tmp_path / "project, é")
    assert not list_containers()


def test_learning_in_a_container_gives_the_same_project_directory(cohorts, learnt, image, tmp_path):
    result = pca_synth.learn(cohorts / "contoured", cohorts / "population", tmp_path, on="podman", **OPTIONS)
    assert hash_results(tmp_path) == hash_results(learnt)
    assert (result.project, len(result.pairs), result.pairs[0].quality.correlation > 0.5) == (tmp_path, 24, True)


def test_slicer_trains_cancels_and_resumes_in_a_container(project, cohorts, tmp_path):
    (tmp_path / "train.py").write_text(TRAIN_IN_SLICER)
    cancelled = run_script(tmp_path, "train.py", project, 60, "cancel")
    assert "\ncancelled " in cancelled.stdout, cancelled.stderr
    assert not list_containers()

    finished = run_script(tmp_path, "train.py", project, 60)
    assert "Running in podman" in finished.stdout and "Resuming after step" in finished.stdout, finished.stderr
    assert finished.stdout.endswith("done 40\n")
    pca_synth.segment(project, cohorts / "test", tmp_path / "contours", on="local")
    assert (
        pca_synth.evaluate(
            tmp_path / "contours", cohorts / "test", tmp_path, structures="Parotid_L,Parotid_R"
        ).mean_dice
        > 0.6
    )


def test_a_killed_container_resumes_to_the_local_result(project, tmp_path):
    def kill_at_first_report(event):
        if event.kind == "metric":
            for name in list_containers():
                run_podman("kill", name)

    local = shutil.copytree(project, tmp_path / "local")
    with (
        pca_synth.listen(kill_at_first_report),
        pytest.raises(pca_synth.RunError, match=r"killed.*run the same command"),
    ):
        pca_synth.train(project, steps=80, on="podman")
    assert "Resuming after step" in run_cli("train", project, "--on", "podman").stderr
    pca_synth.train(local, steps=80, on="local")
    assert (project / "model.safetensors").read_bytes() == (local / "model.safetensors").read_bytes()


def test_a_container_stops_when_its_owner_is_killed(project):
    command = [sys.executable, "-m", "pca_synth", "--events", "train", project, "--minutes", "5", "--on", "podman"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as owner:
        next(line for line in owner.stdout if json.loads(line)["message"] == "Training")
        os.killpg(owner.pid, signal.SIGKILL)
    wait_until(lambda: not list_containers(), 40)
    assert list(project.glob("training/*/checkpoint0.safetensors"))


def test_two_replicas_train_together_without_a_network(project):
    assert pca_synth.train(project, steps=3, gpus=2, on="podman").steps == 3


def test_links_are_followed_into_the_container(cohorts, image, tmp_path):
    (tmp_path / "store").mkdir()
    shutil.copy(cohorts / "test/phantom_11/image.nii.gz", tmp_path / "store/scan.nii.gz")
    (tmp_path / "real/relative").mkdir(parents=True)
    (tmp_path / "real/relative/image.nii.gz").symlink_to("../../store/scan.nii.gz")
    (tmp_path / "real/absolute").symlink_to(cohorts / "test/phantom_12")
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "deep/er/link").symlink_to(tmp_path / "real")
    for on in ("local", "podman"):
        pca_synth.convert(tmp_path / "deep/er/link", tmp_path / on, on=on)
    assert len(hash_results(tmp_path / "local")) == 8 and hash_results(tmp_path / "podman") == hash_results(
        tmp_path / "local"
    )


def test_inputs_are_read_only_there_is_no_network_and_the_user_owns_the_results(cohorts, image, tmp_path, monkeypatch):
    probe = (
        "import os, shutil, socket, sys; open(sys.argv[2] + '/made', 'w');"
        "print(os.access(sys.argv[1], os.W_OK), len(os.listdir(sys.argv[1])), socket.if_nameindex(),"
        " shutil.disk_usage('/dev/shm').total > 2**32)"
    )
    os.chown(tmp_path, 1234, 567)
    readable = shutil.copytree(cohorts / "test", tmp_path / "input")
    readable.chmod(0o777)
    container = Container.from_engine("podman")
    # As rootful Podman would be called for that user.
    monkeypatch.setattr(Container, "_get_user_options", lambda _: ["--user", "1234:567"])
    command = container.build_command(
        "pcasynth-probe", plan_mounts([readable], [tmp_path]), False, ["-c", probe, str(readable), str(tmp_path)]
    )
    assert subprocess.run(command, capture_output=True, text=True).stdout == "False 2 [(1, 'lo')] True\n"
    assert ((tmp_path / "made").stat().st_uid, (tmp_path / "made").stat().st_gid) == (1234, 567)


def test_the_image_runs_standalone_as_a_non_root_user(image):
    assert run_podman("run", "--rm", "--network", "none", image, "--version").strip() == pca_synth.__version__
    assert run_podman("run", "--rm", "--network", "none", "--entrypoint", "id", image, "-u").strip() == "1000"


def test_the_image_holds_the_pretrained_weights(image):
    code = "from pca_synth.networks.pretrained import locate_weights; print(locate_weights())"
    output = run_podman("run", "--rm", "--network", "none", "--entrypoint", PYTHON, image, "-c", code)
    assert output.strip() == "/opt/pcasynth/weights/model.safetensors"


def test_an_image_of_another_version_is_refused_before_work_starts(cohorts, podman, tmp_path, monkeypatch):
    (tmp_path / "Dockerfile").write_text(f"FROM {podman}\nLABEL org.opencontainers.image.version=0.0.1\n")
    run_podman("build", "--tag", "pcasynth-test-old", tmp_path)
    monkeypatch.setenv("PCASYNTH_IMAGE", "pcasynth-test-old")
    result = run_cli("run", cohorts / "contoured", "--out", tmp_path / "out", "--on", "podman")
    assert result.exit_code == 2 and "holds PCASynth 0.0.1" in result.stderr and "build-image" in result.stderr
    assert not (tmp_path / "out").exists()


def test_bad_input_in_a_container_exits_2_with_the_users_own_path(cohorts, image, tmp_path):
    (tmp_path / "scan.nii.gz").write_text("not a scan")
    result = run_cli(
        "register", tmp_path / "scan.nii.gz", cohorts / "test/phantom_11", "--out", tmp_path / "out", "--on", "podman"
    )
    assert result.exit_code == 2 and f"{tmp_path}/scan.nii.gz is damaged" in result.stderr


def test_the_doctor_finds_the_engine_and_its_image(image):
    checks = {check.name: check for check in pca_synth.doctor()}
    assert (checks["Podman"].status, checks["Podman image"].finding) == ("ok", f"{image} runs.")
