"""Finds a cohort's tables and, for every row, its scan: by path, in a stack, or by id."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

import pandas as pd

from medkdu.data.assemble import assemble, read_whole_table
from medkdu.data.channels import Files, each_file, groups_of, one_file_each, path_columns
from medkdu.data.cohort import Cohort
from medkdu.data.finding import (
    at_channel_paths,
    at_listed_paths,
    find_table,
    lists_participants,
    require_folder,
    tables_in,
    visible,
)
from medkdu.data.untabled import cohort_of_files, goes_without_table
from medkdu.errors import InputError, listing, refuse_rows, with_private
from medkdu.files import open_array
from medkdu.images.mri.dicom_sites import with_sites_from_tags
from medkdu.images.mri.formats import preferring_usual
from medkdu.images.mri.headers import Stated, array_layout
from medkdu.images.mri.matching import find_scans, matched_by_id
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.data import Data


def load_cohort(section: str, config: Config) -> Cohort:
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
        array_layout(array, open_array(array).shape, Stated(data.orientation, data.voxel_mm))
    if data.site_from_dicom:
        cohort = with_sites_from_tags(cohort)
    return replace(cohort, channels=config.image.channels)


def _with_tables(section: str, data: Data, stacks: list[Path], channels: Sequence[str]) -> Cohort:
    tables = [read_whole_table(section, data, path) for path in _find_tables(section, data, stacks)]
    cohort = assemble(section, data, tables)
    columns = [] if data.stack else path_columns(cohort.cells, channels, cohort.source)
    if columns:
        return cohort.sifted(lambda rest: at_channel_paths(rest, dict(zip(channels, columns, strict=True))))
    if data.stack is None and (cohort.samples["path"] != "").any():
        _refuse_several_channels(section, cohort.source, channels)
        return cohort.sifted(at_listed_paths)
    if stacks:
        _refuse_several_channels(section, stacks[0], channels)
        paired = _pair(section, {table.path: table.cells for table in tables}, stacks)
        return replace(cohort, samples=cohort.samples.assign(path=cohort.samples["table"].map(paired)))
    return matched_by_id(cohort, channels)


def _without_table(section: str, data: Data, stacks: list[Path], channels: Sequence[str]) -> Cohort:
    if stacks:
        _refuse_several_channels(section, stacks[0], channels)
        sources = [(stack, item) for stack in stacks for item in range(len(open_array(stack)))]
        return cohort_of_files(section, data, sources)
    found = find_scans(section, data, channels)
    if channels:
        return _from_channel_files(section, data, found.files)
    files = preferring_usual(found.files[""])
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


def _find_stacks(data: Data) -> list[Path]:
    """Return the .npy files that hold samples along their first axis."""
    if data.stack:
        return [data.stack]
    if data.pattern:
        return []
    axes_of_a_sample = 4 if data.volumes else 3
    shapes = {path: open_array(path).shape for path in visible(data.folder, (".npy",))}
    return [path for path, shape in shapes.items() if len(shape) > axes_of_a_sample and shape[0] > 1]


def _find_tables(section: str, data: Data, stacks: list[Path]) -> list[Path]:
    found = tables_in(data.folder)
    if len(stacks) > 1 and found and not data.table:
        return list(filter(lists_participants, found)) or found
    return [find_table(section, data, found)]


def _pair(section: str, cells: dict[Path, pd.DataFrame], stacks: list[Path]) -> dict[Path, Path]:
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
