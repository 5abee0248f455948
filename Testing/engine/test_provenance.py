"""Which model made which result, and what happens to damaged or outdated files."""

import csv
import shutil

import pytest

import pca_synth
from pca_synth import InputError
from tiny_cases import STEPS, flip_bit, hash_file, read_dice, run_project, score_afresh, write_case

# In Dice, for organs that are only eight voxels wide.
SMOOTH_OUTLINE_TOLERANCE = 0.015


def read_column(path, column):
    return {row[column] for row in csv.DictReader(path.read_text("utf-8").splitlines())}


def join_warnings(events):
    return " ".join(event.message for event in events if event.kind == "warning")


def test_run_scores_its_own_contours_and_not_an_earlier_models(tiny, tiny_project):
    earlier = read_dice(tiny_project / "scores.csv")
    result = run_project(tiny, seed=1, format="rtstruct")
    expected = score_afresh(result.model, tiny / "test", tiny / "afresh")
    assert read_dice(tiny_project / "scores.csv") == pytest.approx(expected, abs=1e-5) != earlier
    assert not list(tiny_project.glob("segmentations/t*/*.seg.nrrd"))
    evaluated = pca_synth.evaluate(tiny_project / "segmentations", tiny / "test", tiny / "evaluated")
    assert evaluated.dice == pytest.approx(result.scores.dice, abs=SMOOTH_OUTLINE_TOLERANCE)
    assert read_column(tiny / "evaluated/scores.csv", "model_id") == {result.model_id}


def test_after_train_compare_and_the_report_use_the_new_model(tiny, tiny_project):
    shutil.copy(tiny_project / "scores.csv", tiny / "first.csv")
    result = pca_synth.train(tiny_project, steps=STEPS, seed=1)
    expected = score_afresh(result.model, tiny / "test", tiny / "afresh")
    overall = pca_synth.compare([tiny / "first.csv", tiny_project])[-1]
    assert overall.model_mean == pytest.approx(sum(expected.values()) / 4, abs=1e-5) != overall.baseline_mean

    first, second = pca_synth.inspect(tiny_project).models
    assert (overall.baseline_id, overall.model_id) == (first.id, second.id) == (second.parent_id, result.model_id)
    assert not (tiny_project / "report.html").exists()
    assert f"This report is of model {second.id}" in pca_synth.make_report(tiny_project).read_text("utf-8")
    assert read_column(tiny_project / "segmentations/t20/review.csv", "model_id") == {second.id}

    # Both models are scored again on a corrected reference; a table of the former reference is refused.
    pca_synth.add_cases(tiny_project, write_case(tiny / "test/t20", 20, contour_scale=0.8), "test")
    assert not (tiny_project / "scores.csv").exists()
    overall = pca_synth.compare([tiny_project / "models" / first.id, tiny_project])[-1]
    assert overall.baseline_mean == pytest.approx(
        sum(score_afresh(first.path, tiny / "test", tiny / "afresh").values()) / 4, abs=1e-5
    )
    with pytest.raises(InputError, match="different contours of Liver in t20"):
        pca_synth.compare([tiny / "first.csv", tiny_project])


def test_a_model_is_not_scored_on_a_patient_that_it_trained_on(tiny, tiny_project, events):
    pca_synth.remove_case(tiny_project, "c0")
    pca_synth.add_cases(tiny_project, tiny / "contoured/c0", "test")
    pca_synth.make_report(tiny_project)
    assert read_column(tiny_project / "scores.csv", "case") == {"t20", "t21"}
    assert "is not scored on them: c0" in join_warnings(events)


def test_a_model_that_finds_nothing_is_kept_but_not_made_current(tiny_project, events):
    good_hash = hash_file(tiny_project / "model.safetensors")
    result = pca_synth.train(tiny_project, steps=1)
    assert hash_file(tiny_project / "model.safetensors") == good_hash != hash_file(result.model)
    assert not result.is_current and "finds almost nothing" in join_warnings(events)
    assert pca_synth.inspect(result.model).steps == 1 and (tiny_project / "scores.csv").exists()


