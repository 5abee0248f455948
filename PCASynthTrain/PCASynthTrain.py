"""Slicer module: training, studies and forecasts."""

import sys
from pathlib import Path
from typing import Any

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModule, ScriptedLoadableModuleTest

# In a clone, the shared code is in a sibling directory, which Slicer may not have added to sys.path yet.
if (_sharedDirectory := Path(__file__).parents[1] / "PCASynth").is_dir() and str(_sharedDirectory) not in sys.path:
    sys.path.append(str(_sharedDirectory))

from PCASynthLib import about
from PCASynthLib.self_test import TEST_SETTINGS, createPhantomProject
from PCASynthTrainLib.logic import TrainLogic
from PCASynthTrainLib.panel import TrainPanel


class PCASynthTrain(ScriptedLoadableModule):
    def __init__(self, parent: Any) -> None:
        ScriptedLoadableModule.__init__(self, parent)
        about.setModuleMetadata(
            parent,
            "PCASynthTrain",
            "Trains a network on synthetic cases. Choose a project made in PCASynth and a time, then press Train. "
            "Training continues if Slicer is closed, and this panel reattaches to it. "
            "Study and Forecast estimate the gain from more contoured cases.",
        )
        parent.dependencies = ["PCASynth"]


class PCASynthTrainLogic(TrainLogic):
    """See docs/scripting.md."""


class PCASynthTrainWidget(TrainPanel):
    logicClass = PCASynthTrainLogic


class PCASynthTrainTest(ScriptedLoadableModuleTest):
    def test_trainingWritesModelAndPlotsDecreasingLoss(self) -> None:
        slicer.util.getModuleWidget("PCASynthTrain")
        logic = PCASynthTrainLogic()
        with createPhantomProject() as (project, _):
            result = logic.train(project, steps=40, settings=TEST_SETTINGS)
            self.assertTrue(Path(result["model"]).is_file())
            table = logic.getParameterNode().GetNodeReference("TrainingTable")
            losses = slicer.util.arrayFromTableColumn(table, "Loss")
            self.assertLess(losses[-1], losses[0])
        self.delayDisplay("Test passed")
