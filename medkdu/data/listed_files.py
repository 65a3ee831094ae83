"""Finds the file that a table's cell names: by its path, or else by its bare name or stem."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from medkdu.data.channels import without_extension
from medkdu.files import require_fetched

# Files that often share an image's stem: its notes and labels, and the second file of a format that has two.
_BESIDE_AN_IMAGE: tuple[str, ...] = (
    ".txt",
    ".json",
    ".xml",
    ".csv",
    ".tsv",
    ".html",
    ".mat",
    ".bval",
    ".bvec",
    ".md5",
    ".npz",
)
_BESIDE_AN_IMAGE += (".raw", ".raw.gz", ".zraw", ".rec", ".brik", ".brik.gz")


def walk(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """As `os.walk`, in order and without hidden names. It follows links, but descends from no folder twice."""
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        inner[:] = [] if real in seen else sorted(name for name in inner if not name.startswith((".", "__")))
        seen.add(real)
        yield folder, inner, sorted(name for name in names if not name.startswith("."))


def require_all_fetched(root: Path) -> None:
    """Where no image is found, the cause may be that none was downloaded."""
    for folder, _, names in walk(root):
        for name in names:
            require_fetched(Path(folder, name))


def listed_path(root: Path, listed: str) -> Path:
    return root / os.path.expanduser(listed.replace("\\", "/"))  # noqa: PTH111, since Path's raises for ~name


def is_there(path: Path) -> bool:
    """A link counts even if it leads nowhere, since the reader then says why. Path's own test raises for long names."""
    return os.path.lexists(path)


class FileFinder:
    """Searches the folders under a root, which it walks once, when it is first needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_name: dict[str, list[str]] | None = None

    def candidates(self, names: Sequence[str]) -> list[list[Path]]:
        """Return the files that each cell of a column could name.

        Where most are paths, the rest are not searched for: a file of the same name elsewhere may be a mask.
        """
        paths = [listed_path(self.root, name) for name in names]
        found = [[path] if name and is_there(path) else [] for name, path in zip(names, paths, strict=True)]
        if sum(map(len, found)) >= sum(map(bool, names)) / 2:
            return found
        return [files or self._search(name) for name, files in zip(names, found, strict=True)]

    def _search(self, listed: str) -> list[Path]:
        """Return the files whose paths end in `listed`, with or without their extension."""
        folders, _, name = listed.replace("\\", "/").removeprefix("./").rpartition("/")
        ending = f"/{folders}" if folders else ""
        paths = map(Path, self._index().get(name, ()))
        return [path for path in paths if path.parent.as_posix().endswith(ending)]

    def _index(self) -> dict[str, list[str]]:
        if self._by_name is None:
            self._by_name = defaultdict(list)
            for folder, _, names in walk(self.root):
                headers = {name[:-4] for name in names if name.lower().endswith(".hdr")}
                for name in names:
                    path = f"{folder}/{name}"
                    self._by_name[name].append(path)
                    stem = without_extension(name)
                    is_second_file = name.lower().endswith(".img") and stem in headers
                    if stem != name and not is_second_file and not name.lower().endswith(_BESIDE_AN_IMAGE):
                        self._by_name[stem].append(path)
        return self._by_name
