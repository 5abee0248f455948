"""The PCASynthTrain module's logic."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pca_synth.events import Event
from pca_synth.operations.base import PathLike
from pca_synth.operations.cohorts import Inspect
from pca_synth.operations.projects import RemoveCase, Train
from pca_synth.operations.studies import CrossValidateProject
from pca_synth.text import format_cell
from PCASynthLib import scene, views
from PCASynthLib.arguments import requirePath
from PCASynthLib.logic import Settings
from PCASynthLib.process import EngineError, Process
from PCASynthLib.task import Steps, Task, launchTask
from PCASynthTrainLib.loop import ContouringLoop
from PCASynthTrainLib.studies import StudyLogic, getJobDirectory


class TrainLogic(StudyLogic):
    def train(
        self,
        project: PathLike,
        minutes: float | None = None,
        steps: int | None = None,
        recipe: str | None = None,
        device: str = "auto",
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Train in a process that persists after Slicer exits. Returns the engine's `train` result as a dictionary.

        Omitted arguments keep the project's last values, so `train(project)` resumes after a cancel.
        """
        projectDirectory = _requireProject(project)
        if self.isTraining(projectDirectory):
            raise EngineError(f"{projectDirectory} is already training. Follow that run, or cancel it.", 2)
        operation = Train(project, minutes=minutes, steps=steps, recipe=recipe, device=device, **options)
        return self._monitorTraining(self.engine.start(getJobDirectory(project), operation), wait)

    def createLoop(
        self, scans: PathLike, project: PathLike, structures: Sequence[str] = (), settings: Settings = None
    ) -> ContouringLoop:
        """The contouring loop on the directory `scans`. Each case opens with a segment for each of `structures`."""
        if settings and not isinstance(settings, Mapping):
            settings = requirePath(settings)
        return ContouringLoop(self.engine, scans, project, list(structures), settings or None)

    def listProject(self, project: PathLike, wait: bool = True) -> Any:
        """The project's `cases` and `models`, in a dictionary, as the engine's `inspect` gives them."""
        return launchTask(self._listProject(_requireProject(project)), wait)

    def removeCase(self, project: PathLike, case: str, wait: bool = True) -> Any:
        """Take out the case with this name or ID. Returns the result of `listProject`."""

        def removeAndList() -> Steps:
            yield from self.engine.call(RemoveCase(project, case))
            return (yield from self._listProject(_requireProject(project)))

        return launchTask(removeAndList(), wait)

    def validate(self, project: PathLike, *, wait: bool = True, **options: Any) -> Any:
        """Cross-validate. Returns the engine's result as a dictionary, with each structure's `intervals`."""

        def validateAndShow() -> Steps:
            result = yield from self.engine.call(operation)
            table = self._getOrCreateTable("ValidationTable", "PCASynth validation")
            rows = [list(map(format_cell, interval.values())) for interval in result["intervals"]]
            scene.fillTable(table, ["Structure", "Patients", "Dice", "95% low", "95% high"], rows)
            return result

        operation = CrossValidateProject(_requireProject(project), **options)
        return launchTask(validateAndShow(), wait)

    def _listProject(self, project: Path) -> Steps:
        listing = yield from self.engine.call(Inspect(project))
        rows = [
            [
                model["id"] + " (current)" * (model["id"] == listing["current_model_id"]),
                sum(case["role"] == "contoured" for case in model["case_revisions"] or ()) or None,
                format_cell(fmean(dice.values())) if (dice := (model["validation"] or {}).get("dice")) else None,
                model["initial_model_id"],
            ]
            for model in reversed(listing["models"])
        ]
        columns = ["Model", "Contoured cases", "Validation Dice", "Fine-tuned from"]
        scene.fillTable(self._getOrCreateTable("ModelTable", "PCASynth models"), columns, rows)
        return listing

    def isTraining(self, project: PathLike) -> bool:
        return Process.findRunning(getJobDirectory(project)) is not None

    def hasTrainingJob(self, project: PathLike) -> bool:
        """Whether `project` has a running or finished training job for `follow` to attach to."""
        return getJobDirectory(project).events.is_file()

    def follow(self, project: PathLike, wait: bool = True) -> Any:
        """Attach to the project's last training job, from any Slicer instance. Returns the result of `train`."""
        if not self.hasTrainingJob(project):
            raise EngineError(f"No training has been started in {project} from Slicer.", 2)
        return self._monitorTraining(Process(getJobDirectory(project)), wait)

    @property
    def chart(self) -> scene.Node | None:
        """The plot of the loss and the validation Dice."""
        return self.getParameterNode().GetNodeReference("TrainingChart")

    def _monitorTraining(self, process: Process, wait: bool) -> Any:
        def awaitProcess() -> Steps:
            return (yield process)

        rows: list[list[float]] = []

        def recordMetrics(_: Task, event: Event | None) -> None:
            if event and (event.kind, event.message) == ("metric", "Training"):
                dice = event.data["validation_dice"]
                rows.append([event.data["seconds"] / 60, event.data["loss"], math.nan if dice is None else dice])
                self._updateChart(rows)

        task = Task(awaitProcess(), isPersistent=True)
        # Advance to the first yield, so that an immediate `cancel` reaches the process.
        task.poll()
        task.observe(recordMetrics)
        return task.wait() if wait else task

    def _updateChart(self, rows: list[list[float]]) -> None:
        table = self._getOrCreateTable("TrainingTable", "PCASynth training")
        scene.fillTable(table, ["Minutes", "Loss", "Validation Dice"], rows)
        isNew = not self.chart
        if isNew:
            self.getParameterNode().SetNodeReferenceID(
                "TrainingChart", scene.createLineChart(table, "Training", "").GetID()
            )
        if isNew or len(rows) == 1:
            views.showChart(self.chart)


def _requireProject(project: PathLike) -> Path:
    directory = requirePath(project)
    if not (directory / "project.json").is_file():
        raise EngineError(f"{directory} is not a project. Accept a case, or learn in the PCASynth module, first.", 2)
    return directory
