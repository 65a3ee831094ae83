"""Finds the rows that are one person or family under several ids, so that no fold parts them.

Each clue gives the rows keys, and rows that share a key are joined. A column that is headed as people's or families'
ids is believed. Any other clue must be borne out by the cohort, since its keys may as well be sites or classes.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from medkdu.data import people
from medkdu.data.channels import without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.tables import headers
from medkdu.data.tables.headers import find_column, header_key, is_age, is_sex, need_column, words_of
from medkdu.data.tables.spelling import map_cells, person_key

# These number the visits of a person, or the members of a family.
_MEMBER = re.compile(
    rf"(.*?\d)(?:{people.LETTER}|[_. -](?:19|20)\d\d-?\d\d-?\d\d|v\d{{1,2}}|[_. -](?:left|right|o[ds]|twin[_-]?\w"
    r"|\d{1,2}(?:m|mo|y|yr|t|st|nd|rd|th)|(?:y|yr|year|month|follow[_-]?up|rescan|slice|view)[_-]?\d{1,3}))",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(.*?\d)[_. -]\d{1,2}")
_VISIT_IN_FRONT = re.compile(r"(?:ses|visit|wave|tp|v)[_-]?\d{1,2}[_. -](.*\d.*)", re.IGNORECASE)
# A file's name up to its first word with a digit, and up to its second.
_STARTS = [re.compile(rf"((?:\D*\d[^\W_]*(?![^\W_])){{{count}}}).*") for count in (1, 2)]
_RELATIVE = re.compile(r"twin|sibling|mother|father|parent")

# What is numbered, and is no person.
_THINGS = (
    "icd|dx|diagnosis|drug|zip|postal|site|centre|center|scanner|device|rater|reader|operator|doctor|physician|protocol"
    "|batch|part|fold|shard|chunk|images|visit|session|run|wave|slice|label|class|category|species|first|given|last"
)
_NO_PERSON = re.compile(
    rf"(?:.*[\W_])?(?:(?:{_THINGS}|hospital)[\W_]?\d+|n\d{{8}})"  # the last is ImageNet's class
    r"|(?:.*\D)?(?:199\d|20[0-2]\d)(?:[-_]?[01]\d(?:[-_]?[0-3]\d)?)?",
    re.IGNORECASE,
)
_CODE = re.compile(r"(?=.*[a-z])(?=.*\d\d)[a-z\d_-]+|\d{6,}", re.IGNORECASE)
_MEASUREMENT = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?")
_DATE = re.compile(r"(19|20)\d\d-?[01]\d-?[0-3]\d.*|\d\d?-?[a-z]{3}-?\d{2,4}", re.IGNORECASE)
_FEWEST_PEOPLE = 5
_FEWEST_LARGE_SETS = 10
_FEWEST_NUMBERED = 20
_FEWEST_DIGITS = 6
# Among unrelated people half of the pairs differ in sex, and among one person's rows only typing errors do.
_MOST_MIXED = 0.15
_LEAST_SHARE_OF_FILES = 0.05


class _Clue(NamedTuple):
    """A sign that some rows belong together: those that share a key.

    Attributes:
        keys: NaN for a row of which it says nothing.
        is_family: Whether rows with one key are still several people.
        names_others: Whether a key may be another row's id.
        across_studies: Whether one key in two studies is the same.
    """

    evidence: str
    keys: pd.Series
    is_family: bool
    names_others: bool = False
    across_studies: bool = False


def with_families_as_one(cohort: Cohort, targets: Sequence[str]) -> Cohort:
    """Give all rows of a person or family one subject, which is the first of their ids.

    `Cohort.people` still tells a family's members apart. Rows are never joined by the classes of one of `targets`.
    """
    if cohort.family_column == "none" or (cohort.dataset and not cohort.family_column):
        return cohort
    found = [*_named_columns(cohort), *_other_columns(cohort, targets), *_endings(cohort, targets), *_alike_ids(cohort)]
    if not cohort.names_subjects:
        found += _paths(cohort, targets)
    subjects = cohort.samples["subject"]
    clues = [clue for clue in found if _joined(cohort, [clue]).nunique() < subjects.nunique()]
    if not clues:
        return cohort
    joined = _joined(cohort, clues)
    persons = _joined(cohort, [clue for clue in clues if not clue.is_family])
    evidence = " and ".join(dict.fromkeys(clue.evidence for clue in clues))
    if any(clue.evidence != _by_column(find_column(cohort.cells, cohort.family_column or "")) for clue in clues):
        cohort = cohort.warn(people.joining_note(cohort, joined, evidence))
    return replace(cohort, samples=cohort.samples.assign(subject=joined, person=persons), joined_by=evidence)


def related_to(cohort: Cohort, other: Cohort) -> list[str]:
    """Return the ids of those rows whose person or family is in the other cohort too, under another id."""
    if "none" in (cohort.family_column, other.family_column) or cohort.dataset:
        return []

    def telling(cells: pd.DataFrame) -> pd.DataFrame:
        stated = header_key(cohort.family_column or "")
        names = [name for name in cells if is_sex(name) or _is_named(name) or header_key(name) == stated]
        return cells[names].rename(columns=header_key)

    parts = [
        part.samples.assign(subject=f"{at} " + part.samples["subject"], named=people.people_in_paths(part))
        for at, part in enumerate((cohort, other))
    ]
    samples = pd.concat(parts, ignore_index=True)
    cells = pd.concat([telling(cohort.cells), telling(other.cells)], ignore_index=True)
    both = replace(cohort, samples=samples, cells=cells)
    joined = _joined(both, [*_named_columns(both), *_endings(both, ()), _Clue("", samples["named"], False)])
    return cohort.ids[joined[: len(cohort)].isin(joined[len(cohort) :])].tolist()


def _joined(cohort: Cohort, clues: Iterable[_Clue]) -> pd.Series:
    """Return for each row the first of all the subjects that the clues lead to from its own."""
    samples = cohort.samples
    own, names = pd.factorize(samples["subject"], sort=True)
    starts, ends, count = [own], [own], len(names)
    for clue in clues:
        pairs = pd.DataFrame({"row": own, "study": samples["study"], "key": clue.keys}).dropna()
        if clue.names_others:
            ids = pd.DataFrame({"row": own, "study": samples["study"], "key": samples["participant"]})
            pairs = pd.concat([pairs, ids[ids["key"].isin(pairs["key"])]])
        keys = pairs.groupby(["key"] if clue.across_studies else ["study", "key"]).ngroup().to_numpy()
        starts.append(pairs["row"].to_numpy())
        ends.append(count + keys)
        count += keys.max(initial=-1) + 1
    edges = np.concatenate(starts), np.concatenate(ends)
    sets = connected_components(coo_array((np.ones(len(edges[0])), edges), shape=(count, count)), directed=False)[1]
    first = pd.Series(own).groupby(sets[own]).transform("min")
    return pd.Series(names[first], samples.index, dtype=object)


def _by_column(name: str | None) -> str:
    return f'the column "{name}"'


def _is_named(header: str) -> bool:
    return any(pattern.fullmatch(header_key(header)) for pattern in (headers.NAMES_PEOPLE, headers.NAMES_FAMILIES))


def _free_columns(cohort: Cohort) -> list[str]:
    taken = {header_key(name) for name in (*cohort.roles.values(), cohort.family_column) if name}
    return [name for name in cohort.cells if header_key(name) not in taken]


def _named_columns(cohort: Cohort) -> Iterator[_Clue]:
    if cohort.family_column:
        stated = need_column(cohort.cells, cohort.family_column, cohort.source, f"{cohort.section}.columns.family")
        yield _Clue(_by_column(stated), people.ids_in(cohort.cells[stated]), is_family=True)
    for name in filter(_is_named, _free_columns(cohort)):
        keys = people.ids_in(cohort.cells[name])
        # A number within the family, such as a twin's 1 or 2, is shared by far too many.
        if people.could_be_ids(name, keys) and not (_set_sizes(cohort, keys) > _most_in_a_set(cohort)).any():
            is_family = not headers.NAMES_PEOPLE.fullmatch(header_key(name))
            are_others = bool(_RELATIVE.search(header_key(name))) and _are_other_rows(cohort, keys)
            yield _Clue(_by_column(name), keys, is_family, are_others)


def _are_other_rows(cohort: Cohort, keys: pd.Series) -> bool:
    """Return whether a column of relatives holds the ids of other rows.

    Twin pairs 1 to 50 among people 1 to 100 are a numbering of their own, which a sibling's id is not.
    """
    is_number = keys.dropna().str.isdecimal().all()
    return not is_number or bool((_set_sizes(cohort, keys) == 1).mean() > 0.5)


def _other_columns(cohort: Cohort, targets: Sequence[str]) -> Iterator[_Clue]:
    """Yield the columns that repeat as a person's id would, under a header such as `Hospital No` or `record`."""
    subjects = cohort.samples["subject"]
    count = subjects.nunique()
    names = _free_columns(cohort)
    for name, column in zip(names, cohort.cells[names].to_numpy(object).T, strict=True):
        if _MEASUREMENT.fullmatch(str(column[0])):  # which spares a wide table all that follows
            continue
        values = pd.unique(column[pd.notna(column)])
        if not max(_FEWEST_PEOPLE, count / 5) <= len(values) < count or not isinstance(values[0], str):
            continue
        has_header = headers.looks_like_an_id(name) and people.could_be_ids(name, cohort.cells[name])
        if not (has_header or _are_codes(values)) or _is_named(name) or is_age(name) or find_column(targets, name):
            continue
        if any(re.fullmatch(_THINGS, word) for word in words_of(name)):
            continue
        keys = people.ids_in(cohort.cells[name])
        is_id = has_header and _cannot_be_amounts(name, keys.dropna().unique())
        if keys.groupby(subjects).nunique().max() == 1 and (is_id or _repeat_as_people_do(cohort, keys)):
            yield from _borne_out(cohort, _by_column(name), keys, targets, _FEWEST_LARGE_SETS)


