"""Finds scans in a folder, and each row's scan by the ids in its path, for a table that has no path column."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medkdu.data.channels import CAT12_PREFIX, as_files, each_file, is_named_for, without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.listed_files import require_all_fetched, walk
from medkdu.data.spelling import person_key
from medkdu.errors import InputError, did_you_mean, listing, refuse_rows, with_private
from medkdu.images.dicom import is_dicom, may_be_an_image
from medkdu.images.mri import formats
from medkdu.images.mri.id_index import VISIT, IdIndex, Sample
from medkdu.recipe.sections.data import Data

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
_MOST_HINTS = 100


class Found(NamedTuple):
    """The scans that a recipe takes from its folder.

    Attributes:
        files: Those of each channel, or under "" those of a recipe whose channels have no files of their own.
        kind: Which kind of image was taken, where medkdu chose.
    """

    files: dict[str, list[Path]]
    kind: str = ""
    warnings: tuple[str, ...] = ()


def scans_under(root: Path) -> list[Path]:
    """Return the volumes, and the folders that hold DICOM files."""
    found = []
    for folder, inner, names in walk(root):
        inner[:] = [name for name in inner if not name.startswith("_")]
        paths = [Path(folder, name) for name in names if may_be_an_image(name)]
        files = [path for path in paths if path.name.lower().endswith(formats.SUFFIXES)]
        others = sorted(set(paths) - set(files))
        found += files
        if Path(folder) == root:  # where each can only be a multi-frame file
            found += filter(is_dicom, others)
        elif any(map(is_dicom, others)):
            found.append(Path(folder))
    return sorted(found)


def usual_kind(root: Path, scans: list[Path]) -> tuple[str, list[Path]]:
    for name, pattern in _KINDS.items():
        if chosen := _fitting(pattern, root, scans):
            return name, chosen
    return "", scans


def find_scans(section: str, data: Data, channels: Sequence[str] = ()) -> Found:
    """Find the files by `data.pattern`, or else by their names. `channels` are those with files of their own."""
    root = data.folder
    if data.pattern:
        _check_pattern(section, data.pattern, channels)
        return Found({channel: _by_pattern(root, data.pattern, channel) for channel in channels or [""]})
    every = scans_under(root)
    if channels:
        return Found({channel: _by_name(root, every, channel, channels) for channel in channels})
    kind, files = usual_kind(root, every)
    warning = f"Of the images under {section}.root, {kind} are used. {section}.pattern chooses others."
    return Found({"": files}, kind.replace(" derived", ""), (warning,) if len(files) < len(every) else ())


def _fitting(pattern: str, root: Path, scans: list[Path]) -> list[Path]:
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
    return [path for path in paths if path.name.lower().endswith(formats.SUFFIXES) or path.is_dir() or is_dicom(path)]


def _by_name(root: Path, scans: list[Path], channel: str, channels: Sequence[str]) -> list[Path]:
    named = [path for path in scans if is_named_for(path, channel)]
    for longer in (other for other in channels if len(other) > len(channel)):  # T1_ce also ends in ce
        named = [path for path in named if not is_named_for(path, longer)]
    return next(filter(None, (_fitting(place, root, named) for place in _PLACES)), [])


def matched_by_id(cohort: Cohort, channels: Sequence[str] = ()) -> Cohort:
    """Give each row its file, or one for each of `channels`. A row with several sessions or runs becomes several."""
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
    cohort = replace(cohort, image_kind=found.kind).warn(*found.warnings)
    samples = list(cohort.samples.itertuples())
    indexes = {channel: IdIndex(root, files, samples) for channel, files in found.files.items()}
    if not all(index.by_participant for index in indexes.values()):
        cohort = cohort.warn("The paths do not name the subjects, so each row's scan was found by its id alone.")
    cohort = cohort.sifted(lambda rest: _at_each_visit(rest, indexes))
    if len(indexes) > 1:
        cohort = cohort.sifted(lambda rest: _at_each_channel(rest, indexes))

    used = {file for path, _ in cohort.sources() for file in each_file(path)}
    every = {file for files in found.files.values() for file in files}
    spare = [file.relative_to(root) for file in sorted(every - used)]
    if not spare:
        return cohort
    return cohort.warn(
        with_private(f"{len(spare)} scan(s) under {section}.root are not used.", f"{listing(spare, 5)}.")
    )


def _at_each_visit(cohort: Cohort, indexes: dict[str, IdIndex]) -> Cohort:
    """Give a row the first channel's one file, or make a row for each of its sessions and runs."""
    root = cohort.data.folder
    (channel, index), *others = indexes.items()
    samples = list(cohort.samples.itertuples())
    matches = [index.matches(sample) for sample in samples]
    faults = [
        (sample, files)
        for sample, files in zip(samples, matches, strict=True)
        if len({VISIT.sub("", str(file)) for file in files}) != 1
    ]
    if faults:
        spare = sorted(set(index.words).difference(*matches)) if len(faults) <= _MOST_HINTS else []
        names = [re.split(r"[/_.]", str(file.relative_to(root)))[0] for file in spare]
        names += [file.name.partition(".")[0] for file in spare]
        refuse_rows("Missing files", (_not_one_file(cohort, sample, channel, files, names) for sample, files in faults))
    if not index.by_scan_id:
        _refuse_odd_names(cohort, [files[0] for files in matches])

    # A session that lacks the first channel gets a row too, so that it is reported as one that lacks another is.
    for sample, files in zip(samples, matches, strict=True):
        sessions = {_label(file, root, "ses") for file in files}
        for file in (file for _, other in others for file in other.matches(sample)):
            session = _label(file, root, "ses")
            if session and "" not in sessions and session not in sessions:
                sessions.add(session)
                files.append(file)
    return _one_row_a_file(cohort, matches)


