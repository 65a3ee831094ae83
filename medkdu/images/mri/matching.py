"""Matches rows to scans by the ids in their paths, for a table that has no path column.

The hard part is to tell a person's id from a number that happens to be the same, such as a site's or a session's.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.data.channels import CAT12_PREFIX, as_files, each_file, without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.tables.spelling import person_key
from medkdu.errors import did_you_mean, listing, refuse_rows, with_private
from medkdu.images.mri.volume_files import prefer_usual_formats

_VISIT = re.compile(r"(?:ses|run)-([A-Za-z0-9]+)")
_MOST_HINTS = 100

# A row of `Cohort.samples`, from `itertuples`.
Sample = Any
# Which part of a path holds a word, and where in that part. Either may count from the end.
Place = tuple[int, int]


class IdIndex:
    """The files of one channel, by what their paths could be naming.

    Attributes:
        by_scan_id: Whether the paths hold the table's own id of each scan, as ADNI's do.
        by_participant: False where they hold that id alone.
    """

    def __init__(self, root: Path, files: Iterable[Path], samples: Sequence[Sample]) -> None:
        self._root = root
        self.words = {file: words_in(file.relative_to(root)) for file in files}
        self._files = defaultdict(list)
        for file, words in self.words.items():
            for word in words:
                self._files[word].append(file)
        # A number in a file's name is too often something else to be taken for another session's.
        sessions = {person_key(sample.session) for sample in samples}
        self._sessions = {key for key in sessions if key and not key.isdigit()}

        half = len(samples) / 2
        with_own_id = [sample for sample in samples if _has_own_id(sample)]
        of_both = sum(bool(self._of_scan(sample, self._of_person(sample))) for sample in with_own_id)
        of_id = sum(bool(self._of_scan(sample)) for sample in with_own_id)
        of_person = sum(bool(self._of_person(sample)) for sample in samples)
        self.by_participant = not of_person < half < of_id
        self.by_scan_id = of_both > half or not self.by_participant
        self._usual_places, self._id_shapes = self._where_ids_stand(samples)

    def matches(self, sample: Sample) -> list[Path]:
        """Return the files with a row's participant in their paths, and with no other session or run than its own."""
        files = [file for file in self._candidates(sample) if not self._is_another_persons(file, sample)]
        files = self.agreeing(files, "ses", sample.session)
        files = self.agreeing(files, "run", sample.run.removeprefix("run-"))
        if sample.session:
            # Outside BIDS, a session is a plain word such as V1.
            named = [file for file in files if person_key(sample.session) in self.words[file]]
            other_sessions = self._sessions - {person_key(sample.participant)}
            files = named or [file for file in files if other_sessions.isdisjoint(self.words[file])]
        return prefer_usual_formats(files)

    def agreeing(self, files: list[Path], entity: str, label: str) -> list[Path]:
        """Keep the files whose BIDS `entity`, ses or run, is `label` or is not given."""
        if not label:
            return files
        wanted = f"{entity}:{person_key(label)}"
        return [
            file
            for file in files
            if wanted in self.words[file] or not any(word.startswith(f"{entity}:") for word in self.words[file])
        ]

    def _candidates(self, sample: Sample) -> list[Path]:
        if not self.by_participant:
            return self._of_scan(sample)
        files = self._of_person(sample)
        return self._of_scan(sample, files) if self.by_scan_id else files

    def _of_person(self, sample: Sample) -> list[Path]:
        person = person_key(sample.participant)
        return self._files.get(f"sub:{person}") or self._files.get(person, [])

    def _of_scan(self, sample: Sample, among: list[Path] | None = None) -> list[Path]:
        keys = _scan_keys(sample)
        if among is None:
            return sorted({file for key in keys for file in self._files.get(key, [])})
        return [file for file in among if not keys.isdisjoint(self.words[file])]

    def _id_words(self, file: Path, sample: Sample) -> list[tuple[str, set[Place]]]:
        keys = {person_key(sample.participant)} if self.by_participant else _scan_keys(sample)
        placed = _placed_words(file.relative_to(self._root))
        return [(word, places) for word, places in placed if person_key(word) in keys]

    def _where_ids_stand(self, samples: Sequence[Sample]) -> tuple[set[Place], set[str]]:
        """Return the places at which most rows find their id, and how the ids there are written."""
        rows: Counter[Place] = Counter()
        shapes = defaultdict(set)
        for sample in samples:
            own_places = set()
            for file in self._candidates(sample):
                for word, places in self._id_words(file, sample):
                    own_places |= places
                    for place in places:
                        shapes[place].add(_id_shape(word))
            rows.update(own_places)
        most = max(rows.values(), default=0)
        usual = {place for place, count in rows.items() if count > most / 2}
        return usual, {shape for place in usual for shape in shapes[place]}

    def _is_another_persons(self, file: Path, sample: Sample) -> bool:
        """Return whether the place where ids usually stand holds another id.

        Person 11 is not in 011_S_0777, if the others are found as 101 is in 020_S_0101.
        """
        if f"sub:{person_key(sample.participant)}" in self.words[file]:
            return False
        if any(places & self._usual_places for _, places in self._id_words(file, sample)):
            return False
        placed = _placed_words(file.relative_to(self._root))
        return any(places & self._usual_places and _id_shape(word) in self._id_shapes for word, places in placed)


