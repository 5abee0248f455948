"""The PCASynth module's logic: cohorts, registrations, shape models and synthetic cases."""

import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pca_synth.host_paths import get_data_directory
from pca_synth.operations.base import PathLike
from pca_synth.operations.cohorts import Inspect
from pca_synth.operations.projects import AddCases, Learn, Synthesize
from pca_synth.operations.registration import PropagateContours
from pca_synth.operations.slicer_bridge import (
    DescribeProject,
    MakePhantoms,
    UnpackCase,
    UnpackModes,
    UnpackRegistration,
)
from pca_synth.settings import CROPPED_SEG_NRRD
from PCASynthLib import database, scene, views
from PCASynthLib.arguments import requireOutputOutsideCohorts, requirePath, resolvePaths
from PCASynthLib.engine import createScratchDirectory
from PCASynthLib.logic import EngineLogic, Settings
from PCASynthLib.modes import ModeView
from PCASynthLib.process import EngineError
from PCASynthLib.results import loadReview
from PCASynthLib.scene import Node
from PCASynthLib.task import Steps, createProgressEvent, launchTask

Cohort = PathLike | Sequence[Any] | None
"""A directory, or a list of directories, volume nodes and (volume, segmentation) pairs."""
SceneCase = Sequence[Node]
"""(volume,) or (volume, segmentation)."""

MAX_CASES_IN_SCENE = 20
MAX_MODES_PLOTTED = 60


