"""The PCASynthTrain panel's section for the contouring loop, with Slicer's Segment Editor in it."""

from collections.abc import Callable
from typing import Any

import qt
import slicer

from pca_synth.text import split_structure_list
from PCASynthLib.form import Form
from PCASynthLib.panel import Panel
from PCASynthLib.results import formatDistributionStatus
from PCASynthLib.task import Task
from PCASynthTrainLib.loop import CASE_OPENED, ContouringLoop

EDITOR_TAG = "PCASynthTrain"


class LoopSection:
    def __init__(self, panel: Panel, form: Form, projectEdit: Any, settingsEdit: Any, trainingSection: Any) -> None:
        self._trainingSection = trainingSection
        self._panel, self._projectEdit, self._settingsEdit = panel, projectEdit, settingsEdit
        self.loop: ContouringLoop | None = None
        self._editor: Any = None
        self._section = form.addSection("Contour: choose, correct, accept", collapsed=True)
        self._scans = form.addPathEdit("LoopScans", "Scans", "A directory of scans without contours.", isKept=True)
        self._structures = form.addLineEdit("LoopStructures", "Structures", "What to contour, separated by commas.")
        self._count = form.addSpinBox("LoopCount", "Number", "How many scans to suggest.", (1, 100), 3)
        form.addButtonRow(
            ("Suggest scans", "Choose the scans whose contours would help most.", self._onSuggest),
            ("Open next", "Open the next suggested scan, with the model's contours if there is one.", self._onOpenNext),
            ("Accept and next", "Add these contours to the project, and open the next scan.", self._onAccept),
        )
        self._list = form.addWidget(
            "suggestions", None, "The suggested scans that are left, and why.", qt.QListWidget()
        )
        self._list.maximumHeight, self._list.wordWrap = 130, True

    def cleanup(self) -> None:
        if self.loop:
            self.loop.close()
        self.releaseViews()

    def releaseViews(self) -> None:
        """An effect that stayed active would go on painting in other modules."""
        if self._editor:
            self._editor.setActiveEffectByName("")

    def _onSuggest(self) -> None:
        def startTask() -> Task:
            structures = split_structure_list(self._structures.text)
            paths, previous = (self._scans.currentPath, self._projectEdit.currentPath), self.loop
            self.loop = self._panel.logic.createLoop(*paths, structures, self._settingsEdit.currentPath)
            if previous:
                previous.close()
                # Contours in progress can still be accepted.
                if (previous.scans, previous.project) == (self.loop.scans, self.loop.project):
                    self.loop.current = previous.current
            return self.loop.suggest(int(self._count.value), wait=False)

        self._panel.runTask(startTask, lambda _: self._showSuggestions())

    def _onOpenNext(self) -> None:
        self._advanceLoop(lambda loop: loop.openNext(wait=False))

    def _onAccept(self) -> None:
        self._advanceLoop(lambda loop: loop.acceptAndNext(wait=False))

    def _advanceLoop(self, startStep: Callable[[ContouringLoop], Task]) -> None:
        if not (loop := self.loop):
            self._panel.showStatus("Press Suggest scans first.", isError=True)
            return

        def startTask() -> Task:
            task = startStep(loop)
            task.observe(lambda _, event: self._showEditor() if event is None or event.message == CASE_OPENED else None)
            return task

        def onDone(_: object) -> None:
            self._panel.saveLastProject(str(loop.project))
            self._showSuggestions()
            # The editor would otherwise lie below the edge of a laptop's screen.
            self._trainingSection.collapsed = bool(loop.current)
            if loop.current:
                status = formatDistributionStatus(loop.current.segmentation)
                self._panel.showStatus(f"Contour {loop.current.name}, then press Accept and next. {status}".strip())
            else:
                self._panel.showStatus("All suggested scans are in the project. Press Train.")

        self._panel.runTask(startTask, onDone)

    def _showSuggestions(self) -> None:
        self._list.clear()
        self._list.addItems(
            ["{case}: {reason}".format(**each) for each in (self.loop.suggestions if self.loop else ())]
        )

    def _showEditor(self) -> None:
        case = self.loop.current if self.loop else None
        if not (case and case.isInScene):
            return
        if not self._editor:
            self._editor = slicer.qMRMLSegmentEditorWidget()
            self._editor.objectName = "editor"
            self._editor.segmentationNodeSelectorVisible = self._editor.sourceVolumeNodeSelectorVisible = False
            self._editor.switchToSegmentationsButtonVisible = False
            # These hidden selectors would otherwise change the editor's nodes while the next case is being loaded.
            for name in ("SegmentationNodeComboBox", "SourceVolumeNodeComboBox"):
                self._editor.findChild("qMRMLNodeComboBox", name).blockSignals(True)
            self._section.layout().addRow(self._editor)
        if not (node := slicer.mrmlScene.GetSingletonNode(EDITOR_TAG, "vtkMRMLSegmentEditorNode")):
            node = slicer.vtkMRMLSegmentEditorNode()
            node.SetSingletonTag(EDITOR_TAG)
            node = slicer.mrmlScene.AddNode(node)
        self._editor.setMRMLSegmentEditorNode(node)
        self._editor.setMRMLScene(slicer.mrmlScene)
        self._editor.setSegmentationNode(case.segmentation)
        self._editor.setSourceVolumeNode(case.volume)
