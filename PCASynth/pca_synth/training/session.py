"""One training run from templates to a validated network, on one device or several."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np
import torch

from pca_synth.evaluation.scores import Scores, score_case
from pca_synth.geometry.kernels import get_kernels
from pca_synth.inference.calibration import compute_calibration_factors
from pca_synth.inference.model import ModelCard, Validation
from pca_synth.inference.predictor import Predictor
from pca_synth.inference.segmenter import Segmenter
from pca_synth.settings import Settings
from pca_synth.synthesis.patches import PatchSampler
from pca_synth.synthesis.slice_patches import SliceSampler
from pca_synth.synthesis.template import Template
from pca_synth.synthesis.training_case import TrainingCase
from pca_synth.training.curriculum import Curriculum
from pca_synth.training.distributed import ProcessGroup, start_process_group
from pca_synth.training.fine_tuning import InitialState
from pca_synth.training.planner import choose_validation_cases
from pca_synth.training.poses import has_varied_poses
from pca_synth.training.pseudo_labels import Population, PseudoLabeler
from pca_synth.training.self_training import ScanLoaders, SelfTrainer
from pca_synth.training.slice_planner import adapt_settings
from pca_synth.training.trainer import Budget, Trainer, TrainerState

# Random streams. The replica of rank n uses `TRAINING_STREAM + n`.
VALIDATION_STREAM, TRAINING_STREAM = range(2)
FINE_STAGE_BUDGET_FRACTION = 0.3
"""The fine stage's fraction of the budget, if there is one."""


