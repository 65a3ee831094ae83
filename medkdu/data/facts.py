"""What was measured in one volume while it was prepared."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

# The column that a cohort gains, for a recipe that names it.
TIV = "tiv_ml"

# For each trait and value: the flag of a scan that has it, when no training scan had.
_UNFAMILIAR = {
    ("has_skull", True): "has a skull, and the training scans had none",
    ("has_skull", False): "has no skull, and the training scans had one",
    ("in_template", False): "not in MNI space, as the training scans were",
    ("in_template", True): "in MNI space already, and the training scans were not",
    ("is_our_map", True): "medkdu's tissue map, and the training scans were not",
    ("is_our_map", False): "not medkdu's tissue map, as the training scans were",
}
_TRAITS = ("has_skull", "in_template", "is_our_map")

# The values of each trait among a model's training scans.
Appearance = Mapping[str, list[bool]]


class Facts(NamedTuple):
    """A fact is None where it was not measured, or could not be.

    Attributes:
        has_skull: Whether the file shows more of the head than the brain.
        in_template: Whether the brain lay in MNI152's space as it came.
        is_our_map: Whether the file is a tissue map that `medkdu prepare` wrote.
        fit: The correlation of the masked and aligned brain with the template's.
        tiv_ml: The volume of the brain mask.
        voxel_mm: The sizes of the file's voxels, such as "1.0×1.0×1.2".
    """

    has_skull: bool | None = None
    in_template: bool | None = None
    is_our_map: bool | None = None
    fit: float | None = None
    tiv_ml: float | None = None
    voxel_mm: str | None = None


NO_FACTS = Facts()


def appearance(facts: Iterable[Facts]) -> Appearance:
    distinct = set(facts)
    return {trait: sorted({getattr(each, trait) for each in distinct} - {None}) for trait in _TRAITS}


def unfamiliar(facts: Facts, trained_on: Appearance) -> list[str]:
    """Return a flag for each trait in which a scan differs from all the training scans."""
    # The first release recorded no appearance, and made no tissue maps.
    trained_on = {"is_our_map": [False], **trained_on}
    flags = []
    for (trait, value), flag in _UNFAMILIAR.items():
        if getattr(facts, trait) == value and trained_on.get(trait) == [not value]:
            flags.append(flag)
    return flags
