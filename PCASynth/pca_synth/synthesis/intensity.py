"""Random intensity augmentation."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from pca_synth.geometry.intensity import BACKGROUND, Modality
from pca_synth.settings import SynthesisSettings

# Standard deviations of log gain, offset and log gamma. Hounsfield units are calibrated; MR contrast is not.
INTENSITY_SIGMAS = {"CT": (0.06, 0.03, 0.03), "MR": (0.12, 0.08, 0.2)}
# Standard deviation of the log bias field, which simulates the uneven sensitivity of MR coils.
BIAS_FIELD_SIGMA, BIAS_FIELD_SHAPE = {"CT": 0.0, "MR": 0.1}, (5, 5, 5)
MAX_NOISE_SIGMA = 0.05
MAX_SHARPENING = 0.15


def augment_intensity(image: Tensor, modality: Modality, settings: SynthesisSettings, rng: np.random.Generator) -> None:
    """Augment the gain, offset, gamma, bias field, sharpness and noise of `image` (1, ...) in place."""
    if settings.grey_shift:
        gain, offset = (rng.uniform(-1, 1, 2) * settings.grey_shift).tolist()
        image.mul_(1 + gain).add_(offset)
    if not (strength := settings.intensity):
        return
    gain, offset, gamma = (rng.standard_normal(3) * INTENSITY_SIGMAS[modality] * strength).tolist()
    image.sub_(BACKGROUND).clamp_(min=1e-6).log_().mul_(np.exp(gamma))
    if bias_sigma := BIAS_FIELD_SIGMA[modality] * strength:
        nodes = torch.from_numpy(rng.standard_normal((1, 1, *BIAS_FIELD_SHAPE), np.float32))
        nodes = nodes.to(image.device, non_blocking=True)
        image.add_(interpolate(nodes, image.shape[1:], mode="trilinear", align_corners=True)[0], alpha=bias_sigma)
    image.exp_().add_(BACKGROUND).mul_(np.exp(gain)).add_(offset)
    for axis in (1, 2, 3) if image.shape[1] > 1 else (2, 3):
        # Blurs or sharpens, as another slice thickness or reconstruction would.
        weight = min(strength, 1) * rng.uniform(-MAX_SHARPENING, MAX_SHARPENING)
        before, middle, after = (image.narrow(axis, start, image.shape[axis] - 2) for start in range(3))
        middle.lerp_((before + after) / 2, 2 * weight)
    generator = torch.Generator(image.device).manual_seed(int(rng.integers(2**62)))
    noise = torch.randn(image.shape, generator=generator, device=image.device)
    image.add_(noise, alpha=rng.uniform(0, MAX_NOISE_SIGMA) * strength)