class ShapeLogic(EngineLogic):
    def makeSampleData(self, folder: PathLike | None = None, small: bool = False, wait: bool = True) -> Any:
        """Generate phantom cohorts, coarser if `small`. Returns the contoured, population and test directories."""
        return launchTask(self.engine.call(MakePhantoms(folder or get_data_directory() / "phantom", small)), wait)

    def loadCase(self, input: PathLike, name: str, settings: Settings = None, wait: bool = True) -> Any:
        """Load one case of a cohort's directory. Returns its volume and its segmentation (None if uncontoured)."""
        return launchTask(self._loadCase(requirePath(input, "a directory"), name, settings), wait)

    def inspect(
        self, contoured: Cohort, population: Cohort = None, settings: Settings = None, wait: bool = True
    ) -> Any:
        """Returns a table node of cases, volumes and problems, and the names of the contoured structures."""
        return launchTask(self._inspectCohorts(contoured, population, settings), wait)

    def learn(
        self,
        contoured: Cohort,
        population: Cohort,
        project: PathLike,
        structures: Sequence[str] | None = None,
        recipe: str | None = None,
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Learn shape models in the directory `project`. Returns the result of `describeProject`.

        Nodes are added to the project's case store, where they stay for later calls.
        """
        (contouredPaths, contouredNodes), (populationPaths, populationNodes) = map(
            _splitCohort, (contoured, population)
        )
        operation = resolvePaths(
            Learn(
                contouredPaths, populationPaths, requirePath(project), structures=structures, recipe=recipe, **options
            )
        )
        requireOutputOutsideCohorts(operation)
        sceneCases = {"contoured": contouredNodes, "population": populationNodes}
        return launchTask(self._learnShapeModels(operation, sceneCases), wait)

    def describeProject(self, project: PathLike, wait: bool = True) -> Any:
        """A dictionary of the project's `structures`, its `templates` with shape models, and its registered `pairs`."""
        return launchTask(self.engine.call(DescribeProject(project)), wait)

    def reviewRegistration(self, project: PathLike, template: str, scan: str, wait: bool = True) -> Any:
        """Returns a dictionary of nodes: `template`, `contours`, `scan`, `warped` and the grid `transform`."""
        return launchTask(self._reviewRegistration(project, template, scan), wait)

    def plotVariance(self, project: PathLike, wait: bool = True) -> Any:
        """Returns a chart node of the variance that each template's modes explain."""
        return launchTask(self._plotVariance(project), wait)

    def showModes(self, project: PathLike, template: str, wait: bool = True) -> Any:
        """Load a template under its shape model. Returns a `ModeView`, whose `move` deforms it."""
        return launchTask(self._showModes(project, template), wait)

    def synthesize(
        self,
        project: PathLike,
        count: int,
        out: PathLike | None = None,
        seed: int = 0,
        format: str = "nifti",
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Returns each case's directory in `out` by name or, without `out`, a list of (volume, segmentation) nodes."""
        if out:
            operation = Synthesize(project, count, out, seed=seed, format=format, **options)
            return launchTask(self.engine.call(operation), wait)
        if count > MAX_CASES_IN_SCENE:
            raise EngineError(
                f"count is {count}; the scene's limit is {MAX_CASES_IN_SCENE}. Write to a directory instead.", 2
            )
        return launchTask(self._synthesizeIntoScene(project, count, seed), wait)

    def propagate(
        self,
        planningVolume: Node,
        planningContours: Node,
        volume: Node,
        reports: PathLike | None = None,
        *,
        wait: bool = True,
        **options: Any,
    ) -> Any:
        """Carry contours to the same patient's `volume`.

        Returns its `segmentation`, the `transform` that deforms the planning scan onto it, and the path of the
        `report`, in a dictionary. The report is written to the directory `reports`.
        """
        if not (planningVolume and planningContours and volume):
            raise EngineError("Choose the planning scan, its contours and the new scan first.", 2)
        if (scene.getReferenceVolume(planningContours) or planningVolume) is not planningVolume:
            raise EngineError(f"{planningContours.GetName()} was drawn on another volume than the planning scan.", 2)
        if len({scene.getPatientItem(node) for node in (planningVolume, volume)} - {0}) > 1:
            raise EngineError("The two scans belong to different patients in Slicer's Data module.", 2)
        directory = requirePath(reports or getReportDirectory())
        options["format"] = CROPPED_SEG_NRRD
        return launchTask(self._propagateContours(planningVolume, planningContours, volume, directory, options), wait)

    def listDatabaseSeries(self, wait: bool = True) -> Any:
        """The CT and MR series in Slicer's DICOM database, each with a `uid` and a `label`."""

        def listSeries() -> Steps:
            yield None
            return database.listSeries()

        return launchTask(listSeries(), wait)

    def copyDatabaseSeries(
        self, series: Sequence[database.DatabaseSeries], folder: PathLike, role: str, wait: bool = True
    ) -> Any:
        """Copy `series` into the cohort `folder/role`, and return that. A "population" gets no contours."""
        if not series:
            raise EngineError("List the series, and select some, first.", 2)
        directory = requirePath(folder, "a directory for the copies") / role
        return launchTask(database.copySeries(series, directory, withContours=role != "population"), wait)

    def _propagateContours(
        self, planningVolume: Node, planningContours: Node, volume: Node, reports: Path, options: dict[str, Any]
    ) -> Steps:
        volume = yield from self._rereadIfDistorted(volume)
        with createScratchDirectory() as directory:
            planning = yield from _exportCases([(planningVolume, planningContours)], directory / "planning")
            later = yield from _exportCases([(volume,)], directory / "later")
            results = yield from self.engine.call(PropagateContours(planning, later, directory / "out", **options))
            if not volume.GetScene():
                raise EngineError("The volume was removed while its contours were being made.")
            (path,) = (result := Path(*results.values())).glob("*.seg.nrrd")
            segmentation = scene.createSegmentation(f"{volume.GetName()} propagated", volume, path)
            loadReview(result, segmentation, self._getOrCreateTable("ReviewTable", "PCASynth propagation"))
            scene.markGenerated(segmentation)
            yield createProgressEvent("Loading the transform")
            transform = scene.loadTransform(result / "field.nrrd", f"{planningVolume.GetName()} to {volume.GetName()}")
            reports.mkdir(mode=0o700, parents=True, exist_ok=True)
            report = shutil.copyfile(result / "report.html", reports / f"{result.name} {time.time_ns()}.html")
        scene.placeBeside(transform, volume)
        yield None
        views.showVolume(volume, segmentation)
        return {"segmentation": segmentation, "transform": transform, "report": str(report)}

    def _loadCase(self, input: Path, name: str, settings: Settings) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            files = yield from self.engine.call(UnpackCase(input, name, scratchDirectory, settings=settings))
            volume, segmentation = scene.loadCase(files, name)
        views.showVolume(volume, segmentation)
        return volume, segmentation

    def _inspectCohorts(self, contoured: Cohort, population: Cohort, settings: Settings) -> Steps:
        rows: list[tuple[str, dict[str, Any], str]] = []
        structures: list[str] = []
        with createScratchDirectory() as scratchDirectory:
            for role, cohort in (("contoured", contoured), ("population", population)):
                paths, nodes = _splitCohort(cohort)
                if nodes:
                    paths.append((yield from _exportCases(nodes, scratchDirectory / role)))
                if paths:
                    report = yield from self.engine.call(Inspect(paths, settings=settings))
                    structures = report["structures"] if role == "contoured" else structures
                    for case in report["cases"]:
                        problems = [
                            problem["message"] for problem in report["problems"] if problem["case"] == case["name"]
                        ]
                        rows.append((role, case, " ".join(problems).replace(case["path"] + ": ", "")))
        if not rows:
            raise EngineError("Choose a directory, or add volumes from the scene, first.", status=2)
        table = scene.fillTable(
            self._getOrCreateTable("CohortTable", "PCASynth cohort"),
            ["Case", "Cohort", "Problems", *(f"{name}, ml" for name in structures)],
            [
                [case["name"], role, problems, *(_roundVolume(case["volumes_ml"].get(name)) for name in structures)]
                for role, case, problems in sorted(rows, key=lambda row: not row[2])
            ],
        )
        return table, structures

    def _learnShapeModels(self, operation: Learn, sceneCases: dict[str, list[SceneCase]]) -> Steps:
        for role, nodes in sceneCases.items():
            if nodes:
                with createScratchDirectory() as scratchDirectory:
                    cases = yield from _exportCases(nodes, scratchDirectory / "scene")
                    yield from self.engine.call(
                        AddCases(operation.out, cases, role, modality=operation.modality, settings=operation.settings)
                    )
        yield from self.engine.call(operation)
        return (yield from self.engine.call(DescribeProject(operation.out)))

    def _reviewRegistration(self, project: PathLike, template: str, scan: str) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            files = yield from self.engine.call(UnpackRegistration(project, template, scan, scratchDirectory))
            volume, contours = scene.loadCase(files, template)
            nodes = {"template": volume, "contours": contours, "scan": scene.loadVolume(files["moving"], scan)}
            nodes["warped"] = scene.loadVolume(files["warped"], f"{scan} on {template}")
            nodes["transform"] = scene.loadTransform(files["field"], f"{scan} to {template}")
        scene.markGenerated(*nodes.values())
        views.showVolume(volume, contours, foreground=nodes["warped"])
        return nodes

    def _plotVariance(self, project: PathLike) -> Steps:
        templates = (yield from self.engine.call(DescribeProject(project)))["templates"]
        if not templates:
            raise EngineError(f"{project} has no shape models. Learn them first.", status=2)
        modeCount = min(max(len(template["explained"]) for template in templates), MAX_MODES_PLOTTED)
        curves = [[0, *template["explained"], *[1] * modeCount] for template in templates]
        table = scene.fillTable(
            scene.addNode("vtkMRMLTableNode", "PCASynth variance"),
            ["Modes", *(template["name"] for template in templates)],
            [[modes, *(100 * curve[modes] for curve in curves)] for modes in range(modeCount + 1)],
        )
        parameters = self.getParameterNode()
        if previousChart := parameters.GetNodeReference("VarianceChart"):
            scene.removeChart(previousChart)
        chart = scene.createLineChart(table, "Variance explained", "Per cent")
        parameters.SetNodeReferenceID("VarianceChart", chart.GetID())
        views.showChart(chart)
        return chart

    def _showModes(self, project: PathLike, template: str) -> Steps:
        with createScratchDirectory() as scratchDirectory:
            files = yield from self.engine.call(UnpackModes(project, template, scratchDirectory))
            view = ModeView(files, template)
        views.showVolume(view.volume, view.segmentation)
        return view

    def _synthesizeIntoScene(self, project: PathLike, count: int, seed: int) -> Steps:
        cases: list[tuple[Node, Node]] = []
        with createScratchDirectory() as scratchDirectory:
            caseDirectories = yield from self.engine.call(
                Synthesize(project, count, scratchDirectory, seed=seed, format="seg.nrrd")
            )
            for name, path in caseDirectories.items():
                yield createProgressEvent("Loading", len(cases) / len(caseDirectories))
                files = {"scan": str(Path(path, "image.nii.gz")), "contours": str(Path(path, f"{name}.seg.nrrd"))}
                cases.append(scene.loadCase(files, name))
                scene.markGenerated(*cases[-1])
        views.showVolume(*cases[-1])
        return cases


def getReportDirectory() -> Path:
    return get_data_directory() / "reports"


def _splitCohort(cohort: Cohort) -> tuple[list[Path], list[SceneCase]]:
    items = [item for item in (cohort if isinstance(cohort, list | tuple) else [cohort]) if item]
    nodes = [item for item in items if not isinstance(item, str | os.PathLike)]
    return (
        [Path(item) for item in items if isinstance(item, str | os.PathLike)],
        [node if isinstance(node, list | tuple) else (node,) for node in nodes],
    )


def _exportCases(cases: list[SceneCase], outputDirectory: Path) -> Steps:
    """Write `cases` as a cohort, and return `outputDirectory`."""
    for caseIndex, case in enumerate(cases):
        yield createProgressEvent("Writing volumes", caseIndex / len(cases))
        scene.exportCase(outputDirectory, *case)
        yield scene.checkOrientation(case[0])
    return outputDirectory


def _roundVolume(volume: float | None) -> float | None:
    return volume and round(volume, 2)
