"""The training stage: a model from a project's templates, shape models and voted population."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import torch
from safetensors.numpy import load_file

from pca_synth.cohort.names import find_contralateral
from pca_synth.errors import DamagedFileError, InputError, RunError
from pca_synth.evaluation.scores import Score, Scores, compute_dice
from pca_synth.events import emit
from pca_synth.inference.distribution import DistributionSummary
from pca_synth.inference.model import ModelCard
from pca_synth.inference.model_file import TrainedModel, load_model, save_model
from pca_synth.inference.segmenter import Segmenter
from pca_synth.io.arrays import compute_content_key, load_arrays, save_arrays
from pca_synth.io.tables import write_records, write_table
from pca_synth.networks.pretrained import locate_weights
from pca_synth.networks.sizes import SIZE_NAMES, list_network_sizes
from pca_synth.pipeline.evaluate import AttributedScore
from pca_synth.pipeline.lineage import Parent, find_own_parent, list_case_revisions
from pca_synth.pipeline.migration import compute_format_1_training_key
from pca_synth.pipeline.summaries import get_scan_summary
from pca_synth.project.cache import StageCache
from pca_synth.project.case_store import CaseStore
from pca_synth.project.catalog import Catalog
from pca_synth.project.manifest import LearntState, ModelRecord
from pca_synth.project.models import ModelStore
from pca_synth.project.project import HISTORY_TABLE, INITIAL_SCORES_TABLE, Project
from pca_synth.project.versions import get_stage_version
from pca_synth.settings import DEFAULT_MINUTES, Settings
from pca_synth.training.planner import plan_model
from pca_synth.training.session import Session
from pca_synth.training.trainer import Budget, TrainerState

Result = TypeVar("Result")
CHECKPOINT_FILE = "checkpoint{}.safetensors"
HISTORY_COLUMNS = ("step", "seconds", "synthesis_seconds", "loss", "validation_dice")
# A new model stays in reserve if it reaches under this fraction of the current one's Dice on a training case.
MIN_RELATIVE_DICE = 0.5


def make_budget(minutes: float | None, steps: int | None) -> Budget:
    if minutes is not None and steps is not None:
        raise InputError("Both minutes and steps are given. Give one of them.")
    return Budget(steps=steps) if steps else Budget(seconds=60 * (minutes or DEFAULT_MINUTES))


def require_population(settings: Settings, has_population: object) -> None:
    if not has_population and settings.synthesis.shape_probability == 1:
        raise InputError(f"The recipe {settings.recipe} trains only on shape models' samples. Give --population.")


def list_candidate_sizes(settings: Settings, device: str) -> list[str]:
    """The network sizes to try, the preferred one first."""
    return list_network_sizes(device) if settings.network.size == "auto" else [settings.network.size]


class TrainingRun:
    def __init__(
        self, project: Project, learnt: LearntState, settings: Settings, budget: Budget, gpus: int | None
    ) -> None:
        self._project, self._learnt, self._settings, self._budget, self._gpus = (
            project,
            learnt,
            settings,
            budget,
            gpus or 1,
        )
        self._cache = StageCache(project, learnt.modality)
        self._templates = [self._cache.load_template(entry, settings.uses_population) for entry in learnt.templates]
        self._voted_keys = learnt.voted_keys if settings.teaches else ()
        template_keys = {entry.scan_key for entry in learnt.templates}
        self._scan_keys = sorted(set(learnt.population.values()) - template_keys) if settings.uses_population else []
        self._cards: dict[str, ModelCard] = {}

    def train_model(self, device: str, parent: Parent | None = None) -> str:
        """Returns the ID of the model for these data, settings and `parent`, which may have existed already."""
        return self._try_sizes(device, lambda size: self._train_and_store(size, device, parent), parent is None)

    def continue_model(self, device: str) -> str:
        """As `train_model`, but from the project's current model where that suits."""
        manifest = self._project.load_manifest()
        keys = self._list_keys(list_candidate_sizes(self._settings, device)[0])
        for record in manifest.models:
            is_result = record.id == manifest.current_model_id and record.training_key.startswith(tuple(keys))
            related = Catalog(manifest.cases).list_related_test_cases(record.case_ids, manifest.is_patient_specific)
            is_result = is_result and not related
            if is_result and ModelStore(self._project).restore_model(record.id):
                emit("note", f"The project already holds the model for these data and settings: {record.id}.")
                return record.id
        is_interrupted = self._find_interrupted_size()
        return self.train_model(
            device, None if is_interrupted else find_own_parent(self._project, self._learnt, self._settings)
        )

    def train_unstored_model(self, device: str, name: str) -> TrainedModel:
        """Writes nothing to the project but checkpoints, which `name` identifies, and so needs no lock."""

        def train_size(size: str) -> TrainedModel:
            model = self._train_networks(size, device, f"{name}-{size}")[0]
            self._project.remove_checkpoints(f"{name}-{size}")
            return model

        return self._try_sizes(device, train_size)

    def _try_sizes(self, device: str, train_size: Callable[[str], Result], may_shrink: bool = True) -> Result:
        require_population(self._settings, self._learnt.population)
        if self._settings.uses_population and not self._learnt.population:
            emit("note", "Without a population, training uses ordinary augmentation alone.")
        sizes = list_candidate_sizes(self._settings, device)
        if self._settings.network.size == "auto" and (size := self._find_interrupted_size()) not in (None, sizes[0]):
            emit("note", f"The interrupted training has the {size} network, and continues with it on this device.")
            sizes = [size, *(name for name in sizes if SIZE_NAMES.index(name) < SIZE_NAMES.index(size))]
        for size in sizes:
            try:
                return train_size(size)
            except torch.OutOfMemoryError as error:
                if not may_shrink:
                    raise RunError(
                        "The GPU ran out of memory with the initial model's network. Close other programs that use it, "
                        "or use --from-scratch or --device cpu."
                    ) from error
                if size == sizes[-1]:
                    raise RunError(
                        f"The GPU ran out of memory with the {size} network. Close other programs that use it, "
                        "choose a smaller network.size in the settings file, or use --device cpu."
                    ) from error
            emit("warning", f"The GPU ran out of memory with the {size} network, so a smaller one is trained.")
        raise AssertionError("there is always a size")

    def is_worse_than(self, model: TrainedModel, other_id: str, device: str) -> bool:
        """Whether `model` misses most of what the other finds, on the training case with the most structures."""
        template = max(self._templates, key=lambda each: len(each.contours))

        def score_model(candidate: TrainedModel) -> float:
            masks = Segmenter(candidate.card, candidate.networks, device).segment(template.scan)[0]
            return fmean(
                compute_dice(masks[name], truth) if name in masks else 0 for name, truth in template.contours.items()
            )

        dice, models = score_model(model), ModelStore(self._project)
        if dice >= MIN_RELATIVE_DICE or not models.restore_model(other_id):
            return False
        other = load_model(models.get_path(other_id))
        return other.card.plan.modality == self._learnt.modality and dice < MIN_RELATIVE_DICE * score_model(other)

    def _get_card(self, size: str) -> ModelCard:
        if size not in self._cards:
            self._cards[size] = self._plan_model(size)
        return self._cards[size]

    def _plan_model(self, size: str, parent: ModelCard | None = None) -> ModelCard:
        learnt = self._learnt
        opposites = {name: find_contralateral(name, learnt.structures) for name in learnt.structures}
        return plan_model(
            self._templates,
            learnt.structures,
            opposites,
            learnt.modality,
            learnt.spacings,
            self._settings,
            size,
            parent,
            learnt.median_correlation,
        )

    def _list_keys(self, size: str) -> list[str]:
        """The training's key, and then any that format 1 gave the same training."""
        sources = [(entry.key, self._settings.uses_population and entry.shape_key) for entry in self._learnt.templates]
        groups = [entry.patient_group for entry in self._learnt.templates]
        card = asdict(self._get_card(size))
        del card["distribution"]
        population_keys = self._scan_keys if card["plan"]["slice_axes"] else self._voted_keys
        parts = sources, population_keys, card, asdict(self._budget), self._gpus
        former_key = compute_format_1_training_key(*parts) if len(set(groups)) == len(groups) else None
        return [
            f"{size}-{compute_content_key(*parts, groups, get_stage_version('training'))}",
            *filter(None, [former_key]),
        ]

    def _find_checkpoint_name(self, size: str) -> str | None:
        return next(
            (key for key in self._list_keys(size) if any(self._project.get_checkpoint_directory(key).glob("check*"))),
            None,
        )

    def _find_interrupted_size(self) -> str | None:
        # Planning takes seconds on large scans, so only the sizes that have some checkpoint are planned.
        sizes = [size for size in SIZE_NAMES if any(self._project.get_checkpoint_directory("").glob(f"{size}-*"))]
        return next((size for size in sizes if self._find_checkpoint_name(size)), None)

    def _train_and_store(self, size: str, device: str, parent: Parent | None) -> str:
        project, models = self._project, ModelStore(self._project)
        keys = [f"{self._list_keys(size)[0]}-{parent.id}"] if parent else self._list_keys(size)
        checkpoint_name = keys[0] if parent else self._find_checkpoint_name(size) or keys[0]
        if model_id := models.find_model(*keys):
            emit("note", f"The project already holds the model for these data and settings: {model_id}.")
            project.remove_checkpoints(checkpoint_name)
            return model_id
        model, history, initial_scores = self._train_networks(size, device, checkpoint_name, parent)
        provenance = replace(model.provenance, is_patient_specific=project.load_manifest().is_patient_specific)
        directory = project.get_model_directory(provenance.model_id)
        write_table(directory / HISTORY_TABLE, HISTORY_COLUMNS, history)
        if initial_scores:
            write_records(directory / INITIAL_SCORES_TABLE, AttributedScore, initial_scores)
        save_model(models.get_path(provenance.model_id), replace(model, provenance=provenance))
        case_ids = dict.fromkeys(
            case.case_id for case in (*(provenance.case_revisions or ()), *provenance.inherited_cases)
        )
        models.record_model(ModelRecord(provenance.model_id, keys[0], tuple(case_ids)))
        project.remove_checkpoints(checkpoint_name)
        return provenance.model_id

    def _train_networks(
        self, size: str, device: str, checkpoint_name: str, parent: Parent | None = None
    ) -> tuple[TrainedModel, list[list[float | None]], Sequence[Score]]:
        """The model, the rows of its history, and the scores of `parent` on the patients that are new to it."""
        project, groups = self._project, [entry.patient_group for entry in self._learnt.templates]
        card, states = self._plan_model(size, parent.model.card) if parent else self._get_card(size), []
        session = Session(
            card, self._templates, self._settings, self._budget, device, self._gpus, patient_groups=groups
        )
        initial_scores = Scores(())
        if parent:
            emit("note", f"Fine-tuning model {parent.id}. --from-scratch starts again.")
            initial, initial_scores = parent.create_initial_state(self._learnt, self._templates, device)
            session = replace(session, initial=initial)
        if card.plan.slice_axes:
            scans = [partial(CaseStore(project).load_scan, key) for key in self._scan_keys]
            weights = load_file(locate_weights()) if self._settings.network.pretrained and not parent else None
            session = replace(session, scans=scans, encoder_weights=weights)
        else:
            voted_scans = [partial(self._cache.load_voted_scan, key) for key in self._voted_keys]
            session = replace(session, population=voted_scans)
        for stage_index in range(len(card.plans)):
            checkpoint_path = project.get_checkpoint_directory(checkpoint_name) / CHECKPOINT_FILE.format(stage_index)
            session, state = _train_next_network(session, checkpoint_path)
            states.append(state)
        card = replace(session.card, distribution=self._summarise_distribution())
        cases = list_case_revisions(project, self._learnt, self._settings.uses_population)
        model = TrainedModel.from_training(card, session.finished, project.load_manifest().current_model_id, cases)
        if parent:
            inherited = tuple(case for case in dict.fromkeys(parent.list_seen_cases()) if case not in cases)
            model = replace(
                model, provenance=replace(model.provenance, initial_model_id=parent.id, inherited_cases=inherited)
            )
        history = [[report[column] for column in HISTORY_COLUMNS] for report in states[0].reports]
        return model, history, initial_scores.rows

    def _summarise_distribution(self) -> DistributionSummary:
        learnt = self._learnt
        keys = {entry.scan_key for entry in learnt.templates}
        scans = self._project.load_manifest().scans
        keys |= {
            key for key in learnt.population.values() if self._settings.uses_population and not scans[key].is_partial
        }
        features = [get_scan_summary(self._project, key, learnt.modality)["features"] for key in sorted(keys)]
        return DistributionSummary.from_features(features, learnt.modality)


