"""The slice network: a 2D U-Net whose encoder is the first stages of ResNet-18 (He et al., 2016)."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pca_synth.networks.architecture import INITIAL_LOGIT, Architecture
from pca_synth.networks.convolution import Convolution2d
from pca_synth.networks.renorm import BatchNorm, ConvolutionBlocks, apply_blocks
from pca_synth.networks.slice_stacks import stack_slices, unstack_slices

STEM_CHANNELS = 64
# Gives the normalised intensity scale roughly the mean and variance of the images that the encoder was pretrained on.
INPUT_OFFSET, INPUT_GAIN = 0.2, 2.0
MAX_LOGIT = 30.0
RELU = nn.ReLU(inplace=True)


def _build_convolution(input_channels: int, channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return Convolution2d(input_channels, channels, kernel, stride, kernel // 2, bias=False)


class ResidualBlock(nn.Module):
    """Attribute names are those of the pretrained weights."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        stride = channels // input_channels
        self.conv1, self.bn1 = _build_convolution(input_channels, channels, 3, stride), BatchNorm(channels)
        self.conv2, self.bn2 = _build_convolution(channels, channels, 3), BatchNorm(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_build_convolution(input_channels, channels, 1, stride), BatchNorm(channels)])

    def forward(self, features: Tensor) -> Tensor:
        layers = self.conv1, self.bn1, RELU, self.conv2, self.bn2, RELU
        return apply_blocks(layers, features, self.downsample(features))


class ResNetEncoder(nn.Module):
    def __init__(self, stage_count: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _build_convolution(3, STEM_CHANNELS, 7, 2), BatchNorm(STEM_CHANNELS)
        self.channels = [STEM_CHANNELS] + [STEM_CHANNELS << index for index in range(stage_count - 1)]
        for index, (finer, coarser) in enumerate(pairwise(self.channels), 1):
            self.add_module(
                f"layer{index}", nn.Sequential(ResidualBlock(finer, coarser), ResidualBlock(coarser, coarser))
            )

    def forward(self, images: Tensor) -> list[Tensor]:
        """The features of each stage, at strides of 2, 4, 8 and so on."""
        stages = [apply_blocks((self.conv1, self.bn1, RELU), images)]
        features = functional.max_pool2d(stages[0], 3, 2, 1)
        for index in range(1, len(self.channels)):
            stages.append(features := self.get_submodule(f"layer{index}")(features))
        return stages


class SliceNetwork(nn.Module):
    """Input and output shapes are those of `UNet`. `architecture.channels` are the decoder's."""

    def __init__(self, architecture: Architecture, structure_count: int) -> None:
        super().__init__()
        widths = architecture.channels
        self._context_slices, self._exclusive_channels = architecture.context_slices, architecture.exclusive_channels
        self.encoder = ResNetEncoder(len(widths))
        self.projections = nn.ModuleList(
            Convolution2d(channels, width, 1)
            for channels, width in zip(self.encoder.channels, (*widths[1:], widths[-1]), strict=True)
        )
        self.decoder = nn.ModuleList(
            ConvolutionBlocks(_build_convolution(coarser, finer, 3), BatchNorm(finer), RELU)
            for finer, coarser in pairwise(widths)
        )
        # Four logits per structure at half resolution cost far less than a decoder stage at full resolution.
        self.head = Convolution2d(widths[0], 4 * structure_count, 3, padding=1)
        nn.init.constant_(self.head.get_parameter("bias"), INITIAL_LOGIT)

    def forward(self, images: Tensor) -> Tensor:
        stacks = (stack_slices(images, self._context_slices, self.training) + INPUT_OFFSET) * INPUT_GAIN
        stages = self.encoder(stacks.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last))
        features = self.projections[-1](stages[-1])
        for index in reversed(range(len(self.decoder))):
            upsampled = functional.interpolate(features, scale_factor=2.0)
            features = self.decoder[index](upsampled.add_(self.projections[index](stages[index])))
        logits = functional.pixel_shuffle(self.head(features), 2).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        logits = apply_competition(logits, self._exclusive_channels)
        return unstack_slices(logits, len(images), self._context_slices, self.training)


def apply_competition(logits: Tensor, channels: tuple[int, ...]) -> Tensor:
    """Logits whose sigmoids, in `channels`, are the softmax of those channels and a background logit of 0."""
    if not channels:
        return logits
    indices = torch.tensor(channels).to(logits.device, non_blocking=True)
    own = logits.index_select(1, indices).clamp(max=MAX_LOGIT)
    odds = own.exp()
    # Not the total minus a channel's own odds, which cancels catastrophically where that channel dominates.
    with torch.autocast(logits.device.type, enabled=False):
        other_odds = (1 - torch.eye(len(channels), device=logits.device)) @ odds.flatten(2)
    return logits.index_copy(1, indices, own - other_odds.view_as(own).log1p())
