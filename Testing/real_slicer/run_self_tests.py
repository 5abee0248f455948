"""The three modules' self-tests. `make test-real-slicer` runs this in Slicer, through run_module.py."""

import sys

for name in ("PCASynth", "PCASynthTrain", "PCASynthSegment"):
    getattr(sys.modules[name], f"{name}Test")().runTest()
