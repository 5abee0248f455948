"""Twenty kills at random moments over all stages of a run on the phantom, then a real full disk. Needs root."""

import shutil
import subprocess

import numpy as np

import fault_injection
from pca_synth.pipeline.phantoms import write_phantom_cohorts
from support import hash_files

# Per stage: the number of kills, and their maximum delay in seconds after its start.
STAGES = {
    "Reading the population": (1, 0.05),
    "Storing templates": (1, 0.01),
    "Registering": (4, 0.4),
    "Fitting shape models": (2, 0.05),
    "Training": (8, 1.5),
    "Segmenting": (2, 0.3),
    "Scoring": (1, 0.05),
    "Writing the report": (1, 1.0),
}


def run_benchmark(scratch):
    contoured, population, test = write_phantom_cohorts(scratch, {"contoured": 4, "population": 40, "test": 4}, 5.0)
    rng, disk = np.random.default_rng(0), scratch / "disk"

    def build_arguments(project_directory):
        return [
            "run",
            contoured,
            "--population",
            population,
            "--test",
            test,
            "--steps",
            220,
            "--seed",
            1,
            "--out",
            project_directory,
        ]

    def run_to_completion(project_directory):
        fault_injection.kill_during_stage("no such stage", build_arguments(project_directory), 0)
        return {
            name: digest
            for name, digest in hash_files(project_directory).items()
            if ".partial" not in name and name.endswith((".nrrd", ".safetensors", "scores.csv"))
        }

    expected_hashes = run_to_completion(scratch / "whole")
    kill_counts = {
        stage: sum(
            fault_injection.kill_during_stage(
                stage, build_arguments(scratch / "killed"), rng.uniform(0, max_delay_seconds)
            )
            for _ in range(count)
        )
        for stage, (count, max_delay_seconds) in STAGES.items()
    }
    assert run_to_completion(scratch / "killed") == expected_hashes, "the results differ after kills"
    result = {"kills": kill_counts, "full_disks": 0}
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        while True:
            with fault_injection.start_process(build_arguments(disk / "project")) as process:
                output, errors = process.communicate()
            if not process.returncode:
                break
            assert "No space left" in output and "Traceback" not in errors, output + errors
            result["full_disks"] += 1
            size = int(1.7 * shutil.disk_usage(disk).total)
            subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
        assert run_to_completion(disk / "project") == expected_hashes, "the results differ after full disks"
        return result
    finally:
        subprocess.run(["umount", disk], check=True)