def _cannot_be_amounts(header: str, values: np.ndarray) -> bool:
    """Return whether a column that is headed as ids are cannot hold counts or sizes instead.

    `lesion_number` and `CC_Mid` are headed much as ids are, and hold small whole numbers that repeat.
    """
    if not "".join(values).isdecimal() or words_of(header)[-1] == "id" or header.endswith("ID"):
        return True
    return len(values) >= _FEWEST_NUMBERED and (_are_codes(values) or {len(text) for text in values} == {5})


def _are_codes(values: np.ndarray) -> bool:
    """Return whether the values look like P0012 or 4711093, or number people as 1, 2, 3 or 101, 102, 103 do."""
    if "".join(values).isdecimal() and min(map(len, values)) < _FEWEST_DIGITS:
        numbers = sorted(map(int, values))
        return numbers[0] % 100 == 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return all(map(_CODE.fullmatch, values)) and not any(map(_DATE.fullmatch, values))


def _repeat_as_people_do(cohort: Cohort, keys: pd.Series) -> bool:
    """Return whether a column's values repeat as the ids of people with several rows would.

    Numbers may be volumes or scores, so they must agree in sex, or repeat, far more often than chance has it.
    """
    if _share_mixed(cohort, keys, people.sexes_of(cohort)):
        return False
    values = keys.dropna().unique()
    if not all(text.isdecimal() for text in values):
        return True
    sets = (_set_sizes(cohort, keys) > 1).sum()
    sexes = people.sexes_of(cohort)
    if sexes is not None and (sexes.value_counts(normalize=True) ** 2).sum() ** sets < 1e-4:
        return True
    numbers = np.array(values, float)
    step = np.diff(np.sort(numbers)).min(initial=np.inf).clip(1)
    return bool(sets > 2 and sets > 10 * len(numbers) ** 2 * step / max(np.ptp(numbers), 1))


