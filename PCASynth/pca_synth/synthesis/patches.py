"""Training patches, made on the fly: every transform is composed, and the template is resampled once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pca_synth.geometry.field import DisplacementField, Fixed, Moving
from pca_synth.geometry.grid import Grid, make_translation, transform_vectors
from pca_synth.geometry.intensity import BACKGROUND
from pca_synth.geometry.kernels import Array, get_kernels
from pca_synth.settings import Settings
from pca_synth.shape.appearance import compute_tissue_fraction
from pca_synth.synthesis.intensity import augment_intensity
from pca_synth.synthesis.plan import Plan
from pca_synth.synthesis.random_pose import sample_linear_map
from pca_synth.synthesis.training_case import TrainingCase

# Fractions of patches centred near a structure and within the patient; the rest are uniform over the scan.
STRUCTURE_PATCH_FRACTION, PATIENT_PATCH_FRACTION = 0.75, 0.2
CENTRE_JITTER = 0.3
# A smaller scan is a crop, in which the axes tell the structures apart rather than the surrounding anatomy.
MIN_POSED_EXTENT_MM = 100.0
PATCH_STREAM, SHAPE_STREAM, ORDER_STREAM = range(3)
ShapeField = DisplacementField[Moving, Fixed]


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """(B, 1, *patch) on the normalised intensity scale."""
    labels: Tensor
    """(B, structures, *patch): each voxel's foreground fraction."""
    channel_mask: Tensor
    """(B, structures): 1 if the case has that contour. If 0, the loss ignores the channel."""
    loss_mask: Tensor
    """(B, 1 or structures, *patch): 1 where the scan has data and the labels are known."""


