"""medkdu's own networks. Each maps (n, C, ...) in 2D or 3D to (n, width), and declares its layout."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from medkdu.networks.layout import Layout, child_names, declare

# The kind of block, and how many each of the four layers has.
RESNET_DEPTHS = {
    10: ("basic", (1, 1, 1, 1)),
    18: ("basic", (2, 2, 2, 2)),
    34: ("basic", (3, 4, 6, 3)),
    50: ("bottleneck", (3, 4, 6, 3)),
    101: ("bottleneck", (3, 4, 23, 3)),
    152: ("bottleneck", (3, 8, 36, 3)),
    200: ("bottleneck", (3, 24, 36, 3)),
}
SFCN_CHANNELS = (32, 64, 128, 256, 256, 64)
_RESNET_LAYERS = ("layer1", "layer2", "layer3", "layer4")


def conv_stack(axes: int, inputs: int, channels: Sequence[int], strides: Sequence[int]) -> nn.Sequential:
    """Return MONAI's blocks of convolution, batch norm and ReLU: the `encode` half of its AutoEncoder."""
    from monai.networks.nets import AutoEncoder

    stack = AutoEncoder(axes, inputs, 1, channels, strides, act="relu", norm="batch", bias=False).encode
    declare(stack, Layout(channels[-1], stages=child_names(stack), blocks=child_names(stack), is_conv_stack=True))
    return stack


def convnet_plan(axes: int, small_stem: bool, width: int | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the channels and the strides of the convnet's five layers. `width` is the channels of the first."""
    if axes == 3:
        channels = tuple((width or 16) * factor for factor in (1, 2, 4, 8, 16))
    else:
        channels = tuple((width or 32) * factor for factor in (1, 2, 4, 8, 8))
    return channels, (1 if small_stem else 2, 2, 2, 2, 1)


def convnet(axes: int, inputs: int, small_stem: bool = False, width: int | None = None) -> nn.Module:
    """Return five convolution blocks, which are quick on a CPU."""
    encoder = conv_stack(axes, inputs, *convnet_plan(axes, small_stem, width))
    encoder.add_module("pool", _global_pooling(axes))
    encoder.add_module("flatten", nn.Flatten())
    return encoder


def densenet121(axes: int, inputs: int, final_norm: bool = True) -> nn.Module:
    """Return MONAI's DenseNet121. Without `final_norm` it is the DenseNet of nidl and of the y-aware paper."""
    from monai.networks.nets import DenseNet121

    encoder = DenseNet121(spatial_dims=axes, in_channels=inputs, out_channels=1)
    encoder.class_layers.out = nn.Identity()
    if not final_norm:
        encoder.features.norm5 = nn.Identity()
    dense_blocks = tuple(f"features.denseblock{number}" for number in (1, 2, 3, 4))
    transitions = tuple(f"features.transition{number}" for number in (1, 2, 3))
    dense_layers = [name for block in dense_blocks for name in child_names(encoder, block)]
    stages = (*child_names(encoder, "features"), "class_layers.relu")
    declare(encoder, Layout(1024, stages, (*dense_layers, *transitions), dense_blocks, transitions, has_stem=True))
    return encoder


def resnet(axes: int, inputs: int, small_stem: bool = False, *, depth: int) -> nn.Module:
    """Return MONAI's ResNet. With these arguments, and only these, it is torchvision's in 2D."""
    from monai.networks.nets import ResNet

    block, counts = RESNET_DEPTHS[depth]
    encoder = ResNet(
        block,
        list(counts),
        [64, 128, 256, 512],
        spatial_dims=axes,
        n_input_channels=inputs,
        conv1_t_size=3 if small_stem else 7,
        conv1_t_stride=1 if small_stem else 2,
        bias_downsample=False,
        feed_forward=False,
    )
    if small_stem:
        encoder.maxpool = nn.Identity()
    stages = ("conv1", "bn1", "act", "maxpool", *_RESNET_LAYERS)
    blocks = tuple(name for layer in _RESNET_LAYERS for name in child_names(encoder, layer))
    declare(encoder, Layout(512 if block == "basic" else 2048, stages, blocks, has_stem=True))
    return encoder


def medicalnet(axes: int, inputs: int, depth: int = 18, shortcut: str | None = None) -> nn.Module:
    """Return the backbone of Med3D (Chen et al., 2019), a ResNet whose last two layers are dilated and not strided.

    A shortcut of type A pads with zeros, and one of type B is a convolution.
    """
    encoder: Any = resnet(axes, inputs, depth=depth)
    for layer, dilation in ((encoder.layer3, 2), (encoder.layer4, 4)):
        for convolution in layer.modules():
            if not isinstance(convolution, nn.Conv2d | nn.Conv3d):
                continue
            convolution.stride = (1,) * axes
            if convolution.kernel_size[0] == 3:
                convolution.dilation = (dilation,) * axes
                convolution.padding = (dilation,) * axes
    if (shortcut or medicalnet_shortcut(depth)) == "A":
        for name in _RESNET_LAYERS:
            first = encoder.get_submodule(name)[0]
            if first.downsample is not None:
                convolution = first.downsample[0]
                added = convolution.out_channels - convolution.in_channels
                first.downsample = _PaddedShortcut(convolution.stride[0], added)
    return encoder


def medicalnet_shortcut(depth: int) -> str:
    """Return the type that the published weights of this depth have."""
    return "A" if depth in (18, 34) else "B"


class _PaddedShortcut(nn.Module):
    def __init__(self, stride: int, added_channels: int) -> None:
        super().__init__()
        self.stride = stride
        self.added_channels = added_channels

    def forward(self, maps: Tensor) -> Tensor:
        axes = maps.ndim - 2
        every_nth = (slice(None),) * 2 + (slice(None, None, self.stride),) * axes
        strided = maps[every_nth]
        return pad(strided, (0, 0) * axes + (0, self.added_channels))


def sfcn(axes: int, inputs: int, channels: Sequence[int] = SFCN_CHANNELS) -> nn.Module:
    """Return the Simple Fully Convolutional Network (Peng et al., 2021) up to its pooling, named as by its authors."""
    from monai.networks.layers import Conv, Norm, Pool

    blocks: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (before, after) in enumerate(zip([inputs, *channels], channels, strict=False)):
        is_last = number == len(channels) - 1
        kernel_size = 1 if is_last else 3
        block = nn.Sequential()
        block.append(Conv["conv", axes](before, after, kernel_size, padding=kernel_size // 2))
        block.append(Norm["batch", axes](after))
        if not is_last:
            block.append(Pool["max", axes](2))
        block.append(nn.ReLU())
        blocks[f"conv_{number}"] = block
    encoder = nn.Sequential()
    encoder.add_module("feature_extractor", nn.Sequential(blocks))
    encoder.add_module("pool", _global_pooling(axes))
    encoder.add_module("flatten", nn.Flatten())
    names = child_names(encoder, "feature_extractor")
    declare(encoder, Layout(channels[-1], stages=names, blocks=names))
    return encoder


def _global_pooling(axes: int) -> nn.Module:
    return nn.AdaptiveAvgPool3d(1) if axes == 3 else nn.AdaptiveAvgPool2d(1)
