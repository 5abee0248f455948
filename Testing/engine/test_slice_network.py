"""The slice network: its selection, geometry, pretrained weights and self-training."""

import shutil
from dataclasses import replace
from itertools import permutations
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from safetensors.numpy import load_file
from scipy import special
from scipy.spatial.transform import Rotation

import pca_synth
from pca_synth.cohort.phantom import generate_phantom
from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.grid import Grid
from pca_synth.geometry.volume import Volume, crop_to_foreground
from pca_synth.inference.model_file import load_model
from pca_synth.inference.segmenter import Segmenter
from pca_synth.networks import sizes
from pca_synth.networks.pretrained import DIRECTORY_VARIABLE, WEIGHTS_FILE, locate_weights
from pca_synth.networks.resnet import apply_competition
from pca_synth.registration import quality
from pca_synth.settings import Settings, SynthesisSettings
from pca_synth.synthesis.patches import Batch
from pca_synth.synthesis.slice_patches import SliceSampler, mix_patches
from pca_synth.synthesis.template import Template
from pca_synth.synthesis.training_case import TrainingCase
from pca_synth.training import boundary_drift as drift
from pca_synth.training import self_training, trainer
from pca_synth.training.planner import plan_model
from pca_synth.training.poses import has_varied_poses
from pca_synth.training.self_training import SelfTrainer
from pca_synth.training.slice_planner import find_exclusive_channels
from support import assert_input_error, get_messages

NAMES = ["Cavity", "Wall"]
SETTINGS = {"training": {"learning_rate": 0.02}}


def generate_template(seed, spacing=(8.0, 2.0, 2.0), axis_order=(0, 1, 2), tilt_degrees=0.0):
    """An MR of a bright cavity in a dark wall. `axis_order` and `tilt_degrees` change only the header."""
    rng = np.random.default_rng(seed)
    grid = Grid.from_shape(np.rint(np.divide([64, 104, 128], spacing)), spacing)
    x, y, z = grid.compute_world_points()
    radii = np.sqrt((x - rng.uniform(5, 15)) ** 2 + (y - rng.uniform(-6, 6)) ** 2 + z**2) / rng.uniform(0.9, 1.1)
    masks = {"Cavity": radii < 16, "Wall": (radii >= 16) & (radii < 27)}
    values = (np.hypot(x / 62, y / 46) < 1) * (400 + 500 * masks["Cavity"] - 250 * masks["Wall"])
    values = np.abs(values + rng.normal(0, 15, grid.shape)).astype(np.int16)
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("x", tilt_degrees, degrees=True).as_matrix() @ np.eye(3)[list(axis_order)]
    grid = Grid(grid.shape, pose @ grid.index_to_world)
    return Template(Volume(values, grid), {name: crop_to_foreground(Volume(m, grid)) for name, m in masks.items()})


def plan_for(template, modality="MR", settings=None, correlation=None):
    spacing = template.scan.reorient_to_lps().grid.spacing
    arguments = [template], list(template.contours), {}, modality, [spacing], settings or Settings(), "small"
    return plan_model(*arguments, median_correlation=correlation)