def _at_each_channel(cohort: Cohort, indexes: dict[str, IdIndex]) -> Cohort:
    """Give each row the file of every channel that is of the same session and run as the file that it has."""
    root = cohort.data.folder
    paths: dict[str, list[Path]] = {channel: [] for channel in indexes}
    problems = []
    for sample in cohort.samples.itertuples():
        for channel, index in indexes.items():
            files = index.matches(sample)
            for entity in ("ses", "run"):
                files = index.agreeing(files, entity, _label(sample.path, root, entity))
            if sample.path in files:
                files = [sample.path]
            if len(files) != 1:
                problems.append(_not_one_file(cohort, sample, channel, files))
            paths[channel] += files
    refuse_rows("Missing files", problems)
    for channel, files in paths.items():
        if not indexes[channel].by_scan_id:
            _refuse_odd_names(cohort, files)
    return cohort.at([as_files(files) for files in zip(*paths.values(), strict=True)])


def _label(file: Path, root: Path, entity: str) -> str:
    match = re.search(rf"{entity}-([A-Za-z0-9]+)", file.relative_to(root).as_posix())
    return person_key(match[1]) if match else ""


def _not_one_file(
    cohort: Cohort, sample: Sample, channel: str, files: list[Path], spare_names: Sequence[str] = ()
) -> tuple[list[str], str]:
    root = cohort.data.folder
    of_channel = f" of the channel {channel}" if channel else ""
    if files:
        names = listing((file.relative_to(root) for file in files), 3)
        cause = f"several files{of_channel} ({names}) under {root}."
    else:
        # A name that equals the id, and yet did not match, is a piece of another person's.
        others = [name for name in spare_names if person_key(name) != person_key(sample.id)]
        cause = f"no file{of_channel} under {root}.{did_you_mean(sample.id, others)}"
    column = "a path column for each channel" if channel else "a path column"
    remedy = f"Add {column}, choose files with {cohort.section}.pattern=GLOB, or remove the row."
    return [sample.where], f'{sample.where}: "{sample.id}" matches {cause} {remedy}'


