"""The peer: nnU-Net v2's `2d` configuration with its own plans, augmentation and test-time mirroring.

It is designed for 250,000 steps on a GPU. Here its learning rate follows its usual curve over the minutes given, which
do not include its preprocessing, and it trains on all contoured cases. Its contours get our clean-up of components.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

import pca_synth
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.evaluation.scores import Score, score_case
from pca_synth.geometry.volume import Volume
from pca_synth.inference.connected_components import keep_largest_components
from pca_synth.io.tables import write_records
from pca_synth.project.project import Project

DATASET = "Dataset001_Peer"


def train_network(directory, minutes):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    planning.extract_fingerprints([1], num_processes=1)
    planning.preprocess([1], planning.plan_experiments([1]), ["2d"], [1])
    plans, dataset = (
        json.loads((directory / DATASET / f"{name}.json").read_text()) for name in ("nnUNetPlans", "dataset")
    )
    trainer = nnUNetTrainer(plans | {"continue_training": False}, "2d", "all", dataset, torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    if (weights_path := directory / "weights.pt").exists():
        trainer.network.load_state_dict(torch.load(weights_path))
        return trainer
    started, step = time.monotonic(), 0
    while (progress := (time.monotonic() - started) / (60 * minutes)) < 1:
        trainer.optimizer.param_groups[0]["lr"] = trainer.initial_lr * (1 - progress) ** 0.9
        trainer.train_step(next(trainer.dataloader_train))
        step += 1
    print(f"nnU-Net took {step} steps.")
    torch.save(trainer.network.state_dict(), weights_path)
    return trainer


def main(project_directory, contoured, test, minutes, seed):
    directory = Path(project_directory)
    names = Project(directory).load_manifest().learnt.structures
    os.environ |= {f"nnUNet_{name}": str(directory / "nnunet" / name) for name in ("raw", "preprocessed", "results")}
    # Its data loaders would otherwise start twelve processes.
    os.environ |= {"nnUNet_n_proc_DA": "0"}
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    torch.manual_seed(int(seed))
    pca_synth.convert(contoured, directory / "nnunet/raw" / DATASET, format="nnunet", structures=names)
    trainer = train_network(directory / "nnunet/preprocessed", float(minutes))
    trainer.set_deep_supervision_enabled(False)
    predictor, rows = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False), []
    managers = trainer.plans_manager, trainer.configuration_manager
    weights, mirror_axes = [trainer.network.state_dict()], trainer.inference_allowed_mirroring_axes
    predictor.manual_initialization(trainer.network, *managers, weights, trainer.dataset_json, "", mirror_axes)
    for case in find_cases(Path(test)):
        scan = case.read_scan()
        properties = {"spacing": scan.grid.spacing.tolist()}
        labels = predictor.predict_single_npy_array(scan.array[None].astype("float32"), properties)
        # A structure that overlaps another has several label values.
        masks = {name: np.isin(labels, trainer.dataset_json["labels"][name]).astype("float32") for name in names}
        kept = {name: keep_largest_components(Volume(mask, scan.grid), 1, 0.5) for name, mask in masks.items()}
        contours = {name: Volume(mask.array > 0.5, mask.grid) for name, mask in kept.items()}
        rows += score_case(case.name, contours, case.read_contours(Naming(), names))
    write_records(directory / "scores.csv", Score, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
