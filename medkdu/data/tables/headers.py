"""Finds a column by its header, and tells from headers what a column holds and which public archive a table is from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any

import pandas as pd

from medkdu.data.tables.spelling import tidy
from medkdu.errors import InputError, did_you_mean, listing

# What aparcstats2table and asegstats2table write above the subjects' folder names.
_PARCELLATIONS = ("aparc", "aparc.a2009s", "aparc.dktatlas", "aparc.dktatlas40", "aparc.pial", "ba_exvivo")
_SURFACE_MEASURES = ("thickness", "thicknessstd", "area", "volume", "meancurv", "gauscurv", "foldind", "curvind")
FREESURFER_IDS = (
    *map(".".join, product(("lh", "rh"), _PARCELLATIONS, _SURFACE_MEASURES)),
    *(f"measure:{measure}" for measure in ("volume", "mean", "std", "area_mm2")),
)

# The headers that each role is found under when the recipe names none, best first.
ROLES = {
    "id": ("id", "sample_id", "scan_id"),
    "subject": ("participant_id", "subject_id", "subject", "participant", "patient_id", "id", *FREESURFER_IDS),
    "session": ("session", "session_id"),
    "study": ("study",),
    "site": ("site", "site_id", "sitexacq"),
    "split": ("split",),
    "path": ("path",),
}


_AGE = {"age", "alter", "âge", "edad", "età", "leeftijd", "idade", "ålder", "alder"}
_AGE |= {"ptage", "agey", "ageyr", "ageyrs", "ageyears", "ageatscan"}
# With one of these, a header names something other than an age in years.
_NOT_AN_AGE = {"gap", "diff", "delta", "z", "centred", "centered", "group", "band", "range", "category"}
_NOT_AN_AGE |= {"m", "mo", "month", "months", "w", "wk", "wks", "week", "weeks", "d", "day", "days"}
_NOT_AN_AGE |= {"gestational", "postmenstrual", "adj", "adjusted", "corrected", "score", "unit", "units"}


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


@lru_cache(maxsize=2**18)  # every search for a column takes the key of each header
def header_key(text: str) -> str:
    """Return a key that is equal for `Participant ID` and `participant_id`, or `PatientID` and `patient_id`."""
    key = re.sub(r"[ _-]+", "_", tidy(text).casefold())
    return re.sub(r"^(participant|subject|patient|sample|scan|session|site)\.?id$", r"\1_id", key)


def words_of(header: str) -> list[str]:
    """Return the words of `PatientAge` or `Age at scan (y)`, in small letters."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tidy(header))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the first of `names` that the table has, in the table's spelling."""
    by_key = {header_key(column): column for column in _headers(columns)}
    for name in names:
        if header_key(name) in by_key:
            return by_key[header_key(name)]
    return None


def need_column(columns: Iterable[str], name: str, source: object, key: str) -> str:
    """Return the column that the recipe names under `key`, in the table's spelling, or refuse the table."""
    if isinstance(columns, pd.DataFrame) and name in columns:  # or else reading every column would be quadratic
        return name
    columns = _headers(columns)
    found = find_column(columns, name)
    if found is None:
        raise InputError(
            f'{source}: there is no column "{name}" ({key}).{did_you_mean(name, columns)} '
            f"The columns are: {listing(columns, 40)}."
        )
    return found


def _headers(columns: Iterable[str]) -> list[str]:
    return columns.columns.tolist() if isinstance(columns, pd.DataFrame) else list(columns)


def is_sex(header: str) -> bool:
    words = words_of(header)
    return bool({"sex", "gender", "ptgender"} & set(words)) or words in (["m", "f"], ["f", "m"])


def is_age(header: object) -> bool:
    """Return whether a header, such as `Age at scan (y)` or `PatientAge`, names an age in years."""
    words = set(words_of(str(header)))
    return bool(words & _AGE) and not words & _NOT_AN_AGE


def looks_like_an_id(header: str) -> bool:
    words = words_of(header)
    if not words or _PLAIN_WORD.fullmatch(words[-1]):
        return False
    return bool(_ID_WORD.fullmatch(words[-1]) or NAMES_PEOPLE.fullmatch(header_key(header)))


@dataclass(frozen=True)
class Archive:
    """A public archive that is known by its table, with the keys of a recipe that it needs.

    Attributes:
        citation: Its key among the references.
        headers: Those that only its main table has together.
        data: Keys of the recipe's `data`.
        joins: How the names of the tables to join end, before their extensions.
        target: The usual one, where the table's headers and values do not give it away.
        caveat: What a user must know before trusting a score.
    """

    name: str
    citation: str
    headers: tuple[str, ...]
    data: dict[str, Any]
    joins: tuple[str, ...] = ()
    target: dict[str, Any] = field(default_factory=dict)
    caveat: str = ""


ARCHIVES = (
    Archive(
        "ADNI",
        "adni",
        ("Image Data ID", "Subject"),
        {"columns": {"id": "Image Data ID"}, "extract": {"site": {"column": "Subject", "pattern": r"^(\d+)_S_"}}},
        caveat="Group is the diagnosis at enrolment, which a later visit may not share.",
    ),
    Archive(
        "OASIS-1",
        "oasis",
        ("ID", "M/F", "CDR", "eTIV"),
        {"pattern": "**/*_t88_masked_gfc.hdr"},
        target={"column": "CDR", "classes": {"none": ["0"], "dementia": ["0.5", "1", "2", "3"]}},
        caveat="It has one site, so no score speaks of an unseen hospital.",
    ),
    Archive(
        "ABIDE",
        "abide",
        ("SUB_ID", "SITE_ID", "DX_GROUP"),
        {"columns": {"subject": "SUB_ID"}, "pattern": "**/anat*/**/*.nii.gz", "missing": ["-9999"]},
        target={"column": "DX_GROUP", "classes": {"control": ["2"], "autism": ["1"]}},
    ),
    Archive(
        "NIH ChestX-ray14",
        "nih",
        ("Image Index", "Finding Labels", "Patient ID"),
        {"columns": {"path": "Image Index"}},
        caveat="Its findings were mined from reports by a program.",
    ),
    Archive(
        "MIMIC-CXR-JPG",
        "mimic",
        ("dicom_id", "subject_id", "study_id", "ViewPosition"),
        {"columns": {"id": "dicom_id", "path": "dicom_id"}},
        joins=("-chexpert", "-split"),
        caveat="Its findings were mined from reports by a program.",
    ),
    Archive(
        "RSNA Pneumonia",
        "rsna",
        ("patientId", "x", "y", "width", "height", "Target"),
        {"columns": {"path": "patientId"}},
        caveat="Its patientId names an image, so one person may be in training and test at once.",
    ),
)


def archive_of(headers: Iterable[str]) -> Archive | None:
    headers = list(headers)
    return next((each for each in ARCHIVES if all(find_column(headers, name) for name in each.headers)), None)
