"""Each command's wall time and peak memory, start-up included, at three sizes.

`small` is OpenKBP as it is, and `tenfold` has ten times its cases. `clinical` is the patients of `small` resampled to
512×512 at 1×1×2.5 mm, and, for `inspect` and `convert`, the real 512×512×177 DICOM export.
"""

import shutil

import pca_synth
from benchmarks.clinical import write_cohort
from benchmarks.timing import link_contoured_population, time_command, unpack_clinical_export
from paths import DATA
from pca_synth.cohort.discovery import find_cases
from support import FIVE_ORGANS

CONTOURED_COUNT, POPULATION_COUNT = 3, 6


def copy_cohorts(directory, size, factor):
    """The contoured cases, the population, and the cases that are segmented."""
    cases = find_cases(link_contoured_population(DATA / "openkbp", directory / "links"))
    counts = {"contoured": CONTOURED_COUNT, "population": POPULATION_COUNT * factor, "new": factor}
    for cohort, count in counts.items():
        chosen, cases = cases[:count], cases[count:]
        if size == "clinical":
            write_cohort(chosen, directory / cohort)
        else:
            for case in chosen:
                pca_synth.convert(case.path, directory / cohort, structures=FIVE_ORGANS)
    return [directory / cohort for cohort in counts]


def time_commands(directory, size):
    factor = 10 if size == "tenfold" else 1
    contoured, population, new = copy_cohorts(directory, size, factor)
    project, contours, scores = directory / "project", directory / "contours", directory / "scores"
    export = unpack_clinical_export(directory) if size == "clinical" else new
    first, second, _ = sorted(contoured.glob("[!.]*/"))
    commands = {
        "inspect": ("inspect", export),
        "convert to NIfTI": ("convert", export, "--out", directory / "nifti"),
        "convert to RTSTRUCT": ("convert", export, "--out", directory / "rtstruct", "--format", "rtstruct"),
        "convert to SEG": ("convert", export, "--out", directory / "seg", "--format", "dicom-seg"),
        "register": ("register", first, second, "--out", directory / "pair"),
        "suggest": ("suggest", population, "--out", directory / "first"),
        "learn": ("learn", contoured, "--population", population, "--out", project),
        "synthesize": ("synthesize", project, "--count", 6 * factor, "--out", directory / "synthetic"),
        "train": ("train", project, "--steps", 40),
        "suggest with a model": ("suggest", population, "--project", project, "--out", directory / "next"),
        "segment": ("segment", project, new, "--out", contours),
        "segment by atlases": ("segment", project, new, "--method", "atlas", "--out", directory / "voted"),
        "evaluate": ("evaluate", contours, new, "--out", scores),
        "compare": ("compare", scores, scores),
        "make-report": ("make-report", project),
        "add": ("add", project, new),
    }
    results = {name: time_command(*command) for name, command in commands.items()}
    shutil.rmtree(directory)
    return results


def run_benchmark(scratch, sizes="small,tenfold,clinical"):
    return {
        "--help": time_command("--help"),
        "forecast": time_command("forecast", DATA / "sample-size-table.csv", "--out", scratch / "forecast"),
    } | {size: time_commands(scratch / size, size) for size in sizes.split(",")}
