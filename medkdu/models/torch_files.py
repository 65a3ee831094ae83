"""Reads tensors out of a file written by torch.save, without unpickling it."""

import struct
import zipfile
from collections.abc import Callable, Iterator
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


def read_state_dict(path: Path, prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, without it, from the file's state_dict or its top level."""
    limits.check_archive(path)
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            content, storage = (_zipped if zipped else _legacy)(file)
            state = mapping(mapping(content).get("state_dict", content))
            return {
                name.removeprefix(prefix): _tensor(value, storage)
                for name, value in state.items()
                if str(name).startswith(prefix)
            }
    except Exception as error:  # whatever a damaged file makes zipfile, struct and torch raise
        raise InputError(
            f"{path}: not a whole PyTorch checkpoint ({error}). Check the path, or download it again."
        ) from error


def _zipped(file: BinaryIO) -> tuple[Any, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(file)
    (name,) = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    with archive.open(name) as pickled:
        return read_inert(pickled), lambda key: archive.read(f"{name.removesuffix('.pkl')}/{key}")  # type: ignore[arg-type]


def _legacy(file: BinaryIO) -> tuple[Any, Callable[[str], bytes]]:
    """Before torch 1.6: three pickles of preamble, the content, the storages' keys, then their bytes."""
    *_, content, keys = [read_inert(file) for _ in range(5)]
    sizes = {stored.args[2]: _dtype(stored).itemsize for stored in _storages(content, set())}
    data = {key: file.read(struct.unpack("<q", file.read(8))[0] * sizes[key]) for key in keys}
    return content, data.__getitem__


def _storages(value: Any, visited: set[int]) -> Iterator[Call]:
    if isinstance(value, Call) and value.name == "stored":
        yield value
    elif isinstance(value, Call | dict | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        inside = [value.args, value.state] if isinstance(value, Call) else [] if isinstance(value, dict) else value
        for part in (*inside, *mapping(value).values()):
            yield from _storages(part, visited)


def _dtype(stored: Call) -> torch.dtype:
    return _DTYPES[stored.args[1].name.rpartition(".")[2].removesuffix("Storage")]


def _tensor(call: Call, storage: Callable[[str], bytes]) -> Tensor:
    if call.name.endswith("_rebuild_parameter"):
        call = call.args[0]
    stored, offset, shape, strides = call.args[:4]
    values = torch.frombuffer(bytearray(storage(stored.args[2])), dtype=_dtype(stored))
    return values.as_strided(shape, strides, offset)
