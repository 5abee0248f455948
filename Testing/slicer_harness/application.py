"""Starting the emulated application, and loading scripted modules the way Slicer does."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import slicer
import slicer.util
from PySide6 import QtCore, QtTest, QtWidgets

from slicer_harness import dicom_database, scripted_module, views, widgets
from slicer_harness.pythonqt import Constant, Wrapper, slot_errors, wrap_constructor

QT_CLASSES = (
    "QCheckBox QComboBox QDoubleSpinBox QFormLayout QHBoxLayout QLabel QLineEdit QListWidget QPlainTextEdit "
    "QProgressBar QPushButton"
)
LOGICS = {
    "Colors": "vtkSlicerColorLogic",
    "Volumes": "vtkSlicerVolumesLogic",
    "Terminologies": "vtkSlicerTerminologiesModuleLogic",
    "SubjectHierarchy": "vtkSlicerSubjectHierarchyModuleLogic",
    "Segmentations": "vtkSlicerSegmentationsModuleLogic",
    "Plots": "vtkSlicerPlotsLogic",
}


class qSlicerApplication(QtCore.QObject):
    aboutToQuit, startupCompleted = QtCore.Signal(), QtCore.Signal()
    temporaryPath = widgets.create_property(str, "temporaryPath", "")
    layout = None

    def processEvents(self):
        QtWidgets.QApplication.processEvents()

    def layoutManager(self):
        return self.layout


class ModuleDescription:
    """The properties of qSlicerScriptedLoadableModule that a module may set."""

    __slots__ = ("acknowledgementText", "categories", "contributors", "dependencies", "helpText", "title")


class _TorchImportBlocker:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torch", "numba"):
            raise ImportError(f"Slicer's side must never import {name}")


class Application:
    """`directory` holds the settings and temporary files. Without `window` there is no layout, as in a batch run."""

    instance = None

    def __init__(self, directory, module_paths, window=True):
        Application.instance, self._entered_panel = self, None
        sys.meta_path.insert(0, _TorchImportBlocker())
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
        self._qt = QtWidgets.QApplication([])
        self.native = qSlicerApplication()
        self.temporary_directory = Path(directory, "temporary")
        self.temporary_directory.mkdir(parents=True, exist_ok=True)
        self.native.setProperty("temporaryPath", str(self.temporary_directory))
        self.dialogs, self.confirms_dialogs, self.sample_data, self.exit_status = [], True, [], None
        self.modules, self.panels, self.opened_paths, self.slot_errors = {}, {}, [], slot_errors
        self._create_scene()
        self._install_stub_modules(Path(directory, "settings.ini"))
        if window:
            self.native.layout = views.LayoutManager(self._logic)
        for path in module_paths:
            self._load_modules(Path(path))
        self.native.startupCompleted.emit()

    def _create_scene(self):
        slicer.mrmlScene = scene = slicer.vtkMRMLScene()
        cache = slicer.vtkCacheManager()
        self.temporary_directory.with_name("cache").mkdir(exist_ok=True)
        cache.SetRemoteCacheDirectory(str(self.temporary_directory.with_name("cache")))
        transfers = slicer.vtkDataIOManager()
        transfers.SetCacheManager(cache)
        scene.SetCacheManager(cache)
        scene.SetDataIOManager(transfers)
        self._logic = slicer.vtkSlicerApplicationLogic()
        self._logic.SetMRMLScene(scene)
        slicer.vtkMRMLSliceNode.AddDefaultSliceOrientationPresets(scene)
        slicer.modules = SimpleNamespace()
        for name, class_name in LOGICS.items():
            logic = getattr(slicer, class_name)()
            logic.SetMRMLApplicationLogic(self._logic)
            logic.SetMRMLScene(scene)
            self._logic.SetModuleLogic(name, logic)
            setattr(slicer.modules, name.lower(), SimpleNamespace(logic=lambda logic=logic: logic))
        self._logic.SetColorLogic(slicer.modules.colors.logic())

    def _install_stub_modules(self, settings):
        constants = ("Checked", "Unchecked", "PlainText", "TextSelectableByMouse")
        _install_module(
            "qt",
            **{name: wrap_constructor(getattr(QtWidgets, name)) for name in QT_CLASSES.split()},
            QUrl=SimpleNamespace(fromLocalFile=QtCore.QUrl.fromLocalFile),
            QDesktopServices=SimpleNamespace(
                openUrl=lambda url: self.opened_paths.append(Path(url.toLocalFile())) or True
            ),
            QHeaderView=SimpleNamespace(ResizeToContents=Constant(QtWidgets.QHeaderView.ResizeToContents)),
            QTimer=wrap_constructor(QtCore.QTimer),
            QSettings=lambda: Wrapper(QtCore.QSettings(str(settings), QtCore.QSettings.IniFormat)),
            Qt=SimpleNamespace(**{name: Constant(getattr(QtCore.Qt, name)) for name in constants}),
        )
        _install_module(
            "ctk",
            ctkCollapsibleButton=wrap_constructor(widgets.ctkCollapsibleButton),
            ctkPathLineEdit=wrap_constructor(widgets.ctkPathLineEdit),
            ctkDICOMIndexer=dicom_database.Indexer,
            ctkSliderWidget=wrap_constructor(widgets.ctkSliderWidget),
        )
        _install_module(
            "SampleData", SampleDataLogic=SimpleNamespace(registerCustomSampleDataSource=self._register_sample_data)
        )
        sys.modules["slicer.ScriptedLoadableModule"] = scripted_module
        slicer.app = Wrapper(self.native)
        slicer.qMRMLNodeComboBox = wrap_constructor(widgets.qMRMLNodeComboBox)
        slicer.qMRMLSegmentEditorWidget = wrap_constructor(widgets.qMRMLSegmentEditorWidget)
        slicer.qMRMLTableView = wrap_constructor(widgets.qMRMLTableView)
        slicer.util.startupEnvironment = lambda: dict(os.environ)
        slicer.util.confirmOkCancelDisplay = lambda text, windowTitle=None: (
            self.dialogs.append(text) or self.confirms_dialogs
        )
        slicer.util.mainWindow = lambda: None
        slicer.util.errorDisplay = self.dialogs.append
        slicer.util.getModuleWidget = self.get_panel
        slicer.util.exit = lambda status=0: setattr(self, "exit_status", status)

    def _register_sample_data(
        self, *, category, sampleName, uris, fileNames, nodeNames, thumbnailFileName, customDownloader
    ):
        assert Path(thumbnailFileName).is_file()
        self.sample_data.append(customDownloader)

    def _load_modules(self, directory):
        """Every Python file directly in `directory` is a module."""
        sys.path.insert(0, str(directory))
        for path in sorted(directory.glob("*.py"), reverse=True):
            spec = importlib.util.spec_from_file_location(path.stem, path)
            sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            assert (directory / "Resources/Icons" / f"{path.stem}.png").is_file()
            self.modules[path.stem] = getattr(module, path.stem)(ModuleDescription())

    def get_panel(self, name):
        """The module's widget, built on first use."""
        if name not in self.panels:
            parent = QtWidgets.QWidget()
            QtWidgets.QVBoxLayout(parent)
            parent.resize(480, 600)
            self.panels[name] = getattr(sys.modules[name], f"{name}Widget")(Wrapper(parent))
            self.panels[name].setup()
            parent.show()
        return self.panels[name]

    def enter_panel(self, name):
        if self._entered_panel:
            self._entered_panel.exit()
        self._entered_panel = self.get_panel(name)
        self._entered_panel.enter()
        return self.panels[name]

    def open_database(self, directory):
        directory.mkdir()
        slicer.dicomDatabase = dicom_database.Database(directory)

    def find_children(self, parent, class_name, name=""):
        return getattr(parent, "native", parent).findChildren(getattr(QtWidgets, class_name), *filter(None, [name]))

    def click(self, widget, position=None):
        QtTest.QTest.mouseClick(widget, QtCore.Qt.LeftButton, pos=position or widget.rect().center())

    def press_key(self, widget, key):
        QtTest.QTest.keyClick(widget, getattr(QtCore.Qt, key))

    def render_views(self):
        return self.native.layout.render()

    def close_panels(self):
        slicer.dicomDatabase = self._entered_panel = None
        while self.panels:
            panel = self.panels.popitem()[1]
            panel.cleanup()
            for selector in panel.parent.native.findChildren(QtWidgets.QWidget):
                selector.blockSignals(True)
                if isinstance(selector, widgets.qMRMLNodeComboBox):
                    selector.remove_observers()
            panel.parent.native.hide()


def _install_module(name, **members):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(members)
