"""How large an input may be. Each limit is far above real use, and is checked before the memory is asked for."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path

from medkdu.errors import InputError

VOXELS = 2**28
PIXELS = 80_000_000
HEADER_BYTES = 2**26
TABLE_BYTES = 2**29
TABLE_CELLS = 50_000_000
YAML_BYTES = 2**20
YAML_DEPTH = 32
YAML_VALUES = 200_000
CANDIDATES = 200
SWEEP_RUNS = 1000
# A compressed file may hold this much whatever its own size, and beyond that INFLATION times its size.
INFLATED_BYTES = 2**27
INFLATION = 100


def check_image(name: object, shape: Sequence[int], most: int) -> None:
    """Refuse an image whose header claims more than `most` values."""
    if math.prod(abs(int(side)) for side in shape) > most:
        raise InputError(
            f"{name}: its header claims {'×'.join(map(str, shape))} values, past the limit of {most:,}. "
            "Export it again, or downsample it."
        )


def most_inflated(path: Path) -> int:
    """Return how many bytes a compressed file may hold."""
    return max(INFLATED_BYTES, INFLATION * path.stat().st_size)


def check_inflated(path: Path, size: int, most: float = math.inf) -> None:
    if size > (most := min(most, most_inflated(path))):
        raise InputError(f"{path}: it inflates past the limit of {most / 2**20:,.0f} MiB. Save it again, uncompressed.")


def check_archive(path: Path, most: float = math.inf) -> None:
    """Refuse a zip file that inflates too far. Its stated sizes are safe to trust, since zipfile reads no more."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_inflated(path, sum(member.file_size for member in archive.infolist()), most)
