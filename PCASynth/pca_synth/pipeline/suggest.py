"""Suggesting which scans to contour next."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.spatial.distance import cdist

from pca_synth.cohort.fingerprint import get_majority_modality
from pca_synth.errors import InputError
from pca_synth.events import emit, track_progress
from pca_synth.geometry.intensity import Modality
from pca_synth.geometry.kernels import get_kernels
from pca_synth.inference.distribution import DistributionSummary
from pca_synth.inference.review import Review
from pca_synth.io.parallel import map_in_parallel
from pca_synth.pipeline.candidates import Candidate
from pca_synth.pipeline.scan_segmenter import ScanSegmenter
from pca_synth.registration.pyramid import Pyramid, build_pyramid, choose_working_spacing
from pca_synth.settings import RegistrationSettings
from pca_synth.shape.selection import ScanDescriptor, choose_representatives, describe_scan, embed_scans

# Coarse, since only the overall anatomy is compared.
REGISTRATION = RegistrationSettings(iterations=(30, 20, 5), max_voxels=80_000)
# The reference is the one of a few scans to which a sample of the others registers best.
REFERENCE_CANDIDATE_COUNT, REFERENCE_SAMPLE_COUNT = 6, 12
# The scans that register worst to the reference are atypical or faulty, and teach little about the others.
ATYPICAL_FRACTION = 0.2
MIN_NEED = 0.02
# Only a shortlist of representative scans is segmented. Each other scan takes the estimated Dice of the nearest.
SHORTLIST_FACTOR, MIN_SHORTLIST_SIZE = 4, 16


@dataclass(frozen=True)
class Suggestion:
    rank: int
    case: str
    reason: str


def suggest_candidates(
    candidates: Sequence[Candidate], contoured: Sequence[Candidate], count: int, segmenter: ScanSegmenter | None
) -> list[Suggestion]:
    modality = (
        segmenter.modality
        if segmenter
        else get_majority_modality([each.fingerprint for each in contoured or candidates])
    )
    candidates = _drop_out_of_distribution(candidates, modality, segmenter.distribution if segmenter else None)
    scans = [*candidates, *contoured]
    descriptors, reference = _register_scans(scans, modality)
    correlations = np.array([each.correlation for each in descriptors])
    # Rounded down, so that at least `count` scans remain.
    atypical_count = min(int(ATYPICAL_FRACTION * len(candidates)), max(len(candidates) - count, 0))
    is_eligible = np.arange(len(scans)) < len(candidates)
    is_eligible[np.argsort(correlations[: len(candidates)])[:atypical_count]] = False
    embedding, patients = embed_scans(descriptors, reference), [each.patient for each in scans]
    covered, needs = range(len(candidates), len(scans)), (np.arange(len(scans)) < len(candidates)).astype(float)
    reviews: dict[int, list[Review]] = {}
    if segmenter:
        size = max(SHORTLIST_FACTOR * count, MIN_SHORTLIST_SIZE)
        shortlist = [
            each.index for each in choose_representatives(embedding, size, covered, needs, patients, is_eligible)
        ]
        for index in track_progress("Segmenting", shortlist, len(shortlist)):
            reviews[index] = segmenter.segment_scan(scans[index].case.read_scan())[1]
        errors = np.array([1 - fmean([each.estimated_dice for each in rows] or [0]) for rows in reviews.values()])
        needs *= errors[cdist(embedding, embedding[shortlist]).argmin(axis=1)].clip(MIN_NEED)
        is_eligible = np.isin(np.arange(len(scans)), shortlist)
    choices = choose_representatives(embedding, count, covered, needs, patients, is_eligible)
    if len(choices) < count:
        emit("warning", f"Only {len(choices)} of the scans can be suggested, since each patient is suggested once.")
    return [
        Suggestion(
            rank,
            scans[choice.index].case.name,
            _format_reason(choice.represented_count, len(scans), reviews.get(choice.index, [])),
        )
        for rank, choice in enumerate(choices, start=1)
    ]


def _drop_out_of_distribution(
    candidates: Sequence[Candidate], modality: Modality, distribution: DistributionSummary | None
) -> list[Candidate]:
    """Without a model's `distribution`, the scans are judged by their own."""
    if not (features := [each.features for each in candidates if each.fingerprint.modality == modality]):
        raise InputError(f"None of the {len(candidates)} scans is {modality}, as the project's are. Give others.")
    distribution = distribution or DistributionSummary.from_features(features, modality)
    kept = []
    for each in candidates:
        assessment = distribution.assess_scan(each.features, each.fingerprint.modality)
        if assessment.status == "out_of_distribution":
            emit("warning", f"{each.case.name} is out of distribution, and is left out: {assessment.reason}")
        else:
            kept.append(each)
    if not kept:
        raise InputError(f"None of the {len(candidates)} scans resembles the project's {modality} scans. Give others.")
    return kept


def _register_scans(scans: Sequence[Candidate], modality: Modality) -> tuple[list[ScanDescriptor], Pyramid]:
    fingerprints, kernels = [each.fingerprint for each in scans], get_kernels("cpu")
    spacing = choose_working_spacing(
        [each.patient.bounds for each in fingerprints], [each.grid for each in fingerprints], REGISTRATION
    )

    def load_pyramid(scan: Candidate) -> Pyramid:
        return build_pyramid(scan.case.read_scan(), modality, spacing, REGISTRATION)

    log_extents = np.log([np.ptp(each.patient.bounds, axis=0) for each in fingerprints])
    by_typical_extent = np.abs(log_extents - np.median(log_extents, axis=0)).sum(axis=1).argsort(kind="stable")
    indices = [
        *by_typical_extent[:REFERENCE_CANDIDATE_COUNT],
        *by_typical_extent[REFERENCE_CANDIDATE_COUNT::4][:REFERENCE_SAMPLE_COUNT],
    ]
    sample = map_in_parallel("Preparing scans", load_pyramid, [scans[index] for index in indices])
    totals = map_in_parallel(
        "Choosing a reference",
        lambda fixed: sum(describe_scan(fixed, moving, REGISTRATION, kernels).correlation for moving in sample),
        sample[:REFERENCE_CANDIDATE_COUNT],
    )
    reference = sample[int(np.argmax(totals))]
    return map_in_parallel(
        "Registering", lambda scan: describe_scan(reference, load_pyramid(scan), REGISTRATION, kernels), scans
    ), reference


def _format_reason(represented_count: int, scan_count: int, reviews: Sequence[Review]) -> str:
    reason = f"Its anatomy is the nearest match for {represented_count} of the {scan_count} scans."
    if not reviews:
        return reason
    worst = min(reviews, key=lambda review: review.estimated_dice)
    mean = fmean(review.estimated_dice for review in reviews)
    return f"The model's estimated Dice is {mean:.2f}, and {worst.estimated_dice:.2f} for {worst.structure}. {reason}"