@pytest.mark.parametrize("format", ["nifti", "seg.nrrd", "cropped-seg.nrrd", "rtstruct", "dicom-seg"])
def test_evaluate_leaves_out_what_the_model_did_not_attempt(tiny_run, tiny, format):
    for case in (tiny / "test").iterdir():
        shutil.copy(case / "structures/Liver.nii.gz", case / "structures/Stomach.nii.gz")
    pca_synth.segment(tiny_run.model, tiny / "test", tiny / "out", format=format)
    expected = pytest.approx(tiny_run.scores.dice, abs=SMOOTH_OUTLINE_TOLERANCE if format == "rtstruct" else 1e-6)
    assert pca_synth.evaluate(tiny / "out", tiny / "test", tiny / "all").dice == expected
    assert pca_synth.evaluate(tiny / "out", tiny / "test", tiny / "named", structures="Stomach").dice == {"Stomach": 0}


def test_evaluate_marks_an_edited_prediction(tiny_run, tiny):
    pca_synth.segment(tiny_run.model, tiny / "test", tiny / "out", format="nifti")
    shutil.copy(tiny / "test/t20/structures/Liver.nii.gz", tiny / "out/t20/structures")
    rows = pca_synth.evaluate(tiny / "out", tiny / "test", tiny / "scores").rows
    assert [row.model_id.removeprefix(tiny_run.model_id) for row in rows] == ["+edited", "", "", ""]


def test_evaluate_does_not_pair_two_cohorts_single_cases_of_other_names(tiny):
    write_case(tiny / "predicted/patientA", 0), write_case(tiny / "reference/patientB", 1)
    with pytest.raises(InputError, match="no case name in common"):
        pca_synth.evaluate(tiny / "predicted", tiny / "reference", tiny / "scores")
    assert pca_synth.evaluate(tiny / "predicted/patientA", tiny / "reference/patientB", tiny / "scores").mean_dice > 0.5


@pytest.mark.parametrize("spellings", [("Brainstem", "BrainStem"), ("Parotid_L", "Lt Parotid"), ("Heart", "HEART")])
def test_forecast_takes_two_spellings_for_one_organ(tmp_path, spellings):
    rows = [f"{spellings[index % 2]},{size},{0.9 - 0.5 / size}" for index, size in enumerate((5, 10, 20, 40, 80))]
    (tmp_path / "table.csv").write_text("\n".join(["structure,training_size,dice", *rows]))
    (fit,) = pca_synth.forecast(tmp_path / "table.csv", tmp_path / "out").fits
    assert fit.structure == spellings[0] and fit.a == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("position", [0.001, 0.004, 0.3, 0.999])
def test_a_model_with_one_flipped_bit_is_refused(tiny_run, tiny, position):
    flip_bit(shutil.copyfile(tiny_run.model, tiny / "model.safetensors"), position)
    with pytest.raises(InputError, match="damaged"):
        pca_synth.segment(tiny / "model.safetensors", tiny / "test", tiny / "out")


@pytest.mark.parametrize("pattern", ["*/*/model.safetensors", "model.safetensors"])
def test_a_damaged_copy_of_the_model_is_restored_from_the_intact_one(tiny_project, events, pattern):
    expected_hash = hash_file(tiny_project / "model.safetensors")
    (path,) = tiny_project.glob(pattern)
    flip_bit(path)
    pca_synth.train(tiny_project)
    assert hash_file(tiny_project / "model.safetensors") == hash_file(path) == expected_hash
    assert "Training" not in [event.message for event in events]


def test_training_does_not_resume_from_a_damaged_checkpoint(tiny_project, events):
    def cancel_training(event):
        if event.kind == "metric" and event.data["step"] > 1:
            raise pca_synth.Cancelled

    with pca_synth.listen(cancel_training), pytest.raises(pca_synth.Cancelled):
        pca_synth.train(tiny_project, steps=4)
    flip_bit(next(tiny_project.glob("training/*/checkpoint0.safetensors")))
    assert pca_synth.train(tiny_project).steps == 4
    assert "trained from the start" in join_warnings(events) and "Resuming" not in str(events)


