"""Widget factories for the panels. Each widget is synchronised with the module's parameter node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ctk
import qt
import slicer

# ctkPathLineEdit.Dirs and .Files. PythonQt does not expose the values of a type that is declared only as flags.
DIRECTORIES_FILTER, FILES_FILTER = 0x001, 0x002


@dataclass
class _Field:
    read: Callable[[], str] | None
    """None for a read-only widget."""
    write: Callable[[str], None]
    default: str
    isNode: bool = False
    isKept: bool = False
    displayedValue: str | None = None
    """The parameter's value when the widget was last synchronised."""


class Form:
    """Builds a panel, section by section. A widget's `key` is its object name and its parameter's name."""

    def __init__(self, layout: Any, getParameterNode: Callable[[], Any]) -> None:
        self._layout, self._getParameterNode = layout, getParameterNode
        self._rows: Any = None
        self._fields: dict[str, _Field] = {}
        self._isLoading = False
        self.buttons: list[Any] = []

    def addSection(self, title: str, collapsed: bool = False) -> Any:
        section = ctk.ctkCollapsibleButton()
        section.text = section.objectName = title
        self._layout.addWidget(section)
        self._rows = qt.QFormLayout(section)
        section.collapsed = collapsed
        return section

    def addWidget(self, key: str, label: str | None, toolTip: str, widget: Any) -> Any:
        widget.objectName, widget.toolTip = key, toolTip
        if label:
            self._rows.addRow(f"{label}:", widget)
        else:
            self._rows.addRow(widget)
        return widget

    def addLabel(self, key: str, toolTip: str) -> Any:
        return self.addWidget(key, None, toolTip, createPlainLabel())

    def addPathEdit(
        self, key: str, label: str, toolTip: str, pattern: str | None = None, default: str = "", isKept: bool = False
    ) -> Any:
        """Selects a directory or, with a file name `pattern`, a file. With `isKept`, it outlasts the scene."""
        edit = self.addWidget(key, label, toolTip, ctk.ctkPathLineEdit())
        edit.filters = FILES_FILTER if pattern else DIRECTORIES_FILTER
        edit.nameFilters = [pattern] if pattern else []
        edit.showHistoryButton = False
        # That deletes the completer's widget. Text dropped before the field has had the focus would crash Slicer.
        lineEdit = edit.findChild("QLineEdit")
        lineEdit.completer().setWidget(lineEdit)
        self._bindField(
            key, _Field(lambda: edit.currentPath, edit.setCurrentPath, default, isKept=isKept), edit.currentPathChanged
        )
        # `currentPathChanged` is not emitted for text that `pattern` rejects, including the empty string.
        edit.validInputChanged.connect(lambda _: self.storeParameter(key))
        return edit

    def addLineEdit(self, key: str, label: str, toolTip: str, default: str = "") -> Any:
        edit = self.addWidget(key, label, toolTip, qt.QLineEdit())
        self._bindField(key, _Field(lambda: edit.text, edit.setText, default), edit.textChanged)
        return edit

    def addComboBox(self, key: str, label: str, toolTip: str, options: Sequence[str]) -> Any:
        """The first option is the default."""
        box = self.addWidget(key, label, toolTip, qt.QComboBox())
        box.addItems(list(options))
        self._bindField(key, _Field(lambda: box.currentText, box.setCurrentText, options[0]), box.currentTextChanged)
        return box

    def addCheckBox(self, key: str, label: str, toolTip: str) -> Any:
        """Unchecked by default."""
        box = self.addWidget(key, None, toolTip, qt.QCheckBox(label))
        field = _Field(lambda: str(box.checked), lambda text: box.setChecked(text == "True"), "False")
        self._bindField(key, field, box.toggled)
        return box

    def addSpinBox(
        self, key: str, label: str, toolTip: str, limits: tuple[float, float], default: float, decimals: int = 0
    ) -> Any:
        box = self.addWidget(key, label, toolTip, qt.QDoubleSpinBox())
        box.decimals = decimals
        box.setRange(*limits)
        self._bindField(key, _Field(lambda: str(box.value), lambda text: box.setValue(float(text)), str(default)))
        box.connect("valueChanged(double)", lambda _: self.storeParameter(key))
        return box

    def addNodeSelector(self, key: str, label: str, toolTip: str, nodeType: str) -> Any:
        box = self.addWidget(key, label, toolTip, slicer.qMRMLNodeComboBox())
        box.nodeTypes = [nodeType]
        box.showChildNodeTypes = box.addEnabled = box.removeEnabled = box.selectNodeUponCreation = False
        box.noneEnabled = True
        box.setMRMLScene(slicer.mrmlScene)
        self._bindField(
            key, _Field(lambda: box.currentNodeID, box.setCurrentNodeID, "", isNode=True), box.currentNodeIDChanged
        )
        return box

    def addTableView(self, key: str, toolTip: str) -> Any:
        """Shows the table that the parameter node refers to as `key`, when there is one."""
        view = self.addWidget(key, None, toolTip, slicer.qMRMLTableView())
        view.minimumHeight = 170
        view.horizontalHeader().setSectionResizeMode(qt.QHeaderView.ResizeToContents)
        view.setMRMLScene(slicer.mrmlScene)

        def updateWidget(nodeID: str) -> None:
            table = slicer.mrmlScene.GetNodeByID(nodeID) if nodeID else None
            if table is not view.mrmlTableNode():
                view.setMRMLTableNode(table)
            view.visible = table is not None

        self.watchParameter(key, updateWidget, isNode=True)
        return view

    def addButtonRow(self, *actions: tuple[str, str, Callable[[], None]]) -> None:
        """A row of buttons, each (text, tooltip, slot), that are disabled while a task runs."""
        row = qt.QHBoxLayout()
        for text, toolTip, slot in actions:
            self.buttons.append(createButton(text, toolTip, slot))
            row.addWidget(self.buttons[-1])
        self._rows.addRow(row)

    def watchParameter(self, key: str, updateWidget: Callable[[str], None], isNode: bool = False) -> None:
        """Call `updateWidget` with the value of `key` whenever the parameter node is modified."""
        self._fields[key] = _Field(None, updateWidget, "", isNode)

    def _bindField(self, key: str, field: _Field, changedSignal: Any = None) -> None:
        self._fields[key] = field
        if changedSignal is not None:
            changedSignal.connect(lambda _: self.storeParameter(key))

    def storeParameter(self, key: str) -> None:
        # Node selectors are repopulated while a scene closes or loads; those signals are not user input.
        if self._isLoading or slicer.mrmlScene.IsBatchProcessing():
            return
        field, node = self._fields[key], self._getParameterNode()
        field.displayedValue = field.read() if field.read else ""
        if field.isKept:
            field.default = field.displayedValue
        if field.isNode:
            node.SetNodeReferenceID(key, field.displayedValue or None)
        else:
            node.SetParameter(key, field.displayedValue)

    def loadParameters(self) -> None:
        if self._isLoading:
            return
        node, self._isLoading = self._getParameterNode(), True
        try:
            for key, field in self._fields.items():
                if field.isNode:
                    value = node.GetNodeReferenceID(key) or ""
                else:
                    value = node.GetParameter(key) if node.HasParameter(key) else field.default
                # Only a changed parameter is written, so that text being typed is not overwritten.
                if field.read is None or (value != field.displayedValue and value != field.read()):
                    field.write(value)
                field.displayedValue = value
                if field.isKept:
                    field.default = value
        finally:
            self._isLoading = False


