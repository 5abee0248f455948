"""The PCASynth panel's section that carries contours to another scan of the same patient."""

from pathlib import Path
from typing import Any

from PCASynthLib.form import Form
from PCASynthLib.panel import Panel
from PCASynthLib.results import REVIEW_NOTICE
from PCASynthLib.shape_logic import getReportDirectory


class PropagationSection:
    def __init__(self, panel: Panel, form: Form) -> None:
        self._panel, self._report = panel, ""
        form.addSection("Propagate contours", collapsed=True)
        self._nodes = (
            form.addNodeSelector("PlanningVolume", "Planning scan", "The contoured scan.", "vtkMRMLScalarVolumeNode"),
            form.addNodeSelector("PlanningContours", "Its contours", "What to propagate.", "vtkMRMLSegmentationNode"),
            form.addNodeSelector("NewVolume", "New scan", "The same patient's other scan.", "vtkMRMLScalarVolumeNode"),
        )
        self._rigid = form.addLineEdit("Rigid", "Move rigidly", "Structures that keep their shape, such as GTV,CTV.")
        self._directory = form.addPathEdit(
            "ReportFolder",
            "Reports",
            "A directory for the registrations' reports. They show the patient's scans.",
            default=str(getReportDirectory()),
        )
        form.addButtonRow(
            ("Propagate", "Add the new scan's segmentation, and the transform, to the scene.", self._onPropagate),
            ("Open QA report", "Show the last registration's report in the browser.", self._onOpenReport),
        )
        form.addTableView("ReviewTable", "The structures for which the registration is doubtful, and why.")

    def _onPropagate(self) -> None:
        def onDone(result: dict[str, Any]) -> None:
            self._report = result["report"]
            self._panel.showStatus(REVIEW_NOTICE)

        nodes, rigid = [selector.currentNode() for selector in self._nodes], self._rigid.text.strip() or None
        self._panel.runTask(
            lambda: self._panel.logic.propagate(
                *nodes, self._directory.currentPath, rigid_structures=rigid, wait=False
            ),
            onDone,
        )

    def _onOpenReport(self) -> None:
        if self._report:
            self._panel.runTask(lambda: self._panel.logic.openPage(Path(self._report), wait=False), lambda _: None)
        else:
            self._panel.showStatus("Press Propagate first.", isError=True)
