"""Calibration of the estimated Dice on held-out cases."""

from collections.abc import Mapping
from statistics import fmean

# A structure's own calibration counts as much as that of all structures once it has this many held-out cases.
PRIOR_CASE_COUNT = 2
MIN_FACTOR, MAX_FACTOR = 0.7, 1.3


def compute_calibration_factors(
    dice: Mapping[str, float], estimates: Mapping[str, float], case_count: int
) -> dict[str, float]:
    """By structure, from the mean true and estimated Dice of `case_count` held-out cases."""
    ratios = {name: min(max(dice[name] / value, MIN_FACTOR), MAX_FACTOR) for name, value in estimates.items() if value}
    weight = case_count / (case_count + PRIOR_CASE_COUNT)
    return {
        name: weight * ratios.get(name, fmean(ratios.values())) + (1 - weight) * fmean(ratios.values())
        for name in (dice if ratios else ())
    }
