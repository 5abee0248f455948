"""Train a segmentation model from about ten contoured scans and a few hundred without contours.

>>> import pca_synth
>>> result = pca_synth.run("contoured", population="population", out="project", minutes=10)  # doctest: +SKIP
>>> pca_synth.segment(result.model, "new-scans", out="contours")  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pca_synth.errors import Cancelled, InputError, RunError
from pca_synth.events import Event, listen
from pca_synth.startup import set_torch_defaults

if TYPE_CHECKING:
    from pca_synth.api.functions import (
        add_cases,
        apply_field,
        build_image,
        compare,
        convert,
        cross_validate_project,
        demo,
        doctor,
        evaluate,
        forecast,
        get_server_status,
        inspect,
        learn,
        make_report,
        propagate_contours,
        register,
        remove_case,
        run,
        run_server,
        sample_data,
        segment,
        study,
        suggest_cases,
        synthesize,
        train,
    )
    from pca_synth.api.model import Model
    from pca_synth.api.shape_model import ShapeModel
    from pca_synth.api.synthetic_dataset import SyntheticDataset

__version__ = "0.2.0"
__all__ = [
    "Cancelled",
    "Event",
    "InputError",
    "Model",
    "RunError",
    "ShapeModel",
    "SyntheticDataset",
    "add_cases",
    "apply_field",
    "build_image",
    "compare",
    "convert",
    "cross_validate_project",
    "demo",
    "doctor",
    "evaluate",
    "forecast",
    "get_server_status",
    "inspect",
    "learn",
    "listen",
    "make_report",
    "propagate_contours",
    "register",
    "remove_case",
    "run",
    "run_server",
    "sample_data",
    "segment",
    "study",
    "suggest_cases",
    "synthesize",
    "train",
]
_CLASS_MODULES = {"Model": "model", "ShapeModel": "shape_model", "SyntheticDataset": "synthetic_dataset"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that importing one module of the package does not import the rest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    set_torch_defaults()
    return getattr(import_module(f"pca_synth.api.{_CLASS_MODULES.get(name, 'functions')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
