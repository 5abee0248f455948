"""The training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pca_synth.errors import Cancelled, RunError
from pca_synth.events import Progress, emit
from pca_synth.inference.model import get_weights
from pca_synth.networks.allocator import disable_heap_trimming
from pca_synth.networks.architecture import Architecture
from pca_synth.networks.precision import get_autocast_dtype, run_network
from pca_synth.networks.renorm import update_renorm_limits
from pca_synth.networks.sizes import compile_cpu_kernels, create_network
from pca_synth.settings import Settings
from pca_synth.synthesis.patches import PatchSampler
from pca_synth.synthesis.plan import Plan
from pca_synth.training.curriculum import Curriculum
from pca_synth.training.distributed import ProcessGroup
from pca_synth.training.loss import compute_dice_terms, compute_segmentation_loss
from pca_synth.training.optimisers import create_optimisers
from pca_synth.training.thread_tuning import ThreadTuner

REPORT_COUNT = 40
VALIDATION_BATCHES = 6
CHECKPOINT_SECONDS = 30.0
WARM_UP_FRACTION = 0.03
MAX_GRADIENT_NORM = 1.0
# The time constant of the weights' moving average, as a fraction of the steps so far.
AVERAGING_SPAN = 0.06
# The first round lasts at least this many steps, so that pseudo-labels are usable, but at most this fraction of the
# run.
MIN_FIRST_STEPS, MAX_FIRST_ROUND_FRACTION = 400, 0.8


@dataclass(frozen=True)
class Budget:
    """How long to train: either a time or a number of steps."""

    seconds: float | None = None
    steps: int | None = None

    def scale_by(self, fraction: float) -> "Budget":
        return Budget(self.seconds and self.seconds * fraction, self.steps and max(round(self.steps * fraction), 1))


@dataclass
class TrainerState:
    """A run's progress. With the weights and the optimisers' state, it suffices to resume."""

    steps: int = 0
    seconds: float = 0.0
    synthesis_seconds: float = 0.0
    reports: list[dict[str, Any]] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    """The loss of each step since the last report."""
    second_round_from: int | None = None
    validation: dict[str, float] | None = None
    """Each structure's Dice on the held-out cases, before they joined the training."""
    calibration: dict[str, float] = field(default_factory=dict)


