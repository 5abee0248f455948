"""A small self-supervised classifier that predicts which geometric transform was applied to a coarse patch.

Trained on one anatomy, it predicts "identity" only for that anatomy, upright and at its true size. It sees patches
without their positions, so it does not depend on the scanned range, and its weights hold no image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import fft, ndimage, special
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from pca_synth.geometry.cpu_kernels import CPU
from pca_synth.geometry.intensity import BACKGROUND, Modality
from pca_synth.geometry.volume import Volume
from pca_synth.inference.distribution_features import TISSUE_THRESHOLD

# Transforms act on world coordinates (x, y, z).
IDENTITY = np.eye(3)
CLASS_TRANSFORMS = (
    IDENTITY,
    np.diag([1.0, 1, -1]),
    np.diag([1.0, -1, 1]),
    IDENTITY[[0, 2, 1]],
    IDENTITY[[2, 1, 0]],
    IDENTITY / 2,
    IDENTITY * 2,
    np.diag([1, 1, 0.5]),
    np.diag([1.0, 1, 2]),
)

PATCH_LENGTH = 4
# The distance between a patch's samples is the cube root of the tissue volume divided by this.
STEPS_PER_PATIENT = 5
_INDICES = np.indices((PATCH_LENGTH,) * 3).reshape(3, -1).T
_OFFSETS = _INDICES - (PATCH_LENGTH - 1) / 2
_DCT = fft.dctn(np.eye(len(_INDICES)).reshape(-1, *(PATCH_LENGTH,) * 3), axes=(1, 2, 3), norm="ortho")
_IS_LOW_FREQUENCY = _INDICES.sum(axis=1) <= 4
_LOW_FREQUENCY_BASIS = (_DCT.reshape(len(_INDICES), -1)[:, _IS_LOW_FREQUENCY] / PATCH_LENGTH**1.5).astype(np.float32)
# Flipping a patch head to foot negates the inputs of odd frequency along z.
_FLIP_SIGNS = np.array([1, *(-1) ** _INDICES[_IS_LOW_FREQUENCY, 2], 1], np.float32)
INPUT_COUNT = _LOW_FREQUENCY_BASIS.shape[1] + 2
WEIGHTS_SHAPE = (INPUT_COUNT + len(CLASS_TRANSFORMS), 40)

TRAINING_PATCHES_PER_CLASS, MAX_TRAINING_PATCHES_PER_SCAN = 14_000, 2500
ITERATION_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 4000, 256, 0.02, 1e-4
ROTATION_SD_DEGREES, LOG_SCALE_SD, LOG_ASPECT_SD = 10.0, 0.1, 0.05
OCCLUDED_FRACTION = 0.35

SCORED_PATCHES_PER_STEP_CUBED, MIN_SCORED_PATCHES, MAX_SCORED_PATCHES = 1.2, 150, 600
POOLING_SIGMA_STEPS = 2.0
# Mixed into the predicted probabilities, which bounds the effect of one unfamiliar patch.
UNIFORM_FRACTION = 0.1


def _find_tissue_indices(thumbnail: Volume, modality: Modality) -> np.ndarray:
    is_tissue = thumbnail.array > TISSUE_THRESHOLD[modality]
    return np.argwhere(is_tissue if is_tissue.any() else ~is_tissue)


def compute_patch_step(thumbnail: Volume, modality: Modality) -> float:
    """The distance in mm between a patch's samples that suits this patient's size."""
    tissue_mm3 = len(_find_tissue_indices(thumbnail, modality)) * thumbnail.grid.voxel_mm3
    return float(np.cbrt(tissue_mm3)) / STEPS_PER_PATIENT


def _sample_patches(
    thumbnail: Volume, axes: np.ndarray, centres: np.ndarray, poses: np.ndarray, mode: str = "nearest"
) -> np.ndarray:
    """(patch count, PATCH_LENGTH**3). `axes` is in patch steps, and `centres` broadcasts with `poses`."""
    sigmas = np.sqrt(np.maximum((0.45 / np.linalg.norm(axes, axis=0)) ** 2 - 0.2, 0))
    sigmas = np.minimum(sigmas, thumbnail.grid.shape)
    blurred = ndimage.gaussian_filter(thumbnail.array, sigmas, mode=mode, cval=BACKGROUND, truncate=2.5)
    padded = np.pad(blurred, 1, "edge") if mode == "nearest" else np.pad(blurred, 1, constant_values=BACKGROUND)
    steps = np.moveaxis(np.linalg.inv(axes) @ poses, -2, 0)
    points = (steps.reshape(-1, 3) @ _OFFSETS.T).reshape(*steps.shape[:-1], -1)
    points = (points + centres.T.reshape(3, *[1] * (poses.ndim - 3), -1, 1) + 1).reshape(3, -1, len(_OFFSETS))
    shape = (1, *points.shape[1:])
    offsets = np.subtract(points[:, None], np.indices(shape, np.float32), dtype=np.float32, order="C")
    return CPU.warp_array(padded[None], np.eye(4), shape, offsets)[0, 0]


def _sample_augmented_patches(
    thumbnail: Volume, axes: np.ndarray, centres: np.ndarray, mode: str, rng: np.random.Generator
) -> np.ndarray:
    count = len(centres)
    poses = Rotation.from_rotvec(rng.normal(0, ROTATION_SD_DEGREES, (count, 3)), degrees=True).as_matrix()
    poses *= np.exp(rng.normal(0, LOG_SCALE_SD, (count, 1, 1)) + rng.normal(0, LOG_ASPECT_SD, (count, 1, 3)))
    samples = _sample_patches(thumbnail, axes, centres + rng.uniform(-0.5, 0.5, (count, 3)), poses, mode)
    # A uniform half-space stands for padding or a couch.
    normals = rng.normal(size=(count, 3))
    distances = normals @ _OFFSETS.T / np.linalg.norm(normals, axis=1, keepdims=True) - rng.uniform(0.3, 2, (count, 1))
    coverage = special.expit(4 * distances) * (rng.random((count, 1)) < OCCLUDED_FRACTION)
    fill = rng.uniform(-2.5, 0.5, (count, 1)).clip(BACKGROUND)
    return _compute_inputs(samples + coverage * (fill - samples))


def _compute_inputs(samples: np.ndarray) -> np.ndarray:
    """(patch count, INPUT_COUNT)."""
    mean, detail = np.split(samples @ _LOW_FREQUENCY_BASIS, [1], axis=1)
    contrast = np.linalg.norm(detail, axis=1, keepdims=True)
    # The factors bring each input to a deviation of about 1. The last input is the bias.
    return np.hstack([mean, 3 * contrast, 5 * detail / (contrast + 0.1), np.ones_like(mean)], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class TransformClassifier:
    """A perceptron with one hidden layer."""

    modality: Modality
    step_mm: float
    weights: np.ndarray
    """Of `WEIGHTS_SHAPE`, one column per hidden unit: the first layer, then the transposed second layer."""

    @classmethod
    def from_thumbnails(cls, thumbnails: Sequence[Volume], modality: Modality, step_mm: float) -> "TransformClassifier":
        rng = np.random.default_rng(0)
        # A padded or rotated copy of a scan has air beyond its ends. In a slab thinner than a patch, that edge would
        # be in every patch and hide the anatomy.
        thickness_mm = np.median([min(thumbnail.grid.spacing * thumbnail.grid.shape) for thumbnail in thumbnails])
        modes = ["nearest"] if thickness_mm < (PATCH_LENGTH - 1) * step_mm else ["nearest", "grid-constant"]
        count = min(TRAINING_PATCHES_PER_CLASS // len(thumbnails), MAX_TRAINING_PATCHES_PER_SCAN) // len(modes)
        patches, labels = [], []
        for thumbnail in thumbnails:
            tissue = _find_tissue_indices(thumbnail, modality)
            for (label, transform), mode in product(enumerate(CLASS_TRANSFORMS), modes):
                axes = transform @ thumbnail.grid.axes / step_mm
                patches.append(_sample_augmented_patches(thumbnail, axes, rng.choice(tissue, count), mode, rng))
                labels += [label] * count
        return cls(modality, step_mm, _train_weights(np.concatenate(patches), np.array(labels), rng))

    def compute_scores(
        self,
        thumbnail: Volume,
        transform: np.ndarray,
        poses: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores of the transformed scan and of its head-to-foot flip, for each rotation in `poses`: (2, len(poses)).

        A score is the log probability of "identity" relative to chance, averaged first over the region that fits
        best, which ignores a couch and anatomy beyond the training scans' range, and second over the whole scan.
        """
        tissue, axes = _find_tissue_indices(thumbnail, self.modality), transform @ thumbnail.grid.axes / self.step_mm
        count = SCORED_PATCHES_PER_STEP_CUBED * len(tissue) * abs(np.linalg.det(axes))
        count = int(np.clip(count, MIN_SCORED_PATCHES, MAX_SCORED_PATCHES))
        centres = tissue[np.linspace(0, len(tissue) - 1, count).astype(int)]
        patches = _compute_inputs(_sample_patches(thumbnail, axes, centres, poses[:, None]))
        _, probabilities = _predict_classes(self.weights, np.vstack([patches, patches * _FLIP_SIGNS]))
        scores = np.log((1 - UNIFORM_FRACTION) * len(CLASS_TRANSFORMS) * probabilities[:, 0] + UNIFORM_FRACTION)
        positions = centres @ axes.T / POOLING_SIGMA_STEPS
        pooling = np.exp(-cdist(positions, positions[::4], "sqeuclidean") / 2)
        # Small regions at the patient's edge score high by chance, so they are shrunk towards 0.
        totals = pooling.sum(axis=0)
        scores = scores.reshape(2, len(poses), count)
        return (scores @ pooling / np.maximum(totals, np.median(totals))).max(axis=-1), scores.mean(axis=-1)


