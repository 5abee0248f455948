"""The public functions, end to end on phantoms."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy import ndimage

import pca_synth
from paths import FAST_SETTINGS
from pca_synth.inference.model_file import load_model
from pca_synth.networks.sizes import SIZES
from pca_synth.project.cache import StageCache
from pca_synth.project.project import Project
from pca_synth.settings import ShapeSettings
from pca_synth.synthesis.patches import PatchSampler
from pca_synth.synthesis.template import CASE_REFINEMENT
from pca_synth.training import trainer
from support import (
    compute_mask_dice,
    get_messages,
    hash_files,
    read_array,
    read_contours,
    read_rows,
    run_cli,
)


def get_templates(project):
    return Project(project).load_manifest().learnt.templates


def test_run_learns_every_structure_with_correct_laterality(trained):
    assert len(trained.scores.dice) == 6
    assert min(trained.scores.dice.values()) > 0.6
    assert (trained.validation.cases, trained.validation.independent) == (1, True)
    rows = read_rows(trained.project / "scores.csv")
    assert list(rows[0])[:3] == ["case", "structure", "dice"]
    assert np.mean([float(row["dice"]) for row in rows]) == pytest.approx(trained.scores.mean_dice, abs=1e-5)


def test_the_model_file_names_no_patient_and_no_path(trained):
    with safe_open(trained.model, "np") as file:
        text = json.dumps(file.metadata())
    assert "Parotid_L" in text and "format_version" in text
    assert "phantom" not in text and "pytest" not in text


@pytest.mark.parametrize(("orientation", "extension"), [("RAS", "nii.gz"), ("SAR", "nrrd"), ("PIL", "mha")])
def test_a_scan_stored_in_another_axis_order_gets_the_same_contours(trained, cohorts, tmp_path, orientation, extension):
    original = cohorts / "test/phantom_10/image.nii.gz"
    turned = sitk.DICOMOrient(sitk.ReadImage(original), orientation)
    sitk.WriteImage(turned, tmp_path / f"turned.{extension}")
    first = pca_synth.segment(trained.model, original, tmp_path / "out", format="nifti")["image"]
    second = pca_synth.segment(trained.model, tmp_path / f"turned.{extension}", tmp_path / "out", format="nifti")[
        "turned"
    ]
    for name in trained.scores.dice:
        mask = sitk.ReadImage(second / f"structures/{name}.nii.gz")
        assert mask.GetSize() == turned.GetSize()
        assert np.allclose(
            mask.GetOrigin() + mask.GetDirection(), turned.GetOrigin() + turned.GetDirection(), atol=1e-3
        )
        back = sitk.GetArrayFromImage(sitk.DICOMOrient(mask, "LPS"))
        assert back.any() and np.array_equal(back, read_array(first / f"structures/{name}.nii.gz"))


def test_a_finer_oblique_padded_scan_gets_the_same_organs(trained, cohorts, tmp_path):
    case = cohorts / "test/phantom_10"
    scan = sitk.ReadImage(case / "image.nii.gz")
    target = sitk.Image((160, 160, 90), sitk.sitkInt16)
    target.SetSpacing((2, 2, 2.5))
    target.SetDirection(sitk.VersorTransform((0, 0, 1), 0.4).GetMatrix())
    centres = [i.TransformContinuousIndexToPhysicalPoint([n / 2 for n in i.GetSize()]) for i in (scan, target)]
    target.SetOrigin(np.subtract(*centres).tolist())
    sitk.WriteImage(sitk.Resample(scan, target, defaultPixelValue=-1000), tmp_path / "fine.nrrd")
    directory = pca_synth.segment(trained.model, tmp_path / "fine.nrrd", tmp_path / "out", format="nifti")["fine"]
    for name in ("Parotid_L", "Parotid_R", "Bone_Mandible"):
        truth = sitk.Resample(sitk.ReadImage(case / f"structures/{name}.nii.gz", sitk.sitkFloat32), target) > 0.5
        assert (
            compute_mask_dice(read_array(directory / f"structures/{name}.nii.gz"), sitk.GetArrayFromImage(truth)) > 0.7
        )


def test_segmenting_again_keeps_a_corrected_result(trained, cohorts, tmp_path, events):
    arguments = trained.model, cohorts / "test/phantom_10", tmp_path
    result = pca_synth.segment(*arguments)["phantom_10"] / "phantom_10.seg.nrrd"
    predicted = result.read_bytes()
    result.write_bytes(b"corrected")
    pca_synth.segment(*arguments)
    assert result.read_bytes() == b"corrected" and ".conflicts" in get_messages(events, "warning")[-1]
    assert [path.read_bytes() for path in (tmp_path / ".conflicts").rglob("*.nrrd")] == [predicted]


def test_synthetic_cases_are_seeded_and_form_a_cohort(trained, tmp_path):
    for name, count, seed in (("a", 5, 1), ("b", 2, 1), ("c", 2, 2)):
        pca_synth.synthesize(trained.project, count, tmp_path / name, seed=seed)
    a, b, c = (
        {path: digest for path, digest in hash_files(tmp_path / name).items() if "/" in path and "patients" not in path}
        for name in "abc"
    )
    assert b.items() < a.items()
    assert not set(b.values()) & set(c.values())
    assert len({digest for path, digest in a.items() if path.endswith("image.nii.gz")}) == 5
    case = tmp_path / "a/synthetic_00005"
    assert len(read_contours(case)) == 6
    assert np.median(read_array(case / "image.nii.gz")[read_array(case / "structures/Bone_Mandible.nii.gz") > 0]) > 500


def test_a_real_sample_and_its_inverse_compose_to_under_a_tenth_of_a_voxel(data, tmp_path):
    scans = sorted((data / "openkbp/population").iterdir())[:20]
    pca_synth.learn(data / "openkbp/contoured/pt_054", scans, tmp_path)
    template = StageCache(Project(tmp_path), "CT").load_template(get_templates(tmp_path)[0])
    sample = template.shape_model.sample(np.random.default_rng(0), ShapeSettings(), CASE_REFINEMENT)
    points = np.concatenate([mask.grid.to_world(np.argwhere(mask.array)) for mask in template.contours.values()])
    moved = points
    for field in (sample.to_template, sample.to_synthetic):
        indices = field.grid.to_index(moved).T
        steps = np.transpose(
            [ndimage.map_coordinates(part, indices, order=1, mode="nearest") for part in field.vectors]
        )
        assert np.linalg.norm(steps, axis=1).mean() > 2
        moved = moved + steps
    assert np.linalg.norm((moved - points) / template.scan.grid.spacing[::-1], axis=1).max() < 0.1


def test_learn_recomputes_only_changed_registrations(copied, tmp_path, registrations):
    def learn_and_count(**options):
        registrations.clear()
        pca_synth.learn(copied / "contoured", copied / "population", tmp_path / "project", **options)
        return len(registrations), {entry.shape_key for entry in get_templates(tmp_path / "project")}

    before = hash_files(copied)
    count, models = learn_and_count()
    assert count == 24 and hash_files(copied) == before
    assert learn_and_count() == (0, models)
    shutil.copytree(copied / "test/phantom_10", copied / "population/new")
    count, grown = learn_and_count()
    assert count == 4 and not grown & models
    shutil.copy(copied / "test/phantom_11/image.nii.gz", copied / "population/new/image.nii.gz")
    assert learn_and_count()[0] == 4
    assert learn_and_count(settings={"shape": {"variance": 0.8}})[0] == 0
    assert learn_and_count(settings={"registration": {"max_step": 1.5}})[0] == 28


def test_a_failed_registration_is_reported_and_excluded_from_the_shape_model(trained, copied, project, events):
    scan = sitk.ReadImage(copied / "population/phantom_04/image.nii.gz")
    noise = sitk.GetImageFromArray(np.random.default_rng(0).permuted(sitk.GetArrayFromImage(scan)))
    noise.CopyInformation(scan)
    sitk.WriteImage(noise, copied / "population/scrambled.nii.gz")
    result = pca_synth.learn(copied / "contoured", copied / "population", project)
    assert [pair.scan for pair in result.pairs if pair.failure] == ["scrambled"] * 4
    assert "scrambled (4)" in get_messages(events, "warning")[0]
    assert sum(bool(row["failure"]) for row in read_rows(project / "registrations.csv")) == 4
    assert get_templates(project) == get_templates(trained.project)


def test_an_interrupted_training_resumes_to_the_uninterrupted_result(project, tmp_path, monkeypatch, events):
    reference = shutil.copytree(project, tmp_path / "reference")
    expected = load_file(pca_synth.train(reference, steps=12).model)
    original = PatchSampler.sample_batch

    def interrupt_step(self, step, *population):
        if step in pending:
            pending.remove(step)
            raise KeyboardInterrupt
        return original(self, step, *population)

    pending = {3, 11}
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(PatchSampler, "sample_batch", interrupt_step)
    for budget in ({"steps": 12}, {}):
        with pytest.raises(KeyboardInterrupt):
            pca_synth.train(project, **budget)
    result = pca_synth.train(project)
    assert result.steps == 12
    assert {"Resuming after step 3.", "Resuming after step 11."} <= set(get_messages(events, "note"))
    resumed = load_file(result.model)
    assert all(np.array_equal(resumed[name], expected[name]) for name in expected)


def test_a_finished_training_is_not_repeated(trained, project, events):
    assert pca_synth.train(project).steps == 140
    assert "Training" not in get_messages(events, "progress")
    assert (project / "model.safetensors").read_bytes() == trained.model.read_bytes()


def test_run_trains_from_one_contoured_case(cohorts, tmp_path):
    case = cohorts / "contoured/phantom_00"
    options = {"steps": 40, "settings": FAST_SETTINGS, "structures": "Bone_Mandible"}
    result = pca_synth.run(case, population=cohorts / "population", out=tmp_path, **options)
    assert not result.validation.independent
    contours = pca_synth.segment(result.model, cohorts / "test", tmp_path / "contours")
    assert len(contours) == 2
    assert pca_synth.evaluate(tmp_path / "contours", cohorts / "test", tmp_path, structures="Mandible").mean_dice > 0.5


def test_standard_recipe_skips_registration_and_pca_paper_triggers_it(tiny, tmp_path, registrations, monkeypatch):
    pca_synth.run(
        tiny / "contoured", population=tiny / "population", out=tmp_path / "project", steps=1, recipe="standard"
    )
    assert not registrations
    drawn_from, original = [], PatchSampler.__init__

    def record_sources(self, sources, *arguments):
        drawn_from.append({id(source) for source in sources})
        original(self, sources, *arguments)

    monkeypatch.setattr(PatchSampler, "__init__", record_sources)
    # The paper's widths would take half a minute.
    paper = SIZES["vnet"]["paper"]
    assert paper.architecture.channels[-1] == 256
    architecture = replace(paper.architecture, channels=(16,) * 5)
    monkeypatch.setitem(SIZES["vnet"], "paper", replace(paper, architecture=architecture, patch_voxels=32**3))
    card = load_model(pca_synth.train(tmp_path / "project", steps=1, recipe="pca-paper").model).card
    assert len(registrations) == 9
    assert (card.architecture.kernel, card.architecture.channels, card.plan.mirror) == (5, architecture.channels, None)
    training, validation = drawn_from[:2]
    assert (len(training), len(validation), training & validation) == (2, 1, set())


def test_run_trains_on_real_mr_in_the_images_and_labels_layout(data, tmp_path):
    source = data / "hippocampus"
    for name in sorted(path.name for path in (source / "population/images").iterdir())[:12]:
        (tmp_path / "population").mkdir(exist_ok=True)
        shutil.copy(source / "population/images" / name, tmp_path / "population")
    result = pca_synth.run(
        source / "contoured",
        population=tmp_path / "population",
        out=tmp_path / "project",
        steps=50,
        settings=FAST_SETTINGS,
    )
    assert set(result.validation.dice) == {"Label_1", "Label_2"}
    assert min(result.validation.dice.values()) > 0.6


def test_the_command_line_reports_events_as_json_lines(project):
    result = run_cli("--events", "train", project, "--steps", 3)
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 0
    assert {"progress", "metric", "artefact"} <= {event["kind"] for event in events}
    assert [event for event in events if event["kind"] == "progress"][-1]["data"] == {"fraction": 1, "seconds_left": 0}
