"""The engine's part of the contouring loop in Slicer."""

from dataclasses import replace
from pathlib import Path

from pca_synth.cohort.case import drop_empty_masks
from pca_synth.cohort.case_directory import make_mask_source
from pca_synth.errors import InputError
from pca_synth.io.output_directory import OutputDirectory
from pca_synth.io.settings_file import read_overrides
from pca_synth.jobs import REVIEW_TABLE
from pca_synth.operations.slicer_bridge import AcceptCase, PrepareCase
from pca_synth.pipeline.access import lock_or_create_project
from pca_synth.pipeline.editing import add_to_project
from pca_synth.pipeline.model_set import ModelSet
from pca_synth.pipeline.scan_segmenter import ScanSegmenter
from pca_synth.pipeline.segment import SegmentationWriter
from pca_synth.project.manifest import Source
from pca_synth.settings import CROPPED_SEG_NRRD
from pca_synth.slicer_bridge.cases import create_reader, find_case
from pca_synth.slicer_bridge.scene_files import write_scene_files


def prepare_case(operation: PrepareCase) -> dict[str, Path]:
    case, directory = find_case(create_reader(operation.settings), operation.input, operation.name), Path(operation.out)
    files = write_scene_files(directory, "case", scan := case.read_scan(), {})
    if operation.model:
        models = ModelSet.from_segmenter(ScanSegmenter.from_model(Path(operation.model), "auto"))
        # The contours are a draft, and the panel shows the scan's distribution status.
        output = OutputDirectory(directory / "result")
        writer = SegmentationWriter(output, CROPPED_SEG_NRRD, allow_out_of_distribution=True)
        result = writer.segment_case(models, case, scan)[1]
        (result / REVIEW_TABLE).rename(directory / REVIEW_TABLE)
        if path := next(result.glob("*.seg.nrrd"), None):
            files["contours"] = path
    return files


def accept_case(operation: AcceptCase) -> None:
    reader, cohort = create_reader(operation.settings), Path(operation.input)
    case = find_case(reader, cohort, operation.name)
    case = replace(case, sources=(make_mask_source(Path(operation.contours)),))
    if not (structures := tuple(drop_empty_masks(case.read_contours(reader.naming)))):
        raise InputError(f"{case.name} has no contours yet. Draw at least one structure first.")
    with lock_or_create_project(Path(operation.project), cohort) as project:
        add_to_project(project, [case], "contoured", read_overrides(operation.settings), None)
        manifest = project.load_manifest()
        if not manifest.has_population:
            project.update_manifest(sources=(*manifest.sources, Source(project.to_stored_path(cohort), "population")))
        if not manifest.learnt:
            # What was drawn is learnt, whether or not its name is an organ's.
            names = dict.fromkeys((*(manifest.requested_structures or ()), *structures))
            project.update_manifest(requested_structures=tuple(names))
