"""Contours that are drawn on some slices only."""

import numpy as np
import pytest
import SimpleITK as sitk

import pca_synth
from pca_synth.cohort.partial_contours import interpolate_roi
from pca_synth.geometry.grid import Grid
from pca_synth.geometry.skipped_slices import find_skipped_slices
from pca_synth.geometry.volume import Volume
from pca_synth.io.roi import Roi
from pca_synth.project.cache import StageCache
from pca_synth.project.project import Project
from support import compute_mask_dice, keep_slices, read_array
from tiny_cases import generate_case, make_image, run_project, write_case

GRID = Grid.from_shape((60, 60, 60), 2)
INDICES = np.indices(GRID.shape)


def make_ball(centre, radius):
    return np.linalg.norm(INDICES - np.reshape(centre, (3, 1, 1, 1)), axis=0) < radius


def interpolate(mask, region=None):
    roi = interpolate_roi(Roi("A", Volume(mask, GRID), region and Volume(region[0], GRID)), GRID)
    return roi.mask.crop_or_pad(GRID).array, roi.annotated_region and roi.annotated_region.crop_or_pad(GRID).array


BALL = make_ball((30, 28, 31), 18)
SHAPES = {
    "ball": BALL,
    "oblique_tube": (np.hypot(INDICES[1] - INDICES[0], INDICES[2] - 30) < 4) & (abs(INDICES[0] - 30) < 20),
    "conical_wall": abs(np.hypot(INDICES[1] - 30, INDICES[2] - 30) - 6 - INDICES[0] / 3) < 1.5,
}


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("steps", [[2], [4], [3, 5, 1, 4], [4, 4, 8, 4, 4, 4, 4, 4]])
@pytest.mark.parametrize("shape_name", SHAPES)
def test_skipped_slices_are_filled_and_unannotated(shape_name, steps, axis):
    whole = np.moveaxis(SHAPES[shape_name], 0, axis)
    drawn = keep_slices(whole, steps, axis)
    mask, region = interpolate(drawn)
    assert compute_mask_dice(mask, whole) > 0.92
    assert np.array_equal(mask & region, drawn) and np.array_equal(whole & region, drawn)
    assert region.sum() == whole.size - 60 * 60 * np.count_nonzero(np.moveaxis(whole & ~drawn, axis, 0).any((1, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_interpolation_keeps_the_volume_of_a_small_curved_structure(seed):
    rng = np.random.default_rng(seed)
    radius, thickness = rng.uniform(8, 12), rng.uniform(3, 5)
    bend = (INDICES[0] - 30) ** 2 / rng.uniform(12, 20)
    whole = (
        np.linalg.norm(
            [(INDICES[0] - 30) / radius, (INDICES[1] - 25 - bend) / thickness, (INDICES[2] - 30) / 9], axis=0
        )
        < 1
    )
    mask, _ = interpolate(keep_slices(whole, [4]))
    assert mask.sum() == pytest.approx(whole.sum(), rel=0.03)


@pytest.mark.parametrize("forgotten_index", [16, 30, 44])
def test_one_forgotten_slice_is_filled(forgotten_index):
    mask, region = interpolate(BALL & (INDICES[0] != forgotten_index))
    assert compute_mask_dice(mask[forgotten_index], BALL[forgotten_index]) > 0.95
    assert np.flatnonzero(~region[:, 0, 0]).tolist() == [forgotten_index]


SEPARATE_PARTS = {
    "balls_one_slice_apart": make_ball((19, 30, 30), 10.5) | make_ball((41, 30, 30), 10.5),
    "blocks": BALL & (abs(INDICES[0] - 30) > 1),
    "vertebrae": SHAPES["ball"] & (INDICES[0] % 6 > 0),
    "seeds": (INDICES[0] % 4 == 0) & (INDICES[1] == 30) & (INDICES[2] == 30),
    "speck": BALL | make_ball((51, 28, 31), 1),
    "distant_discs": BALL & (INDICES[0] % 12 == 0),
}


@pytest.mark.parametrize("name", SEPARATE_PARTS)
def test_separate_parts_are_not_bridged(name):
    assert find_skipped_slices(Volume(SEPARATE_PARTS[name], GRID)) is None


@pytest.mark.parametrize("second_centre", [(38, 30, 30), (50, 30, 30), (14, 30, 50)])
def test_sparse_parts_are_filled_separately(second_centre):
    parts = make_ball((14, 30, 30), 9.5), make_ball(second_centre, 9.5)
    mask, _ = interpolate(keep_slices(parts[0], [3]) | keep_slices(parts[1], [3]))
    assert compute_mask_dice(mask, parts[0] | parts[1]) > 0.9 and not mask[24:29].any()


def test_stated_region_takes_precedence():
    drawn, region = keep_slices(BALL, [4]), (INDICES[0] % 4 == 1) | (INDICES[0] > 40)
    mask, result_region = interpolate(drawn, [region])
    assert np.array_equal(result_region, region) and np.array_equal(mask[41:], drawn[41:])
    assert compute_mask_dice(mask[:41], BALL[:41]) > 0.95


def write_sparse_case(directory, seed):
    write_case(directory, seed)
    for name, mask in generate_case(seed)[1].items():
        sitk.WriteImage(make_image(keep_slices(mask, [2])), directory / f"structures/{name}.nii.gz")
    return directory


@pytest.mark.parametrize("format", ["nifti", "seg.nrrd", "rtstruct", "dicom-seg"])
def test_sparse_reference_is_reported_and_scored_on_its_drawn_slices(tmp_path, format):
    whole, sparse = write_case(tmp_path / "whole/c", 0), write_sparse_case(tmp_path / "sparse/c", 0)
    pca_synth.convert(sparse, tmp_path / "converted", format=format)
    problems = pca_synth.inspect(tmp_path / "converted").problems
    assert sorted((each.kind, each.structure) for each in problems) == [
        ("skipped-slices", "Liver"),
        ("skipped-slices", "Spleen"),
    ]
    scores = pca_synth.evaluate(whole.parent, tmp_path / "converted", tmp_path / "scores")
    assert [(row.dice, row.hd95_mm, row.added_path_mm) for row in scores.rows] == [(1, 0, 0)] * 2


def test_sparse_reference_needs_no_scan_and_sparse_prediction_is_not_filled(tmp_path):
    whole, sparse = write_case(tmp_path / "whole/c", 0), write_sparse_case(tmp_path / "sparse/c", 0)
    for case in (whole, sparse):
        (case / "ct.nii.gz").unlink()
    assert pca_synth.evaluate(whole.parent, sparse.parent, tmp_path / "scores").mean_dice == 1
    assert pca_synth.evaluate(sparse.parent, whole.parent, tmp_path / "scores").mean_dice < 0.75


def test_sparse_cases_train_and_synthesize_like_whole_ones(tiny, tiny_run):
    for seed in range(3):
        write_sparse_case(tiny / f"contoured/c{seed}", seed)
    result = run_project(tiny)
    assert result.scores.mean_dice > tiny_run.scores.mean_dice - 0.1
    project = Project(result.project)
    template = StageCache(project, "CT").load_template(project.load_manifest().learnt.templates[0])
    assert template.annotated_regions["Liver"].array.strides[1:] == (0, 0)
    (directory,) = pca_synth.synthesize(result.project, 1, tiny / "synthetic").values()
    assert compute_mask_dice(read_array(directory / "structures/Liver.nii.gz"), generate_case(0)[1]["Liver"]) > 0.75
