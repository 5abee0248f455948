"""Network size presets, and their selection by device memory."""

from dataclasses import dataclass

import torch

from pca_synth.networks.architecture import Architecture
from pca_synth.networks.convolution import Convolution2d
from pca_synth.networks.renorm import BatchNorm, ConvolutionBlocks
from pca_synth.networks.resnet import SliceNetwork
from pca_synth.networks.unet import UNet
from pca_synth.networks.vector_kernels import LANES
from pca_synth.networks.vnet import VNet


@dataclass(frozen=True)
class Size:
    architecture: Architecture
    patch_voxels: int
    batch_size: int


def _make_unet_architecture(*channels: int) -> Architecture:
    return Architecture(channels, (2,) * len(channels), (2,) * (len(channels) - 1), 3, "relu", "concatenate", "unet")


def _make_resnet_architecture(*channels: int) -> Architecture:
    encoder_convolutions = (1, *[4] * (len(channels) - 1))
    return Architecture(channels, encoder_convolutions, (1,) * (len(channels) - 1), 3, "relu", "add", "resnet")


_VNETS = {
    "tiny": Size(Architecture((16, 32, 48, 64), (1, 1, 1, 1), (1, 1, 1), 3, "relu", "add"), 32**3, 2),
    "small": Size(Architecture((16, 32, 64, 96), (1, 1, 2, 2), (1, 1, 1), 3, "relu", "add"), 64 * 48 * 48, 2),
    "medium": Size(Architecture((24, 48, 96, 192, 256), (1, 2, 2, 2, 2), (1, 2, 2, 2), 3, "relu", "add"), 112**3, 2),
    "large": Size(Architecture((32, 64, 128, 256, 320), (1, 2, 3, 3, 3), (1, 2, 2, 2), 3, "relu", "add"), 144**3, 2),
    "paper": Size(
        Architecture((16, 32, 64, 128, 256), (1, 2, 3, 3, 3), (1, 2, 3, 3), 5, "prelu", "concatenate"),
        512 * 512 * 64,
        1,
    ),
}
_UNETS = {
    "tiny": Size(_make_unet_architecture(16, 32, 48), 8 * 48 * 48, 2),
    "small": Size(_make_unet_architecture(16, 32, 64, 128), 8 * 96 * 96, 4),
    "medium": Size(_make_unet_architecture(32, 64, 128, 256, 512), 6 * 256 * 256, 4),
    "large": Size(_make_unet_architecture(32, 64, 128, 256, 512), 6 * 512 * 512, 4),
    "paper": Size(_make_unet_architecture(64, 128, 256, 512, 1024), 5 * 512 * 512, 4),
}
_RESNETS = {
    "tiny": Size(_make_resnet_architecture(32, 32, 64, 96), 48 * 48, 4),
    "small": Size(_make_resnet_architecture(32, 32, 64, 96), 128 * 128, 8),
    "medium": Size(_make_resnet_architecture(48, 48, 96, 128), 160 * 160, 16),
    "large": Size(_make_resnet_architecture(48, 48, 96, 128, 192), 192 * 192, 16),
}
SIZES = {"vnet": _VNETS, "unet": _UNETS, "resnet": _RESNETS | {"paper": _RESNETS["large"]}}
SIZE_NAMES = list(_VNETS)
MAX_PATCH_VOXELS = _VNETS["paper"].patch_voxels
PAPER_SLICES = 64
UNET_SLICES = {"tiny": 8, "small": 8, "medium": 6, "large": 6, "paper": 5}
MIN_GIB_MEDIUM, MIN_GIB_LARGE = 6, 20


def list_network_sizes(device: str) -> list[str]:
    """The sizes that should fit in the free memory of `device`, largest first."""
    memory_gib = 0 if device == "cpu" else (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()) / 2**30
    return ["large"] * (memory_gib >= MIN_GIB_LARGE) + ["medium"] * (memory_gib >= MIN_GIB_MEDIUM) + ["small"]


def create_network(architecture: Architecture, structure_count: int) -> torch.nn.Module:
    network_class = {"vnet": VNet, "unet": UNet, "resnet": SliceNetwork}[architecture.kind]
    return to_channels_last(network_class(architecture, structure_count))


def to_channels_last(network: torch.nn.Module) -> torch.nn.Module:
    layout = torch.channels_last_3d if isinstance(network, VNet) else torch.channels_last
    return network.to(torch.float32, memory_format=layout)  # type: ignore[call-overload]


def compile_cpu_kernels(network: torch.nn.Module, dtype: torch.dtype) -> None:
    """Those that training `network` will need. On first use that takes seconds, which no time budget should pay for."""
    if next(network.parameters()).is_cpu and dtype == torch.float32:
        with torch.random.fork_rng(devices=[]):
            block = ConvolutionBlocks(Convolution2d(LANES, LANES, 3, padding=1), BatchNorm(LANES), torch.nn.ReLU())
        block(torch.zeros(1, LANES, 64, 64)).sum().backward()
