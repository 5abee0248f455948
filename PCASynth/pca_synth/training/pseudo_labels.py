"""Pseudo-labelling of the population by the atlases and the network, in a sliding window of scans."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np

from pca_synth.atlas.voted import VotedScan
from pca_synth.geometry.grid import FIRST_VOXEL, Grid, compute_joint_bounds
from pca_synth.geometry.kernels import Kernels
from pca_synth.geometry.volume import Volume, find_bounding_box
from pca_synth.inference.connected_components import keep_largest_components
from pca_synth.inference.postprocessing import compute_expected_dice
from pca_synth.inference.predictor import Predictor
from pca_synth.inference.segmenter import TTA_TRANSFORMS
from pca_synth.settings import Settings
from pca_synth.synthesis.training_case import TrainingCase

Population = Sequence[Callable[[], VotedScan]]
"""One loader per scan."""

WINDOW_SIZE = 24
# Labelling a scan costs about as much as training on two patches.
PATCHES_PER_SCAN = 16
MIN_AGREEMENT = 0.5
RELIABILITY_SCAN_COUNT = 6
# The network's expected error over its disagreement with the atlases, at which they count not at all and in full.
ERROR_RATIOS = 0.3, 0.6
SHARPENING_EXPONENT = 2.0
MIN_THRESHOLD, MAX_THRESHOLD = 0.3, 0.7
ORDER_STREAM = 1000


def get_scan_index(sequence_index: int, scan_count: int, seed: int) -> tuple[int, int]:
    """The epoch and the scan at `sequence_index` of an endless sequence that is shuffled in each epoch."""
    epoch, position = divmod(sequence_index, scan_count)
    return epoch, int(np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(scan_count)[position])


@dataclass(frozen=True)
class PredictionPair:
    """One structure's probabilities on `grid`. `covered` is 1 where an atlas has data."""

    network: np.ndarray
    atlases: np.ndarray
    covered: np.ndarray
    grid: Grid

    @property
    def agreement(self) -> float:
        """The Dice where both have data. It is 1 if both are empty."""
        first, second = ((each > 0.5) & (self.covered > 0.5) for each in (self.network, self.atlases))
        return float((2 * np.sum(first & second) + 1e-9) / (first.sum() + second.sum() + 1e-9))


class PseudoLabeler:
    """Labels a sliding window of the population, so that neither memory nor time depends on its size.

    The network of `predictor` must be frozen. Trained on its own labels, it would converge to the atlases' votes.
    """

    def __init__(
        self,
        population: Population,
        predictor: Predictor,
        max_components: Sequence[int],
        settings: Settings,
        kernels: Kernels,
    ) -> None:
        self._population, self._predictor, self._max_components = population, predictor, max_components
        self._settings, self._kernels = settings, kernels
        self._window: dict[int, TrainingCase] = {}

    def update_window(self, step: int, second_round_from: int = 0) -> list[TrainingCase]:
        """The window's cases at `step`, labelling any that are new."""
        if not (steps := step - second_round_from):
            # The teacher has been replaced.
            self._window.clear()
            vars(self).pop("atlas_reliability", None)
        newest = 1 + int(steps * self._predictor.plan.batch_size * self._settings.teaching.share) // PATCHES_PER_SCAN
        window = range(max(newest + 1 - min(WINDOW_SIZE, len(self._population)), 0), newest + 1)
        self._window = {
            sequence_index: self._window.get(sequence_index) or self._load_labelled_case(sequence_index)
            for sequence_index in window
        }
        return list(self._window.values())

    @cached_property
    def atlas_reliability(self) -> dict[int, float]:
        """By channel, from 1 for atlases that are as accurate as the network down to 0.

        The network's probabilities say how far it errs. Disagreement far beyond that is the atlases' error.
        """
        errors = defaultdict(list)
        for index in range(min(RELIABILITY_SCAN_COUNT, len(self._population))):
            for channel, pair in self._predict_pairs(*self._load_scan(index)).items():
                if (pair.network > 0.5).any():
                    errors[channel].append((1 - compute_expected_dice(pair.network)) / max(1 - pair.agreement, 1e-3))
        return {channel: float(np.interp(median(each), ERROR_RATIOS, (0, 1))) for channel, each in errors.items()}

    def _load_scan(self, sequence_index: int) -> tuple[Volume, VotedScan, tuple[bool, int]]:
        epoch, scan_index = get_scan_index(sequence_index, len(self._population), self._settings.seed)
        voted, plan = self._population[scan_index](), self._predictor.plan
        scale = replace(voted.scale, compressed=voted.scale.compressed and plan.contrast == "compressed")
        return scale.apply(plan.downsample_volume(voted.scan)), voted, TTA_TRANSFORMS[epoch % len(TTA_TRANSFORMS)]

    def _load_labelled_case(self, sequence_index: int) -> TrainingCase:
        image, voted, transform = self._load_scan(sequence_index)
        return TrainingCase.from_labels(image, self.compute_labels(image, voted, transform), self._kernels)

    def _predict_pairs(self, image: Volume, voted: VotedScan, transform: tuple[bool, int]) -> dict[int, PredictionPair]:
        predictor, pairs = self._predictor, {}
        probabilities = predictor.predict_probabilities(predictor.resample_to_plan(image), None, *transform)
        for channel, name in enumerate(predictor.plan.structures):
            if name not in voted.votes.shares or name in predictor.plan.cascade_structures:
                continue
            predictions = (
                keep_largest_components(probabilities[channel], self._max_components[channel], 0.3),
                voted.votes.shares[name],
            )
            grid = image.crop_to_bounds(compute_joint_bounds([prediction.grid for prediction in predictions])).grid
            network, atlases = (prediction.resample_to_grid(grid, fill=0).array for prediction in predictions)
            pairs[channel] = PredictionPair(network, atlases, voted.votes.covered.interpolate_to_grid(grid).array, grid)
        return pairs

    def compute_labels(
        self, image: Volume, voted: VotedScan, transform: tuple[bool, int] = TTA_TRANSFORMS[0]
    ) -> dict[int, Volume]:
        """Soft labels by channel, for the structures on which reliable atlases and the network agree."""
        labels = {}
        for channel, pair in self._predict_pairs(image, voted, transform).items():
            reliability = self.atlas_reliability.get(channel, 1)
            if pair.agreement < max(reliability * MIN_AGREEMENT, 1e-3):
                continue
            correction = reliability * pair.covered * (pair.atlases - pair.network)
            blended = np.clip(pair.network + self._settings.teaching.atlas_weight * correction, 0, 1)
            # The network gives the better boundary, but early in training the atlases give the better volume.
            voxel_count = int(np.count_nonzero(pair.network + correction > 0.5))
            label = Volume(sharpen_probabilities(blended, voxel_count), pair.grid)
            labels[channel] = label.crop(find_bounding_box(label.array > 0, 1) or FIRST_VOXEL)
        return labels


def sharpen_probabilities(probabilities: np.ndarray, voxel_count: int) -> np.ndarray:
    """Sharpen `probabilities` around the threshold that gives `voxel_count` foreground voxels."""
    threshold = np.clip(
        np.quantile(probabilities, 1 - voxel_count / probabilities.size, method="higher"), MIN_THRESHOLD, MAX_THRESHOLD
    )
    inside = (probabilities / threshold) ** SHARPENING_EXPONENT
    outside = ((1 - probabilities) / (1 - threshold)) ** SHARPENING_EXPONENT
    return (inside / (inside + outside)).round(2).astype(np.float32)
