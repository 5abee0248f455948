"""Studies and reports."""

import shutil
from html.parser import HTMLParser

import pytest

import pca_synth
from pca_synth.inference.model_file import load_model
from pca_synth.text import to_file_name
from support import assert_input_error, get_messages, read_rows, run_cli


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)

    @property
    def pictures(self):
        prefixes = "data:image/png;base64,iVBOR", "data:image/svg+xml;base64,PD94bW", "#"
        png_count, svg_count, anchor_count = (sum(link.startswith(each) for link in self.links) for each in prefixes)
        assert png_count == svg_count and 2 * png_count + anchor_count == len(self.links)
        return png_count


def test_a_runs_report_is_complete_and_self_contained(trained):
    page = Page(trained.report)
    # Scores, two test cases, registration, synthetic scans and training.
    assert page.pictures == 6 and {"Cohort", "Settings", "Parotid_L"} <= set(page.texts)
    assert f"Mean Dice {trained.scores.mean_dice:.3f} on 2 test cases." in page.texts
    assert "pytest" not in "".join(page.texts)


def test_a_study_shares_registrations_resumes_and_keeps_names_as_text(copied, tmp_path, registrations, events):
    names = {"Bone_Mandible": "<script>alert(1)</script>", "SpinalCord": "=1+1", "Glnd_Submand_L": r"_$\frac$ 腺"}
    for path in list(copied.glob("*/*/structures/*.nii.gz")):
        if name := names.get(path.name.removesuffix(".nii.gz")):
            path.rename(path.with_name(f"{to_file_name(name)}.nii.gz"))
    out = tmp_path / "study"
    options = {"test": copied / "test", "out": out, "population": copied / "population", "steps": 2}
    options |= {
        "structures": list(names.values()),
        "settings": {"training": {"validation_share": 0}, "network": {"size": "tiny"}},
    }

    def cancel_second_model(event):
        if event.kind == "progress" and "Model 2 of 4" in str(get_messages(events, "note")):
            raise pca_synth.Cancelled

    with pca_synth.listen(cancel_second_model), pytest.raises(pca_synth.Cancelled):
        pca_synth.study(copied / "contoured", sizes=[1, 2, 3, 4], **options)
    assert "Expected duration" in next(note for note in get_messages(events, "note") if not note.startswith("Running"))
    result = pca_synth.study(copied / "contoured", sizes="4,3,2,1", **options)
    assert "4 models, 3 of them still to train" in str(get_messages(events, "note"))
    assert len(registrations) == 24 and len(result.rows) == 12
    assert [load_model(out / "cells" / row.cell / "model.safetensors").card.cases for row in result.rows[::3]] == [
        1,
        2,
        3,
        4,
    ]

    page = Page(result.report)
    assert "script" not in page.tags and set(names.values()) <= set(page.texts) and page.pictures == 8
    assert run_cli("forecast", out, "--out", out).exit_code == 0
    assert Page(result.report).texts == page.texts
    for table in ("study.csv", "forecast.csv", "fits.csv", "observed.csv", f"cells/{result.rows[0].cell}/scores.csv"):
        assert "'=1+1" in {row["structure"] for row in read_rows(out / table)}

    wider = pca_synth.study(
        copied / "contoured",
        sizes=2,
        recipes="default,unet-paper",
        synthetic="5,9",
        repeats=2,
        **options | {"steps": 1},
    )
    assert wider.models == 6 and len(registrations) == 24
    cards = [load_model(out / "cells" / row.cell / "model.safetensors").card for row in wider.rows[::3]]
    assert [(c.architecture.kind, c.settings["synthesis"]["cases"], c.settings["seed"]) for c in cards] == [
        (kind, cases, seed) for seed in (0, 1) for kind, cases in (("vnet", 5), ("vnet", 9), ("unet", 0))
    ]
    assert "Choose one with --recipe" in assert_input_error("forecast", out, "--out", tmp_path / "forecast")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--sizes", "2,5"], "more than the 4 contoured"),
        (["--sizes", "2;3"], "whole numbers"),
        (["--recipes", "best"], "unet-paper"),
        (["--synthetic", "300"], "--population"),
        (["--repeats", "0"], "above 0"),
    ],
)
def test_invalid_study_arguments_are_refused_before_training(cohorts, tmp_path, arguments, expected):
    assert expected in assert_input_error(
        "study", cohorts / "contoured", "--test", cohorts / "test", "--out", tmp_path / "s", *arguments
    )
    assert not (tmp_path / "s").exists()


def test_a_study_refuses_test_cases_that_it_would_train_on(copied, tmp_path):
    shutil.copytree(copied / "test/phantom_10", copied / "contoured/again")
    assert "same scan" in assert_input_error(
        "study", copied / "contoured", "--test", copied / "test", "--out", tmp_path / "s"
    )


def test_the_unet_learns_through_the_same_trainer_and_inference(cohorts, tmp_path):
    # The paper's rate needs thousands of steps.
    faster = {"training": {"learning_rate": 3e-3}, "network": {"size": "tiny"}}
    options = {"recipe": "unet-paper", "structures": "Bone_Mandible", "settings": faster, "steps": 120}
    assert pca_synth.run(cohorts / "contoured", test=cohorts / "test", out=tmp_path, **options).scores.mean_dice > 0.6
