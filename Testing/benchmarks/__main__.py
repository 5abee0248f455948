"""The measurements in docs/benchmarks.md. Run `make benchmark NAME=...` on an otherwise idle machine."""

import argparse
import json
import tempfile
from importlib import import_module
from pathlib import Path

NAMES = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if "def run_benchmark" in path.read_text("utf-8")
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=NAMES)
parser.add_argument("options", nargs="*", metavar="key=value", help="Arguments of that benchmark's `run_benchmark`.")
parser.add_argument("--keep", type=Path, help="Work in this directory and keep it. Long benchmarks then resume.")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    work_directory = arguments.keep or Path(scratch)
    options = dict(option.split("=", 1) for option in arguments.options)
    work_directory.mkdir(parents=True, exist_ok=True)
    print(
        json.dumps(
            import_module(f"benchmarks.{arguments.name}").run_benchmark(work_directory.absolute(), **options), indent=2
        )
    )
