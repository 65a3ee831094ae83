"""The lines of a model card that build an exported encoder without medkdu."""

from collections.abc import Callable
from typing import Any

from medkdu import plugins
from medkdu.networks import foreign
from medkdu.networks.architectures import SFCN_CHANNELS, convnet_plan, medicalnet_shortcut
from medkdu.networks.encoders import checked_options
from medkdu.recipe.schema import Config

_OUTPUTS = {
    "class_token": "encoder(images).last_hidden_state[:, 0]",
    "mean": "encoder(images).last_hidden_state.mean(1)",
    "pooler": "encoder(images).pooler_output.flatten(1)",
}
_MONAI_OUTPUTS = {"vit": "encoder(images)[0].mean(1)", "swin_unetr": "encoder(images)[-1].flatten(2).mean(2)"}

# The lines that build `encoder`, and the expression for the features of `images`.
Code = tuple[list[str], str]


def loading_code(config: Config) -> str:
    """Return Python that defines `encoder` with its weights, and `features(images)` where that is known."""
    name = config.model.encoder
    build = _users_network if plugins.is_own(name) else _CODE[foreign.library_of(name) or name]
    built, output = build(config)
    imports = [line for line in built if line.startswith(("import ", "from "))]
    lines = [*imports, "from safetensors.torch import load_file"]
    if any("nn." in line for line in built):
        lines.append("from torch import nn")
    lines += ["", *(line for line in built if line not in imports)]
    lines.append("encoder.eval().load_state_dict(load_file('encoder.safetensors'))")
    if not config.model.is_plain:
        lines.append("# The model has a read-out of its own on this encoder, so for its features use model.onnx.")
    elif output:
        lines += ["", "def features(images):", f"    return {output}"]
    return "\n".join(lines)


def _sizes(config: Config) -> tuple[int, int]:
    """Return the number of axes and of input channels."""
    return len(config.image.shape), config.input_shape[0]


def _densenet121(config: Config) -> Code:
    axes, inputs = _sizes(config)
    lines = [
        "import monai",
        f"encoder = monai.networks.nets.DenseNet121({axes}, {inputs}, 1)",
        "encoder.class_layers.out = nn.Identity()",
    ]
    if not checked_options(config.model).get("final_norm", True):
        lines.append("encoder.features.norm5 = nn.Identity()")
    return lines, "encoder(images)"


def _convnet(config: Config) -> Code:
    axes, inputs = _sizes(config)
    channels, strides = convnet_plan(axes, config.model.stem == "small", **checked_options(config.model))
    lines = [
        "import monai",
        "settings = {'act': 'relu', 'norm': 'batch', 'bias': False}",
        f"encoder = monai.networks.nets.AutoEncoder({axes}, {inputs}, 1, {channels}, {strides}, **settings).encode",
        f"encoder.append(nn.AdaptiveAvgPool{axes}d(1)).append(nn.Flatten())",
    ]
    return lines, "encoder(images)"


def _monai_resnet(config: Config, name: str, shortcut: str) -> list[str]:
    axes, inputs = _sizes(config)
    return [
        "import monai",
        f"settings = {{'shortcut_type': {shortcut!r}, 'bias_downsample': False, 'feed_forward': False}}",
        f"encoder = monai.networks.nets.{name}(spatial_dims={axes}, n_input_channels={inputs}, **settings)",
    ]


def _resnet(config: Config) -> Code:
    axes, inputs = _sizes(config)
    name = config.model.encoder
    if axes == 2:
        lines = ["import torchvision", f"encoder = torchvision.models.{name}()", "encoder.fc = nn.Identity()"]
    else:
        lines = _monai_resnet(config, name, "B")
    if config.model.stem == "small":
        lines.append(f"encoder.conv1 = nn.Conv{axes}d({inputs}, 64, 3, 1, 1, bias=False)")
        lines.append("encoder.maxpool = nn.Identity()")
    else:
        lines.append(f"encoder.conv1 = nn.Conv{axes}d({inputs}, 64, 7, 2, 3, bias=False)")
    return lines, "encoder(images)"


