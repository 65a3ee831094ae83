"""Refuses the ways in which a held-out site, subject or label could reach what is fitted."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from medkdu.data.cache import Scans
from medkdu.data.cohort import Cohort
from medkdu.data.spelling import header_key, person_key, site_key, value_key
from medkdu.errors import InputError, listing, refuse
from medkdu.evaluation.targets import Target


def check_sites(cohort: Cohort) -> None:
    samples = cohort.samples
    if not samples["site"].any():
        raise InputError(
            f"{cohort.source}: no column gives the site. Call one site, or set data.columns.site to one of: "
            f"{listing(cohort.cells, 40)}."
        )
    refuse(
        [
            f"{where}: the site is missing. Fill it in. If a site is really called NA, list it in a site file."
            for where in samples["where"][samples["site"] == ""]
        ]
    )
    if samples["site"].nunique() < 2:
        raise InputError(
            f'{cohort.source}: every scan is from the single site "{cohort.sites[0]}", and leaving a site out '
            "needs at least two. Add another, or name a scanner column with data.columns.site."
        )
    sites = samples.groupby("subject")["site"].unique()
    refuse(
        [
            f'{cohort.source}: subject "{subject}" is at several sites ({listing(names)}), so would be in '
            "training and test at once. Keep one site's scans, or add a study column if these are two people."
            for subject, names in sites[sites.map(len) > 1].items()
        ]
    )


def shared_subjects(cohort: Cohort, others: Iterable[tuple[str, str]]) -> list[str]:
    """The cohort's subjects among (study, participant) pairs. Only two named studies set ids apart."""
    studies: dict[str, set[str]] = {}
    for study, participant in others:
        studies.setdefault(person_key(participant), set()).add(value_key(study))
    shared = set()
    for sample in cohort.samples.itertuples():
        theirs = studies.get(person_key(sample.participant))
        if theirs and (not sample.study or theirs & {"", value_key(sample.study)}):
            shared.add(sample.subject)
    return sorted(shared)


def check_separate(cohort: Cohort, pretrain: Cohort, allow_shared_sites: bool) -> tuple[list[str], list[str]]:
    """The sites that both cohorts hold, where that is allowed, and warnings."""
    theirs = pretrain.samples
    if overlap := shared_subjects(cohort, theirs[["study", "participant"]].to_numpy()):
        raise InputError(
            f"{pretrain.source}: {len(overlap)} subject(s) overlap with {cohort.source} ({listing(overlap)}), "
            "so the encoder would be scored on people it has seen. Exclude them from pretraining with a site "
            "file (pretrain_data.sites=bhb does so for BIOBD), or add a study column to both if they differ."
        )
    warnings = []
    if namesakes := shared_subjects(cohort, (("", participant) for participant in theirs["participant"])):
        warnings.append(
            f"{len(namesakes)} id(s) are also in the pretraining cohort, under another study, and count as "
            f"different people: {listing(namesakes)}."
        )
    if not theirs["site"].all():
        warnings.append(f"{pretrain.source} does not give every scan's site, so it may include a held-out one.")
    spelled = set(map(site_key, set(theirs["site"]) - {""}))
    aliases = cohort.site_file.sites
    shared = [s for s in np.unique(cohort.sites).tolist() if spelled & set(map(site_key, [s, *aliases.get(s, ())]))]
    if shared and not allow_shared_sites:
        raise InputError(
            f"{pretrain.source}: it holds scans from {listing(shared)}, which would then not be unseen. Exclude "
            "them with a site file, or set eval.allow_shared_sites=true to go on with the scores marked."
        )
    return shared, warnings


def check_distinct_images(cohorts: Sequence[Scans]) -> list[str]:
    """One image under two ids is refused across sites or cohorts, and reported within one."""
    table = pd.concat(
        [scans.cohort.samples.assign(digest=scans.digests, section=scans.cohort.section) for scans in cohorts]
    )
    problems, twins = [], []
    for _, rows in table[table.duplicated("digest", keep=False)].groupby("digest"):
        if rows["section"].nunique() > 1 or rows["site"][rows["section"] == "data"].nunique() > 1:
            problems.append(
                f"{listing(rows['where'], 3)}: these are the same image, so it would be in training and test "
                "at once. Keep one of the rows."
            )
        else:
            twins.append(" = ".join(rows["id"]))
    refuse(problems)
    return [f"Identical images are counted as separate scans: {listing(sorted(twins))}."] if twins else []


def check_prior_subjects(seen: Iterable[str], cohort: Cohort, source: object) -> None:
    if overlap := shared_subjects(cohort, (subject.rpartition("/")[::2] for subject in seen)):
        raise InputError(
            f"{source}: its model was fitted on {len(overlap)} subject(s) of {cohort.source} "
            f"({listing(overlap)}), who would then not be unseen. Use features fitted on other people."
        )


def targets_in_prior(given: pd.DataFrame, targets: Sequence[Target]) -> dict[str, str]:
    """Target -> the prior's column that is that target, by name or, like year of birth, by value."""
    found = {}
    for target in targets:
        values = pd.Series(target.values, given.index) if len(given.columns) else pd.Series()
        for name, column in given.items():
            if header_key(str(name)) == header_key(target.name) or _gives_away(column, values, target):
                found[target.name] = str(name)
                break
    return found


def _gives_away(column: pd.Series, values: pd.Series, target: Target) -> bool:
    both = column.notna() & values.notna()
    column, values = column[both], values[both]
    if len(values) < 8 or values.nunique() < 2 or column.nunique() < 2:
        return False
    if target.classes and column.nunique() <= len(values) / 4 and values.groupby(column).nunique().max() == 1:
        return True
    return bool(column.dtype.kind == "f" and abs(np.corrcoef(column, values)[0, 1]) > 0.98)
