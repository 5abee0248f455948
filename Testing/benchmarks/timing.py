import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import pca_synth
from paths import DATA, ENGINE_PYTHON
from slicer_backend import get_startup_environment


def time_command(*arguments, module="pca_synth", threads=None):
    """Wall time and peak memory of one `pcasynth` command in a subprocess, start-up included."""
    environment = get_startup_environment() | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    started = time.perf_counter()
    process = subprocess.Popen(
        [ENGINE_PYTHON, "-m", module, *map(str, arguments)], stdout=sys.__stderr__, env=environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{module} {arguments} failed")
    return {"seconds": round(time.perf_counter() - started, 2), "peak_gib": round(usage.ru_maxrss / 2**20, 2)}


def time_best_run(repeats, function):
    """The shortest time, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - started)
    return round(min(times), 3), result


def unpack_clinical_export(scratch):
    """The real 512×512×177 CT with its RTSTRUCT."""
    with tarfile.open(DATA / "formats/eclipse_head_phantom/dicom.tar.xz") as archive:
        archive.extractall(scratch / "export", filter="data")
    return scratch / "export"


def link_contoured_population(source, output_directory):
    """The population with its contours, as links."""
    for cohort_name in ("population", "population-contours"):
        for path in (source / cohort_name).glob("*/*"):
            link = output_directory / path.relative_to(source / cohort_name)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(path)
    return output_directory


def link_first_cases(cohort, count, scratch):
    directory = Path(tempfile.mkdtemp(dir=scratch))
    for case in sorted(cohort.glob("[!.]*/"))[:count]:
        (directory / case.name).symlink_to(case)
    return directory


def select_cohorts(source, count, scratch):
    """The contoured cases and the population: `contoured-COUNT` and `population-COUNT`, or the first `count` cases."""
    if not count:
        return source / "contoured", source / "population"
    if (source / f"contoured-{count}").exists():
        return source / f"contoured-{count}", source / f"population-{count}"
    if not (directory := scratch / f"{source.name}-{count}-contoured").exists():
        pca_synth.convert(source / "contoured", directory)
        for path in sorted(directory.glob("[!.]*/"))[int(count) :]:
            shutil.rmtree(path)
    return directory, source / "population"
