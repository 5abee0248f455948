"""Multi-atlas segmentation, pseudo-labelling, and the needs-review flag."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import pca_synth
from pca_synth.atlas.fusion import Atlas, Votes, fuse_labels
from pca_synth.cohort.phantom import generate_phantom
from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.field import DisplacementField
from pca_synth.geometry.grid import Grid, make_translation
from pca_synth.geometry.volume import Volume, compute_centroid, compute_volume_ml, sum_volumes
from pca_synth.inference.model_file import load_model
from pca_synth.inference.postprocessing import remove_spurious_components
from pca_synth.inference.predictor import Predictor
from pca_synth.inference.review import StructureMeasurement, StructureStatistics, review_structures
from pca_synth.project.cache import StageCache
from pca_synth.project.project import Project
from pca_synth.registration.pyramid import build_pyramid
from pca_synth.settings import Settings
from pca_synth.training import pseudo_labels
from pca_synth.training.curriculum import Curriculum
from support import read_contours, read_rows, run_cli


def translate_volume(volume, offset):
    return Volume(volume.array, Grid(volume.grid.shape, make_translation(offset) @ volume.grid.index_to_world))


def test_aligned_atlas_outweighs_two_misaligned_atlases():
    scan, contours = generate_phantom(0, 4.0)
    pyramid = build_pyramid(scan, "CT", 4.0, Settings().registration)
    atlas, grid = Atlas.from_contours(pyramid, contours, scan.grid), pyramid.plain.grid
    translated = translate_volume(scan, (800, 0, 0))
    fields = [
        np.zeros((3, *grid.shape), np.float32) + np.float32([800, offset, 0])[:, None, None, None]
        for offset in (0, 12, 12)
    ]
    matches = [(atlas, DisplacementField(field, grid)) for field in fields]
    vote_fraction = fuse_labels(
        build_pyramid(translated, "CT", 4.0, Settings().registration), matches, translated.grid
    ).shares["Bone_Mandible"]
    assert (
        compute_dice(
            Volume(vote_fraction.array > 0.5, vote_fraction.grid),
            translate_volume(contours["Bone_Mandible"], (800, 0, 0)),
        )
        > 0.97
    )


@pytest.mark.parametrize("source", ["project", "cases"])
def test_atlases_segment_without_a_network(trained, cohorts, tmp_path, source):
    atlases, case = trained.project if source == "project" else cohorts / "contoured", cohorts / "test/phantom_10"
    result = run_cli(
        "segment", atlases, case, "--method", "atlas", "--structures", "Lt Parotid,Mandible", "--out", tmp_path
    )
    assert result.exit_code == 0 and set(read_contours(tmp_path / "phantom_10")) == {"Parotid_L", "Bone_Mandible"}
    assert min(pca_synth.evaluate(tmp_path, case, tmp_path, structures="Parotid_L,Mandible").dice.values()) > 0.7


@pytest.fixture(scope="module")
def pseudo_labeling(trained):
    model, cache = load_model(trained.model), StageCache(Project(trained.project), "CT")
    card, (network,) = model.card, model.networks
    population = [lambda key=key: cache.load_voted_scan(key) for key in cache.project.load_manifest().learnt.voted_keys]
    predictor = Predictor(card.plan, network, card.architecture.multiples, "cpu")
    return (
        pseudo_labels.PseudoLabeler(population, predictor, card.parts, Settings(), CPU),
        population,
        card.plan.structures,
    )


def test_pseudo_labels_are_accurate_and_omitted_on_disagreement(pseudo_labeling):
    labeler, population, structures = pseudo_labeling
    voted = population[0]()
    image = voted.scale.apply(voted.scan)
    truth = next(
        case[1]
        for seed in range(4, 10)
        if (case := generate_phantom(seed, 5.0))[0].grid.get_lattice_map(image.grid) is not None
    )
    labels = labeler.compute_labels(image, voted, transform=(True, 1))
    assert len(labels) == 6
    assert (
        min(compute_dice(Volume(m.array > 0.5, m.grid), truth[structures[channel]]) for channel, m in labels.items())
        > 0.6
    )
    misaligned_votes = voted.votes.shares | {
        "Parotid_L": translate_volume(voted.votes.shares["Parotid_L"], (-25, 0, 0))
    }
    labels = labeler.compute_labels(image, replace(voted, votes=Votes(misaligned_votes, voted.votes.covered)))
    assert set(structures) - {structures[channel] for channel in labels} == {"Parotid_L"}


def test_atlases_lose_their_weight_for_a_structure_that_they_always_misplace(pseudo_labeling):
    labeler, population, structures = pseudo_labeling

    def load_misplaced_votes(load):
        voted = load()
        shares = voted.votes.shares | {"Parotid_L": translate_volume(voted.votes.shares["Parotid_L"], (0, 22, 0))}
        return replace(voted, votes=Votes(shares, voted.votes.covered))

    misplaced = [partial(load_misplaced_votes, load) for load in population]
    wary = pseudo_labels.PseudoLabeler(misplaced, labeler._predictor, labeler._max_components, Settings(), CPU)
    left, right, voted = structures.index("Parotid_L"), structures.index("Parotid_R"), population[0]()
    assert wary.atlas_reliability[left] < 0.2 and wary.atlas_reliability[right] == 1
    image = voted.scale.apply(voted.scan)
    labels = wary.compute_labels(image, misplaced[0]())[left], labeler.compute_labels(image, voted)[left]
    assert compute_dice(*(Volume(label.array > 0.5, label.grid) for label in labels)) > 0.8


def test_pseudo_label_window_is_bounded_and_reproducible_on_resume(pseudo_labeling, monkeypatch):
    labeler = pseudo_labeling[0]
    assert len(labeler.update_window(500)) == len(pseudo_labeling[1]) < pseudo_labels.WINDOW_SIZE
    monkeypatch.setattr(pseudo_labels, "WINDOW_SIZE", 3)
    assert [len(labeler.update_window(steps)) for steps in (0, 11, 500)] == [2, 3, 3]
    resumed = pseudo_labels.PseudoLabeler(
        pseudo_labeling[1], labeler._predictor, labeler._max_components, Settings(), CPU
    )
    for old, new in zip(labeler.update_window(500), resumed.update_window(500), strict=True):
        assert old.masks and all(np.array_equal(old.masks[channel][0], new.masks[channel][0]) for channel in old.masks)


def test_population_volumes_are_those_of_the_pseudo_labels(pseudo_labeling, trained):
    volumes = Curriculum(None, None, None, pseudo_labeling[0], None).measure_population_volumes(40, 0)
    expected = load_model(trained.model).card.norms.millilitres
    medians = [np.median([volume for index, volume in volumes if index == channel]) for channel in range(len(expected))]
    assert medians == pytest.approx(expected, rel=0.5)


@pytest.mark.parametrize("radius", [2, 3, 6])
def test_sharpening_restores_volume_without_amplifying_low_probabilities(radius):
    rod = np.tile(np.hypot(*np.ogrid[-15:16, -15:16]) <= radius, (8, 1, 1))
    blurred = ndimage.gaussian_filter(rod.astype(np.float32), 1.5)
    sharp = pseudo_labels.sharpen_probabilities(blurred, rod.sum())
    assert np.abs(sharp - rod).sum() < 0.9 * np.abs(blurred - rod).sum()
    assert np.array_equal(sharp >= 0.5, rod)
    assert pseudo_labels.sharpen_probabilities(blurred / 5, rod.sum()).max() < 0.5


def test_network_oversegmentation_does_not_enlarge_pseudo_labels(pseudo_labeling, monkeypatch):
    labeler, population, structures = pseudo_labeling
    voted = population[0]()
    votes = [voted.votes.shares[name] for name in structures]
    oversegmented = [
        Volume(ndimage.gaussian_filter(each.array, 0.7) ** 0.3, each.grid)
        for each in (vote.crop_or_pad(voted.scan.grid) for vote in votes)
    ]
    assert set(labeler.atlas_reliability.values()) == {1}
    monkeypatch.setattr(labeler._predictor, "predict_probabilities", lambda *_: oversegmented)
    channel = structures.index("Parotid_L")
    label = labeler.compute_labels(voted.scale.apply(voted.scan), voted)[channel]
    atlases, network, labelled = (
        np.count_nonzero(v.array > 0.5) for v in (votes[channel], oversegmented[channel], label)
    )
    assert network > 1.5 * atlases and labelled == pytest.approx(atlases, rel=0.1)


@pytest.fixture(scope="module")
def flagged_reviews():
    cases = [generate_phantom(seed, 5.0)[1] for seed in range(7)]
    names, statistics = list(cases[0]), StructureStatistics.from_cases(list(cases[0]), cases[1:])
    typical = {
        name: StructureMeasurement(compute_volume_ml(m), compute_centroid(m) + 500, 0.85, 0.98, False)
        for name, m in cases[0].items()
    }

    def review_modified_parotid(scale=1.0, shift=(0, 0, 0), **changes):
        left = typical["Parotid_L"]
        changed = replace(left, volume_ml=left.volume_ml * scale, centroid=left.centroid + shift, **changes)
        return {
            r.structure: r
            for r in review_structures(names, typical | {"Parotid_L": changed}, statistics)
            if r.needs_review
        }

    return review_modified_parotid


@pytest.mark.parametrize(
    ("changes", "reason", "kept"),
    [
        ({"scale": 0.4}, "of the usual volume", True),
        ({"scale": 0.03, "is_truncated": True}, "cut off by the end of the scan", True),
        ({"scale": 2.5}, "times the usual volume", True),
        ({"shift": (-100, 0, 0)}, "on the wrong side", True),
        ({"shift": (0, 0, 45)}, "in an unusual place", True),
        ({"agreement": 0.9}, "disagree", True),
        ({"scale": 0.03}, "not found", False),
        ({"scale": 0.15, "certainty": 0.4}, "not found", False),
        ({"scale": 0.3, "shift": (-100, 0, 0)}, "not found", False),
    ],
)
def test_only_the_implausible_structure_is_flagged_or_rejected(flagged_reviews, changes, reason, kept):
    assert not flagged_reviews()
    ((name, review),) = flagged_reviews(**changes).items()
    assert name == "Parotid_L" and reason in review.reason and bool(review.volume_ml) == kept


def test_structures_outside_the_scan_are_empty_and_reported_on_stderr(trained, cohorts, tmp_path):
    case = cohorts / "test/phantom_10"
    scan, truth = sitk.ReadImage(case / "image.nii.gz"), read_contours(case)
    bottom = min(truth[name].grid.bounds[0, 2] for name in ("Parotid_L", "Parotid_R"))
    sitk.WriteImage(scan[:, :, : int((bottom - scan.GetOrigin()[2]) / 5) - 1], tmp_path / "neck.nrrd")
    result = run_cli("segment", trained.model, tmp_path / "neck.nrrd", "--out", tmp_path / "out")
    found = {name for name, mask in read_contours(tmp_path / "out/neck").items() if mask.array.any()}
    assert "SpinalCord" in found and not found & {"Parotid_L", "Parotid_R"}
    assert "found no Parotid_L, Parotid_R" in result.stderr and "Needs review: neck, SpinalCord: " in result.stderr
    rows = {row["structure"]: row for row in read_rows(tmp_path / "out/neck/review.csv")}
    assert rows["SpinalCord"]["needs_review"] == "True" and rows["Parotid_L"]["reason"].startswith("not found")


def test_position_prior_selects_between_components():
    _, contours = generate_phantom(0, 5.0)
    probabilities = {name: sum_volumes([mask]) for name, mask in contours.items()}
    cord = probabilities["SpinalCord"]
    probabilities["SpinalCord"] = sum_volumes(
        [cord, *(translate_volume(cord, (0, 0, -400 - 5 * n * cord.grid.shape[0])) for n in range(2))]
    )
    kept = remove_spurious_components(
        list(probabilities.values()), [1] * 6, StructureStatistics.from_cases(list(contours), [contours]), 0.5
    )[-1]
    assert compute_dice(Volume(kept.array > 0.5, kept.grid), contours["SpinalCord"]) == 1
