"""The only Qt, CTK and Slicer widget members that the extension may use.

Each was looked up in PythonQt's generated wrappers, in CTK's headers or in Slicer 5.12's. Do the same before
adding one. PythonQt exposes a Qt property as an attribute, which hides its getter.
"""

from typing import NamedTuple


class Members(NamedTuple):
    base: str | None
    properties: str = ""
    methods: str = ""
    signals: str = ""
    """Full signatures. One that is overloaded can be connected only by its signature."""


API = {
    "QObject": Members(None, "objectName", "blockSignals"),
    "QTimer": Members("QObject", "interval", "start stop", "timeout()"),
    "QSettings": Members("QObject", "", "value setValue remove"),
    "QVBoxLayout": Members("QObject", "", "addWidget addLayout addStretch"),
    "QHBoxLayout": Members("QObject", "", "addWidget"),
    "QFormLayout": Members("QObject", "", "addRow"),
    "QWidget": Members(
        "QObject", "enabled visible toolTip styleSheet minimumWidth minimumHeight maximumHeight", "layout"
    ),
    "QLabel": Members("QWidget", "text textFormat wordWrap textInteractionFlags"),
    "QLineEdit": Members("QWidget", "text", "setText completer", "textChanged(QString)"),
    "QCompleter": Members("QObject", "", "setWidget"),
    "QPushButton": Members("QWidget", "text", "", "clicked() clicked(bool)"),
    "QCheckBox": Members("QWidget", "checked", "setChecked", "toggled(bool)"),
    "QProgressBar": Members("QWidget", "value", "setRange"),
    "QComboBox": Members(
        "QWidget",
        "count currentText currentIndex",
        "addItems clear setCurrentText",
        "currentTextChanged(QString) activated(int) activated(QString)",
    ),
    "QDoubleSpinBox": Members(
        "QWidget", "value decimals maximum", "setRange setValue", "valueChanged(double) valueChanged(QString)"
    ),
    "QListWidget": Members(
        "QWidget",
        "count currentRow wordWrap",
        "addItems clear item",
        "itemChanged(QListWidgetItem*) itemClicked(QListWidgetItem*)",
    ),
    "QPlainTextEdit": Members("QWidget", "readOnly maximumBlockCount", "appendPlainText"),
    "QListWidgetItem": Members(None, "", "text checkState setCheckState"),
    "ctkCollapsibleButton": Members("QWidget", "text collapsed"),
    "ctkPathLineEdit": Members(
        "QWidget",
        "currentPath filters nameFilters showHistoryButton",
        "setCurrentPath findChild",
        "currentPathChanged(QString) validInputChanged(bool)",
    ),
    "ctkSliderWidget": Members("QWidget", "value minimum maximum singleStep decimals", "", "valueChanged(double)"),
    "qMRMLNodeComboBox": Members(
        "QWidget",
        "currentNodeID nodeTypes showChildNodeTypes noneEnabled addEnabled removeEnabled selectNodeUponCreation",
        "setMRMLScene currentNode setCurrentNodeID",
        "currentNodeIDChanged(QString)",
    ),
    "qMRMLSegmentEditorWidget": Members(
        "QWidget",
        "segmentationNodeSelectorVisible sourceVolumeNodeSelectorVisible switchToSegmentationsButtonVisible",
        "setMRMLScene setMRMLSegmentEditorNode setSegmentationNode setSourceVolumeNode setActiveEffectByName findChild",
    ),
    "qMRMLTableView": Members("QWidget", "", "setMRMLScene setMRMLTableNode mrmlTableNode horizontalHeader"),
    "QHeaderView": Members("QWidget", "", "setSectionResizeMode"),
    "qSlicerApplication": Members(
        "QObject", "temporaryPath", "processEvents layoutManager", "aboutToQuit() startupCompleted()"
    ),
}
