"""Finds the files whose paths name a row's person, and tells that from a number that happens to be the same."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from medkdu.data.channels import CAT12_PREFIX
from medkdu.data.spelling import person_key
from medkdu.images.mri.formats import preferring_usual

VISIT = re.compile(r"(?:ses|run)-([A-Za-z0-9]+)")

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
        return preferring_usual(files)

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
                        shapes[place].add(_shape(word))
            rows.update(own_places)
        most = max(rows.values(), default=0)
        usual = {place for place, count in rows.items() if count > most / 2}
        return usual, {shape for place in usual for shape in shapes[place]}

    def _is_another_persons(self, file: Path, sample: Sample) -> bool:
        """Person 11 is not in 011_S_0777, if the others are found as 101 is in 020_S_0101."""
        if f"sub:{person_key(sample.participant)}" in self.words[file]:
            return False
        if any(places & self._usual_places for _, places in self._id_words(file, sample)):
            return False
        placed = _placed_words(file.relative_to(self._root))
        return any(places & self._usual_places and _shape(word) in self._id_shapes for word, places in placed)


def _has_own_id(sample: Sample) -> bool:
    """An id with a slash was put together by medkdu."""
    return "/" not in sample.id and person_key(sample.id) != person_key(sample.participant)


def _scan_keys(sample: Sample) -> set[str]:
    """ADNI's older tables write 45108 for the file I45108."""
    key = person_key(sample.id.partition("/")[0])
    return {key, f"i{key}"}


def _shape(word: str) -> str:
    return re.sub(r"\d+", "#", word.casefold())


def words_in(path: Path) -> set[str]:
    """Return what a path could be naming. BIDS labels are marked, so that session 1 is never taken for subject 1."""
    labels = re.findall(r"(sub|ses|run)-([A-Za-z0-9]+)", path.as_posix())
    marked = {f"{entity}:{person_key(label)}" for entity, label in labels}
    return marked | {person_key(word) for word, _ in _placed_words(path)}


def _placed_words(path: Path) -> Iterator[tuple[str, set[Place]]]:
    parts = VISIT.sub("", path.as_posix()).split("/")
    for depth, part in enumerate(parts):
        # An id may hold separators itself, so every run of neighbouring pieces counts.
        pieces = re.split(r"([_.-])", CAT12_PREFIX.sub("", part))
        for start in range(0, len(pieces), 2):
            for end in range(start + 1, len(pieces) + 1, 2):
                levels = (depth, depth - len(parts))
                positions = (start, end - len(pieces) - 1)
                yield "".join(pieces[start:end]), {(level, position) for level in levels for position in positions}
