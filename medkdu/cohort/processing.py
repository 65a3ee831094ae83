"""Refuses a cohort whose volumes were processed differently, and remarks on skulls and on the template's space."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Appearance, unfamiliar
from medkdu.data.scans import Scans
from medkdu.errors import Problem, ProblemsError, listing, with_private
from medkdu.evaluation.metrics import Target
from medkdu.recipe.data_keys import Image

# A cohort, and the `Facts` of each of its scans.
Measured = tuple[Cohort, np.ndarray]

_ALLOW = "data.allow_mixed_processing"
_KINDS = {
    "has_skull": {True: "with a skull", False: "without a skull"},
    "is_our_map": {True: "that are medkdu's tissue maps", False: "that are not medkdu's tissue maps"},
    "in_template": {True: "in MNI space", False: "outside MNI space"},
}
# A kind of scan tells a target if it explains this share of its variance within sites, and more than any shuffle does.
_LEAST_EXPLAINED = 0.05
_SHUFFLES = 999


def check_processed_alike(scans: Scans, targets: Sequence[Target]) -> list[str]:
    """Refuse the rarer kind of scan, where a model could be scored on telling two kinds apart. Return remarks."""
    if not targets or len(scans.shape) < 4:
        return []
    cohort = scans.cohort
    facts = pd.DataFrame(scans.facts.tolist(), dtype=object)
    sites = cohort.samples["site"]
    one_site = pd.Series("", sites.index)
    problems = mixed_masks(cohort, scans.facts, scans.image)
    if not _strips(scans.image):
        remedy = "A model can tell them apart. Strip all with one tool, or give all as heads."
        problems += _rarer_kinds(cohort, facts["has_skull"], one_site, remedy)
    remedy = "CAT12's differ from medkdu's. Make all with one tool."
    problems += _rarer_kinds(cohort, facts["is_our_map"], one_site, remedy)

    # These two vary in many a sound cohort, since a head may lie near the template's by chance.
    for trait in ("in_template", "voxel_mm"):
        told = [target.name for target in targets if _tells(facts[trait], target, cohort)]
        if told:
            remedy = f"That alone predicts {listing(told)}. Count each kind as a site, with data.columns.site."
            problems += _rarer_kinds(cohort, facts[trait], sites, remedy)

    if not problems:
        return []
    if not cohort.data.allow_mixed_processing:
        raise ProblemsError(problems)
    remark = f"The scans were processed differently, which {_ALLOW} lets pass. The scores may come from that alone."
    return [with_private(remark, problems[0].text)]


def mixed_masks(cohort: Cohort, facts: np.ndarray, image: Image) -> list[Problem]:
    """Return a problem for each site at which the recipe strips some scans, and another tool has stripped the rest.

    A whole site with masks of its own is like one with another scanner, and passes.
    """
    if not _strips(image):
        return []
    has_skull = pd.Series([each.has_skull for each in facts], name="has_skull", dtype=object)
    remedy = "Each kind gets another tool's mask, and a model can tell the two apart. Give all as heads."
    return list(_rarer_kinds(cohort, has_skull, cohort.samples["site"], remedy))


def _strips(image: Image) -> bool:
    return image.brain_mask or bool(image.tissues)


def _rarer_kinds(cohort: Cohort, kinds: pd.Series, sites: pd.Series, remedy: str) -> Iterator[Problem]:
    """Yield a problem for each site that has several kinds. Its rows are those that are not of the commonest."""
    for site, at_site in kinds.dropna().groupby(sites):
        counts = at_site.value_counts()
        if len(counts) == 1:
            continue
        rarer = cohort.samples.loc[at_site.index[at_site != counts.index[0]]]
        words = _KINDS.get(str(kinds.name), {})
        found = listing((f"{n} {words.get(kind, f'with voxels of {kind} mm')}" for kind, n in counts.items()), 4)
        text = (
            f"{cohort.source}: the scans{f' at {site}' if site else ''} differ: {found} ({listing(rarer['id'], 3)}). "
            f"{remedy} To score them as they are, set {_ALLOW}=true."
        )
        yield Problem("Scans processed differently", text, tuple(rarer["where"]))


def _tells(kinds: pd.Series, target: Target, cohort: Cohort) -> bool:
    """Return whether a scan's kind predicts a target within its site, by a permutation test over people."""
    table = cohort.samples[["site", "subject"]].assign(kind=kinds, value=target.values).dropna()
    table = table.drop_duplicates(["subject", "kind"]).sort_values("site", kind="stable")
    sites = pd.factorize(table["site"])[0]
    cells = table.groupby(["site", "kind"]).ngroup().to_numpy()
    if len(set(cells)) == len(set(sites)):
        return False
    values = pd.get_dummies(table["value"], dtype=float) if target.classes else table[["value"]]
    centred = (values - values.groupby(sites).transform("mean")).to_numpy()
    sizes = np.bincount(cells)

    def explained(columns: np.ndarray) -> float:
        return sum((np.bincount(cells, column) ** 2 / sizes).sum() for column in columns.T)

    observed = explained(centred)
    total = np.square(centred).sum()
    if observed <= _LEAST_EXPLAINED * total:
        return False
    random = np.random.default_rng(0)
    by_chance = [explained(centred[np.lexsort((random.random(len(sites)), sites))]) for _ in range(_SHUFFLES)]
    is_significant = observed > max(by_chance) and not np.isclose(observed, max(by_chance))
    return bool(is_significant and observed - np.mean(by_chance) > _LEAST_EXPLAINED * total)


def check_appearance(cohorts: Sequence[Measured], image: Image) -> list[str]:
    """Return one remark on what the recipe leaves in the scans, and on what it cannot undo."""
    skulls = _sites_by_value(cohorts, "has_skull")
    spaces = _sites_by_value(cohorts, "in_template")
    found = {}
    if skulls[True] and not _strips(image):
        found["have a skull, which a model can learn from. image.brain_mask=true strips it."] = skulls[True]
    if skulls[True] and skulls[False] and _strips(image):
        found["were stripped already, and keep another tool's mask."] = skulls[False]
    if spaces[False] and not image.is_registered:
        found["are not in MNI space. For T1-weighted scans, image.registration=affine aligns them."] = spaces[False]
    if spaces[True] and image.finds_brain:
        found["were in MNI space already. If they were scaled to it, tiv_ml is not their own size."] = spaces[True]
    if not found:
        return []
    remark = " ".join(f"{len(sites)} scan(s) {words}" for words, sites in found.items())
    named = [listing(sorted(set(sites) - {""})) for sites in found.values()]
    return [with_private(remark, f"At: {'; '.join(named)}") if all(named) else remark]


def _sites_by_value(cohorts: Sequence[Measured], trait: str) -> dict[bool | None, list[str]]:
    """Return for each value of a trait the site of each scan that has it."""
    sites = defaultdict(list)
    for cohort, measured in cohorts:
        for site, facts in zip(cohort.sites.tolist(), measured, strict=True):
            sites[getattr(facts, trait)].append(site)
    return sites


def check_familiar(scans: Scans, trained_on: Appearance, who: str) -> list[str]:
    """Return one remark on the scans that differ from all that a stored encoder or model was trained on."""
    flagged = defaultdict(list)
    for name, facts in zip(scans.cohort.ids, scans.facts, strict=True):
        for flag in unfamiliar(facts, trained_on):
            flagged[flag].append(name)
    if not flagged:
        return []
    remark = " ".join(f"{len(names)} scan(s) are unlike those of {who}: {flag}." for flag, names in flagged.items())
    return [with_private(remark, "; ".join(listing(names, 3) for names in flagged.values()))]
