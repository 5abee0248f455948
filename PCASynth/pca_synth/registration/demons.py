"""Multi-resolution dual-force demons: one driver for every device."""

from dataclasses import dataclass

import numpy as np

from pca_synth.geometry.field import DisplacementField, Fixed, Moving
from pca_synth.geometry.grid import Grid, compute_affine_coordinates, make_translation, transform_vectors
from pca_synth.geometry.kernels import Array, Kernels, compute_gaussian_taps
from pca_synth.geometry.volume import Volume
from pca_synth.registration.prealign import find_best_translation, fit_affine
from pca_synth.registration.pyramid import MIN_VOXELS_ACROSS, OVERVIEW_LEVEL, TISSUE_THRESHOLD, Pyramid
from pca_synth.settings import RegistrationSettings

AFFINE_ROUNDS, AFFINE_ITERATIONS = 3, 20


@dataclass(frozen=True)
class Registration:
    field: DisplacementField[Fixed, Moving]
    """On the fixed pyramid's finest grid, pre-alignment included."""
    warped: Volume
    """The moving pyramid's finest level on that grid, NaN where it has no data."""


def register_pair(fixed: Pyramid, moving: Pyramid, settings: RegistrationSettings, kernels: Kernels) -> Registration:
    """Compute the field that maps `fixed` to `moving`. The pyramids must have the same spacing."""
    solver = DemonsSolver(fixed, moving, settings, kernels)
    return solver.solve_levels(solver.find_pose(), solver.schedule)


class DemonsSolver:
    def __init__(self, fixed: Pyramid, moving: Pyramid, settings: RegistrationSettings, kernels: Kernels) -> None:
        self._fixed, self._moving, self._settings, self._kernels = fixed, moving, settings, kernels
        self._taps = compute_gaussian_taps(settings.smoothing_variance)
        self._alpha = 1 / settings.max_step
        self.schedule = [
            (level, iterations)
            for level, iterations in enumerate(reversed(settings.iterations))
            if level == 0 or min(fixed.levels[level].grid.shape) >= MIN_VOXELS_ACROSS
        ][::-1]

    def find_pose(self) -> np.ndarray:
        """The 4×4 pre-alignment."""
        pose = make_translation(find_best_translation(self._fixed.overview, self._moving.overview))
        for _ in range(AFFINE_ROUNDS if self._settings.affine else 0):
            # Smoothing penalises any gradient of the field, so the affine component is moved into `pose`.
            result = self.solve_levels(pose, [(OVERVIEW_LEVEL, AFFINE_ITERATIONS)])
            tissue = (self._fixed.overview.array > TISSUE_THRESHOLD) & ~np.isnan(result.warped.array)
            if tissue.any():
                field = result.field
                pose = fit_affine(field.grid.compute_world_points()[:, tissue].T, field.vectors[:, tissue].T)
        return pose

    def solve_levels(self, pose: np.ndarray, schedule: list[tuple[int, int]]) -> Registration:
        """Iterate from the 4×4 `pose` through consecutive (level, iterations), coarsest first."""
        kernels, settings = self._kernels, self._settings
        previous_grid: Grid | None = None
        for level, iterations in schedule:
            fixed, moving = self._fixed.levels[level], self._moving.levels[level]
            grid = fixed.grid
            if previous_grid is None:
                offsets: Array = kernels.upload_array(np.zeros((3, *grid.shape), np.float32))
            else:
                offsets = kernels.warp_array(offsets * 2, grid.get_index_transform(previous_grid), grid.shape)
            target, source = kernels.upload_array(fixed.array[None]), kernels.upload_array(moving.array[None])
            matrix = np.linalg.solve(moving.grid.index_to_world, pose @ grid.index_to_world)
            warped = kernels.warp_array(source, matrix, grid.shape, offsets, np.nan)
            step = offsets * 0 if settings.momentum or settings.step_variance else None
            for _ in range(iterations):
                if step is None:
                    kernels.add_force(offsets, target, warped, self._alpha, settings.noise_variance)
                else:
                    step *= settings.momentum
                    kernels.add_force(step, target, warped, self._alpha, settings.noise_variance)
                    step = kernels.smooth_array(step, compute_gaussian_taps(settings.step_variance))
                    offsets += step
                offsets = kernels.smooth_array(offsets, self._taps)
                warped = kernels.warp_array(source, matrix, grid.shape, offsets, np.nan)
            previous_grid = grid
        vectors = transform_vectors(pose[:3, :3] @ grid.axes, kernels.download_array(offsets))
        vectors += compute_affine_coordinates((pose - np.eye(4)) @ grid.index_to_world, grid.shape)
        return Registration(DisplacementField(vectors, grid), Volume(kernels.download_array(warped)[0], grid))