class Trainer:
    def __init__(
        self,
        architecture: Architecture,
        plan: Plan,
        settings: Settings,
        budget: Budget,
        device: str,
        encoder_weights: dict[str, np.ndarray] | None = None,
    ) -> None:
        self._settings, self._budget = settings.training, budget
        self._stage = "Training details" if plan.is_fine_stage else "Training"
        self._dtype = get_autocast_dtype(device) if settings.training.precision == "auto" else torch.float32
        # Only float16 needs loss scaling against gradient underflow.
        self._scaler = torch.amp.GradScaler(torch.device(device).type, enabled=self._dtype == torch.float16)
        if device == "cpu":
            disable_heap_trimming()
        else:
            # Every patch has the same shape, so cuDNN benchmarks its algorithms only once.
            torch.backends.cudnn.benchmark = True
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = create_network(architecture, len(plan.structures)).to(device)
        if encoder_weights:
            encoder = self.network.get_submodule("encoder")
            encoder.load_state_dict({name: torch.from_numpy(encoder_weights[name]) for name in encoder.state_dict()})
        self.averaged = deepcopy(self.network).requires_grad_(False) if self._settings.averaging else self.network
        """The moving average of the weights, which is validated and saved."""
        self.first_round = deepcopy(self.averaged).requires_grad_(False)
        """The teacher: a frozen copy from the end of the first round, or a later one in self-training."""
        self.pseudo_labels: dict[str, np.ndarray] = {}
        """The state of self-training."""
        self.population_volumes: list[tuple[int, float]] = []
        """The channel and the volume in ml of each of the last pseudo-labels."""
        self._optimisers = create_optimisers(self.network, self._settings, self._dtype)
        self.log = TrainerState()
        self._unread_losses: list[torch.Tensor] = []
        self.thread_tuner = ThreadTuner(is_enabled=device == "cpu" and budget.steps is None)

    @property
    def progress(self) -> float:
        if self._budget.steps is not None:
            return self.log.steps / self._budget.steps
        # Includes the next step's expected duration, so that the last step ends within the budget.
        return self.log.seconds * (1 + 1 / max(self.log.steps, 1)) / (self._budget.seconds or 1)

    def run_training(
        self, curriculum: Curriculum, process_group: ProcessGroup, checkpoint: Callable[["Trainer"], None]
    ) -> None:
        """Train until the budget is spent. Calls `checkpoint` every `CHECKPOINT_SECONDS`, on cancellation and last."""

        def save_checkpoint() -> None:
            self._read_losses()
            checkpoint(self)

        state = self.log
        progress_bar = Progress(self._stage, self.progress)
        network = process_group.wrap_network(self.network)
        for report in state.reports:
            emit("metric", self._stage, **report)
        compile_cpu_kernels(self.network, self._dtype)
        step_start = last_checkpoint = time.monotonic()
        # Broadcast, because replicas' clocks differ but their steps and learning rates must not.
        while (progress := process_group.broadcast_scalar(self.progress)) < 1:
            if state.second_round_from is None and self._is_first_round_over(progress):
                self._read_losses()
                state.second_round_from, (state.validation, state.calibration) = state.steps, curriculum.validate()
                self.first_round.load_state_dict(self.averaged.state_dict())
            elif (
                state.second_round_from == 0 and curriculum.has_frozen_teacher and progress > self._settings.first_round
            ):
                # In fine-tuning, the initial model teaches only until the corrections have been learnt.
                state.second_round_from = state.steps
                self.first_round.load_state_dict(self.averaged.state_dict())
            with self.thread_tuner.time_step():
                self._run_step(network, curriculum, progress)
            process_group.all_reduce_buffers(self.network)
            self._update_average()
            # Time spent on reports and checkpoints is counted in the next step.
            now = time.monotonic()
            state.seconds, step_start = state.seconds + now - step_start, now
            is_report_due = process_group.rank == 0 and (
                int(self.progress * REPORT_COUNT) > len(state.reports) or self.progress >= 1
            )
            if is_report_due:
                self._record_report(curriculum.held_out)
            # After the first step too, so that a job that is killed early still resumes, and a full disk shows at once.
            if state.steps == 1 or now - last_checkpoint > CHECKPOINT_SECONDS:
                save_checkpoint()
                last_checkpoint = now
            try:
                if is_report_due:
                    emit("metric", self._stage, **state.reports[-1])
                progress_bar.update(self.progress)
            except Cancelled:
                save_checkpoint()
                raise
        process_group.verify_weights(self.network)
        if state.validation is None:
            state.validation, state.calibration = curriculum.validate()
        self.population_volumes = curriculum.measure_population_volumes(state.steps - 1, state.second_round_from)
        save_checkpoint()

    def _is_first_round_over(self, progress: float) -> bool:
        has_min_duration = self.log.steps >= MIN_FIRST_STEPS or progress >= MAX_FIRST_ROUND_FRACTION
        return has_min_duration and progress >= self._settings.first_round

    def _run_step(self, network: torch.nn.Module, curriculum: Curriculum, progress: float) -> None:
        started = time.monotonic()
        batch = curriculum.sample_batch(self.log.steps, self.log.second_round_from)
        self.log.synthesis_seconds += time.monotonic() - started
        update_renorm_limits(network.train(), progress)
        loss = compute_segmentation_loss(run_network(network, batch.images, self._dtype), batch, self._settings)
        network.zero_grad()
        self._scaler.scale(loss).backward()
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        if self._settings.schedule == "annealed":
            torch.nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self._compute_learning_rate(progress)
            self._scaler.step(optimiser)
        self._scaler.update()
        self._unread_losses.append(loss.detach())
        self.log.steps += 1

    def _read_losses(self) -> None:
        """Not in each step, since it waits for a GPU, while the next batch could be prepared."""
        values = [loss.item() for loss in self._unread_losses]
        for step, value in enumerate(values, start=self.log.steps - len(values) + 1):
            if not math.isfinite(value):
                raise RunError(
                    f"The training has diverged: the loss is {value} at step {step}. Lower "
                    f'training.learning_rate ({self._settings.learning_rate:g}), or set training.precision = "full".'
                )
        self.log.losses += values
        self._unread_losses.clear()

    @torch.no_grad()
    def _update_average(self) -> None:
        if self.averaged is not self.network:
            old, new = ([*network.parameters(), *network.buffers()] for network in (self.averaged, self.network))
            torch._foreach_lerp_(old, new, 1 / max(AVERAGING_SPAN * self.log.steps, 1))

    def _compute_learning_rate(self, progress: float) -> float:
        if self._settings.schedule == "constant":
            return self._settings.learning_rate
        return self._settings.learning_rate * min(0.1 + progress / WARM_UP_FRACTION, 1 - progress)

    def _record_report(self, held_out: PatchSampler) -> None:
        self._read_losses()
        state = self.log
        # Limit the batch count, so that validation does not dominate a short run of slow steps.
        batch_count = min(VALIDATION_BATCHES, 1 + len(state.losses) // 10)
        report = {
            "step": state.steps,
            "seconds": state.seconds,
            "synthesis_seconds": state.synthesis_seconds,
            "loss": float(np.mean(state.losses)),
            "validation_dice": self.compute_patch_dice(held_out, batch_count)
            if state.second_round_from is None
            else None,
        }
        state.reports.append(report)
        state.losses.clear()

    @torch.no_grad()
    def compute_patch_dice(self, sampler: PatchSampler, batch_count: int = VALIDATION_BATCHES) -> float:
        """Mean Dice on a fixed set of validation patches: a fast proxy for the whole-scan score."""
        self.averaged.eval()
        totals = []
        for batch_index in range(batch_count):
            batch = sampler.sample_batch(batch_index)
            totals.append(
                compute_dice_terms((run_network(self.averaged, batch.images, self._dtype) > 0).float(), batch)
            )
        numerator, denominator = torch.stack(totals).sum(dim=0)
        return float((numerator / denominator).nanmean().nan_to_num())

    @property
    def _networks(self) -> dict[str, torch.nn.Module]:
        return {"network": self.network, "averaged": self.averaged, "first_round": self.first_round}

    def get_state(self) -> dict[str, np.ndarray]:
        arrays_by_owner = {owner: get_weights(network) for owner, network in self._networks.items()}
        arrays_by_owner["pseudo_labels"] = self.pseudo_labels
        for optimiser_index, optimiser in enumerate(self._optimisers):
            arrays_by_owner[f"optimiser{optimiser_index}"] = {
                f"{index}.{name}": tensor.cpu().numpy()
                for index, moments in optimiser.state_dict()["state"].items()
                for name, tensor in moments.items()
            }
        return {f"{owner}.{name}": array for owner, arrays in arrays_by_owner.items() for name, array in arrays.items()}

    def restore_state(self, arrays: dict[str, np.ndarray], state: TrainerState) -> None:
        arrays_by_owner: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in arrays.items():
            owner, _, name = key.partition(".")
            arrays_by_owner[owner][name] = array
        for owner, network in self._networks.items():
            network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays_by_owner[owner].items()})
        for optimiser_index, optimiser in enumerate(self._optimisers):
            optimiser_state = optimiser.state_dict()
            weights = [w for group in optimiser.param_groups for w in group["params"]]
            for key, array in arrays_by_owner[f"optimiser{optimiser_index}"].items():
                index, _, moment = key.partition(".")
                tensor, weight = torch.from_numpy(array), weights[int(index)]
                # Restore the weight's memory format.
                in_layout = torch.empty_like(weight).copy_(tensor) if tensor.shape == weight.shape else tensor
                optimiser_state["state"].setdefault(int(index), {})[moment] = in_layout
            optimiser.load_state_dict(optimiser_state)
        self.log, self.pseudo_labels = state, arrays_by_owner["pseudo_labels"]