def createPlainLabel() -> Any:
    """For text that may hold users' names and paths, which Qt would otherwise interpret as HTML."""
    label = qt.QLabel()
    label.textFormat, label.wordWrap = qt.Qt.PlainText, True
    label.textInteractionFlags = qt.Qt.TextSelectableByMouse
    # A long path must wrap or be truncated, not widen the panel.
    label.minimumWidth = 1
    return label


def setText(label: Any, text: str) -> None:
    label.text, label.visible = text, bool(text)


def createButton(text: str, toolTip: str, slot: Callable[[], None]) -> Any:
    widget = qt.QPushButton(text)
    widget.objectName, widget.toolTip = text, toolTip
    widget.connect("clicked()", slot)
    return widget


def replaceItems(box: Any, labels: Sequence[str]) -> None:
    """Replace the items of `box`, keeping the selection if it is in `labels`."""
    selectedText = box.currentText
    box.clear()
    box.addItems(list(labels))
    box.setCurrentText(selectedText)


def fillCheckList(box: Any, items: Sequence[tuple[str, bool]]) -> None:
    box.blockSignals(True)
    box.clear()
    box.addItems([text for text, _ in items])
    for row, (_, isChecked) in enumerate(items):
        box.item(row).setCheckState(qt.Qt.Checked if isChecked else qt.Qt.Unchecked)
    box.blockSignals(False)


def listCheckStates(box: Any) -> list[tuple[str, bool]]:
    return [(item.text(), item.checkState() == qt.Qt.Checked) for item in map(box.item, range(box.count))]
