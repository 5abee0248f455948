"""Showing nodes in the slice, 3D and plot views."""

import numpy as np
import slicer

from PCASynthLib.scene import Node, getReferenceVolume
from PCASynthLib.task import Steps, createProgressEvent

MIN_FIELD_OF_VIEW_MM = 300
SURFACE = "Closed surface"


def showChart(chart: Node) -> None:
    if slicer.app.layoutManager():
        slicer.modules.plots.logic().ShowChartInLayout(chart)


def showVolume(volume: Node, segmentation: Node | None = None, foreground: Node | None = None) -> None:
    """Show `volume` in the slice views, centred on `segmentation`. Other volumes' contours are hidden, not removed."""
    if not slicer.app.layoutManager():
        return
    slicer.util.setSliceViewerLayers(background=volume, foreground=foreground, foregroundOpacity=0.5, fit=True)
    for node in slicer.util.getNodesByClass("vtkMRMLSegmentationNode"):
        if getReferenceVolume(node):
            node.SetDisplayVisibility(getReferenceVolume(node) is volume)
    if segmentation:
        _centreViews(segmentation)


def _centreViews(segmentation: Node) -> None:
    segmentation.GetRASBounds(bounds := np.zeros(6))
    if (sizes := bounds[1::2] - bounds[::2]).min() <= 0:
        return
    slicer.vtkMRMLSliceNode.JumpAllSlices(
        slicer.mrmlScene, *(bounds[::2] + sizes / 2), slicer.vtkMRMLSliceNode.CenteredJumpSlice
    )
    # Each segment's centre takes a pass over its labelmap, so only the first that exists is computed.
    centres = map(segmentation.GetSegmentCenterRAS, segmentation.GetSegmentation().GetSegmentIDs())
    if centre := next(filter(None, centres), None):
        slicer.vtkMRMLSliceNode.JumpAllSlices(slicer.mrmlScene, *centre, slicer.vtkMRMLSliceNode.OffsetJumpSlice)
    # A planning CT's field of view is mostly air.
    fieldOfViewMm = max(MIN_FIELD_OF_VIEW_MM, 1.2 * sizes.max())
    for view in slicer.util.getNodesByClass("vtkMRMLSliceNode"):
        width, height, depth = view.GetFieldOfView()
        zoom = min(fieldOfViewMm / min(width, height), 1)
        view.SetFieldOfView(width * zoom, height * zoom, depth)


def getShownVolume() -> Node | None:
    """The background of the first slice view that has one."""
    volumeIDs = (node.GetBackgroundVolumeID() for node in slicer.util.getNodesByClass("vtkMRMLSliceCompositeNode"))
    return next((slicer.mrmlScene.GetNodeByID(volumeID) for volumeID in volumeIDs if volumeID), None)


def jumpToSegment(segmentation: Node, name: str) -> None:
    segmentID = segmentation.GetSegmentation().GetSegmentIdBySegmentName(name)
    if segmentID and (centre := segmentation.GetSegmentCenterRAS(segmentID)) is not None:
        slicer.vtkMRMLSliceNode.JumpAllSlices(slicer.mrmlScene, *centre, slicer.vtkMRMLSliceNode.CenteredJumpSlice)


def createSurfaces(segmentation: Node) -> Steps:
    """Slicer's own conversion does all segments in one call, which blocks the interface for seconds."""
    content, converted = segmentation.GetSegmentation(), []
    segmentIDs, sourceName = content.GetSegmentIDs(), content.GetSourceRepresentationName()
    for index, segmentID in enumerate(segmentIDs):
        yield createProgressEvent("Creating surfaces", index / len(segmentIDs))
        if segment := content.GetSegment(segmentID):
            single = slicer.vtkSegmentation()
            single.SetSourceRepresentationName(sourceName)
            single.CopyConversionParameters(content)
            single.CopySegmentFromSegmentation(content, segmentID)
            single.CreateRepresentation(SURFACE)
            surface = single.GetNthSegment(0).GetRepresentation(SURFACE)
            converted.append((segment, segment.GetRepresentation(sourceName).GetMTime(), surface))
    # In reverse, because Slicer assumes that all segments have the first one's representations.
    for segment, modificationTime, surface in reversed(converted):
        if surface and segment.GetRepresentation(sourceName).GetMTime() == modificationTime:
            segment.AddRepresentation(SURFACE, surface)
    # This converts only the segments that were edited or added meanwhile.
    content.CreateRepresentation(SURFACE)
    content.InvokeEvent(content.ContainedRepresentationNamesModified)
    if slicer.app.layoutManager():
        # A CT's coordinates often lie outside the 3D view's initial box.
        slicer.util.resetThreeDViews()
