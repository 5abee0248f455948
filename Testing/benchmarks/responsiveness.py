"""The longest stall of the event loop after each click, on 512×512×177 DICOM series."""

import os
import shutil
import time

from benchmarks.timing import time_command, unpack_clinical_export
from paths import ENGINE_PYTHON, FAST_SETTINGS
from slicer_backend import create_application


def run_benchmark(scratch):
    project, scans = scratch / "project", scratch / "scans"
    if not scans.exists():
        export = unpack_clinical_export(scratch)
        options = "--structures", "Brainstem,CTV", "--steps", 30, "--settings", FAST_SETTINGS
        time_command("run", export, *options, "--out", project)
        for name in "abc":
            shutil.copytree(export, scans / name, ignore=shutil.ignore_patterns("RS*"))
    os.environ["PCASYNTH_PYTHON"] = ENGINE_PYTHON
    application = create_application(scratch)
    import qt

    from panel_driver import PanelDriver, wait_until
    from PCASynthLib.task import Task

    ticks, results, timer = [], {}, qt.QTimer()
    timer.timeout.connect(lambda: ticks.append(time.perf_counter()))
    timer.start(5)

    def measure_click(driver, button, is_ready=None):
        ticks[:] = [started := time.perf_counter()]
        driver.click_button(button, wait=False)
        wait_until(is_ready or (lambda: driver.panel.task is None))
        seconds = time.perf_counter() - started
        wait_until(lambda: not Task.runningTasks)
        stall = max(later - earlier for earlier, later in zip(ticks, [*ticks[1:], time.perf_counter()], strict=True))
        results[button] = {"seconds": round(seconds, 2), "stall": round(stall, 2), "status": driver.get_text()[:60]}

    driver = PanelDriver(application, "PCASynthTrain")
    # The scans are copies of one, which `suggest` would offer only once.
    loop = driver.panel.loopSection.loop = driver.panel.logic.createLoop(scans, project)
    loop.suggestions = [{"case": name, "reason": ""} for name in "abc"]
    measure_click(driver, "Open next")
    measure_click(driver, "Accept and next", lambda: loop.current.name == "b")
    volume, segmentation = loop.current.volume, loop.current.segmentation

    driver = PanelDriver(application, "PCASynthSegment")
    driver.wait_for_task()
    driver.toggle_check_box("AllowOutOfDistribution")
    driver.enter_text("ExportFolder", scratch / "contours")
    for button in ("Segment", "Show 3D", "Export"):
        measure_click(driver, button)

    driver = PanelDriver(application, "PCASynth")
    for name, node in {"PlanningVolume": volume, "PlanningContours": segmentation, "NewVolume": volume}.items():
        driver.select_option(name, node.GetName())
    measure_click(driver, "Propagate")
    return results
