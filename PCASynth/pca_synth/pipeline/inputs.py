"""Finding the cases that a call's arguments name."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from pca_synth.cohort.case import Case
from pca_synth.cohort.discovery import find_cases, sort_cases
from pca_synth.cohort.names import Naming, is_known_structure
from pca_synth.cohort.selectors import require_selectors_match
from pca_synth.errors import InputError
from pca_synth.geometry.intensity import Modality
from pca_synth.operations.base import Paths, to_path_list
from pca_synth.settings import Settings
from pca_synth.text import split_structure_list


class CaseReader:
    """How a call finds its cases and names their structures."""

    def __init__(
        self, settings: Settings, structures: str | Sequence[str] | None = None, modality: str | None = None
    ) -> None:
        self.naming, self.dicom, self.modality = Naming(settings.names), settings.dicom, cast(Modality | None, modality)
        self._requested = structures
        self.structures = self.parse_structures(())

    def parse_structures(self, existing_names: Iterable[str]) -> list[str] | None:
        """The requested structures' standard names. A comma within one of `existing_names` does not split it."""
        if (names := self._requested) is None:
            return None
        names = (
            split_structure_list(names, existing_names) if isinstance(names, str) else [name.strip() for name in names]
        )
        if not any(names):
            raise InputError("The list of structures is empty. Name at least one, or omit it.")
        return list(dict.fromkeys(self.naming.standardise_name(name) for name in names if name))

    def match_structures(self, cases: Sequence[Case]) -> list[str] | None:
        """Update `structures` by the names in the first contoured case, if a comma could be part of a name."""
        if (
            isinstance(self._requested, str)
            and "," in self._requested
            and not all(map(is_known_structure, self.structures or ()))
        ):
            with suppress(InputError, StopIteration):
                case = next(case for case in cases if case.sources)
                self.structures = self.parse_structures([roi.name for _, roi in case.read_raw_rois()])
        return self.structures

    def find_cohorts(self, *cohorts: Paths, contours_only: bool = False) -> list[list[Case]]:
        """The cases of each. A DICOM selector must match in at least one."""
        found = [
            sort_cases(
                [
                    case
                    for path in to_path_list(paths)
                    for case in find_cases(path, contours_only, self.dicom, self.modality)
                ]
            )
            for paths in cohorts
        ]
        require_selectors_match([case for cases in found for case in cases], self.dicom)
        return found

    def find_cases(self, paths: Paths, contours_only: bool = False) -> list[Case]:
        return self.find_cohorts(paths, contours_only=contours_only)[0]


def format_paths(paths: Sequence[Path]) -> str:
    return " and ".join(map(str, paths))
