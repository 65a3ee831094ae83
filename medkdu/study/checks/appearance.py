"""Warns of skulls, of scans outside the template's space, and of sites or models that differ in either."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from medkdu.data.cohort import Cohort
from medkdu.data.facts import Appearance, unfamiliar
from medkdu.data.scans import Scans
from medkdu.data.seen import NO_SITE
from medkdu.errors import listing
from medkdu.recipe.sections.image import Image

# A cohort, and the `Facts` of each of its scans.
Measured = tuple[Cohort, np.ndarray]


def check_appearance(cohorts: Sequence[Measured], image: Image) -> Iterator[str]:
    skulls = _by_site(cohorts, "has_skull")
    strips = image.brain_mask or image.tissues
    if skulls[True] and not strips:
        yield (
            f"Scans with a skull: {_counted(skulls[True])}. A model can learn from scalp, face and neck, and not from "
            "the brain. Set image.brain_mask=true, or start from the recipe t1-raw."
        )
    if skulls[True] and skulls[False]:
        remedy = "The others keep their own masks, and a model can tell two kinds apart. Give all as heads."
        yield _differences("with a skull", skulls, remedy if strips else "Set image.brain_mask=true.")

    spaces = _by_site(cohorts, "in_template")
    if spaces[True] and image.finds_brain:
        yield (
            f"Scans that were in MNI space already: {_counted(spaces[True])}. If they were scaled to it, their tiv_ml "
            "and any modulated maps have lost the head's own size. Give them as they came from the scanner."
        )
    if spaces[False] and not image.is_registered:
        yield (
            f"Scans that are not in MNI space: {_counted(spaces[False])}. A voxel is then another part of each brain. "
            "For T1-weighted scans, set image.registration=affine, or start from the recipe t1-raw."
        )
    if spaces[True] and spaces[False]:
        remedy = "Give all as they came from the scanner." if image.is_registered else "Register them all."
        yield _differences("in MNI space", spaces, remedy)

    makers = _by_site(cohorts, "is_our_map")
    if makers[True] and makers[False]:
        yield _differences("that are medkdu's tissue maps", makers, "CAT12's differ from them. Make all with one tool.")


def check_familiar(scans: Scans, trained_on: Appearance, who: str) -> Iterator[str]:
    """Warn of scans that differ from all that a stored encoder or model was trained on."""
    flagged = defaultdict(list)
    for name, facts in zip(scans.cohort.ids, scans.facts, strict=True):
        for flag in unfamiliar(facts, trained_on):
            flagged[flag].append(name)
    for flag, names in flagged.items():
        yield f"{len(names)} scan(s) ({listing(names, 3)}) are unlike those of {who}: {flag}."


def _by_site(cohorts: Sequence[Measured], trait: str) -> dict[bool | None, dict[str, list[str]]]:
    """Return for each value of a trait the ids that have it, by site."""
    ids: dict[bool | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for cohort, measured in cohorts:
        for name, site, facts in zip(cohort.ids.tolist(), cohort.sites.tolist(), measured, strict=True):
            ids[getattr(facts, trait)][site or NO_SITE].append(name)
    return ids


def _counted(ids_by_site: dict[str, list[str]]) -> str:
    """Name the scans of a site too, where they are few."""
    parts = []
    for site, ids in sorted(ids_by_site.items()):
        names = f" ({listing(ids)})" if len(ids) <= 3 else ""
        parts.append(f"{len(ids)} at {site}{names}")
    return listing(parts)


def _differences(words: str, ids: dict[bool | None, dict[str, list[str]]], remedy: str) -> str:
    who = "The sites differ" if set(ids[True]) != set(ids[False]) else "The scans differ"
    return (
        f"{who} in how they were processed. Scans {words}: {_counted(ids[True])}. Others: {_counted(ids[False])}. "
        f"{remedy}"
    )
