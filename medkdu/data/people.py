"""Looks for one person under several ids, who would otherwise be in training and test at once."""

import re
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from medkdu.data.ages import is_age
from medkdu.data.cohort import Cohort
from medkdu.data.spelling import header_key, is_sex, meaning_key, person_key, words_of
from medkdu.data.tables import each
from medkdu.errors import listing

NAMES_PEOPLE = re.compile(r"(sub(j|ject)?|pat(ient)?|pt|participant|person)_?(id|no|nr|num|number|code|name|key)?|mrn")
_ID_WORDS = {
    "no",
    "nr",
    "num",
    "number",
    "code",
    "name",
    "key",
    "mrn",
    "pseudonym",
    "identifier",
    "individual",
    "proband",
}
# MRID and PTID end as these do.
_PLAIN_WORD = re.compile(r".*(oid|lipid|fluid|acid|covid|valid|otid|rapid|morbid)")
_NO_PEOPLE = {"icd", "dx", "diagnosis", "drug", "zip", "postal", "site", "scanner"}

# Endings that say which visit of a person it is: OAS1_0001_MR2, sub-01_ses-2, OAS30001_MR_d0129, P01_retest.
_VISIT = re.compile(
    r"(.*\d.*?)[_. -](?:(?:ses|session|visit|scan|run|wave|time|tp|fu|mri?|v|t|m)[_-]?\d{1,2}|ses-\w+|mr_d\d+"
    r"|rescan|retest|repeat|baseline|bl|fu|follow[_-]?up|pre|post)",
    re.IGNORECASE,
)
# These may as well number the members of a family.
_POSSIBLE_VISIT = re.compile(
    r"(.*?\d)(?:[_. -]\d{1,2}|[_. -]?[a-z]|[_. -](?:19|20)\d\d-?\d\d-?\d\d|v\d{1,2}| ?\(\d\)"
    r"|[_. -](?:\d{1,2}(?:m|mo|y|yr|t|st|nd|rd|th)|(?:y|yr|year|month|follow[_-]?up|rescan)[_-]?\d{1,2}))",
    re.IGNORECASE,
)
_VISIT_IN_FRONT = re.compile(r"(?:ses|visit|wave|tp|v)[_-]?\d{1,2}[_. -](.*\d.*)", re.IGNORECASE)
_CODE = re.compile(r"(?=.*[a-z])(?=.*\d\d)[a-z\d_-]+|\d{6,}", re.IGNORECASE)
_DATE = re.compile(r"(19|20)\d\d-?[01]\d-?[0-3]\d.*|\d\d?-?[a-z]{3}-?\d{2,4}", re.IGNORECASE)
_FEWEST_PEOPLE = 5
_FEWEST_NUMBERED = 20
_MOST_VISITS_JOINED = 6


def looks_like_an_id(header: str) -> bool:
    words = words_of(header)
    if not words or _PLAIN_WORD.fullmatch(words[-1]):
        return False
    return words[-1].endswith("id") or words[-1] in _ID_WORDS or _names_people(header)


def _names_people(header: str) -> bool:
    return bool(NAMES_PEOPLE.fullmatch(header_key(header)))


def with_rescans_as_one(cohort: Cohort, is_stated: bool) -> Cohort:
    """Make one subject of ids that differ only by a visit, unless the recipe has stated the subjects' column."""
    subjects = cohort.samples["subject"]
    section = cohort.section
    people = _without_ending(subjects, _VISIT, most_visits=10)
    if people is not None and not is_stated and _could_be_one_each(cohort, people):
        note = (
            f"{cohort.source}: these ids differ only by a visit, so each set counts as one subject: "
            f"{_sets(subjects, people)}. If they are different people, name their column as {section}.columns.subject."
        )
        return replace(cohort, samples=cohort.samples.assign(subject=people)).warn(note)
    for pattern in (_POSSIBLE_VISIT, _VISIT_IN_FRONT):
        if people is None:
            people = _without_ending(subjects, pattern, most_visits=4)
    if people is None:
        return cohort
    return cohort.warn(
        f"{cohort.source}: these ids may be scans of one person, and count as different people: "
        f"{_sets(subjects, people)}. That would leak across folds. If so, add a column that names the person, or cut "
        f"one from the id with {section}.extract, and set {section}.columns.subject to it."
    )


