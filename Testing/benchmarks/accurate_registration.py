"""The accurate mode beside itk-elastix, and the fast mode beside going through one common reference, on OpenKBP.

Times are of the registration alone, a pair at a time: ours on one core, elastix on all. It starts from our translation,
on the same region, and runs its default affine and B-spline stages with the better of two grids.
"""

from collections import defaultdict
from functools import partial

import itk
import numpy as np
import SimpleITK as sitk

from benchmarks.registration import build_pyramids, compute_propagated_dice, make_peer_images
from benchmarks.timing import time_best_run
from paths import DATA
from pca_synth.cohort.discovery import find_cases
from pca_synth.cohort.names import Naming
from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.field import DisplacementField
from pca_synth.geometry.volume import Volume
from pca_synth.io.settings_file import resolve_settings
from pca_synth.registration.demons import register_pair
from pca_synth.registration.prealign import find_best_translation
from support import FIVE_ORGANS

SETTINGS = {mode: resolve_settings({"registration": {"mode": mode}}).registration for mode in ("fast", "accurate")}


def run_benchmark(scratch, pairs="20", grids="10,20"):
    def load_cohort(cohort):
        return [
            (case.read_scan(), case.read_contours(Naming(), FIVE_ORGANS))
            for case in find_cases(DATA / "openkbp" / cohort)
        ]

    templates, results = load_cohort("contoured"), defaultdict(list)
    reference = max(templates, key=lambda case: len(case[1]))
    for pair_index, (moving, moving_contours) in enumerate(load_cohort("contoured-extra")[: int(pairs)]):
        fixed, fixed_contours = templates[pair_index % len(templates)]
        methods = {mode: partial(_register_with_pcasynth, mode=mode) for mode in SETTINGS}
        methods["through a reference"] = partial(_register_via_reference, reference=reference)
        for grid_spacing_mm in filter(None, grids.split(",")):
            methods[f"elastix, {grid_spacing_mm} mm"] = partial(
                _register_with_elastix, grid_spacing_mm=grid_spacing_mm, scratch=scratch
            )
        for name, method in methods.items():
            seconds, field = method(fixed, fixed_contours, moving)
            dice = compute_propagated_dice(field, fixed_contours, fixed.grid, moving, moving_contours)
            results[name].append((seconds, dice))
    return {
        name: {"seconds": round(np.median(each, axis=0)[0], 3), "dice": round(np.mean(each, axis=0)[1], 3)}
        for name, each in results.items()
    }


def _register_with_pcasynth(fixed, fixed_contours, moving, mode):
    pyramids = build_pyramids(fixed, fixed_contours, moving, SETTINGS[mode])
    return time_best_run(1, lambda: register_pair(*pyramids, SETTINGS[mode], CPU).field)


def _register_via_reference(fixed, fixed_contours, moving, reference):
    first_seconds, first = _register_with_pcasynth(fixed, fixed_contours, reference[0], "fast")
    second_seconds, second = _register_with_pcasynth(*reference, moving, "fast")
    second_vectors = [
        first.warp_image(Volume(component, second.grid), first.grid).array for component in second.vectors
    ]
    return first_seconds + second_seconds, DisplacementField(first.vectors + np.stack(second_vectors), first.grid)


def _register_with_elastix(fixed, fixed_contours, moving, grid_spacing_mm, scratch):
    fixed_pyramid, moving_pyramid = build_pyramids(fixed, fixed_contours, moving, SETTINGS["fast"])
    grid, shift = fixed_pyramid.levels[0].grid, find_best_translation(fixed_pyramid.overview, moving_pyramid.overview)
    images = [
        itk.image_from_array(sitk.GetArrayFromImage(each)) for each in make_peer_images(fixed, moving, grid, shift)
    ]
    for image in images:
        image.SetSpacing(grid.spacing.tolist())
    maps = itk.ParameterObject.New()
    for kind in ("affine", "bspline"):
        stage = maps.GetDefaultParameterMap(kind, 3, float(grid_spacing_mm))
        stage["AutomaticTransformInitialization"] = ["false"]
        stage["WriteResultImage"] = ["false"]
        maps.AddParameterMap(stage)
    seconds, (_, transform) = time_best_run(
        1, lambda: itk.elastix_registration_method(*images, parameter_object=maps, log_to_console=False)
    )
    vectors = itk.array_from_image(
        itk.transformix_deformation_field(images[1], transform, output_directory=str(scratch))
    )
    return seconds, DisplacementField((np.moveaxis(vectors + shift, -1, 0)).astype(np.float32, order="C"), grid)
