"""Operations on the computer's set-up."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pca_synth.operations import parameters
from pca_synth.operations.base import Operation, Parameter, PathLike, PathRole

if TYPE_CHECKING:
    from pca_synth.dicom_server.status import ServerStatus  # noqa: F401
    from pca_synth.remote.doctor import Check  # noqa: F401

SiteConfigPath = Annotated[
    PathLike, Parameter("The site configuration; see docs/clinic.md.", role=PathRole.INPUT, is_argument=True)
]


@dataclass(frozen=True)
class RunServer(Operation[None]):
    """Be a DICOM node: receive scans, contour them and send the structure sets on, until interrupted."""

    handler_module, command = "dicom_server.server", "serve"
    site_config: SiteConfigPath
    _: KW_ONLY
    device: parameters.Device = "auto"


@dataclass(frozen=True)
class GetServerStatus(Operation["ServerStatus"]):
    """Show which series the DICOM node has waiting, done and failed."""

    handler_module, command = "dicom_server.status", "server-status"
    site_config: SiteConfigPath


@dataclass(frozen=True)
class Doctor(Operation["list[Check]"]):
    """Check the engine, GPU, driver, containers, image, Slurm and disk, and give each problem's remedy."""

    handler_module = "remote.doctor"
    folder: Annotated[
        PathLike, Parameter("Where projects will be kept, for the disk check.", role=PathRole.INPUT, is_argument=True)
    ] = "."
    _: KW_ONLY
    image: parameters.Image = ""


@dataclass(frozen=True)
class BuildImage(Operation[str]):
    """Build the engine's container image.

    Returns its name or file. Apptainer's image is converted from Podman's or Docker's.
    """

    handler_module = "remote.build_image"
    on: Annotated[str, Parameter("The container engine.", choices=Literal["auto", "docker", "podman", "apptainer"])] = (
        "auto"
    )
    _: KW_ONLY
    torch: Annotated[
        str,
        Parameter(
            "auto fits this computer. cuda126 is for Pascal, Volta and drivers before 580.",
            choices=Literal["auto", "cpu", "cuda", "cuda126"],
        ),
    ] = "auto"
    base_image: Annotated[str | None, Parameter("An image with Python 3.11 to build on.")] = None
    wheels: Annotated[
        PathLike | None, Parameter("Build from these wheels, with no network.", "DIR", PathRole.INPUT)
    ] = None
    image: parameters.Image = ""
