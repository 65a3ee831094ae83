"""Loads an MRI cohort: finds its tables and, for every row, its scan.

A row's scan is given by a path column, by its place in an .npy stack, or by its id in a file's path (see `matching`).
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from medkdu.data.channels import (
    Files,
    each_file,
    groups_of,
    is_named_for,
    one_file_each,
    path_columns,
)
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import (
    build_cohort,
    cohort_of_files,
    goes_without_table,
    name_sites,
    read_whole_table,
    site_settings,
)
from medkdu.data.file_search import (
    at_channel_paths,
    at_listed_paths,
    find_table,
    list_folder,
    lists_participants,
    require_all_fetched,
    require_folder,
    tables_in,
    walk,
)
from medkdu.errors import InputError, listing, refuse_rows, with_private
from medkdu.files import open_array
from medkdu.images.dicom import is_dicom, may_be_an_image
from medkdu.images.mri import volume_files
from medkdu.images.mri.dicom_series import sites_in_tags
from medkdu.images.mri.matching import match_by_id
from medkdu.images.mri.volume_files import HeaderDefaults, array_layout, prefer_usual_formats
from medkdu.recipe.data_keys import Data
from medkdu.recipe.schema import Config

_RAW_BIDS = r"sub-[^/]+/(ses-[^/]+/)?anat/sub-[^/]*"
# Where a folder holds several kinds of image, the first of these that it has is taken.
_KINDS = {
    "OpenBHB's grey-matter maps": r"[^/]+/derivatives/sub-.*_preproc-cat12vbm_desc-gm_t1w\.npy",
    "CAT12's grey-matter maps (mwp1)": r"(?!derivatives/)(.*/)?mwp1[^/]*",
    "the T1w images": _RAW_BIDS + r"_t1w\.nii(\.gz)?",
    "CAT12's derived grey-matter maps (mwp1)": r".*/mwp1[^/]*",
}
# Likewise, where the files of a channel are taken from.
_PLACES = (_RAW_BIDS, r"(?!derivatives/).*", r".*")


class FoundScans(NamedTuple):
    """The scans that a recipe takes from its folder.

    Attributes:
        files: Those of each channel, or under "" those of a recipe whose channels have no files of their own.
        kind: Which kind of image was taken, where medkdu chose.
    """

    files: dict[str, list[Path]]
    kind: str = ""
    warnings: tuple[str, ...] = ()


def load_cohort(section: str, config: Config) -> Cohort:
    """Return the samples of the recipe's `data` or `pretrain_data` section, each with its files."""
    data: Data = getattr(config, section)
    require_folder(section, data)
    # The channels that have files of their own.
    channels = () if data.volumes else config.image.channels
    stacks = _find_stacks(data)
    if goes_without_table(data, config):
        cohort = _without_table(section, data, stacks, channels)
    else:
        cohort = _with_tables(section, data, stacks, channels)

    arrays = (file for path, _ in cohort.sources() for file in each_file(path) if file.suffix.lower() == ".npy")
    if not (data.orientation and data.voxel_mm) and (array := next(arrays, None)):
        # Asked once here, and not for each of a stack's scans.
        array_layout(array, open_array(array).shape, HeaderDefaults(data.orientation, data.voxel_mm))
    if data.site_from_dicom:
        cohort = _with_sites_from_tags(cohort)
    return replace(cohort, channels=config.image.channels)


def _with_tables(section: str, data: Data, stacks: list[Path], channels: Sequence[str]) -> Cohort:
    tables = [read_whole_table(section, data, path) for path in _find_tables(section, data, stacks)]
    cohort = build_cohort(section, data, tables)
    columns = [] if data.stack else path_columns(cohort.cells, channels, cohort.source)
    if columns:
        return cohort.sifted(lambda rest: at_channel_paths(rest, dict(zip(channels, columns, strict=True))))
    if data.stack is None and (cohort.samples["path"] != "").any():
        _refuse_several_channels(section, cohort.source, channels)
        return cohort.sifted(at_listed_paths)
    if stacks:
        _refuse_several_channels(section, stacks[0], channels)
        paired = _pair_with_stacks(section, {table.path: table.cells for table in tables}, stacks)
        return replace(cohort, samples=cohort.samples.assign(path=cohort.samples["table"].map(paired)))
    return _by_id(cohort, channels)


def _find_tables(section: str, data: Data, stacks: list[Path]) -> list[Path]:
    found = tables_in(data.folder)
    if len(stacks) > 1 and found and not data.table:
        return list(filter(lists_participants, found)) or found
    return [find_table(section, data, found)]


