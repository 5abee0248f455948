"""Contours drawn on some slices only: telling skipped slices from gaps between separate parts, and filling them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pca_synth.geometry.grid import Grid
from pca_synth.geometry.volume import Volume, crop_to_foreground

# The usual distance between drawn slices is within one of these limits. Any one may be this many times the usual one.
MAX_STEP_SLICES, MAX_STEP_MM, MAX_STEP_RATIO = 6, 15.0, 2.5
# A drawn section is this many slice spacings wide, whereas a seed or a speck of noise is about as thick as it is wide.
MIN_WIDTH_SLICES = 1.5
# Sections on both sides of a gap that have under this fraction of the area further on are the ends of separate parts.
SPARSE_WAIST_RATIO, DENSE_WAIST_RATIO, WAIST_SECTION_COUNT = 0.5, 0.7, 3
# In a contour that is otherwise drawn on every slice: the Dice across a forgotten slice, and how many there may be.
MIN_FORGOTTEN_DICE, MAX_FORGOTTEN_COUNT = 0.5, 2


@dataclass(frozen=True, eq=False)
class SkippedSlices:
    drawn: Volume
    axis: int
    gaps: list[tuple[int, int]]
    """The indices of the drawn slices before and after each run of skipped ones."""

    @property
    def indices(self) -> list[int]:
        return [index for before, after in self.gaps for index in range(before + 1, after)]

    def interpolate_mask(self) -> Volume:
        """`drawn` with the skipped slices filled by shape-based interpolation (Raya and Udupa, 1990).

        The areas are interpolated separately, because the zero level of the distances is up to a quarter too small.
        """
        from scipy.interpolate import PchipInterpolator

        filled, pixel_mm = self.drawn.array.copy(), np.delete(self.drawn.grid.spacing, self.axis)
        sections = np.moveaxis(filled, self.axis, 0)
        areas = np.count_nonzero(sections, axis=(1, 2))
        interpolate_area = PchipInterpolator(np.flatnonzero(areas), areas[areas > 0])
        for before, after in self.gaps:
            distance_maps = _interpolate_distances(sections[before], sections[after], after - before, pixel_mm)
            for index, distances in enumerate(distance_maps, before + 1):
                # On a pixel grid many distances are equal. Their neighbourhoods break the ties.
                order = np.lexsort([ndimage.uniform_filter(distances).ravel(), distances.ravel()])
                sections[index].flat[order[: round(float(interpolate_area(index)))]] = True
        return Volume(filled, self.drawn.grid)

    def get_annotated_region(self, scan: Grid) -> Volume:
        """All of `scan`, which shares the mask's lattice, but the skipped slices. The array takes no memory."""
        grid = self.drawn.grid
        corners = np.rint(grid.to_index(scan.to_world(scan.corners))).astype(int)
        starts, stops = corners.min(axis=0), corners.max(axis=0) + 1
        region = grid.crop(tuple(map(slice, starts, stops)))
        is_known = ~np.isin(np.arange(starts[self.axis], stops[self.axis]), self.indices)
        shape = [-1 if axis == self.axis else 1 for axis in range(3)]
        return Volume(np.broadcast_to(is_known.reshape(shape), region.shape), region)


def find_skipped_slices(mask: Volume) -> SkippedSlices | None:
    """Along the axis that has the most. The first and last drawn slices are taken to be the structure's ends."""
    drawn = crop_to_foreground(mask)
    candidates = [SkippedSlices(drawn, axis, _find_gaps(drawn, axis)) for axis in range(3)]
    best = max(candidates, key=lambda candidate: len(candidate.indices))
    return best if best.gaps else None


def _find_gaps(mask: Volume, axis: int) -> list[tuple[int, int]]:
    sections = np.moveaxis(mask.array, axis, 0)
    indices = np.flatnonzero(sections.any(axis=(1, 2)))
    steps = np.diff(indices)
    if not len(positions := np.flatnonzero(steps > 1)):
        return []
    step_mm, pixel_mm = mask.grid.spacing[axis], np.delete(mask.grid.spacing, axis)
    areas = np.count_nonzero(sections[indices], axis=(1, 2))
    is_single = np.diff([-1, *positions, len(indices) - 1]) == 1
    single_areas = areas[np.append(positions, len(indices) - 1)[is_single]]
    usual_step = np.quantile(steps[positions], 0.5, method="lower")
    is_sparse = (
        is_single.sum() >= max(min(2, len(indices) - 2), len(is_single) / 3, 1)
        and (usual_step <= MAX_STEP_SLICES or usual_step * step_mm <= MAX_STEP_MM)
        and np.sqrt(single_areas.max() * pixel_mm.prod()) >= MIN_WIDTH_SLICES * step_mm
    )

    def is_skipped(position: int) -> bool:
        first, last = sections[indices[position]], sections[indices[position + 1]]
        area_further_on = min(
            areas[: position + 1][-WAIST_SECTION_COUNT:].max(), areas[position + 1 :][:WAIST_SECTION_COUNT].max()
        )
        pair_areas = areas[position : position + 2]
        if is_sparse:
            return (
                steps[position] <= MAX_STEP_RATIO * usual_step
                and pair_areas.max() >= SPARSE_WAIST_RATIO * area_further_on
                and ndimage.distance_transform_edt(~first, pixel_mm)[last].min() <= steps[position] * step_mm
            )
        return (
            steps[position] == 2
            and pair_areas.min() >= DENSE_WAIST_RATIO * area_further_on
            and 2 * np.count_nonzero(first & last) >= MIN_FORGOTTEN_DICE * pair_areas.sum()
        )

    gaps = [(int(indices[position]), int(indices[position + 1])) for position in positions if is_skipped(int(position))]
    return gaps if is_sparse or len(gaps) <= MAX_FORGOTTEN_COUNT else []


def _interpolate_distances(first: np.ndarray, last: np.ndarray, step: int, pixel_mm: np.ndarray) -> np.ndarray:
    """The signed distance maps of the `step` - 1 sections between two."""
    solids = [ndimage.binary_fill_holes(section) for section in (first, last)]
    holes = [solid & ~section for solid, section in zip(solids, (first, last), strict=True)]
    # Thin walls of different radii do not overlap, so their two outlines are interpolated separately.
    if all(hole.any() for hole in holes):
        solid, hole = (_interpolate_distances(pair[0], pair[1], step, pixel_mm) for pair in (solids, holes))
        return np.maximum(solid, -hole)
    shift, sections = _find_section_shift(first, last), []
    start, end = (_compute_signed_distances(section, pixel_mm) for section in (first, last))
    for weight in np.arange(1, step) / step:
        distances = (1 - weight) * ndimage.shift(start, weight * shift, order=1, mode="nearest")
        distances += weight * ndimage.shift(end, (weight - 1) * shift, order=1, mode="nearest")
        sections.append(distances[1:-1, 1:-1])
    return np.array(sections)


def _compute_signed_distances(section: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """Millimetres from the outline, negative inside, with a margin of one pixel."""
    padded = np.pad(section, 1)
    inside, outside = (ndimage.distance_transform_edt(each, pixel_mm) for each in (padded, ~padded))
    return np.where(padded, pixel_mm.min() / 2 - inside, outside - pixel_mm.min() / 2)


def _find_section_shift(first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The shift between the centroids, if it makes the sections overlap more, as those of an oblique tube do."""
    shift = np.subtract(ndimage.center_of_mass(last), ndimage.center_of_mass(first))
    overlap = np.count_nonzero(ndimage.shift(first, shift, order=0) & last)
    return shift * (overlap > np.count_nonzero(first & last))
