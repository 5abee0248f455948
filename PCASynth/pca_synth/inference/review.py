"""Plausibility checks that flag a predicted structure for review, or reject it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pca_synth.geometry.volume import Contours, compute_centroid, compute_volume_ml

# Lower bounds of the standard deviations, which a few cases may underestimate.
MIN_VOLUME_SIGMA, MIN_POSITION_SIGMA = 0.25, 0.06
# In standard deviations.
SMALL_VOLUME_SIGMAS, LARGE_VOLUME_SIGMAS, POSITION_SIGMAS = 1.7, 2.0, 3.0
# Fractions of the usual volume.
MIN_UNCERTAIN_VOLUME_RATIO, MIN_VOLUME_RATIO = 0.25, 0.05
MIN_CERTAINTY, MIN_AGREEMENT = 0.58, 0.93
MIN_POPULATION_COUNT, QUARTILE_RANGE_SIGMAS = 12, 1.349
Point = tuple[float, float, float]


@dataclass(frozen=True)
class StructureStatistics:
    """The mean and standard deviation of each structure's volume and position in the training cases, by channel."""

    millilitres: tuple[float, ...]
    volume_spreads: tuple[float, ...]
    """Standard deviations of the logarithm."""
    centres: tuple[Point, ...]
    """Centroids in millimetres, relative to their mean."""
    centre_spreads: tuple[Point, ...]

    def __post_init__(self) -> None:
        sizes = np.concatenate([self.millilitres, self.volume_spreads, np.ravel(self.centre_spreads)])
        lengths = {len(self.millilitres), len(self.volume_spreads), len(self.centres), len(self.centre_spreads)}
        if len(lengths) > 1 or not (np.all((sizes > 1e-9) & (sizes < 1e9)) and np.all(np.abs(self.centres) < 1e9)):
            raise ValueError(
                "volumes, centres and spreads must have equal lengths; volumes and spreads must be positive"
            )

    @classmethod
    def from_cases(cls, structures: Sequence[str], cases: Sequence[Contours]) -> "StructureStatistics":
        log_volumes = np.log(
            [[compute_volume_ml(case[name]) if name in case else np.nan for name in structures] for case in cases]
        )
        centroids = np.array(
            [[compute_centroid(case[n]) if n in case else [np.nan] * 3 for n in structures] for case in cases]
        )
        centres = np.zeros(centroids.shape[1:])
        # Each case has its own origin and may lack structures, so origins and centres are estimated alternately.
        for _ in range(20):
            aligned = centroids - np.nanmean(centroids - centres, axis=1, keepdims=True)
            centres = np.nanmean(aligned, axis=0)
        size_mm = np.ptp(centres, axis=0).max() + 10 * np.exp(np.nanmean(log_volumes, axis=0) / 3)
        sigmas = np.hypot(np.nanstd(aligned, axis=0), MIN_POSITION_SIGMA * size_mm[:, None])
        return cls(
            tuple(np.exp(np.nanmean(log_volumes, axis=0)).tolist()),
            tuple(np.maximum(np.nanstd(log_volumes, axis=0), MIN_VOLUME_SIGMA).tolist()),
            tuple(map(tuple, (centres - centres.mean(axis=0)).round(1).tolist())),
            tuple(map(tuple, sigmas.tolist())),
        )

    def adopt_population_volumes(self, volumes: Sequence[tuple[int, float]]) -> "StructureStatistics":
        """With the distribution of the pseudo-labels' (channel, volume in ml), since a few cases are seldom typical."""
        medians, spreads = list(self.millilitres), list(self.volume_spreads)
        for channel in range(len(medians)):
            log_volumes = np.log([volume for index, volume in volumes if index == channel and volume > 0])
            if len(log_volumes) >= MIN_POPULATION_COUNT:
                # Quartiles, because some pseudo-labels are fragments.
                lower, median, upper = np.quantile(log_volumes, [0.25, 0.5, 0.75]).tolist()
                medians[channel] = math.exp(median)
                spreads[channel] = max((upper - lower) / QUARTILE_RANGE_SIGMAS, MIN_VOLUME_SIGMA)
        return replace(self, millilitres=tuple(medians), volume_spreads=tuple(spreads))

    def allow_any_rotation(self) -> "StructureStatistics":
        """For scans of varied pose, in which a structure may lie in any direction from the others."""
        spreads = np.hypot(self.centre_spreads, np.linalg.norm(self.centres, axis=1, keepdims=True))
        return replace(self, centre_spreads=tuple(map(tuple, spreads.tolist())))

    def estimate_origin(self, by_channel: Mapping[int, tuple[np.ndarray, float]]) -> np.ndarray:
        """The position in a scan of the origin of `centres`, from (centroid, volume in ml) by channel."""
        if not by_channel:
            return np.zeros(3)
        origins = [centre - self.centres[channel] for channel, (centre, _) in by_channel.items()]
        weights = [min(volume / self.millilitres[channel], 1) for channel, (_, volume) in by_channel.items()]
        return np.quantile(origins, 0.5, axis=0, weights=weights, method="inverted_cdf")


