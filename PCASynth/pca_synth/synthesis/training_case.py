"""A labelled scan, uploaded to a device for patch sampling."""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from pca_synth.geometry.grid import FIRST_VOXEL, Grid, compute_joint_bounds, expand_bounds
from pca_synth.geometry.intensity import IntensityScale, crop_to_patient
from pca_synth.geometry.kernels import Array, Kernels
from pca_synth.geometry.volume import (
    Volume,
    compute_intersection,
    find_bounding_box,
    pad_mask,
    sample_foreground_points,
)
from pca_synth.shape.appearance import AppearanceModel
from pca_synth.shape.model import ShapeModel
from pca_synth.synthesis.plan import Plan
from pca_synth.synthesis.template import Template

FINE_STAGE_MARGIN_MM = 20.0


@dataclass(frozen=True, eq=False)
class TrainingCase:
    image: tuple[Array, Grid]
    masks: dict[int, tuple[Array, Grid]]
    """By channel. A missing channel is not contoured."""
    structure_points: list[np.ndarray]
    patient_points: np.ndarray
    shape_model: ShapeModel | None = None
    appearance_model: AppearanceModel | None = None
    annotated_regions: dict[int, tuple[Array, Grid]] = field(default_factory=dict)
    """By channel, 1 where its mask is known. No entry: known everywhere."""
    min_confidence: float | None = None
    """If set, `masks` are probabilities, and a voxel is labelled only if one class has at least this."""

    @classmethod
    def from_template(cls, template: Template, plan: Plan, kernels: Kernels) -> "TrainingCase":
        patient = crop_to_patient(template.scan, plan.modality)
        scale = IntensityScale.from_scan(patient, plan.modality, plan.contrast)
        contours = {name: template.get_annotated_mask(name) for name in template.contours if name in plan.structures}
        if plan.is_fine_stage:
            bounds = expand_bounds(
                compute_joint_bounds([mask.grid for mask in contours.values()]), np.ptp(plan.grid.bounds, axis=0)
            )
            patient = patient.crop_to_bounds(bounds)
        masks, regions = {}, {}
        for name, mask in contours.items():
            channel, target = plan.structures.index(name), _build_target(name, mask, template.scan.grid, plan)
            if name in template.annotated_regions:
                region = template.annotated_regions[name].crop_or_pad(patient.grid)
                masks[channel], region = _downsample_within_region(target, region, plan)
                regions[channel] = kernels.upload_array(region.array[None]), region.grid
            else:
                masks[channel] = plan.downsample_volume(target)
        case = cls.from_labels(scale.apply(plan.downsample_volume(patient)), masks, kernels)
        return replace(
            case,
            shape_model=template.shape_model,
            appearance_model=template.appearance_model,
            annotated_regions=regions,
        )

    @classmethod
    def from_labels(cls, image: Volume, masks: dict[int, Volume], kernels: Kernels) -> "TrainingCase":
        """`image` is on the normalised intensity scale, and `masks` hold each voxel's foreground fraction."""
        patient = sample_foreground_points(Volume(image.array >= image.array.mean(), image.grid))
        structures = [Volume(m.array > m.array.max() / 4, m.grid) for m in masks.values() if m.array.any()]
        return cls(
            (kernels.upload_array(image.array[None]), image.grid),
            {channel: (kernels.upload_array(mask.array[None]), mask.grid) for channel, mask in masks.items()},
            list(map(sample_foreground_points, structures)) or [patient],
            patient,
        )


def _build_target(name: str, mask: Volume, scan: Grid, plan: Plan) -> Volume:
    margin_mm = (
        FINE_STAGE_MARGIN_MM
        if plan.is_fine_stage
        else 2 * max(plan.spacing) + plan.halo_mm * (name in plan.cascade_structures)
    )
    mask = pad_mask(mask, scan, scan.count_voxels_across(margin_mm)).reorient_to_lps()
    if name in plan.cascade_structures and mask.array.any():
        mask = Volume(ndimage.distance_transform_edt(~mask.array, mask.grid.spacing) <= plan.halo_mm, mask.grid)
    return mask


def _downsample_within_region(target: Volume, region: Volume, plan: Plan) -> tuple[Volume, Volume]:
    """The foreground fraction among each block's annotated voxels, and the blocks that have any.

    Any annotated voxel suffices, or a contour on every few slices would vanish on coarser voxels.
    """
    coverage = plan.downsample_volume(region)
    foreground = plan.downsample_volume(compute_intersection(region, target))
    annotated = Volume(coverage.array > 0, coverage.grid)
    fractions = np.zeros(coverage.grid.shape, np.float32)
    np.divide(foreground.array, coverage.array, out=fractions, where=annotated.array)
    cropped = Volume(fractions, coverage.grid).crop_to_bounds(target.grid.bounds)
    return (
        Volume(cropped.array.copy(), cropped.grid),
        annotated.crop(find_bounding_box(annotated.array, 1) or FIRST_VOXEL),
    )
