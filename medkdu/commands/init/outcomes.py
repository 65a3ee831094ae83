"""Guesses what to predict, and which columns hold age and sex."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from medkdu.commands.init.columns import matching_headers, present_values
from medkdu.data.tables.headers import find_column, header_key, is_age, is_sex
from medkdu.data.tables.implausible import means_missing
from medkdu.data.tables.numbers import as_number
from medkdu.data.tables.spelling import unify_synonyms
from medkdu.data.tables.values import is_no_finding, listed_findings, parse_column
from medkdu.errors import ProblemsError, listing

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
    counts: dict[str, int] = field(default_factory=dict)
    are_codes: bool = False


def guess_targets(cells: pd.DataFrame, has_findings: bool) -> list[TargetGuess]:
    """Take the first column that is named like an outcome, or else the findings, or else age and sex."""
    varying = [name for name in cells if present_values(cells[name]).nunique() > 1]
    outcomes = matching_headers(varying, _OUTCOMES)
    if outcomes:
        column = cells[outcomes[0]]
        return _listed_in(column) or [_described(column)]
    names = _commonest_findings(cells) if has_findings else []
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
    """Return `negative` for labels that were read from reports, and None where an empty cell may be a missing label.

    A report seldom says that a finding is absent, so its labeller leaves more cells empty than it gives zeros.
    """
    findings = _findings(cells).values()
    empty = sum(len(cells) - len(numbers) for numbers in findings)
    zeros, uncertain = (sum((numbers == value).sum() for numbers in findings) for value in (0, -1))
    is_from_reports = (uncertain and zeros) or (len(findings) > 1 and empty > zeros)
    return "negative" if empty and is_from_reports else None


def _findings(cells: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the filled cells of each column that holds only 1 (present), 0 (absent) and -1 (uncertain)."""
    columns = {name: present_values(column).map(as_number) for name, column in cells.items()}
    return {name: numbers for name, numbers in columns.items() if len(numbers) and set(numbers) <= {-1, 0, 1}}


def _commonest_findings(cells: pd.DataFrame) -> list[str]:
    """A column that holds only ones is a finding too, if its other cells are empty."""
    positives = {name: (numbers == 1).sum() for name, numbers in _findings(cells).items()}
    varying = [name for name, count in positives.items() if 0 < count < len(cells)]
    return sorted(varying, key=lambda name: -positives[name])[:_MOST_FINDINGS]