def _ids(cohort: Cohort) -> pd.Series:
    return cohort.samples["participant" if cohort.names_subjects else "id"]


def _endings(cohort: Cohort, targets: Sequence[str]) -> Iterator[_Clue]:
    ids = _ids(cohort)
    # A column of subjects does not list a person's dozens of slices, unless their sex shows that it does.
    may_be_large = not cohort.names_subjects or people.sexes_of(cohort) is not None
    for pattern in (people.VISIT, _MEMBER, _NUMBERED, _VISIT_IN_FRONT):
        keys = people.stems(ids, pattern)
        if keys.nunique() < ids.nunique() and not _are_random(ids):
            fewest = _FEWEST_LARGE_SETS if may_be_large else len(cohort)
            yield from _borne_out(cohort, "ids that differ only by an ending", keys, targets, fewest)


def _are_random(ids: pd.Series) -> bool:
    """Return whether ids are made up as 5ef59b1a is, so that two of thousands differ only at the end by chance."""
    distinct = pd.Series(ids.unique(), dtype=object)
    shapes = distinct.str.replace(r"\d+[a-z]?$|\d+", "0", regex=True)
    return bool(distinct.str.count(r"\d[A-Za-z]").mean() > 1 and shapes.nunique() > len(distinct) / 4)


def _alike_ids(cohort: Cohort) -> Iterator[_Clue]:
    """Yield sub-007 and 7, and one id in two studies at one site, since `study` may name the visits."""
    samples = cohort.samples
    keys = map_cells(_ids(cohort), person_key)
    if keys.nunique() == samples["subject"].nunique():
        return
    if _share_mixed(cohort, keys, people.sexes_of(cohort)) > _MOST_MIXED:
        return
    yield _Clue("ids that are spelled alike", keys, is_family=False)
    yield _Clue("equal ids in several studies", keys + " " + samples["site"], is_family=True, across_studies=True)


