"""Batch normalisation, and batch renormalisation (Ioffe, 2017)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from pca_synth.networks.cpu_threads import suits_cpu_kernels
from pca_synth.networks.fused_norm import NormaliseAndRectify, compute_moments

EPSILON = 1e-5
MOMENTUM = 0.05
# Ioffe's schedule in fractions of the run: plain batch normalisation at first, then r_max and d_max increase.
RAMP_START, D_RAMP_END, R_RAMP_END = 0.05, 0.2, 0.3
FINAL_R_MAX, FINAL_D_MAX = 3.0, 5.0


class BatchNorm(nn.Module):
    """Unlike torch's, it has no integer buffer, so that all buffers can be averaged over steps and replicas."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, features: Tensor) -> Tensor:
        return functional.batch_norm(
            features, self.running_mean, self.running_var, self.weight, self.bias, self.training, MOMENTUM, EPSILON
        )

    def normalise_and_activate(self, features: Tensor, activation: nn.Module, residual: Tensor | None = None) -> Tensor:
        """`activation(self(features) + residual)`."""
        # The fused gradient is that of training.
        has_kernel = suits_cpu_kernels(features) and (self.training or not torch.is_grad_enabled())
        if not (has_kernel and isinstance(activation, nn.ReLU)):
            return activation(self(features) if residual is None else self(features).add_(residual))
        inputs = features.movedim(1, -1).contiguous()
        added = None if residual is None else residual.expand_as(features).movedim(1, -1).contiguous()
        mean, variance = self.running_mean, self.running_var
        affine: tuple[Tensor, Tensor] = self.weight, self.bias
        if self.training:
            mean, variance = compute_moments(inputs)
            affine = self._get_affine(mean, variance, self.running_mean, self.running_var)
            count = inputs.numel() // len(mean)
            self.running_mean.lerp_(mean, MOMENTUM)
            self.running_var.lerp_(variance * count / max(count - 1, 1), MOMENTUM)
        return NormaliseAndRectify.apply(inputs, added, *affine, mean, (variance + EPSILON).sqrt()).movedim(-1, 1)

    def _get_affine(
        self, mean: Tensor, variance: Tensor, old_mean: Tensor, old_variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scale and shift that follow normalisation by a batch's `mean` and `variance`."""
        return self.weight, self.bias


class BatchRenorm(BatchNorm):
    """Corrects batch statistics towards the running ones, so that training on small batches matches inference."""

    r_max, d_max = 1.0, 0.0

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        with torch.no_grad():
            old_statistics = self.running_mean.clone(), self.running_var.clone()
            # Ten times as fast as var_mean on channels-last tensors, and it updates the running statistics.
            mean, variance = torch.batch_norm_update_stats(features, self.running_mean, self.running_var, MOMENTUM)
        weight, bias = self._get_affine(mean, variance, *old_statistics)
        return functional.batch_norm(features, None, None, weight, bias, training=True, eps=EPSILON)

    def _get_affine(
        self, mean: Tensor, variance: Tensor, old_mean: Tensor, old_variance: Tensor
    ) -> tuple[Tensor, Tensor]:
        old_deviation = (old_variance + EPSILON).sqrt()
        r = ((variance + EPSILON).sqrt() / old_deviation).clamp_(1 / self.r_max, self.r_max)
        d = ((mean - old_mean) / old_deviation).clamp_(-self.d_max, self.d_max)
        # Folding the correction into the scale and shift leaves the work to the batch-norm kernels.
        return self.weight * r, self.bias + self.weight * d


class ConvolutionBlocks(nn.Sequential):
    """Triples of a convolution, a `BatchNorm` and an activation."""

    def forward(self, features: Tensor) -> Tensor:
        return apply_blocks(list(self), features)


def apply_blocks(layers: Sequence[nn.Module], features: Tensor, residual: Tensor | None = None) -> Tensor:
    """`layers` are as in `ConvolutionBlocks`. `residual` is added before the last activation."""
    for index in range(0, len(layers), 3):
        convolution, norm, activation = layers[index : index + 3]
        assert isinstance(norm, BatchNorm)
        is_last = index + 3 == len(layers)
        features = norm.normalise_and_activate(convolution(features), activation, residual if is_last else None)
    return features


def update_renorm_limits(network: nn.Module, progress: float) -> None:
    """Set every layer's `r_max` and `d_max` for `progress`, the completed fraction of the run."""

    def compute_ramp(end: float) -> float:
        return min(max((progress - RAMP_START) / (end - RAMP_START), 0.0), 1.0)

    for layer in network.modules():
        if isinstance(layer, BatchRenorm):
            layer.r_max = 1 + (FINAL_R_MAX - 1) * compute_ramp(R_RAMP_END)
            layer.d_max = FINAL_D_MAX * compute_ramp(D_RAMP_END)
