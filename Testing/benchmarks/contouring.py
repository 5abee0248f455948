"""The contouring loop at equal steps, with public contours standing in for the clinician's.

`task` is `sparse`, `estimates`, `fine-tuning`, `validation`, `suggestions` or `loop`; `data` and `count` are as for
`accuracy`, and `size` is the network's. With `steps=0`, the suggestions serve as atlases instead of training a network.
"""

import shutil
from contextlib import suppress
from statistics import fmean

import numpy as np
import SimpleITK as sitk

import pca_synth
from benchmarks.timing import link_contoured_population
from paths import DATA
from support import FIVE_ORGANS, keep_slices, read_array, read_rows

HELD_OUT_COUNT, RANDOM_CHOICE_COUNT = 20, 5
POOR_DICE, ROUND_COUNT = 0.7, 3


def copy_slices(case, directory, step):
    """A copy of `case` in `directory` with every `step`-th slice of each contour, and its last."""
    copy = shutil.copytree(case, directory / case.name, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
    for path in copy.glob("structures/*.nii.gz"):
        image = sitk.ReadImage(path)
        sparse = sitk.GetImageFromArray(keep_slices(sitk.GetArrayFromImage(image), [step]))
        sparse.CopyInformation(image)
        sitk.WriteImage(sparse, path)
    return copy


def count_drawn_slices(cases):
    paths = [path for case in cases for path in case.glob("structures/*.nii.gz")]
    return sum(int(read_array(path).any(axis=(1, 2)).sum()) for path in paths)


class Loop:
    def __init__(self, scratch, data, steps, count, size):
        self.settings = {"network": {"size": size}}
        self.source, suffix = DATA / data, f"-{count}" if count else ""
        self.root, self.steps = scratch / f"{self.source.name}{suffix}", steps
        self.population, self.structures = (
            self.source / f"population{suffix}",
            FIVE_ORGANS if data == "openkbp" else None,
        )
        self.cases = self.convert_cases(self.source / f"contoured{suffix}", "contoured")

    def convert_cases(self, source, name):
        if not (self.root / name).exists():
            pca_synth.convert(source, self.root / name, structures=self.structures)
        return sorted(path for path in (self.root / name).iterdir() if path.is_dir() and path.name[0] != ".")

    def run_project(self, name, cases, population=None):
        paths = {"population": population or self.population, "test": self.source / "test", "out": self.root / name}
        return pca_synth.run(cases, steps=self.steps, structures=self.structures, settings=self.settings, **paths)

    def measure_sparse(self):
        """All cases whole, every fourth slice of all, and whole cases with about as many slices as those."""
        sparse = [copy_slices(case, self.root / "every-fourth", 4) for case in self.cases]
        few = self.cases[: max(round(len(self.cases) * count_drawn_slices(sparse) / count_drawn_slices(self.cases)), 1)]
        return {
            name: {"slices": count_drawn_slices(cases), "dice": self.run_project(name, cases).scores.mean_dice}
            for name, cases in {"whole": self.cases, "sparse": sparse, "few-whole": few}.items()
        }

    def measure_loop(self):
        """From no contours: each round draws every fourth slice of one more scan, and fine-tunes. Writes loop.png."""
        import matplotlib.figure

        pool = {case.name: case for case in self.convert_cases(self.source / "train", "pool")}
        scans, figure, curves = self.root / "scans", matplotlib.figure.Figure(), {}
        for name, case in pool.items():
            shutil.copytree(case, scans / name, ignore=shutil.ignore_patterns("structures", ".*"), dirs_exist_ok=True)
        for strategy in ("suggested", "random"):
            project, drawn, curves[strategy] = self.root / strategy, [], []
            for name in np.random.default_rng(0).permutation(list(pool))[:ROUND_COUNT]:
                if strategy == "suggested":
                    options = {"count": 1, "project": project if drawn else None}
                    name = pca_synth.suggest_cases(scans, self.root / "suggestions", **options)[0].case
                drawn.append(copy_slices(pool[name], self.root / f"{strategy}-drawn" / str(len(drawn)), 4))
                if len(drawn) == 1:
                    result = self.run_project(strategy, drawn, scans)
                else:
                    pca_synth.add_cases(project, drawn[-1])
                    result = pca_synth.train(project, steps=self.steps // 2)
                curves[strategy].append((count_drawn_slices(drawn), round(result.scores.mean_dice, 3)))
        axes = figure.add_subplot(xlabel="Slices drawn", ylabel="Mean Dice on the test scans")
        for strategy, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), marker="o", label=strategy)
        axes.legend()
        figure.savefig(self.root / "loop.png")
        return curves

    def measure_estimates(self):
        return summarise_estimates(self.run_project("whole", self.cases))

    def measure_fine_tuning(self):
        """From the first case to the first three."""
        parent = self.run_project("fine-tuned", self.cases[:1])
        pca_synth.add_cases(parent.project, self.cases[1:3])
        return {
            "parent": parent.scores.mean_dice,
            "fine_tuned_for_a_quarter": pca_synth.train(parent.project, steps=self.steps // 4).scores.mean_dice,
            "from_scratch": pca_synth.train(parent.project, steps=self.steps, from_scratch=True).scores.mean_dice,
        }

    def measure_validation(self):
        result = self.run_project("whole", self.cases)
        overall = pca_synth.cross_validate_project(result.project).intervals[-1]
        return {"test": result.scores.mean_dice, "validation": [overall.low, overall.dice, overall.high]}

    def measure_suggestions(self):
        """Scored on population cases that could not be chosen. The networks train without a population."""
        has_train = (self.source / "train").exists()
        source = self.source / "train" if has_train else link_contoured_population(self.source, self.root / "paired")
        cases = self.convert_cases(source, "pool")
        pool, held_out = cases[:-HELD_OUT_COUNT], self.root / "held-out"
        for case in cases[-HELD_OUT_COUNT:]:
            shutil.copytree(case, held_out / case.name, dirs_exist_ok=True)
        suggested = [
            self.root / "pool" / each.case for each in pca_synth.suggest_cases(pool, self.root / "suggestions")
        ]
        choices = [np.random.default_rng(seed).permutation(pool) for seed in range(RANDOM_CHOICE_COUNT)]

        def score_choice(chosen):
            directory = self.root / f"{self.steps} steps" / "+".join(case.name for case in chosen)
            if not (directory / "scores.csv").exists():
                for case in chosen:
                    shutil.copytree(case, directory / "cases" / case.name, dirs_exist_ok=True)
                if self.steps:
                    options = {"steps": self.steps, "recipe": "standard", "settings": self.settings}
                    result = pca_synth.run(directory / "cases", out=directory / "project", **options)
                    pca_synth.segment(result.model, held_out, directory / "contours", allow_out_of_distribution=True)
                else:
                    options = {"method": "atlas", "settings": {"registration": {"mode": "fast"}}}
                    with suppress(pca_synth.InputError):
                        pca_synth.segment(directory / "cases", held_out, directory / "contours", **options)
                pca_synth.evaluate(directory / "contours", held_out, directory, structures=self.structures)
            return round(fmean(float(row["dice"]) for row in read_rows(directory / "scores.csv")), 3)

        return {
            count: {
                "suggested": score_choice(suggested[:count]),
                "random": [score_choice(each[:count]) for each in choices],
            }
            for count in (1, 3)
        }


def summarise_estimates(result):
    from scipy.stats import spearmanr

    estimates = {
        (table.parent.name, row["structure"]): float(row["estimated_dice"])
        for table in result.project.glob("segmentations/*/review.csv")
        for row in read_rows(table)
    }
    estimated, true = np.array(
        sorted((estimates[row.case, row.structure], row.dice) for row in result.scores.rows if row.reference_ml)
    ).T
    return {
        "rank_correlation": spearmanr(estimated, true).statistic,
        "bias": np.mean(estimated - true),
        "poor": int(np.sum(true < POOR_DICE)),
        "poor_in_worst_fifth": int(np.sum(true[: len(true) // 5] < POOR_DICE)),
    }


def run_benchmark(scratch, task, data="openkbp", steps="600", count=None, size="auto"):
    return getattr(Loop(scratch, data, int(steps), count, size), f"measure_{task.replace('-', '_')}")()