@dataclass(frozen=True)
class StructureMeasurement:
    """Measurements of one predicted structure."""

    volume_ml: float
    centroid: np.ndarray
    certainty: float
    """The expected Dice if the probabilities are calibrated."""
    agreement: float
    """The mean Dice between the individual predictions and their average."""
    is_truncated: bool
    """Whether the mask touches the first or last slice of the scan."""
    has_lost_component: bool = False
    """Whether a large component with a high probability was removed from it."""


@dataclass(frozen=True)
class Review:
    structure: str
    volume_ml: float
    """0 if the structure was not found or was rejected."""
    needs_review: bool
    reason: str
    estimated_dice: float = 0.0


def review_structures(
    structures: Sequence[str], measurements: Mapping[str, StructureMeasurement], statistics: StructureStatistics
) -> list[Review]:
    by_channel = {channel: measurements[name] for channel, name in enumerate(structures) if name in measurements}
    origin = statistics.estimate_origin(
        {
            channel: (measurement.centroid, measurement.volume_ml * measurement.certainty)
            for channel, measurement in by_channel.items()
        }
    )
    return [
        _review_structure(name, by_channel[channel], origin, statistics, channel)
        if channel in by_channel
        else _make_absent_review(name)
        for channel, name in enumerate(structures)
    ]


def _make_absent_review(name: str, detail: str = "") -> Review:
    return Review(name, 0.0, True, f"not found{detail}")


def _review_structure(
    name: str, measurement: StructureMeasurement, origin: np.ndarray, statistics: StructureStatistics, channel: int
) -> Review:
    volume_ratio = measurement.volume_ml / statistics.millilitres[channel]
    position = measurement.centroid - origin
    expected_position = statistics.centres[channel]
    sigmas = statistics.centre_spreads[channel]
    # A truncated structure's centroid is biased along z, so that axis is ignored.
    position_z_score = (np.abs(position - expected_position) / sigmas)[: 2 if measurement.is_truncated else 3].max()
    wrong_side = abs(expected_position[0]) > 2 * sigmas[0] and position[0] * expected_position[0] < 0
    if volume_ratio < MIN_UNCERTAIN_VOLUME_RATIO and (
        measurement.certainty < MIN_CERTAINTY or (volume_ratio < MIN_VOLUME_RATIO and not measurement.is_truncated)
    ):
        return _make_absent_review(name, ", but for a doubtful trace")
    if volume_ratio < 2 * MIN_UNCERTAIN_VOLUME_RATIO and (wrong_side or position_z_score > 2 * POSITION_SIGMAS):
        return _make_absent_review(name, ", but for a piece in the wrong place")
    volume_z_score = np.log(volume_ratio) / statistics.volume_spreads[channel]
    truncation_note = ", and cut off by the end of the scan" if measurement.is_truncated else ""
    checks = {
        "on the wrong side": wrong_side,
        "in an unusual place": position_z_score > POSITION_SIGMAS and not wrong_side,
        f"{volume_ratio:.0%} of the usual volume{truncation_note}": volume_z_score < -SMALL_VOLUME_SIGMAS,
        f"{volume_ratio:.1f} times the usual volume": volume_z_score > LARGE_VOLUME_SIGMAS,
        # A small structure has mostly boundary voxels, where lower agreement is expected.
        "separate looks disagree": measurement.agreement < min(MIN_AGREEMENT, (2 + measurement.certainty) / 3),
        "the outline is uncertain": measurement.certainty < MIN_CERTAINTY,
        "a separate, confidently predicted component was removed": measurement.has_lost_component,
    }
    reasons = [reason for reason, is_flagged in checks.items() if is_flagged]
    dice = measurement.certainty * measurement.agreement
    return Review(name, measurement.volume_ml, bool(reasons), "; ".join(reasons), round(dice, 3))
