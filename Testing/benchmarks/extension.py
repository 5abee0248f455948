"""The panels on OpenKBP: how fast the mode slider redraws, and each logic call's time.

`project=` is a project trained by the README's OpenKBP command. `pictures=docs/images` also saves the screenshots,
which needs the Slicer application.
`cohorts=` is a directory that the clinical benchmark kept, to time the same at clinical size.
"""

import os
import time
from pathlib import Path

import numpy as np
from PIL import Image

from panel_driver import PanelDriver
from paths import DATA, ENGINE_PYTHON
from slicer_backend import create_application


def run_benchmark(scratch, project, pictures="", cohorts=""):
    os.environ["PCASYNTH_PYTHON"] = ENGINE_PYTHON
    application, click_seconds = create_application(scratch), {}
    source = Path(cohorts or DATA / "openkbp")

    def time_click(driver, button):
        start_time = time.perf_counter()
        driver.click_button(button)
        click_seconds[button] = round(time.perf_counter() - start_time, 1)

    def save_screenshot(driver, name):
        if pictures:
            # The screenshots are for the manual, which should not show this computer's paths.
            aliases = {str(source): "openkbp", str(project): "project", ENGINE_PYTHON: "engine/bin/python"}
            application.save_screenshot(Path(pictures, f"{name}.png"), driver.panel, aliases)

    driver = PanelDriver(application, "PCASynth")
    for name, path in (
        ("Contoured", source / "contoured"),
        ("Population", source / "population"),
        ("Project", project),
    ):
        driver.enter_text(name, path)
    time_click(driver, "Check cases")
    for name in () if cohorts else ("Esophagus", "Larynx"):
        driver.toggle_item("Structures", name)
    for button in ("Open project", "Show registration"):
        time_click(driver, button)
    time_click(driver, "Show modes")
    redraw_seconds = []
    for step in [1] * 30 + [-1] * 60:
        start_time = time.perf_counter()
        driver.move_slider("deviations", step)
        application.render_views()
        redraw_seconds.append(time.perf_counter() - start_time)
    save_screenshot(driver, "pcasynth")
    time_click(driver, "Generate into scene")
    shape_logic = driver.panel.logic

    driver = PanelDriver(application, "PCASynthTrain")
    driver.wait_for_task()
    time_click(driver, "Resume")
    time_click(driver, "Open report")
    driver.enter_text("LoopScans", source / ("contoured" if cohorts else "contoured-extra"))
    for button in ("Suggest scans", "Open next"):
        time_click(driver, button)
    save_screenshot(driver, "train")
    driver.panel.loopSection.cleanup()
    driver.enter_text("ForecastSource", DATA / "sample-size-table.csv")
    driver.enter_text("ForecastFolder", scratch / "forecast")
    time_click(driver, "Run forecast")

    driver = PanelDriver(application, "PCASynthSegment")
    driver.wait_for_task()
    case = (source / "test", "pt_248") if cohorts else (source / "contoured-extra", "pt_002")
    volume, reference = shape_logic.loadCase(*case)
    driver.select_option("Volume", volume.GetName())
    time_click(driver, "Segment")
    driver.select_option("Reference", reference.GetName())
    time_click(driver, "Compute Dice")
    reference.SetDisplayVisibility(False)
    time_click(driver, "Show 3D")
    save_screenshot(driver, "segment")
    driver.enter_text("ExportFolder", scratch / "export")
    time_click(driver, "Export")
    if pictures:
        Image.fromarray(application.render_views()).save(Path(pictures, "slices.png"))
    return {
        "slider_seconds": {"median": round(np.median(redraw_seconds), 3), "longest": round(max(redraw_seconds), 3)},
        "clicks": click_seconds,
    }