def _paths(cohort: Cohort, targets: Sequence[str]) -> Iterator[_Clue]:
    named = people.people_in_paths(cohort)
    yield from _borne_out(cohort, "the files' paths", named, targets, fewest_large=0)
    paths = people.own_paths(cohort).mask(named.notna(), "")
    if not paths.any():
        return
    parts = paths.str.rpartition("/")
    folders, names = parts[0], map_cells(parts[2], without_extension)
    for evidence, candidates, fewest_large in (
        ("the files' folders", _folders(folders, names), _FEWEST_PEOPLE),
        ("the start of the files' names", _starts(folders, names, _classes(cohort, targets)), _FEWEST_LARGE_SETS),
    ):
        likely = filter(_may_be_people, (keys.where(keys.str.contains(r"\d")) for keys in candidates))
        clues = (clue for keys in likely for clue in _borne_out(cohort, evidence, keys, targets, fewest_large))
        yield from islice(clues, 1)


def _may_be_people(keys: pd.Series) -> bool:
    """Return whether enough files share a key. Among thousands, a few names begin alike by chance."""
    given = keys.dropna()
    if given.duplicated(keep=False).sum() < _LEAST_SHARE_OF_FILES * len(keys):
        return False
    return bool(map_cells(given, lambda key: bool(_NO_PERSON.fullmatch(key))).mean() <= 0.8)