def write_volume(volume, path):
    image, grid = sitk.GetImageFromArray(volume.array.astype(np.int16)), volume.grid
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection((grid.axes / grid.spacing)[:, ::-1].ravel().tolist())
    image.SetOrigin(grid.index_to_world[:3, 3].tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


@pytest.fixture(autouse=True)
def small_patches(monkeypatch):
    monkeypatch.setitem(sizes.SIZES["resnet"], "small", sizes.SIZES["resnet"]["tiny"])


@pytest.fixture
def oblique_cohorts(tmp_path):
    for cohort, seeds in {"contoured": range(2), "population": range(10, 14), "test": range(20, 22)}.items():
        for seed in seeds:
            template = generate_template(seed, tilt_degrees=25 + seed % 10)
            write_volume(template.scan, tmp_path / cohort / f"case{seed}/mr.nii.gz")
            for name, mask in template.contours.items() if cohort != "population" else ():
                path = tmp_path / cohort / f"case{seed}/structures/{name}.nii.gz"
                write_volume(mask.crop_or_pad(template.scan.grid), path)
    return tmp_path


@pytest.mark.parametrize(
    ("modality", "spacing", "kind", "patch_depth"),
    [
        ("MR", (8, 2, 2), "resnet", 1),
        ("MR", (1, 0.7, 0.7), "resnet", 3),
        ("MR", (2, 2, 2), "vnet", None),
        ("CT", (8, 2, 2), "vnet", None),
    ],
)
def test_network_is_selected_by_modality_slice_thickness_and_extent(modality, spacing, kind, patch_depth):
    card = plan_for(generate_template(0, spacing), modality)
    assert card.architecture.kind == card.settings["network"]["kind"] == kind
    assert (card.plan.patch_size[0] if card.plan.slice_axes else None) == patch_depth


@pytest.mark.parametrize(("correlation", "kind"), [(0.8, "vnet"), (0.5, "resnet")])
def test_ct_that_registers_poorly_gets_the_slice_network(correlation, kind):
    assert plan_for(generate_template(0), "CT", correlation=correlation).architecture.kind == kind


def test_an_mr_population_is_trained_on_even_if_no_registration_passes(oblique_cohorts, monkeypatch):
    monkeypatch.setattr(quality, "MIN_CORRELATION", 1.0)
    cohorts = (oblique_cohorts / name for name in ("contoured", "population", "project"))
    result = pca_synth.learn(*cohorts)
    assert all(pair.failure for pair in result.pairs)
    with mock.patch.object(SelfTrainer, "compute_labels", return_value={}) as compute_labels:
        monkeypatch.setattr(trainer, "MIN_FIRST_STEPS", 1)
        pca_synth.train(result.project, steps=4)
    assert compute_labels.called


@pytest.mark.parametrize("axis_order", list(permutations(range(3))))
def test_input_grid_keeps_the_acquired_slices_in_any_orientation(axis_order):
    template = generate_template(0, axis_order=axis_order, tilt_degrees=20)
    grid = plan_for(template).plan.get_input_grid(template.scan.reorient_to_lps().grid)
    slice_indices = template.scan.grid.to_index(grid.to_world(np.argwhere(np.ones(grid.shape))))[:, 0]
    assert sorted(set(slice_indices.round(4))) == list(range(8))


def test_patches_lie_in_one_acquired_slice_and_labels_follow_the_image():
    template = generate_template(0, axis_order=(2, 0, 1), tilt_degrees=30)
    plan, settings = plan_for(template).plan, Settings(synthesis=SynthesisSettings(intensity=0, elastic=2))
    case = TrainingCase.from_template(template, plan, CPU)
    batch = SliceSampler([case], plan, settings, "cpu", is_pose_varied=True).sample_batch(0)
    assert batch.images[:, 0][batch.labels[:, 0] > 0.99].min() > 0.6
    assert batch.images[:, 0][batch.labels[:, 1] > 0.99].max() < -0.4
    slice_numbers = Volume(np.indices(template.scan.grid.shape, np.float32)[0], template.scan.grid)
    numbered = TrainingCase.from_labels(slice_numbers, {}, CPU)
    batch = SliceSampler([numbered], plan, settings, "cpu").sample_batch(0)
    for image, is_inside in zip(batch.images, batch.loss_mask > 0, strict=True):
        assert torch.allclose(image[is_inside], image[is_inside].mean().round(), atol=1e-3)


def test_uncertain_pseudo_labels_are_left_out_of_the_loss_and_the_others_are_hard():
    template = generate_template(0)
    plan, settings = plan_for(template).plan, Settings(synthesis=SynthesisSettings(intensity=0))
    grid = template.scan.grid
    ramp = Volume(np.indices(grid.shape, np.float32)[2] % 16 / 15, grid)
    case = replace(TrainingCase.from_labels(ramp, {0: ramp}, CPU), min_confidence=0.8)
    batch = SliceSampler([case], plan, settings, "cpu").sample_batch(0)
    probabilities, labels, is_used = batch.images[:, 0], batch.labels[:, 0], batch.loss_mask[:, 0] > 0
    assert torch.equal(labels[is_used], probabilities[is_used].round()) and 0 < labels[is_used].mean() < 1
    assert (probabilities[is_used] - 0.5).abs().min() == pytest.approx(0.3, abs=0.01)


def test_competition_equals_a_softmax_with_background_and_spares_other_channels():
    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 8, (2, 4, 5, 5)).astype(np.float32))
    probabilities = apply_competition(logits, (0, 2, 3)).sigmoid()
    expected = torch.cat([logits[:, [0, 2, 3]], torch.zeros(2, 1, 5, 5)], dim=1).softmax(dim=1)[:, :3]
    assert torch.allclose(probabilities[:, [0, 2, 3]], expected, atol=1e-5)
    assert torch.equal(probabilities[:, 1], logits[:, 1].sigmoid())


