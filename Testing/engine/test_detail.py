"""The cascade's fine stage, for structures too small for the coarse stage's spacing."""

from dataclasses import replace

import pca_synth
from pca_synth.inference.model_file import load_model
from pca_synth.networks import sizes
from small_structure import write_cohorts


def test_cascade_segments_6_mm_structures_and_body_in_one_model(tmp_path, monkeypatch):
    # A smaller patch makes the coarse voxels too large for the lenses, even on these small scans.
    monkeypatch.setitem(sizes.SIZES["vnet"], "small", replace(sizes.SIZES["vnet"]["small"], patch_voxels=32**3))
    contoured, test = write_cohorts(tmp_path, {"contoured": 3, "test": 2}, (100, 140, 140), (2.0, 1.5, 1.5))
    result = pca_synth.run(
        contoured, test=test, out=tmp_path / "project", steps=200, settings={"training": {"learning_rate": 0.008}}
    )
    card = load_model(result.model).card
    assert card.plan.cascade_structures == ("Lens_L", "Lens_R") and min(card.plan.spacing) > 3 > max(
        card.detail.spacing
    )
    assert result.scores.dice["Body"] > 0.95 and min(result.scores.dice.values()) > 0.7
    assert result.validation.dice.keys() == result.scores.dice.keys() and card.steps == 200
