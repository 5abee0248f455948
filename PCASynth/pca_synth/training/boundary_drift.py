"""Limiting how far self-training moves a structure's boundary from where the contoured cases put it.

Each teacher hands a small bias on to the next. The contoured cases do not show it, since the network knows them. The
median over slices does, and it ignores what self-training should change: the slices that the first teacher got wrong.
"""

from collections.abc import Sequence

import numpy as np

from pca_synth.geometry.volume import Volume, compute_joint_grid
from pca_synth.inference.postprocessing import THRESHOLD

MAX_SHIFT_PIXELS = 0.3
MIN_SLICE_DICE, MIN_SLICE_COUNT = 0.7, 10
CANDIDATE_THRESHOLDS = np.linspace(0.1, 0.9, 9)


def measure_boundary_shifts(reference: Volume, probabilities: Volume) -> np.ndarray:
    """The mean outward shift in pixels from `reference`, (slices on which both agree, `CANDIDATE_THRESHOLDS`)."""
    grid = compute_joint_grid([reference.grid, probabilities.grid])
    mask, values = reference.crop_or_pad(grid).array > THRESHOLD, probabilities.crop_or_pad(grid).array
    padded, predicted = np.pad(mask, [(0, 0), (1, 1), (1, 1)]), values > THRESHOLD
    area, predicted_area, overlap = (each.sum(axis=(1, 2)) for each in (mask, predicted, mask & predicted))
    # The pixel edges round a smooth outline are 4/π times as long as it.
    perimeter = np.add(*(np.diff(padded, axis=axis).sum(axis=(1, 2)) for axis in (1, 2))) * np.pi / 4
    is_agreed = 2 * overlap > MIN_SLICE_DICE * (area + predicted_area)
    areas = np.stack([(values[is_agreed] > threshold).sum(axis=(1, 2)) for threshold in CANDIDATE_THRESHOLDS], axis=1)
    return (areas - area[is_agreed, None]) / perimeter[is_agreed, None]


def choose_threshold(shifts_by_scan: Sequence[np.ndarray]) -> float:
    """The threshold nearest to the default at which the median shift is within `MAX_SHIFT_PIXELS`."""
    if sum(map(len, shifts_by_scan)) < MIN_SLICE_COUNT:
        return THRESHOLD
    medians = np.median(np.concatenate(shifts_by_scan), axis=0)
    shift = np.interp(THRESHOLD, CANDIDATE_THRESHOLDS, medians)
    if abs(shift) <= MAX_SHIFT_PIXELS:
        return THRESHOLD
    return float(np.interp(-np.copysign(MAX_SHIFT_PIXELS, shift), -medians, CANDIDATE_THRESHOLDS))


def move_threshold(probabilities: Volume, threshold: float) -> Volume:
    """`probabilities` with their odds scaled so that `threshold` becomes one half."""
    inside = probabilities.array * np.float32(1 - threshold)
    return Volume(inside / (inside + (1 - probabilities.array) * np.float32(threshold)), probabilities.grid)
