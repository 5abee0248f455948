"""Reading and writing MRML nodes. Storage nodes do the I/O and convert between RAS and LPS."""

import colorsys
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import vtk

from pca_synth.events import Event
from pca_synth.text import to_file_name, to_spreadsheet_text
from PCASynthLib.database import hashIdentifier
from PCASynthLib.process import EngineError

Node = Any
GENERATED_ATTRIBUTE = "PCASynth.Generated"
"""An attribute of the nodes that are neither a real scan nor a clinician's contours."""
LABELMAP = "Binary labelmap"
INSTANCE_UIDS = "DICOM.instanceUIDs"
CT_WINDOW, CT_LEVEL = 400, 40


def addNode(className: str, name: str) -> Node:
    return slicer.mrmlScene.AddNewNodeByClass(className, slicer.mrmlScene.GenerateUniqueName(name))


def _transferData(storage: Node, node: Node, path: str | Path, write: bool) -> None:
    """`storage` is not added to the scene, so no node keeps a reference to a temporary file."""
    storage.SetFileName(str(path))
    storage.SetUseCompression(False)
    if not (storage.WriteData(node) if write else storage.ReadData(node, True)):
        raise EngineError(f"Slicer could not {'write' if write else 'read'} {path}. Check the free disk space.")


def loadVolume(path: str | Path, name: str) -> Node:
    volume, storage = addNode("vtkMRMLScalarVolumeNode", name), slicer.vtkMRMLVolumeArchetypeStorageNode()
    storage.SetSingleFile(True)
    # The automatic window, and VTK's scalar range, would each block the interface for half a second on a planning CT.
    volume.CreateDefaultDisplayNodes()
    volume.GetDisplayNode().AutoWindowLevelOff()
    _transferData(storage, volume, path, write=False)
    if slicer.util.arrayFromVolume(volume)[::2, ::4, ::4].min() < -500:
        volume.GetDisplayNode().SetWindowLevel(CT_WINDOW, CT_LEVEL)
    else:
        volume.GetDisplayNode().AutoWindowLevelOn()
    return volume


def createSegmentation(name: str, volume: Node, path: str | Path | None = None) -> Node:
    """Empty, or from `path`, with `volume` as its reference geometry, under the same transform and study."""
    segmentation = addNode("vtkMRMLSegmentationNode", name)
    segmentation.CreateDefaultDisplayNodes()
    if path:
        _transferData(slicer.vtkMRMLSegmentationStorageNode(), segmentation, path, write=False)
    segmentation.SetAndObserveTransformNodeID(volume.GetTransformNodeID())
    segmentation.SetReferenceImageGeometryParameterFromVolumeNode(volume)
    placeBeside(segmentation, volume)
    return segmentation


def placeBeside(node: Node, volume: Node) -> None:
    """Put `node` under the same study as `volume` in the subject hierarchy."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    if volumeItem := hierarchy.GetItemByDataNode(volume):
        parent = hierarchy.GetItemParent(volumeItem)
        hierarchy.SetItemParent(hierarchy.GetItemByDataNode(node) or hierarchy.CreateItem(parent, node), parent)


def getPatientItem(node: Node) -> int:
    """The subject hierarchy's item of the patient that `node` lies under, or 0."""
    hierarchy = slicer.mrmlScene.GetSubjectHierarchyNode()
    item = hierarchy.GetItemByDataNode(node)
    return int(hierarchy.GetItemAncestorAtLevel(item, "Patient")) if item else 0


def copySegments(source: Node, target: Node) -> None:
    """Add copies to `target`. Its own segments stay, so a name that it has gets a number."""
    for segmentID in source.GetSegmentation().GetSegmentIDs():
        segment, takenNames = slicer.vtkSegment(), listSegmentNames(target)
        segment.DeepCopy(source.GetSegmentation().GetSegment(segmentID))
        names = itertools.chain([segment.GetName()], (f"{segment.GetName()} ({n})" for n in itertools.count(2)))
        segment.SetName(next(name for name in names if name not in takenNames))
        target.GetSegmentation().AddSegment(segment)


def loadCase(files: Mapping[str, str], name: str) -> tuple[Node, Node]:
    """The segmentation is None for a case without contours."""
    volume = loadVolume(files["scan"], name)
    return volume, createSegmentation(f"{name} contours", volume, files["contours"]) if "contours" in files else None


