"""Finds the sites that may be one hospital, whose scans must not be in training and test at once."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from itertools import combinations

import numpy as np

from medkdu.data.cohort import Cohort
from medkdu.data.sites import SiteFile
from medkdu.data.tables.spelling import site_key, value_key

# What tells a hospital's samples or scanners apart, as in LAKE_2, CMU_b, Oslo 3T, Oslo Prisma and Oslo_ADHD.
_SAMPLE = re.compile(
    r"(?:[\W_]*(?:(?<![a-z])(?:sample|scanner|wave|cohort|batch|phase)[\W_]*)?\d+(?:[.,]\d+)?(?: ?t|ch)?\)?|\s*\(.*\)"
    r"|[\W_]+(?:[a-h]|i{1,3}|old|new|long|siemens|philips|ge|prisma|skyra|trio|verio|avanto|achieva|ingenia|signa"
    r"|adhd|asd|hc|controls?|patients?|cases?|adults?|child(?:ren)?)\)?)$"
)
# Numbered or lettered, these are different places or machines.
_NO_PLACE = re.compile(
    r".?|(study|scan|imaging|mri?|clinical)?(site|sitio|cent(re|er|ro)|ctr|zentrum|hosp(ital)?|h[oô]pital|clinic|klinik"
    r"|standort|inst(itution|itute)?|scanner|lab|study|loc(ation)?|cohort|data(set)?|sample|batch|group|source|domain)"
    r"(id|no|nr)?|siemens|philips|ge"
)
_NUMBERED_SITE = re.compile(r".*(site|cent(re|er))[\W_]*\d+")
_LEAST_LIKENESS = 0.82
_FEWEST_LETTERS = 5
# Where this many sites are all there is, as with NHS1 to NHS9, the number is what names a hospital.
_FEWEST_NUMBERED = 4


def hospitals_of(sites: Iterable[str], site_file: SiteFile) -> dict[str, str]:
    """Map each site to the first of the sites that may be the same hospital, which is most often itself."""
    hospitals = {site: site for site in sorted(set(sites))}
    separate = set(map(site_key, site_file.separate))
    places = {site: _place(site) for site in hospitals}
    if len(places) >= _FEWEST_NUMBERED and len(set(places.values())) == 1:
        return hospitals
    named = [site for site, place in places.items() if place and site_key(site) not in separate]
    for first, second in combinations(named, 2):
        is_told_apart = site_file.folds.get(first) != site_file.folds.get(second)
        if not is_told_apart and _may_be_one(places[first], places[second]):
            kept, dropped = sorted((hospitals[first], hospitals[second]))
            hospitals = {site: kept if hospital == dropped else hospital for site, hospital in hospitals.items()}
    return hospitals


def hospital_of_each_scan(cohort: Cohort) -> np.ndarray:
    """Return each scan's site, with one name for the sites that may be one hospital."""
    sites = cohort.samples["site"]
    return sites.map(hospitals_of(sites.unique(), cohort.site_file)).to_numpy(str)


def sister_names(site: str, site_file: SiteFile) -> list[str]:
    """Return the names that other samples of this site's hospital would have, to hold against hashes of names."""
    place = "".join(_place(site))
    if not place or site_key(site) in map(site_key, site_file.separate):
        return []
    return [place + ending for ending in ("", *"123456789abcdefgh")]


def _place(site: str) -> tuple[str, ...]:
    """Return the words of a name without those that number its samples, or none if they name no place."""
    name = value_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", site))
    while (shorter := _SAMPLE.sub("", name)) != name:
        name = shorter
    if _NUMBERED_SITE.fullmatch(value_key(site)):
        return ()
    words = tuple(map(site_key, re.findall(r"[^\W_]+", name)))
    whole = "".join(words)
    is_a_place = any(map(str.isalpha, whole)) and not (_NO_PLACE.fullmatch(whole) or _is_lettered(whole))
    return words if is_a_place else ()


def _is_lettered(name: str) -> bool:
    return len(name) > 2 and bool(_NO_PLACE.fullmatch(name[:-1]))


def _may_be_one(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    shorter, longer = sorted((first, second), key=lambda words: len("".join(words)))
    if any("".join(longer[:count]) == "".join(shorter) for count in range(1, len(longer) + 1)):
        return True
    # Words that both have say nothing: Hospital North is not Hospital South.
    a = "".join(word for word in first if word not in second)
    b = "".join(word for word in second if word not in first)
    if max(len(a), len(b)) < _FEWEST_LETTERS or re.findall(r"\d+", a) != re.findall(r"\d+", b):
        return False
    return sorted(a) == sorted(b) or SequenceMatcher(None, a, b).ratio() > _LEAST_LIKENESS