def _refuse_odd_names(cohort: Cohort, files: list[Path]) -> None:
    """A row whose own scan is absent may find another contrast, or its number inside another person's name.

    So where nine files in ten are named to one scheme, a file that is not is refused.
    """
    schemes = [_naming_schemes(file, sample) for file, sample in zip(files, cohort.samples.itertuples(), strict=True)]
    ((usual, count),) = Counter(scheme for fitting in schemes for scheme in fitting).most_common(1)
    if count < 0.9 * len(schemes):
        return
    usual_file = next(file for file, fitting in zip(files, schemes, strict=True) if usual in fitting)
    example = usual_file.relative_to(cohort.data.folder)
    remedy = "If it is the right scan, rename it or add a path column."
    problems = [
        ([where], f"{where}: only {file} matches, and it is not named as {example} and the rest are. {remedy}")
        for where, file, fitting in zip(cohort.samples["where"], files, schemes, strict=True)
        if usual not in fitting
    ]
    refuse_rows("Missing files", problems)


def _naming_schemes(file: Path, sample: Sample) -> list[tuple[str, ...]]:
    """Return the words of a file's name, and of its folder's if only that holds the id.

    There is one reading for each place where the id stands: in `020_S_0020`, either number may be person 20.
    """
    own_id = re.compile(rf"(?<![a-z0-9])0*{re.escape(person_key(sample.participant))}(?![a-z0-9])")
    name = CAT12_PREFIX.sub("", VISIT.sub("", without_extension(file.name).casefold()))
    name = re.sub(r"_mpr_n\d_", "_", name)  # OASIS says there how many scans it averaged
    if not own_id.search(name):
        folders = [VISIT.sub("", folder.name.casefold()) for folder in file.parents]
        name = f"{next(filter(own_id.search, folders), '')}/{name}"
    readings = [f"{name[: match.start()]}ID{name[match.end() :]}" for match in own_id.finditer(name)]
    return [_steady_words(reading, file, sample) for reading in readings or [name]]


def _steady_words(name: str, file: Path, sample: Sample) -> tuple[str, ...]:
    """Return the words of a name without what differs from row to row: visits, sites and numbers."""
    if sample.session:
        name = name.replace(sample.session.casefold(), "")
    words = re.findall(r"ID|[a-z]+\d?|\d+", name)
    if prefix := CAT12_PREFIX.match(file.name):
        words.append(prefix[0])
    return tuple("#" if word.isdigit() else word for word in words if word != sample.site.casefold())


def _one_row_a_file(cohort: Cohort, matches: list[list[Path]]) -> Cohort:
    counts = np.array([len(files) for files in matches])
    paths = [file for files in matches for file in files]
    if (counts == 1).all():
        return cohort.at(paths)
    cohort = cohort.take(np.repeat(np.arange(len(matches)), counts)).at(paths)
    is_one_of_several = np.repeat(counts > 1, counts)
    ids = []
    places = []
    for sample, several in zip(cohort.samples.itertuples(), is_one_of_several, strict=True):
        labels = [match[0] for match in VISIT.finditer(str(sample.path.relative_to(cohort.data.folder)))]
        visit = "/".join(dict.fromkeys(labels))
        ids.append(f"{sample.id}/{visit}" if several else sample.id)
        places.append(f"{sample.where} ({visit})" if several else sample.where)
    note = (
        f"{(counts > 1).sum()} row(s) have several sessions or runs. Each scan is used, as the same subject and with "
        "that row's values. If those change between visits, give each a row, with a session column."
    )
    renamed = cohort.samples.assign(id=ids, where=places)
    cohort = replace(cohort, samples=renamed, left_out=(), rows_left_out=cohort.left_out)
    return cohort.take(cohort.ids.argsort()).warn(note)
