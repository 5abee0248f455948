"""The attributes that a case is written with, and those that an output format cannot store."""

from collections import defaultdict
from collections.abc import Iterable

from pca_synth.cohort.case import CaseContents
from pca_synth.cohort.names import get_appearance
from pca_synth.events import emit
from pca_synth.geometry.intensity import Modality, detect_modality
from pca_synth.geometry.volume import Contours
from pca_synth.io.dicom.series import Series
from pca_synth.io.roi import Appearance, RoiAttributes
from pca_synth.settings import CROPPED_SEG_NRRD

_SUPPORTED_ATTRIBUTES = {
    "nifti": set(),
    "nnunet": {"annotated region"},
    **{name: {"colour", "type", "origin", "codes"} for name in ("seg.nrrd", CROPPED_SEG_NRRD)},
    "dicom-seg": {"colour", "origin", "codes"},
    "rtstruct": {"colour", "type", "origin", "codes", "points"},
}


def _get_source_attributes(case: CaseContents, structure: str) -> RoiAttributes:
    return case.rois[structure].attributes if structure in case.rois else RoiAttributes()


def resolve_appearance(case: CaseContents, structure: str) -> Appearance:
    """The source ROI's attributes, with the defaults for `structure` where it states none."""
    source = _get_source_attributes(case, structure)
    # A prediction's defaults follow the model's name for it, not the department's.
    default = get_appearance(case.rois[structure].name if source.model_id else structure)
    kind = source.kind or default.kind
    return Appearance(
        colour=source.colour or default.colour,
        category=source.category or default.category,
        kind=kind,
        side=source.side or (default.side if kind.value == default.kind.value else None),
        role=source.interpreted_type or default.role,
        generation_algorithm=source.generation_algorithm or ("AUTOMATIC" if case.model_id else ""),
        source_attributes=source,
    )


def resolve_modality(case: CaseContents) -> Modality:
    """The stated modality or, without one, that which the voxel values suggest."""
    if isinstance(case.source, Series):
        return case.source.modality
    return case.modality or detect_modality(case.scan)


def select_writable_contours(case: CaseContents, format: str) -> Contours:
    """Without point-only ROIs if `format` has no points: they would read back as empty structures."""
    if "points" in _SUPPORTED_ATTRIBUTES[format]:
        return case.contours
    return {
        structure: mask
        for structure, mask in case.contours.items()
        if not _get_source_attributes(case, structure).points or mask.array.any()
    }


def list_unsupported_attributes(case: CaseContents, format: str) -> list[str]:
    """One phrase for each attribute that source ROIs state and `format` cannot store, naming those ROIs."""
    structures_by_attribute = defaultdict(list)
    for structure in case.contours:
        source = _get_source_attributes(case, structure)
        values = {
            "points": source.points,
            "annotated region": structure in case.rois and case.rois[structure].annotated_region is not None,
            "colour": source.colour,
            "type": source.interpreted_type,
            "origin": source.generation_algorithm,
            "codes": source.category or source.kind or source.side,
        }
        for attribute, value in values.items():
            if value and attribute not in _SUPPORTED_ATTRIBUTES[format]:
                structures_by_attribute[attribute].append(structure)
    return [f"the {attribute} of {', '.join(names)}" for attribute, names in structures_by_attribute.items()]


def warn_of_losses(case_name: str, format: str, losses: Iterable[str]) -> None:
    if text := "; ".join(losses):
        emit("warning", f"{case_name}: the {format} format cannot store {text}.")