def _predict_classes(weights: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden activations and the class probabilities."""
    hidden = np.maximum(inputs @ weights[:INPUT_COUNT], 0)
    # With the classes as rows, the softmax reduces over long vectors, which is several times as fast.
    return hidden, special.softmax(weights[INPUT_COUNT:] @ hidden.T, axis=0).T


def _train_weights(inputs: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Minimizes the cross-entropy with Adam. Without torch, a summary is the same on every device."""
    weights = rng.normal(0, 0.15, WEIGHTS_SHAPE).astype(np.float32)
    first_moment, second_moment = np.zeros_like(weights), np.zeros_like(weights)
    for iteration in range(ITERATION_COUNT):
        indices = rng.integers(len(inputs), size=BATCH_SIZE)
        batch = inputs.take(indices, axis=0)
        hidden, errors = _predict_classes(weights, batch)
        errors[np.arange(BATCH_SIZE), labels[indices]] -= 1
        gradient = np.vstack([batch.T @ (errors @ weights[INPUT_COUNT:] * (hidden > 0)), errors.T @ hidden])
        gradient = gradient / BATCH_SIZE + WEIGHT_DECAY * weights
        first_moment += 0.1 * (gradient - first_moment)
        second_moment += 0.01 * (gradient**2 - second_moment)
        weights -= LEARNING_RATE * (1 - iteration / ITERATION_COUNT) * first_moment / (np.sqrt(second_moment) + 1e-8)
    return weights
