"""Whole training steps beside the forward and backward passes of their convolutions alone, in one process.

`project` is a learnt one, whose plan and population are used. The steps are those of the second round, with synthesis,
pseudo-labelling, loss, optimiser and averaging. Each step is followed by one pass over the convolutions with our
kernels and one with torch's, so that all three see the same machine speed.
"""

import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch

from pca_synth.errors import Cancelled
from pca_synth.networks import convolution
from pca_synth.networks.precision import get_autocast_dtype, run_network
from pca_synth.pipeline.train import TrainingRun
from pca_synth.project.project import Project
from pca_synth.settings import Settings, TrainingSettings
from pca_synth.training import trainer

WARM_UP_STEPS = 8
DTYPE = get_autocast_dtype("cpu")


def record_convolutions(network, images):
    """Each convolution, with an input and an output gradient of its shapes and memory formats."""
    calls = []

    def record_call(layer, inputs, output):
        calls.append((layer, inputs[0].detach().requires_grad_(inputs[0].requires_grad), torch.randn_like(output)))

    layers = [each for each in network.modules() if isinstance(each, torch.nn.modules.conv._ConvNd)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    run_network(network, images, DTYPE)
    for hook in hooks:
        hook.remove()
    return calls


def time_convolutions(calls):
    started = time.perf_counter()
    for layer, features, gradient in calls:
        with torch.autocast("cpu", DTYPE, enabled=torch.float32 != DTYPE):
            output = layer(features)
        torch.autograd.grad(output, [*layer.parameters(), *[features] * features.requires_grad], gradient)
    return time.perf_counter() - started


def run_benchmark(scratch, project, steps="40"):
    rows, calls, step_starts, run_step = [], [], [], trainer.Trainer._run_step

    def time_step(self, network, curriculum, progress):
        if self.log.steps > WARM_UP_STEPS:
            step_seconds = time.perf_counter() - step_starts[-1]
            calls[:] = calls or record_convolutions(network, curriculum.first_round.sample_batch(0).images)
            with mock.patch.object(convolution, "suits_cpu_kernels", return_value=False):
                library_seconds = time_convolutions(calls)
            rows.append((step_seconds, time_convolutions(calls), library_seconds))
        if len(rows) > int(steps):
            raise Cancelled
        step_starts.append(time.perf_counter())
        run_step(self, network, curriculum, progress)

    stored, settings = Project(Path(project)), Settings(training=TrainingSettings(first_round=0.0001))
    run = TrainingRun(stored, stored.load_manifest().learnt, settings, trainer.Budget(steps=10_000), None)
    with (
        mock.patch.multiple(trainer, MIN_FIRST_STEPS=1, CHECKPOINT_SECONDS=float("inf")),
        mock.patch.object(trainer.Trainer, "_run_step", time_step),
        suppress(Cancelled),
    ):
        run.train_unstored_model("cpu", "benchmark")
    for directory in stored.get_checkpoint_directory("").glob("benchmark-*"):
        stored.remove_checkpoints(directory.name)
    step, ours, library = torch.tensor(rows[1:]).mean(dim=0).tolist()
    results = {"step_seconds": step, "convolution_seconds": ours, "torch_convolution_seconds": library}
    return {
        name: round(value, 3)
        for name, value in (results | {"share": ours / step, "torch_share": library / step}).items()
    }
