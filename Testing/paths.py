"""Paths and requirements of the tests. Both sides of the process boundary import this, so it needs only pytest."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FAST_SETTINGS = ROOT / "Testing/fast_settings.toml"
DATA = Path(os.environ.get("PCASYNTH_TEST_DATA", ROOT.parent / "shared" / "data")).absolute()
ENGINE_PYTHON = os.environ.get("PCASYNTH_TEST_PYTHON", sys.executable)
WHEELS = ROOT / ".cache/wheels"
MODULE_PATHS = [ROOT / name for name in ("PCASynthSegment", "PCASynthTrain", "PCASynth")]


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_or_fail(f"{program} is not installed")


def get_wheel_directory():
    if not any(WHEELS.glob("torch-*.whl")):
        skip_or_fail(f"no wheels in {WHEELS}; run the tests through make")
    return WHEELS