class PatchSampler:
    """Batches depend only on the seed, `stream` and the step, so that a resumed run is reproducible."""

    elastic_wavelength_voxels = 8
    control_step_voxels = 2
    # Inverting a shape sample costs as much as several patches, so each is reused with new random poses.
    patches_per_shape = 8

    def __init__(
        self, cases: Sequence[TrainingCase], plan: Plan, settings: Settings, device: str, stream: int = 0
    ) -> None:
        self._cases, self._plan, self._settings, self._device = cases, plan, settings, device
        self._kernels = get_kernels(device)
        self._stream = stream
        self._patch_grid = plan.grid
        self._control_grid = self._patch_grid.coarsen_by(self.control_step_voxels)
        self._shape_fields: dict[int, tuple[int, ShapeField]] = {}

    def sample_batch(self, step: int, population: Sequence[TrainingCase] = ()) -> Batch:
        """The fraction `teaching.share` of the patches, evenly interleaved, comes from `population` if it has cases."""
        plan, population_fraction = self._plan, self._settings.teaching.share if population else 0.0
        images = torch.empty((plan.batch_size, 1, *plan.patch_size), device=self._device)
        labels = torch.zeros((plan.batch_size, len(plan.structures), *plan.patch_size), device=self._device)
        channel_mask = torch.zeros(plan.batch_size, len(plan.structures))
        loss_mask, has_unknown_labels = torch.empty_like(images), plan.is_fine_stage
        for batch_index in range(plan.batch_size):
            draw_index = step * plan.batch_size + batch_index
            rng = self._create_rng(PATCH_STREAM, draw_index)
            population_draw_count = int(draw_index * population_fraction)
            if int((draw_index + 1) * population_fraction) > population_draw_count:
                case, shape_field = population[int(rng.integers(len(population)))], None
            else:
                epoch, position = divmod(draw_index - population_draw_count, len(self._cases))
                case_index = int(self._create_rng(ORDER_STREAM, epoch).permutation(len(self._cases))[position])
                case = self._cases[case_index]
                shape_field = self._sample_shape_field(case_index, draw_index - population_draw_count, rng)
            channels = self._resample_patch(case, shape_field, rng, images[batch_index], labels[batch_index])
            channel_mask[batch_index, channels] = 1
            has_unknown_labels |= bool(case.annotated_regions or case.min_confidence)
            if rng.random() < self._settings.synthesis.truncation:
                length = int(rng.uniform(0, 0.5) * plan.patch_size[0])
                images[
                    batch_index, 0, slice(length) if rng.random() < 0.5 else slice(plan.patch_size[0] - length, None)
                ] = np.nan
            loss_mask[batch_index] = ~images[batch_index].isnan()
            images[batch_index].nan_to_num_(BACKGROUND)
            augment_intensity(images[batch_index], plan.modality, self._settings.synthesis, rng)
            images[batch_index].sub_(BACKGROUND).mul_(loss_mask[batch_index]).add_(BACKGROUND)
        if has_unknown_labels:
            loss_mask = loss_mask * ~labels.isnan()
            labels.nan_to_num_()
        if plan.context_slices:
            loss_mask[:, :, : plan.context_slices] = loss_mask[:, :, -plan.context_slices :] = 0
        return Batch(images, labels, channel_mask.to(self._device, non_blocking=True), loss_mask)

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, self._stream, *keys])

    def _resample_patch(
        self,
        case: TrainingCase,
        shape_field: ShapeField | None,
        rng: np.random.Generator,
        image: Tensor,
        labels: Tensor,
    ) -> list[int]:
        """Fill `image` and `labels`, with NaN where unknown. Returns the channels that have a contour."""
        kernels, patch_grid = self._kernels, self._patch_grid
        mirrored = self._plan.mirror is not None and rng.random() < 0.5
        to_world = self._sample_pose(case, mirrored, rng) @ patch_grid.index_to_world
        offsets = self._sample_offsets(to_world, shape_field, rng)

        def warp_to_patch(array: Array, grid: Grid, fill: float) -> Tensor:
            matrix = np.linalg.solve(grid.index_to_world, to_world)
            return torch.as_tensor(kernels.warp_array(array, matrix, patch_grid.shape, offsets, fill)[0])

        image[0] = warp_to_patch(*case.image, np.nan)
        if case.appearance_model and rng.random() < self._settings.synthesis.appearance:
            change = case.appearance_model.sample_offset(rng)
            intensity_offset = warp_to_patch(kernels.upload_array(change.array[None]), change.grid, 0)
            image[0] += intensity_offset * compute_tissue_fraction(image[0])
        channel_order = self._plan.mirror if mirrored and self._plan.mirror else range(len(labels))
        for channel, mask in case.masks.items():
            labels[channel_order[channel]] = warp_to_patch(*mask, np.nan if self._plan.is_fine_stage else 0)
        for channel, region in case.annotated_regions.items():
            # Dividing by the coverage keeps unannotated neighbours from counting as background.
            coverage = warp_to_patch(*region, 0)
            labels[channel_order[channel]].div_(coverage).clamp_(max=1).masked_fill_(coverage < 0.5, np.nan)
        if case.min_confidence:
            labels.masked_fill_((labels - 0.5).abs() < case.min_confidence - 0.5, np.nan).round_()
        return [channel_order[channel] for channel in case.masks]

    def _sample_pose(self, case: TrainingCase, mirrored: bool, rng: np.random.Generator) -> np.ndarray:
        """A random 4×4 map from the patch's world coordinates, centred on zero, to the case's."""
        settings, bounds = self._settings.synthesis, case.image[1].bounds
        extent = np.ptp(self._patch_grid.bounds, axis=0)
        choice = rng.random()
        if choice < STRUCTURE_PATCH_FRACTION or self._plan.is_fine_stage:
            points = case.structure_points[rng.integers(len(case.structure_points))]
            centre = rng.choice(points) + rng.uniform(-1, 1, 3) * CENTRE_JITTER * extent
        elif choice < STRUCTURE_PATCH_FRACTION + PATIENT_PATCH_FRACTION:
            centre = rng.choice(case.patient_points)
        else:
            centre = rng.uniform(*bounds)
        # Limit how far the patch extends beyond the scan, where there are no labels.
        max_offset = np.maximum(np.ptp(bounds, axis=0) - extent, 0) / 2 + 0.1 * extent
        pose = make_translation(bounds.mean(axis=0) + np.clip(centre - bounds.mean(axis=0), -max_offset, max_offset))
        shows_pose = bool(np.ptp(bounds, axis=0).max() >= MIN_POSED_EXTENT_MM)
        pose[:3, :3] = sample_linear_map(settings, extent, mirrored, shows_pose, rng)
        return pose

    def _sample_shape_field(self, case_index: int, draw_index: int, rng: np.random.Generator) -> ShapeField | None:
        settings, case_count, model = self._settings, len(self._cases), self._cases[case_index].shape_model
        if model is None or rng.random() >= settings.synthesis.shape_probability:
            return None
        if settings.synthesis.cases:
            sample_index = int(rng.integers(-(-settings.synthesis.cases // case_count)))
        else:
            sample_index = draw_index // (self.patches_per_shape * case_count)
        if case_index not in self._shape_fields or self._shape_fields[case_index][0] != sample_index:
            shape_rng = self._create_rng(SHAPE_STREAM, case_index, sample_index)
            deformation = model.sample(shape_rng, settings.shape)
            self._shape_fields[case_index] = sample_index, deformation.to_template
        return self._shape_fields[case_index][1]

    def _sample_offsets(self, to_world: np.ndarray, shape_field: ShapeField | None, rng: np.random.Generator) -> Array:
        """The elastic and shape deformations composed into one offset field, in the patch's voxels.

        Both are smooth, so they are composed on a coarse control grid and then interpolated.
        """
        kernels, control_grid = self._kernels, self._control_grid
        nodes = self._patch_grid.coarsen_by(self.elastic_wavelength_voxels)
        noise = rng.standard_normal((3, *nodes.shape), np.float32) * self._settings.synthesis.elastic
        offsets = kernels.warp_array(
            kernels.upload_array(noise), control_grid.get_index_transform(nodes), control_grid.shape
        )
        if shape_field is not None:
            in_voxels = kernels.upload_array(transform_vectors(np.linalg.inv(to_world[:3, :3]), shape_field.vectors))
            matrix = np.linalg.solve(
                shape_field.grid.index_to_world, to_world @ control_grid.get_index_transform(self._patch_grid)
            )
            offsets = offsets + kernels.warp_array(
                in_voxels, matrix, control_grid.shape, offsets / self.control_step_voxels
            )
        return kernels.warp_array(offsets, self._patch_grid.get_index_transform(control_grid), self._patch_grid.shape)