def _by_id(cohort: Cohort, channels: Sequence[str]) -> Cohort:
    """Give each row the scan under the root whose path names it."""
    root = cohort.data.folder
    section = cohort.section
    found = find_scans(section, cohort.data, channels)
    for channel, files in found.files.items():
        if not files:
            require_all_fetched(root)
            column = f"path_{channel}" if channel else "path"
            what = f"scans of the channel {channel}" if channel else "scans"
            raise InputError(
                f"{cohort.source} has no {column} column, and no {what} were found under "
                f"{root / (cohort.data.pattern or '')}. Add that column, or check {section}.root and {section}.pattern."
                + (f" If the channels lie in 4D files, name their volumes with {section}.volumes." if channel else "")
            )
    return match_by_id(replace(cohort, image_kind=found.kind).warn(*found.warnings), found.files)


def _without_table(section: str, data: Data, stacks: list[Path], channels: Sequence[str]) -> Cohort:
    if stacks:
        _refuse_several_channels(section, stacks[0], channels)
        sources = [(stack, item) for stack in stacks for item in range(len(open_array(stack)))]
        return cohort_of_files(section, data, sources)
    found = find_scans(section, data, channels)
    if channels:
        return _from_channel_files(section, data, found.files)
    files = prefer_usual_formats(found.files[""])
    cohort = cohort_of_files(section, data, [(path, -1) for path in files])
    others = sorted(set(found.files[""]) - set(files))
    if others:
        names = listing((path.name for path in others), 3)
        note = f"{len(others)} file(s) of other formats are not used. To use them, list all in a table."
        cohort = cohort.warn(with_private(note, f"{names}."))
    return replace(cohort, image_kind=found.kind).warn(*found.warnings)


def _from_channel_files(section: str, data: Data, files: dict[str, list[Path]]) -> Cohort:
    """Make a sample of each set of files that differ only by the channel's name."""
    for channel, paths in files.items():
        if not paths:
            raise InputError(
                f"{data.folder}: it holds neither a table nor any scans of the channel {channel}. Check "
                f"image.channels and {section}.pattern, or for 4D files name their volumes with {section}.volumes."
            )
    samples = {}
    for group in groups_of(files):
        first_file = next(iter(group.values()))[0]
        samples[first_file] = one_file_each(group, list(files))

    def at_their_files(cohort: Cohort) -> Cohort:
        paths: list[Files] = []
        problems = []
        for first_file, where in cohort.samples[["path", "where"]].to_numpy():
            sample = samples[first_file]
            if isinstance(sample, InputError):
                problems.append(([where], str(sample)))
            else:
                paths.append(sample)
        refuse_rows("Missing files", problems)
        return cohort.at(paths)

    return cohort_of_files(section, data, [(path, -1) for path in samples]).sifted(at_their_files)


def _refuse_several_channels(section: str, source: object, channels: Sequence[str]) -> None:
    if len(channels) > 1:
        raise InputError(
            f"{source}: it gives one file for each sample, and image.channels names {len(channels)}. List their files "
            f"in the columns {listing(f'path_{channel}' for channel in channels)}. Or, if each file holds all "
            f"channels, name its volumes in their order, as in {section}.volumes={','.join(channels)}."
        )


def _with_sites_from_tags(cohort: Cohort) -> Cohort:
    """Return the cohort with sites from DICOM, unless its table gives any or its scans name none."""
    if cohort.samples["site"].any() or cohort.data.columns.site:
        return cohort
    sites, keywords = sites_in_tags([each_file(path)[0] for path, _ in cohort.sources()])
    if not any(sites):
        return cohort
    label = site_settings(cohort.data)[0]
    cohort = replace(cohort, samples=cohort.samples.assign(site=sites)).sifted(lambda rest: name_sites(rest, label))
    return cohort.warn(f"The table gives no site, so the sites were taken from DICOM's {listing(keywords)}.")


def _find_stacks(data: Data) -> list[Path]:
    """Return the .npy files that hold samples along their first axis."""
    if data.stack:
        return [data.stack]
    if data.pattern:
        return []
    axes_of_a_sample = 4 if data.volumes else 3
    shapes = {path: open_array(path).shape for path in list_folder(data.folder, (".npy",))}
    return [path for path, shape in shapes.items() if len(shape) > axes_of_a_sample and shape[0] > 1]


