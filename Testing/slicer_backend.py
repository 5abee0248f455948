"""The choice between the harness and, if PCASYNTH_TEST_SLICER names its launcher, the Slicer application."""

import os
import subprocess
import sys

from paths import ENGINE_PYTHON, MODULE_PATHS, ROOT

SLICER_LAUNCHER = os.environ.get("PCASYNTH_TEST_SLICER")


def create_application(directory):
    """`directory` holds its temporary files."""
    if SLICER_LAUNCHER:
        from real_slicer.application import Application

        return Application(directory)
    from slicer_harness.application import Application

    if Application.instance:
        return Application.instance
    os.environ["XDG_DATA_HOME"] = str(directory)
    return Application(directory, MODULE_PATHS)


def get_startup_environment():
    """The environment without the variables that the launcher sets for Slicer's own Python."""
    return sys.modules["slicer"].util.startupEnvironment() if SLICER_LAUNCHER else dict(os.environ)


def run_script(
    directory, script, *arguments, modules=MODULE_PATHS, python=ENGINE_PYTHON, variables=None, has_window=False
):
    """Runs `script` in another Slicer, whose files are in `directory`. If `python` is None, it has no engine."""
    environment = get_startup_environment() | {"PCASYNTH_PYTHON": python or ""} | (variables or {})
    environment |= {f"XDG_{kind}_HOME": str(directory / "home") for kind in ("DATA", "CONFIG")}
    if SLICER_LAUNCHER:
        options = (
            "--no-splash",
            *["--no-main-window"] * (not has_window),
            "--additional-module-paths",
            *modules,
            "--python-script",
        )
        command = [SLICER_LAUNCHER, *options, directory / script, *arguments]
    else:
        environment["PYTHONPATH"], paths = str(ROOT / "Testing"), os.pathsep.join(map(str, modules))
        command = [sys.executable, "-m", "slicer_harness", directory / "slicer", paths, script, *arguments]
    return subprocess.run(list(map(str, command)), env=environment, cwd=directory, capture_output=True, text=True)
