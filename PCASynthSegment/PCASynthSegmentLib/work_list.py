"""The predicted contours, with the lowest estimated Dice first. A click shows one."""

import json
from collections.abc import Callable
from pathlib import Path

import qt
import slicer

from PCASynthLib import views
from PCASynthLib.form import Form
from PCASynthLib.results import ESTIMATES_ATTRIBUTE, getEstimatedDice, readReview
from PCASynthLib.scene import Node

CaseLoader = Callable[[str, Callable[[Node], None]], None]
"""Starts loading the named case, and passes its segmentation to the function."""


class WorkList:
    def __init__(self, form: Form, loadCase: CaseLoader, selectResult: Callable[[Node], None]) -> None:
        self._loadCase, self._selectResult = loadCase, selectResult
        self._entries: list[tuple[float, str, str]] = []
        self._loadedCases: dict[str, Node] = {}
        self._hasFiles = False
        self._list = form.addWidget("workList", None, "Click a contour to see it.", qt.QListWidget())
        self._list.maximumHeight = 130
        self._list.connect("itemClicked(QListWidgetItem*)", lambda _: self._onClicked())

    def showSegmentation(self, segmentation: Node) -> None:
        name, estimates = segmentation.GetName(), json.loads(segmentation.GetAttribute(ESTIMATES_ATTRIBUTE))
        self._loadedCases, self._hasFiles = {name: segmentation}, False
        self._showEntries([(dice, name, structure) for structure, dice in estimates.items()])

    def showCohort(self, caseDirectories: dict[str, str]) -> list[str]:
        """Returns the cases' names, in the order of their worst contours."""
        self._loadedCases, self._hasFiles = {}, True
        rows = [(name, row) for name, directory in caseDirectories.items() for row in readReview(Path(directory))]
        self._showEntries([(getEstimatedDice(row), name, row["structure"]) for name, row in rows])
        return list(dict.fromkeys([*(name for _, name, _ in self._entries), *caseDirectories]))

    def forgetNodes(self, *_: object) -> None:
        self._loadedCases = {}
        if not self._hasFiles:
            self._showEntries([])

    def openCase(self, name: str, structure: str = "") -> None:
        """A case that is loaded already keeps its corrections."""

        def showCase(segmentation: Node) -> None:
            self._loadedCases[name] = segmentation
            self._selectResult(segmentation)
            views.jumpToSegment(segmentation, structure)

        if (segmentation := self._loadedCases.get(name)) and slicer.mrmlScene.IsNodePresent(segmentation):
            showCase(segmentation)
        elif self._hasFiles:
            self._loadCase(name, showCase)

    def _showEntries(self, entries: list[tuple[float, str, str]]) -> None:
        self._entries = sorted(entries)
        self._list.clear()
        self._list.addItems([f"{dice:.2f}  {name}: {structure}" for dice, name, structure in self._entries])

    def _onClicked(self) -> None:
        self.openCase(*self._entries[self._list.currentRow][1:])
