"""Removal of connected components, and how the review reports it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pca_synth.geometry.grid import Grid
from pca_synth.geometry.volume import Volume, crop_to_foreground
from pca_synth.inference.model import ModelCard
from pca_synth.inference.postprocessing import postprocess_predictions
from pca_synth.inference.review import StructureStatistics
from pca_synth.inference.segmenter import Segmenter
from pca_synth.networks.sizes import SIZES
from pca_synth.synthesis.plan import Plan

GRID = Grid.from_shape((64, 24, 24), 2)
REASON = "a separate, confidently predicted component was removed"


def make_sphere(slice_index, radius_voxels):
    return radius_voxels >= np.linalg.norm(np.indices(GRID.shape).T - (slice_index, 12, 12), axis=-1).T


LESION = make_sphere(14, 7)
STATISTICS = StructureStatistics.from_cases(["GTV"], [{"GTV": crop_to_foreground(Volume(LESION, GRID))}])


@pytest.mark.parametrize(
    ("radius_voxels", "probability", "max_components", "expected_reason"),
    [(6, 0.95, 1, REASON), (3, 0.95, 1, REASON), (1, 0.95, 1, ""), (6, 0.6, 1, ""), (4, 0.95, 2, "")],
)
def test_only_removal_of_a_large_confident_component_is_flagged(
    radius_voxels, probability, max_components, expected_reason
):
    second_lesion = make_sphere(50, radius_voxels)
    probabilities = Volume(np.float32(0.99 * LESION + probability * second_lesion), GRID)
    contours, (review,) = postprocess_predictions({"GTV": [probabilities]}, [max_components], STATISTICS, GRID, GRID)
    assert np.array_equal(contours["GTV"].crop_or_pad(GRID).array, LESION | second_lesion & (max_components > 1))
    assert (review.needs_review, review.reason) == (bool(expected_reason), expected_reason)


class ThresholdNetwork(torch.nn.Module):
    def forward(self, images):
        return 50 * images


@pytest.mark.parametrize("is_cascade", [False, True])
@pytest.mark.parametrize("lesion_count", [1, 2])
def test_component_outside_the_tta_region_is_flagged(is_cascade, lesion_count):
    plan = Plan(("GTV",), "CT", "linear", (2.0, 2.0, 2.0), (16, 16, 16), 1, None)
    plans = [replace(plan, cascade_structures=("GTV",)), replace(plan, is_fine_stage=True)] if is_cascade else [plan]
    card = ModelCard(plans[0], SIZES["vnet"]["small"].architecture, (1,), STATISTICS, {}, 1, *plans[1:])
    scan = Volume(np.int16(2000) * (LESION | make_sphere(50, 5) & (lesion_count > 1)), GRID)
    contours, (review,) = Segmenter(card, [ThresholdNetwork()] * len(plans), "cpu").segment(scan)
    assert np.array_equal(contours["GTV"].crop_or_pad(GRID).array, LESION)
    assert review.reason == (REASON if lesion_count > 1 else "")


def test_small_structure_on_the_other_side_is_kept_if_poses_vary():
    masks = {"A": make_sphere(14, 7), "B": make_sphere(50, 7)}
    statistics = StructureStatistics.from_cases(
        ["A", "B"], [{name: crop_to_foreground(Volume(mask, GRID)) for name, mask in masks.items()}]
    )
    turned = {"A": [Volume(np.float32(make_sphere(50, 7)), GRID)], "B": [Volume(np.float32(make_sphere(14, 5)), GRID)]}
    for prior, is_kept in ((statistics, False), (statistics.allow_any_rotation(), True)):
        assert postprocess_predictions(turned, [1, 1], prior, GRID, GRID)[0]["B"].array.any() == is_kept


def test_usual_volume_follows_the_population_despite_fragments():
    statistics = StructureStatistics((200.0, 50.0), (0.25, 0.25), ((0, 0, 0),) * 2, ((9, 9, 9),) * 2)
    volumes = [*np.random.default_rng(0).lognormal(np.log(100), 0.5, 200), 0.01, 0.01, 0]
    adopted = statistics.adopt_population_volumes([(0, volume) for volume in volumes] + [(1, 5.0)] * 3)
    assert adopted.millilitres == pytest.approx((100, 50), rel=0.1)
    assert adopted.volume_spreads == pytest.approx((0.5, 0.25), rel=0.15)
