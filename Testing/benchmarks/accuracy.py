"""Recipes, ablations and peers at equal training time, from `pcasynth run` to Dice on the test cohort.

`jobs` trainings run side by side, and share the cores equally. A row's p is that of a paired Wilcoxon test against
the first row, on each case's mean over structures and seeds. `count` is as for `select_cohorts`. `steps`
replaces `minutes` for our own rows, and `size=small` gives a GPU the network of a CPU. The time of `whole-run`
is that from the cohorts to the model, with registration.
"""

import json
import os
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev

from benchmarks.timing import link_contoured_population, link_first_cases, select_cohorts, time_command
from paths import DATA
from pca_synth.evaluation.comparison import compare_models
from pca_synth.io.parallel import get_worker_count
from support import FIVE_ORGANS, read_rows

ROWS = {
    "default": "",
    "half-time": "",
    "standard": 'recipe = "standard"',
    "no-pca": "synthesis.shape_probability = 0",
    "vnet": 'network.kind = "vnet"',
    "no-pretraining": "network.pretrained = false",
    "no-teaching": "teaching.share = 0",
    "appearance": "synthesis.appearance = 0.7",
    "plain-training": 'training = {optimiser = "adam", dice = "plain", averaging = false}',
    "pca-paper": 'recipe = "pca-paper"',
    "pca-paper-small": 'recipe = "pca-paper"\nnetwork.size = "small"',
    "unet-paper": 'recipe = "unet-paper"',
    "ceiling": 'recipe = "standard"',
    "segresnet": None,
    "nnunet": None,
    "slice-network": 'network.kind = "resnet"',
    "multi-atlas": None,
    "whole-run": None,
}
POOR_DICE = 0.6


def run_benchmark(
    scratch,
    data="openkbp",
    minutes="10",
    rows="default",
    seeds="0",
    jobs="1",
    count=None,
    steps=None,
    size=None,
    scan_count=None,
):
    """`scan_count` limits the population of the row `whole-run`."""
    source = DATA / data
    root, (contoured, scans) = scratch / f"{source.name}-{count or 'all'}", select_cohorts(source, count, scratch)
    structures = ("--structures", ",".join(FIVE_ORGANS)) if data == "openkbp" else ()
    population, threads = ("--population", scans), get_worker_count() // int(jobs)
    if not (root / "learnt/project.json").exists():
        time_command("learn", contoured, *population, *structures, "--out", root / "learnt")
    results = root / (size or "") / (f"{steps} steps" if steps else f"{minutes} minutes on {threads} cores")

    def segment_and_score(project, *options):
        """Returns the cost of segmenting."""
        cost = time_command("segment", project, source / "test", *options, "--out", project / "segmentations")
        time_command("evaluate", project / "segmentations", source / "test", *structures, "--out", project)
        return cost

    def run_experiment(row, seed):
        output_directory = results / f"{row}-{seed}"
        if (output_directory / "cost.json").exists():
            return
        if not output_directory.exists() and row != "whole-run":
            shutil.copytree(
                root / "learnt", output_directory, copy_function=os.link, ignore=shutil.ignore_patterns(".lock")
            )
        if row == "multi-atlas":
            cost = segment_and_score(output_directory, "--method", "atlas")
        elif row == "whole-run":
            options = "--minutes", minutes, "--seed", seed, "--out", output_directory
            subset = link_first_cases(scans, int(scan_count), scratch) if scan_count else scans
            cost = time_command("run", contoured, "--population", subset, *structures, *options, threads=threads)
            segment_and_score(output_directory, "--allow-out-of-distribution")
        elif row == "nnunet":
            arguments = output_directory, contoured, source / "test", minutes, seed
            cost = time_command(*arguments, module="benchmarks.nnunet_peer", threads=threads)
        elif row == "segresnet":
            cost = time_command(
                output_directory, source / "test", minutes, seed, module="benchmarks.segresnet", threads=threads
            )
        else:
            (output_directory / "settings.toml").write_text(ROWS[row] + (f'\nnetwork.size = "{size}"' if size else ""))
            cases = [contoured, *population]
            if row == "ceiling":
                cases = [link_contoured_population(source, root / "paired")]
            options = ("--steps", steps) if steps else ("--minutes", float(minutes) / (2 if row == "half-time" else 1))
            options += "--settings", output_directory / "settings.toml"
            options += "--test", source / "test", "--seed", seed, "--out", output_directory
            cost = time_command("run", *cases, *structures, *options, threads=threads)
        (output_directory / "cost.json").write_text(json.dumps(cost))

    with ThreadPoolExecutor(int(jobs)) as pool:
        list(pool.map(lambda run: run_experiment(*run), [(r, s) for s in seeds.split(",") for r in rows.split(",")]))
    return _summarise_runs({row: sorted(p.parent for p in results.glob(f"{row}-[0-9]*/cost.json")) for row in ROWS})


def _summarise_runs(runs):
    summary, by_case = {}, {}
    for row, directories in ((row, directories) for row, directories in runs.items() if directories):
        scores = [
            {(r["case"], r["structure"]): float(r["dice"]) for r in read_rows(f / "scores.csv")} for f in directories
        ]
        by_case[row] = {key: fmean(run_scores[key] for run_scores in scores) for key in scores[0]}
        means, first = [fmean(_average_by_structure(run_scores).values()) for run_scores in scores], directories[0]
        summary[row] = json.loads((first / "cost.json").read_text()) | {
            "seeds": len(means),
            "mean_dice": round(fmean(means), 4),
            "sd": round(stdev(means), 4) if len(means) > 1 else None,
            "dice": {name: round(dice, 3) for name, dice in _average_by_structure(by_case[row]).items()},
            "flags": _count_flags(directories, scores),
        }
        if (first / "training.csv").exists():
            last = read_rows(first / "training.csv")[-1]
            synthesis_fraction = round(float(last["synthesis_seconds"]) / float(last["seconds"]), 3)
            summary[row] |= {"steps": int(last["step"]), "synthesis_share": synthesis_fraction}
    for comparison in compare_models(by_case)[1 - len(by_case) :] if len(by_case) > 1 else ():
        summary[comparison.model]["p"] = float(f"{comparison.p:.2g}")
    return summary


def _average_by_structure(scores):
    grouped = defaultdict(list)
    for (_, structure), dice in scores.items():
        grouped[structure].append(dice)
    return {name: fmean(values) for name, values in sorted(grouped.items())}


def _count_flags(directories, scores):
    outcomes = [
        (row["needs_review"] == "True", dice[key] < POOR_DICE)
        for directory, dice in zip(directories, scores, strict=True)
        for table in directory.glob("segmentations/*/review.csv")
        for row in read_rows(table)
        if (key := (table.parent.name, row["structure"])) in dice
    ]
    flagged, poor = (sum(outcome[n] for outcome in outcomes) for n in (0, 1))
    return {"structures": len(outcomes), "flagged": flagged, "poor": poor, "caught": sum(map(all, outcomes))}
