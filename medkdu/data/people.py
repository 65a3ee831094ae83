"""Tells from a header, an id or a path alone that it names a person or a family."""

import re
from dataclasses import replace
from os.path import commonprefix

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.spelling import header_key, is_missing, is_sex, meaning_key, words_of
from medkdu.data.tables import each
from medkdu.errors import listing, with_private

_ID = r"_?(id|no|nr|num|number|code|key)"
NAMES_PEOPLE = re.compile(
    rf"(sub(j|ject)?|pat(ient)?|pt|participant|person)({_ID}|_?name)?|(.*_)?mrn|(medical_record|nhs){_ID}"
)
NAMES_FAMILIES = re.compile(
    rf"(.*_)?(fam(ily)?|household|pedigree|kindred|sibship|(co_?)?twin(_?pair)?|sibling|mother|father|parent){_ID}"
    r"|fid|family|household|pedigree|twin_?pair"
)
_ID_WORD = re.compile(r".*id|no|nr|num|number|code|name|key|mrn|pseudonym|identifier|individual|proband")
# MRID and PTID end as these do.
_PLAIN_WORD = re.compile(r".*(oid|lipid|fluid|acid|covid|valid|otid|rapid|morbid)")
# These may as well head a clotting time, a household's size or a plant's family.
_ALSO_MEASUREMENTS = {"pt", "pat", "sub", "family", "household"}

# Endings that say which visit of a person it is: OAS1_0001_MR2, sub-01_ses-2, OAS30001_MR_d0129, P01_retest.
VISIT = re.compile(
    r"(.*\d.*?)[_. -](?:(?:ses|session|visit|scan|run|wave|time|tp|fu|mri?|v|t|m)[_-]?\d{1,2}|ses-\w+|mr_d\d+"
    r"|rescan|retest|repeat|baseline|bl|fu|follow[_-]?up|pre|post)",
    re.IGNORECASE,
)
# BIDS's label, patient007 unless that is a file's whole name, and the start of NIH's 00000013_005.png.
_PERSON_IN_PATH = re.compile(
    r"(?<![A-Za-z0-9])(sub-[A-Za-z0-9]+|(?i:subj(?:ect)?|pat(?:ient)?|participant|person|mrn)[-_ ]?\d+(?=[-_ /])"
    r"|\d{8}(?<!19\d{6})(?<!20\d{6})(?=_\d{3}\.\w+$))"
)
MOST_IN_A_SMALL_SET = 6


def looks_like_an_id(header: str) -> bool:
    words = words_of(header)
    if not words or _PLAIN_WORD.fullmatch(words[-1]):
        return False
    return bool(_ID_WORD.fullmatch(words[-1]) or NAMES_PEOPLE.fullmatch(header_key(header)))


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
            is_complete = not each(cells[name], is_missing).any()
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
    return each(ids, lambda name: match[1] if (match := pattern.fullmatch(name)) else name)


def sexes_of(cohort: Cohort) -> pd.Series | None:
    name = next(filter(is_sex, cohort.cells), None)
    return None if name is None else each(cohort.cells[name], meaning_key)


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
