"""Tells from a file's names and shapes which network wrote it.

The ResNets of torchvision, MONAI, MedicalNet and nidl name their tensors alike, and differ in strides and dilations,
which no file records. Their weights load into one another, and then give wrong features.
"""

import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from medkdu import plugins
from medkdu.errors import InputError
from medkdu.networks.architectures import RESNET_DEPTHS, medicalnet_shortcut
from medkdu.networks.state_dicts import LayerTest, StateDict, evaluated_copies, name_by_order
from medkdu.recipe.schema import Config

_IMAGENET = {"image.mean": [0.485, 0.456, 0.406], "image.std": [0.229, 0.224, 0.225]}
_IMAGENET_CLASSES = 1000
_ANY_NETWORK = "Set model.encoder and model.options to the network that was trained, or save its encoder alone."
# What tells the layers of a ResNet of any depth and width, under whatever names.
_RESNET_LAYERS: dict[str, LayerTest] = {
    "conv1": lambda layer: "weight" in layer and layer["weight"].ndim >= 4,
    "bn1": lambda layer: "running_var" in layer,
    **{f"layer{number}": lambda layer: "0.conv2.weight" in layer for number in (1, 2, 3, 4)},
}
# The backbone's arguments in a config of OpenMMLab, and those of them that change a ResNet but not its shapes.
_BACKBONE_CONFIG = re.compile(r"backbone=dict\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*")
_OTHER_STRIDES = re.compile(r"style=.caffe.|\b(?:strides=(?!.1,2,2,2)|dilations=(?!.1,1,1,1)).[\d,]+.")


@dataclass(frozen=True)
class Origin:
    """The network that a file of weights seems to come from.

    Attributes:
        name: What the file looks like, as in "a MedicalNet ResNet".
        settings: The recipe keys that it implies.
        advice: What else to tell a user whose network does not fit.
        stem_stride, dilation: A ResNet's, in its first convolution and its last layer, where they are known.
        has_max_pooling: Its stem is known to end in one.
        other_strides: The setting, recorded in the file, that gave it other strides or dilations than are usual.
    """

    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    advice: str = ""
    is_resnet: bool = False
    stem_stride: int | None = None
    dilation: int | None = None
    has_max_pooling: bool = False
    other_strides: str = ""

    @property
    def remedy(self) -> str:
        """The sentences that end an error, and say what to set."""
        if not self.name:
            return _ANY_NETWORK
        sentences = [f"It looks like {self.name}."]
        if self.settings:
            sentences.append(f"That needs {as_overrides(self.settings)}.")
        if self.advice or not self.settings:
            sentences.append(self.advice or _ANY_NETWORK)
        return " ".join(sentences)


def as_overrides(settings: dict[str, Any]) -> str:
    """Return recipe keys as they are typed on a command line."""
    words = []
    for key, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words.append(f"{key}={text}")
    return shlex.join(words)


def name_resnets(state: StateDict) -> StateDict:
    """Give each ResNet's layers their usual names, which it loses in `nn.Sequential(*resnet.children())`.

    What follows its pooling there, and is no convolution, becomes its classifier.
    """
    state = name_by_order(state, _RESNET_LAYERS)
    tensors = {}
    for name, tensor in state.tensors.items():
        for number in re.finditer(r"\b(\d+)\.", name):
            parent = name[: number.start()]
            last = state.renamed.get(f"{parent}layer4", "")
            if last.isdecimal() and int(number[1]) > int(last) + 1 and tensor.ndim <= 2:
                name = f"{parent}fc.{name.removeprefix(parent)}"
                break
        tensors[name] = tensor
    return replace(state, tensors=tensors)


def recognise(state: StateDict, copy: str | None = None) -> Origin:
    """Return the network that wrote these tensors, or an empty `Origin` if it is none that medkdu knows.

    `copy` is the prefix of the one that is meant, in a file that holds several.
    """
    state = name_resnets(state)
    found: dict[str, Callable[[StateDict, str], Origin]] = {}
    for marker, describe in _FAMILIES.items():
        found |= {name.removesuffix(marker): describe for name in state.tensors if f".{name}".endswith(f".{marker}")}
    if not found:
        return Origin()
    prefix = copy if copy is not None and copy in found else evaluated_copies(list(found))[0]
    return found[prefix](_below(state, prefix), prefix)


def _below(state: StateDict, prefix: str) -> StateDict:
    tensors = {name.removeprefix(prefix): tensor for name, tensor in state.tensors.items() if name.startswith(prefix)}
    layers = frozenset(name.removeprefix(prefix) for name in state.layers if name.startswith(prefix))
    return replace(state, tensors=tensors, layers=layers)