def test_only_structures_known_not_to_overlap_are_exclusive():
    template = generate_template(0)
    body = Volume(template.scan.array > -1, template.scan.grid)
    cases = [template.contours | {"Body": body}, {"Lesion": template.contours["Cavity"]}]
    assert find_exclusive_channels(["Body", "Cavity", "Lesion", "Wall"], cases) == (1, 3)


def test_mixing_moves_labels_and_unknown_channels_with_the_image():
    indices = torch.arange(8.0).reshape(8, 1, 1, 1, 1).expand(8, 1, 1, 16, 16)
    batch = Batch(indices, indices, (torch.arange(8.0) % 3 == 0).float()[:, None], torch.ones_like(indices))
    mixed = mix_patches(batch, np.random.default_rng(0))
    assert torch.equal(mixed.images, mixed.labels) and not torch.equal(mixed.images, indices)
    assert torch.equal(mixed.loss_mask > 0, mixed.images % 3 == 0)


@pytest.mark.parametrize("turned_count", [0, 2])
def test_rotation_range_follows_the_poses_in_the_population(turned_count):
    scan, contours = generate_phantom(0, 4.0)
    template = Template(scan, {name: contours[name] for name in ("Parotid_L", "Parotid_R")})
    plan = plan_for(template, "CT", Settings(network=replace(Settings().network, kind="resnet"))).plan
    scans = [generate_phantom(seed, 4.0)[0] for seed in range(1, 7)]
    for index in range(turned_count):
        array = np.rot90(scans[index].array, axes=(1, 2))
        scans[index] = Volume(array, Grid.from_shape(array.shape, 4.0))
    assert has_varied_poses([template], [lambda scan=scan: scan for scan in scans], plan) == bool(turned_count)


def test_teacher_stays_at_the_last_good_weights_while_the_contoured_dice_is_low():
    template = generate_template(0)
    card, scores = plan_for(template), iter([0.8, 0.9, 0.85, 0.89])
    student, teacher = (sizes.create_network(card.architecture, 2) for _ in range(2))
    arguments = student, teacher, lambda: next(scores), template.scan.grid, {}
    self_trainer, teacher_biases = SelfTrainer([lambda: template.scan], card, Settings(), "cpu", *arguments), []
    for update_index in range(4):
        student.head.bias.data.fill_(-10 - update_index)
        self_trainer.update_window(update_index * self_training.TEACHER_UPDATE_STEPS, 0)
        teacher_biases.append(teacher.head.bias[0].item())
    assert teacher_biases == [-10, -11, -11, -13]


def make_disks(radii):
    """Probabilities that fall through one half at each slice's radius."""
    distances = np.hypot(*(np.indices((70, 70)) - 34.3))
    array = special.expit(np.reshape(radii, (-1, 1, 1)) - distances).astype(np.float32)
    return Volume(array, Grid.from_shape(array.shape, 1.0))


@pytest.mark.parametrize(("shift", "expected"), [(1.2, 0.3), (-1.2, -0.3), (0.15, 0.15)])
def test_boundary_shift_is_limited_whatever_happens_on_a_few_slices(shift, expected):
    radii = np.linspace(14, 24, 30)
    reference = make_disks(np.where(np.arange(30) % 5, radii, [-9, 5, 11] * 10))
    predicted = make_disks(radii + shift)
    threshold = drift.choose_threshold([drift.measure_boundary_shifts(reference, predicted)])
    areas = (drift.move_threshold(predicted, threshold).array > 0.5).sum(axis=(1, 2))
    assert np.median(np.sqrt(areas / np.pi) - radii) == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize(("second_round_from", "expected_radius"), [(2, 20.3), (0, 21.5)])
