"""The panels' base class: engine set-up, a parameter node, and one task at a time with its progress."""

import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Any, get_args

import qt
import slicer
import vtk
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleWidget
from slicer.util import VTKObservationMixin

from pca_synth.events import Event
from pca_synth.host_paths import get_data_directory
from pca_synth.settings import Target
from PCASynthLib.form import Form, createButton, createPlainLabel, setText
from PCASynthLib.logic import EngineLogic
from PCASynthLib.process import EngineError
from PCASynthLib.task import Task

PROJECT_SETTING = "PCASynth/LastProject"
MAX_WARNINGS_SHOWN, MAX_LOG_LINES = 4, 2000
STATUS_MILLISECONDS = 10_000


class Panel(ScriptedLoadableModuleWidget, VTKObservationMixin):
    logicClass: Callable[[], EngineLogic]

    def __init__(self, parent: Any = None) -> None:
        VTKObservationMixin.__init__(self)
        self.task: Task | None = None
        ScriptedLoadableModuleWidget.__init__(self, parent)

    def buildSections(self, form: Form) -> None:
        """Add the module's own sections."""
        raise NotImplementedError

    def setup(self) -> None:
        ScriptedLoadableModuleWidget.setup(self)
        self.logic: Any = type(self).logicClass()
        self.form = Form(self.layout, self.logic.getParameterNode)
        self._buildStatusBar()
        self._buildEngineSection(self.form)
        self.buildSections(self.form)
        self.form.addSection("Log", collapsed=True)
        self._log = self.form.addWidget("log", None, "What the engine has reported.", qt.QPlainTextEdit())
        self._log.readOnly, self._log.maximumBlockCount = True, MAX_LOG_LINES
        self.layout.addStretch(1)
        for event in (slicer.mrmlScene.EndCloseEvent, slicer.mrmlScene.EndImportEvent):
            self.addObserver(slicer.mrmlScene, event, self._observeParameterNode)
        self._observeParameterNode()
        self._updateEngineStatus()

    def enter(self) -> None:
        self._updateEngineStatus()

    def cleanup(self) -> None:
        self.removeObservers()
        if self.task:
            self.task.stopMonitoring()

    def _observeParameterNode(self, *_: object) -> None:
        self.removeObservers(self._onParametersChanged)
        node = self.logic.getParameterNode()
        for event in (vtk.vtkCommand.ModifiedEvent, node.ReferenceAddedEvent, node.ReferenceModifiedEvent):
            self.addObserver(node, event, self._onParametersChanged)
        self.form.loadParameters()

    def _onParametersChanged(self, *_: object) -> None:
        if not slicer.mrmlScene.IsBatchProcessing():
            self.form.loadParameters()

    def getLastProject(self) -> str:
        """The project that any of the modules last worked on; it persists across Slicer sessions."""
        return str(qt.QSettings().value(PROJECT_SETTING, "") or "")

    def saveLastProject(self, project: str) -> None:
        qt.QSettings().setValue(PROJECT_SETTING, project)

    def _buildEngineSection(self, form: Form) -> None:
        self._engineSection = form.addSection("Engine", collapsed=bool(self.logic.engine.python))
        self._engineLabel = form.addLabel(
            "engineStatus", "The engine runs in a separate Python environment, not Slicer's."
        )
        self._wheelsEdit = form.addPathEdit(
            "Wheels", "Offline wheels", "Optional: install from this wheel directory, offline."
        )
        self._mirrorEdit = form.addLineEdit("Mirror", "Package mirror", "Optional: the URL of your site's PyPI mirror.")
        self._pythonEdit = form.addPathEdit(
            "Python", "Existing Python", "Optional: a Python that has the engine's libraries.", "*"
        )
        form.addButtonRow(
            ("Install engine", "Download the engine's libraries into a private environment.", self._onInstallEngine),
            ("Use existing", "Check the Python above, and run the engine in it.", self._onUseExisting),
        )
        form.addButtonRow(
            (
                "Check set-up",
                "Check the engine, GPU, containers and disk, and list each problem's remedy.",
                self._onCheckSetup,
            ),
            (
                "Build image",
                "Build the engine's image for the container engine chosen under Run on.",
                self._onBuildImage,
            ),
        )

    def addTargetSelector(self, form: Form) -> None:
        toolTip = "auto is this computer, or a container if only that can use the GPU."
        self.targetSelector = form.addComboBox("On", "Run on", toolTip, get_args(Target))

    def _onCheckSetup(self) -> None:
        def onDone(checks: list[dict[str, str]]) -> None:
            lines = ["{name} ({status}): {finding} {remedy}".format(**check) for check in checks]
            self.showStatus("\n".join(lines), isError=any(check["status"] == "problem" for check in checks))

        self.runTask(lambda: self.logic.engine.doctor(self.getLastProject(), wait=False), onDone)

    def _onBuildImage(self) -> None:
        on = self.targetSelector.currentText if self.targetSelector.currentText not in ("local", "slurm") else "auto"
        if slicer.util.confirmOkCancelDisplay("Build the engine's container image? It takes up to 8 GB.", "PCASynth"):
            self.runTask(
                lambda: self.logic.engine.buildImage(on, self._wheelsEdit.currentPath, wait=False),
                lambda name: self.showStatus(f"Built {name}."),
            )

    def _updateEngineStatus(self, description: dict[str, Any] | None = None) -> None:
        python = self.logic.engine.python
        text = f"The engine runs in {python}." if python else "The engine is not set up yet. Press Install engine."
        if description:
            text += f" It has torch {description['torch']} and {', '.join(description['gpus']) or 'no GPU'}."
        setText(self._engineLabel, text)

    def _onInstallEngine(self, onInstalled: Callable[[], None] | None = None) -> None:
        wheels, mirror = self._wheelsEdit.currentPath, self._mirrorEdit.text.strip()
        origin = (
            f"from {wheels or mirror}"
            if wheels or mirror
            else "from the internet (about 0.5 GB, or 3 GB with an NVIDIA GPU)"
        )
        question = (
            f"Install Python, PyTorch and the engine's other libraries {origin} into {get_data_directory()}? "
            "Slicer itself is not changed, and no patient data leaves this computer."
        )

        def onDone(description: dict[str, Any]) -> None:
            self._updateEngineStatus(description)
            if onInstalled:
                onInstalled()

        if slicer.util.confirmOkCancelDisplay(question, "PCASynth"):
            self.runTask(
                lambda: self.logic.engine.install(wheels, wait=False, mirror=mirror), onDone, needsEngine=False
            )

    def _onUseExisting(self) -> None:
        self.runTask(
            lambda: self.logic.engine.useExisting(self._pythonEdit.currentPath, wait=False),
            self._updateEngineStatus,
            False,
        )

    def _buildStatusBar(self) -> None:
        self._progressBar, self._statusLabel = qt.QProgressBar(), createPlainLabel()
        self._progressBar.objectName, self._statusLabel.objectName = "progress", "status"
        self._cancelButton = createButton(
            "Cancel", "Cancel the running task. Completed results are kept.", self._onCancel
        )
        row = qt.QHBoxLayout()
        row.addWidget(self._progressBar)
        row.addWidget(self._cancelButton)
        self.layout.addLayout(row)
        self.layout.addWidget(self._statusLabel)
        self._setBusy(False)
        self.showStatus("")

    def showStatus(self, text: str, isError: bool = False) -> None:
        setText(self._statusLabel, text)
        self._statusLabel.styleSheet = "color: #d9480f; font-weight: bold;" if isError else ""
        # The label scrolls out of view with the top of the panel.
        slicer.util.showStatusMessage(text.partition("\n")[0], STATUS_MILLISECONDS)
        if isError and self._statusLabel.visible and (window := slicer.util.mainWindow()):
            window.findChild("qSlicerModulePanel").findChild("QScrollArea").ensureVisible(0, 0)

    def runTask(self, startTask: Callable[[], Task], onDone: Callable[[Any], None], needsEngine: bool = True) -> None:
        """Start and monitor a task; pass its result to `onDone`. If the engine is missing, offer to install it."""
        if needsEngine and not self.logic.engine.python:
            self._onInstallEngine(onInstalled=lambda: self.runTask(startTask, onDone))
            return
        try:
            self.task = startTask()
        except EngineError as error:
            self.showStatus(str(error), isError=True)
            return
        self.showStatus("Starting...")
        self._progressBar.setRange(0, 0)
        self._setBusy(True)
        self.task.observe(lambda task, event: self._onTaskEvent(event) if event else self._onTaskEnded(task, onDone))

    def _onCancel(self) -> None:
        if self.task:
            self.task.cancel()
            self._cancelButton.enabled = False

    def _setBusy(self, isBusy: bool) -> None:
        self._progressBar.visible = self._cancelButton.visible = self._cancelButton.enabled = isBusy
        for widget in self.form.buttons:
            widget.enabled = not isBusy

    def _onTaskEvent(self, event: Event) -> None:
        if event.kind == "progress":
            fraction, secondsLeft = event.data["fraction"], event.data["seconds_left"]
            self._progressBar.setRange(0, 0 if fraction is None else 1000)
            self._progressBar.value = round(1000 * (fraction or 0))
            detail = f"{timedelta(seconds=round(secondsLeft))} left" if secondsLeft else event.data.get("detail")
            self.showStatus(f"{event.message}: {detail}" if detail else f"{event.message}...")
        elif event.kind in ("note", "warning", "error", "artefact"):
            self._log.appendPlainText(
                f"{event.kind.capitalize()}: {event.message} {event.data.get('path', '')}".strip()
            )

    def _onTaskEnded(self, task: Task, onDone: Callable[[Any], None]) -> None:
        self.task = None
        self._setBusy(False)
        if task.error:
            self.showStatus(str(task.error), isError=True)
        elif task.state == "done":
            self.showStatus("Done.")
            try:
                onDone(task.result)
            except Exception as error:
                logging.exception("PCASynth failed")
                self.showStatus(f"The work is done, but could not be shown: {error}", isError=True)
            omittedCount = len(task.warnings) - MAX_WARNINGS_SHOWN
            warnings = task.warnings[:MAX_WARNINGS_SHOWN] + [f"{omittedCount} more warnings are under Log."] * (
                omittedCount > 0
            )
            setText(self._statusLabel, "\n".join([self._statusLabel.text, *warnings]))
        else:
            self.showStatus("Cancelled. Finished work is kept.")