def _medicalnet(config: Config) -> Code:
    axes, _ = _sizes(config)
    options = checked_options(config.model)
    depth = options.get("depth", 18)
    shortcut = options.get("shortcut") or medicalnet_shortcut(depth)
    lines = [
        *_monai_resnet(config, f"resnet{depth}", shortcut),
        f"encoder.conv1.stride = {(2,) * axes}",
        "for layer, dilation in ((encoder.layer3, 2), (encoder.layer4, 4)):",
        "    for module in layer.modules():",
        f"        if isinstance(module, nn.Conv{axes}d):",
        f"            module.stride = {(1,) * axes}",
        "            if module.kernel_size[0] == 3:",
        f"                module.dilation = module.padding = (dilation,) * {axes}",
    ]
    if shortcut == "A":
        lines.append("    layer[0].downsample.keywords['stride'] = 1")
    return lines, "encoder(images)"


def _sfcn(config: Config) -> Code:
    axes, inputs = _sizes(config)
    channels = [inputs, *checked_options(config.model).get("channels", SFCN_CHANNELS)]
    last = len(channels) - 2
    lines = [
        f"channels = {channels}",
        "blocks = nn.Sequential()",
        f"for n in range({last}):",
        f"    convolution = nn.Conv{axes}d(channels[n], channels[n + 1], 3, padding=1)",
        f"    layers = convolution, nn.BatchNorm{axes}d(channels[n + 1]), nn.MaxPool{axes}d(2), nn.ReLU()",
        "    blocks.add_module(f'conv_{n}', nn.Sequential(*layers))",
        f"layers = nn.Conv{axes}d({channels[-2]}, {channels[-1]}, 1), nn.BatchNorm{axes}d({channels[-1]}), nn.ReLU()",
        f"blocks.add_module('conv_{last}', nn.Sequential(*layers))",
        "encoder = nn.Sequential()",
        "encoder.add_module('feature_extractor', blocks)",
    ]
    return lines, "encoder(images).flatten(2).mean(2)"


def _library_arguments(config: Config) -> tuple[str, dict[str, Any], tuple[int, ...]]:
    return config.model.encoder.partition("/")[2], config.model.options, config.input_shape


def _timm(config: Config) -> Code:
    name, options, shape = _library_arguments(config)
    lines = [
        "import timm",
        f"settings = {foreign.timm_arguments(name, options, shape)!r}",
        f"encoder = timm.create_model({name!r}, **settings)",
    ]
    return lines, "encoder(images)"


def _monai(config: Config) -> Code:
    constructor, arguments, family = foreign.monai_call(*_library_arguments(config))
    lines = [
        f"from monai.networks.nets.{family.module} import {constructor.__name__}",
        f"settings = {arguments!r}",
        f"encoder = {constructor.__name__}(**settings)",
    ]
    if family.module == "vit" and not arguments.get("classification"):
        return lines, _MONAI_OUTPUTS["vit"]
    if family.classifier:
        lines.append(f"encoder.{family.classifier} = nn.Identity()")
    if family.module == "vit":  # whose output is then its class token
        return lines, "encoder(images)[0]"
    return lines, _MONAI_OUTPUTS.get(family.module, "encoder(images)")


def _transformers(config: Config) -> Code:
    import transformers

    name, options, shape = _library_arguments(config)
    kind = foreign.TRANSFORMERS_TYPES[name]
    arguments = "".join(f", {key}={value!r}" for key, value in kind.arguments.items())
    lines = [
        f"import transformers  # {transformers.__version__}: another version may name the tensors otherwise",
        f"settings = {foreign.transformers_arguments(name, options, shape)!r}",
        f"encoder = transformers.{kind.prefix}Model(transformers.{kind.prefix}Config(**settings){arguments})",
    ]
    return lines, _OUTPUTS[kind.output]


def _users_network(config: Config) -> Code:
    name = config.model.encoder
    axes, inputs = _sizes(config)
    note = "# The features are its output, with any maps or tokens averaged."
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        return ["encoder = ...  # The network was given as a Python object. Build it as it was built then.", note], ""
    if plugins.is_built_network(name):
        return [f"import {module}", f"encoder = {module}.{attribute}", note], ""
    arguments = {"spatial_dims": axes, "in_channels": inputs, **config.model.options}
    return [f"import {module}", f"settings = {arguments!r}", f"encoder = {module}.{attribute}(**settings)", note], ""


_CODE: dict[str, Callable[[Config], Code]] = {
    "densenet121": _densenet121,
    "convnet": _convnet,
    "resnet18": _resnet,
    "resnet50": _resnet,
    "sfcn": _sfcn,
    "medicalnet": _medicalnet,
    "timm": _timm,
    "monai": _monai,
    "transformers": _transformers,
}
