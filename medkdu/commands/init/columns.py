"""Guesses which columns say who, where and which file, where medkdu would not find them by their headers."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from medkdu.data.file_search import FileFinder
from medkdu.data.tables.headers import NAMES_PEOPLE, ROLES, find_column, header_key, looks_like_an_id
from medkdu.data.tables.numbers import as_number
from medkdu.data.tables.spelling import is_missing, person_key, unify_case
from medkdu.images.mri.layouts import scans_under
from medkdu.images.mri.matching import words_in

_PLACE = r"(site|hospital|cent(re|er)|institution|clinic)"
# Best first. A header counts if it matches, and its column could hold that role.
_SITE = (rf"((study|scan|imaging)_?)?{_PLACE}_?(name|id|code|no)?", r".*scanner.*", rf"(.*_)?{_PLACE}(_.*)?")
_PATH = (r".*(path|file|image).*", r".*(dicom|img|scan).*")
_SESSION = (r".*(visit|viscode|wave|time_?point|session).*", r".*date.*")
_PATHS_TRIED = 20
_MOST_SCANS_A_SUBJECT = 20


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
        offer("site", (name for name in matching_headers(cells, _SITE) if _could_be_sites(cells[name])))
    if not taken("path"):
        finder = FileFinder(root)
        offer("path", (name for name in matching_headers(cells, _PATH) if _lists_files(finder, cells[name])))
    if taken("subject") in (None, taken("id")):
        offer(
            "subject",
            (name for name in matching_headers(cells, [NAMES_PEOPLE.pattern]) if _could_be_people(cells[name])),
        )

    free = cells.drop(columns=[name for name in cells if name in map(taken, ROLES)])
    if not taken("subject") and not taken("id"):
        ids = _id_columns(free, None if taken("path") else root)
        offer("id", (name for name in ids if cells[name].is_unique))
        offer("subject", (name for name in ids if not cells[name].is_unique))

    naming = [name for name in (*map(taken, ("subject", "study", "session")), find_column(cells, "run")) if name]
    if naming and not taken("id") and cells.duplicated(naming).any():
        visits = [name for name in matching_headers(free, _SESSION) if not cells.duplicated([*naming, name]).any()]
        offer("id", (name for name in free if looks_like_an_id(name) and cells[name].is_unique))
        if not taken("id") and not taken("session"):
            offer("session", visits)
    return columns


def matching_headers(headers: Collection[str], patterns: Iterable[str]) -> list[str]:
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
