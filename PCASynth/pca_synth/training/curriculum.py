"""The sampling schedule: first the training split, then all templates and the pseudo-labelled population."""

from collections.abc import Callable
from dataclasses import dataclass

from pca_synth.inference.postprocessing import THRESHOLD
from pca_synth.synthesis.patches import Batch, PatchSampler
from pca_synth.training.pseudo_labels import PseudoLabeler
from pca_synth.training.self_training import SelfTrainer


@dataclass(frozen=True)
class Curriculum:
    first_round: PatchSampler
    held_out: PatchSampler
    second_round: PatchSampler
    pseudo_labeler: PseudoLabeler | SelfTrainer | None
    validate: Callable[[], tuple[dict[str, float], dict[str, float]]]
    """Computes each structure's Dice on the whole held-out scans with the current weights, and its calibration."""

    @property
    def has_frozen_teacher(self) -> bool:
        return isinstance(self.pseudo_labeler, PseudoLabeler)

    def sample_batch(self, step: int, second_round_from: int | None) -> Batch:
        if second_round_from is None:
            return self.first_round.sample_batch(step)
        return self.second_round.sample_batch(
            step, self.pseudo_labeler.update_window(step, second_round_from) if self.pseudo_labeler else ()
        )

    def measure_population_volumes(self, step: int, second_round_from: int | None) -> list[tuple[int, float]]:
        """The channel and the volume in ml of each pseudo-label in the window of `step`."""
        if second_round_from is None or not self.pseudo_labeler:
            return []
        return [
            (channel, int((mask > THRESHOLD).sum()) * grid.voxel_mm3 / 1000)
            for case in self.pseudo_labeler.update_window(step, second_round_from)
            for channel, (mask, grid) in case.masks.items()
        ]
