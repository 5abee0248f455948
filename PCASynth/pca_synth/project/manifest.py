"""`project.json`: the project's sources, cases and models. Its field names are stored."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pca_synth.errors import InputError
from pca_synth.geometry.intensity import Modality
from pca_synth.io.arrays import CHECKSUM_KEY, compute_checksum
from pca_synth.io.files import write_file_atomically
from pca_synth.operations.parameters import Role

FORMAT_VERSION = 2
BACKUP_SUFFIX = ".bak"
Spacing = tuple[float, float, float]


@dataclass(frozen=True)
class Source:
    """A directory or file that cases are imported from."""

    path: str
    """Relative to the project if it lies inside, so that the project can be moved."""
    role: Role
    modality: Modality | None = None


@dataclass(frozen=True)
class ScanRecord:
    modality: Modality
    grid: dict[str, Any]
    spacing: Spacing
    """Millimetres along the superior, posterior and left axes."""
    is_partial: bool = False
    """Format 1 kept only the part of a population scan around the structures."""


@dataclass(frozen=True)
class Revision:
    number: int
    """From 1; 0 without contours."""
    scan_key: str
    contours_key: str | None


@dataclass(frozen=True)
class CaseEntry:
    """One occurrence of a case: in a source, or given to `add`."""

    source: str | None
    """None if it was added, and so depends on no source."""
    role: Role
    name: str
    path: str
    scan_key: str
    contours_key: str | None
    patient_keys: tuple[str, ...] = ()
    """Salted hashes of the patient's IDs."""

    @property
    def content(self) -> tuple[str, str | None]:
        return self.scan_key, self.contours_key


@dataclass(frozen=True)
class CaseRecord:
    """A scan and all its copies. It stays after its last entry has gone, since earlier models refer to it."""

    id: str
    entries: tuple[CaseEntry, ...] = ()
    revisions: tuple[Revision, ...] = ()
    """The most recently imported is last."""
    excluded_roles: tuple[Role, ...] = ()
    """Set by `remove`: entries of these roles do not count."""
    patient_keys: tuple[str, ...] = ()
    """Those of its entries, or of its last ones."""
    overlapping_ids: tuple[str, ...] = ()
    """Other cases that hold part of the same scan."""


@dataclass(frozen=True)
class TemplateEntry:
    name: str
    case_id: str
    scan_key: str
    key: str
    patient_group: int
    shape_key: str | None = None
    registration_key: str | None = None
    region: tuple[tuple[float, ...], ...] | None = None
    """The bounds of its registered part."""


@dataclass(frozen=True)
class LearntState:
    """What `learn` derived from the cases: all that training and synthesis need."""

    inputs_key: str
    """Of the cases, structures and algorithm versions."""
    shape_settings_key: str | None
    """None without shape models."""
    structures: tuple[str, ...]
    modality: Modality
    templates: tuple[TemplateEntry, ...]
    population: dict[str, str]
    """Each scan's key, by its case's name."""
    spacings: list[Spacing]
    voted_keys: tuple[str, ...] = ()
    registration_spacing: float | None = None
    median_correlation: float | None = None
    """Of all registrations, failed ones included."""


@dataclass(frozen=True)
class TrainingRequest:
    """That of the last training, so that `train` alone resumes it."""

    minutes: float | None = None
    steps: int | None = None
    gpus: int | None = None

    def override_with(self, minutes: float | None, steps: int | None, gpus: int | None) -> "TrainingRequest":
        """A new budget replaces the whole request."""
        return TrainingRequest(minutes, steps, gpus) if minutes or steps else replace(self, gpus=gpus or self.gpus)


@dataclass(frozen=True)
class ModelRecord:
    id: str
    training_key: str
    case_ids: tuple[str, ...]
    """The cases that it trained on."""


@dataclass(frozen=True)
class Manifest:
    sources: tuple[Source, ...] = ()
    cases: tuple[CaseRecord, ...] = ()
    scans: dict[str, ScanRecord] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)
    """By path, why a population scan was not imported."""
    salt: str | None = None
    """Of the patient keys; created with the first."""
    overrides: dict[str, Any] = field(default_factory=dict)
    requested_structures: tuple[str, ...] | None = None
    test_format: str = "seg.nrrd"
    learnt: LearntState | None = None
    training_request: TrainingRequest = TrainingRequest()
    models: tuple[ModelRecord, ...] = ()
    current_model_id: str | None = None
    is_patient_specific: bool = False
    """Whether other scans of a training patient may be test cases."""

    @property
    def has_population(self) -> bool:
        roles = [source.role for source in self.sources] + [entry.role for case in self.cases for entry in case.entries]
        return "population" in roles


_ADAPTER = TypeAdapter(Manifest)


def read_manifest_record(path: Path) -> dict[str, Any]:
    """The JSON object, of format 1 or 2."""
    try:
        record = dict(json.loads(path.read_bytes()))
        is_newer = record["format_version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise make_damage_error(path) from error
    if is_newer:
        raise InputError(f"{path} was written by a newer PCASynth. Upgrade PCASynth.")
    return record


def load_manifest(path: Path) -> Manifest:
    record = read_manifest_record(path)
    if record.get(CHECKSUM_KEY) != compute_checksum(record, {}):
        raise make_damage_error(path)
    try:
        return _ADAPTER.validate_python(record)
    except ValueError as error:
        raise make_damage_error(path) from error


def save_manifest(path: Path, manifest: Manifest) -> None:
    record = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    text = json.dumps(record | {CHECKSUM_KEY: compute_checksum(record, {})}, indent=1)
    # Unlike the caches, it cannot be rebuilt.
    for target in (path, path.with_name(path.name + BACKUP_SUFFIX)):
        with write_file_atomically(target) as partial_path:
            partial_path.write_text(text, "utf-8")


def make_damage_error(path: Path) -> InputError:
    backup = path.with_name(path.name + BACKUP_SUFFIX)
    remedy = f"Replace it with a copy of {backup.name}" if backup.exists() else "Remove it, or use another directory"
    return InputError(f"{path} is damaged or is not PCASynth's. {remedy}.")
