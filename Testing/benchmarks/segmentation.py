"""`segment` beside MONAI's pipeline, file to file with start-up, on OpenKBP's test scans resampled to 512×512.

`model` is a V-Net of the five organs. `agreement` is the mean Dice between the two programs' contours.
"""

from statistics import fmean

import SimpleITK as sitk

from benchmarks.clinical import SOURCE, write_cohort
from benchmarks.timing import time_command
from pca_synth.cohort.case import drop_empty_masks
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.volume import Volume
from support import FIVE_ORGANS


def run_benchmark(scratch, model, count="20"):
    if not (cohort := scratch / f"{count} scans").exists():
        write_cohort(find_cases(SOURCE / "test")[: int(count)], cohort)
    cases, ours, theirs = find_cases(cohort), scratch / "ours", scratch / "monai"
    largest, results = max(cases, key=lambda case: case.scan.grid.size), {}
    runs = [("warm-up", largest.path, [largest]), (str(largest.scan.grid), largest.path, [largest])]
    for name, path, members in [*runs, (f"{count} scans", cohort, cases)]:
        results[name] = costs = {
            "ours": time_command("segment", model, path, "--out", ours),
            "monai": time_command(
                model, theirs, *(case.scan.path for case in members), module="benchmarks.monai_segment"
            ),
        }
        costs["ratio"] = round(costs["monai"]["seconds"] / costs["ours"]["seconds"], 1)
    agreements = []
    for case in cases:
        labels = sitk.GetArrayFromImage(sitk.ReadImage(next((theirs / case.name).rglob("*.nii.gz"))))
        contours = find_cases(ours / case.name, contours_only=True)[0].read_contours(Naming())
        agreements += [
            compute_dice(Volume(labels == FIVE_ORGANS.index(name) + 1, case.scan.grid), mask)
            for name, mask in drop_empty_masks(contours).items()
        ]
    return results | {"agreement": round(fmean(agreements), 3)}
