"""Stubs of the CTK and Slicer widgets that we use, with the properties and signals of the real ones."""

import fnmatch

import vtk
from PySide6 import QtCore, QtWidgets
from PySide6.QtCore import Property, Signal


def create_property(kind, name, default, callback_name=None):
    def set_value(self, value):
        setattr(self, f"_{name}", value)
        if callback_name:
            getattr(self, callback_name)()

    return Property(kind, lambda self: getattr(self, f"_{name}", default), set_value)


def add_horizontal_layout(parent, *widgets):
    row = QtWidgets.QHBoxLayout(parent)
    row.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        row.addWidget(widget)


class ctkCollapsibleButton(QtWidgets.QGroupBox):
    text = Property(str, QtWidgets.QGroupBox.title, QtWidgets.QGroupBox.setTitle)
    collapsed = create_property(bool, "collapsed", False, "_update_height")

    def _update_height(self):
        self.setMaximumHeight(22 if self._collapsed else 16777215)


class ctkPathLineEdit(QtWidgets.QWidget):
    currentPathChanged, validInputChanged = Signal(str), Signal(bool)
    filters, nameFilters = create_property(int, "filters", 7), create_property(list, "nameFilters", [])
    showHistoryButton = create_property(bool, "showHistoryButton", True, "_detach_completer")

    def __init__(self):
        super().__init__()
        self.edit, self._valid = QtWidgets.QLineEdit(), False
        add_horizontal_layout(self, self.edit, QtWidgets.QToolButton(text="..."))
        self.edit.textChanged.connect(self._validate_path)
        self._completer = QtWidgets.QCompleter(self)
        self.edit.setCompleter(self._completer)

    def _detach_completer(self):
        self._completer.setWidget(None)

    def findChild(self, class_name):
        return super().findChild(getattr(QtWidgets, class_name))

    def _validate_path(self, text):
        patterns = self.property("nameFilters") or ["*"]
        was_valid, self._valid = self._valid, any(fnmatch.fnmatch(text, pattern) for pattern in patterns)
        if self._valid:
            self.currentPathChanged.emit(text)
        if self._valid != was_valid:
            self.validInputChanged.emit(self._valid)

    def setCurrentPath(self, path):
        self.edit.setText(path)

    currentPath = Property(str, lambda self: self.edit.text(), setCurrentPath)


class ctkSliderWidget(QtWidgets.QWidget):
    valueChanged = Signal(float)
    minimum, maximum = (
        create_property(float, "minimum", 0, "_update_range"),
        create_property(float, "maximum", 99, "_update_range"),
    )
    singleStep, decimals = create_property(float, "singleStep", 1, "_update_range"), create_property(int, "decimals", 2)
    value = Property(float, lambda self: self.slider.value() * self.property("singleStep"))

    def __init__(self):
        super().__init__()
        self.slider = QtWidgets.QSlider(QtCore.Qt.Horizontal)
        add_horizontal_layout(self, self.slider)
        self.slider.valueChanged.connect(lambda: self.valueChanged.emit(self.property("value")))

    def _update_range(self):
        self.slider.setRange(
            *(round(self.property(end) / self.property("singleStep")) for end in ("minimum", "maximum"))
        )


