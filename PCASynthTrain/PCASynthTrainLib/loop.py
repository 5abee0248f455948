"""The contouring loop: suggested scans are opened one by one, contoured or corrected, and added to the project."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import slicer

from pca_synth.events import Event
from pca_synth.jobs import JobDirectory, get_modification_time
from pca_synth.operations.base import PathLike
from pca_synth.operations.projects import SuggestCases
from pca_synth.operations.slicer_bridge import AcceptCase, PrepareCase
from PCASynthLib import scene, views
from PCASynthLib.arguments import requirePath
from PCASynthLib.engine import Engine, createScratchDirectory
from PCASynthLib.logic import Settings
from PCASynthLib.process import EngineError
from PCASynthLib.results import loadReview, recordSource
from PCASynthLib.scene import Node
from PCASynthLib.task import Steps, Task, launchTask

CASE_OPENED = "Case opened"
PREPARED_NODE_NAME = "PCASynth next case"
"""Until a case is shown, because a saved scene has even the names of the nodes that it omits."""


@dataclass(frozen=True)
class OpenCase:
    name: str
    volume: Node
    segmentation: Node
    modelVersion: float

    @property
    def isInScene(self) -> bool:
        return bool(self.volume.GetScene() and self.segmentation.GetScene())

    def removeNodes(self) -> None:
        for node in (self.segmentation, self.volume):
            if node.GetScene():
                slicer.mrmlScene.RemoveNode(node)


def _setHidden(isHidden: bool, *nodes: Node) -> None:
    """A hidden case is another patient's, so a scene that the user saves must not contain it."""
    for node in nodes:
        node.SetHideFromEditors(isHidden)
        for each in (node, node.GetDisplayNode()):
            each.SetSaveWithScene(not isHidden)


def _yieldToEventLoop(*nodes: Node) -> Steps:
    """Between two slow steps of loading `nodes`, which are removed if the task ends meanwhile."""
    try:
        yield None
    except GeneratorExit:
        for node in nodes:
            slicer.mrmlScene.RemoveNode(node)
        raise


