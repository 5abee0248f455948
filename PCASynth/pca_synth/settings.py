"""Every setting, with its type, limits, default and meaning, and the recipes that combine them.

These are plain dataclasses so that numerical code needs no validation library. `pca_synth.io.settings_file`
validates them with pydantic, which reads the limits from the fields' metadata.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

Value = TypeVar("Value")
Recipe = Literal["default", "standard", "pca-paper", "unet-paper"]
Device = Literal["auto", "cpu", "cuda"]
Target = Literal["auto", "local", "docker", "podman", "apptainer", "slurm"]
Method = Literal["network", "atlas"]
Metric = Literal["dice", "hd95_mm", "surface_dice", "mean_distance_mm", "added_path_mm"]
ContourFormat = Literal["seg.nrrd", "nifti", "rtstruct", "dicom-seg", "cropped-seg.nrrd"]
CROPPED_SEG_NRRD = "cropped-seg.nrrd"
CohortFormat = Literal["nifti", "seg.nrrd", "rtstruct", "dicom-seg", "nnunet"]

DEFAULT_MINUTES = 10.0
DEFAULT_TOLERANCE_MM = 2.0


def define_setting(default: Value, description: str, **limits: float) -> Value:
    return field(default=default, metadata={"description": description, **limits})


class Section:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True)
class RegistrationSettings(Section):
    mode: Literal["fast", "accurate"] = define_setting("fast", "Preset for this section's other settings")
    iterations: tuple[int, ...] = define_setting(
        (60, 50, 12), "Demons iterations at each level, coarsest first", min_length=1, max_length=8
    )
    max_step: float = define_setting(2.0, "Maximum demons step, in voxels", gt=0, le=4)
    smoothing_variance: float = define_setting(
        1.5, "Variance of the Gaussian that smooths the field, in voxels²", gt=0, le=3
    )
    step_variance: float = define_setting(
        0.0, "Variance of the Gaussian that smooths each step, in voxels²", ge=0, le=3
    )
    momentum: float = define_setting(0.0, "Fraction of each step that is added to the next", ge=0, lt=1)
    oversampling: float = define_setting(1.0, "Factor by which the working spacing is divided", ge=1, le=2)
    affine: bool = define_setting(True, "Refine the pre-alignment from a translation to an affine map")
    contrast: Literal["local-mean", "equalised", "plain"] = define_setting(
        "local-mean", "Preprocessing: local mean subtraction, local histogram equalisation, or none"
    )
    margin_mm: float = define_setting(
        25.0, "Margin of the registered region around a template's structures", ge=0, le=2000
    )
    max_voxels: int = define_setting(250_000, "Maximum voxel count of the registered region; sets the spacing", ge=1000)

    @property
    def noise_variance(self) -> float:
        """The squared gradient below which the force fades. Not a field, which would change stored projects' keys."""
        return 0.01 if self.mode == "accurate" else 1e-5

    def __post_init__(self) -> None:
        if min(self.iterations, default=0) < 0:
            raise ValueError(f"iterations cannot be negative: {list(self.iterations)}")


@dataclass(frozen=True)
class ShapeSettings(Section):
    variance: float = define_setting(0.95, "Fraction of the variance that the modes must explain", gt=0, le=1)
    d_max: float = define_setting(10.0, "Maximum Mahalanobis distance of a sample from the mean", gt=0, le=100)
    sampling: Literal["gaussian", "uniform"] = define_setting("gaussian", "Distribution of the modes' coefficients")
    focus_mm: float = define_setting(
        15.0, "Distance from the structures beyond which variance is down-weighted; 0: uniform", ge=0
    )


@dataclass(frozen=True)
class SynthesisSettings(Section):
    shape_probability: float = define_setting(0.7, "Fraction of training patches deformed by a shape model", ge=0, le=1)
    appearance: float = define_setting(
        0.0, "Fraction of synthetic scans and patches changed by an appearance model", ge=0, le=1
    )
    cases: int = define_setting(0, "Number of synthetic anatomies to train on; 0: unlimited", ge=0)
    rotation_degrees: float = define_setting(12.0, "Usual maximum random rotation about each axis", ge=0, le=180)
    scaling: float = define_setting(0.15, "Maximum random relative scaling", ge=0, le=0.5)
    corner_shift: float = define_setting(
        0.0, "Maximum shift of a slice's three corners, as a fraction of its width", ge=0, le=0.2
    )
    elastic: float = define_setting(0.6, "Standard deviation of the random elastic deformation, in voxels", ge=0, le=2)
    intensity: float = define_setting(1.0, "Strength of random contrast, brightness and noise", ge=0, le=5)
    grey_shift: float = define_setting(0.0, "Maximum uniformly random change of gain and of brightness", ge=0, le=0.5)
    truncation: float = define_setting(0.25, "Fraction of patches truncated to simulate the end of a scan", ge=0, le=1)
    mirror: bool = define_setting(True, "Mirror left and right, with the labels, if the structures are symmetric")


@dataclass(frozen=True)
class TeachingSettings(Section):
    share: float = define_setting(
        0.75, "Fraction of the second round's patches that come from the population", ge=0, lt=1
    )
    atlas_weight: float = define_setting(0.5, "Weight of the atlases against the network in pseudo-labels", ge=0, le=1)


@dataclass(frozen=True)
class NetworkSettings(Section):
    kind: Literal["auto", "vnet", "unet", "resnet"] = define_setting(
        "auto", "The 3D V-Net, the 2.5D U-Net or the slice network; auto selects from the data"
    )
    pretrained: bool = define_setting(True, "Start the slice network's encoder from ImageNet weights")
    size: Literal["auto", "tiny", "small", "medium", "large", "paper"] = define_setting(
        "auto", "Size preset; auto selects by device memory"
    )
    detail: bool = define_setting(True, "Train a second network on finer voxels for structures too small for the first")
    contrast: Literal["compressed", "linear"] = define_setting(
        "compressed", "CT scale: soft tissue stretched, or linear"
    )


