"""These tests run in a separate process, which is Slicer's or emulates it, and must not import torch."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from paths import ENGINE_PYTHON, FAST_SETTINGS
from slicer_backend import SLICER_LAUNCHER, create_application

_home = tempfile.TemporaryDirectory(prefix="slicer é ")
os.environ.pop("PCASYNTH_PYTHON", None)
_application = create_application(_home.name)
collect_ignore = ["test_harness.py" if SLICER_LAUNCHER else "test_application.py"]


@pytest.fixture(autouse=True)
def application():
    import qt
    import slicer

    from PCASynthLib.task import Task

    qt.QSettings().setValue("PCASynth/EnginePython", ENGINE_PYTHON)
    for key in ("LastProject", "RecentModels"):
        qt.QSettings().remove(f"PCASynth/{key}")
    _application.dialogs.clear()
    _application.confirms_dialogs = True
    yield _application
    assert not Task.runningTasks
    _application.close_panels()
    slicer.mrmlScene.Clear(False)
    errors, _application.slot_errors[:] = list(_application.slot_errors), []
    assert not errors
    assert "torch" not in sys.modules
    assert not list(_application.temporary_directory.iterdir()), "patient data was left in the temporary directory"


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """The parent directory of the three phantom cohorts."""
    import qt

    from PCASynth import PCASynthLogic

    qt.QSettings().setValue("PCASynth/EnginePython", ENGINE_PYTHON)
    return Path(PCASynthLogic().makeSampleData(tmp_path_factory.mktemp("phantoms"), small=True)[0]).parent


@pytest.fixture(scope="session")
def project(phantoms, tmp_path_factory):
    """A trained project, shared by many tests: copy it before changing it."""
    from scene_helpers import run_cli

    directory = tmp_path_factory.mktemp("project")
    cohorts = phantoms / "contoured", "--population", phantoms / "population"
    options = "--structures", "Parotid_L,Parotid_R,Bone_Mandible", "--steps", 80, "--settings", FAST_SETTINGS
    run_cli("run", *cohorts, *options, "--out", directory)
    return directory
