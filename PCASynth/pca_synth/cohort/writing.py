"""Writing one case's files in the layouts that `discovery` reads."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pca_synth.cohort.case import CaseContents
from pca_synth.cohort.file_roles import STRUCTURES_DIRECTORY
from pca_synth.cohort.output_attributes import (
    list_unsupported_attributes,
    resolve_appearance,
    resolve_modality,
    select_writable_contours,
    warn_of_losses,
)
from pca_synth.errors import InputError
from pca_synth.events import emit
from pca_synth.geometry.volume import Contours, Volume, make_empty_mask
from pca_synth.io.dicom.rtstruct_writer import write_rtstruct
from pca_synth.io.dicom.seg_writer import write_seg
from pca_synth.io.dicom.series import Series
from pca_synth.io.dicom.series_writer import write_series
from pca_synth.io.dicom.writing import has_referenceable_uids, to_long_string
from pca_synth.io.images import SEG_NRRD, write_volume
from pca_synth.io.masks import resample_mask_to_grid
from pca_synth.io.nifti_writer import write_nifti_labels
from pca_synth.io.seg_nrrd_writer import write_seg_nrrd
from pca_synth.settings import CROPPED_SEG_NRRD
from pca_synth.text import shorten_for_file_name, to_distinct_file_names, to_file_name

SERIES_DIRECTORY = "dicom"
DICOM_FILES = {"rtstruct": "rtstruct.dcm", "dicom-seg": "seg.dcm"}


def write_case_files(directory: Path, case: CaseContents, format: str, scan_name: str | None) -> None:
    """Write into an empty `directory`. With `scan_name` None, the scan is written only if DICOM contours need it."""
    source_contours = select_writable_contours(case, format)
    output_names = _make_output_names(source_contours, format)
    renamed = {structure: name for structure, name in output_names.items() if name != structure}
    contours = {output_names[structure]: mask for structure, mask in source_contours.items()}
    appearances = {
        name: replace(resolve_appearance(case, structure), full_name=structure if structure in renamed else "")
        for structure, name in output_names.items()
    }
    if format in DICOM_FILES:
        series = _prepare_series(directory / SERIES_DIRECTORY, case, with_scan=scan_name is not None)
        if contours:
            contours = contours if series is case.source else _resample_to_series(contours, series)
            arguments = directory / DICOM_FILES[format], contours, series, appearances, case.model_id
            if format == "rtstruct":
                write_rtstruct(*arguments, case.existing_rois, case.replaced_uid)
            else:
                write_seg(*arguments)
    elif scan_name:
        write_volume(directory / f"{scan_name}.nii.gz", case.scan)
    if contours and format == "nifti":
        _write_nifti_masks(directory / STRUCTURES_DIRECTORY, contours, case)
    elif contours and format in ("seg.nrrd", CROPPED_SEG_NRRD):
        path = directory / (to_file_name(case.name) + SEG_NRRD)
        write_seg_nrrd(path, contours, case.scan.grid, appearances, case.model_id, crop=format == CROPPED_SEG_NRRD)
    lost_names = [f"the name '{structure}', which is written as '{name}'" for structure, name in renamed.items()]
    warn_of_losses(case.name, format, [*list_unsupported_attributes(case, format), *lost_names])


def _make_output_names(contours: Contours, format: str) -> Mapping[str, str]:
    """By structure, its name within the limits of `format`."""
    structures_by_name: dict[str, str] = {}
    for structure in contours:
        if format in DICOM_FILES:
            name = to_long_string(structure)
        else:
            name = shorten_for_file_name(structure) if format == "nifti" else structure
        if structures_by_name.setdefault(name, structure) != structure:
            raise InputError(
                f"The structures '{structures_by_name[name]}' and '{structure}' would both be named '{name}' in "
                f"the {format} format. Rename one under [names.aliases] in the settings file."
            )
    return {structure: name for name, structure in structures_by_name.items()}


def _write_nifti_masks(directory: Path, contours: Contours, case: CaseContents) -> None:
    directory.mkdir()
    for name, file_name in to_distinct_file_names(contours).items():
        write_nifti_labels(directory / f"{file_name}.nii.gz", contours[name].crop_or_pad(case.scan.grid), case.model_id)


def _prepare_series(directory: Path, case: CaseContents, with_scan: bool) -> Series:
    """The series for DICOM contours to reference: the source, copied if `with_scan`, or a new one in `directory`."""
    source = case.source if isinstance(case.source, Series) else None
    if source and has_referenceable_uids(source):
        if with_scan:
            directory.mkdir()
            for file_number, path in enumerate(source.files, start=1):
                shutil.copyfile(path, directory / f"{source.label.modality}{file_number:04d}.dcm")
        return source
    if case.source and not with_scan:
        emit("note", f"{case.source.path} has no DICOM images with UIDs to refer to, so a new series is written too.")
    return write_series(directory, case.scan, resolve_modality(case), case.name, source)


def _resample_to_series(contours: Contours, series: Series) -> Contours:
    def resample_mask(mask: Volume) -> Volume:
        resampled = resample_mask_to_grid(mask, series.grid) if mask.array.any() else make_empty_mask(series.grid)
        return replace(mask, array=resampled.array, grid=resampled.grid)

    return {name: resample_mask(mask) for name, mask in contours.items()}