@pytest.mark.parametrize("pattern", ["templates/*", "shapes/*", "case-store/*"])
def test_damaged_caches_are_rebuilt(tiny, pattern):
    def hash_synthetic_cases(name):
        pca_synth.synthesize(project, 3, tiny / name)
        return [hash_file(path) for path in sorted((tiny / name).rglob("*.nii.gz"))]

    project = pca_synth.learn(tiny / "contoured", tiny / "population", tiny / "project").project
    expected = hash_synthetic_cases("intact")
    for path in project.glob(pattern):
        flip_bit(path, 0.99)
    assert hash_synthetic_cases("rebuilt") == expected and len(expected) == 9


def test_a_damaged_case_without_a_source_is_refused_with_a_remedy(tiny):
    pca_synth.add_cases(tiny / "project", tiny / "contoured/c0")
    for path in tiny.glob("project/case-store/*"):
        flip_bit(path)
    with pytest.raises(InputError, match="Add its case again"):
        pca_synth.train(tiny / "project", steps=1)
    pca_synth.add_cases(tiny / "project", tiny / "contoured/c0")
    assert pca_synth.train(tiny / "project", steps=1).steps == 1


def test_a_damaged_manifest_is_refused_and_has_a_backup(tiny_project):
    path = tiny_project / "project.json"
    path.write_text(path.read_text().replace('"role": "test"', '"role": "contoured"'))
    with pytest.raises(InputError, match=r"Replace it with a copy of project\.json\.bak"):
        pca_synth.train(tiny_project)
    shutil.copy(tiny_project / "project.json.bak", path)
    assert len(pca_synth.inspect(tiny_project).cases) == 8


def test_a_new_algorithm_version_reuses_no_result_of_its_stage_or_a_later_one(
    tiny_project, monkeypatch, registrations, events
):
    from pca_synth.project.versions import STAGE_VERSIONS

    monkeypatch.setitem(STAGE_VERSIONS, "registrations", 2)
    pca_synth.train(tiny_project)
    assert len(registrations) == 9 and len(list(tiny_project.glob("shapes/*"))) == 6
    assert "Training" in [event.message for event in events]


def test_an_outlying_registration_does_not_vote(tiny, monkeypatch):
    from pca_synth.pipeline import pairs
    from pca_synth.project.cache import StageCache
    from pca_synth.project.project import Project
    from pca_synth.registration.quality import Quality

    for seed in range(13, 16):
        write_case(tiny / f"population/p{seed}", seed, structures=())
    shutil.copy(tiny / "contoured/c0/structures/Liver.nii.gz", tiny / "contoured/c0/structures/Stomach.nii.gz")
    # With one worker, the first pair is c0 with p10. Its correlation passes the absolute limit.
    correlations = [0.6]
    monkeypatch.setattr("pca_synth.io.parallel.get_worker_count", lambda: 1)
    monkeypatch.setattr(
        pairs, "compute_quality", lambda *_: Quality(correlations.pop() if correlations else 0.95, 1, 0)
    )
    result = pca_synth.learn(tiny / "contoured", tiny / "population", tiny / "project", structures="Liver,Stomach")
    assert [(pair.template, pair.scan) for pair in result.pairs if pair.failure] == [("c0", "p10")]
    cache = StageCache(Project(result.project), "CT")
    votes = [cache.load_voted_scan(key).votes for key in cache.project.load_manifest().learnt.voted_keys]
    assert sorted(len(each.shares) for each in votes) == [1, 2, 2, 2, 2, 2]


def test_evaluate_refuses_predictions_that_share_no_name_with_the_reference(tiny):
    shutil.copytree(tiny / "test", tiny / "predicted")
    for index, path in enumerate(sorted(tiny.glob("predicted/*/structures/*"))):
        path.rename(path.with_name(f"Label_{index % 2 + 1}.nii.gz"))
    with pytest.raises(InputError, match=r"\(Label_1, Label_2\) and the references \(Liver, Spleen\)"):
        pca_synth.evaluate(tiny / "predicted", tiny / "test", tiny / "scores")
