"""A real one-node Slurm."""

import re
import shutil
import subprocess

import pytest

import pca_synth
from paths import FAST_SETTINGS
from support import hash_files, run_cli
from tiny_cases import write_case
from waiting import wait_until

pytestmark = pytest.mark.usefixtures("slurm")
SETTINGS = {"remote": {"slurm_tasks": 4, "slurm_cpus": 1}}


def list_jobs(*options):
    return subprocess.run(["squeue", "-h", "-r", "-o%i", *options], capture_output=True, text=True).stdout.split()


def count_completed_jobs():
    return len(list_jobs("--states=COMPLETED"))


def learn_and_hash(cohorts, out, on):
    pca_synth.learn(cohorts / "contoured", cohorts / "population", out, settings=SETTINGS, on=on)
    return {path: digest for path, digest in hash_files(out).items() if not path.startswith(".")}


def test_learn_equals_the_local_result_and_is_cached(cohorts, tmp_path):
    before, expected = count_completed_jobs(), learn_and_hash(cohorts, tmp_path / "local", "local")
    assert learn_and_hash(cohorts, tmp_path / "on slurm", "slurm") == expected
    assert count_completed_jobs() - before == 4 + 1
    assert learn_and_hash(cohorts, tmp_path / "on slurm", "slurm") == expected
    assert count_completed_jobs() - before == 4 + 1 + 1


def test_only_a_cancelled_task_is_resubmitted(cohorts, tmp_path):
    cancelled, warnings, before = [], [], count_completed_jobs()

    def cancel_one_task(event):
        if event.kind == "warning":
            warnings.append(event.message)
        # The last task, which cannot finish before the cancel reaches it: the node runs two at a time.
        if event.message == "Registering" and not cancelled and (tasks := list_jobs()):
            cancelled.append(max(tasks))
            subprocess.run(["scancel", *cancelled], check=True)

    with pca_synth.listen(cancel_one_task):
        result = learn_and_hash(cohorts, tmp_path / "slurm", "slurm")
    assert result == learn_and_hash(cohorts, tmp_path / "local", "local")
    assert warnings == [f"Slurm task {cancelled[0]} did not finish, and is submitted again."]
    # Each of the four shares once, and the job that fits the shape models.
    assert count_completed_jobs() - before == 4 + 1


def test_a_pre_empted_training_resumes(cohorts, tmp_path):
    notes, cancelled = [], []

    def preempt_job(event):
        notes.append(event.message)
        if event.kind == "metric" and not cancelled:
            cancelled.extend(list_jobs())
            subprocess.run(["scancel", *cancelled], check=True)

    with pca_synth.listen(preempt_job):
        result = pca_synth.run(cohorts / "contoured", out=tmp_path, steps=120, settings=FAST_SETTINGS, on="slurm")
    assert result.model.is_file() and any(re.match("Resuming after step [1-9]", note) for note in notes)


def test_cancelling_empties_the_queue(cohorts, tmp_path):
    def cancel_run(event):
        if event.message == "Registering" and list_jobs():
            raise pca_synth.Cancelled

    with pca_synth.listen(cancel_run), pytest.raises(pca_synth.Cancelled):
        learn_and_hash(cohorts, tmp_path, "slurm")
    wait_until(lambda: not list_jobs(), 20)


def test_a_refused_job_exits_2_with_slurms_reason(cohorts, tmp_path):
    (tmp_path / "settings.toml").write_text('[remote.slurm_options]\npartition = "absent"')
    result = run_cli(
        "convert",
        cohorts / "test",
        "--out",
        tmp_path / "out",
        "--on",
        "slurm",
        "--settings",
        tmp_path / "settings.toml",
    )
    assert result.exit_code == 2 and "partition" in result.stderr


def test_validation_folds_are_an_array_with_the_local_result(tmp_path):
    project = tmp_path / "project"
    pca_synth.add_cases(project, [write_case(tmp_path / f"c{seed}", seed) for seed in range(2)])
    expected = pca_synth.cross_validate_project(shutil.copytree(project, tmp_path / "local"), steps=2).scores
    before = count_completed_jobs()
    result = pca_synth.cross_validate_project(project, steps=2, settings=SETTINGS, on="slurm")
    assert [row.dice for row in result.scores.rows] == pytest.approx([row.dice for row in expected.rows], abs=0.01)
    assert len(expected.rows) == 4 and count_completed_jobs() - before == 2 + 1