@dataclass(frozen=True)
class Session:
    card: ModelCard
    templates: Sequence[Template]
    settings: Settings
    budget: Budget
    device: str
    replicas: int = 1
    population: Population = ()
    """The scans with the atlases' votes, which a V-Net or U-Net learns from."""
    scans: ScanLoaders = ()
    """The whole scans of the population, which the slice network learns from."""
    encoder_weights: dict[str, np.ndarray] | None = None
    finished: Sequence[torch.nn.Module] = ()
    """The networks that have been trained. This session trains the next."""
    resumed: tuple[dict[str, np.ndarray], TrainerState] | None = None
    patient_groups: Sequence[int] = ()
    """One group index per template; a group is held out whole. If empty, each template is its own group."""
    initial: InitialState | None = None
    is_pose_varied: bool = False
    """Set by `run`."""

    def run(self, checkpoint: Callable[[Trainer], None]) -> tuple["Session", TrainerState]:
        """Train the next network. Returns the session for the next stage, with steps and validation in its card."""
        if self.card.plan.slice_axes and has_varied_poses(self.templates, self.scans, self.card.plan):
            card = replace(self.card, norms=self.card.norms.allow_any_rotation())
            return replace(self, card=card, is_pose_varied=True)._train_network(checkpoint)
        return self._train_network(checkpoint)

    def _train_network(self, checkpoint: Callable[[Trainer], None]) -> tuple["Session", TrainerState]:
        with start_process_group(self, self.replicas, self.get_device(0)) as group:
            trainer = self.train_replica(group, checkpoint)
        state, held_out_indices, previous = trainer.log, self._held_out_indices, self.card.validation
        validation = Validation(
            state.validation or {},
            max(len(held_out_indices), 1),
            bool(held_out_indices),
            state.second_round_from or state.steps,
            state.calibration,
        )
        validation = (
            replace(
                previous,
                dice=previous.dice | validation.dice,
                calibration=previous.calibration | validation.calibration,
            )
            if previous
            else validation
        )
        validation = (self.initial and self.initial.validation) or validation
        norms = self.card.norms.adopt_population_volumes(trainer.population_volumes)
        card = replace(self.card, steps=self.card.steps + state.steps, validation=validation, norms=norms)
        return replace(self, card=card, finished=[*self.finished, trainer.averaged.cpu()], resumed=None), state

    @property
    def _held_out_indices(self) -> list[int]:
        cases = [template.contours for template in self.templates]
        fraction = self.settings.training.validation_share
        seen_indices = self.initial.seen_indices if self.initial else ()
        return choose_validation_cases(cases, fraction, self.settings.seed, self.patient_groups, seen_indices)

    def get_device(self, rank: int) -> str:
        return f"cuda:{rank}" if self.device == "cuda" else self.device

    def train_replica(self, group: ProcessGroup, checkpoint: Callable[[Trainer], None]) -> Trainer:
        """Run the training loop of the replica `group.rank`."""
        device = self.get_device(group.rank)
        plan = self.card.plans[len(self.finished)]
        held_out_indices = self._held_out_indices
        budget_fraction = (
            FINE_STAGE_BUDGET_FRACTION
            if plan.is_fine_stage
            else 1 - FINE_STAGE_BUDGET_FRACTION * bool(self.card.detail)
        )
        settings = adapt_settings(self.settings) if plan.slice_axes else self.settings
        settings = self.initial.adapt_settings(settings) if self.initial else settings
        budget = self.budget.scale_by(budget_fraction)
        trainer = Trainer(self.card.architecture, plan, settings, budget, device, self.encoder_weights)
        if self.initial:
            for network in (trainer.network, trainer.averaged, trainer.first_round):
                self.initial.copy_weights(network, len(self.finished), plan.structures)
            if self.initial.validation:
                trainer.log = TrainerState(second_round_from=0, validation=self.initial.validation.dice)
        if self.resumed:
            trainer.restore_state(*self.resumed)
        kernels, is_self_trained = get_kernels(device), bool(plan.slice_axes and self.scans and settings.teaches)
        training_cases = {
            index: TrainingCase.from_template(template, plan, kernels)
            for index, template in enumerate(self.templates)
            if template.contours.keys() & set(plan.structures)
        }

        def create_sampler(cases: Sequence[TrainingCase], stream: int = TRAINING_STREAM + group.rank) -> PatchSampler:
            if plan.slice_axes:
                return SliceSampler(cases, plan, settings, device, stream, self.is_pose_varied)
            return PatchSampler(cases, plan, settings, device, stream)

        def compute_validation_dice() -> tuple[dict[str, float], dict[str, float]]:
            cases = [self.templates[index] for index in held_out_indices] or [self._sample_validation_case()]
            segmenter = Segmenter(self.card, [*self.finished, trainer.averaged], device)
            rows, reviews = [], []
            for case in cases:
                predicted, case_reviews = segmenter.segment(case.scan)
                reviews += [review for review in case_reviews if review.structure in case.contours]
                rows += score_case("", predicted, case.contours, annotated_regions=case.annotated_regions)
            stage_structures = set(plan.structures) - set(plan.cascade_structures)
            dice = {name: value for name, value in Scores(tuple(rows)).dice.items() if name in stage_structures}
            # Self-training changes the network so much that factors from before it would spoil the estimates.
            if is_self_trained or not held_out_indices:
                return dice, {}
            estimates = {
                name: fmean(each.estimated_dice for each in reviews if each.structure == name) for name in dice
            }
            return dice, compute_calibration_factors(dice, estimates, len(held_out_indices))

        all_cases = list(training_cases.values())
        pseudo_labeler: PseudoLabeler | SelfTrainer | None = None
        if is_self_trained:
            score_student = partial(trainer.compute_patch_dice, create_sampler(all_cases, VALIDATION_STREAM))
            networks, grid = (trainer.averaged, trainer.first_round), all_cases[0].image[1]
            pseudo_labeler = SelfTrainer(
                self.scans, self.card, settings, device, *networks, score_student, grid, trainer.pseudo_labels
            )
        elif self.population and not plan.is_fine_stage:
            predictor = Predictor(plan, trainer.first_round, self.card.architecture.multiples, device)
            pseudo_labeler = PseudoLabeler(self.population, predictor, self.card.parts, settings, kernels)
        first_round = create_sampler([case for index, case in training_cases.items() if index not in held_out_indices])
        held_out = create_sampler(
            [training_cases[index] for index in held_out_indices if index in training_cases] or all_cases,
            VALIDATION_STREAM,
        )
        changed_indices = self.initial.changed_indices if self.initial else ()
        second_round = create_sampler(
            all_cases + [training_cases[index] for index in changed_indices if index in training_cases]
        )
        curriculum = Curriculum(first_round, held_out, second_round, pseudo_labeler, compute_validation_dice)
        with closing(trainer.thread_tuner):
            trainer.run_training(curriculum, group, checkpoint)
        return trainer

    def _sample_validation_case(self) -> Template:
        """A synthetic case that is not in the training stream, or the first template if it has no shape model."""
        template, rng = self.templates[0], np.random.default_rng([self.settings.seed, VALIDATION_STREAM])
        if template.shape_model is None:
            return template
        return template.sample_template(rng, self.settings, self.card.plan.modality)
