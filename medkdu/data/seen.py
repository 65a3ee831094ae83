"""Whom an encoder or a model has seen, so that later studies can be audited for leaks.

Within a run that is a `Seen`, which holds names. A saved model keeps `SeenHashes`, which need no cohort's table.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import safetensors.numpy

from medkdu.data.cache import digest, image_digest
from medkdu.data.cohort import Cohort
from medkdu.data.people import LETTERED, VISIT
from medkdu.data.scans import Scans
from medkdu.data.sketches import LENGTH, read_sketches, sketch, sketched_channels
from medkdu.data.tables.spelling import person_key, site_key, value_key

# The site of every scan in a cohort that names none.
NO_SITE = "all"
# Among the labels, it stands for values that the user brought without names.
UNNAMED = "unnamed values"
# The part of a model that was fitted on a cohort.
Role = Literal["encoder", "probes", "calibration"]

# The flags by which a table of `features` or `predict` carries its model's history, row by row.
SEEN = "a training scan"
SEEN_ID = "has a training participant's id"
SEEN_SITE = "from a training site"
SEEN_LABELS = "trained on with its "
HARMONISED = "harmonised by its site's scans"
HARMONISED_WITH = "harmonised with its "

_FLAG_COLUMN = re.compile(r"flag(_[xy])?", re.IGNORECASE)
FEATURE_COLUMN = re.compile(r"feature_\d+(_[xy])?")

NO_IDS = (
    "The model came without its run folder, which alone has the ids. So the leak audit finds copies of its training "
    "scans, and not other scans of the same people."
)

# A near-copy differs from its original in at most so many of the 256 signs,
_MOST_SIGNS_CHANGED = 24
# and in less than half as many as from the image that is this far down the list of the nearest.
_BYSTANDER = 10
_DISTANCES_AT_ONCE = 2**24
# Two people can share fewer values than this by chance.
_VALUES_THAT_IDENTIFY = 10
# As text, the signs of more images would not fit into the header of a file of weights.
_MOST_SIGNS_AS_TEXT = 300_000
_ARRAYS = ("people", "people_by_study", "sites", "images", "signs", "centre")
_FACTS = ("role", "labels", "lacks_sites", "lacks_people")


def _no_hashes() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class SeenCohort:
    """The scans of one training.

    Attributes:
        people, people_by_study: A hash of each person's id, alone and with their study.
        images: A hash of each prepared image.
        signs: 32 bytes for each image and channel: the signs of its sketch, less that channel's row of `centre`.
            A near-copy has nearly the same.
        labels: The columns that the training used.
        lacks_sites: Some scans had no site.
        lacks_people: It is not known whose the images are. File names may stand in for ids.
    """

    role: Role
    people: np.ndarray = field(default_factory=_no_hashes)
    people_by_study: np.ndarray = field(default_factory=_no_hashes)
    sites: np.ndarray = field(default_factory=_no_hashes)
    images: np.ndarray = field(default_factory=_no_hashes)
    signs: np.ndarray = field(default_factory=lambda: np.empty((0, LENGTH // 8), np.uint8))
    centre: np.ndarray = field(default_factory=lambda: np.empty((0, LENGTH), np.float32))
    labels: Sequence[str] = ()
    lacks_sites: bool = False
    lacks_people: bool = False

    @classmethod
    def of_names(cls, role: Role, subjects: Iterable[str], sites: Iterable[str], labels: Iterable[str] = ()) -> Self:
        """Record names alone. Each subject is a participant's id, or `study/participant`."""
        people = [subject.rpartition("/") for subject in subjects]
        named = set(sites) - {"", NO_SITE}
        return cls(
            role,
            people=np.unique(_hashes(person_key(participant) for _, _, participant in people)),
            people_by_study=np.unique(_hashes(_in_study(study, participant) for study, _, participant in people)),
            sites=np.unique(_hashes(map(site_key, named))),
            labels=tuple(sorted(labels)),
            lacks_sites=not named,
        )

    @classmethod
    def of_rows(cls, role: Role, cohort: Cohort, digests: Iterable[str], labels: Iterable[str] = ()) -> Self:
        """Record a cohort's people and sites, and the digests of what its rows hold."""
        samples = cohort.samples
        sites = set(samples["site"])
        return cls(
            role,
            people=np.unique(_hashes(map(person_key, [*samples["participant"], *_stems(samples["participant"])]))),
            people_by_study=np.unique(_hashes(map(_in_study, samples["study"], samples["participant"]))),
            sites=np.unique(_hashes(map(site_key, sites - {"", NO_SITE}))),
            images=np.unique(short_digests(digests)),
            labels=tuple(sorted(labels)),
            lacks_sites=bool(sites & {"", NO_SITE}),
            lacks_people=not cohort.knows_people,
        )

    @classmethod
    def of_scans(cls, role: Role, scans: Scans, labels: Iterable[str] = ()) -> Self:
        """Record the same of some scans, with the signs by which their near-copies are known."""
        centres = []
        signs = []
        for sketches in _sketches(scans, f"Recording {len(scans)} scans for later leak audits"):
            detailed = sketches[sketches.any(axis=1)]  # a plain image has a sketch of zeros
            centres.append(detailed.sum(axis=0) / np.float32(max(len(detailed), 1)))
            signs.append(np.packbits(detailed > centres[-1], axis=1))
        rows = cls.of_rows(role, scans.cohort, scans.digests, labels)
        return replace(rows, signs=np.unique(np.concatenate(signs), axis=0), centre=np.vstack(centres))


