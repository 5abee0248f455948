"""The PCASynthTrain module's panel."""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from pca_synth.events import Event
from pca_synth.settings import DEFAULT_MINUTES, Device, Recipe
from PCASynthLib.form import Form, setText
from PCASynthLib.panel import Panel
from PCASynthLib.summaries import formatValidation
from PCASynthLib.task import Task
from PCASynthTrainLib.loop_section import LoopSection
from PCASynthTrainLib.project_section import ProjectSection


class TrainPanel(Panel):
    def buildSections(self, form: Form) -> None:
        trainingSection = form.addSection("Training")
        self._project = form.addPathEdit(
            "Project", "Project", "The directory of the cases and models. It may be new.", isKept=True
        )
        self._recipe = form.addComboBox(
            "Recipe", "Recipe", "default is recommended; standard does not use the uncontoured scans.", get_args(Recipe)
        )
        self._minutes = form.addSpinBox(
            "Minutes", "Minutes", "The training duration.", (0.1, 100_000), DEFAULT_MINUTES, 1
        )
        self.addTargetSelector(form)
        self._device = form.addComboBox("Device", "Device", "auto uses a GPU if one is available.", get_args(Device))
        self._gpus = form.addSpinBox("Gpus", "GPUs", "How many GPUs train together.", (1, 16), 1)
        self._settings = form.addPathEdit("Settings", "Settings file", "Optional: changes to the recipe.", "*.toml")
        form.addButtonRow(
            (
                "Train",
                "Start training, or fine-tuning if cases were added. It continues if Slicer is closed.",
                self._onTrain,
            ),
            (
                "Resume",
                "Continue this project's last training, with the recipe and time that it had.",
                self._startTraining,
            ),
            (
                "Open report",
                "Write this project's commissioning report, and show it in the browser.",
                lambda: self._onOpenReport(self._project),
            ),
        )
        self._summary = form.addLabel("summary", "Scores on the contoured cases that were held out from training.")
        self._project.currentPathChanged.connect(lambda _: self._attachToTraining(includeFinished=False))
        self._attachedProject, self._lastProjectOnExit = "", self.getLastProject()
        self._lastDice: dict[str, float] = {}
        self.loopSection = LoopSection(self, form, self._project, self._settings, trainingSection)
        self._projectSection = ProjectSection(self, form, self._project, self._getPlacement)
        self._buildStudySection(form)
        self._buildForecastSection(form)

    def _buildStudySection(self, form: Form) -> None:
        form.addSection("Study: what do more cases bring?", collapsed=True)
        self._cohorts = (
            form.addPathEdit("StudyContoured", "Contoured", "The cases that the models' samples are drawn from."),
            form.addPathEdit("StudyTest", "Test", "Other contoured cases, on which every model is scored."),
            form.addPathEdit("StudyFolder", "Study", "A directory for the results. Running there again resumes."),
            form.addPathEdit("StudyPopulation", "Uncontoured", "Optional: scans without contours."),
        )
        self._grid = {
            "sizes": form.addLineEdit(
                "Sizes", "Sizes", "Numbers of contoured cases, such as 5,10,20. Empty: all, halved four times."
            ),
            "recipes": form.addLineEdit("Recipes", "Recipes", "Separated by commas. Empty: the recipe above."),
            "synthetic": form.addLineEdit(
                "Synthetic", "Synthetic cases", "Optional: numbers of them, such as 300,2000."
            ),
            "structures": form.addLineEdit("StudyStructures", "Structures", "Separated by commas. Empty: all."),
        }
        self._repeats = form.addSpinBox(
            "Repeats", "Repeats", "Each repeat samples different cases and seeds.", (1, 100), 1
        )
        form.addButtonRow(
            ("Estimate", "Estimate the study's duration.", lambda: self._onRunStudy(dryRun=True)),
            (
                "Run study",
                "Each model gets the minutes above. It continues if Slicer is closed.",
                lambda: self._onRunStudy(dryRun=False),
            ),
            ("Open study report", "Open the report in the browser.", lambda: self._onOpenReport(self._cohorts[2])),
        )
        self._studyNotes = form.addLabel("studyNotes", "The study's expected duration, and the model in progress.")

    def _buildForecastSection(self, form: Form) -> None:
        form.addSection("Forecast", collapsed=True)
        self._table = form.addPathEdit(
            "ForecastSource", "Table", "A study's study.csv, or a table of your own.", "*.csv"
        )
        self._forecastDirectory = form.addPathEdit("ForecastFolder", "Forecast", "A directory for the results.")
        self._forecastRecipe = form.addLineEdit(
            "ForecastRecipe", "Recipe", "The recipe to forecast, if the study has several."
        )
        self._at = form.addLineEdit(
            "At", "At", "Numbers of cases, such as 400,800. Empty: 2, 4 and 8 times the largest."
        )
        self._target = form.addSpinBox("Target", "Target Dice", "The required Dice; 0 for no target.", (0, 1), 0.8, 2)
        form.addButtonRow(
            ("Run forecast", "Fit and plot each structure's learning curve.", self._onRunForecast),
            (
                "Open forecast report",
                "Open the report in the browser.",
                lambda: self._onOpenReport(self._forecastDirectory),
            ),
        )
        form.addTableView("ForecastTable", "How many contoured cases each structure needs.")

    def _onRunStudy(self, dryRun: bool) -> None:
        paths = [edit.currentPath for edit in self._cohorts]
        options = {name: edit.text or None for name, edit in self._grid.items()}
        options |= {"recipes": options["recipes"] or self._recipe.currentText, "repeats": int(self._repeats.value)}
        options |= {
            "settings": self._settings.currentPath,
            "minutes": self._minutes.value,
            "device": self._device.currentText,
            "on": self.targetSelector.currentText,
        }
        notes: list[str] = []

        def showNote(_: Task, event: Event | None) -> None:
            if event and event.kind == "note" and event.message.startswith(("The study", "Model ")):
                notes[1:] = [event.message]
                setText(self._studyNotes, "\n".join(notes))

        def startTask() -> Task:
            task = self.logic.study(*paths, wait=False, dry_run=dryRun, gpus=int(self._gpus.value), **options)
            task.observe(showNote)
            return task

        def onDone(result: dict[str, Any]) -> None:
            if result["report"]:
                self._table.currentPath = str(Path(result["report"]).with_name("study.csv"))

        self.runTask(startTask, onDone)

    def _onRunForecast(self) -> None:
        paths = self._table.currentPath, self._forecastDirectory.currentPath
        options = self._at.text, self._target.value or None, self._forecastRecipe.text.strip() or None
        self.runTask(lambda: self.logic.forecast(*paths, *options, wait=False), lambda _: None)

    def _onOpenReport(self, directoryEdit: Any) -> None:
        self.runTask(
            lambda: self.logic.openReport(directoryEdit.currentPath, wait=False),
            lambda path: self.showStatus(f"Opened {path}."),
        )

    def enter(self) -> None:
        super().enter()
        # A project that was learnt in another module since the last visit is the one to train.
        isWorking = self.task or (self.loopSection.loop and self.loopSection.loop.current)
        if not self._project.currentPath or (self.getLastProject() != self._lastProjectOnExit and not isWorking):
            self._project.currentPath = self.getLastProject()
        self._attachToTraining(includeFinished=True)

    def exit(self) -> None:
        self._lastProjectOnExit = self.getLastProject()
        self.loopSection.releaseViews()

    def cleanup(self) -> None:
        super().cleanup()
        self.loopSection.cleanup()

    def _attachToTraining(self, includeFinished: bool) -> None:
        project = self._project.currentPath
        if self.task or not project or not self.logic.engine.python:
            return
        if self.logic.isTraining(project) or (
            includeFinished and project != self._attachedProject and self.logic.hasTrainingJob(project)
        ):
            self._runTrainingTask(lambda: self.logic.follow(project, wait=False))

    def _onTrain(self) -> None:
        options = {"minutes": self._minutes.value, "recipe": self._recipe.currentText, "gpus": int(self._gpus.value)}
        self._startTraining(settings=self._settings.currentPath, **options)

    def _getPlacement(self) -> dict[str, str]:
        return {"device": self._device.currentText, "on": self.targetSelector.currentText}

    def _startTraining(self, **overrides: Any) -> None:
        placement = self._getPlacement()
        self._runTrainingTask(lambda: self.logic.train(self._project.currentPath, wait=False, **placement, **overrides))

    def _runTrainingTask(self, startTask: Callable[[], Task]) -> None:
        def startAndObserve() -> Task:
            task = startTask()
            self._attachedProject = self._project.currentPath
            self.saveLastProject(self._attachedProject)
            task.observe(self._onTrainingEvent)
            return task

        self._notes: list[str] = []
        setText(self._summary, "")
        self.runTask(startAndObserve, self._onTrained)

    def _onTrainingEvent(self, _: Task, event: Event | None) -> None:
        if event and event.kind == "note":
            self._notes.append(event.message)
            setText(self._summary, "\n".join(self._notes))
        elif event and (event.kind, event.message) == ("metric", "Training"):
            dice = event.data["validation_dice"]
            scores = "Step {step}: loss {loss:.3f}".format(**event.data)
            scores += "" if dice is None else f", validation Dice on patches {dice:.3f}"
            setText(self._summary, "\n".join([*self._notes, scores]))

    def _onTrained(self, result: dict[str, Any]) -> None:
        dice, earlier = fmean(result["validation"]["dice"].values()), self._lastDice.get(self._attachedProject)
        change = "" if earlier is None else f"\nMean {dice:.2f}; the model before had {earlier:.2f}."
        self._lastDice[self._attachedProject] = dice
        setText(self._summary, formatValidation(result["validation"]) + change)
        message = f"Trained for {result['steps']} steps."
        # A job that an earlier version of the engine finished has no `is_current`.
        if result.get("is_current", True):
            self.showStatus(f"{message} Use {result['model']} in PCASynthSegment.")
        else:
            # The engine's warning, which follows, has the cause and the new model's path.
            self.showStatus(f"{message} PCASynthSegment still offers the earlier model.", isError=True)
