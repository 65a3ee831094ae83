"""State dicts that were written elsewhere.

`read_torch_file` gets one out of a file of torch.save, without unpickling it. `load_tensors` puts one into a network,
whatever prefix and heads it has: all of it, or nothing.
"""

import re
import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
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
STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "network", "net")
_TENSOR_MAKERS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_parameter")

# Returns the bytes of the storage with this key.
Storages = Callable[[str], bytearray]

# The layers that follow an encoder in training. Their tensors are left out.
HEADS = (
    "fc", "_fc", "head", "heads", "classifier", "class_layers.out", "last_linear", "conv_seg", "embedding",
    "hidden_representation", "head_*", "*_head", "projector", "*_projector", "predictor", "decoder", "fc_mu",
    "fc_logvar", "prototypes", "queue", "queue_ptr", "loss", "criterion",
)  # fmt: skip
# Of several copies of the encoder in one checkpoint, the first of these is the one that its method evaluates.
PREFERRED_COPIES = ("encoder", "backbone", "teacher", "target_encoder", "encoder_q", "base_encoder")

_HEAD = re.compile("(" + "|".join(re.escape(head).replace(r"\*", r"\w+") for head in HEADS) + r")(\.|$)")
# MONAI's transformer blocks have had these in some versions, whether or not they used them.
_IDLE_CROSS_ATTENTION = re.compile(r"blocks\.\d+\.(norm_)?cross_attn\.")


@dataclass(frozen=True)
class StateDict:
    """A file's tensors by name.

    Attributes:
        layers: The name of every module of the saved network, also those without tensors, if the file records them.
        key: Where the file keeps it, unless at its top level.
    """

    tensors: dict[str, Tensor]
    layers: frozenset[str] = frozenset()
    key: str = ""


def read_torch_file(path: Path, shapes_only: bool = False) -> StateDict:
    """Return the state dict at the file's top level, or under a usual key. `shapes_only` gives tensors without data."""
    limits.check_archive(path)
    try:
        with path.open("rb") as file:
            is_zipped = file.read(2) == b"PK"
            file.seek(0)
            content, storages = _zipped(file) if is_zipped else _legacy(file)
            key, state = _state_dict_in(content)
            read = None if shapes_only else cache(storages)
            tensors = {str(name): _tensor(value, read) for name, value in mapping(state).items() if _is_tensor(value)}
            return StateDict(tensors, _layer_names(state), key)
    except Exception as error:  # whatever a damaged file makes zipfile, struct and torch raise
        raise InputError(
            f"{path}: not a whole PyTorch checkpoint ({error}). Check the path, or download it again."
        ) from error


def _state_dict_in(content: Any) -> tuple[str, Any]:
    for key in STATE_DICT_KEYS:
        inner = mapping(content).get(key)
        if any(map(_is_tensor, mapping(inner).values())):
            return key, inner
    return "", content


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


def load_tensors(
    network: nn.Module, tensors: Mapping[str, Tensor], source: str, remedy: str, heads: Collection[str] = ()
) -> None:
    """Load the network from wherever it lies among `tensors`, or raise an InputError that ends with `remedy`.

    `heads` are further layers to leave out.
    """
    wanted = network.state_dict()
    tensors = {_densenet_name(name, wanted): tensor for name, tensor in tensors.items()}
    copies = _prefixes(tensors, wanted)
    prefix = _choose_copy(copies, source)
    given = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    uses_cross_attention = any(".cross_attn." in name for name in wanted)

    def is_idle(name: str) -> bool:
        # Older files lack the count, which only batch norm without a momentum reads.
        is_counter = name.endswith("num_batches_tracked")
        return is_counter or (not uses_cross_attention and bool(_IDLE_CROSS_ATTENTION.match(name)))

    def is_left_out(name: str) -> bool:
        if any(name.startswith(copy) and name.removeprefix(copy) in wanted for copy in copies):
            return True
        rests = [_after_shared_parents(name, copy) for copy in copies]
        return any(is_head(rest) or is_idle(rest) or rest.startswith(tuple(f"{x}." for x in heads)) for rest in rests)

    loaded = {prefix + name for name in wanted}
    faults = {
        "missing": [name for name in wanted if name not in given and not is_idle(name)],
        "not in the network": [name for name in tensors if name not in loaded and not is_left_out(name)],
        "of another shape": [
            f"{name} is {list(given[name].shape)} and not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and given[name].shape != tensor.shape
        ],
    }
    report = [f"{len(names)} {fault} ({listing(names, 3)})" for fault, names in faults.items() if names]
    if report:
        raise InputError(f"{source}: its tensors do not fit the encoder: {'; '.join(report)}. {remedy}")
    complete = {name: given.get(name, tensor) for name, tensor in wanted.items()}
    if broken := [name for name, tensor in complete.items() if not torch.isfinite(tensor).all()]:
        raise InputError(f"{source}: {listing(broken, 3)} is not finite. Give a checkpoint from before that happened.")
    network.load_state_dict(complete)


def _densenet_name(name: str, wanted: Collection[str]) -> str:
    """Return the name of a DenseNet's tensor as `wanted` spells it.

    torchvision has `denselayer1.norm1`, its oldest files `denselayer1.norm.1`, and MONAI `denselayer1.layers.norm1`.
    """
    if "denselayer" not in name:
        return name
    inner = "layers." if any("denselayer1.layers." in key for key in wanted) else ""
    return re.sub(r"(denselayer\d+\.)(?:layers\.)?(norm|conv)\.?([12])\.", rf"\1{inner}\2\3.", name)


def _prefixes(tensors: Collection[str], wanted: Collection[str]) -> list[str]:
    """Return the prefixes, such as "module.encoder.", under which the most of the wanted names lie."""
    counts: Counter[str] = Counter()
    for name in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count == most] or [""]


def _choose_copy(prefixes: list[str], source: str) -> str:
    """Return the prefix of the one to load, among the copies of the encoder that a checkpoint holds."""
    if len(prefixes) == 1:
        return prefixes[0]
    for preferred in PREFERRED_COPIES:
        named = [prefix for prefix in prefixes if preferred in prefix.split(".")]
        prefixes = named or prefixes
        if len(prefixes) == 1:
            return prefixes[0]
    raise InputError(
        f"{source}: it holds the encoder several times, under {listing(prefixes)}. Save the one that you mean by "
        "itself, with torch.save(encoder.state_dict(), path)."
    )


def _after_shared_parents(name: str, prefix: str) -> str:
    """Return "head.weight" for "module.head.weight" beside the prefix "module.encoder."."""
    for parent in prefix.split(".")[:-1]:
        if not name.startswith(f"{parent}."):
            break
        name = name.removeprefix(f"{parent}.")
    return name
