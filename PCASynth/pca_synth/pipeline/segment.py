"""The segmentation stage: contours and a review for each scan, from a model or from atlases."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path

from pca_synth.cohort.case import Case, CaseContents
from pca_synth.cohort.publishing import CohortWriter
from pca_synth.errors import InputError
from pca_synth.events import emit, emit_artefact, track_progress
from pca_synth.geometry.volume import Contours, Volume
from pca_synth.inference.review import Review
from pca_synth.io.ledger import Ledger
from pca_synth.io.output_directory import OutputDirectory
from pca_synth.io.parallel import bind_context
from pca_synth.io.tables import read_table, write_table
from pca_synth.jobs import REVIEW_TABLE
from pca_synth.pipeline.case_errors import CaseErrorCollector
from pca_synth.pipeline.model_set import ModelOutcome, ModelSet, find_existing_rois
from pca_synth.pipeline.work_list import write_work_list
from pca_synth.text import from_spreadsheet_text, to_file_name

REVIEW_COLUMNS = (*(field.name for field in fields(Review)), "distribution_status", "distribution_reason", "model_id")


@dataclass(frozen=True)
class SegmentationWriter:
    output: OutputDirectory
    format: str
    structures: Sequence[str] | None = None
    allow_out_of_distribution: bool = False
    include_existing_rois: bool = False

    def segment_case(self, models: ModelSet, case: Case, scan: Volume) -> tuple[Contours, Path]:
        """Returns the contours, and the directory that holds them."""
        contents, outcomes = self.predict_case(models, case, scan)
        return contents.contours, self.publish_case(case, contents, outcomes)

    def predict_case(self, models: ModelSet, case: Case, scan: Volume) -> tuple[CaseContents, list[ModelOutcome]]:
        modality = case.get_modality(scan)
        existing_rois = find_existing_rois(case) if self.include_existing_rois else None
        return models.select_members(case, modality).segment_case(
            case, scan, modality, self.structures, self.allow_out_of_distribution, existing_rois
        )

    def publish_case(self, case: Case, contents: CaseContents, outcomes: Sequence[ModelOutcome]) -> Path:
        path = case.scan.path if case.scan else case.path
        if not outcomes:
            raise InputError(
                f"No model serves {path}, by its modality, description and body part. Change the site configuration."
            )
        directory = self._publish_result(contents, outcomes)
        for outcome in outcomes:
            subject = f"model {outcome.model_id}'s" if len(outcomes) > 1 else "the model's"
            relation = "out of" if outcome.status == "out_of_distribution" else f"{outcome.status} for"
            message = f"{path} is {relation} {subject} distribution. {outcome.reason}"
            if not contents.contours:
                raise InputError(f"{message} To contour it regardless, use --allow-out-of-distribution.")
            if outcome.status == "out_of_distribution" or not outcome.is_attempted:
                emit("warning", message)
            if outcome.is_attempted and (missing := [each.structure for each in outcome.reviews if not each.volume_ml]):
                emit("warning", f"{case.name}: the model found no {', '.join(missing)}.")
        return directory

    def _publish_result(self, contents: CaseContents, outcomes: Sequence[ModelOutcome]) -> Path:
        tables = [
            [
                dict(zip(REVIEW_COLUMNS, (*astuple(review), each.status, each.reason, each.model_id), strict=True))
                for review in each.reviews
            ]
            for each in outcomes
        ]
        format = self.format if contents.contours else "seg.nrrd"

        def write_review(staging: Path, directory: Path) -> None:
            # NIfTI masks of other structures stay, and so do their rows.
            earlier_rows = _read_earlier_rows(directory) if format == "nifti" else {}
            all_rows = earlier_rows | {str(row["structure"]): list(row.values()) for rows in tables for row in rows}
            write_table(staging / REVIEW_TABLE, REVIEW_COLUMNS, all_rows.values())

        directory = CohortWriter(self.output, format, with_scans=False).write(contents, write_review)
        for outcome, rows in zip(outcomes, tables, strict=True):
            emit(
                "metric",
                "Review",
                case=contents.name,
                structures=rows,
                distribution_status=outcome.status,
                distribution_reason=outcome.reason,
                model_id=outcome.model_id,
            )
        return directory


def segment_cases(
    load_models: Callable[[], ModelSet],
    cases: Sequence[Case],
    writer: SegmentationWriter,
    select_structures: Callable[[Sequence[str]], list[str] | None],
) -> dict[str, Path]:
    """`select_structures` chooses among the models' structures; None is all of them."""
    for case in cases:
        writer.output.require_outside_inputs(Path(to_file_name(case.name), "contours"))
    errors, directories = CaseErrorCollector(len(cases)), {}
    pending_writes: dict[str, Future[Path]] = {}

    def finish_writes() -> None:
        while pending_writes:
            name, future = pending_writes.popitem()
            with errors.collect_errors(name):
                directories[name] = future.result()

    # While one case is segmented, the next is read and the last is written.
    with ThreadPoolExecutor(1) as read_pool, ThreadPoolExecutor(1) as write_pool:
        scans = _prefetch_scans(read_pool, cases)
        models = load_models()
        writer = replace(writer, structures=select_structures(models.structures))
        if unknown := [name for name in writer.structures or () if name not in models.structures]:
            raise InputError(f"The model has no {', '.join(unknown)}. It has: {', '.join(models.structures)}.")
        emit("note", f"Segmenting with model {' and '.join(each.model_id for each, _ in models.members)}.")
        for case, scan in track_progress("Segmenting", zip(cases, scans, strict=True), len(cases)):
            with errors.collect_errors(case.name):
                contents, outcomes = writer.predict_case(models, case, scan.result())
                finish_writes()
                publish = bind_context(partial(writer.publish_case, case, contents))
                pending_writes[case.name] = write_pool.submit(publish, outcomes)
        finish_writes()
    write_work_list(writer.output)
    emit_artefact("Contours", writer.output.path)
    errors.raise_errors()
    return directories


def _prefetch_scans(pool: ThreadPoolExecutor, cases: Sequence[Case]) -> Iterator[Future[Volume]]:
    """Each case's scan, read one case ahead. The first read starts at once."""
    read_scan = bind_context(Case.read_scan)
    pending = [pool.submit(read_scan, cases[0])]

    def generate_scans() -> Iterator[Future[Volume]]:
        for case in cases[1:]:
            pending.append(pool.submit(read_scan, case))
            yield pending.pop(0)
        yield pending.pop()

    return generate_scans()


def _read_earlier_rows(directory: Path) -> dict[str, list[object]]:
    label = Ledger.load_from(directory).get_label(directory, REVIEW_TABLE)
    if not label or label.format != "nifti":
        return {}
    rows = read_table(directory / REVIEW_TABLE, dict.fromkeys(REVIEW_COLUMNS, ()))
    return {
        row.get_text("structure"): [from_spreadsheet_text(row.cells[column]) for column in REVIEW_COLUMNS]
        for row in rows
    }