class ContouringLoop:
    """`suggestions` are those not yet accepted or skipped, and `current` is the case being contoured.

    While one case is contoured, the next is read and segmented in the background.
    """

    def __init__(
        self, engine: Engine, scans: PathLike, project: PathLike, structures: list[str], settings: Settings = None
    ) -> None:
        self._engine, self._structures, self._settings = engine, structures, settings
        self.scans, self.project = requirePath(scans, "a directory of scans"), requirePath(project)
        self.suggestions: list[dict[str, Any]] = []
        self.current: OpenCase | None = None
        self._prefetch: Task | None = None
        self._postponed: OpenCase | None = None

    def suggest(self, count: int = 3, wait: bool = True) -> Any:
        """Returns the new `suggestions`, each with its `case` and `reason`."""
        return launchTask(self._suggestCases(count), wait)

    def openNext(self, wait: bool = True) -> Any:
        """Returns the new `current`. A case that is open is skipped, and its nodes stay in the scene."""
        if not self._listPending():
            raise EngineError("No suggested scan is left. Press Suggest scans first.", 2)
        return launchTask(self._skipCase(), wait)

    def acceptAndNext(self, wait: bool = True) -> Any:
        """Add `current` to the project, and open the next case. Returns it, or None after the last."""
        if not (self.current and self.current.isInScene):
            raise EngineError("Press Open next first.", 2)
        return launchTask(self._acceptCase(self.current), wait)

    def close(self) -> None:
        """Discard the case that was prepared in the background."""
        task, self._prefetch = self._prefetch, None
        if task:
            task.stopMonitoring()
            if task.result:
                task.result.removeNodes()

    @property
    def _modelPath(self) -> Path:
        return self.project / "model.safetensors"

    def _listPending(self) -> list[str]:
        openName = self.current.name if self.current and self.current.isInScene else None
        return [each["case"] for each in self.suggestions if each["case"] != openName]

    def _dropSuggestion(self, case: OpenCase) -> None:
        self.suggestions = [each for each in self.suggestions if each["case"] != case.name]

    def _suggestCases(self, count: int) -> Steps:
        self.close()
        project = self.project if (self.project / "project.json").is_file() else None
        with createScratchDirectory() as directory:
            operation = SuggestCases(self.scans, directory, count=count, project=project, settings=self._settings)
            self.suggestions = yield from self._engine.call(operation)
        return self.suggestions

    def _skipCase(self) -> Steps:
        skipped = self.current if self.current and self.current.isInScene else None
        yield from self._openCase()
        if skipped:
            self._dropSuggestion(skipped)
        self._startPrefetch()
        return self.current

    def _acceptCase(self, case: OpenCase) -> Steps:
        with createScratchDirectory() as directory:
            contours = scene.exportContours(directory, case.volume, case.segmentation)
            operation = AcceptCase(self.project, self.scans, case.name, contours, self._settings)
            process = self._engine.start(JobDirectory(directory / "job"), operation)
            try:
                # The user goes on with the next case while this one is stored, unless it is not ready.
                if self._listPending() and (self._postponed or (self._prefetch and self._prefetch.state == "done")):
                    yield from self._openCase()
                    yield Event("metric", CASE_OPENED)
                yield process
            except BaseException:
                process.kill()
                if self.current is not case and case.isInScene:
                    self._postponed = self.current
                    self._showCase(case)
                raise
        self._dropSuggestion(case)
        case.removeNodes()
        if self.current is case:
            self.current = None
            if self._listPending():
                yield from self._openCase()
        self._startPrefetch()
        return self.current

    def _openCase(self) -> Steps:
        name, postponed, self._postponed = self._listPending()[0], self._postponed, None
        if postponed and postponed.isInScene and postponed.name == name:
            # It may have corrections already.
            self._showCase(postponed)
            return
        while self._prefetch and self._prefetch.state == "running":
            yield None
        case = self._prefetch.result if self._prefetch else None
        if case and case.isInScene and (case.name, case.modelVersion) == (name, get_modification_time(self._modelPath)):
            self._prefetch = None
        else:
            self.close()
            case = yield from self._prepareCase(name)
            yield from _yieldToEventLoop(case.segmentation, case.volume)
        self._showCase(case)

    def _showCase(self, case: OpenCase) -> None:
        self.current = case
        _setHidden(False, case.volume, case.segmentation)
        for node, name in ((case.volume, case.name), (case.segmentation, f"{case.name} contours")):
            if node.GetName().startswith(PREPARED_NODE_NAME):
                node.SetName(slicer.mrmlScene.GenerateUniqueName(name))
        views.showVolume(case.volume, case.segmentation)

    def _startPrefetch(self) -> None:
        if not self._prefetch and (pending := self._listPending()):
            self._prefetch = Task(self._prepareCase(pending[0]))

    def _prepareCase(self, name: str) -> Steps:
        version = get_modification_time(self._modelPath)
        with createScratchDirectory() as directory:
            operation = PrepareCase(self.scans, name, directory, self._modelPath if version else None, self._settings)
            files = yield from self._engine.call(operation)
            volume = scene.loadVolume(files["scan"], PREPARED_NODE_NAME)
            _setHidden(True, volume)
            yield from _yieldToEventLoop(volume)
            _setHidden(False, volume)
            segmentation = scene.createSegmentation(PREPARED_NODE_NAME, volume, files.get("contours"))
            loadReview(directory, segmentation)
        recordSource(volume, self.scans, name, self._settings)
        for structure in self._structures:
            if structure not in scene.listSegmentNames(segmentation):
                segmentation.GetSegmentation().AddEmptySegment("", structure)
        segmentation.SetDisplayVisibility(False)
        _setHidden(True, volume, segmentation)
        return OpenCase(name, volume, segmentation, version)
