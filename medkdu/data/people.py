"""Tells from a column, an id or a path which person a scan is of."""

import re
from dataclasses import replace
from os.path import commonprefix

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.tables.headers import NAMES_PEOPLE, header_key, is_sex
from medkdu.data.tables.spelling import is_missing, map_cells, meaning_key
from medkdu.errors import listing, with_private

# These may as well head a clotting time, a household's size or a plant's family.
_ALSO_MEASUREMENTS = {"pt", "pat", "sub", "family", "household"}

# Endings that say which visit of a person it is: OAS1_0001_MR2, sub-01_ses-2, OAS30001_MR_d0129, P01_retest.
VISIT = re.compile(
    r"(.*\d.*?)[_. -](?:(?:ses|session|visit|scan|run|wave|time|tp|fu|mri?|v|t|m)[_-]?\d{1,2}|ses-\w+|mr_d\d+"
    r"|rescan|retest|repeat|baseline|bl|fu|follow[_-]?up|pre|post)",
    re.IGNORECASE,
)


# P12a, and a second copy of a file.
LETTER = r"[_. -]?[a-z]| ?\(\d\)"
LETTERED = re.compile(rf"(.*?\d)(?:{LETTER})", re.IGNORECASE)

# BIDS's label, patient007 unless that is a file's whole name, and the start of NIH's 00000013_005.png.
_PERSON_IN_PATH = re.compile(
    r"(?<![A-Za-z0-9])(sub-[A-Za-z0-9]+|(?i:subj(?:ect)?|pat(?:ient)?|participant|person|mrn)[-_ ]?\d+(?=[-_ /])"
    r"|\d{8}(?<!19\d{6})(?<!20\d{6})(?=_\d{3}\.\w+$))"
)
MOST_IN_A_SMALL_SET = 6


def could_be_ids(header: str, column: pd.Series) -> bool:
    """Return whether a column that is headed as people's or families' ids are holds such ids."""
    values = pd.Series(column.dropna().unique(), dtype=object)
    if values.str.fullmatch(r"-?\d*\.\d+").any():
        return False
    if header_key(header) in _ALSO_MEASUREMENTS:
        return len(values) >= max(10, len(column) / 5) and bool(values.str.contains(r"\d").all())
    return len(values) > 2 or len(values) >= column.count() / 3


def column_of_people(cells: pd.DataFrame) -> str | None:
    """Return a column such as `mrn` or `sub_id`, which names every row's person under a header that is not usual."""
    for name in cells:
        if NAMES_PEOPLE.fullmatch(header_key(name)) and could_be_ids(name, cells[name]):
            is_complete = not map_cells(cells[name], is_missing).any()
            if is_complete and (ids_in(cells[name]) == cells[name]).all():
                return name
    return None


def ids_in(column: pd.Series) -> pd.Series:
    """Return a column of ids with NaN for what stands in for none, such as `unrelated`, or a 0 that many share."""
    counts = column.value_counts()
    values = counts.index.to_series().astype(str)
    has_digit = values.str.contains(r"\d")
    is_word = ~has_digit if has_digit.mean() >= 0.5 else values.str.fullmatch(r"(?i)anon\w*|unknown|none")
    is_code = values.str.fullmatch(r"0+|-\d+|9{2,}")
    most = max(counts[~is_word & ~is_code], default=0)
    return column.mask(column.isin(values[(is_word | (is_code & (counts > most))) & (counts > 1)]))


def person_in_path(path: str) -> str:
    """Return the person whom a path from the root plainly names, or nothing."""
    match = _PERSON_IN_PATH.search(path)
    return match[1] if match else ""


def own_paths(cohort: Cohort) -> pd.Series:
    """Return each row's file without the folders that all share, or nothing where a file holds many scans."""
    paths = cohort.samples["path"].map(lambda path: str(path).replace("\\", "/"))
    shared = commonprefix(paths.tolist()).rfind("/") + 1  # noqa: RUF071
    return paths.str[shared:].mask(paths.duplicated(keep=False), "")


def people_in_paths(cohort: Cohort) -> pd.Series:
    """Return the person whom each row's path names, or NaN. A column of subjects is believed instead."""
    if cohort.names_subjects or cohort.family_column == "none":
        return pd.Series(None, cohort.samples.index, dtype=object)
    named = own_paths(cohort).map(person_in_path).str.casefold()
    classes = cohort.cells["label"].astype(str).str.casefold() if "label" in cohort.cells else ""  # as sub-solid is
    return named.mask((named == "") | (named == classes))


def with_participants_from_paths(cohort: Cohort) -> Cohort:
    """Let the leak audit know pictures by the person whom their paths name, where no column does."""
    participants = people_in_paths(cohort).fillna(cohort.samples["participant"])
    return replace(cohort, samples=cohort.samples.assign(participant=participants))


def stems(ids: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    """Return the pattern's group for each id that fits it, and any other id whole."""
    return map_cells(ids, lambda name: match[1] if (match := pattern.fullmatch(name)) else name)


def sexes_of(cohort: Cohort) -> pd.Series | None:
    """Return each row's sex in one spelling, or None if no column gives it."""
    name = next(filter(is_sex, cohort.cells), None)
    return None if name is None else map_cells(cohort.cells[name], meaning_key)


def with_rescans_as_one(cohort: Cohort) -> Cohort:
    """Make one subject of ids that differ only by a visit. S1_M01 to S1_M12 are a site's men, and no one's visits."""
    subjects = cohort.samples["subject"]
    people = stems(subjects, VISIT)
    if not 1 < subjects.groupby(people).nunique().max() <= MOST_IN_A_SMALL_SET:
        return cohort
    sexes = sexes_of(cohort)
    if sexes is not None and sexes.groupby(people).nunique().max() > 1:
        return cohort
    note = joining_note(cohort, people, "ids that differ only by a visit")
    return replace(cohort, samples=cohort.samples.assign(subject=people)).warn(note)


def joining_note(cohort: Cohort, joined: pd.Series, evidence: str) -> str:
    """Say which subjects have become one, where `joined` is each row's new subject."""
    pairs = pd.DataFrame({"old": cohort.samples["subject"], "new": joined}).drop_duplicates("old")
    repeated = pairs[pairs.duplicated("new", keep=False)]
    examples = repeated[repeated["new"].isin(repeated["new"].unique()[:5])]
    return with_private(
        f"By {evidence}, {len(repeated)} ids belong to {repeated['new'].nunique()} people or families, and each of "
        f"those is kept in one fold. If they are unrelated, set {cohort.section}.columns.family=none.",
        "For example: " + "; ".join(listing(names, 4) for _, names in examples.groupby("new")["old"]) + ".",
    )