def _could_be_one_each(cohort: Cohort, people: pd.Series) -> bool:
    """S1_M01 to S1_M12 are a site's men, and no one's visits."""
    most_ids = cohort.samples["subject"].groupby(people).nunique().max()
    return most_ids <= _MOST_VISITS_JOINED and _agree_in_sex(cohort, people)


def _without_ending(subjects: pd.Series, ending: re.Pattern[str], most_visits: int) -> pd.Series | None:
    """Return None if that joins nobody, or so many that the ending must number the people of a site."""

    def person(subject: str) -> str:
        match = ending.fullmatch(subject)
        return match[1] if match else subject

    people = each(subjects, person)
    return people if people.nunique() < subjects.nunique() <= most_visits * people.nunique() else None


def _sets(subjects: pd.Series, people: pd.Series) -> str:
    pairs = pd.DataFrame({"subject": subjects, "person": people}).drop_duplicates("subject")
    repeated = pairs[pairs.duplicated("person", keep=False)]
    return listing((" = ".join(names) for _, names in repeated.groupby("person")["subject"]), 5)


def doubts_about_people(cohort: Cohort, roles: dict[str, str | None]) -> Iterator[str]:
    """Yield warnings. `roles` holds the column that each role, such as site, was read from."""
    subjects = cohort.samples.drop_duplicates("subject")
    alike = subjects[subjects["participant"].map(person_key).duplicated(keep=False)]
    if not alike.empty:
        names = sorted(alike["subject"], key=lambda name: (person_key(name.rpartition("/")[2]), name))
        yield (
            f"{cohort.source}: these ids are alike, and count as different people: {listing(names)}. "
            f"If the study column names visits and not cohorts, set {cohort.section}.columns.study=none."
        )

    section = cohort.section
    for name in cohort.cells:
        sharing = None if name in roles.values() else _subjects_who_share(cohort, name, len(subjects))
        if sharing:
            yield (
                f'{cohort.source}: "{name}" repeats as a person\'s id would, in rows that count as different people: '
                f"{sharing}. If they are one person or family, that leaks across folds: set "
                f'{section}.columns.subject="{name}" {section}.columns.id="{roles["id"] or roles["subject"]}".'
            )


def _subjects_who_share(cohort: Cohort, name: str, count: int) -> str:
    """Return the subjects who share a value, if the column could name people."""
    column = cohort.cells[name].dropna()
    distinct = column.unique()
    if not max(_FEWEST_PEOPLE, count / 5) <= len(distinct) < count or _NO_PEOPLE.intersection(words_of(name)):
        return ""
    is_named_so = looks_like_an_id(name)
    if not is_named_so and not (_are_codes(name, distinct) and _agree_in_sex(cohort, column)):
        return ""
    subjects = cohort.samples["subject"][column.index]
    pairs = pd.DataFrame({"subject": subjects, "value": column}).drop_duplicates()
    if pairs["subject"].duplicated().any() or not pairs["value"].duplicated().any():
        return ""
    return _sets(subjects, column)


def _are_codes(name: str, values: list[str]) -> bool:
    """Return whether the values look like P0012, or number people as 1, 2, 3 or 101, 102, 103 do."""
    if is_age(name) or any(map(_DATE.fullmatch, values)):
        return False
    if not all(text.isdecimal() for text in values):
        return all(map(_CODE.fullmatch, values))
    numbers = sorted(map(int, values))
    is_a_count = numbers[0] % 100 == 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return is_a_count and len(numbers) >= _FEWEST_NUMBERED


def _agree_in_sex(cohort: Cohort, column: pd.Series) -> bool:
    sexes = [each(cohort.cells[name], meaning_key) for name in cohort.cells if is_sex(name)]
    return all(sex.groupby(column).nunique().max() <= 1 for sex in sexes)
