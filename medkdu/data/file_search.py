"""Finds a cohort's table, and the file that each of its rows names: by its path, or else by its bare name or stem."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from medkdu.data.channels import as_files, without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.tables.file_formats import SUFFIXES, USUAL_SUFFIXES
from medkdu.errors import InputError, listing, refuse_rows
from medkdu.files import require_fetched
from medkdu.recipe.data_keys import Data

# Files that often share an image's stem: its notes and labels, and the second file of a format that has two.
_NOTES_AND_LABELS = (".txt", ".json", ".xml", ".csv", ".tsv", ".html", ".mat", ".bval", ".bvec", ".md5", ".npz")
_BESIDE_AN_IMAGE = (*_NOTES_AND_LABELS, ".raw", ".raw.gz", ".zraw", ".rec", ".brik", ".brik.gz")
# An archive's table often keeps the extension from before its pictures were converted.
_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".dcm", ".dicom")


def require_folder(section: str, data: Data) -> None:
    if data.folder.is_file():
        raise InputError(f"{data.folder}: this is a file. Set {section}.root to the folder that holds it.")
    if not data.folder.is_dir():
        raise InputError(f"{data.folder}: no such folder. Check {section}.root.")


def list_folder(folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
    """Return a folder's entries with one of the suffixes, in order and without hidden or temporary ones."""
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith((".", "~$", "__MACOSX"))]
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def walk(root: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Walk as `os.walk` does, in order and without hidden names. It follows links, but enters no folder twice."""
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        inner[:] = [] if real in seen else sorted(name for name in inner if not name.startswith((".", "__")))
        seen.add(real)
        yield folder, inner, sorted(name for name in names if not name.startswith("."))


def require_all_fetched(root: Path) -> None:
    """Refuse a folder with files that were not downloaded, which may be why no image was found in it."""
    for folder, _, names in walk(root):
        for name in names:
            require_fetched(Path(folder, name))


def tables_in(folder: Path) -> list[Path]:
    """Return a folder's CSV, TSV and xlsx files. Other tables, often older copies, count where those cannot serve."""
    every = list_folder(folder, SUFFIXES)
    usual = list_folder(folder, USUAL_SUFFIXES)
    serve = any(map(lists_participants, usual)) or not any(map(lists_participants, every))
    return usual if usual and serve else every


def lists_participants(path: Path) -> bool:
    return "participants" in path.stem.lower()


def find_table(section: str, data: Data, found: list[Path]) -> Path:
    """Return the recipe's table, or the one of those `found` in the root that lists the participants."""
    if data.table:
        return data.table
    found = [path for path in found if path not in {join.table for join in data.join}]
    named = list(filter(lists_participants, found)) or found
    named = [path for path in named if without_extension(path.name).lower() == "participants"] or named
    if len(named) != 1:
        cause = f"there are several tables ({listing(path.name for path in named)})" if named else "no table found"
        raise InputError(f"{data.folder}: {cause}. Name the participants table with {section}.table=FILE.")
    return named[0]


def at_listed_paths(cohort: Cohort) -> Cohort:
    """Give each row the file that its path column names."""
    return _at_paths(cohort, {"": cohort.samples["path"]})


def at_channel_paths(cohort: Cohort, columns: Mapping[str, str]) -> Cohort:
    """Give each row a file for each channel. `columns` maps the channels, in order, to the columns that list them."""
    return _at_paths(cohort, {channel: cohort.cells[column].fillna("") for channel, column in columns.items()})


def _at_paths(cohort: Cohort, listed: Mapping[str, Iterable[str]]) -> Cohort:
    root = cohort.data.folder
    finder = FileFinder(root)
    files = []
    problems = []
    for channel, column in listed.items():
        of_channel = f" of the channel {channel}" if channel else ""
        names = list(column)
        candidates = finder.candidates(names)
        for name, paths, where in zip(names, candidates, cohort.samples["where"], strict=True):
            if len(paths) == 1:
                continue
            if not name:
                text = f"the path{of_channel} is empty. Fill it in, or remove the row."
            elif paths:
                text = (
                    f'"{name}"{of_channel} could be {listing(paths, 3)}. Give its whole path, or set '
                    f"{cohort.section}.root to the folder that holds the right ones."
                )
            else:
                remedy = f"Correct the path or {cohort.section}.root, or remove the row."
                text = f"the file {listed_path(root, name)}{of_channel} does not exist. {remedy}"
            problems.append(([where], f"{where}: {text}"))
        files.append(candidates)
        pairs = ((name, paths[0]) for name, paths in zip(names, candidates, strict=True) if paths)
        name, path = next(pairs, ("", root))
        if name.lower().endswith(_PICTURES) and not path.name.endswith(Path(name).suffix):
            note = f"The table lists {Path(name).suffix} files. The {path.suffix} files of the same names are used."
            cohort = cohort.warn(note)
    refuse_rows("Missing files", problems)
    return cohort.at([as_files([paths[0] for paths in sample]) for sample in zip(*files, strict=True)])


def listed_path(root: Path, listed: str) -> Path:
    return root / os.path.expanduser(listed.replace("\\", "/"))  # noqa: PTH111, since Path's raises for ~name


def is_there(path: Path) -> bool:
    """Return whether a path exists.

    A link counts even if it leads nowhere, since the reader then says why. Path's own test raises for long names.
    """
    return os.path.lexists(path)


class FileFinder:
    """Searches the folders under a root, which it walks once, when it is first needed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    def candidates(self, names: Sequence[str]) -> list[list[Path]]:
        """Return the files that each cell of a column could name.

        Where most are paths, the rest are not searched for: a file of the same name elsewhere may be a mask. For
        the same reason, pictures are taken in another format only where no cell names a file as it is written.
        """
        paths = [listed_path(self.root, name) for name in names]
        found = [[path] if name and is_there(path) else [] for name, path in zip(names, paths, strict=True)]
        if sum(map(len, found)) >= sum(map(bool, names)) / 2:
            return found
        found = [files or self._search(name) for name, files in zip(names, found, strict=True)]
        return found if any(found) else list(map(self._in_another_format, names))

    def _in_another_format(self, listed: str) -> list[Path]:
        if not listed.lower().endswith(_PICTURES):
            return []
        return [path for path in self._search(listed.rpartition(".")[0]) if path.suffix.lower() in _PICTURES]

    def _search(self, listed: str) -> list[Path]:
        """Return the files whose paths end in `listed`, with or without their extension."""
        tail = listed.replace("\\", "/").removeprefix("./")
        return list(map(Path, self._by_tail(tail.count("/")).get(tail, ())))

    def _by_tail(self, depth: int) -> dict[str, list[str]]:
        """Return the files under their last `depth` folders and their name, and under the same with their stem."""
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for folder, names in self._folders:
                parts = Path(folder).parts
                start = "".join(f"{part}/" for part in parts[max(0, len(parts) - depth) :])
                headers = {name[:-4] for name in names if name.lower().endswith(".hdr")}
                for name in names:
                    path = f"{folder}/{name}"
                    index[start + name].append(path)
                    stem = without_extension(name)
                    is_second_file = name.lower().endswith(".img") and stem in headers
                    if stem != name and not is_second_file and not name.lower().endswith(_BESIDE_AN_IMAGE):
                        index[start + stem].append(path)
        return self._by_depth[depth]

    @cached_property
    def _folders(self) -> list[tuple[str, list[str]]]:
        return [(folder, names) for folder, _, names in walk(self.root)]
