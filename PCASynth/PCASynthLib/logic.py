"""The base class of the three modules' logic classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import qt
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleLogic

from pca_synth.operations.base import PathLike
from pca_synth.operations.slicer_bridge import UnpackCase
from PCASynthLib import scene
from PCASynthLib.database import copySeriesFiles
from PCASynthLib.engine import Engine, createScratchDirectory
from PCASynthLib.process import EngineError
from PCASynthLib.scene import Node
from PCASynthLib.task import Steps, launchTask

Settings = PathLike | Mapping[str, Any] | None
"""A settings file, or a dictionary with the same content."""


class EngineLogic(ScriptedLoadableModuleLogic):
    """Methods with a `wait` argument block and return their result, or with `wait=False` return a `Task` at once.

    `options` are the keyword arguments of the engine's operation: see `pca_synth.operations`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.engine = Engine()

    def openPage(self, path: Path, wait: bool = True) -> Any:
        """Show an HTML file in the browser, and return its path."""
        return launchTask(self._openPage(path), wait)

    def _openPage(self, path: Path) -> Steps:
        yield None
        if not qt.QDesktopServices.openUrl(qt.QUrl.fromLocalFile(str(path))):
            raise EngineError(f"No browser could be started. Open {path} yourself.")
        return path

    def _rereadIfDistorted(self, volume: Node) -> Steps:
        """`volume` or, if only a grid transform puts its slices in place, a new node read from its DICOM files."""
        if not (volume and scene.hasAcquisitionTransform(volume) and (files := scene.listDicomFiles(volume))):
            return volume
        with createScratchDirectory() as directory:
            series = yield from copySeriesFiles(files, directory / "series")
            unpacked = yield from self.engine.call(UnpackCase(series, "series", directory))
            resampled = scene.loadVolume(unpacked["scan"], f"{volume.GetName()} resampled")
        resampled.SetAttribute(scene.INSTANCE_UIDS, volume.GetAttribute(scene.INSTANCE_UIDS))
        scene.markGenerated(resampled)
        scene.placeBeside(resampled, volume)
        return resampled

    def _getOrCreateTable(self, role: str, name: str) -> scene.Node:
        """The table node that the parameter node references as `role`, created on first use."""
        parameters = self.getParameterNode()
        if not parameters.GetNodeReference(role):
            parameters.SetNodeReferenceID(role, scene.addNode("vtkMRMLTableNode", name).GetID())
        return parameters.GetNodeReference(role)