def _count(tensors: dict[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in tensors)


def _colours(tensors: dict[str, Tensor], stem: str, classifier: str) -> tuple[dict[str, Any], str]:
    """Return the settings and the advice for a 2D network of colour pictures."""
    if tensors[stem].ndim != 4 or tensors[stem].shape[1] != 3:
        return {}, ""
    if classifier in tensors and tensors[classifier].shape[:1] == (_IMAGENET_CLASSES,):
        return _IMAGENET, ""
    return {}, "It takes three channels: give image.mean and image.std the three values that it was trained with."


@dataclass(frozen=True)
class _ResNet:
    """What a ResNet's tensors say of it. `depth` is None for an unusual number of blocks."""

    depth: int | None
    stem_size: int
    shortcut: str
    has_biased_shortcuts: bool

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> "_ResNet":
        block = "bottleneck" if "layer1.0.conv3.weight" in tensors else "basic"
        counts = tuple(_count(tensors, rf"layer{layer}\.\d+\.conv1\.weight") for layer in (1, 2, 3, 4))
        depth = next((depth for depth, layout in RESNET_DEPTHS.items() if layout == (block, counts)), None)
        shortcut = "B" if "layer2.0.downsample.0.weight" in tensors else "A"
        return cls(depth, tensors["conv1.weight"].shape[-1], shortcut, "layer2.0.downsample.0.bias" in tensors)

    @property
    def usual_stride(self) -> int:
        return 1 if self.stem_size == 3 else 2

    def in_monai(self, **options: Any) -> dict[str, Any]:
        """Return the recipe keys that build it from MONAI."""
        if self.depth is None:
            return {}
        if self.shortcut == "A":
            options["shortcut_type"] = "A"
        else:
            options["bias_downsample"] = self.has_biased_shortcuts
        if self.stem_size != 7:
            options["conv1_t_size"] = self.stem_size
        keys = {f"model.options.{name}": value for name, value in options.items()}
        return {"model.encoder": f"monai/resnet{self.depth}", **keys}


def _resnet(state: StateDict, prefix: str) -> Origin:
    tensors = state.tensors
    stem = tensors.get("conv1.weight")
    if stem is None or stem.ndim not in (4, 5):
        return Origin()
    resnet = _ResNet.of(tensors)
    if resnet.has_biased_shortcuts or state.layers & {"act", "layer1.0.act"}:  # the others call it `relu`
        advice = "Set model.options.conv1_t_stride as it was in training: 1 is MONAI's default, and 2 is usual too."
        return Origin("a MONAI ResNet", resnet.in_monai(), advice, is_resnet=True, dilation=1)
    if stem.ndim == 4:
        return _torchvision_resnet(resnet, state)
    if "embedding.weight" in tensors:
        return _nidl_resnet(resnet)

    has_decoder = any(name.startswith("conv_seg.") for name in tensors)
    has_published_names = (state.key, prefix) == ("state_dict", "module.") and not state.renamed
    is_stored_as_published = has_published_names and "fc.weight" not in tensors
    is_published_network = resnet.depth is not None and resnet.shortcut == medicalnet_shortcut(resnet.depth)
    if has_decoder or (is_stored_as_published and is_published_network and stem.shape[1:] == (1, 7, 7, 7)):
        settings = {
            "model.encoder": "medicalnet",
            "model.options.depth": resnet.depth,
            "model.options.shortcut": resnet.shortcut,
        }
        return Origin(
            "a MedicalNet ResNet", settings if resnet.depth else {}, is_resnet=True, stem_stride=2, dilation=4
        )

    advice = (
        "The file does not say whose it is. For MedicalNet's, set model.encoder=medicalnet "
        f"model.options.depth={resnet.depth}. For an undilated one, set {as_overrides(resnet.in_monai())}, and "
        "model.options.conv1_t_stride as it was in training."
    )
    return Origin("a 3D ResNet", advice=advice if resnet.depth else "", is_resnet=True)


def _torchvision_resnet(resnet: _ResNet, state: StateDict) -> Origin:
    backbone = _BACKBONE_CONFIG.search("".join(state.config.split()))
    if backbone and (setting := _OTHER_STRIDES.search(backbone[0])):
        advice = "Give the network that was trained, as model.encoder=package.module:callable."
        return Origin("a ResNet of OpenMMLab", advice=advice, is_resnet=True, other_strides=setting[0])
    tensors = state.tensors
    name = f"a torchvision ResNet{resnet.depth or ''}"
    settings: dict[str, Any] = {}
    if resnet.shortcut != "B":
        name = "a ResNet with other shortcuts than torchvision's"
    elif tensors["layer4.0.conv2.weight"].shape[:2] != (512, 512):
        name = "a ResNeXt, or a ResNet of another width"
    elif resnet.depth in (18, 50):
        settings["model.encoder"] = f"resnet{resnet.depth}"
        if resnet.stem_size == 3:
            settings["model.stem"] = "small"
    elif resnet.depth in (34, 101, 152) and resnet.stem_size == 7:
        settings["model.encoder"] = f"timm/resnet{resnet.depth}"
    colours, advice = _colours(tensors, "conv1.weight", "fc.weight")
    stride = resnet.usual_stride
    return Origin(name, settings | colours, advice if settings else "", is_resnet=True, stem_stride=stride, dilation=1)


def _nidl_resnet(resnet: _ResNet) -> Origin:
    """With a small stem it keeps its max pooling, which medkdu's own does not."""
    stride = resnet.usual_stride
    is_built_in = resnet.depth in (18, 50) and resnet.stem_size == 7
    settings = {"model.encoder": f"resnet{resnet.depth}"} if is_built_in else resnet.in_monai(conv1_t_stride=stride)
    return Origin("a nidl ResNet", settings, is_resnet=True, stem_stride=stride, dilation=1, has_max_pooling=True)


def _densenet(state: StateDict, prefix: str) -> Origin:
    tensors = state.tensors
    counts = [_count(tensors, rf"features\.denseblock{block}\..*conv\.?1\.weight") for block in (1, 2, 3, 4)]
    if counts != [6, 12, 24, 16]:
        guess = {"model.encoder": "monai/DenseNet", "model.options.block_config": counts}
        return Origin("a DenseNet", advice=f"Try {as_overrides(guess)}, with its growth_rate and init_features.")
    settings: dict[str, Any] = {"model.encoder": "densenet121"}
    if "features.norm5.weight" not in tensors:
        settings["model.options.final_norm"] = False
    colours, advice = _colours(tensors, "features.conv0.weight", "classifier.weight")
    return Origin("a DenseNet121", settings | colours, advice)


def _sfcn(state: StateDict, prefix: str) -> Origin:
    count = _count(state.tensors, r"feature_extractor\.conv_\d+\.0\.weight")
    convolutions = [state.tensors.get(f"feature_extractor.conv_{number}.0.weight") for number in range(count)]
    channels = [len(weight) for weight in convolutions if weight is not None and weight.ndim]
    return Origin("an SFCN", {"model.encoder": "sfcn", "model.options.channels": channels})


# A tensor that tells each family of networks. The functions take the tensors below the network's prefix, and that.
_FAMILIES = {
    "layer4.0.conv2.weight": _resnet,
    "features.conv0.weight": _densenet,
    "feature_extractor.conv_0.0.weight": _sfcn,
}


def check_architecture(origin: Origin, network: nn.Module, config: Config, source: str) -> None:
    """Refuse a ResNet that would take the file's tensors, and compute something else with them."""
    layers: dict[str, Any] = dict(network.named_modules())
    is_resnet = all(isinstance(layers.get(name), nn.Conv2d | nn.Conv3d) for name in ("conv1", "layer4.0.conv2"))
    if not (origin.is_resnet and is_resnet):
        return
    model = config.model
    stride = layers["conv1"].stride[0]
    dilation = layers["layer4.0.conv2"].dilation[0]
    lacks_pooling = isinstance(layers.get("maxpool"), nn.Identity) or getattr(network, "no_max_pool", False)
    if origin.other_strides and not plugins.is_own(model.encoder):
        fault = f"lacks the {origin.other_strides} of the file's config"
    elif origin.dilation is not None and (dilation > 1) != (origin.dilation > 1):
        fault = "has other dilations"
    elif origin.stem_stride is not None and stride != origin.stem_stride:
        fault = f"has a stem of stride {stride}, and the file's has {origin.stem_stride}"
    elif origin.has_max_pooling and lacks_pooling:
        fault = "has no max pooling after its stem"
    elif origin.stem_stride is None and not _states_its_stride(config):
        fault = "may have another stride in its stem"
    else:
        return
    raise InputError(
        f"{source}: model.encoder={model.encoder} {fault}, so these weights would give wrong features. {origin.remedy}"
    )


def _states_its_stride(config: Config) -> bool:
    model = config.model
    return plugins.is_own(model.encoder) or model.encoder == "medicalnet" or "conv1_t_stride" in model.options
