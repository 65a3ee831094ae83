"""What each network declares of its own parts, so that no other code has to guess them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

_ATTRIBUTE = "medkdu_layout"


@dataclass(frozen=True)
class Layout:
    """The parts of one network.

    They are held by name, since a layer may be replaced later, as batch norm is by SyncBatchNorm.

    Attributes:
        width: The number of features that an encoder gives.
        stages: Run in turn, they give the last feature map.
        blocks: The repeating units, which checkpointing runs again and Grad-CAM reads.
        dense_blocks, transitions: A DenseNet's, for which there are faster ways to run.
        has_stem: The first stages are a convolution, batch norm, an activation and pooling, and the features are the
            means of the last maps.
        is_conv_stack: Each stage is a convolution, batch norm and ReLU.
        foreign: The network is somebody else's. Its layers are not patched, and its inner maps are not read.
    """

    width: int = 0
    stages: tuple[str, ...] = ()
    blocks: tuple[str, ...] = ()
    dense_blocks: tuple[str, ...] = ()
    transitions: tuple[str, ...] = ()
    has_stem: bool = False
    is_conv_stack: bool = False
    foreign: bool = False


def declare(network: nn.Module, layout: Layout) -> None:
    setattr(network, _ATTRIBUTE, layout)


def layout_of(network: nn.Module) -> Layout:
    """Return what the network has declared, or an empty layout."""
    return vars(network).get(_ATTRIBUTE, Layout())


def child_names(network: nn.Module, parent: str = "") -> tuple[str, ...]:
    """Return the full names of the layers directly inside `parent`."""
    names = [name for name, _ in network.get_submodule(parent).named_children()]
    return tuple(f"{parent}.{name}" if parent else name for name in names)


def submodules(network: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    return [network.get_submodule(name) for name in names]


def networks_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost parts of `module` that have declared a layout."""
    if _ATTRIBUTE in vars(module):
        yield module
        return
    for child in module.children():
        yield from networks_in(child)


def foreign_networks(module: nn.Module) -> list[nn.Module]:
    return [network for network in networks_in(module) if layout_of(network).foreign]


def stages(encoder: nn.Module) -> list[nn.Module]:
    return submodules(encoder, layout_of(encoder).stages)


def blocks(module: nn.Module) -> list[nn.Module]:
    """Return the repeating units of every network that lies in `module`."""
    return [block for network in networks_in(module) for block in submodules(network, layout_of(network).blocks)]


def own_layers(module: nn.Module, inside_own: bool = False) -> Iterator[nn.Module]:
    """Yield the layers of `module` that medkdu built: its networks, heads and decoders, and nothing foreign."""
    if layout_of(module).foreign:
        return
    package = type(module).__module__.partition(".")[0]
    is_own = _ATTRIBUTE in vars(module) or package == "medkdu" or (inside_own and package in ("torch", "monai"))
    if is_own:
        yield module
    for child in module.children():
        yield from own_layers(child, is_own)


def stage_outputs(encoder: nn.Module, images: Tensor) -> Iterator[Tensor]:
    """Run the encoder, and yield the output of each stage."""
    for stage in stages(encoder):
        images = stage(images)
        yield images
