"""Finds site names that may be one hospital, whose scans would then be in training and test at once."""

import re
from collections import defaultdict
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import combinations

from medkdu.data.spelling import site_key, value_key

# What tells a hospital's samples or scanners apart, as in LAKE_2, CMU_b, Oslo 3T and Oslo Prisma.
_SAMPLE = re.compile(
    r"[\W_]*(?:(?<![a-z])(?:sample|scanner|wave|cohort|batch|phase)[\W_]*)?\d+(?:[.,]\d+)?(?: ?t|ch)?\)?$|\s*\(.*\)$"
    r"|[\W_]+(?:[a-h]|i{1,3}|old|new|long|siemens|philips|ge|prisma|skyra|trio|verio|avanto|achieva|ingenia|signa)\)?$"
)
# Numbered, these are different places.
_NO_PLACE = re.compile(
    r".?|(study|scan|imaging|mri)?(site|cent(re|er|ro)|ctr|hosp(ital)?|clinic|institution|scanner|lab|study|location)"
)
_LEAST_LIKENESS = 0.82


def misspelt(sites: Iterable[str]) -> list[tuple[str, str]]:
    return [pair for pair in combinations(sorted(set(sites)), 2) if _are_spelled_alike(*pair)]


def _are_spelled_alike(first: str, second: str) -> bool:
    a, b = site_key(first), site_key(second)
    numbered = a[:-1] == b[:-1] or [*filter(str.isdigit, a)] != [*filter(str.isdigit, b)]
    return not numbered and SequenceMatcher(None, a, b).ratio() > _LEAST_LIKENESS


def samples_of_one_place(sites: Iterable[str]) -> list[list[str]]:
    """Return each set of sites that differ only by a number, a letter or a scanner at the end."""
    by_place = defaultdict(list)
    for site in sorted(set(sites)):
        place = site_key(_SAMPLE.sub("", value_key(site)))
        if any(map(str.isalpha, place)) and not _NO_PLACE.fullmatch(place):
            by_place[place].append(site)
    return [names for names in by_place.values() if len(names) > 1]
