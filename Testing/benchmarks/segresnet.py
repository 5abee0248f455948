"""The peer: MONAI's SegResNet, with AdamW, a cosine schedule, Dice and cross-entropy, and MONAI's sliding window.

It gets our voxels, our ordinary augmentation, which is far quicker than MONAI's transforms, our handling of missing
contours, our test-time augmentation and our clean-up, and trains on all the contoured cases throughout. It has MONAI's
default width and depth.
"""

import math
import sys
import time
from pathlib import Path

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet

from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming, find_contralateral
from pca_synth.evaluation.scores import Score, score_case
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.inference.segmenter import Segmenter
from pca_synth.io.settings_file import resolve_settings
from pca_synth.io.tables import write_records
from pca_synth.networks.allocator import disable_heap_trimming
from pca_synth.networks.architecture import INITIAL_LOGIT
from pca_synth.networks.precision import get_autocast_dtype, run_network
from pca_synth.project.cache import StageCache
from pca_synth.project.project import Project
from pca_synth.synthesis.patches import PatchSampler
from pca_synth.synthesis.training_case import TrainingCase
from pca_synth.training.loss import compute_segmentation_loss
from pca_synth.training.planner import plan_model

LEARNING_RATE = 2e-3


class SlidingWindowNetwork(torch.nn.Module):
    def __init__(self, network, patch):
        super().__init__()
        self.network, self.patch = network, patch

    def forward(self, images):
        def predict_window(window):
            return run_network(self.network, window, get_autocast_dtype("cpu"))

        return sliding_window_inference(images.float(), self.patch, 2, predict_window, mode="gaussian")


def main(project_directory, test, minutes, seed):
    project = Project(Path(project_directory))
    settings = resolve_settings({"recipe": "standard", "seed": int(seed), "training": {"dice": "plain"}})
    learnt = project.load_manifest().learnt
    templates, names = (
        [StageCache(project, learnt.modality).load_template(entry, False) for entry in learnt.templates],
        learnt.structures,
    )
    opposites = {name: find_contralateral(name, names) for name in names}
    card = plan_model(templates, names, opposites, learnt.modality, learnt.spacings, settings, "small")
    sampler = PatchSampler(
        [TrainingCase.from_template(template, card.plan, CPU) for template in templates], card.plan, settings, "cpu"
    )
    torch.manual_seed(settings.seed)
    disable_heap_trimming()
    network = SegResNet(out_channels=len(names), upsample_mode="deconv")
    torch.nn.init.constant_(network.to(memory_format=torch.channels_last_3d).conv_final[-1].conv.bias, INITIAL_LOGIT)
    optimiser, started, step = torch.optim.AdamW(network.parameters()), time.monotonic(), 0
    while (progress := (time.monotonic() - started) / (60 * float(minutes))) < 1:
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(
            0.1 + 30 * progress, (1 + math.cos(math.pi * progress)) / 2
        )
        batch, step = sampler.sample_batch(step), step + 1
        optimiser.zero_grad()
        compute_segmentation_loss(
            run_network(network, batch.images, get_autocast_dtype("cpu")), batch, settings.training
        ).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
    print(f"SegResNet took {step} steps.")
    contourer, rows = Segmenter(card, [SlidingWindowNetwork(network, card.plan.patch_size)], "cpu"), []
    for case in find_cases(Path(test)):
        rows += score_case(case.name, contourer.segment(case.read_scan())[0], case.read_contours(Naming(), names))
    write_records(project.path / "scores.csv", Score, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
