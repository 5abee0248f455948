"""Self-training: the population is labelled by a teacher that follows the network for as long as that improves."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from pca_synth.geometry.grid import Grid
from pca_synth.geometry.intensity import IntensityScale, crop_to_patient
from pca_synth.geometry.kernels import get_kernels
from pca_synth.geometry.volume import Volume, compute_joint_grid
from pca_synth.inference.connected_components import keep_largest_components
from pca_synth.inference.model import ModelCard
from pca_synth.inference.postprocessing import THRESHOLD
from pca_synth.inference.predictor import Predictor
from pca_synth.inference.segmenter import TTA_TRANSFORMS
from pca_synth.settings import Settings
from pca_synth.synthesis.plan import Plan
from pca_synth.synthesis.training_case import TrainingCase
from pca_synth.training.boundary_drift import choose_threshold, measure_boundary_shifts, move_threshold
from pca_synth.training.pseudo_labels import get_scan_index

ScanLoaders = Sequence[Callable[[], Volume]]

MIN_WINDOW_SIZE, MAX_WINDOW_SIZE, MAX_WINDOW_VOXELS = 8, 48, 128_000_000
# Voxels trained on per voxel labelled. Labelling needs no gradients, so it then adds about a fifth to the time.
TRAINED_PER_LABELLED_VOXEL = 1.6
TEACHER_UPDATE_STEPS = 100
# Drift shows as a falling Dice on the contoured cases, whereas confidence and agreement keep rising.
MAX_DICE_DROP = 0.02
BEST_DICE_KEY = "best_dice"
# The Dice loss errs towards foreground at uncertain borders. Trained on, they would make each teacher's labels larger.
MIN_CONFIDENCE = 0.8
MAX_STORED_VALUE = 255
# The first window's labels are the reference for the boundaries, which are checked after this many further scans.
DRIFT_CHECK_SCAN_COUNT = 32
THRESHOLDS_KEY = "thresholds"


def load_normalised_image(scan: Volume, plan: Plan) -> Volume:
    patient = crop_to_patient(scan, plan.modality)
    return IntensityScale.from_scan(patient, plan.modality, plan.contrast).apply(plan.downsample_volume(patient))


class SelfTrainer:
    """Labels a sliding window of the population, so that neither memory nor time depends on its size.

    `state` holds the labels of the first and the current window, the thresholds and the best Dice, and is saved with
    each checkpoint. `score_student` computes the Dice of `student` on patches of the contoured cases, of which
    `typical_image` is one.
    """

    def __init__(
        self,
        scans: ScanLoaders,
        card: ModelCard,
        settings: Settings,
        device: str,
        student: torch.nn.Module,
        teacher: torch.nn.Module,
        score_student: Callable[[], float],
        typical_image: Grid,
        state: dict[str, np.ndarray],
    ) -> None:
        self._scans, self._card, self._seed, self._kernels = scans, card, settings.seed, get_kernels(device)
        self._student, self._teacher, self._score_student, self._state = student, teacher, score_student, state
        plan = card.plan
        self._predictor = Predictor(plan, teacher, card.architecture.multiples, device)
        step_voxels = plan.batch_size * plan.patch_size[1] * plan.patch_size[2]
        self._steps_per_scan = TRAINED_PER_LABELLED_VOXEL * plan.get_input_grid(typical_image).size / step_voxels
        max_size = np.clip(MAX_WINDOW_VOXELS // typical_image.size, MIN_WINDOW_SIZE, MAX_WINDOW_SIZE)
        self._window_size = min(int(max_size), len(scans))
        self._window: dict[int, TrainingCase] = {}

    def update_window(self, step: int, second_round_from: int) -> list[TrainingCase]:
        """The window's cases at `step`. It is empty until the student has learnt from the held-out cases too."""
        steps = step - second_round_from * 3 // 2
        if steps < 0:
            return []
        if steps % TEACHER_UPDATE_STEPS == 0:
            self._update_teacher()
        # Fine-tuning has no first round, and its corrections must be able to move the boundaries.
        limits_drift = second_round_from > 0
        stop = MIN_WINDOW_SIZE + int(steps / self._steps_per_scan)
        indices = range(max(stop - self._window_size, 0), stop)
        for index in self._window.keys() - indices - set(range(MIN_WINDOW_SIZE)):
            for key in [key for key in self._state if key.startswith(f"{index}.")]:
                del self._state[key]
        self._window = {index: self._window.get(index) or self._load_case(index, limits_drift) for index in indices}
        return [case for case in self._window.values() if case.masks]

    def _update_teacher(self) -> None:
        dice, best_dice = self._score_student(), float(self._state.get(BEST_DICE_KEY, [0])[0])
        if dice >= best_dice - MAX_DICE_DROP:
            self._teacher.load_state_dict(self._student.state_dict())
        self._state[BEST_DICE_KEY] = np.array([max(dice, best_dice)])

    def _load_image(self, index: int) -> tuple[Volume, tuple[bool, int]]:
        epoch, scan_index = get_scan_index(index, len(self._scans), self._seed)
        image = load_normalised_image(self._scans[scan_index](), self._card.plan)
        return image, TTA_TRANSFORMS[epoch % len(TTA_TRANSFORMS)]

    def _load_case(self, index: int, limits_drift: bool) -> TrainingCase:
        image, transform = self._load_image(index)
        if f"{index}.channels" not in self._state:
            if limits_drift and index and index % DRIFT_CHECK_SCAN_COUNT == 0:
                self._state[THRESHOLDS_KEY] = self._choose_thresholds()
            labels = self.compute_labels(image, transform)
            self._state[f"{index}.channels"] = np.array(list(labels), np.int64)
            for channel, label in labels.items():
                self._state[f"{index}.{channel}.mask"] = label.array
                self._state[f"{index}.{channel}.matrix"] = label.grid.index_to_world.copy()
        case = TrainingCase.from_labels(image, self._get_labels(index), self._kernels)
        return replace(case, min_confidence=MIN_CONFIDENCE)

    def _get_labels(self, index: int) -> dict[int, Volume]:
        labels = {}
        for channel in self._state.get(f"{index}.channels", np.empty(0)).tolist():
            mask, matrix = (self._state[f"{index}.{channel}.{part}"] for part in ("mask", "matrix"))
            labels[channel] = Volume(mask / np.float32(MAX_STORED_VALUE), Grid(mask.shape, matrix))
        return labels

    def _choose_thresholds(self) -> np.ndarray:
        """By channel, those that keep the teacher's boundaries near the first teacher's."""
        shifts: list[list[np.ndarray]] = [[] for _ in self._card.parts]
        for index in range(MIN_WINDOW_SIZE):
            if references := self._get_labels(index):
                image = self._predictor.resample_to_plan(self._load_image(index)[0])
                region = image.grid.find_overlap_box(compute_joint_grid([each.grid for each in references.values()]))
                predictions = self._predictor.predict_probabilities(image, region)
                for channel, reference in references.items():
                    shifts[channel].append(measure_boundary_shifts(reference, predictions[channel]))
        return np.array(list(map(choose_threshold, shifts)))

    def compute_labels(self, image: Volume, transform: tuple[bool, int] = TTA_TRANSFORMS[0]) -> dict[int, Volume]:
        """Probabilities by channel, in bytes. A structure that the teacher does not find is unknown, not absent."""
        predictor, labels = self._predictor, {}
        predictions = predictor.predict_probabilities(predictor.resample_to_plan(image), None, *transform)
        for channel, (probabilities, max_count) in enumerate(zip(predictions, self._card.parts, strict=True)):
            if THRESHOLDS_KEY in self._state:
                probabilities = move_threshold(probabilities, self._state[THRESHOLDS_KEY][channel])
            kept = keep_largest_components(probabilities, max_count, THRESHOLD)
            if kept.array.max() > THRESHOLD:
                labels[channel] = Volume(np.rint(kept.array * MAX_STORED_VALUE).astype(np.uint8), kept.grid)
        return labels