def test_pseudo_labels_keep_the_first_boundary_except_in_fine_tuning(monkeypatch, second_round_from, expected_radius):
    template, radius, state = generate_template(0), 20, {}
    card = plan_for(template)
    network = sizes.create_network(card.architecture, 2)

    def predict_disks(_, image, *arguments):
        array = make_disks([radius] * 6).array
        return [Volume(array, image.grid.crop(tuple(map(slice, [0] * 3, array.shape))))] * 2

    def update_window(step):
        arguments = network, network, lambda: 1.0, template.scan.grid, state
        self_trainer = SelfTrainer([lambda: template.scan] * 8, card, Settings(), "cpu", *arguments)
        return self_trainer.update_window(step, second_round_from)

    monkeypatch.setattr(self_training.Predictor, "predict_probabilities", predict_disks)
    monkeypatch.setattr(self_training, "DRIFT_CHECK_SCAN_COUNT", 4)
    update_window(3)
    radius = 21.5
    mask, _ = update_window(1000)[-1].masks[0]
    assert np.sqrt((mask > 0.5).sum() / 6 / np.pi) == pytest.approx(expected_radius, abs=0.1)


def test_run_learns_oblique_thick_slices_and_resumes_to_the_same_weights(oblique_cohorts, monkeypatch, events):
    monkeypatch.setattr(trainer, "MIN_FIRST_STEPS", 40)
    monkeypatch.setattr(self_training, "TEACHER_UPDATE_STEPS", 10)
    contoured, population, test = (oblique_cohorts / name for name in ("contoured", "population", "test"))
    options = {"population": population, "steps": 100, "settings": SETTINGS}
    result = pca_synth.run(contoured, test=test, out=oblique_cohorts / "project", **options)
    assert "Training the slice network" in str(get_messages(events, "note"))
    assert min(result.scores.dice.values()) > 0.85
    assert result.validation.independent and not result.validation.calibration

    model, template = load_model(result.model), generate_template(30, tilt_degrees=10)
    masks, _ = Segmenter(model.card, model.networks, "cpu").segment(template.scan.reorient_to_lps())
    assert min(compute_dice(masks[name], template.contours[name]) for name in NAMES) > 0.85

    def cancel_during_self_training(event):
        if event.kind == "metric" and event.data["step"] > 82:
            raise pca_synth.Cancelled

    resumed = oblique_cohorts / "resumed"
    with pca_synth.listen(cancel_during_self_training), pytest.raises(pca_synth.Cancelled):
        pca_synth.run(contoured, out=resumed, **options)
    assert any(name.endswith(".mask") for name in load_file(next(resumed.glob("training/*/checkpoint0.*"))))
    assert pca_synth.train(resumed).model_id == result.model_id


def test_missing_or_damaged_weights_are_refused_with_the_alternatives(oblique_cohorts, monkeypatch):
    weights, directory = locate_weights(), oblique_cohorts / "weights"
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(directory))
    arguments = "run", oblique_cohorts / "contoured", "--out", oblique_cohorts / "project", "--steps", 1
    message = assert_input_error(*arguments)
    assert DIRECTORY_VARIABLE in message and "vnet" in message
    assert {check.name: check.status for check in pca_synth.doctor()}["Weights"] == "advice"
    directory.mkdir()
    (directory / WEIGHTS_FILE).write_bytes(weights.read_bytes()[:-1])
    assert "is damaged" in assert_input_error(*arguments)

    shutil.copyfile(weights, directory / WEIGHTS_FILE)
    stem = load_file(pca_synth.train(oblique_cohorts / "project").model)["0.encoder.conv1.weight"]
    assert np.allclose(stem, load_file(weights)["conv1.weight"], atol=1e-3)
    shutil.rmtree(directory)
    assert pca_synth.train(oblique_cohorts / "project", settings={"network": {"kind": "vnet"}}).steps == 1
