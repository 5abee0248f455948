"""Clinical size: OpenKBP resampled to 512×512 at 1×1×2.5 mm, and a generated phantom."""

from statistics import fmean

import numpy as np
from scipy import ndimage

import pca_synth
import small_structure
from benchmarks.timing import time_best_run, time_command
from paths import DATA
from pca_synth.cohort.case import CaseContents
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.cohort.publishing import CohortWriter
from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.grid import Grid, make_translation
from pca_synth.geometry.volume import Volume, cast_like, compute_volume_ml
from pca_synth.io.masks import resample_mask_to_grid
from pca_synth.io.output_directory import OutputDirectory
from pca_synth.io.parallel import map_in_parallel
from pca_synth.pipeline.scan_segmenter import ScanSegmenter
from pca_synth.project.cache import StageCache
from pca_synth.project.project import Project, resolve_model_path
from pca_synth.settings import Settings
from support import FIVE_ORGANS, read_rows

SOURCE, STRUCTURES = DATA / "openkbp", ("--structures", ",".join(FIVE_ORGANS))
PARTS = "learn,synthesis,train,same_organs,distractions,small"


def run_benchmark(scratch, parts=PARTS, minutes="30", coarse_model=""):
    """`coarse_model` is one trained on OpenKBP as it is. Without it, one is trained for five minutes."""
    for cohort in ("contoured", "population", "test"):
        if not (scratch / cohort).exists():
            write_cohort(find_cases(SOURCE / cohort), scratch / cohort)
    options = {"train": (minutes,), "small": (minutes,), "same_organs": (coarse_model,)}
    return {part: globals()[f"_measure_{part}"](scratch, *options.get(part, ())) for part in parts.split(",")}


def resample_to_clinical_size(case):
    scan = case.read_scan()
    grid = Grid.from_shape((int(np.ptp(scan.grid.bounds[:, 2]) / 2.5), 512, 512), (2.5, 1, 1))
    contours = {
        name: resample_mask_to_grid(mask, grid) for name, mask in case.read_contours(Naming(), FIVE_ORGANS).items()
    }
    return cast_like(scan.resample_to_grid(grid, fill=-1024), scan), contours


def write_cohort(cases, directory):
    writer = CohortWriter(OutputDirectory(directory), "nifti")
    map_in_parallel(
        "Resampling", lambda case: writer.write(CaseContents(case.name, *resample_to_clinical_size(case))), cases
    )


def _get_cohort_arguments(directory):
    return (
        directory / "contoured",
        "--population",
        directory / "population",
        *STRUCTURES,
        "--out",
        directory / "project",
    )


def _measure_learn(directory):
    return time_command("learn", *_get_cohort_arguments(directory))


def _measure_train(directory, minutes):
    cost = time_command("run", *_get_cohort_arguments(directory), "--test", directory / "test", "--minutes", minutes)
    return cost | {"dice": _read_mean_dice(directory / "project")}


def _read_mean_dice(project):
    rows = read_rows(project / "scores.csv")
    means = {
        name: fmean(float(r["dice"]) for r in rows if r["structure"] == name)
        for name in sorted({r["structure"] for r in rows})
    }
    return {name: round(value, 3) for name, value in (means | {"mean": fmean(means.values())}).items()}


def _measure_synthesis(directory):
    """In memory: the scan and its five contours, which the peer gets as one label map."""
    import torch
    import torchio

    project = Project(directory / "project")
    template = StageCache(project, "CT").load_template(project.load_manifest().learnt.templates[0])
    ours, _ = time_best_run(2, lambda: template.sample_case(np.random.default_rng(0), Settings(), "CT"))
    scan, affine = template.scan, np.diag([1, 1, 2.5, 1])
    labels = sum(
        n * m.crop_or_pad(scan.grid).array.astype(np.uint8) for n, m in enumerate(template.contours.values(), 1)
    )
    image, mask = (torch.from_numpy(array.T.copy())[None] for array in (scan.array, labels))
    subject = torchio.Subject(
        image=torchio.ScalarImage(tensor=image, affine=affine), mask=torchio.LabelMap(tensor=mask, affine=affine)
    )
    return {
        "voxels": scan.grid.shape[::-1],
        "ours": ours,
        "torchio": time_best_run(2, lambda: torchio.RandomElasticDeformation()(subject))[0],
    }


def _measure_same_organs(directory, model):
    """A coarse model's contours of the fine version of a scan, against those of the coarse version."""
    model = (
        model or pca_synth.run(SOURCE / "contoured", out=directory / "coarse", structures=FIVE_ORGANS, minutes=5).model
    )
    segmenter, scores = ScanSegmenter.from_model(resolve_model_path(model), "cpu"), []
    for coarse, fine in list(zip(find_cases(SOURCE / "test"), find_cases(directory / "test"), strict=True))[:12]:
        one, other = (segmenter.segment_scan(case.read_scan())[0] for case in (coarse, fine))
        scores += [
            compute_dice(resample_mask_to_grid(other[n], coarse.scan.grid), mask)
            for n, mask in one.items()
            if mask.array.any()
        ]
    return {"mean_dice": round(fmean(scores), 3), "lowest": round(min(scores), 3)}


def _measure_distractions(directory):
    """A test scan's contours alone, against those with a couch, a mask, and two copies of a chest CT appended."""
    segmenter, scores = ScanSegmenter.from_model(directory / "project/model.safetensors", "cpu"), {}
    chest = find_cases(DATA / "formats/slicerio_segnrrd/CTChest4.nrrd")[0].read_scan()
    trunk = chest.resample_to_grid(
        Grid.from_shape((130, 512, 512), (2.5, 1, 1), chest.grid.bounds.mean(axis=0)), fill=-1000
    )
    for case in find_cases(directory / "test")[:6]:
        scan = case.read_scan().reorient_to_lps()
        array, body = scan.array.copy(), scan.array > -500
        shell = ndimage.maximum_filter(body, (1, 9, 9)) & ~ndimage.maximum_filter(body, (1, 5, 5))
        array[shell] = 100
        array = np.concatenate([trunk.array.astype(np.int16)] * 2 + [array])
        back = min(np.flatnonzero(body.any(axis=(0, 2)))[-1] + 10, 450)
        array[:, back : back + 50, 10:-10] = 300
        array[:, back + 3 : back + 47, 13:-13] = -900
        whole = Volume(array, Grid(array.shape, scan.grid.index_to_world @ make_translation((-260, 0, 0))))
        baseline, with_distractors = (segmenter.segment_scan(each)[0] for each in (scan, whole))
        for name, mask in baseline.items():
            if mask.array.any():
                scores.setdefault(name, []).append(compute_dice(with_distractors[name].crop_or_pad(scan.grid), mask))
    in_chest = {name: round(compute_volume_ml(mask), 1) for name, mask in segmenter.segment_scan(chest)[0].items()}
    return {"mean_dice": {n: round(fmean(each), 3) for n, each in scores.items()}, "ml_in_the_chest_alone": in_chest}


def _measure_small(directory, minutes):
    sizes = {"contoured": 6, "population": 8, "test": 4}
    contoured, population, test = small_structure.write_cohorts(directory / "lenses", sizes, (150, 512, 512), (2, 1, 1))
    options = "--population", population, "--test", test, "--minutes", minutes, "--out", directory / "lenses/project"
    return time_command("run", contoured, *options) | {"dice": _read_mean_dice(directory / "lenses/project")}
