"""The PCASynthSegment module's panel."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import qt
import slicer

from pca_synth.settings import ContourFormat, Device, Method
from PCASynthLib import scene, views
from PCASynthLib.form import Form, replaceItems, setText
from PCASynthLib.panel import MAX_WARNINGS_SHOWN, Panel
from PCASynthLib.results import REVIEW_NOTICE, formatDistributionStatus, formatDistributionWarning
from PCASynthLib.scene import Node
from PCASynthLib.summaries import formatBorderlineWarning, formatModelCard
from PCASynthLib.task import Task
from PCASynthSegmentLib.work_list import WorkList

MODELS_SETTING, MAX_RECENT_MODELS = "PCASynth/RecentModels", 12


class SegmentPanel(Panel):
    def buildSections(self, form: Form) -> None:
        self._describedVersion = ""
        self._cohortResults: tuple[str, dict[str, str]] = "", {}

        form.addSection("1. Model")
        self._model = form.addPathEdit(
            "Model", "Model", "A model.safetensors file from training.", "*.safetensors", isKept=True
        )
        self._recentModels = form.addWidget("recentModels", "Your models", "Models that you have used.", qt.QComboBox())
        self._recentModels.minimumWidth = 1
        self._recentModels.connect(
            "activated(int)", lambda _: self._model.setCurrentPath(self._recentModels.currentText)
        )
        self._modelCard = form.addLabel("modelCard", "What the model segments, and how it scored on held-out cases.")
        toolTip = "atlas uses the contoured cases of the model's project in place of its network."
        self._method = form.addComboBox("Method", "Method", toolTip, get_args(Method))
        toolTip = "The modality of a volume or file that does not state one. auto infers it from the intensities."
        self._modality = form.addComboBox("Modality", "Modality", toolTip, ["auto", "CT", "MR"])
        toolTip = "Also contour scans that are unlike the model's training data, which are otherwise refused."
        self._allowOutOfDistribution = form.addCheckBox("AllowOutOfDistribution", "Allow out of distribution", toolTip)
        self.addTargetSelector(form)
        self._device = form.addComboBox("Device", "Device", "auto uses a GPU if one is available.", get_args(Device))
        self._settings = form.addPathEdit(
            "Settings", "Settings file", "Optional: aliases, and choice of DICOM series.", "*.toml"
        )
        self._model.currentPathChanged.connect(lambda _: self._updateModelCard())

        form.addSection("2. Segment a volume")
        self._volume = form.addNodeSelector("Volume", "Volume", "The scan to contour.", "vtkMRMLScalarVolumeNode")
        self._outputNode = form.addNodeSelector(
            "Output",
            "Output",
            "A segmentation to add the contours to. None makes a new one.",
            "vtkMRMLSegmentationNode",
        )
        form.addButtonRow(
            ("Segment", "Contour this volume.", self._onSegment),
            ("Show 3D", "Show or hide the result's surfaces in the 3D view.", self._onShow3D),
        )
        form.addTableView("ReviewTable", "The structures of the last result that are most likely to be wrong.")

        form.addSection("Segment a folder", collapsed=True)
        self._input = form.addPathEdit("InputFolder", "Scans", "A directory of scans or of DICOM exports.")
        self._output = form.addPathEdit("OutputFolder", "Contours", "The output directory for each case's contours.")
        self._cohortFormat = form.addComboBox(
            "FolderFormat", "Format", "The contours' file format.", get_args(ContourFormat)
        )
        form.addButtonRow(("Segment folder", "Contour every case, to files.", self._onSegmentCohort))
        self._cases = form.addWidget("cases", "Case", "The cases that were just segmented.", qt.QComboBox())
        form.addButtonRow(("Load case", "Load this scan and its contours into the scene.", self._onLoadCase))

        form.addSection("Work list")
        self._workList = WorkList(form, self._loadCase, self._selectResult)
        self.addObserver(slicer.mrmlScene, slicer.mrmlScene.EndCloseEvent, self._workList.forgetNodes)

        form.addSection("3. Score")
        self._result = form.addNodeSelector(
            "Result", "Result", "The contours to score, export or learn from.", "vtkMRMLSegmentationNode"
        )
        self._reference = form.addNodeSelector(
            "Reference", "Reference", "Contours of the same scan to compare with.", "vtkMRMLSegmentationNode"
        )
        form.addButtonRow(("Compute Dice", "Structures are matched by name.", self._onComputeDice))
        form.addTableView(
            "DiceTable",
            "A missed structure has Dice 0 and infinite distances. The mean omits rows with an empty reference.",
        )

        form.addSection("4. Use the result")
        self._exportDirectory = form.addPathEdit(
            "ExportFolder", "Export to", "A directory for the exported contours.", isKept=True
        )
        formats = sorted(get_args(ContourFormat), key=lambda name: name != "rtstruct")
        self._exportFormat = form.addComboBox("ExportFormat", "Format", "rtstruct is for planning systems.", formats)
        self._project = form.addPathEdit("Project", "Project", "The project to add corrected results to.", isKept=True)
        form.addButtonRow(
            ("Export", "Write the result in its current state, marked as unapproved.", self._onExport),
            (
                "Export to database",
                "Put the result into Slicer's DICOM database, in its study.",
                self._onExportToDatabase,
            ),
            ("Add to contoured cases", "Add the corrected result; the next training uses it.", self._onAddToContoured),
        )

    def enter(self) -> None:
        super().enter()
        project = self.getLastProject()
        self._project.currentPath = self._project.currentPath or project
        if not self._model.currentPath and project and Path(project, "model.safetensors").is_file():
            self._model.currentPath = str(Path(project, "model.safetensors"))
        if not self._volume.currentNode() and (volume := views.getShownVolume()):
            self._volume.setCurrentNodeID(volume.GetID())
        self._updateRecentModels()
        self._updateModelCard()

    def _updateRecentModels(self, *used: str) -> None:
        paths = dict.fromkeys([*used, *json.loads(str(qt.QSettings().value(MODELS_SETTING, "") or "[]"))])
        recent = list(paths)[:MAX_RECENT_MODELS]
        qt.QSettings().setValue(MODELS_SETTING, json.dumps(recent))
        replaceItems(self._recentModels, recent)
        self._recentModels.setCurrentText(self._model.currentPath)

    def _updateModelCard(self) -> None:
        model = Path(self._model.currentPath)
        version = f"{model} {model.stat().st_mtime}" if model.is_file() else ""
        if version != self._describedVersion:
            setText(self._modelCard, "")
            self._describedVersion = ""
            if version and self.logic.engine.python and not self.task:
                self._describedVersion = version
                self.runTask(lambda: self.logic.describeModel(model, wait=False), self._showModelCard)

    def _showModelCard(self, card: dict[str, object]) -> None:
        self.showStatus("")
        if self._describedVersion:
            self._updateRecentModels(self._model.currentPath)
        # Another model may have been chosen meanwhile.
        setText(self._modelCard, formatModelCard(card) if self._describedVersion else "")
        self._updateModelCard()

    def _getSegmentOptions(self) -> dict[str, Any]:
        return {
            "method": self._method.currentText,
            "modality": None if self._modality.currentText == "auto" else self._modality.currentText,
            "allow_out_of_distribution": self._allowOutOfDistribution.checked,
            "device": self._device.currentText,
            "on": self.targetSelector.currentText,
        }

    def _onSegment(self) -> None:
        model, volume, options = self._model.currentPath, self._volume.currentNode(), self._getSegmentOptions()
        options |= {"output": self._outputNode.currentNode(), "show3D": False}

        def onDone(segmentation: Node) -> None:
            self._workList.showSegmentation(segmentation)
            self._cases.clear()
            self._showResult(segmentation)

        self.runTask(lambda: self.logic.segment(model, volume, wait=False, **options), onDone)

    def _onShow3D(self) -> None:
        if not (segmentation := self._result.currentNode()):
            self.showStatus("Choose a result first.", isError=True)
        elif segmentation.GetSegmentation().ContainsRepresentation(views.SURFACE):
            segmentation.RemoveClosedSurfaceRepresentation()
        else:
            self.runTask(lambda: Task(views.createSurfaces(segmentation)), lambda _: None, needsEngine=False)

    def _showResult(self, segmentation: Node) -> None:
        self._result.setCurrentNodeID(segmentation.GetID())
        text = f"{formatDistributionStatus(segmentation)}\n{REVIEW_NOTICE}"
        self.showStatus(text.strip(), isError=bool(formatDistributionWarning(segmentation)))

    def _onSegmentCohort(self) -> None:
        model, input, out = self._model.currentPath, self._input.currentPath, self._output.currentPath
        options = self._getSegmentOptions()
        options |= {"format": self._cohortFormat.currentText, "settings": self._settings.currentPath}
        warnings: list[str] = []

        def startTask() -> Task:
            task = self.logic.segmentFolder(model, input, out, wait=False, **options)
            task.observe(lambda _, event: warnings.extend(filter(None, [formatBorderlineWarning(event)])))
            return task

        def onDone(caseDirectories: dict[str, str]) -> None:
            self._cohortResults = input, caseDirectories
            replaceItems(self._cases, self._workList.showCohort(caseDirectories))
            lines = [f"{len(caseDirectories)} cases are in {out}. {REVIEW_NOTICE}"]
            if warnings:
                lines += [f"{len(warnings)} are borderline.", *warnings[:MAX_WARNINGS_SHOWN]]
            self.showStatus("\n".join(lines), isError=bool(warnings))

        self.runTask(startTask, onDone)

    def _onLoadCase(self) -> None:
        if self._cases.currentText:
            self._workList.openCase(self._cases.currentText)
        else:
            self.showStatus("Press Segment folder first.", isError=True)

    def _selectResult(self, segmentation: Node) -> None:
        if volume := scene.getReferenceVolume(segmentation):
            self._volume.setCurrentNodeID(volume.GetID())
            views.showVolume(volume)
        self._showResult(segmentation)

    def _loadCase(self, name: str, onLoaded: Callable[[Node], None]) -> None:
        input, caseDirectories = self._cohortResults
        arguments = input, name, caseDirectories[name], self._settings.currentPath
        if not self.task:
            self.runTask(
                lambda: self.logic.loadResult(*arguments, wait=False, show3D=False), lambda nodes: onLoaded(nodes[1])
            )

    def _onComputeDice(self) -> None:
        nodes = self._result.currentNode(), self._reference.currentNode()
        options = {"volume": self._volume.currentNode(), "settings": self._settings.currentPath}
        self.runTask(lambda: self.logic.score(*nodes, wait=False, **options), lambda _: None)

    def _onExport(self) -> None:
        options = self._exportDirectory.currentPath, self._exportFormat.currentText, self._volume.currentNode()
        self.runTask(
            lambda: self.logic.export(self._result.currentNode(), *options, wait=False),
            lambda path: self.showStatus(f"Written to {path}."),
        )

    def _onExportToDatabase(self) -> None:
        options = self._result.currentNode(), self._exportFormat.currentText, self._volume.currentNode()
        self.runTask(
            lambda: self.logic.exportToDatabase(*options, wait=False),
            lambda _: self.showStatus("The contours are in the DICOM database, unapproved."),
        )

    def _onAddToContoured(self) -> None:
        options = self._result.currentNode(), self._project.currentPath, self._volume.currentNode()
        self.runTask(
            lambda: self.logic.addToContoured(*options, wait=False),
            lambda _: self.showStatus("Added. Train again to learn from it."),
        )