def markGenerated(*nodes: Node) -> None:
    for node in nodes:
        node.SetAttribute(GENERATED_ATTRIBUTE, "true")


def loadTransform(path: str | Path, name: str) -> Node:
    transform = addNode("vtkMRMLGridTransformNode", name)
    _transferData(slicer.vtkMRMLTransformStorageNode(), transform, path, write=False)
    return transform


def hasAcquisitionTransform(volume: Node) -> bool:
    """Whether `volume` is in its true place only under the grid that corrects uneven or tilted DICOM slices."""
    transform = volume.GetParentTransformNode()
    isDicom = transform and (volume.GetAttribute(INSTANCE_UIDS) or "acquisition transform" in transform.GetName())
    return bool(isDicom and not transform.IsLinear())


def checkOrientation(volume: Node) -> Event | None:
    """The engine ignores the parent transform: raise if it mirrors `volume`; return a warning above 45° of rotation."""
    transform, matrix = volume.GetParentTransformNode(), vtk.vtkMatrix4x4()
    if hasAcquisitionTransform(volume):
        raise EngineError(
            f"{volume.GetName()} is a DICOM series under a grid transform, as Slicer loads uneven or tilted slices, "
            "so contours on its voxels would be misplaced. Segment it in PCASynthSegment, which reads it again from "
            "the DICOM database, or give its directory instead.",
            status=2,
        )
    if not transform or not transform.IsTransformToWorldLinear():
        return None
    transform.GetMatrixTransformToWorld(matrix)
    linear = slicer.util.arrayFromVTKMatrix(matrix)[:3, :3]
    if np.linalg.det(linear) < 0:
        raise EngineError(
            f"{volume.GetName()} is under a transform that mirrors it, so left and right are ambiguous. "
            "Harden the transform if it corrects the scan; otherwise remove the transform from the volume.",
            status=2,
        )
    if (np.diag(linear) / np.linalg.norm(linear, axis=0)).min() > np.sqrt(0.5):
        return None
    message = f"{volume.GetName()} is read without its rotating transform. If that corrects the scan, harden it."
    return Event("warning", message)


def exportCase(parentDirectory: Path, volume: Node, segmentation: Node | None = None, name: str | None = None) -> Path:
    """Write a case directory in `parentDirectory`, in the local coordinates of `volume`. No node is modified."""
    if not volume or not volume.GetImageData():
        raise EngineError("Choose a volume first.", status=2)
    checkOrientation(volume)
    baseName = to_file_name(name or volume.GetName())[:100] or "volume"
    if not name and (uids := volume.GetAttribute(INSTANCE_UIDS)):
        # Slicer names every patient's planning scan something like "2: CT".
        baseName += f"_{hashIdentifier(uids)}"
    existingNames = {entry.name.casefold() for entry in parentDirectory.glob("*")}
    candidateNames = (
        baseName if suffix == 1 else f"{baseName} {suffix}" for suffix in range(1, len(existingNames) + 2)
    )
    caseDirectory = parentDirectory / next(
        candidate for candidate in candidateNames if candidate.casefold() not in existingNames
    )
    caseDirectory.mkdir(parents=True)
    copy = slicer.vtkMRMLScalarVolumeNode()
    copy.CopyOrientation(volume)
    copy.SetAndObserveImageData(volume.GetImageData())
    _transferData(slicer.vtkMRMLNRRDStorageNode(), copy, caseDirectory / "image.nrrd", write=True)
    if segmentation:
        exportContours(caseDirectory, volume, segmentation)
    return caseDirectory


def exportContours(directory: Path, volume: Node, segmentation: Node) -> Path:
    path, storage = directory / "contours.seg.nrrd", slicer.vtkMRMLSegmentationStorageNode()
    # Padding the labelmaps to a planning CT's size would block the interface for a third of a second.
    storage.SetCropToMinimumExtent(True)
    _transferData(storage, _copyToVolumeSpace(volume, segmentation), path, write=True)
    return path


