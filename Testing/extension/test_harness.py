"""The harness refuses what PythonQt and the application refuse."""

import ctk
import pytest
import qt

from slicer_harness.pythonqt import slot_errors


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: qt.QLabel().text(),
        lambda: qt.QComboBox().count(),
        lambda: setattr(qt.QLabel(), "mine", 1),
        lambda: setattr(qt.QLabel(), "text", 5),
        lambda: qt.QPushButton(text="keyword"),
        lambda: qt.QDoubleSpinBox().valueChanged.connect(print),
        lambda: qt.QPushButton().connect("pressed(int)", print),
        lambda: qt.Qt.CheckState.Checked,
        lambda: ctk.ctkPathLineEdit().edit,
        lambda: ctk.ctkPathLineEdit.Dirs,
    ],
)
def test_adapter_rejects_calls_invalid_in_pythonqt(invalid_call):
    with pytest.raises((AttributeError, TypeError, ValueError)):
        invalid_call()


def test_slot_exception_is_recorded():
    button = qt.QPushButton()
    button.connect("clicked()", lambda: 1 / 0)
    button.native.click()
    assert isinstance(slot_errors.pop(), ZeroDivisionError)
