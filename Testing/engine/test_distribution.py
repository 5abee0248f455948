import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from pydantic import TypeAdapter
from scipy import ndimage

from pca_synth.cohort.phantom import generate_phantom
from pca_synth.geometry.grid import Grid
from pca_synth.geometry.volume import Volume
from pca_synth.inference import distribution_classifier as classifier
from pca_synth.inference.distribution import Assessment, DistributionSummary, compute_scan_features
from scan_variants import ACCEPTED_CT_VARIANTS, ACCEPTED_VARIANTS, CORRUPTIONS, offset_intensities, scale_spacing

ACCEPTED = ACCEPTED_VARIANTS | ACCEPTED_CT_VARIANTS


def generate_scan(seed):
    return generate_phantom(seed, spacing=4)[0]


def assess_scan(summary, scan, modality="CT"):
    return summary.assess_scan(compute_scan_features(scan, modality), modality)


@pytest.fixture(scope="module")
def summary():
    return DistributionSummary.from_features([compute_scan_features(generate_scan(0), "CT")], "CT")


@pytest.fixture(scope="module")
def scan():
    return generate_scan(1)


@pytest.mark.parametrize("seed", range(2, 8))
def test_summary_of_one_phantom_accepts_other_phantoms(summary, seed):
    assert assess_scan(summary, generate_scan(seed)) == Assessment("in_distribution", "")


def test_summary_survives_json(summary):
    text = json.dumps(asdict(summary))
    assert len(text) < 8000
    assert TypeAdapter(DistributionSummary).validate_python(json.loads(text)) == summary


@pytest.mark.parametrize("variant", ACCEPTED)
def test_same_anatomy_is_accepted(summary, scan, variant):
    assert assess_scan(summary, ACCEPTED[variant](scan)).status == "in_distribution"


@pytest.mark.parametrize(
    ("corruption", "expected_reason"),
    [
        ("flipped head to foot", "upside down"),
        ("turned by 180° about y", "upside down"),
        ("offset by 1024", "Hounsfield units"),
        ("spacing × 2", "voxel size"),
        ("spacing / 2", "voxel size"),
        ("spacing × 3", "voxel size"),
        ("pixel spacing × 2", "voxel size"),
        ("metres for millimetres", "not metres"),
    ],
)
def test_corrupted_scan_is_rejected_with_its_cause(summary, scan, corruption, expected_reason):
    assessment = assess_scan(summary, CORRUPTIONS[corruption](scan))
    assert assessment.status == "out_of_distribution"
    assert expected_reason in assessment.reason


def test_other_modality_is_rejected(summary, scan):
    assessment = assess_scan(summary, scan, "MR")
    assert assessment.status == "out_of_distribution"
    assert "is MR, but the model was trained on CT" in assessment.reason


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 50, 50), (40, 50, 50), (3000, 2, 2)])
@pytest.mark.parametrize("value", [-3024, -1000, 0])
def test_blank_scan_is_not_in_distribution(summary, shape, value):
    blank = Volume(np.full(shape, value, np.int16), Grid.from_shape(shape, 4))
    assert assess_scan(summary, blank).status == "out_of_distribution"


def test_features_do_not_depend_on_axis_order(scan):
    features = compute_scan_features(scan, "CT")
    assert features.dtype == np.float32
    assert features.nbytes < 80_000
    np.testing.assert_array_equal(compute_scan_features(ACCEPTED["other axis order"](scan), "CT"), features)


def test_mr_summary_with_bad_training_scans_rejects_them_and_accepts_any_gain():
    scans = [offset_intensities(generate_scan(seed), 1050) for seed in range(10)]
    bad_scans = [scale_spacing(scans[0], 1e-3), scale_spacing(scans[1], (1, 1, -1)), offset_intensities(scans[2], 1024)]
    summary = DistributionSummary.from_features(
        [compute_scan_features(scan, "MR") for scan in scans[1:] + bad_scans], "MR"
    )
    assert assess_scan(summary, Volume(scans[0].array * 37, scans[0].grid), "MR").status == "in_distribution"
    assert [assess_scan(summary, scan, "MR").status for scan in bad_scans] == ["out_of_distribution"] * 3


@pytest.mark.parametrize(
    "change",
    [{"modality": "PT"}, {"scan_count": 0}, {"spacing": (1, 0, 1)}, {"patch_step_mm": np.nan}, {"weights": (1, 2)}],
)
def test_invalid_summary_is_refused(summary, change):
    with pytest.raises(ValueError, match=f"{next(iter(change))}|finite"):
        replace(summary, **change)


@pytest.mark.parametrize("mode", ["nearest", "grid-constant"])
@pytest.mark.parametrize("pose_shape", [(20,), (2, 1)])
def test_patches_equal_scipys_interpolation(mode, pose_shape):
    rng = np.random.default_rng(0)
    thumbnail = Volume(rng.normal(size=(5, 6, 7)).astype(np.float32), Grid.from_shape((5, 6, 7), 1.0))
    centres, poses = rng.uniform(-2, 8, (20, 3)), rng.normal(size=(*pose_shape, 3, 3))
    points = np.moveaxis(centres[..., None] + poses / 2 @ classifier._OFFSETS.T, -2, 0)
    expected = ndimage.map_coordinates(thumbnail.array, points, order=1, mode=mode, cval=classifier.BACKGROUND)
    patches = classifier._sample_patches(thumbnail, 2 * np.eye(3), centres, poses, mode)
    np.testing.assert_allclose(patches, expected.reshape(patches.shape), atol=1e-4)


def test_classifier_is_reproducible(fit_uncached_classifier):
    thumbnail = Volume(
        np.random.default_rng(0).normal(size=(8, 8, 8)).astype(np.float32), Grid.from_shape((8,) * 3, 9.0)
    )
    first, second = (fit_uncached_classifier([thumbnail], "CT", 15.0).weights for _ in range(2))
    assert np.array_equal(first, second)
