"""Samples whose channels lie in files of their own: which columns list them, and which files belong together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from medkdu.data.tables.headers import find_column
from medkdu.data.tables.spelling import is_missing
from medkdu.errors import InputError, listing
from medkdu.recipe.data_keys import Data, Image

# A sample's file, or one for each channel in the order of image.channels.
Files = Path | tuple[Path, ...]
# The files of one sample, by channel. A channel may have none, or too many.
Group = dict[str, list[Path]]

_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}(\.gz|\.bz2)?$")
# CAT12 puts the tissue straight before the scan's name, as in mwp1sub-01_T1w.nii.
CAT12_PREFIX = re.compile(r"^(s\d*)?m?0?wp[123]")
# Two contrasts of one visit are often acquired differently.
_BIDS_ACQUISITION = re.compile(r"_acq-[A-Za-z0-9]+")


def in_separate_files(data: Data, image: Image) -> bool:
    """Return whether a sample of this recipe has several files."""
    return len(image.channels) > 1 and not data.volumes


def each_file(path: Files) -> tuple[Path, ...]:
    return path if isinstance(path, tuple) else (path,)


def as_files(paths: Sequence[Path]) -> Files:
    return paths[0] if len(paths) == 1 else tuple(paths)


def files_as_text(path: Files) -> str:
    """Return a sample's files as text, for a message or a table's cell."""
    return " + ".join(map(str, each_file(path)))


def without_extension(name: str) -> str:
    return _EXTENSION.sub("", name)


def path_columns(cells: pd.DataFrame, channels: Sequence[str], table: object) -> list[str]:
    """Return the column that lists the files of each channel, or nothing if no channel has one."""
    columns = {channel: _path_column(cells, channel) for channel in channels}
    found = [column for column in columns.values() if column]
    absent = [channel for channel, column in columns.items() if not column]
    if found and absent:
        raise InputError(
            f"{table}: no column lists the files of the channel {listing(absent)}. Call one path_{absent[0]}, or "
            f"check image.channels. The columns are: {listing(cells, 40)}."
        )
    return found


def _path_column(cells: pd.DataFrame, channel: str) -> str | None:
    if column := find_column(cells, f"path_{channel}", f"{channel}_path"):
        return column
    column = find_column(cells, channel)
    if column is None:
        return None
    # Under its bare name a table may as well say whether the scan was made, or give the tissue's volume.
    texts = [text for text in cells[column].dropna() if not is_missing(text)]
    return column if any("/" in text or "\\" in text or _EXTENSION.search(text) for text in texts) else None


def is_named_for(path: Path, channel: str) -> bool:
    """Return whether a file's name ends in the channel's, as in BIDS, or starts with it, as CAT12's maps do."""
    name = without_extension(path.name).casefold()
    if prefix := CAT12_PREFIX.match(name):
        return prefix[0] == channel.casefold()
    return any(match.end() == len(name) for match in _as_word(channel).finditer(name))


def group_files(paths: Sequence[Path], channels: Sequence[str]) -> list[Files | InputError]:
    """Return the samples that some files make up, or what is wrong with each, in the order of their first files.

    Files are paired by their names and never by their order, which a shell's wildcard would decide.
    """
    groups: dict[str, Group] = {}
    entries: list[Group | InputError] = []
    for path in dict.fromkeys(paths):
        channel = _channel_of(path, channels)
        if channel is None:
            entries.append(
                InputError(
                    f"{path}: its name does not say which channel it is ({listing(channels)}). End it as in "
                    f"sub-01_{channels[0]}.nii.gz, or give a table with the columns {_columns_for(channels)}."
                )
            )
            continue
        key = _sample_key(path, channel)
        if key not in groups:
            groups[key] = defaultdict(list)
            entries.append(groups[key])
        groups[key][channel].append(path)
    return [entry if isinstance(entry, InputError) else one_file_each(entry, channels) for entry in entries]


def groups_of(files: Mapping[str, Iterable[Path]]) -> list[Group]:
    """Sort each channel's files into samples. Those of one sample differ only by the channel's name."""
    groups: dict[str, Group] = defaultdict(lambda: defaultdict(list))
    for channel, paths in files.items():
        for path in paths:
            groups[_sample_key(path, channel)][channel].append(path)
    return list(groups.values())


def one_file_each(group: Group, channels: Sequence[str]) -> Files | InputError:
    """Return the files of a sample, or the error of a channel that has none or several."""
    example = next(path for paths in group.values() for path in paths)
    for channel in channels:
        paths = group.get(channel, [])
        if len(paths) != 1:
            cause = f"several files ({listing(paths, 3)})" if paths else "no file"
            return InputError(
                f"{example}: the channel {channel} has {cause}. Give one file for each channel, named alike but for "
                f"the channel's name, or a table with the columns {_columns_for(channels)}."
            )
    return as_files([group[channel][0] for channel in channels])


def _columns_for(channels: Sequence[str]) -> str:
    return listing(f"path_{channel}" for channel in channels)


def _as_word(channel: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9]){re.escape(channel)}(?![A-Za-z0-9])", re.IGNORECASE)


def _channel_of(path: Path, channels: Sequence[str]) -> str | None:
    """Return the only channel that is named by the end of a file's name, by any word of it, or else by a folder."""
    by_ending = [channel for channel in channels if is_named_for(path, channel)]
    if by_ending:
        return max(by_ending, key=len)  # T1_ce also ends in ce
    if CAT12_PREFIX.match(path.name):
        return None
    by_word = [channel for channel in channels if _as_word(channel).search(path.name)]
    folders = {folder.casefold() for folder in path.parent.parts}
    found = by_word or [channel for channel in channels if channel.casefold() in folders]
    return found[0] if len(found) == 1 else None


def _sample_key(path: Path, channel: str) -> str:
    """Return the path with a star in place of the channel's name, which is the same for all files of a sample."""
    folders = ["*" if folder.casefold() == channel.casefold() else folder for folder in path.parent.parts]
    name = _BIDS_ACQUISITION.sub("", without_extension(path.name))
    words = list(_as_word(channel).finditer(name))
    if words:
        name = f"{name[: words[-1].start()]}*{name[words[-1].end() :]}"
    elif name.casefold().startswith(channel.casefold()):
        name = f"*{name[len(channel) :]}"
    return "/".join([*folders, name])
