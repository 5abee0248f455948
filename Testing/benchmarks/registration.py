"""Our demons beside SimpleITK's fast symmetric demons, on OpenKBP, and the whole of `pcasynth learn`.

Both get the same pyramids, affine start and iterations, and are timed from those to a field. The peer runs both a pair
on each core and each pair on all cores, and is given the better time, and the best of three smoothing widths and two
step lengths. Dice is of the population scan's contours carried onto the template, where the scan covers it.
"""

import time
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import SimpleITK as sitk

from benchmarks.timing import time_command
from paths import DATA
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.field import DisplacementField
from pca_synth.geometry.grid import Grid, compute_affine_coordinates, make_translation, transform_vectors
from pca_synth.geometry.intensity import crop_to_patient
from pca_synth.geometry.volume import Volume, pad_mask
from pca_synth.io.parallel import get_worker_count, map_without_progress
from pca_synth.registration.demons import DemonsSolver
from pca_synth.registration.pyramid import build_pyramid, choose_working_spacing, compute_registration_region
from pca_synth.settings import Settings
from support import FIVE_ORGANS

SOURCE, SETTINGS = DATA / "openkbp", Settings().registration
WINDOW = (-400, 600)
DEVIATIONS, MAX_STEPS = (1.0, 1.22, 1.5), (0.5, 2.0)
TUNING_PAIR_COUNT = 4


def build_pyramids(fixed, fixed_contours, moving, settings=SETTINGS):
    region = compute_registration_region(fixed_contours, crop_to_patient(fixed, "CT").grid, settings.margin_mm)
    spacing = choose_working_spacing([region], [fixed.grid], settings)
    return build_pyramid(fixed, "CT", spacing, settings, region), build_pyramid(moving, "CT", spacing, settings)


class Pair:
    def __init__(self, template, case):
        self.fixed, self.contours = template.read_scan(), template.read_contours(Naming(), FIVE_ORGANS)
        (truth,) = find_cases(SOURCE / "population-contours" / case.name, contours_only=True)
        self.moving, self.truth = case.read_scan(), truth.with_scan(case.scan).read_contours(Naming(), FIVE_ORGANS)
        pyramids = build_pyramids(self.fixed, self.contours, self.moving)
        self.solver, self.grid = DemonsSolver(*pyramids, SETTINGS, CPU), pyramids[0].levels[0].grid
        self.pose, self.peer_levels = self.solver.find_pose(), []
        for level, iterations in self.solver.schedule:
            target, source = (pyramid.levels[level] for pyramid in pyramids)
            posed = source.interpolate_to_grid(Grid(target.grid.shape, self.pose @ target.grid.index_to_world), np.nan)
            self.peer_levels.append((*convert_to_images(target, posed.array), iterations))

    def register_with_pcasynth(self):
        return self.solver.solve_levels(self.pose, self.solver.schedule).field

    def register_with_simpleitk(self, deviation, max_step):
        field = None
        for target, source, iterations in self.peer_levels:
            solver = sitk.FastSymmetricForcesDemonsRegistrationFilter()
            solver.SetNumberOfIterations(iterations)
            solver.SetStandardDeviations(deviation)
            solver.SetMaximumUpdateStepLength(max_step)
            initial = [sitk.Resample(field, target, useNearestNeighborExtrapolator=True)] if field else []
            field = solver.Execute(target, source, *initial)
        vectors = np.moveaxis(sitk.GetArrayFromImage(field), -1, 0).astype(np.float32, order="C")
        start = compute_affine_coordinates((self.pose - np.eye(4)) @ self.grid.index_to_world, self.grid.shape)
        return DisplacementField(transform_vectors(self.pose[:3, :3], vectors) + start, self.grid)

    def score_field(self, field):
        return compute_propagated_dice(field, self.contours, self.fixed.grid, self.moving, self.truth)


def measure_method(register, pairs, is_parallel=True):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1 if is_parallel else get_worker_count())
    started = time.perf_counter()
    fields = map_without_progress(register, pairs) if is_parallel else list(map(register, pairs))
    rate = len(pairs) / (time.perf_counter() - started)
    return {"pairs_a_second": round(rate, 2), "dice": round(fmean(map(Pair.score_field, pairs, fields)), 3)}


def run_benchmark(scratch, pairs="20"):
    templates, population = find_cases(SOURCE / "contoured"), find_cases(SOURCE / "population")
    # The defaults were chosen on the first 60 scans, so the peer is tuned there too, and both are scored on the last.
    tuning, scored = (
        [Pair(templates[index % len(templates)], case) for index, case in enumerate(cases)]
        for cases in (population[:TUNING_PAIR_COUNT], population[-int(pairs) :])
    )
    candidates = [
        partial(Pair.register_with_simpleitk, deviation=deviation, max_step=step)
        for deviation, step in product(DEVIATIONS, MAX_STEPS)
    ]
    peer = max(candidates, key=lambda candidate: measure_method(candidate, tuning)["dice"])
    theirs = max((measure_method(peer, scored, each) for each in (True, False)), key=lambda row: row["pairs_a_second"])
    ours = measure_method(Pair.register_with_pcasynth, scored)
    cohorts = SOURCE / "contoured", "--population", SOURCE / "population"
    return {
        "ours": ours,
        "simpleitk": theirs | peer.keywords,
        "ratio": round(ours["pairs_a_second"] / theirs["pairs_a_second"], 1),
        "learn": time_command("learn", *cohorts, "--structures", ",".join(FIVE_ORGANS), "--out", scratch),
    }


def convert_to_images(fixed, moving_values):
    """Where either scan has no data, both get the same values, so that a peer's force is zero there too."""
    target = np.nan_to_num(fixed.array, nan=np.nanmin(fixed.array))
    source = np.where(np.isnan(moving_values + fixed.array), target, moving_values)
    images = [sitk.GetImageFromArray(array) for array in (target, source)]
    for image in images:
        image.SetSpacing(fixed.grid.spacing[::-1].tolist())
        image.SetOrigin(fixed.grid.to_world((0, 0, 0)).tolist())
    return images


def make_peer_images(fixed, moving, grid, shift):
    shifted = moving.resample_to_grid(Grid(grid.shape, make_translation(shift) @ grid.index_to_world), np.nan).array
    return convert_to_images(Volume(fixed.resample_to_grid(grid).array.clip(*WINDOW), grid), shifted.clip(*WINDOW))


def compute_propagated_dice(field, fixed_contours, grid, moving, contours):
    scores = []
    for name in fixed_contours.keys() & contours.keys():
        truth = pad_mask(fixed_contours[name], grid, grid.count_voxels_across(60))
        propagated = field.warp_image(pad_mask(contours[name], moving.grid), truth.grid, 0).array >= 0.5
        covered = truth.array & ~np.isnan(field.warp_image(moving, truth.grid, np.nan).array)
        scores.append(2 * np.sum(propagated & covered) / max(propagated.sum() + covered.sum(), 1))
    return fmean(scores)
