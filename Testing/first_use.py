"""Run in a Slicer with no engine, with the arguments WHEELS and CASES. It writes first_use.json."""

import json
import sys
from pathlib import Path

import slicer

from panel_driver import PanelDriver
from slicer_backend import create_application

driver = PanelDriver(create_application(Path.cwd()), "PCASynth")
for module in ("PCASynthTrain", "PCASynthSegment"):
    slicer.util.getModuleWidget(module)
assert "not set up" in driver.get_text("engineStatus")
driver.enter_text("Wheels", sys.argv[1])
driver.enter_text("Contoured", sys.argv[2])
driver.click_button("Check cases")
package_paths = [sys.modules[name].__file__ for name in ("pca_synth", "PCASynthLib")]
Path("first_use.json").write_text(json.dumps([driver.get_text(), driver.get_text("engineStatus"), package_paths]))
