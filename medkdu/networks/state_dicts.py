"""State dicts that were written elsewhere.

`read_torch_file` gets one out of a file of torch.save, without unpickling it. `name_like` finds a network's layers in
it by their shapes and order, where they have other names. `load_tensors` loads the network: all of it, or nothing.
"""

import re
import struct
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from medkdu import limits
from medkdu.errors import InputError, listing
from medkdu.pickles import Call, mapping, parse_pickle

_DTYPES = {
    "Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16,
    "Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8,
    "Bool": torch.bool,
}  # fmt: skip
# Where training scripts keep the state dict, beside the optimiser's state and the epoch.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "network", "net")
_TENSOR_MAKERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_parameter")

# Returns the bytes of the storage with this key.
Storages = Callable[[str], bytearray]
# Says whether a saved layer, given as its tensors by their names within it, is the one that is looked for.
LayerTest = Callable[[dict[str, Tensor]], bool]

# Layers that are left out although they lie inside the encoder. What lies beside it needs no such name.
_HEADS = (
    "fc", "_fc", "head", "heads", "classifier", "class_layers.out", "last_linear", "conv_seg", "embedding",
    "hidden_representation", "head_*", "*_head", "projector", "*_projector", "predictor", "decoder", "fc_mu",
    "fc_logvar", "prototypes", "queue", "queue_ptr", "loss", "criterion",
)  # fmt: skip
# Of several copies of the encoder, these patterns in turn keep those that the methods' own code evaluates.
_EVALUATED_COPIES = (
    r"\bencoder\b",
    r"\bbackbone\b",  # lightly and mmselfsup, whatever the method
    r"\bteacher\b",  # DINO
    r"\bonline",  # BYOL
    r"\btarget_encoder\b",  # beside a context_encoder, as in ports of I-JEPA
    r"\b(encoder_q|base_encoder)\b",  # MoCo
    r"^(?!.*(\b|_)(student|momentum|ema|key|target)(\b|_))",
)

_NO_ENCODER = re.compile(r"(\b|_)(decoder?(\.\d+)*\.$|(loss|loss_fn|criterion)\.)")
_HEAD = re.compile("(" + "|".join(re.escape(head).replace(r"\*", r"\w+") for head in _HEADS) + r")(\.|$)")
# MONAI's transformer blocks have had these in some versions, whether or not they used them.
_IDLE_CROSS_ATTENTION = re.compile(r"blocks\.\d+\.(norm_)?cross_attn\.")


@dataclass(frozen=True)
class StateDict:
    """A file's tensors by name.

    Attributes:
        layers: The name of every module of the saved network, also those without tensors, if the file records them.
        key: Where the file keeps it, unless at its top level.
        twins: The file's other keys that hold the same network, such as its moving average.
        config: The text of the training's config, which OpenMMLab's files have.
        renamed: The name in the file of each layer that was found by its order, under its new path.
    """

    tensors: dict[str, Tensor]
    layers: frozenset[str] = frozenset()
    key: str = ""
    twins: tuple[str, ...] = ()
    config: str = ""
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Taken:
    """The part of a file that was loaded.

    Attributes:
        place: Where it lies, such as "teacher.backbone".
        copies: Where the other copies of the encoder lie.
        left_out: The layers and tensors beside it.
    """

    place: str = ""
    copies: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()


def read_torch_file(path: Path, shapes_only: bool = False) -> StateDict:
    """Return the state dict under a usual key, or else all that the file has. `shapes_only` reads no tensor's data."""
    limits.check_archive(path)
    try:
        with path.open("rb") as file:
            is_zipped = file.read(2) == b"PK"
            file.seek(0)
            content, storages = _zipped(file) if is_zipped else _legacy(file)
            return _state_dict_in(content, None if shapes_only else cache(storages))
    except Exception as error:  # whatever a damaged file makes zipfile, struct and torch raise
        raise InputError(
            f"{path}: not a whole PyTorch checkpoint ({error}). Check the path, or download it again."
        ) from error


def _state_dict_in(content: Any, storages: Storages | None) -> StateDict:
    sections = mapping(content)
    key = next((key for key in _STATE_DICT_KEYS if any(map(_is_tensor, mapping(sections.get(key)).values()))), "")
    tensors: dict[str, Tensor] = {}
    layers: set[str] = set()
    for prefix, state in _nested(sections[key] if key else content, "", set()):
        tensors |= {f"{prefix}{name}": _tensor(x, storages) for name, x in mapping(state).items() if _is_tensor(x)}
        layers |= {prefix + name for name in _layer_names(state)}
    twins = []
    if key:
        last = list(tensors)[-1]
        twins = [str(x) for x in sections if x != key and {last, f"module.{last}"} & mapping(sections[x]).keys()]
    meta = mapping(sections.get("meta"))
    config = meta.get("cfg", meta.get("config"))
    return StateDict(tensors, frozenset(layers), key, tuple(twins), config if isinstance(config, str) else "")


