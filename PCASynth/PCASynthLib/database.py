"""Slicer's DICOM database, as a source of cohorts and a destination for contours."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ctk
import slicer

from PCASynthLib.process import EngineError
from PCASynthLib.task import Steps, createProgressEvent

SCAN_MODALITIES, CONTOUR_MODALITIES = ("CT", "MR"), ("RTSTRUCT", "SEG")
# How long files are copied before the interface gets its turn.
TIME_SLICE_SECONDS = 0.1


@dataclass(frozen=True)
class DatabaseSeries:
    uid: str
    label: str
    """It names the patient, and so is only for display."""
    contourUIDs: tuple[str, ...]
    """The series of structure sets and segmentations in the same study."""


def getDatabase() -> Any:
    database = getattr(slicer, "dicomDatabase", None)
    if not database or not database.isOpen:
        raise EngineError("Open a database in Slicer's DICOM module first.", 2)
    return database


def listSeries() -> list[DatabaseSeries]:
    database, found = getDatabase(), []
    for patient in database.patients():
        for study in database.studiesForPatient(patient):
            modalities = {uid: database.fieldForSeries("Modality", uid) for uid in database.seriesForStudy(study)}
            contourUIDs = tuple(uid for uid, modality in modalities.items() if modality in CONTOUR_MODALITIES)
            for uid in (uid for uid, modality in modalities.items() if modality in SCAN_MODALITIES):
                fields = (database.fieldForSeries(name, uid) for name in ("SeriesDate", "SeriesDescription"))
                parts = [
                    database.nameForPatient(patient),
                    modalities[uid],
                    *fields,
                    "with contours" * bool(contourUIDs),
                ]
                found.append(DatabaseSeries(uid, ", ".join(filter(None, parts)), contourUIDs))
    return found


def copySeries(series: Sequence[DatabaseSeries], directory: Path, withContours: bool) -> Steps:
    """Write a cohort with a case for each series, named by a hash of its UID. Returns `directory`."""
    database, files = getDatabase(), dict[Path, str]()
    for each in series:
        caseDirectory = directory / f"series_{hashIdentifier(each.uid)}"
        for uid in (each.uid, *each.contourUIDs * withContours):
            files |= {caseDirectory / f"{hashIdentifier(file, 24)}.dcm": file for file in database.filesForSeries(uid)}
    yield from _copyFiles(files)
    return directory


def copySeriesFiles(files: Sequence[str], directory: Path) -> Steps:
    """Returns `directory`."""
    yield from _copyFiles({directory / f"{index}.dcm": file for index, file in enumerate(files)})
    return directory


def _copyFiles(sourcesByTarget: dict[Path, str]) -> Steps:
    deadline = 0.0
    for index, (target, source) in enumerate(sourcesByTarget.items()):
        if time.monotonic() > deadline:
            yield createProgressEvent("Copying DICOM files", index / len(sourcesByTarget))
            deadline = time.monotonic() + TIME_SLICE_SECONDS
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        except OSError as error:
            raise EngineError(f"{source} could not be copied to {target.parent}: {error.strerror}.") from error


def importContours(resultDirectory: Path) -> None:
    """Copy a result's RTSTRUCT or SEG into the database, where its own UIDs file it under the scan's study."""
    if (resultDirectory / "dicom").exists() or not (files := sorted(resultDirectory.glob("*.dcm"))):
        raise EngineError(
            "These contours do not refer to a DICOM series, so they belong to no study. Load the scan with the DICOM "
            "module, leave it unchanged, and choose the format rtstruct or dicom-seg.",
            2,
        )
    indexer = ctk.ctkDICOMIndexer()
    indexer.addListOfFiles(getDatabase(), list(map(str, files)), True)
    indexer.waitForImportFinished()


def hashIdentifier(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