def _pair_with_stacks(section: str, cells: dict[Path, pd.DataFrame], stacks: list[Path]) -> dict[Path, Path]:
    """Return each table's stack: the one whose name starts most like its own."""
    paired: dict[Path, Path] = {}
    for table, rows in cells.items():
        shared = [len(commonprefix([table.name.lower(), stack.name.lower()])) for stack in stacks]  # noqa: RUF071
        stack = stacks[shared.index(max(shared))]
        if shared.count(max(shared)) > 1 or stack in paired.values():
            raise InputError(
                f"{table}: its name does not tell which stack it describes ({listing(path.name for path in stacks)}). "
                f"Start both names alike, or set {section}.table and {section}.stack."
            )
        shape = open_array(stack).shape
        if len(shape) < 4 or shape[0] != len(rows):
            raise InputError(
                f"{table} has {len(rows)} rows, and {stack} has shape {shape}. They are matched row for row, "
                "so use the table that was written with the stack, and leave rows out with a site file."
            )
        paired[table] = stack
    unused = set(stacks) - set(paired.values())
    if len(cells) > 1 and unused:
        raise InputError(f"{listing(sorted(unused))}: no table describes this stack. Add one, or move it away.")
    return paired


def find_scans(section: str, data: Data, channels: Sequence[str] = ()) -> FoundScans:
    """Find the files by `data.pattern`, or else by their names. `channels` are those with files of their own."""
    root = data.folder
    if data.pattern:
        _check_pattern(section, data.pattern, channels)
        return FoundScans({channel: _by_pattern(root, data.pattern, channel) for channel in channels or [""]})
    every = scans_under(root)
    if channels:
        return FoundScans({channel: _by_name(root, every, channel, channels) for channel in channels})
    kind, files = _usual_kind(root, every)
    warning = f"Of the images under {section}.root, {kind} are used. {section}.pattern chooses others."
    return FoundScans({"": files}, kind.replace(" derived", ""), (warning,) if len(files) < len(every) else ())


def scans_under(root: Path) -> list[Path]:
    """Return the volumes, and the folders that hold DICOM files."""
    found = []
    for folder, inner, names in walk(root):
        inner[:] = [name for name in inner if not name.startswith("_")]
        paths = [Path(folder, name) for name in names if may_be_an_image(name)]
        files = [path for path in paths if path.name.lower().endswith(volume_files.SUFFIXES)]
        others = sorted(set(paths) - set(files))
        found += files
        if Path(folder) == root:  # where each can only be a multi-frame file
            found += filter(is_dicom, others)
        elif any(map(is_dicom, others)):
            found.append(Path(folder))
    return sorted(found)


def _usual_kind(root: Path, scans: list[Path]) -> tuple[str, list[Path]]:
    """Return the first of `_KINDS` that is among the scans, and its files."""
    for name, pattern in _KINDS.items():
        if chosen := _matching_regex(pattern, root, scans):
            return name, chosen
    return "", scans


def _by_name(root: Path, scans: list[Path], channel: str, channels: Sequence[str]) -> list[Path]:
    """Return the scans that are named for a channel, from the first of `_PLACES` that has any."""
    named = [path for path in scans if is_named_for(path, channel)]
    for longer in (other for other in channels if len(other) > len(channel)):  # T1_ce also ends in ce
        named = [path for path in named if not is_named_for(path, longer)]
    return next(filter(None, (_matching_regex(place, root, named) for place in _PLACES)), [])


def _matching_regex(pattern: str, root: Path, scans: list[Path]) -> list[Path]:
    return [path for path in scans if re.fullmatch(pattern, path.relative_to(root).as_posix().lower())]


def _check_pattern(section: str, pattern: str, channels: Sequence[str]) -> None:
    if Path(pattern).is_absolute():
        raise InputError(f"{section}.pattern is {pattern}. Give it relative to {section}.root.")
    if len(channels) > 1 and "{channel}" not in pattern:
        raise InputError(
            f"{section}.pattern is {pattern}, which is the same for every channel. Write {{channel}} where a "
            f"channel's name stands, or if the files are 4D, name their volumes with {section}.volumes."
        )
    if not channels and "{channel}" in pattern:
        raise InputError(f"{section}.pattern holds {{channel}}. Set image.channels, and unset {section}.volumes.")


def _by_pattern(root: Path, pattern: str, channel: str) -> list[Path]:
    paths = sorted(root.glob(pattern.replace("{channel}", channel)))
    paths = [path for path in paths if not path.name.startswith(".")]
    return [
        path for path in paths if path.name.lower().endswith(volume_files.SUFFIXES) or path.is_dir() or is_dicom(path)
    ]
