"""Slice views, rendered off screen by Slicer's own slice logic and segmentation display."""

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import vtk_to_numpy

VIEWS = {"Red": "Axial", "Green": "Coronal", "Yellow": "Sagittal"}
SIZE = 420


class LayoutManager:
    """Three slice views. Of the real layout manager's members, only the two that have its names."""

    def __init__(self, application_logic):
        self._logics, self._windows, self._groups = vtk.vtkCollection(), [], []
        factory = slicer.vtkMRMLSliceViewDisplayableManagerFactory.GetInstance()
        factory.SetMRMLApplicationLogic(application_logic)
        if not factory.IsDisplayableManagerRegistered("vtkMRMLSegmentationsDisplayableManager2D"):
            factory.RegisterDisplayableManager("vtkMRMLSegmentationsDisplayableManager2D")
        for name, orientation in VIEWS.items():
            logic = slicer.vtkMRMLSliceLogic()
            logic.SetMRMLApplicationLogic(application_logic)
            logic.SetMRMLScene(slicer.mrmlScene)
            node = logic.AddSliceNode(name)
            node.SetOrientation(orientation)
            logic.ResizeSliceNode(SIZE, SIZE)
            self._logics.AddItem(logic)
            self._windows.append(self._create_window(logic, node, factory))
        application_logic.SetSliceLogics(self._logics)

    def _create_window(self, logic, node, factory):
        window, renderer, mapper, actor = (
            vtk.vtkRenderWindow(),
            vtk.vtkRenderer(),
            vtk.vtkImageMapper(),
            vtk.vtkActor2D(),
        )
        window.SetOffScreenRendering(True)
        window.SetSize(SIZE, SIZE)
        window.AddRenderer(renderer)
        interactor = vtk.vtkGenericRenderWindowInteractor()
        interactor.SetRenderWindow(window)
        mapper.SetColorWindow(255)
        mapper.SetColorLevel(127.5)
        actor.SetMapper(mapper)
        renderer.AddViewProp(actor)
        group = factory.InstantiateDisplayableManagers(renderer)
        group.SetMRMLDisplayableNode(node)
        self._groups.append((group, interactor))
        return window, mapper, logic

    def mrmlSliceLogics(self):
        return self._logics

    def resetThreeDViews(self):
        """There is no 3D view."""

    def render(self):
        """The views side by side, (rows, columns, RGB)."""
        images = []
        for window, mapper, logic in self._windows:
            mapper.SetInputConnection(logic.GetImageDataConnection())
            window.Render()
            capture = vtk.vtkWindowToImageFilter(input=window, read_front_buffer=False, should_rerender=False)
            capture.Update()
            images.append(
                vtk_to_numpy(capture.GetOutput().GetPointData().GetScalars()).reshape(SIZE, SIZE, 3)[::-1].copy()
            )
        return np.concatenate(images, axis=1)
