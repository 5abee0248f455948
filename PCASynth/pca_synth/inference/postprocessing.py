"""Conversion of probabilities to masks on the scan's grid, each with its review."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pca_synth.geometry.grid import Grid
from pca_synth.geometry.volume import (
    Contours,
    PredictedMask,
    Volume,
    compute_centroid,
    compute_volume_ml,
    crop_to_foreground,
    make_empty_mask,
    sum_volumes,
)
from pca_synth.inference.connected_components import has_lost_confident_component, keep_largest_components
from pca_synth.inference.review import Review, StructureMeasurement, StructureStatistics, review_structures

THRESHOLD = 0.5
PRIOR_SIGMAS = 4


def average_predictions(predictions: Sequence[Volume]) -> Volume:
    total = sum_volumes(list(predictions))
    return Volume(total.array / len(predictions), total.grid)


def remove_spurious_components(
    probability_maps: Sequence[Volume], max_components: Sequence[int], statistics: StructureStatistics, threshold: float
) -> list[Volume]:
    """Keep each structure's `max_components` best components, with a position prior from the other structures."""
    without_prior = [
        keep_largest_components(probabilities, max_count, threshold)
        for probabilities, max_count in zip(probability_maps, max_components, strict=True)
    ]
    masks = [Volume(probabilities.array > threshold, probabilities.grid) for probabilities in without_prior]
    origin = statistics.estimate_origin(
        {
            channel: (compute_centroid(mask), compute_volume_ml(mask))
            for channel, mask in enumerate(masks)
            if mask.array.any()
        }
    )
    return [
        keep_largest_components(probabilities, max_count, threshold, (origin + centre, PRIOR_SIGMAS * max(sigmas)))
        if np.count_nonzero(probabilities.array > threshold) > np.count_nonzero(mask.array)
        else cleaned
        for probabilities, cleaned, mask, max_count, centre, sigmas in zip(
            probability_maps,
            without_prior,
            masks,
            max_components,
            statistics.centres,
            statistics.centre_spreads,
            strict=True,
        )
    ]


def postprocess_predictions(
    predictions: Mapping[str, Sequence[Volume]],
    max_components: Sequence[int],
    statistics: StructureStatistics,
    scan: Grid,
    patient: Grid,
    pruned_structures: Collection[str] = (),
) -> tuple[Contours, list[Review]]:
    """`predictions` has probabilities for every structure, in the order of `max_components` and `statistics`.

    `pruned_structures` have already lost a confident component, before `predictions` were computed.
    """
    averages = list(map(average_predictions, predictions.values()))
    cleaned = remove_spurious_components(averages, max_components, statistics, THRESHOLD)
    contours, measurements = {}, {}
    for name, average, probabilities in zip(predictions, averages, cleaned, strict=True):
        contours[name] = mask = threshold_on_grid(probabilities, scan)
        if mask.array.any():
            measurements[name] = replace(
                measure_prediction(probabilities, predictions[name], mask, patient),
                has_lost_component=name in pruned_structures or has_lost_confident_component(average, probabilities),
            )
    reviews = review_structures(list(predictions), measurements, statistics)
    return {
        review.structure: contours[review.structure] if review.volume_ml else make_empty_mask(scan)
        for review in reviews
    }, reviews


def threshold_on_grid(probabilities: Volume, scan: Grid) -> Volume:
    if not (box := scan.find_overlap_box(probabilities.grid)):
        return make_empty_mask(scan)
    # Probabilities are interpolated before the threshold, so that a fine scan gets smooth contours.
    resampled = probabilities.resample_to_grid(scan.crop(box))
    mask = crop_to_foreground(Volume(resampled.array > THRESHOLD, resampled.grid))
    return PredictedMask(mask.array, mask.grid, probabilities)


def compute_expected_dice(probabilities: np.ndarray) -> float:
    """That of the thresholded mask, if the probabilities are calibrated."""
    inside = probabilities > THRESHOLD
    return float(2 * probabilities[inside].sum() / (inside.sum() + probabilities.sum()))


def measure_prediction(
    probabilities: Volume, predictions: Sequence[Volume], mask: Volume, patient: Grid
) -> StructureMeasurement:
    inside = probabilities.array > THRESHOLD
    individual_masks = [prediction.crop_or_pad(probabilities.grid).array > THRESHOLD for prediction in predictions]
    agreement = np.mean(
        [2 * np.sum(individual & inside) / (individual.sum() + inside.sum()) for individual in individual_masks]
    )
    gaps = (mask.grid.bounds[:, 2] - patient.bounds[:, 2]) * [1, -1]
    is_truncated = bool(gaps.min() < patient.spacing[0] / 2)
    return StructureMeasurement(
        compute_volume_ml(mask),
        compute_centroid(Volume(inside, probabilities.grid)),
        compute_expected_dice(probabilities.array),
        float(agreement),
        is_truncated,
    )
