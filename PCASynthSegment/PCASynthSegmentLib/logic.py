"""The PCASynthSegment module's logic."""

import json
from pathlib import Path
from typing import Any

import slicer

from pca_synth.operations.base import PathLike
from pca_synth.operations.cohorts import Evaluate, Segment
from pca_synth.operations.slicer_bridge import AddSceneCase, DescribeModel, ExportCase, UnpackCase
from pca_synth.settings import CROPPED_SEG_NRRD, DEFAULT_TOLERANCE_MM
from PCASynthLib import database, scene, views
from PCASynthLib.arguments import requirePath, resolvePaths
from PCASynthLib.engine import createScratchDirectory
from PCASynthLib.logic import EngineLogic, Settings
from PCASynthLib.process import EngineError
from PCASynthLib.results import MODEL_ID_ATTRIBUTE, SOURCE_ATTRIBUTE, createDiceTable, loadReview, recordSource
from PCASynthLib.scene import Node
from PCASynthLib.task import Steps, createProgressEvent, launchTask


class SegmentLogic(EngineLogic):
    def describeModel(self, model: PathLike, wait: bool = True) -> Any:
        """The model's card: its `model_id`, its structures under `plan`, and its scores under `validation`."""
        return launchTask(self.engine.call(DescribeModel(model)), wait)

    def segment(
        self,
        model: PathLike,
        volume: Node,
        method: str = "network",
        *,
        output: Node | None = None,
        show3D: bool = True,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Returns a segmentation node on the volume's voxels, under its transform, and fills `reviewTable`.

        It is a new one, or `output`, whose own segments stay.
        """
        if output and volume and (scene.getReferenceVolume(output) or volume) is not volume:
            raise EngineError(f"{output.GetName()} belongs to another volume. Choose another output, or none.", 2)
        options |= {"method": method, "format": CROPPED_SEG_NRRD}
        return launchTask(self._segmentVolume(model, volume, output, show3D, options), wait)

    def segmentFolder(
        self,
        model: PathLike,
        input: PathLike,
        out: PathLike,
        format: str = "seg.nrrd",
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Segment every case in `input` to files. Returns each case's directory in `out`, by name."""
        return launchTask(self.engine.call(Segment(model, input, out, format=format, **options)), wait)

    def loadResult(
        self,
        input: PathLike,
        name: str,
        contours: PathLike,
        settings: Settings = None,
        wait: bool = True,
        *,
        show3D: bool = True,
    ) -> Any:
        """Load a case of `input` with its directory from `segmentFolder`. Returns the volume and the segmentation."""
        input, contours = requirePath(input, "a directory of scans"), requirePath(contours, "a result")
        return launchTask(self._loadResult(input, name, contours, settings, show3D), wait)

    def score(
        self,
        segmentation: Node,
        reference: Node,
        toleranceMm: float = DEFAULT_TOLERANCE_MM,
        *,
        volume: Node | None = None,
        settings: Settings = None,
        wait: bool = True,
    ) -> Any:
        """Returns a table node of Dice, distances and volumes. Structures are matched by name."""
        if not reference:
            raise EngineError("Choose a reference segmentation first.", 2)
        volume = _resolveVolume(segmentation, volume)
        return launchTask(self._scoreSegmentation(segmentation, reference, volume, settings, toleranceMm), wait)

    def export(
        self, segmentation: Node, out: PathLike, format: str = "rtstruct", volume: Node | None = None, wait: bool = True
    ) -> Any:
        """Write the segmentation's current state, and return its directory. DICOM references the volume's series."""
        volume = _resolveVolume(segmentation, volume)
        return launchTask(self._exportSegmentation(segmentation, volume, out, format), wait)

    def exportToDatabase(
        self, segmentation: Node, format: str = "rtstruct", volume: Node | None = None, wait: bool = True
    ) -> Any:
        """Put the segmentation's current state into Slicer's DICOM database, in its volume's study."""

        def exportAndImport() -> Steps:
            with createScratchDirectory() as directory:
                result = yield from self._exportSegmentation(segmentation, volume, directory, format)
                database.importContours(Path(result))

        volume = _resolveVolume(segmentation, volume)
        database.getDatabase()
        return launchTask(exportAndImport(), wait)

    def addToContoured(
        self, segmentation: Node, project: PathLike, volume: Node | None = None, wait: bool = True
    ) -> Any:
        """Make a corrected result one of the project's contoured cases, from its next training on."""
        return launchTask(self._addToContoured(segmentation, _resolveVolume(segmentation, volume), project), wait)

    @property
    def reviewTable(self) -> Node:
        """Which structures of the last result need review, and why."""
        return self._getOrCreateTable("ReviewTable", "PCASynth review")

    def _segmentVolume(
        self, model: PathLike, volume: Node, output: Node | None, show3D: bool, options: dict[str, Any]
    ) -> Steps:
        volume = yield from self._rereadIfDistorted(volume)
        with createScratchDirectory() as scratchDirectory:
            case = scene.exportCase(scratchDirectory / "in", volume)
            yield scene.checkOrientation(volume)
            caseDirectories = yield from self.engine.call(Segment(model, case, scratchDirectory / "out", **options))
            if not volume.GetScene():
                raise EngineError("The volume was removed while it was being segmented.")
            (path,) = Path(*caseDirectories.values()).glob("*.seg.nrrd")
            segmentation = scene.createSegmentation(f"{volume.GetName()} PCASynth", volume, path)
            if output and output.GetScene() and output.GetParentTransformNode() is volume.GetParentTransformNode():
                output.SetReferenceImageGeometryParameterFromVolumeNode(volume)
                scene.copySegments(segmentation, output)
                slicer.mrmlScene.RemoveNode(segmentation)
                segmentation = output
            loadReview(path.parent, segmentation, self.reviewTable)
        return (yield from _displayResult(volume, segmentation, show3D))

    def _loadResult(self, input: Path, name: str, contours: Path, settings: Settings, show3D: bool) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            operation = resolvePaths(UnpackCase(input, name, scratchDirectory, contours, settings))
            volume, segmentation = scene.loadCase((yield from self.engine.call(operation)), name)
        recordSource(volume, input, name, operation.settings)
        loadReview(contours, segmentation, self.reviewTable)
        return volume, (yield from _displayResult(volume, segmentation, show3D))

    def _scoreSegmentation(
        self, segmentation: Node, reference: Node, volume: Node, settings: Settings, toleranceMm: float
    ) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            predictedCase = scene.exportCase(scratchDirectory / "predicted", volume, segmentation)
            yield createProgressEvent("Writing contours")
            operation = Evaluate(
                predictedCase,
                scene.exportCase(scratchDirectory / "reference", volume, reference),
                scratchDirectory / "scores",
                structures=scene.listSegmentNames(segmentation),
                tolerance_mm=toleranceMm,
                settings=settings,
            )
            scores = yield from self.engine.call(operation)
        table = createDiceTable(segmentation, scores["rows"])
        self.getParameterNode().SetNodeReferenceID("DiceTable", table.GetID())
        return table

    def _exportSegmentation(self, segmentation: Node, volume: Node, out: PathLike, format: str) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            case = scene.exportCase(scratchDirectory / "case", volume, segmentation)
            source = json.loads(volume.GetAttribute(SOURCE_ATTRIBUTE) or "{}")
            if source and not Path(source["source"]).exists():
                source = {}
            if files := scene.listDicomFiles(volume):
                source = {"source": (yield from database.copySeriesFiles(files, scratchDirectory / "series"))}
            modelID = segmentation.GetAttribute(MODEL_ID_ATTRIBUTE)
            return (yield from self.engine.call(ExportCase(case, out, format, model_id=modelID, **source)))

    def _addToContoured(self, segmentation: Node, volume: Node, project: PathLike) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            case = scene.exportCase(scratchDirectory, volume, segmentation)
            return (yield from self.engine.call(AddSceneCase(project, case)))


def _resolveVolume(segmentation: Node, volume: Node | None) -> Node:
    if not segmentation:
        raise EngineError("Choose a result first.", 2)
    # The reference volume takes precedence: the selected volume may be another patient's.
    return scene.getReferenceVolume(segmentation) or volume


def _displayResult(volume: Node, segmentation: Node, show3D: bool) -> Steps:
    scene.markGenerated(segmentation)
    yield None
    views.showVolume(volume, segmentation)
    if show3D:
        yield from views.createSurfaces(segmentation)
    return segmentation
