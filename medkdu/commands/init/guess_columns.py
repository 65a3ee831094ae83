"""Guesses from a table which columns say who, where and which file, what to predict, and which hold age and sex."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from medkdu.data.file_search import FileFinder
from medkdu.data.tables.headers import NAMES_PEOPLE, ROLES, find_column, header_key, is_age, is_sex, looks_like_an_id
from medkdu.data.tables.implausible import means_missing
from medkdu.data.tables.numbers import as_number
from medkdu.data.tables.spelling import is_missing, person_key, unify_case, unify_synonyms
from medkdu.data.tables.values import is_no_finding, listed_findings, parse_column
from medkdu.errors import ProblemsError, listing
from medkdu.images.mri.layouts import scans_under
from medkdu.images.mri.matching import words_in

_PLACE = r"(site|hospital|cent(re|er)|institution|clinic)"
# Best first. A header counts if it matches, and its column could hold that role.
_SITE = (rf"((study|scan|imaging)_?)?{_PLACE}_?(name|id|code|no)?", r".*scanner.*", rf"(.*_)?{_PLACE}(_.*)?")
_PATH = (r".*(path|file|image).*", r".*(dicom|img|scan).*")
_SESSION = (r".*(visit|viscode|wave|time_?point|session).*", r".*date.*")
_PATHS_TRIED = 20
_MOST_SCANS_A_SUBJECT = 20

# Best first.
_OUTCOMES = (
    r"diagnosis|dx(_group)?",
    r"group|label|class|outcome",
    r"(finding_)?labels|findings?|target|condition|(research|diagnostic)_group|(.*_)?(diagnosis|dx)(_.*)?",
    r"status",
)
_ANOTHER_AGE = re.compile(r"onset|diagnos|death|first|mother|father|parent|maternal|paternal", re.IGNORECASE)
_MOST_FINDINGS = 5
_FEWEST_IN_A_CLASS = 10
_MOST_NUMERIC_CLASSES = 10


def present_values(column: pd.Series) -> pd.Series:
    """Return the cells that are not missing, in one spelling a value."""
    return unify_case(column[~column.map(is_missing)])


def guess_columns(root: Path, cells: pd.DataFrame, known: dict[str, str]) -> dict[str, list[str]]:
    """Return the columns that may hold each role, best first. `known` are those of a public archive."""
    columns = {role: [find_column(cells, name) or name] for role, name in known.items()}

    def taken(role: str) -> str | None:
        return columns[role][0] if role in columns else find_column(cells, *ROLES[role])

    def offer(role: str, names: Iterable[str]) -> None:
        if names := list(names):
            columns[role] = names

    if not taken("site"):
        offer("site", (name for name in _matching_headers(cells, _SITE) if _could_be_sites(cells[name])))
    if not taken("path"):
        finder = FileFinder(root)
        offer("path", (name for name in _matching_headers(cells, _PATH) if _lists_files(finder, cells[name])))
    if taken("subject") in (None, taken("id")):
        offer(
            "subject",
            (name for name in _matching_headers(cells, [NAMES_PEOPLE.pattern]) if _could_be_people(cells[name])),
        )

    free = cells.drop(columns=[name for name in cells if name in map(taken, ROLES)])
    if not taken("subject") and not taken("id"):
        ids = _id_columns(free, None if taken("path") else root)
        offer("id", (name for name in ids if cells[name].is_unique))
        offer("subject", (name for name in ids if not cells[name].is_unique))

    naming = [name for name in (*map(taken, ("subject", "study", "session")), find_column(cells, "run")) if name]
    if naming and not taken("id") and cells.duplicated(naming).any():
        visits = [name for name in _matching_headers(free, _SESSION) if not cells.duplicated([*naming, name]).any()]
        offer("id", (name for name in free if looks_like_an_id(name) and cells[name].is_unique))
        if not taken("id") and not taken("session"):
            offer("session", visits)
    return columns


def _matching_headers(headers: Collection[str], patterns: Iterable[str]) -> list[str]:
    """Return the headers that fit a pattern, those of an earlier pattern first."""
    names = [name for pattern in patterns for name in headers if re.fullmatch(pattern, header_key(name))]
    return list(dict.fromkeys(names))


def _could_be_sites(column: pd.Series) -> bool:
    values = present_values(column)
    return 2 <= values.nunique() <= len(values) / 3


def _could_be_people(column: pd.Series) -> bool:
    values = present_values(column)
    return values.nunique() > len(values) / _MOST_SCANS_A_SUBJECT + 1


def _lists_files(finder: FileFinder, column: pd.Series) -> bool:
    return any(finder.candidates(list(present_values(column)[:_PATHS_TRIED])))


def _id_columns(cells: pd.DataFrame, root: Path | None) -> list[str]:
    """Return those that are headed as an id is, or whose values name the scans under `root`. The latter come first."""
    words = {word for path in scans_under(root) for word in words_in(path.relative_to(root))} if root else set()
    shares = {}
    for name, column in cells.items():
        values = present_values(column)
        if values.nunique() < max(3, len(cells) / 5):
            continue
        share = values.map(person_key).isin(words).mean()
        # Any column of small numbers, such as the ages, turns up in the paths of numbered scans.
        are_numbers = values.map(as_number).notna().all()
        if looks_like_an_id(name) or (share > 0.5 and (values.is_unique or not are_numbers)):
            shares[name] = (looks_like_an_id(name) and share > 0.5, share)
    return sorted(shares, key=lambda name: shares[name], reverse=True)


@dataclass
class TargetGuess:
    """The keys of one target, and how often each of its values occurs, unless it looks continuous."""

    column: str
    listed_in: str = ""
    classes: dict[str, list[str]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    are_codes: bool = False


def guess_targets(cells: pd.DataFrame, has_findings: bool) -> list[TargetGuess]:
    """Take the first column that is named like an outcome, or else the findings, or else all that could be meant.

    Those are the columns of 0 and 1, such as one called `autism`, and age and sex.
    """
    varying = [name for name in cells if present_values(cells[name]).nunique() > 1]
    outcomes = _matching_headers(varying, _OUTCOMES)
    if outcomes:
        column = cells[outcomes[0]]
        return _listed_in(column) or [_described(column)]
    names = _commonest_findings(cells) if has_findings else []
    if not names:
        flags = [name for name in varying if set(present_values(cells[name]).map(as_number)) == {0, 1}]
        common = [name for name in flags if present_values(cells[name]).value_counts().min() >= _FEWEST_IN_A_CLASS]
        age_and_sex = _age_and_sex(varying)
        for sex in filter(is_sex, age_and_sex):  # a column such as `male` says nothing new
            common = [name for name in common if cells.groupby(sex)[name].nunique().max() > 1]
        names = list(dict.fromkeys([*common[:_MOST_FINDINGS], *age_and_sex]))
    return [_described(cells[name]) for name in names]


def guess_covariates(cells: pd.DataFrame, doubts: list[str]) -> list[str] | None:
    """Return the columns of age and sex, or None where medkdu finds them by itself."""
    names = _age_and_sex(list(cells))
    if all(header_key(name) in ("age", "sex", "gender") for name in names):
        return None
    return list(_readable(cells[names], doubts)) or None


def _readable(cells: pd.DataFrame, doubts: list[str]) -> Iterator[str]:
    """Yield the columns that can be read in every row, as a covariate must. Note each other one in `doubts`."""
    for name, column in cells.items():
        values = present_values(column)
        try:
            parse_column(values, {row: str(row) for row in values.index}, "")
            yield name
        except ProblemsError as error:
            faulty = {values[int(problem.rows[0])] for problem in error.problems}
            doubts.append(
                f'"{name}" is no covariate, since it holds {listing(sorted(faulty), 5)}. Correct that, or list it '
                "under data.missing, and add the column to eval.covariates."
            )


def _age_and_sex(names: list[str]) -> list[str]:
    """Of several ages, such as those at onset and at the scan, take the plain one or that at the scan."""
    ages = [name for name in names if is_age(name) and not _ANOTHER_AGE.search(name)]
    ages.sort(key=lambda name: (header_key(name) != "age", not re.search(r"scan|mri", name, re.I)))
    sex = find_column(names, "sex", "gender") or next(filter(is_sex, names), None)
    return [name for name in names if name in (*ages[:1], sex)]


def _listed_in(column: pd.Series) -> list[TargetGuess]:
    values = present_values(column)
    counts = {name: count for name, count in listed_findings(values).items() if not is_no_finding(name)}
    return [
        TargetGuess(name, str(column.name), counts={"0": len(values) - count, "1": count})
        for name, count in list(counts.items())[:_MOST_FINDINGS]
    ]


def _described(column: pd.Series) -> TargetGuess:
    target = TargetGuess(str(column.name))
    counts = unify_synonyms(present_values(column)).value_counts().sort_index().to_dict()
    is_numeric = sum(as_number(value) is not None for value in counts) > len(counts) / 2
    if is_numeric and (len(counts) > _MOST_NUMERIC_CLASSES or is_age(column.name)):
        return target

    target.counts = {value: count for value, count in counts.items() if not means_missing(value)}
    # A kind would vouch for the classes, so it is written only where numbers would be taken for amounts.
    target.are_codes = all(as_number(value) is not None for value in target.counts)
    return target


def unmentioned_policy(cells: pd.DataFrame) -> str | None:
    """Return `negative` for labels that were read from reports, `ignore` for missing labels, or None if unsure.

    A report seldom says that a finding is absent, so its labeller leaves more cells empty than it gives zeros.
    """
    findings = _findings(cells).values()
    empty = sum(len(cells) - len(numbers) for numbers in findings)
    zeros, uncertain = (sum((numbers == value).sum() for numbers in findings) for value in (0, -1))
    if not empty:
        return None
    has_unlabelled_rows = zeros and len({frozenset(numbers.index) for numbers in findings}) == 1
    is_mostly_unmentioned = len(findings) > 1 and empty > zeros and not has_unlabelled_rows
    is_from_reports = (uncertain and zeros) or is_mostly_unmentioned
    if is_from_reports:
        return "negative"
    return "ignore" if zeros else None


def _findings(cells: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the filled cells of each column that holds only 1 (present), 0 (absent) and -1 (uncertain)."""
    columns = {name: present_values(column).map(as_number) for name, column in cells.items()}
    return {name: numbers for name, numbers in columns.items() if len(numbers) and set(numbers) <= {-1, 0, 1}}


def _commonest_findings(cells: pd.DataFrame) -> list[str]:
    """Return the findings that most rows have. A column of only ones counts too, if its other cells are empty."""
    positives = {name: (numbers == 1).sum() for name, numbers in _findings(cells).items()}
    varying = [name for name, count in positives.items() if 0 < count < len(cells)]
    return sorted(varying, key=lambda name: -positives[name])[:_MOST_FINDINGS]
