"""V-Net (Milletari et al., 2016) with batch renormalisation after every convolution."""

import torch
from torch import Tensor, nn

from pca_synth.networks.architecture import INITIAL_LOGIT, Architecture
from pca_synth.networks.convolution import Convolution3d
from pca_synth.networks.renorm import BatchRenorm, ConvolutionBlocks, apply_blocks


def _create_activation(architecture: Architecture, channels: int) -> nn.Module:
    return nn.PReLU(channels) if architecture.activation == "prelu" else nn.ReLU(inplace=True)


def _build_convolution_block(architecture: Architecture, convolution: nn.Conv3d | nn.ConvTranspose3d) -> nn.Sequential:
    channels = convolution.out_channels
    return ConvolutionBlocks(convolution, BatchRenorm(channels), _create_activation(architecture, channels))


class ResidualStage(nn.Module):
    def __init__(
        self, architecture: Architecture, channels: int, convolution_count: int, input_channels: int | None = None
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for layer_index in range(convolution_count):
            layer_inputs = input_channels if input_channels and not layer_index else channels
            convolution = Convolution3d(
                layer_inputs, channels, architecture.kernel, padding=architecture.kernel // 2, bias=False
            )
            layers += _build_convolution_block(architecture, convolution)
        self.branch, self.activation = nn.Sequential(*layers[:-1]), layers[-1]

    def forward(self, features: Tensor) -> Tensor:
        # The first stage's single input channel is added to every output channel.
        return apply_blocks([*self.branch, self.activation], features, features)


class VNet(nn.Module):
    """Images (B, 1, D, H, W) to independent logits (B, structures, D, H, W), so structures may overlap."""

    def __init__(self, architecture: Architecture, structure_count: int) -> None:
        super().__init__()
        channels = architecture.channels
        self.concatenate = architecture.skips == "concatenate"
        self.encoder = nn.ModuleList(
            [ResidualStage(architecture, channels[0], architecture.encoder_convolutions[0], 1)]
        )
        for finer, coarser, count in zip(channels, channels[1:], architecture.encoder_convolutions[1:], strict=False):
            down = _build_convolution_block(architecture, nn.Conv3d(finer, coarser, 2, stride=2, bias=False))
            self.encoder.append(nn.Sequential(down, ResidualStage(architecture, coarser, count)))
        self.ups, self.decoder = nn.ModuleList(), nn.ModuleList()
        width = channels[-1]
        for skip, count in zip(channels[-2::-1], architecture.decoder_convolutions[::-1], strict=True):
            self.ups.append(
                _build_convolution_block(architecture, nn.ConvTranspose3d(width, skip, 2, stride=2, bias=False))
            )
            width = 2 * skip if self.concatenate else skip
            self.decoder.append(ResidualStage(architecture, width, count))
        self.head = Convolution3d(width, structure_count, 1)
        nn.init.constant_(self.head.get_parameter("bias"), INITIAL_LOGIT)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = images, []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        for up, stage, skip in zip(self.ups, self.decoder, skips[-2::-1], strict=True):
            features = up(features)
            features = stage(torch.cat([features, skip], dim=1) if self.concatenate else features + skip)
        return self.head(features)
