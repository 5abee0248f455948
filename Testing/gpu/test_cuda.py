"""CUDA results against the CPU's. `make test-gpu` runs this with unittest, so pytest is not required."""

import subprocess
import unittest
from unittest import mock

import numpy as np
import torch

from gpu.cases import DEVICE, make_session
from pca_synth.cohort.phantom import generate_phantom
from pca_synth.errors import RunError
from pca_synth.evaluation.scores import compute_dice
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.torch_kernels import TorchKernels
from pca_synth.inference.segmenter import Segmenter
from pca_synth.networks.precision import run_network
from pca_synth.registration.demons import register_pair
from pca_synth.registration.pyramid import build_pyramid
from pca_synth.settings import NetworkSettings, RegistrationSettings, Settings, TrainingSettings
from pca_synth.synthesis import patches
from pca_synth.synthesis.training_case import TrainingCase
from pca_synth.training import trainer
from pca_synth.training.distributed import ProcessGroup

FAST_SETTINGS = Settings(training=TrainingSettings(learning_rate=0.016))


class CudaTest(unittest.TestCase):
    def test_numba_and_torch_kernels_give_equal_fields(self):
        settings = RegistrationSettings()
        fixed, moving = (build_pyramid(generate_phantom(seed)[0], "CT", 3.0, settings) for seed in (0, 1))
        first, second = (register_pair(fixed, moving, settings, k).field.vectors for k in (CPU, TorchKernels(DEVICE)))
        self.assertLess(np.linalg.norm(first - second, axis=0)[fixed.interior].mean(), 0.1)

    def test_numba_and_torch_kernels_give_equal_patches(self):
        session, batches = make_session("small", 1, 5.0), []
        for kernels, device in ((CPU, "cpu"), (TorchKernels(DEVICE), DEVICE)):
            cases = [TrainingCase.from_template(template, session.card.plan, kernels) for template in session.templates]
            # Each device draws its own noise.
            with (
                mock.patch.object(patches, "get_kernels", return_value=kernels),
                mock.patch.object(patches, "augment_intensity"),
            ):
                batches.append(patches.PatchSampler(cases, session.card.plan, session.settings, device).sample_batch(0))
        self.assertLess(((batches[0].images - batches[1].images.cpu()).abs() > 1e-2).float().mean(), 1e-3)
        self.assertTrue(torch.allclose(batches[0].labels, batches[1].labels.cpu(), atol=1e-2))

    @unittest.skipUnless(DEVICE == "cuda", "without a GPU, this would compare the CPU with itself")
    def test_training_converges_on_device_and_inference_matches_cpu(self):
        finished_session, _ = make_session("small", 45, 6.0, FAST_SETTINGS).run(lambda _: None)
        self.assertGreater(min(finished_session.card.validation.dice.values()), 0.6)
        scan, _ = generate_phantom(9, 6.0)
        on_device, on_cpu = (
            Segmenter(finished_session.card, finished_session.finished, device).segment(scan)[0]
            for device in (DEVICE, "cpu")
        )
        self.assertGreater(min(compute_dice(on_device[name], on_cpu[name]) for name in on_cpu), 0.97)

    def test_float16_training_updates_weights_with_loss_scaling(self):
        with mock.patch.object(trainer, "get_autocast_dtype", return_value=torch.float16):
            session = make_session("small", 3, 14.0)
            before = trainer.Trainer(
                session.card.architecture, session.card.plan, session.settings, session.budget, DEVICE
            ).network.head.weight
            finished_trainer = session.train_replica(ProcessGroup(), lambda _: None)
        self.assertGreater(finished_trainer._scaler.get_scale(), 1)
        self.assertTrue(finished_trainer.network.head.weight.isfinite().all())
        self.assertFalse(torch.equal(finished_trainer.network.head.weight, before))

    def test_two_replicas_converge_with_identical_weights(self):
        device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
        session = make_session("tiny", 60, 6.0, FAST_SETTINGS, replicas=2, device=device)
        # The run itself raises unless both replicas end with the same weights and statistics, bit for bit.
        finished_session, _ = session.run(lambda _: None)
        self.assertGreater(min(finished_session.card.validation.dice.values()), 0.6)

    def test_slice_network_trains_on_two_replicas_and_inference_matches_cpu(self):
        device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
        settings = Settings(network=NetworkSettings(kind="resnet", pretrained=False))
        finished_session, _ = make_session("tiny", 2, 14.0, settings, replicas=2, device=device).run(lambda _: None)
        (network,), images = finished_session.finished, torch.rand(1, 1, 3, 64, 64)
        expected = run_network(network.eval(), images, torch.float32)
        logits = run_network(network.to(DEVICE), images.to(DEVICE), torch.bfloat16)
        self.assertTrue(torch.allclose(logits.cpu(), expected, atol=0.3))

    def test_diverging_replica_weights_raise(self):
        def perturb_weights(replica_trainer):
            replica_trainer.network.head.bias.data += 1

        with (
            mock.patch.object(trainer, "CHECKPOINT_SECONDS", 0),
            self.assertRaisesRegex(RuntimeError, "replicas differ"),
        ):
            make_session("tiny", 2, 14.0, replicas=2, device="cpu").run(perturb_weights)

    def test_a_killed_replica_ends_the_training_at_once(self):
        processes, start_process = [], subprocess.Popen

        def record_process(*arguments, **options):
            processes.append(start_process(*arguments, **options))
            return processes[-1]

        device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
        with mock.patch.object(subprocess, "Popen", record_process), self.assertRaisesRegex(RunError, "Replica 1"):
            make_session("tiny", 1000, 14.0, replicas=2, device=device).run(lambda _: processes[-1].kill())