def _folders(folders: pd.Series, names: pd.Series) -> Iterator[pd.Series]:
    """Yield each level's folders. A large archive keeps 3fa81c07.png in the folder 3f, only to spread its files."""
    levels = folders.str.split("/", expand=True).fillna("")
    for _, level in levels.items():
        are_shards = [len(folder) < 4 and name.startswith(folder) for folder, name in zip(level, names, strict=True)]
        if np.mean(are_shards) < 0.9 or not names.str.fullmatch(r"[^\W_]{8,}").all():
            yield level


def _starts(folders: pd.Series, names: pd.Series, classes: list[pd.Series]) -> Iterator[pd.Series]:
    """Yield the ways to cut a person's id from the start of the files' names."""
    # Where each folder numbers its files anew, a start holds only there.
    scope = folders + "/" if names.duplicated().mean() > 0.1 else ""
    for pattern in (*_STARTS, people.LETTERED):
        starts = people.stems(names, pattern)
        rests = pd.Series([name.removeprefix(start) for name, start in zip(names, starts, strict=True)], names.index)
        if any(_stand_for(rests, column) for column in classes):  # 12_cat and 12_dog are two numberings
            continue
        keys = (scope + starts).where(starts.str.contains(r"\d"), "")
        # Two cameras each have an IMG_0001.
        yield keys.mask((names.groupby(keys).transform("nunique") == 1) & keys.duplicated(keep=False), "")


def _classes(cohort: Cohort, targets: Sequence[str]) -> list[pd.Series]:
    return [cohort.cells[name] for target in {*targets, "label"} if (name := find_column(cohort.cells, target))]


def _borne_out(
    cohort: Cohort, evidence: str, keys: pd.Series, targets: Sequence[str], fewest_large: int
) -> Iterator[_Clue]:
    """Yield the clue, unless its keys are more likely sites, classes, or numbers that each site gives out anew.

    Sets of more than a handful count only if there are `fewest_large` sets, each of one sex.
    """
    sizes = _set_sizes(cohort, keys)
    if fewest_large:
        sizes = sizes[sizes <= _most_in_a_set(cohort)]
    shared = sizes[sizes > 1]
    if shared.empty:
        return
    if any(_stand_for(keys, column) for column in (cohort.samples["site"], *_classes(cohort, targets))):
        return
    keys = keys.where(keys.isin(shared.index))
    sexes_differ = _share_mixed(cohort, keys, people.sexes_of(cohort)) > _MOST_MIXED
    are_large = shared[shared > people.MOST_IN_A_SMALL_SET].sum() > shared.sum() / 2
    if are_large and (sexes_differ or len(sizes) < fewest_large):
        return
    if not (sexes_differ and _share_mixed(cohort, keys, cohort.samples["site"]) > 0.5):
        yield _Clue(evidence, keys, is_family=sexes_differ)


def _set_sizes(cohort: Cohort, keys: pd.Series) -> pd.Series:
    return cohort.samples["subject"].groupby(keys).nunique()


def _most_in_a_set(cohort: Cohort) -> float:
    return max(people.MOST_IN_A_SMALL_SET, cohort.samples["subject"].nunique() / 3)


def _share_mixed(cohort: Cohort, keys: pd.Series, column: pd.Series | None) -> float:
    """Return the share of the sets of several subjects that hold several values of the column."""
    is_shared = _set_sizes(cohort, keys) > 1
    if column is None or not is_shared.any():
        return 0.0
    return float((column.groupby(keys).nunique()[is_shared] > 1).mean())


def _stand_for(keys: pd.Series, column: pd.Series) -> bool:
    """Return whether the keys are a column's categories by other names. A measurement has a value for each person."""
    if keys.count() < len(keys) / 2 or not 1 < keys.nunique() <= column.nunique() or is_age(str(column.name)):
        return False
    if pd.Series(column.dropna().unique(), dtype=object).str.fullmatch(r"-?\d*\.\d+").any():
        return False
    pairs = pd.DataFrame({"key": keys, "value": column}).value_counts()
    return bool(pairs.groupby(level="key").max().sum() >= 0.8 * pairs.sum())