def words_in(path: Path) -> set[str]:
    """Return what a path could be naming. BIDS labels are marked, so that session 1 is never taken for subject 1."""
    labels = re.findall(r"(sub|ses|run)-([A-Za-z0-9]+)", path.as_posix())
    marked = {f"{entity}:{person_key(label)}" for entity, label in labels}
    return marked | {person_key(word) for word, _ in _placed_words(path)}


def _placed_words(path: Path) -> Iterator[tuple[str, set[Place]]]:
    """Yield each word of a path that could be an id, with its places."""
    parts = _VISIT.sub("", path.as_posix()).split("/")
    for depth, part in enumerate(parts):
        # An id may hold separators itself, so every run of neighbouring pieces counts.
        pieces = re.split(r"([_.-])", CAT12_PREFIX.sub("", part))
        for start in range(0, len(pieces), 2):
            for end in range(start + 1, len(pieces) + 1, 2):
                levels = (depth, depth - len(parts))
                positions = (start, end - len(pieces) - 1)
                yield "".join(pieces[start:end]), {(level, position) for level in levels for position in positions}


def _has_own_id(sample: Sample) -> bool:
    """Return whether the table gives the scan an id apart from its person's. One with a slash was made by medkdu."""
    return "/" not in sample.id and person_key(sample.id) != person_key(sample.participant)


def _scan_keys(sample: Sample) -> set[str]:
    """Return the spellings of a scan's id. ADNI's older tables write 45108 for the file I45108."""
    key = person_key(sample.id.partition("/")[0])
    return {key, f"i{key}"}


def _id_shape(word: str) -> str:
    """Return a word with each number as #, so that ids of one scheme are equal."""
    return re.sub(r"\d+", "#", word.casefold())


def match_by_id(cohort: Cohort, found: dict[str, list[Path]]) -> Cohort:
    """Give each row its file of each channel. A row with several sessions or runs becomes several.

    `found` holds each channel's files, or under "" those of a recipe whose channels have no files of their own.
    """
    root = cohort.data.folder
    section = cohort.section
    samples = list(cohort.samples.itertuples())
    indexes = {channel: IdIndex(root, files, samples) for channel, files in found.items()}
    if not all(index.by_participant for index in indexes.values()):
        cohort = cohort.warn("The paths do not name the subjects, so each row's scan was found by its id alone.")
    cohort = cohort.sifted(lambda rest: _at_each_visit(rest, indexes))
    if len(indexes) > 1:
        cohort = cohort.sifted(lambda rest: _at_each_channel(rest, indexes))

    used = {file for path, _ in cohort.sources() for file in each_file(path)}
    every = {file for files in found.values() for file in files}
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
        if len({_VISIT.sub("", str(file)) for file in files}) != 1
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


def _one_row_a_file(cohort: Cohort, matches: list[list[Path]]) -> Cohort:
    """Repeat each row for each of its files, with the session and run added to its id."""
    counts = np.array([len(files) for files in matches])
    paths = [file for files in matches for file in files]
    if (counts == 1).all():
        return cohort.at(paths)
    cohort = cohort.take(np.repeat(np.arange(len(matches)), counts)).at(paths)
    is_one_of_several = np.repeat(counts > 1, counts)
    ids = []
    places = []
    for sample, several in zip(cohort.samples.itertuples(), is_one_of_several, strict=True):
        labels = [match[0] for match in _VISIT.finditer(str(sample.path.relative_to(cohort.data.folder)))]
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
    """Return the label of a BIDS `entity`, ses or run, in a file's path, or nothing."""
    match = re.search(rf"{entity}-([A-Za-z0-9]+)", file.relative_to(root).as_posix())
    return person_key(match[1]) if match else ""


def _not_one_file(
    cohort: Cohort, sample: Sample, channel: str, files: list[Path], spare_names: Sequence[str] = ()
) -> tuple[list[str], str]:
    """Return the problem of a row that matches no file or several, for `refuse_rows`."""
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
    """Refuse a file that breaks a naming scheme which nine files in ten follow.

    A row whose own scan is absent may have found another contrast, or its number inside another person's name.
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
    name = CAT12_PREFIX.sub("", _VISIT.sub("", without_extension(file.name).casefold()))
    name = re.sub(r"_mpr_n\d_", "_", name)  # OASIS says there how many scans it averaged
    if not own_id.search(name):
        folders = [_VISIT.sub("", folder.name.casefold()) for folder in file.parents]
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