@dataclass(frozen=True)
class TrainingSettings(Section):
    optimiser: Literal["muon", "adam", "rmsprop"] = define_setting("muon", "Optimisation algorithm")
    learning_rate: float = define_setting(4e-3, "Peak learning rate", gt=0, le=1)
    schedule: Literal["annealed", "constant"] = define_setting("annealed", "Learning rate schedule")
    weight_decay: float = define_setting(0.05, "Decoupled weight decay", ge=0, le=1)
    dice: Literal["squared", "plain"] = define_setting(
        "squared", "Whether the Dice loss has squared terms in its denominator"
    )
    cross_entropy: float = define_setting(1.0, "Weight of the cross-entropy added to the Dice loss", ge=0)
    validation_share: float = define_setting(
        0.2, "Fraction of the contoured cases held out for validation", ge=0, le=0.5
    )
    first_round: float = define_setting(
        0.3, "Fraction of the training after which the held-out cases and the population are added", gt=0, le=1
    )
    averaging: bool = define_setting(True, "Use a running average of the weights rather than the last ones")
    precision: Literal["auto", "full"] = define_setting("auto", "auto uses half precision where the hardware has it")


@dataclass(frozen=True)
class NameSettings(Section):
    aliases: dict[str, tuple[str, ...]] = field(
        default_factory=dict, metadata={"description": "For a structure's name, its other spellings"}
    )
    unions: dict[str, tuple[str, ...]] = field(
        default_factory=dict, metadata={"description": "For a new structure's name, the structures that it joins"}
    )


@dataclass(frozen=True)
class DicomSettings(Section):
    series: tuple[str, ...] = define_setting(
        (), "If several series match: the selected one's number, description or UID"
    )
    structure_set: tuple[str, ...] = define_setting(
        (), "If several RTSTRUCTs or SEGs match: the selected one's label, file or UID"
    )


@dataclass(frozen=True)
class RemoteSettings(Section):
    image: str = define_setting("", "The container image, or Apptainer's file; empty: the one that build-image makes")
    slurm_tasks: int = define_setting(16, "Maximum tasks in the job array of registrations", ge=1, le=1000)
    slurm_cpus: int = define_setting(2, "CPUs for each task", ge=1)
    slurm_minutes: int = define_setting(
        240, "Time limit of each task; a training's is at least its own time plus an hour", ge=1
    )
    slurm_options: dict[str, str] = field(
        default_factory=dict, metadata={"description": "Further sbatch options, such as partition, account and mem"}
    )


@dataclass(frozen=True)
class Settings(Section):
    recipe: Recipe = define_setting("default", "Preset that the other settings override")
    seed: int = define_setting(0, "Seed of every random choice", ge=0, lt=2**63)
    names: NameSettings = field(default_factory=NameSettings)
    dicom: DicomSettings = DicomSettings()
    remote: RemoteSettings = field(default_factory=RemoteSettings)
    registration: RegistrationSettings = RegistrationSettings()
    shape: ShapeSettings = ShapeSettings()
    synthesis: SynthesisSettings = SynthesisSettings()
    teaching: TeachingSettings = TeachingSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()

    def __post_init__(self) -> None:
        if self.synthesis.appearance and self.network.contrast != "compressed":
            raise ValueError(
                f"synthesis.appearance needs the compressed network.contrast, not {self.network.contrast!r}"
            )

    @property
    def teaches(self) -> bool:
        """Whether the population is pseudo-labelled and trained on."""
        return self.teaching.share > 0 and self.training.first_round < 1

    @property
    def uses_population(self) -> bool:
        return self.teaches or self.synthesis.shape_probability > 0 or self.synthesis.appearance > 0


ACCURATE_REGISTRATION = {
    "iterations": [60, 50, 20],
    "smoothing_variance": 2.5,
    "step_variance": 2.0,
    "momentum": 0.7,
    "oversampling": 1.4,
}
NO_AUGMENTATION = {
    "rotation_degrees": 0.0,
    "scaling": 0.0,
    "elastic": 0.0,
    "intensity": 0.0,
    "truncation": 0.0,
    "mirror": False,
}
_PAPER_TRAINING = {
    "schedule": "constant",
    "weight_decay": 0.0,
    "dice": "plain",
    "cross_entropy": 0.0,
    "first_round": 1.0,
    "averaging": False,
}
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "default": {},
    "standard": {"synthesis": {"shape_probability": 0.0}, "teaching": {"share": 0.0}},
    "pca-paper": {
        "registration": {
            "iterations": [60, 60, 60, 60, 50, 20],
            "max_step": 1.25,
            "affine": False,
            "contrast": "equalised",
            "margin_mm": 2000.0,
        },
        "shape": {"variance": 0.9, "d_max": 6.0, "sampling": "uniform", "focus_mm": 0.0},
        "synthesis": NO_AUGMENTATION | {"shape_probability": 1.0, "cases": 2000},
        "network": {"kind": "vnet", "size": "paper", "contrast": "linear", "detail": False},
        "training": _PAPER_TRAINING | {"optimiser": "adam", "learning_rate": 5e-4},
    },
    "unet-paper": {
        "synthesis": NO_AUGMENTATION | {"shape_probability": 0.0, "corner_shift": 0.1, "grey_shift": 0.1},
        "network": {"kind": "unet", "contrast": "linear", "detail": False},
        "training": _PAPER_TRAINING | {"optimiser": "rmsprop", "learning_rate": 1e-4},
    },
}
