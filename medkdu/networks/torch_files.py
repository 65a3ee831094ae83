"""Reads tensors out of a file written by torch.save, without unpickling it."""

import struct
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from medkdu import limits
from medkdu.errors import InputError
from medkdu.pickles import Call, mapping, read_inert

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


@dataclass(frozen=True)
class StateDict:
    """
    Attributes:
        layers: The name of every module of the saved network, also those without tensors, if the file records them.
        key: Where the file keeps it, unless at its top level.
    """

    tensors: dict[str, Tensor]
    layers: frozenset[str] = frozenset()
    key: str = ""


def read_state_dict(path: Path, prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    tensors = read_torch_file(path).tensors
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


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
    """`Module.state_dict` notes each module's version in an attribute of the OrderedDict."""
    attributes = mapping(state.state) if isinstance(state, Call) else {}
    return frozenset(map(str, mapping(attributes.get("_metadata"))))


def _zipped(file: BinaryIO) -> tuple[Any, Storages]:
    archive = zipfile.ZipFile(file)
    (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    folder = name.removesuffix(".pkl")
    with archive.open(name) as pickled:
        content = read_inert(pickled)  # type: ignore[arg-type]
    return content, lambda key: bytearray(archive.read(f"{folder}/{key}"))


def _legacy(file: BinaryIO) -> tuple[Any, Storages]:
    """Before torch 1.6: three pickles of preamble, the content, the storages' keys, then their lengths and bytes."""
    *_, content, keys = [read_inert(file) for _ in range(5)]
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