class qMRMLNodeComboBox(QtWidgets.QWidget):
    currentNodeIDChanged = Signal(str)
    nodeTypes, showChildNodeTypes = (
        create_property(list, "nodeTypes", []),
        create_property(bool, "showChildNodeTypes", True),
    )
    noneEnabled, addEnabled = create_property(bool, "noneEnabled", False), create_property(bool, "addEnabled", True)
    removeEnabled, selectNodeUponCreation = (
        create_property(bool, "removeEnabled", True),
        create_property(bool, "selectNew", True),
    )

    def __init__(self):
        super().__init__()
        self.box, self._scene, self._current = QtWidgets.QComboBox(), None, ""
        self._observer_tags = []
        add_horizontal_layout(self, self.box)
        self.box.currentIndexChanged.connect(self._emit_if_changed)

    def setMRMLScene(self, scene):
        self._scene = scene
        for event in (scene.NodeAddedEvent, scene.NodeRemovedEvent, scene.EndBatchProcessEvent):
            # Before other observers, as the real scene model is.
            self._observer_tags.append(scene.AddObserver(event, lambda *_: self._rebuild_items(), 10))
        self._rebuild_items()

    def remove_observers(self):
        while self._observer_tags:
            self._scene.RemoveObserver(self._observer_tags.pop())

    def _rebuild_items(self):
        with QtCore.QSignalBlocker(self.box):
            self.box.clear()
            self.box.addItem("None", "")
            for node in self._scene.GetNodes():
                if node.GetClassName() in self.property("nodeTypes") and not node.GetHideFromEditors():
                    self.box.addItem(node.GetName(), node.GetID())
            self.box.setCurrentIndex(max(self.box.findData(self._current), 0))
        self._emit_if_changed()

    def _emit_if_changed(self):
        previous, self._current = self._current, self.box.currentData()
        if previous != self._current:
            self.currentNodeIDChanged.emit(self._current)

    def setCurrentNodeID(self, node_id):
        self.box.setCurrentIndex(max(self.box.findData(node_id), 0))

    def currentNode(self):
        return self._scene.GetNodeByID(self._current) if self._current else None

    currentNodeID = Property(str, lambda self: self._current, setCurrentNodeID)


class qMRMLTableView(QtWidgets.QTableWidget):
    _node = None

    def setMRMLScene(self, scene):
        self.verticalHeader().hide()

    def mrmlTableNode(self):
        return self._node

    def setMRMLTableNode(self, node):
        self._node = node
        if node:
            node.AddObserver(vtk.vtkCommand.ModifiedEvent, lambda *_: self._rebuild_items())
        self._rebuild_items()

    def _rebuild_items(self):
        node = self._node
        self.setRowCount(node.GetNumberOfRows() if node else 0)
        self.setColumnCount(node.GetNumberOfColumns() if node else 0)
        for column in range(self.columnCount()):
            self.setHorizontalHeaderItem(column, QtWidgets.QTableWidgetItem(node.GetColumnName(column)))
            for row in range(self.rowCount()):
                self.setItem(row, column, QtWidgets.QTableWidgetItem(node.GetCellText(row, column)))
        self.resizeRowsToContents()


class qMRMLSegmentEditorWidget(QtWidgets.QWidget):
    """It has no effects. Like the real one, it needs its parameter node before its scene."""

    segmentationNodeSelectorVisible = create_property(bool, "segmentationSelector", True)
    sourceVolumeNodeSelectorVisible = create_property(bool, "volumeSelector", True)
    switchToSegmentationsButtonVisible = create_property(bool, "switchButton", True)
    node = active_effect = None

    def __init__(self):
        super().__init__()
        self._selectors = {
            name: qMRMLNodeComboBox() for name in ("SegmentationNodeComboBox", "SourceVolumeNodeComboBox")
        }

    def findChild(self, class_name, name):
        return self._selectors[name]

    def setMRMLScene(self, scene):
        assert self.node.GetScene() is scene
        assert all(each.signalsBlocked() for each in self._selectors.values()), "a selector could change the nodes"

    def setMRMLSegmentEditorNode(self, node):
        self.node = node

    def setSegmentationNode(self, segmentation):
        assert not segmentation.GetHideFromEditors()
        self.node.SetAndObserveSegmentationNode(segmentation)

    def setSourceVolumeNode(self, volume):
        self.node.SetAndObserveSourceVolumeNode(volume)

    def segmentationNode(self):
        return self.node.GetSegmentationNode()

    def sourceVolumeNode(self):
        return self.node.GetSourceVolumeNode()

    def setActiveEffectByName(self, name):
        self.active_effect = name
