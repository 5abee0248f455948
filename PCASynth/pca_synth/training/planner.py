"""Experiment planning: the networks, their spacing and patch size, and the validation split."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.grid import Grid, compute_joint_bounds
from pca_synth.geometry.intensity import Modality, crop_to_patient
from pca_synth.geometry.volume import Contours, Volume, compute_volume_ml
from pca_synth.inference.connected_components import count_max_components
from pca_synth.inference.model import MAX_REFINEMENT, ModelCard
from pca_synth.inference.review import StructureStatistics
from pca_synth.networks.architecture import INPUT_SLICE_COUNT
from pca_synth.networks.sizes import PAPER_SLICES, SIZES, UNET_SLICES, Size
from pca_synth.settings import Settings
from pca_synth.synthesis.mirroring import find_mirror_permutation
from pca_synth.synthesis.plan import Plan, choose_patch, choose_spacing
from pca_synth.synthesis.template import Template
from pca_synth.training.fine_tuning import inherit_plan
from pca_synth.training.slice_planner import find_exclusive_channels, plan_slices

# A structure that fills this fraction of the patient's bounding box, such as Body, needs no context.
BODY_FRACTION = 0.15
# A structure gets a fine stage if it fills less of a patch than this, or its resampling Dice is lower than this.
MIN_PATCH_FRACTION, MIN_RESAMPLING_DICE = 1 / 2000, 0.88
# The resampling Dice is checked only below this voxel count, and if the native voxel volume is this much smaller.
MAX_SMALL_STRUCTURE_VOXELS, MIN_VOXEL_VOLUME_RATIO = 2000, 2.5
# Between the median correlations of data on which the V-Net wins (0.77 and over) and loses (0.45 and under).
MIN_CORRELATION = 0.6


def plan_model(
    templates: Sequence[Template],
    structures: Sequence[str],
    opposites: Mapping[str, str | None],
    modality: Modality,
    spacings: Sequence[Sequence[float]],
    settings: Settings,
    size_name: str,
    parent: ModelCard | None = None,
    median_correlation: float | None = None,
) -> ModelCard:
    """Plan a model whose networks have the size preset `size_name`, or are those of `parent`.

    `median_correlation` is that of the registrations to the population, if there are any.
    """
    cases, native_spacings = [template.contours for template in templates], np.array(spacings)
    patients = [crop_to_patient(template.scan, modality).grid.bounds for template in templates]
    kind, patient_mm = "unet" if settings.network.kind == "unet" else "vnet", _compute_median_extent(patients)
    size = SIZES[kind][size_name]
    mirror = find_mirror_permutation(structures, opposites, cases) if settings.synthesis.mirror else None

    def build_coarse_plan(small_structures: Collection[str]) -> Plan:
        organs_mm = _compute_median_extent(
            [_compute_organ_bounds(*pair, small_structures) for pair in zip(cases, patients, strict=True)]
        )
        # Both network kinds get the same spacing, so that they are comparable.
        spacing = choose_spacing(native_spacings, organs_mm, patient_mm, SIZES["vnet"][size_name].patch_voxels)
        patch = _choose_patch_size(kind, size_name, spacing, patient_mm)
        context_slices = INPUT_SLICE_COUNT // 2 if kind == "unet" else 0
        return Plan(
            tuple(structures),
            modality,
            settings.network.contrast,
            spacing,
            patch,
            size.batch_size,
            mirror,
            context_slices,
        )

    plan, fine_plan = build_coarse_plan(()), None
    if settings.network.detail and (small_structures := _find_small_structures(plan, cases, native_spacings)):
        # The coarse stage only localises these structures, which needs context rather than resolution.
        plan = build_coarse_plan(small_structures)
        fine_plan = _build_fine_plan(
            plan, small_structures | _find_small_structures(plan, cases, native_spacings), native_spacings, size
        )
        plan = replace(plan, cascade_structures=fine_plan.structures)
    architecture = size.architecture
    # The V-Net is the better network only where accurate atlases teach it.
    has_poor_atlases = modality == "MR" or (median_correlation is not None and median_correlation < MIN_CORRELATION)
    if settings.network.kind == "resnet" or (settings.network.kind == "auto" and has_poor_atlases and not fine_plan):
        slice_size = SIZES["resnet"][size_name]
        slice_plan, is_preferred = plan_slices(templates, plan, slice_size)
        if is_preferred or settings.network.kind == "resnet":
            plan, fine_plan = slice_plan, None
            architecture = replace(
                slice_size.architecture,
                context_slices=1 if plan.context_slices else 0,
                exclusive_channels=find_exclusive_channels(structures, cases),
            )
    max_components = count_max_components(structures, cases)
    statistics = StructureStatistics.from_cases(structures, cases)
    stored_settings = get_stored_settings(settings, architecture.kind)
    card = ModelCard(plan, architecture, max_components, statistics, stored_settings, len(templates), fine_plan)
    return inherit_plan(card, parent, templates, mirror) if parent else card


def get_stored_settings(settings: Settings, network_kind: str) -> dict[str, Any]:
    # These sections are omitted: UIDs, file names and a clinic's spellings can identify patients.
    stored = {key: value for key, value in asdict(settings).items() if key not in ("dicom", "names", "remote")}
    return stored | {"network": stored["network"] | {"kind": network_kind}}


def _choose_patch_size(
    kind: str, size_name: str, spacing: Sequence[float], patient_mm: np.ndarray
) -> tuple[int, int, int]:
    voxel_count, multiples = SIZES[kind][size_name].patch_voxels, SIZES[kind][size_name].architecture.multiples
    if kind == "unet":
        _, rows, columns = choose_patch(
            spacing, patient_mm * [0, 1, 1], 2 * voxel_count // UNET_SLICES[size_name], multiples
        )
        return UNET_SLICES[size_name], rows, columns
    # The paper's patches are slabs of whole slices.
    max_extent_mm = [PAPER_SLICES * spacing[0] if size_name == "paper" else np.inf, np.inf, np.inf]
    return choose_patch(spacing, np.minimum(patient_mm, max_extent_mm), voxel_count, multiples)


def _compute_organ_bounds(contours: Contours, patient: np.ndarray, small_structures: Collection[str]) -> np.ndarray:
    max_volume_ml = BODY_FRACTION * np.ptp(patient, axis=0).prod() / 1000
    organs = {name: mask.grid for name, mask in contours.items() if compute_volume_ml(mask) < max_volume_ml}
    return compute_joint_bounds(list(organs.values())) if organs.keys() - set(small_structures) else patient


def _compute_median_extent(bounds: list[np.ndarray]) -> np.ndarray:
    """The median extent of `bounds` in millimetres, in array axis order."""
    return np.median(np.ptp(bounds, axis=1), axis=0)[::-1]


def _choose_fine_spacing(plan: Plan, spacings: np.ndarray) -> np.ndarray:
    return np.clip(np.percentile(spacings, 10, axis=0), np.divide(plan.spacing, MAX_REFINEMENT), plan.spacing)


def _find_small_structures(plan: Plan, cases: Sequence[Contours], spacings: np.ndarray) -> set[str]:
    refinable = plan.grid.voxel_mm3 > MIN_VOXEL_VOLUME_RATIO * _choose_fine_spacing(plan, spacings).prod()
    small_structures = set()
    for name in plan.structures:
        masks = [case[name] for case in cases if name in case]
        voxel_count = 1000 * np.median([compute_volume_ml(mask) for mask in masks]) / plan.grid.voxel_mm3
        if voxel_count < MIN_PATCH_FRACTION * plan.grid.size or (
            refinable
            and voxel_count < MAX_SMALL_STRUCTURE_VOXELS
            and np.mean([_compute_resampling_dice(mask, plan) for mask in masks]) < MIN_RESAMPLING_DICE
        ):
            small_structures.add(name)
    return small_structures


def _build_fine_plan(plan: Plan, names: set[str], spacings: np.ndarray, size: Size) -> Plan:
    small_channels, finest = set(map(plan.structures.index, names)), _choose_fine_spacing(plan, spacings)
    channels = sorted(small_channels | {plan.mirror[channel] for channel in small_channels if plan.mirror})
    spacing = tuple(finest.round(3).tolist())
    voxel_count = min(size.patch_voxels, SIZES["vnet"]["small"].patch_voxels) // 2
    return replace(
        plan,
        structures=tuple(plan.structures[channel] for channel in channels),
        spacing=spacing,
        patch_size=plan.patch_size
        if plan.context_slices
        else choose_patch(spacing, np.full(3, np.inf), voxel_count, size.architecture.multiples),
        mirror=tuple(channels.index(plan.mirror[channel]) for channel in channels) if plan.mirror else None,
        is_fine_stage=True,
    )


def _compute_resampling_dice(mask: Volume, plan: Plan) -> float:
    """The Dice between `mask` and its round trip through `plan.spacing`."""
    margins = mask.grid.count_voxels_across(2 * max(plan.spacing))
    padded = mask.crop_or_pad(mask.grid.crop(tuple(map(slice, -margins, mask.grid.shape + margins))))
    coarse = padded.resample_to_grid(Grid.from_bounds(padded.grid.bounds, plan.spacing))
    return compute_dice(Volume(coarse.interpolate_to_grid(padded.grid).array > 0.5, padded.grid), padded)


def choose_validation_cases(
    cases: Sequence[Contours],
    fraction: float,
    seed: int,
    patient_groups: Sequence[int] = (),
    excluded_indices: Collection[int] = (),
) -> list[int]:
    """Indices of the held-out cases: whole patient groups, with at most half of any structure's contours.

    `patient_groups` has one group index per case. If it is empty, each case is its own group.
    """
    members: dict[int, list[int]] = {}
    for case_index, group in zip(range(len(cases)), patient_groups or range(len(cases)), strict=True):
        members.setdefault(group, []).append(case_index)
    groups, held_out = [group for group in members.values() if set(group).isdisjoint(excluded_indices)], list[int]()
    target_count = max(round(fraction * len(cases)), 1) if fraction else 0
    contour_counts = Counter(name for case in cases for name in case)
    for group_index in np.random.default_rng(seed).permutation(len(groups)):
        if len(held_out) >= target_count:
            break
        candidate = held_out + groups[group_index]
        held_out_counts = Counter(name for case_index in candidate for name in cases[case_index])
        if all(2 * count <= contour_counts[name] for name, count in held_out_counts.items()):
            held_out = candidate
    return sorted(held_out)
