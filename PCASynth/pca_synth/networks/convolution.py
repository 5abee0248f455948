"""Convolution layers that choose the fastest correct implementation for their input."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pca_synth.networks import winograd
from pca_synth.networks.cpu_threads import count_parts, run_parts, suits_cpu_kernels
from pca_synth.networks.vector_kernels import LANES


class Convolution2d(nn.Conv2d):
    def forward(self, features: Tensor) -> Tensor:
        kernel = _choose_cpu_kernel(self, features)
        return kernel(self, features) if kernel else super().forward(features)


class Convolution3d(nn.Conv3d):
    def forward(self, features: Tensor) -> Tensor:
        if kernel := _choose_cpu_kernel(self, features):
            return kernel(self, features)
        # In bfloat16, oneDNN gives arbitrary weight gradients for maps that are thinner than the kernel.
        if self.training and features.is_cpu and min(features.shape[2:]) < self.kernel_size[0]:
            with torch.autocast("cpu", enabled=False):
                return super().forward(features.float()).to(features.dtype)
        return super().forward(features)


Layer = nn.Conv2d | nn.Conv3d


def _choose_cpu_kernel(layer: Layer, features: Tensor) -> Callable[[Layer, Tensor], Tensor] | None:
    if not suits_cpu_kernels(features):
        return None
    (geometry,) = set(zip(layer.kernel_size, layer.stride, layer.padding, strict=True))
    if geometry == (1, 1, 0):
        return _convolve_pointwise
    if geometry == (3, 1, 1) and layer.in_channels % LANES == 0:
        return _convolve_by_winograd
    return _convolve_by_slices if geometry == (3, 1, 1) and features.ndim == 5 and layer.in_channels == 1 else None


def _convolve_pointwise(layer: Layer, features: Tensor) -> Tensor:
    if layer.out_channels < LANES and layer.bias is not None:
        # A head's few channels come first, as the loss needs them, which also makes the product twice as fast.
        weights = layer.weight.flatten(1).expand(len(features), -1, -1)
        return torch.baddbmm(layer.bias[:, None], weights, features.flatten(2)).unflatten(2, features.shape[2:])
    return functional.linear(features.movedim(1, -1), layer.weight.flatten(1), layer.bias).movedim(-1, 1)


def _convolve_by_slices(layer: Layer, images: Tensor) -> Tensor:
    """One channel has no memory format, so in 3D torch would choose a slow kernel and put the channels first."""
    stacks = functional.pad(images[:, 0], (0, 0, 0, 0, 1, 1)).unfold(1, 3, 1).flatten(0, 1).contiguous()
    outputs = functional.conv2d(stacks.movedim(-1, 1), layer.weight[:, 0], layer.bias, padding=1)
    return outputs.movedim(1, -1).unflatten(0, (len(images), -1)).movedim(-1, 1)


def _convolve_by_winograd(layer: Layer, features: Tensor) -> Tensor:
    inputs, weight, channels = features.movedim(1, -1), layer.weight, layer.out_channels
    if channels % LANES:
        weight = torch.cat([weight, weight.new_zeros((-channels % LANES, *weight.shape[1:]))])
    volumes, kernels = (inputs, weight) if weight.ndim == 5 else (inputs.unsqueeze(1), weight.unsqueeze(2))
    outputs = _WinogradConvolution.apply(volumes, kernels).view(*inputs.shape[:-1], -1)
    outputs = outputs[..., :channels] if channels % LANES else outputs
    return (outputs if layer.bias is None else outputs + layer.bias).movedim(-1, 1)


class _WinogradConvolution(torch.autograd.Function):
    """Of features (batch, depth, height, width, channels) with a weight (outputs, inputs, 1 or 3, 3, 3)."""

    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor) -> Tensor:
        features = features.contiguous()
        context.save_for_backward(features, weight)
        return _compute_outputs(features, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (features, weight), gradient = context.saved_tensors, gradient.contiguous()
        return (
            _compute_outputs(gradient, weight.transpose(0, 1).flip(2, 3, 4)),
            _compute_weight_gradient(features, gradient, weight),
        )


def _compute_outputs(features: Tensor, weight: Tensor) -> Tensor:
    kernels = weight.unflatten(0, (-1, LANES)).permute(4, 5, 0, 3, 2, 1).contiguous().view(3, 3, -1)
    inputs, tap_count, points = features.detach().numpy(), weight.shape[2], _allocate_points(1, weight)
    outputs = torch.empty((*features.shape[:-1], len(weight)))
    winograd.transform_kernels(kernels.detach().numpy(), points[0], False)
    run_parts(winograd.convolve_part, _count_parts(inputs, tap_count), inputs, tap_count, points, outputs.numpy())
    return outputs


def _compute_weight_gradient(features: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    inputs, (channels, input_channels, tap_count, _, _) = features.detach().numpy(), weight.shape
    points = _allocate_points(_count_parts(inputs, tap_count), weight)
    run_parts(winograd.correlate_part, len(points), inputs, tap_count, points, gradient.numpy())
    first, *others = parts = torch.empty((len(points), 3, 3, channels // LANES, tap_count, input_channels, LANES))
    for kernels, part in zip(parts, points, strict=True):
        winograd.transform_kernels(kernels.view(3, 3, -1).numpy(), part, True)
    return sum(others, first).permute(2, 5, 3, 0, 1, 4).flatten(0, 1).movedim(-1, 1)


def _allocate_points(count: int, weight: Tensor) -> np.ndarray:
    return torch.empty((count, winograd.POINT_COUNT, weight[..., 0, 0].numel() + LANES)).numpy()


def _count_parts(inputs: np.ndarray, tap_count: int) -> int:
    return count_parts(winograd.count_rows(inputs.shape, tap_count), winograd.CHUNK_ROWS // 2)
