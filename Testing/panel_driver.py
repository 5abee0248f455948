"""Driving a panel with mouse and keyboard events, through its visible and enabled widgets only.

It works in the harness and in the Slicer application, so it reads Qt properties with `property`.
"""

import time

import slicer

import waiting

DISPLAYED_PROPERTIES = ("currentPath", "currentText", "value", "plainText", "text")


def process_events():
    time.sleep(0.01)
    slicer.app.processEvents()


def wait_until(condition, timeout_seconds=240):
    return waiting.wait_until(condition, timeout_seconds, process_events)


class PanelDriver:
    def __init__(self, application, module):
        self._application, self.panel = application, application.enter_panel(module)

    def find_widget(self, name):
        (widget,) = self._application.find_children(self.panel.parent, "QWidget", name)
        return widget

    def _get_usable_widget(self, name, part_class=None):
        """With `part_class`, the child of that class if the widget is a composite one."""
        widget = self.find_widget(name)
        if widget.parent().property("collapsed"):
            widget.parent().setProperty("collapsed", False)
        slicer.app.processEvents()
        assert widget.property("visible") and widget.property("enabled"), f"{name} is hidden or disabled"
        assert widget.property("toolTip"), f"{name} has no tooltip"
        return next(iter(self._application.find_children(widget, part_class)), widget) if part_class else widget

    def click_button(self, name, wait=True):
        self._application.click(self._get_usable_widget(name))
        if wait:
            self.wait_for_task()

    def wait_for_task(self):
        wait_until(lambda: self.panel.task is None)
        if self._application.slot_errors:
            raise self._application.slot_errors.pop()

    def enter_text(self, name, text):
        edit = self._get_usable_widget(name, "QLineEdit")
        # The text arrives without the focus, as it does by drag and drop.
        assert not edit.completer() or edit.completer().widget(), f"text dropped on {name} would crash Slicer"
        edit.selectAll()
        edit.insert(str(text))
        self._application.press_key(edit, "Key_Enter")
        # A spin box discards a number that has too many decimals.
        value = self.get_text(name)
        assert value == type(value)(text), f"{name} has {value!r} instead of {text!r}"

    def select_option(self, name, text):
        box = self._get_usable_widget(name, "QComboBox")
        assert box.findText(text) >= 0, f"{name} does not offer {text}"
        box.setCurrentIndex(box.findText(text))

    def toggle_check_box(self, name):
        self._application.press_key(self._get_usable_widget(name), "Key_Space")

    def toggle_item(self, name, text):
        box = self._get_usable_widget(name)
        box.setCurrentRow(self.list_items(name).index(text))
        self._application.press_key(box, "Key_Space")

    def click_item(self, name, row):
        box = self._get_usable_widget(name)
        self._application.click(box.viewport(), box.visualItemRect(box.item(row)).center())
        self.wait_for_task()

    def list_items(self, name):
        box = self.find_widget(name)
        return [box.item(row).text() for row in range(box.property("count"))]

    def list_check_states(self, name):
        box = self.find_widget(name)
        states = (box.item(row).checkState() for row in range(box.property("count")))
        return [bool(getattr(state, "value", state)) for state in states]

    def list_rows(self, name):
        """The cells that a table view displays."""
        model = self.find_widget(name).model()
        columns = range(model.columnCount())
        return [[model.index(row, column).data() for column in columns] for row in range(model.rowCount())]

    def move_slider(self, name, steps):
        slider = self._get_usable_widget(name, "QSlider")
        for _ in range(abs(steps)):
            self._application.press_key(slider, "Key_Right" if steps > 0 else "Key_Left")

    def get_text(self, name="status"):
        """A spin box gives a number."""
        values = map(self.find_widget(name).property, DISPLAYED_PROPERTIES)
        return next(value for value in values if value is not None)

    def get_node_name(self, name):
        node = self.find_widget(name).currentNode()
        return node.GetName() if node else None
