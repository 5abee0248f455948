"""Studies, forecasts and reports."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pca_synth.jobs import JobDirectory
from pca_synth.operations.base import PathLike
from pca_synth.operations.projects import MakeReport
from pca_synth.operations.studies import Forecast, Study
from pca_synth.text import format_cell, to_spreadsheet_text
from PCASynthLib import scene, views
from PCASynthLib.arguments import requireOutputOutsideCohorts, requirePath, resolvePaths
from PCASynthLib.logic import EngineLogic
from PCASynthLib.process import EngineError, Process
from PCASynthLib.task import Steps, Task, launchTask

Counts = str | Sequence[int] | None
# In the project or study, so that any later Slicer instance can reattach to the job.
JOB_DIRECTORY_NAME = ".job"
FIT_COLUMNS = {
    "Structure": "structure",
    "Cases for the target": "cases_for_target",
    "Cases for 95% of the plateau": "cases_for_95_percent",
    "Plateau": "a",
    "R²": "r2",
    "RMSE": "rmse",
}


def getJobDirectory(directory: PathLike) -> JobDirectory:
    return JobDirectory(requirePath(directory) / JOB_DIRECTORY_NAME)


class StudyLogic(EngineLogic):
    def study(
        self,
        contoured: PathLike,
        test: PathLike,
        out: PathLike,
        population: PathLike | None = None,
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Run the engine's `study` in a process that persists after Slicer exits.

        Returns `models`, `expected_seconds`, `rows` and `report` in a dictionary, and fills `studyChart`.
        If that study is still running, the task attaches to it instead.
        """
        contoured, test = requirePath(contoured, "the contoured cases"), requirePath(test, "the test cases")
        operation = resolvePaths(Study(contoured, test=test, out=out, population=population, **options))
        if operation.dry_run:
            return launchTask(self.engine.call(operation), wait)
        requireOutputOutsideCohorts(operation)
        job = getJobDirectory(out)
        task = Task(
            self._monitorStudy(Process.findRunning(job) or self.engine.start(job, operation)), isPersistent=True
        )
        # Advance to the first yield, so that an immediate `cancel` reaches the process.
        task.poll()
        return task.wait() if wait else task

    def forecast(
        self,
        table: PathLike,
        out: PathLike,
        at: Counts = None,
        target: float | None = None,
        recipe: str | None = None,
        wait: bool = True,
    ) -> Any:
        """From a study's directory or a table. Returns the engine's `forecast` result as a dictionary.

        Fills `forecastChart`, and the table of the cases that each structure needs.
        """
        return launchTask(self._runForecast(Forecast(table, out, at=at, target=target, recipe=recipe)), wait)

    def openReport(self, folder: PathLike, wait: bool = True) -> Any:
        """Show the report of a project, study or forecast in the browser, and return its path."""
        return launchTask(self._openReport(requirePath(folder, "a project, study or forecast")), wait)

    @property
    def studyChart(self) -> scene.Node | None:
        return self.getParameterNode().GetNodeReference("StudyChart")

    @property
    def forecastChart(self) -> scene.Node | None:
        return self.getParameterNode().GetNodeReference("ForecastChart")

    def _monitorStudy(self, process: Process) -> Steps:
        result = yield process
        dice: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in result["rows"]:
            synthetic = f", {row['synthetic_cases']} synthetic" if row["synthetic_cases"] else ""
            dice[row["recipe"] + synthetic][row["training_size"]].append(row["dice"])
        lines = {name: {size: fmean(values) for size, values in sizes.items()} for name, sizes in dice.items()}
        for series in self._replaceChart("StudyChart", "Study", lines):
            series.SetMarkerStyle(series.MarkerStyleCircle)
        return result

    def _runForecast(self, operation: Forecast) -> Steps:
        result = yield from self.engine.call(operation)
        columns = {heading: key for heading, key in FIT_COLUMNS.items() if operation.target or "target" not in key}
        rows = [[format_cell(fit[key]) for key in columns.values()] for fit in result["fits"]]
        scene.fillTable(self._getOrCreateTable("ForecastTable", "PCASynth forecast"), list(columns), rows)
        lines: dict[str, dict[int, float]] = defaultdict(dict)
        for point in result["band"]:
            for suffix, key in (("", "dice"), (", low", "low"), (", high", "high")):
                lines[point["structure"] + suffix][point["training_size"]] = point[key]
        series = self._replaceChart("ForecastChart", "Forecast, with 95% intervals", lines)
        for curve, *limits in zip(series[::3], series[1::3], series[2::3], strict=False):
            for limit in limits:
                limit.SetColor(curve.GetColor())
                limit.SetLineStyle(limit.LineStyleDot)
        return result

    def _replaceChart(self, role: str, title: str, lines: dict[str, dict[int, float]]) -> list[scene.Node]:
        """Replace the chart referenced as `role`, and return its series nodes."""
        parameters, sizes = self.getParameterNode(), sorted({size for line in lines.values() for size in line})
        if previousChart := parameters.GetNodeReference(role):
            scene.removeChart(previousChart)
        if not lines:
            return []
        rows = [[size, *(line.get(size, math.nan) for line in lines.values())] for size in sizes]
        table = scene.addNode("vtkMRMLTableNode", f"PCASynth {title}")
        headings = ["Contoured cases", *map(to_spreadsheet_text, lines)]
        chart = scene.createLineChart(scene.fillTable(table, headings, rows), title, "Dice")
        parameters.SetNodeReferenceID(role, chart.GetID())
        views.showChart(chart)
        return [chart.GetNthPlotSeriesNode(index) for index in range(len(lines))]

    def _openReport(self, directory: Path) -> Steps:
        path = directory / "report.html"
        if (directory / "project.json").is_file():
            yield from self.engine.call(MakeReport(directory))
        if not path.is_file():
            raise EngineError(f"{directory} holds no report. Finish a training, a study or a forecast there first.", 2)
        return (yield from self._openPage(path))