def _nested(state: Any, prefix: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a dict and those inside it, each with its path. An optimiser's state is numbered, and so passed over."""
    items = mapping(state)
    if not items or id(state) in visited:
        return
    visited.add(id(state))
    yield prefix, state
    is_state_dict = any("." in str(name) and _is_tensor(value) for name, value in items.items())
    for name, value in items.items():
        if isinstance(name, str) and not is_state_dict:
            yield from _nested(value, f"{prefix}{name}.", visited)


def _layer_names(state: Any) -> frozenset[str]:
    """Return the modules' names, under which `Module.state_dict` notes their versions beside the tensors."""
    attributes = mapping(state.state) if isinstance(state, Call) else {}
    return frozenset(map(str, mapping(attributes.get("_metadata"))))


def _zipped(file: BinaryIO) -> tuple[Any, Storages]:
    """Read the format of torch 1.6 and later: a zip file, with the pickle and a file for each storage."""
    archive = zipfile.ZipFile(file)
    (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    folder = name.removesuffix(".pkl")
    with archive.open(name) as pickled:
        content = parse_pickle(pickled)  # type: ignore[arg-type]
    return content, lambda key: bytearray(archive.read(f"{folder}/{key}"))


def _legacy(file: BinaryIO) -> tuple[Any, Storages]:
    """Read the format before torch 1.6: a preamble of three pickles, the content, the storages' keys, their bytes."""
    *_, content, keys = [parse_pickle(file) for _ in range(5)]
    item_sizes = {stored.args[2]: _dtype(stored).itemsize for stored in _storages(content, set())}
    extents = {}
    for key in keys:
        (length,) = struct.unpack("<Q", file.read(8))
        extents[key] = (file.tell(), length * item_sizes[key])
        file.seek(length * item_sizes[key], 1)
    if file.tell() > file.seek(0, 2):
        raise ValueError("it is cut short")

    def read(key: str) -> bytearray:
        start, size = extents[key]
        file.seek(start)
        return bytearray(file.read(size))

    return content, read


def _storages(value: Any, visited: set[int]) -> Iterator[Call]:
    # A pickled module's class is kept outside the pickle too, and is no storage.
    if isinstance(value, Call) and value.name == "stored" and value.args[:1] == ("storage",):
        yield value
        return
    if not isinstance(value, Call | dict | list | tuple) or id(value) in visited:
        return
    visited.add(id(value))
    parts = list(mapping(value).values())
    if isinstance(value, Call):
        parts += [value.args, value.state]
    elif not isinstance(value, dict):
        parts += value
    for part in parts:
        yield from _storages(part, visited)


def _dtype(stored: Call) -> torch.dtype:
    storage_class = stored.args[1].name.rpartition(".")[2]
    return _DTYPES[storage_class.removesuffix("Storage")]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and value.name.startswith(_TENSOR_MAKERS)


def _tensor(call: Call, storages: Storages | None) -> Tensor:
    if "_rebuild_parameter" in call.name:
        call = call.args[0]
    stored, offset, shape, strides = call.args[:4]
    if storages is None:
        return torch.empty(shape, dtype=_dtype(stored), device="meta")
    data = storages(stored.args[2])
    values = torch.frombuffer(data, dtype=_dtype(stored)) if data else torch.empty(0, dtype=_dtype(stored))
    return values.as_strided(shape, strides, offset)


def is_head(name: str) -> bool:
    return bool(_HEAD.match(name))


def _is_in_a_head(name: str) -> bool:
    return any(map(is_head, name.split(".")))


def name_by_order(state: StateDict, layers: Mapping[str, LayerTest], needs_numbers: bool = False) -> StateDict:
    """Give the names of `layers` to each run of a module's children that passes their tests, in their order.

    Numbered children, as `nn.Sequential` has them, are in the order of their numbers, and others in the file's.
    A module that uses any of the names is left alone, since its other names then mean other layers.
    """
    modules: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in state.tensors.items():
        for child in re.finditer(r"([^.]+)\.", name):
            modules[name[: child.start()]][child[1]][name[child.end() :]] = tensor
    paths: dict[str, str] = {}
    renamed = dict(state.renamed)
    for parent, children in modules.items():
        is_numbered = all(map(str.isdecimal, children))
        if children.keys() & layers.keys() or (needs_numbers and not is_numbered):
            continue
        order = sorted(children, key=int) if is_numbered else [child for child in children if not is_head(child)]
        for start in range(len(order) - len(layers) + 1):
            pairs = list(zip(order[start:], layers, strict=False))
            if all(layers[new](children[old]) for old, new in pairs):
                paths |= {f"{parent}{old}.": f"{parent}{new}." for old, new in pairs}
                renamed |= {parent + new: old for old, new in pairs}
                break

    def rename(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in paths.items() if name.startswith(old)), name)

    tensors = {rename(name): tensor for name, tensor in state.tensors.items()}
    return replace(state, tensors=tensors, layers=frozenset(map(rename, state.layers)), renamed=renamed)


def name_like(network: nn.Module, state: StateDict, *others: StateDict) -> StateDict:
    """Return the naming that fits the network best: one of `others`, the file's own, or that by shapes and order."""
    wanted = network.state_dict()
    state = replace(state, tensors={_densenet_name(name, wanted): x for name, x in state.tensors.items()})
    shapes = {name: found for name, layer in network.named_children() if (found := _shapes(layer.state_dict()))}

    def has_shapes(name: str, tensors: dict[str, Tensor]) -> bool:
        return _shapes(tensors) == shapes[name]

    # A file may have been sorted by name, so only numbers can tell layers of equal shapes apart.
    has_equal_layers = len(set(shapes.values())) < len(shapes)
    by_order = name_by_order(state, {name: partial(has_shapes, name) for name in shapes}, has_equal_layers)
    return max(*others, state, by_order, key=lambda naming: max(_fits(naming.tensors, wanted).values(), default=0))


def _shapes(tensors: Mapping[str, Tensor]) -> frozenset[tuple[str, torch.Size]]:
    return frozenset((name, tensor.shape) for name, tensor in tensors.items() if not _is_counter(name))


def _shape_counts(tensors: Mapping[str, Tensor]) -> Counter[torch.Size]:
    return Counter(shape for _, shape in _shapes(tensors))


def _is_counter(name: str) -> bool:
    """Say whether it is batch norm's count, which older files lack, and which is read only without a momentum."""
    return name.endswith("num_batches_tracked")


def load_tensors(network: nn.Module, state: StateDict, source: str, remedy: str, heads: Collection[str] = ()) -> Taken:
    """Load the network from wherever it lies in `state`, or raise an InputError that ends with `remedy`.

    `heads` are further layers inside it to leave out.
    """
    wanted = network.state_dict()
    tensors = {_densenet_name(name, wanted): tensor for name, tensor in state.tensors.items()}
    prefix, *copies = find_copies(tensors, wanted, source)
    _check_numbers(network, state, prefix, source)
    others = tuple(copy for copy in copies if not prefix.startswith(copy))
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith(others)}
    given = {name.removeprefix(prefix): tensor for name, tensor in rest.items() if name.startswith(prefix)}
    beside = [name for name in rest if not name.startswith(prefix)]
    uses_cross_attention = any(".cross_attn." in name for name in wanted)

    def is_idle(name: str) -> bool:
        return _is_counter(name) or (not uses_cross_attention and bool(_IDLE_CROSS_ATTENTION.match(name)))

    def is_left_out(name: str) -> bool:
        return is_head(name) or is_idle(name) or name.startswith(tuple(f"{head}." for head in heads))

    faults = {
        "missing": [name for name in wanted if name not in given and not is_idle(name)],
        "not in the network": [prefix + name for name in given if name not in wanted and not is_left_out(name)],
        "of another shape": [
            f"{name} is {list(given[name].shape)} and not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    report = [f"{len(names)} {fault} ({listing(names, 3)})" for fault, names in faults.items() if names]
    has_all_shapes = _shape_counts(wanted) <= _shape_counts(tensors)
    if 2 * len(faults["missing"]) > len(_shapes(wanted)) and has_all_shapes:
        report.append("it has all the shapes, but neither their names nor their order say which tensor is which")
    if report:
        raise InputError(f"{source}: its tensors do not fit the encoder: {'; '.join(report)}. {remedy}")
    if before := [name for name in beside if _may_change_the_input(name, tensors[name])]:
        raise InputError(
            f"{source}: {listing(before, 3)} may change the images before the encoder gets them, and would be left "
            "out. Save the encoder alone, and give any normalisation as image.mean and image.std."
        )
    complete = {name: given.get(name, tensor) for name, tensor in wanted.items()}
    if broken := [name for name, tensor in complete.items() if not torch.isfinite(tensor).all()]:
        raise InputError(f"{source}: {listing(broken, 3)} is not finite. Give a checkpoint from before that happened.")
    network.load_state_dict(complete)
    place, *elsewhere = (f"{state.key}.{copy}".strip(".") or "the top level" for copy in (prefix, *copies))
    left_out = dict.fromkeys(_branch(name, prefix) for name in beside)
    return Taken(place, (*elsewhere, *state.twins), tuple(left_out))


def _check_numbers(network: nn.Module, state: StateDict, prefix: str, source: str) -> None:
    """Refuse a Sequential whose numbers show that it had other layers without tensors, such as no max pooling."""
    children = list(network.named_children())
    saved_as = [state.renamed.get(prefix + name, "") for name, _ in children]
    numbers = [(position, int(name)) for position, name in enumerate(saved_as) if name.isdecimal()]
    for (first, number), (second, next_number) in pairwise(numbers):
        between = children[first + 1 : second]
        active = [name for name, layer in between if not isinstance(layer, nn.Identity)]
        if not len(active) <= next_number - number - 1 <= len(between):
            raise InputError(
                f"{source}: it has {next_number - number - 1} layer(s) between {prefix}{number} and "
                f"{prefix}{next_number}, where the encoder has {listing(active) or 'none'}, so the features would be "
                "wrong. Give the network that was trained, as model.encoder=package.module:callable."
            )


def _may_change_the_input(name: str, tensor: Tensor) -> bool:
    """Say whether a tensor beside the encoder has the shape of a normalisation or a mixing of an image's channels."""
    has_few_channels = tensor.ndim > 0 and max(tensor.shape[:2]) <= 4
    acts_on_images = tensor.ndim >= 4 or name.lower().endswith(("mean", "std"))
    return has_few_channels and acts_on_images and not _is_in_a_head(name)


def _densenet_name(name: str, wanted: Collection[str]) -> str:
    """Return the name of a DenseNet's tensor as `wanted` spells it.

    torchvision has `denselayer1.norm1`, its oldest files `denselayer1.norm.1`, and MONAI `denselayer1.layers.norm1`.
    """
    if "denselayer" not in name:
        return name
    inner = "layers." if any("denselayer1.layers." in key for key in wanted) else ""
    return re.sub(r"(denselayer\d+\.)(?:layers\.)?(norm|conv)\.?([12])\.", rf"\1{inner}\2\3.", name)


def _fits(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Counter[str]:
    """Score each prefix, such as "module.encoder.": a point for each wanted name under it, and one for its shape."""
    scores: Counter[str] = Counter()
    for name, tensor in tensors.items():
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
            if name[start:] in wanted and not _is_counter(name):
                scores[name[:start]] += 1 + (tensor.shape == wanted[name[start:]].shape)
    return scores


def find_copies(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: str) -> list[str]:
    """Return the prefixes of the copies of the encoder that a checkpoint holds, with the one to load first."""
    scores = _fits(tensors, wanted)
    best = max(scores.values(), default=0)
    fitting = [prefix for prefix, score in scores.items() if score == best] or [""]
    copies = [prefix for prefix in fitting if not _NO_ENCODER.search(prefix)]
    if not copies:
        raise InputError(f"{source}: what fits best is a decoder or a loss, under {fitting[0]} Give an encoder's file.")
    # If the copy to evaluate is damaged or of another depth, it must be refused, and no other taken for it.
    similar = [
        prefix for prefix, score in scores.items() if 2 * score >= best and not prefix.startswith(tuple(fitting))
    ]
    evaluated = evaluated_copies(copies + [prefix for prefix in similar if not _is_in_a_head(prefix)])
    chosen, *rivals = [prefix for prefix in evaluated if prefix in copies] or evaluated[:1]
    names = [name for name in wanted if not _is_counter(name)]
    is_whole = best == 2 * len(names)
    for rival in rivals:  # one module may have been saved under two names
        if is_whole and not all(tensors[rival + name].equal(tensors[chosen + name]) for name in names):
            raise InputError(
                f"{source}: it holds the encoder several times, under {listing([chosen, *rivals])} Save the one that "
                "you mean by itself, with torch.save(encoder.state_dict(), path)."
            )
    return [chosen, *(copy for copy in copies if copy != chosen)]


def evaluated_copies(prefixes: list[str]) -> list[str]:
    """Return those copies of an encoder that their method would evaluate, as far as their names tell."""
    for pattern in _EVALUATED_COPIES:
        prefixes = [prefix for prefix in prefixes if re.search(pattern, prefix)] or prefixes
    return prefixes


def _branch(name: str, prefix: str) -> str:
    """Return "module.head" for "module.head.0.weight" beside the prefix "module.encoder."."""
    ends = (dot.start() for dot in re.finditer(r"\.", name))
    return next((name[:end] for end in ends if not prefix.startswith(name[: end + 1])), name)
