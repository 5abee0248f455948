"""The fixture of the modules' self-tests, which run in real Slicer on phantoms and restore the user's scene."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import slicer

from PCASynthLib.engine import createScratchDirectory
from PCASynthLib.shape_logic import ShapeLogic

TEST_SETTINGS = {"network": {"size": "tiny"}, "training": {"learning_rate": 0.016}}
"""For a training of a few dozen steps."""


@contextmanager
def createPhantomProject() -> Iterator[tuple[Path, str]]:
    """Yields a project with shape models of both parotids, and the directory of test cases."""
    initialNodes = set(slicer.util.getNodesByClass("vtkMRMLNode"))
    try:
        with createScratchDirectory() as scratchDirectory:
            logic = ShapeLogic()
            contoured, population, test = logic.makeSampleData(scratchDirectory / "data", small=True)
            logic.learn(contoured, population, scratchDirectory / "project", ["Parotid_L", "Parotid_R"])
            yield scratchDirectory / "project", test
    finally:
        for node in set(slicer.util.getNodesByClass("vtkMRMLNode")) - initialNodes:
            isDataNode = (
                node.IsA("vtkMRMLStorableNode") or node.IsA("vtkMRMLPlotChartNode") or node.IsA("vtkMRMLPlotSeriesNode")
            )
            if isDataNode and node.GetScene() and not node.GetSingletonTag():
                slicer.mrmlScene.RemoveNode(node)