@dataclass(frozen=True)
class SeenHashes:
    """Every cohort behind a model, through all the encoders that it started from.

    `gaps` are sentences on what the model has seen and these do not cover.
    """

    cohorts: tuple[SeenCohort, ...] = ()
    gaps: tuple[str, ...] = ()

    def by_the_encoder(self) -> "SeenHashes":
        """Leave out what only the probes or a calibration were fitted on."""
        return SeenHashes(tuple(cohort for cohort in self.cohorts if cohort.role == "encoder"), self.gaps)

    def without_calibration(self) -> "SeenHashes":
        return SeenHashes(tuple(cohort for cohort in self.cohorts if cohort.role != "calibration"), self.gaps)

    def without_ids(self) -> "SeenHashes":
        """Return what may be shared. Anyone could try sub-0001, sub-0002 and so on against the hashes of ids."""
        cohorts = [
            replace(x, people=_no_hashes(), people_by_study=_no_hashes(), lacks_people=True) for x in self.cohorts
        ]
        had_ids = any(len(cohort.people) and not cohort.lacks_people for cohort in self.cohorts)
        return SeenHashes(tuple(cohorts), self.gaps) | SeenHashes(gaps=(NO_IDS,) if had_ids else ())

    def also(self, *cohorts: SeenCohort) -> "SeenHashes":
        return SeenHashes((*self.cohorts, *cohorts), self.gaps)

    def __or__(self, other: "SeenHashes") -> "SeenHashes":
        return SeenHashes((*self.cohorts, *other.cohorts), tuple(dict.fromkeys([*self.gaps, *other.gaps])))

    def __bool__(self) -> bool:
        return bool(self.cohorts or self.gaps)

    @cached_property
    def images(self) -> np.ndarray:
        return self._all("images")

    @property
    def labels(self) -> set[str]:
        return {label for cohort in self.cohorts for label in cohort.labels}

    @property
    def knows_people(self) -> bool:
        return not any(cohort.lacks_people for cohort in self.cohorts)

    def same_people(self, samples: pd.DataFrame) -> np.ndarray:
        """Return a mask of the rows whose `participant` was seen. Only two named studies set equal ids apart."""
        participants = samples["participant"]
        by_study = self._all("people_by_study")
        in_this_study = np.isin(_hashes(map(_in_study, samples["study"], participants)), by_study)
        in_no_study = np.isin(_hashes(_in_study("", participant) for participant in participants), by_study)
        return np.where(samples["study"] == "", self.same_ids(samples), in_this_study | in_no_study)

    def same_ids(self, samples: pd.DataFrame) -> np.ndarray:
        """Return a mask of the rows whose `participant` was seen, in whichever study or with whichever ending."""
        ids = samples["participant"]
        whole, stems = (np.isin(_hashes(map(person_key, names)), self._all("people")) for names in (ids, _stems(ids)))
        return whole | stems

    def same_images(self, digests: np.ndarray) -> np.ndarray:
        return np.isin(short_digests(digests), self.images)

    def near_copies(self, scans: Scans) -> np.ndarray:
        """Return a mask of the scans that are a seen image, rescaled, recompressed or resampled."""
        return self._near_copies(len(scans), _sketches(scans, f"Holding {len(scans)} scans against those trained on"))

    def copies_among(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return a mask of the prepared images that were seen, or are near-copies of one that was."""
        channels = sketched_channels(images[0].shape)
        sketches = (np.array([sketch(image[channel:]) for image in images], np.float32) for channel in channels)
        return np.isin(short_digests(map(image_digest, images)), self.images) | self._near_copies(len(images), sketches)

    def _near_copies(self, count: int, sketches_by_channel: Iterator[np.ndarray]) -> np.ndarray:
        copies = np.zeros(count, bool)
        cohorts = [cohort for cohort in self.cohorts if len(cohort.signs)]
        if not cohorts:
            return copies
        for channel, sketches in enumerate(sketches_by_channel):
            for cohort in cohorts:
                if channel < len(cohort.centre):
                    copies |= _has_near_copy(sketches > cohort.centre[channel], cohort.signs) & sketches.any(axis=1)
        return copies

    def has_site(self, spellings: Sequence[str]) -> bool:
        return bool(np.isin(_hashes(map(site_key, spellings)), self._all("sites")).any())

    def _all(self, name: str) -> np.ndarray:
        return np.unique(np.concatenate([_no_hashes(), *(getattr(cohort, name) for cohort in self.cohorts)]))

    def stored(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Return the tensors and the header that hold these."""
        tensors: dict[str, np.ndarray] = {}
        for number, cohort in enumerate(self.cohorts):
            tensors |= {f"{number}/{name}": getattr(cohort, name) for name in _ARRAYS}
        records = [{name: getattr(cohort, name) for name in _FACTS} for cohort in self.cohorts]
        return tensors, {"cohorts": records, "gaps": self.gaps}

    @classmethod
    def from_stored(cls, tensors: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Self:
        cohorts = []
        for number, record in enumerate(header["cohorts"]):
            arrays: dict[str, Any] = {name: tensors[f"{number}/{name}"] for name in _ARRAYS}
            cohorts.append(SeenCohort(**arrays, **{name: record[name] for name in _FACTS}))
        return cls(tuple(cohorts), tuple(header["gaps"]))

    def as_text(self) -> str:
        """Return the record without ids, for the metadata of weights. A further tensor would not load."""
        shared = self.without_ids()
        cohorts = [replace(cohort, signs=cohort.signs[:_MOST_SIGNS_AS_TEXT]) for cohort in shared.cohorts]
        tensors, header = SeenHashes(tuple(cohorts), shared.gaps).stored()
        return json.dumps(header | {"tensors": base64.b64encode(safetensors.numpy.save(tensors)).decode()})

    @classmethod
    def from_text(cls, text: str) -> Self:
        header = json.loads(text)
        return cls.from_stored(safetensors.numpy.load(base64.b64decode(header["tensors"])), header)


@dataclass(frozen=True)
class Seen:
    """What the model behind some features is known to have been fitted on.

    Attributes:
        labels: Columns' names.
        inherited: Whom the weights that it started from have seen, who are known only as hashes.
    """

    subjects: frozenset[str] = frozenset()
    sites: frozenset[str] = frozenset()
    labels: frozenset[str] = frozenset()
    inherited: SeenHashes = field(default_factory=SeenHashes)

    def also(self, cohort: Cohort, labels: Sequence[str] = ()) -> "Seen":
        """Return this record with a cohort's people and sites, and with the `labels` that were fitted on."""
        sites = frozenset(filter(None, cohort.sites.tolist()))
        # A family goes by its first member's id, and another cohort may hold only the others.
        members = (
            f"{study}/{name}" if study else name for study, name in cohort.samples[["study", "participant"]].to_numpy()
        )
        return self | Seen(frozenset([*cohort.subjects.tolist(), *members]), sites, frozenset(labels))

    def hashed(self) -> SeenHashes:
        if not self.subjects:
            return self.inherited
        return self.inherited.also(SeenCohort.of_names("encoder", self.subjects, self.sites, self.labels))

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            self.subjects | other.subjects,
            self.sites | other.sites,
            self.labels | other.labels,
            self.inherited | other.inherited,
        )


def flags_of(cells: pd.DataFrame) -> pd.Series | None:
    """Return each row's flags, if the table has any. A merge of two tables calls their columns flag_x and flag_y."""
    names = [name for name in cells if _FLAG_COLUMN.fullmatch(name)]
    return cells[names].fillna("").astype(str).agg("; ".join, axis=1) if names else None


def row_digests(features: pd.DataFrame) -> list[str]:
    """Return what stands for each row's image in a study without images, or "" for a row that is too plain."""
    rows = ([str(value) for value in row] for row in features.to_numpy().tolist())
    return [digest(values) if len(set(values)) >= _VALUES_THAT_IDENTIFY else "" for values in rows]


def short_digests(digests: Iterable[str | bytes]) -> np.ndarray:
    return np.array([int(digest[:15], 16) for digest in digests], np.int64)


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return short_digests(hashlib.sha256(text.encode(errors="replace")).hexdigest() for text in texts)


def _stems(ids: Iterable[str]) -> list[str]:
    """Return the ids without the endings that tell one person's scans apart, as in P12b and P12_ses-2."""
    return [match[1] if (match := VISIT.fullmatch(name) or LETTERED.fullmatch(name)) else name for name in ids]


def _in_study(study: str, participant: str) -> str:
    return f"{value_key(study)}/{person_key(participant)}"


def _sketches(scans: Scans, title: str) -> Iterator[np.ndarray]:
    """Yield the sketches of each channel of a volume, or those of whole pictures."""
    for channel in sketched_channels(scans.shape):
        yield read_sketches([scans], np.arange(len(scans)), channel, title).astype(np.float32)


def _has_near_copy(signs: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return a mask of the images that are near-copies of one that was seen.

    `signs` are (n, 256) truths, and `seen` the same for other images, packed into bytes.
    """
    theirs = 2 * np.unpackbits(seen, axis=1).astype(np.float32) - 1
    found = np.zeros(len(signs), bool)
    step = max(1, _DISTANCES_AT_ONCE // len(theirs))
    for start in range(0, len(signs), step):
        ours = 2 * signs[start : start + step].astype(np.float32) - 1
        changed = (LENGTH - ours @ theirs.T) / 2
        for row in np.flatnonzero(changed.min(axis=1) <= _MOST_SIGNS_CHANGED):
            nearest = np.sort(changed[row])[:_BYSTANDER]
            found[start + row] = len(nearest) < _BYSTANDER or nearest[0] < nearest[-1] / 2
    return found
