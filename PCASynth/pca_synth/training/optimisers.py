"""The optimisers, and Muon (Jordan et al., 2024) for convolutions."""

from typing import Any

import torch
from torch import Tensor

from pca_synth.settings import TrainingSettings

# As in Keras, which the U-Net's paper used.
RMSPROP_DECAY = 0.9
MOMENTUM = 0.95
NEWTON_SCHULZ_ITERATIONS, QUINTIC_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
# The RMS of a typical Adam update. Matching it lets both optimisers use one learning rate.
UPDATE_RMS = 0.2


def create_optimisers(
    network: torch.nn.Module, settings: TrainingSettings, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Optimisers that partition the parameters of `network`. Scales and biases have no weight decay."""
    matrices, weights, vectors = list[Tensor](), list[Tensor](), list[Tensor]()
    for tensor in network.parameters():
        if tensor.ndim == 1:
            vectors.append(tensor)
        # The first and last layers use Adam, as Muon's authors advise.
        elif settings.optimiser == "muon" and tensor.shape[1] > 1 and tensor[0, 0].numel() > 1:
            matrices.append(tensor)
        else:
            weights.append(tensor)
    groups: list[dict[str, Any]] = [{"params": weights}, {"params": vectors, "weight_decay": 0.0}]
    if settings.optimiser == "rmsprop":
        return [torch.optim.RMSprop(groups, alpha=RMSPROP_DECAY, weight_decay=settings.weight_decay, foreach=True)]
    adam = torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    return [adam, Muon(matrices, settings.weight_decay, dtype)] if matrices else [adam]


class Muon(torch.optim.Optimizer):
    """SGD with orthogonalised Nesterov momentum. torch's own needs version 2.9, and accepts only matrices."""

    def __init__(self, parameters: list[Any], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype if dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            nesterov = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM).movedim(1, -1)
            update = orthogonalise_matrix(nesterov.reshape(len(weight), -1).to(self._dtype))
            rate = group["lr"] * UPDATE_RMS * max(update.shape) ** 0.5
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update.reshape(nesterov.shape).movedim(-1, 1), alpha=-rate)


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """A matrix with the singular vectors of `matrix` and singular values near 1 (Newton-Schulz iteration)."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix,
            torch.addmm(gram, gram, gram, beta=QUINTIC_COEFFICIENTS[1], alpha=QUINTIC_COEFFICIENTS[2]),
            matrix,
            beta=QUINTIC_COEFFICIENTS[0],
        )
    return matrix
