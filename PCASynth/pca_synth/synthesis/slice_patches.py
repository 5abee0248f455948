"""Training patches for the slice network, cut from each scan's acquired slices."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from pca_synth.geometry.grid import make_translation
from pca_synth.geometry.kernels import Array
from pca_synth.settings import Settings
from pca_synth.synthesis.patches import Batch, PatchSampler, ShapeField
from pca_synth.synthesis.plan import Plan
from pca_synth.synthesis.training_case import TrainingCase

# Fractions of patches centred on a structure, and on any slice above or below one; the rest are within the patient.
STRUCTURE_PATCH_FRACTION, ANY_SLICE_FRACTION = 0.55, 0.3
CENTRE_SIGMA = 0.11
FULL_ROTATION_PROBABILITY = 0.5
MIXING_PROBABILITY = 0.5
MIXING_STREAM = 3


class SliceSampler(PatchSampler):
    """With `is_pose_varied`, patches are rotated by any angle in their plane."""

    elastic_wavelength_voxels = 32
    control_step_voxels = 4
    patches_per_shape = 24

    def __init__(
        self,
        cases: Sequence[TrainingCase],
        plan: Plan,
        settings: Settings,
        device: str,
        stream: int = 0,
        is_pose_varied: bool = False,
    ) -> None:
        super().__init__(cases, plan, settings, device, stream)
        self._is_pose_varied = is_pose_varied

    def sample_batch(self, step: int, population: Sequence[TrainingCase] = ()) -> Batch:
        batch = super().sample_batch(step, population)
        return mix_patches(batch, self._create_rng(MIXING_STREAM, step)) if population else batch

    def _sample_pose(self, case: TrainingCase, mirrored: bool, rng: np.random.Generator) -> np.ndarray:
        settings, grid = self._settings.synthesis, self._plan.orient_grid(case.image[1])
        choice = rng.random()
        is_near_structure = choice < STRUCTURE_PATCH_FRACTION + ANY_SLICE_FRACTION
        points = case.structure_points[rng.integers(len(case.structure_points))]
        centre = grid.to_index(rng.choice(points if is_near_structure else case.patient_points))
        if is_near_structure and choice >= STRUCTURE_PATCH_FRACTION:
            centre[0] = rng.uniform(-0.5, grid.shape[0] - 0.5)
        extent = np.multiply(self._plan.patch_size, self._plan.spacing)
        centre[1:] += rng.normal(0, CENTRE_SIGMA, 2) * (extent / grid.spacing)[1:]
        angles = rng.uniform(-1, 1, 3) * settings.rotation_degrees * [0.5, 0.5, 1]
        if self._is_pose_varied and rng.random() < FULL_ROTATION_PROBABILITY:
            angles[2] = rng.uniform(-180, 180)
        if self._plan.has_thick_slices:
            centre[0], angles[:2] = np.clip(np.rint(centre[0]), 0, grid.shape[0] - 1), 0
        scales = np.exp(settings.scaling * (rng.uniform(-1, 1) + rng.uniform(-0.3, 0.3, 3)))
        rotation = Rotation.from_euler("zyx", angles[::-1], degrees=True).as_matrix()
        pose = make_translation(grid.to_world(centre))
        pose[:3, :3] = (grid.axes / grid.spacing)[:, ::-1] @ rotation * scales * [-1 if mirrored else 1, 1, 1]
        return pose

    def _sample_offsets(self, to_world: np.ndarray, shape_field: ShapeField | None, rng: np.random.Generator) -> Array:
        offsets = super()._sample_offsets(to_world, shape_field, rng)
        # Interpolating between thick slices would give images that no scan has.
        offsets[0] *= 0 if self._plan.has_thick_slices else 0.25
        return offsets


def mix_patches(batch: Batch, rng: np.random.Generator) -> Batch:
    """CutMix (Yun et al., 2019): some patches get a quarter of another patch, with its labels and loss mask."""
    batch_size, _, _, height, width = batch.images.shape
    is_pasted = torch.zeros((batch_size, 1, 1, height, width), dtype=torch.bool)
    for index in np.flatnonzero(rng.random(batch_size) < MIXING_PROBABILITY):
        top, left = rng.integers([height // 2 + 1, width // 2 + 1])
        is_pasted[index, ..., top : top + height // 2, left : left + width // 2] = True
    is_pasted = is_pasted.to(batch.images.device, non_blocking=True)
    loss_mask = batch.loss_mask * batch.channel_mask[..., None, None, None]
    images, labels, loss_mask = (
        torch.where(is_pasted, tensor.roll(batch_size // 2, 0), tensor)
        for tensor in (batch.images, batch.labels, loss_mask)
    )
    return Batch(images, labels, torch.ones_like(batch.channel_mask), loss_mask)
