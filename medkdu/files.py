"""Atomic writes, and the versioned JSON, CSV and tensor files that a run is stored in."""

import csv
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from medkdu import limits
from medkdu.errors import DamagedFileError, InputError

FORMAT = 1
PARTIAL = ".partial"

# safetensors refuses metadata of over 100 MB, as ImageNet's ids are. So a long header is stored as a tensor of bytes.
_LONGEST_HEADER = 2**25
_LONG_HEADER = "medkdu.header"

# This encoding fits all bytes. Tried last, it marks a file that is no text, and keeps the decoder from guessing.
_ANY_BYTES = "iso-8859-1"
_DOS_END_OF_FILE = "\x1a"
_LONGEST_POINTER = 1024


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path` once it is whole, unless another process was first."""
    scratch = _scratch_beside(path)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        try:
            scratch.rename(path)
        except OSError:
            if not path.is_dir():
                raise
            if not any(path.iterdir()):  # a link or a mount point, which cannot be replaced
                for part in list(scratch.iterdir()):
                    shutil.move(part, path / part.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def require_new(path: Path, folder: bool) -> None:
    """Refuse an --out that exists, since none is written over. Where a `folder` is wanted, an empty one will do."""
    may_be_filled = folder and path.is_dir() and not any(path.iterdir())
    if path.exists() and not may_be_filled:
        raise InputError(f"{path}: this already exists. Choose another --out.")
    require_writable(path)


def require_writable(path: Path) -> None:
    home = next(parent for parent in path.absolute().parents if parent.exists())
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise InputError(f"{path}: nothing can be written in {home}. Choose another --out.")


def safe_name(text: str) -> str:
    """Return a user's text as one part of a path. Texts that differ stay different."""
    safe = re.sub(r"[^A-Za-z0-9._+-]+|^[.-]+", "_", text)[-40:]
    if safe == text:
        return text
    checksum = zlib.crc32(text.encode(errors="replace"))
    return f"{safe}-{checksum:08x}"


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def read_text(path: Path, most: int = limits.TABLE_BYTES) -> str:
    """Return a user's text file, which may be in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        if path.stat().st_size > most or path.is_char_device():
            raise InputError(f"{path}: the file is past the limit of {most / 2**20:.0f} MiB. Check the path.")
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    return decode_text(path, raw)


def decode_text(path: Path, raw: bytes) -> str:
    from bs4 import UnicodeDammit

    if not raw:
        return ""  # for which UnicodeDammit would log a warning

    # It takes the first encoding that fits. `detect_encoding` names the kind of UTF, also without a byte-order mark.
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252", _ANY_BYTES])
    text = decoded.unicode_markup or ""
    if decoded.original_encoding == _ANY_BYTES or "\0" in text:
        raise InputError(f"{path}: this is not a text file. Check the path, or save the file as UTF-8.")
    return text.rstrip(_DOS_END_OF_FILE)


def require_fetched(path: Path) -> None:
    """Refuse what stands in for a file until it is downloaded: a link that leads nowhere, or a pointer file."""
    annex = "Run `datalad get` or `git annex get` on it."
    try:
        if path.is_symlink() and not path.exists():
            target = path.readlink()
            if "annex/objects" in target.as_posix():
                raise InputError(f"{path}: this is a DataLad or git-annex link, and its file was not fetched. {annex}")
            raise InputError(f"{path}: this is a link to {target}, which does not exist. Fetch or mount that file.")
        is_small = path.is_file() and path.stat().st_size < _LONGEST_POINTER
        start = path.read_bytes() if is_small else b""
    except OSError:  # which its reader will meet too, and name
        return
    if start.startswith(b"/annex/objects/"):
        raise InputError(f"{path}: this is a DataLad or git-annex pointer, and its file was not fetched. {annex}")
    if start.startswith(b"version https://git-lfs."):
        raise InputError(f"{path}: this is a Git LFS pointer, and its file was not fetched. Run `git lfs pull`.")


def open_array(path: Path) -> np.ndarray:
    """Memory-map an .npy file. Nothing is unpickled."""
    require_fetched(path)
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a whole .npy array of numbers ({error}). Copy or save it again.") from error


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=1, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _versioned(path, json.loads(path.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise _damaged(path, error) from error


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    """Write a safetensors file whose metadata holds `header` as JSON."""
    # safetensors copies raw memory, so a strided array would be stored scrambled.
    packed = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    text = json.dumps({"format": FORMAT, **header})
    if len(text) > _LONGEST_HEADER:
        packed[_LONG_HEADER] = np.frombuffer(text.encode(), np.uint8)
        text = json.dumps({"format": FORMAT})
    write_bytes(path, save(packed, metadata={"medkdu": text, "crc32": _checksum(text, packed)}))


def read_tensors(path: Path, mapped: bool = False) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and the header of a file that `write_tensors` wrote.

    With `mapped`, the arrays stay in the file, and take memory only while the system has some to spare.
    """
    try:
        with safe_open(path, framework="pt" if mapped else "numpy") as file:
            metadata = file.metadata() or {}
            tensors = {name: np.asarray(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise _damaged(path, error) from error
    is_ours = "medkdu" in metadata or "crc32" in metadata
    if is_ours and metadata.get("crc32") != _checksum(metadata.get("medkdu", ""), tensors):
        raise _damaged(path, "its checksum differs")
    text = tensors.pop(_LONG_HEADER).tobytes() if _LONG_HEADER in tensors else metadata.get("medkdu", "null")
    header = json.loads(text)
    return tensors, _versioned(path, header)


def is_whole(path: Path) -> bool:
    """Return whether a file of medkdu's own holds what was written. Of a CSV file, only zeroed parts show."""
    try:
        if path.suffix == ".safetensors":
            read_tensors(path, mapped=True)
        elif path.suffix == ".json":
            read_json(path)
        elif path.suffix == ".csv":
            return b"\0" not in path.read_bytes()
    except (OSError, InputError):
        return False
    return True


def _checksum(header: str, tensors: Mapping[str, np.ndarray]) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        value = zlib.crc32(name.encode(), value)
        value = zlib.crc32(tensors[name].reshape(-1).data, value)
    return f"{value:08x}"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], delimiter: str = ",") -> None:
    with atomic(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(map(escape_formula, header))
        writer.writerows(map(escape_formula, row) for row in rows)


def escape_formula(cell: object) -> object:
    """Put an apostrophe before a CSV cell that a spreadsheet would run as a formula."""
    if not isinstance(cell, str) or not cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    is_signed_number = re.fullmatch(r"[+-][\d.]+", cell)
    return cell if is_signed_number else f"'{cell}"


def _versioned(path: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise InputError(f"{path}: this file was not written by medkdu. Check the path.")
    if content["format"] > FORMAT:
        raise InputError(f"{path}: format {content['format']} is from a newer medkdu. Upgrade to open it.")
    return content


def _damaged(path: Path, error: object) -> InputError:
    return DamagedFileError(f"{path}: the file is damaged ({error}). Restore it, or delete it to have it made again.")
