"""Slicer module: segmentation and the Dice report."""

import sys
from pathlib import Path
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleTest

# In a clone, the shared code is in a sibling directory, which Slicer may not have added to sys.path yet.
if (_sharedDirectory := Path(__file__).parents[1] / "PCASynth").is_dir() and str(_sharedDirectory) not in sys.path:
    sys.path.append(str(_sharedDirectory))

# First, because it checks Slicer's version.
from PCASynthLib import about

# isort: split
from pca_synth.operations.projects import Train
from PCASynthLib.self_test import TEST_SETTINGS, createPhantomProject
from PCASynthLib.shape_logic import ShapeLogic
from PCASynthLib.task import launchTask
from PCASynthSegmentLib.logic import SegmentLogic
from PCASynthSegmentLib.panel import SegmentPanel


class PCASynthSegment(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        about.setModuleMetadata(
            parent,
            "PCASynthSegment",
            "Contours scans with a model from PCASynthTrain. Choose the model and a volume, then press Segment. "
            "Score the result against a reference, correct it in Segment Editor, and export it as an RTSTRUCT.",
        )
        parent.dependencies = ["PCASynth"]


class PCASynthSegmentLogic(SegmentLogic):
    """See docs/scripting.md."""


class PCASynthSegmentWidget(SegmentPanel):
    logicClass = PCASynthSegmentLogic


class PCASynthSegmentTest(ScriptedLoadableModuleTest):
    def test_segmentationPreservesLaterality(self) -> None:
        slicer.util.getModuleWidget("PCASynthSegment")
        logic = PCASynthSegmentLogic()
        with createPhantomProject() as (project, test):
            launchTask(logic.engine.call(Train(project, steps=50, settings=TEST_SETTINGS)), wait=True)
            volume, reference = ShapeLogic().loadCase(test, "phantom_10")
            result = logic.segment(project, volume)
            left, right = (result.GetSegmentation().GetSegmentIdBySegmentName(f"Parotid_{side}") for side in "LR")
            # In RAS, x increases towards the patient's right.
            self.assertLess(result.GetSegmentCenterRAS(left)[0], result.GetSegmentCenterRAS(right)[0])
            self.assertGreater(slicer.util.arrayFromTableColumn(logic.score(result, reference), "Dice").min(), 0.6)
            self.assertTrue(Path(logic.export(result, project / "export"), "rtstruct.dcm").is_file())
        self.delayDisplay("Test passed")
