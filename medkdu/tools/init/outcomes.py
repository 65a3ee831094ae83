"""Guesses what to predict, and which columns hold age and sex."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from medkdu.data.ages import is_age
from medkdu.data.findings import is_no_finding, listed_findings
from medkdu.data.spelling import as_number, header_key, is_sex
from medkdu.data.tables import find_column
from medkdu.data.values import means_control, means_missing, one_word_a_meaning, typed
from medkdu.errors import ProblemsError, listing
from medkdu.tools.init.columns import matching_headers, present_values

# Best first.
_OUTCOMES = (
    r"diagnosis|dx(_group)?",
    r"group|label|class|outcome",
    r"(finding_)?labels|findings?|target|condition|(research|diagnostic)_group|(.*_)?(diagnosis|dx)(_.*)?",
    r"status",
)
_ANOTHER_AGE = re.compile(r"onset|diagnos|death|first|mother|father|parent|maternal|paternal", re.IGNORECASE)
_MOST_FINDINGS = 5
_MOST_NUMERIC_CLASSES = 10


@dataclass
class TargetGuess:
    """The keys of one target, and how often each of its values occurs, unless it looks continuous."""

    column: str
    listed_in: str = ""
    classes: dict[str, list[str]] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)


def guess_targets(cells: pd.DataFrame, has_findings: bool) -> list[TargetGuess]:
    """Take the first column that is named like an outcome, or else the findings, or else age and sex."""
    varying = [name for name in cells if present_values(cells[name]).nunique() > 1]
    outcomes = matching_headers(varying, _OUTCOMES)
    if outcomes:
        column = cells[outcomes[0]]
        return _listed_in(column) or [_described(column)]
    names = _commonest_findings(cells[varying]) if has_findings else []
    return [_described(cells[name]) for name in names or _age_and_sex(varying)]


def guess_covariates(cells: pd.DataFrame, doubts: list[str]) -> list[str] | None:
    """Return the columns of age and sex, or None where medkdu finds them by itself."""
    names = _age_and_sex(list(cells))
    if all(header_key(name) in ("age", "sex", "gender") for name in names):
        return None
    return list(_readable(cells[names], doubts)) or None


def _readable(cells: pd.DataFrame, doubts: list[str]) -> Iterator[str]:
    """A covariate that a recipe names must be right in every row."""
    for name, column in cells.items():
        values = present_values(column)
        try:
            typed(values, {row: str(row) for row in values.index}, "")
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
    counts = one_word_a_meaning(present_values(column)).value_counts().sort_index().to_dict()
    is_numeric = sum(as_number(value) is not None for value in counts) > len(counts) / 2
    if is_numeric and (len(counts) > _MOST_NUMERIC_CLASSES or is_age(column.name)):
        return target

    unrecorded = list(filter(means_missing, counts))
    if len(counts) - len(unrecorded) > 1:
        target.ignore = unrecorded
    target.counts = {value: count for value, count in counts.items() if value not in target.ignore}
    controls = list(filter(means_control, target.counts))
    if 1 < len(controls) < len(target.counts):
        target.classes = {"control": controls} | {value: [] for value in target.counts if value not in controls}
    return target


def _commonest_findings(cells: pd.DataFrame) -> list[str]:
    """A finding's column holds only 1 (present), 0 (absent) and -1 (uncertain)."""
    positives = {}
    for name, column in cells.items():
        numbers = present_values(column).map(as_number)
        if set(numbers) <= {-1, 0, 1}:
            positives[name] = (numbers == 1).sum()
    return sorted(positives, key=lambda name: -positives[name])[:_MOST_FINDINGS]
