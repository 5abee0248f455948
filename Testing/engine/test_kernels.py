"""Both sets of kernels against scipy and the method's formula. Needs only numpy, scipy, numba and torch."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.kernels import compute_gaussian_taps
from pca_synth.geometry.torch_kernels import TorchKernels

KERNELS = {"numba": CPU, "torch": TorchKernels("cuda" if torch.cuda.is_available() else "cpu")}
SHAPES = [(9, 12, 17), (1, 5, 4), (3, 3, 3), (6, 2, 1)]


@pytest.fixture(params=KERNELS)
def kernels(request):
    return KERNELS[request.param]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fill", [None, -7.0])
@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint16, bool])
def test_warp_agrees_with_scipy(kernels, shape, fill, dtype):
    rng = np.random.default_rng(0)
    source, target = (3 * rng.random((2, *shape))).round(1).astype(dtype), (7, 8, 9)
    matrix = np.eye(4)
    matrix[:3] += rng.normal(0, 0.2, (3, 4))
    offsets = rng.normal(0, 1, (3, *target)).astype(np.float32)
    positions = np.tensordot(matrix[:3, :3], np.indices(target) + offsets, 1) + matrix[:3, 3, None, None, None]
    expected = np.array([ndimage.map_coordinates(c.astype(float), positions, order=1, mode="nearest") for c in source])
    if fill is not None:
        expected[:, ((positions < -0.5) | (positions > np.reshape(shape, (3, 1, 1, 1)) - 0.5)).any(axis=0)] = fill
    result = kernels.warp_array(kernels.upload_array(source), matrix, target, kernels.upload_array(offsets), fill)
    assert np.allclose(kernels.download_array(result), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("shape", [*SHAPES, (2, 1, 1), (2, 2, 4), (1, 1, 9)])
def test_cpu_warp_by_the_identity_keeps_the_whole_range_of_values_at_any_plane_size(dtype, shape):
    source = np.random.default_rng(0).integers(-(2**15), 2**15, (2, *shape)).astype(dtype)
    assert np.array_equal(CPU.warp_array(source, np.eye(4), shape, fill=np.nan), source)


def test_cpu_warp_clamps_non_finite_and_huge_offsets():
    offsets = np.resize(np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], np.float32), (3, 4, 4, 4))
    assert np.all(CPU.warp_array(np.ones((1, 5, 5, 5), np.float32), np.eye(4), (4, 4, 4), offsets) == 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_smoothing_agrees_with_scipy(kernels, shape):
    array, taps = np.random.default_rng(0).random((3, *shape), np.float32), compute_gaussian_taps(1.5)
    expected = array
    for axis in (1, 2, 3):
        expected = ndimage.correlate1d(expected, np.r_[taps[:0:-1], taps], axis, mode="nearest")
    assert np.allclose(
        kernels.download_array(kernels.smooth_array(kernels.upload_array(array.copy()), taps)), expected, atol=1e-5
    )


@pytest.mark.parametrize("variance", [0.3, 1.5, 3.0])
def test_gaussian_taps_have_the_requested_variance(variance):
    taps = compute_gaussian_taps(variance)
    assert 2 * taps.sum() - taps[0] == pytest.approx(1)
    assert 2 * taps @ np.arange(4) ** 2 == pytest.approx(variance, rel=1e-4)


def test_force_matches_dual_force_formula_and_is_zero_at_nan(kernels):
    fixed, moving = np.random.default_rng(0).random((2, 10, 11, 12), np.float32)
    moving[6:] = np.nan
    difference, alpha = moving - fixed, 0.8
    expected = np.zeros((3, *fixed.shape))
    for gradient in (np.array(np.gradient(fixed)), np.array(np.gradient(moving))):
        expected -= difference * gradient / ((gradient**2).sum(axis=0) + (alpha * difference) ** 2 + 1e-3)
    expected = np.pad(np.nan_to_num(expected)[:, 1:-1, 1:-1, 1:-1], [(0, 0), (1, 1), (1, 1), (1, 1)])

    offsets = kernels.upload_array(np.zeros((3, *fixed.shape), np.float32))
    kernels.add_force(offsets, kernels.upload_array(fixed[None]), kernels.upload_array(moving[None]), alpha, 1e-3)
    force = kernels.download_array(offsets)
    assert np.allclose(force, expected, atol=1e-4)
    assert 1 < np.linalg.norm(force, axis=0).max() <= 1.25
    assert not force[:, 5:].any()
