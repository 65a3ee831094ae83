"""The public archives that are known by their tables, and the keys that each one needs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from medkdu.data.tables import find_column


@dataclass(frozen=True)
class Archive:
    """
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
