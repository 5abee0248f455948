"""The 2.5D U-Net, which segments each slice from the five centred on it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pca_synth.networks.architecture import INITIAL_LOGIT, INPUT_SLICE_COUNT, Architecture
from pca_synth.networks.convolution import Convolution2d
from pca_synth.networks.renorm import BatchRenorm, ConvolutionBlocks
from pca_synth.networks.slice_stacks import stack_slices, unstack_slices


def _build_stage(input_channels: int, channels: int, convolution_count: int, kernel: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer_inputs in [input_channels] + [channels] * (convolution_count - 1):
        convolution = Convolution2d(layer_inputs, channels, kernel, padding=kernel // 2, bias=False)
        layers += [convolution, BatchRenorm(channels), nn.ReLU(inplace=True)]
    return ConvolutionBlocks(*layers)


class UNet(nn.Module):
    """Input and output shapes are those of `VNet`. In training, the outer slices are only context, with logits of 0."""

    def __init__(self, architecture: Architecture, structure_count: int) -> None:
        super().__init__()
        channels, kernel = architecture.channels, architecture.kernel
        stages = zip((INPUT_SLICE_COUNT, *channels), channels, architecture.encoder_convolutions, strict=False)
        self.encoder = nn.ModuleList(_build_stage(*stage, kernel) for stage in stages)
        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        for finer, coarser, count in zip(channels, channels[1:], architecture.decoder_convolutions, strict=False):
            self.ups.insert(0, nn.ConvTranspose2d(coarser, finer, 2, stride=2))
            self.decoder.insert(0, _build_stage(2 * finer, finer, count, kernel))
        self.head = nn.Conv2d(channels[0], structure_count, 1)
        nn.init.constant_(self.head.get_parameter("bias"), INITIAL_LOGIT)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = stack_slices(images, INPUT_SLICE_COUNT // 2, self.training), []
        for stage_index, stage in enumerate(self.encoder):
            features = stage(functional.max_pool2d(features, 2) if stage_index else features)
            skips.append(features)
        for up, stage, skip in zip(self.ups, self.decoder, skips[-2::-1], strict=True):
            features = stage(torch.cat([up(features), skip], dim=1))
        return unstack_slices(self.head(features), len(images), INPUT_SLICE_COUNT // 2, self.training)
