"""Batch normalisation, a residual and ReLU in few passes over CPU memory, which limits their speed.

The kernels see features as rows of several voxels' channels, long enough to vectorise, and per-channel values tiled
to the same length. Tensors are contiguous, with channels last.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pca_synth.networks.cpu_threads import compile_kernel, count_parts, get_part_bounds, run_parts

VOXELS_PER_ROW, MIN_PART_ROWS = 16, 32


@compile_kernel
def _sum_part(
    part: int, part_count: int, values: np.ndarray, factors: np.ndarray, sums: np.ndarray, product_sums: np.ndarray
) -> None:
    totals, products = np.zeros(values.shape[1]), np.zeros(values.shape[1])
    start, stop = get_part_bounds(len(values), part, part_count)
    for row in range(start, stop):
        for index in range(values.shape[1]):
            totals[index] += values[row, index]
            products[index] += np.float64(values[row, index]) * factors[row, index]
    for index in range(values.shape[1]):
        sums[part, index], product_sums[part, index] = totals[index], products[index]


@compile_kernel
def _combine_part(
    part: int, part_count: int, first: np.ndarray, second: np.ndarray, terms: np.ndarray, outputs: np.ndarray
) -> None:
    start, stop = get_part_bounds(len(first), part, part_count)
    for row in range(start, stop):
        for index in range(first.shape[1]):
            value = first[row, index] * terms[0, index] + second[row, index] * terms[1, index] + terms[2, index]
            # Unlike max, this keeps NaN, by which a diverged training is detected.
            outputs[row, index] = terms[3, index] if value < terms[3, index] else value


def _view_rows(tensor: Tensor) -> np.ndarray:
    channels = tensor.shape[-1]
    return tensor.detach().numpy().reshape(-1, channels * math.gcd(tensor.numel() // channels, VOXELS_PER_ROW))


def _compute_means(values: Tensor, factors: Tensor) -> Tensor:
    """Each channel's mean of `values` and of `values * factors`, as (2, channels) in double precision."""
    rows, channels = _view_rows(values), values.shape[-1]
    sums = np.empty((2, count_parts(len(rows), MIN_PART_ROWS), rows.shape[1]), np.float32)
    run_parts(_sum_part, sums.shape[1], rows, _view_rows(factors), *sums)
    return torch.from_numpy(sums.reshape(2, -1, channels).sum(axis=1, dtype=np.float64) * channels / rows.size)


def _combine_linearly(first: Tensor, second: Tensor, terms: list[Tensor], minimum: float) -> Tensor:
    """`first * terms[0] + second * terms[1] + terms[2]`, clamped to `minimum`. `terms` are per channel."""
    rows, outputs = _view_rows(first), torch.empty_like(first)
    table = torch.stack([*terms, torch.full_like(terms[0], minimum)]).detach().float().numpy()
    arguments = rows, _view_rows(second), np.tile(table, rows.shape[1] // table.shape[1]), _view_rows(outputs)
    run_parts(_combine_part, count_parts(len(rows), MIN_PART_ROWS), *arguments)
    return outputs


def compute_moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each channel."""
    mean, mean_square = _compute_means(features, features)
    return mean.float(), (mean_square - mean**2).clamp(min=0).float()


class NormaliseAndRectify(torch.autograd.Function):
    """relu((features - mean) / deviation * weight + bias + residual).

    The gradient is that for a `mean` and `deviation` which are the statistics of `features`.
    """

    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        deviation: Tensor,
    ) -> Tensor:
        scale = weight / deviation
        terms = [scale, torch.full_like(scale, residual is not None), bias - mean * scale]
        outputs = _combine_linearly(features, features if residual is None else residual, terms, 0)
        context.save_for_backward(features, outputs, scale, mean, deviation)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, outputs, scale, mean, deviation = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, outputs, 0).contiguous()
        gradient_mean, product_mean = _compute_means(gradient, features)
        covariance, voxel_count = (product_mean - mean * gradient_mean) / deviation, features.numel() // len(mean)
        slope = -scale * covariance / deviation
        terms = [scale, slope, -scale * gradient_mean - slope * mean]
        return (
            _combine_linearly(gradient, features, terms, -math.inf),
            gradient if context.needs_input_grad[1] else None,
            *((voxel_count * each).float() for each in (covariance, gradient_mean)),
            None,
            None,
        )
