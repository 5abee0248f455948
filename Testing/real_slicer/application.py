"""The running Slicer application, with the interface of the harness's `Application`."""

import sys
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import ctk
import numpy as np
import qt
import slicer
import vtk
from DICOMLib import DICOMUtils
from vtk.util.numpy_support import vtk_to_numpy


class Application:
    """Only dialogs and the browser are replaced. `directory` holds the temporary files."""

    def __init__(self, directory):
        self.temporary_directory = Path(directory, "temporary")
        self.temporary_directory.mkdir(parents=True, exist_ok=True)
        slicer.app.temporaryPath = str(self.temporary_directory)
        self.dialogs, self.confirms_dialogs, self.opened_paths, self.slot_errors = [], True, [], []
        self.sample_data = [each.customDownloader for each in slicer.modules.sampleDataSources["PCASynth"]]
        # PythonQt passes a slot's exception to this hook.
        sys.excepthook = lambda _, error, __: self.slot_errors.append(error)
        slicer.util.errorDisplay = self.dialogs.append
        slicer.util.confirmOkCancelDisplay = lambda text, _: self.dialogs.append(text) or self.confirms_dialogs
        qt.QDesktopServices = SimpleNamespace(
            openUrl=lambda url: self.opened_paths.append(Path(url.toLocalFile())) or True
        )
        self._panels, self._closed_panels = {}, {}
        window = slicer.util.mainWindow()
        window.resize(1400, 1000)
        window.findChild("qSlicerModulePanel").minimumWidth = 480
        slicer.util.setDataProbeVisible(False)

    def enter_panel(self, name):
        slicer.util.selectModule("Data")
        if panel := self._closed_panels.pop(name, None):
            # Slicer never closes a panel, so this builds a new one as its Reload button does.
            children = [child for child in panel.parent.children() if child.isWidgetType()]
            slicer.util.reloadScriptedModule(name)
            for child in children:
                child.delete()
        slicer.util.selectModule(name)
        self._panels[name] = slicer.util.getModuleWidget(name)
        return self._panels[name]

    def close_panels(self):
        slicer.util.selectModule("Data")
        slicer.dicomDatabase.closeDatabase()
        while self._panels:
            name, panel = self._panels.popitem()
            panel.cleanup()
            self._closed_panels[name] = panel

    def open_database(self, directory):
        DICOMUtils.openTemporaryDatabase(str(directory))

    def find_children(self, parent, class_name, name=None):
        return [each for each in parent.findChildren(class_name) if name in (None, each.objectName)]

    def click(self, widget, position=None):
        position, button = qt.QPointF(position or widget.rect.center()), qt.Qt.LeftButton
        for kind, pressed in ((qt.QEvent.MouseButtonPress, button), (qt.QEvent.MouseButtonRelease, qt.Qt.NoButton)):
            qt.QApplication.sendEvent(widget, qt.QMouseEvent(kind, position, button, pressed, qt.Qt.NoModifier))

    def press_key(self, widget, key):
        for kind in (qt.QEvent.KeyPress, qt.QEvent.KeyRelease):
            qt.QApplication.sendEvent(widget, qt.QKeyEvent(kind, getattr(qt.Qt, key), qt.Qt.NoModifier))

    def render_views(self):
        """The three slice views side by side, (rows, columns, RGB)."""
        slicer.app.layoutManager().setLayout(slicer.vtkMRMLLayoutNode.SlicerLayoutFourUpView)
        slicer.app.processEvents()
        slicer.util.forceRenderAllViews()
        images = []
        for name in ("Red", "Green", "Yellow"):
            view, image = slicer.app.layoutManager().sliceWidget(name).sliceView(), vtk.vtkImageData()
            slicer.qMRMLUtils().qImageToVtkImageData(ctk.ctkWidgetsUtils.grabWidget(view), image)
            width, height, _ = image.GetDimensions()
            images.append(vtk_to_numpy(image.GetPointData().GetScalars()).reshape(height, width, -1)[::-1, :, :3])
        height, width, _ = np.min([image.shape for image in images], axis=0)
        return np.concatenate([image[:height, :width] for image in images], axis=1)

    def save_screenshot(self, path, panel, aliases):
        """The main window, with each key of `aliases` in the panel's text replaced by its value."""
        widgets = [*panel.parent.findChildren("QLineEdit"), *panel.parent.findChildren("QLabel")]
        originals = [widget.text for widget in widgets]
        aliased = [reduce(lambda text, alias: text.replace(*alias), aliases.items(), each) for each in originals]
        self._set_texts(widgets, aliased)
        for box in self.find_children(panel.parent, "QComboBox", "recentModels"):
            box.setItemText(0, panel.parent.findChild("ctkPathLineEdit", "Model").currentPath)
        self.render_views()
        assert ctk.ctkWidgetsUtils.grabWidget(slicer.util.mainWindow()).save(str(path))
        self._set_texts(widgets, originals)

    def _set_texts(self, widgets, texts):
        for widget, text in zip(widgets, texts, strict=True):
            widget.blockSignals(True)
            widget.text = text
            widget.blockSignals(False)
        slicer.app.processEvents()