def _copyToVolumeSpace(volume: Node, segmentation: Node) -> Node:
    """A labelmap copy of a segmentation, outside the scene, in the local coordinates of `volume`."""
    if not segmentation.GetSegmentation().GetNumberOfSegments():
        raise EngineError(f"{segmentation.GetName()} has no segments. Choose another segmentation.", status=2)
    copy = slicer.vtkMRMLSegmentationNode()
    content = copy.GetSegmentation()
    content.DeepCopy(segmentation.GetSegmentation())
    if segmentation.GetParentTransformNode() is not volume.GetParentTransformNode():
        transform = vtk.vtkGeneralTransform()
        parents = segmentation.GetParentTransformNode(), volume.GetParentTransformNode()
        slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(*parents, transform)
        copy.ApplyTransform(transform)
    if content.GetSourceRepresentationName() != LABELMAP:
        # Planar contours, as SlicerRT loads them, or surfaces.
        geometry = vtk.vtkMatrix4x4()
        volume.GetIJKToRASMatrix(geometry)
        text = slicer.vtkSegmentationConverter.SerializeImageGeometry(geometry, volume.GetImageData())
        content.SetConversionParameter(slicer.vtkSegmentationConverter.GetReferenceImageGeometryParameterName(), text)
        if not content.CreateRepresentation(LABELMAP, True):
            raise EngineError(
                f"{segmentation.GetName()} cannot be converted to a labelmap. Convert it in Segmentations."
            )
        content.SetSourceRepresentationName(LABELMAP)
    return copy


def listSegmentNames(segmentation: Node) -> list[str]:
    content = segmentation.GetSegmentation()
    return [content.GetNthSegment(index).GetName() for index in range(content.GetNumberOfSegments())]


def getReferenceVolume(segmentation: Node) -> Node | None:
    return segmentation.GetNodeReference(slicer.vtkMRMLSegmentationNode.GetReferenceImageGeometryReferenceRole())


def listDicomFiles(volume: Node) -> list[str]:
    """The files that Slicer's DICOM module loaded a volume from, or [] if any is missing."""
    uids, database = (volume.GetAttribute(INSTANCE_UIDS) or "").split(), getattr(slicer, "dicomDatabase", None)
    files = [database.fileForInstance(uid) for uid in uids] if database and database.isOpen else []
    return list(dict.fromkeys(files)) if all(Path(file).is_file() for file in files) else []


def fillTable(table: Node, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> Node:
    """Numeric columns are stored as doubles, so that they can be plotted and sorted."""
    content, data = vtk.vtkTable(), list(rows)
    for index, name in enumerate(columns):
        values = [row[index] for row in data]
        isNumeric = all(isinstance(value, int | float) for value in values)
        column = vtk.vtkDoubleArray() if isNumeric else vtk.vtkStringArray()
        column.SetName(name)
        for value in values:
            column.InsertNextValue(value if isNumeric else _formatCell(value))
        content.AddColumn(column)
    table.SetAndObserveTable(content)
    table.SetUseColumnTitleAsColumnHeader(True)
    table.SetLocked(True)
    return table


def _formatCell(value: Any) -> str:
    # Slicer saves and copies cells unescaped, and a spreadsheet would evaluate formulas.
    return "" if value is None else to_spreadsheet_text(str(value))


def createLineChart(table: Node, title: str, yTitle: str) -> Node:
    """A line for each column after the first. NaN leaves a gap."""
    chart, columns = addNode("vtkMRMLPlotChartNode", title), table.GetTable()
    chart.SetTitle(title)
    chart.SetXAxisTitle(columns.GetColumnName(0))
    chart.SetYAxisTitle(yTitle)
    for index in range(1, columns.GetNumberOfColumns()):
        series = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLPlotSeriesNode", columns.GetColumnName(index))
        series.SetAndObserveTableNodeID(table.GetID())
        series.SetXColumnName(columns.GetColumnName(0))
        series.SetYColumnName(columns.GetColumnName(index))
        series.SetPlotType(series.PlotTypeScatter)
        series.SetMarkerStyle(series.MarkerStyleNone)
        series.SetColor(colorsys.hsv_to_rgb((0.6 + 0.382 * (index - 1)) % 1, 0.8, 0.8))
        chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return chart


def removeChart(chart: Node) -> None:
    series = [chart.GetNthPlotSeriesNode(index) for index in range(chart.GetNumberOfPlotSeriesNodes())]
    for node in {chart, *series, *(line.GetTableNode() for line in series if line)} - {None}:
        slicer.mrmlScene.RemoveNode(node)
