"""Slicer --python-script run_module.py -- MODULE [ARGUMENT ...] does what `python -m MODULE` does, and exits."""

import os
import runpy
import sys
import traceback
from pathlib import Path

import slicer

# Slicer's own packages take precedence over the ones that the Makefile has installed for the tests.
sys.path += [str(Path(__file__).parents[1]), *os.environ.get("PCASYNTH_TEST_PACKAGES", "").splitlines()]
sys.argv = [argument for argument in sys.argv[1:] if argument != "--"]
exit_status = 1
try:
    runpy.run_module(sys.argv[0], run_name="__main__")
    exit_status = 0
except SystemExit as request:
    exit_status = int(request.code or 0)
except Exception:
    traceback.print_exc()
finally:
    slicer.util.exit(exit_status)