def _train_next_network(session: Session, checkpoint_path: Path) -> tuple[Session, TrainerState]:
    plan, case_count = session.card.plans[len(session.finished)], len(session.templates)
    if checkpoint_path.exists():
        try:
            arrays, record = load_arrays(checkpoint_path)
            session = replace(session, resumed=(arrays, TrainerState(**record)))
            emit("note", f"Resuming after step {record['steps']}.")
        except DamagedFileError:
            emit("warning", f"{checkpoint_path} is damaged, so this network is trained from the start.")
    if plan.is_fine_stage:
        subject = f"a finer network for {', '.join(plan.structures)}"
    else:
        device_name = torch.cuda.get_device_name() if session.device == "cuda" else "CPU"
        subject = "the slice network " * bool(plan.slice_axes)
        subject += f"on the {device_name}{f' ({session.replicas} replicas)' * (session.replicas > 1)}"
        subject += f" with {case_count} contoured {'case' if case_count == 1 else 'cases'}"
    emit(
        "note",
        f"Training {subject}, in patches of {'×'.join(map(str, plan.patch_size[::-1]))} "
        f"voxels of {'×'.join(f'{step:.2g}' for step in plan.spacing[::-1])} mm.",
    )
    return session.run(lambda trainer: save_arrays(checkpoint_path, trainer.get_state(), asdict(trainer.log)))
