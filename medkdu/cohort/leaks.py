"""Refuses the ways in which a held-out site, subject or label could reach what is fitted."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.cohort.families import related_to
from medkdu.cohort.hospitals import hospitals_of
from medkdu.data.cohort import Cohort
from medkdu.data.near_copies import find_near_copies
from medkdu.data.scans import Scans
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.spelling import person_key, site_key, value_key
from medkdu.errors import InputError, Problem, ProblemsError, listing, with_private
from medkdu.evaluation.metrics import Target
from medkdu.recipe.schema import Config

ALLOW_NEAR_COPIES = "data.allow_near_copies=true"
# The kind of problem whose rows are left out without `skip_bad`.
REPEATS = "Repeated images"
# As shares of a test split. Barz and Denzler (2020) found near-duplicates of 3% of CIFAR-10's and 10% of CIFAR-100's.
_COPIES_AS_PUBLISHED = 0.15
_FEW_COPIES = 0.01
# By these, CIFAR is known as class folders or an .npz too.
_SPLITS_OF_CIFAR = {"train": 50_000, "test": 10_000}
_MOST_ALIKE_RESCANS = 0.98
_MOST_COPIES_IN_A_FOLD = 3
_MOST_ROWS_AUDITED = 20_000


def shared_subjects(cohort: Cohort, others: Iterable[tuple[str, str]]) -> list[str]:
    """Return the cohort's subjects among (study, participant) pairs. Only two named studies set ids apart."""
    studies: dict[str, set[str]] = {}
    for study, participant in others:
        studies.setdefault(person_key(participant), set()).add(value_key(study))
    shared = set()
    for sample in cohort.samples.itertuples():
        theirs = studies.get(person_key(sample.participant))
        if theirs and (not sample.study or theirs & {"", value_key(sample.study)}):
            shared.add(sample.subject)
    return sorted(shared)


def check_separate(
    cohort: Cohort, pretrain: Cohort, by_site: bool, allow_shared_sites: bool
) -> tuple[list[str], list[str]]:
    """Refuse a pretraining cohort with scored people or sites. Return the sites that are allowed, and warnings."""
    theirs = pretrain.samples
    if overlap := shared_subjects(cohort, theirs[["study", "participant"]].to_numpy()):
        raise InputError(
            f"{pretrain.source}: {len(overlap)} subject(s) overlap with {cohort.source} ({listing(overlap)}), "
            "so the encoder would be scored on people it has seen. Exclude them from pretraining with a site "
            "file (pretrain_data.sites=bhb does so for BIOBD), or if they differ, give both a study "
            "column and name it in data.columns.study and pretrain_data.columns.study."
        )
    related = related_to(cohort, pretrain)
    if related:
        raise InputError(
            f"{pretrain.source}: it holds the same person as, or a relative of, {len(related)} scored scan(s) "
            f"({listing(related)}). Exclude them from pretraining, or if they are unrelated, set "
            "data.columns.family=none."
        )
    warnings = []
    if namesakes := shared_subjects(cohort, (("", participant) for participant in theirs["participant"])):
        remark = (
            f"{len(namesakes)} id(s) are also in the pretraining cohort, under another study, and count as "
            "different people."
        )
        warnings.append(with_private(remark, listing(namesakes)))
    if not by_site:
        return [], warnings
    if not theirs["site"].all():
        warnings.append("pretrain_data does not give every scan's site, so it may include a held-out one.")
    spelled = set(map(site_key, set(theirs["site"]) - {""}))
    aliases = cohort.site_file.sites
    hospitals = hospitals_of({*cohort.sites.tolist(), *theirs["site"]}, cohort.site_file)
    pretrained_at = {hospitals[site] for site in set(theirs["site"]) - {""}}
    shared = [
        site
        for site in np.unique(cohort.sites).tolist()
        if hospitals[site] in pretrained_at or spelled & set(map(site_key, [site, *aliases.get(site, ())]))
    ]
    if shared and not allow_shared_sites:
        raise InputError(
            f"{pretrain.source}: it holds scans from {listing(shared)}, which would then not be unseen. Exclude "
            "them with a site file, or set eval.allow_shared_sites=true to go on with the scores marked."
        )
    return shared, warnings


def check_copies(cohorts: Sequence[Scans], folds: np.ndarray, benchmark: bool, cache: Path) -> list[str]:
    """Keep an image from being scored twice, or in training and test at once, and return remarks.

    Patients' scans in two folds are refused, since their ids are then in doubt. Other repeats are raised as
    `REPEATS`, whose rows are left out without being asked.
    """
    table = _image_table([(scans.cohort, scans.digests) for scans in cohorts], folds)
    remarks = _join_near_copies(table, cohorts, cache)
    groups = _scored_copies(table)
    if not groups:
        return remarks

    scored = table["is_scored"].sum()
    repeated = sum(len(_repeats(rows)) for rows in groups)
    pretrained_on = sum(rows["is_scored"].sum() for rows in groups if rows["section"].nunique() > 1)
    is_plain_split = benchmark and pretrained_on <= _FEW_COPIES * scored
    if is_plain_split and folds.max() == 0 and repeated <= tolerated_copies(cohorts[0].cohort) * scored:
        remark = (
            f"{repeated} of the {scored} test images ({repeated / scored:.1%}) repeat a training image or another "
            "test image. The split is scored whole, as published splits are."
        )
        return [*remarks, with_private(remark, listing(map(_by_ids, groups)))]

    is_mostly_leaked = sum(len(_repeats(rows)) for rows in groups if _is_leak(rows)) > scored / 2
    refuses_leaks = not is_plain_split or is_mostly_leaked
    raise ProblemsError([_leak(rows) if refuses_leaks and _is_leak(rows) else _repeat(rows) for rows in groups])


def check_copied_rows(cohort: Cohort, digests: np.ndarray, folds: np.ndarray) -> None:
    """Do the same for rows of features. A table may give a person's one scan beside each of their visits."""
    groups = [rows for rows in _scored_copies(_image_table([(cohort, digests)], folds)) if not _is_one_person(rows)]
    if groups:
        raise ProblemsError([_leak(rows) if _is_leak(rows) else _repeat(rows) for rows in groups])


def _scored_copies(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the rows of each image that occurs more than once, and is scored."""
    copies = table[table.duplicated("group", keep=False)]
    return [rows for _, rows in copies.groupby("group", sort=False) if rows["is_scored"].any()]


def tolerated_copies(cohort: Cohort) -> float:
    """Return the share of a natural test split that may be copies, for the split still to be scored whole."""
    splits = cohort.samples["split"].value_counts().to_dict()
    is_named = bool(cohort.dataset) or cohort.data.layout not in ("auto", "table", "folders", "npz")
    return _COPIES_AS_PUBLISHED if is_named or splits == _SPLITS_OF_CIFAR else _FEW_COPIES


def _image_table(cohorts: Sequence[tuple[Cohort, np.ndarray]], folds: np.ndarray) -> pd.DataFrame:
    """Return a row for each scan of the scored cohort and then of the pretraining one, whose fold is -1.

    Each cohort comes with its digests. Identical images share their `group`.
    """
    tables = [
        cohort.samples[["id", "subject", "site", "where", "path", "item"]].assign(
            digest=digests.tolist(), section=cohort.section, allowed=cohort.data.allow_near_copies
        )
        for cohort, digests in cohorts
    ]
    table = pd.concat(tables, ignore_index=True)
    table["fold"] = np.pad(folds, (0, len(table) - len(folds)), constant_values=-1)
    return table.assign(is_scored=table["fold"] >= 0, group=pd.factorize(table["digest"])[0], likeness=1.0)


def _join_near_copies(table: pd.DataFrame, cohorts: Sequence[Scans], cache: Path) -> list[str]:
    """Give near-copies one group, in place. Return a remark on those that the recipe takes for different images."""
    if not table["is_scored"].any():
        return []
    found = table.drop(columns=["group", "likeness"]).join(find_near_copies(cohorts, cache), on="digest", how="inner")
    allowed = []
    for _, rows in found.sort_index().groupby("group", sort=False):
        # Registration makes one person's repeated scans as alike as a rough copy.
        if _is_one_person(rows) and rows["likeness"].max() < _MOST_ALIKE_RESCANS:
            continue
        # They leak nowhere, and so many people are likelier to share an artefact than an image.
        if rows["subject"].nunique() > _MOST_COPIES_IN_A_FOLD and not _is_leak(rows):
            continue
        if not rows["allowed"].any():
            table.loc[rows.index, "group"] = table.loc[rows.index[0], "group"]
            table.loc[rows.index, "likeness"] = rows["likeness"]
        elif _is_leak(rows):
            allowed.append(_by_ids(rows))
    remark = (
        f"{len(allowed)} image(s) have near-copies in both training and test, which allow_near_copies takes for "
        "different images. If they are copies, the scores are too high."
    )
    return [with_private(remark, listing(allowed, 20))] if allowed else []


def _is_leak(rows: pd.DataFrame) -> bool:
    """Whether the rows of one image lie in several folds, or at several held-out sites."""
    return rows["fold"].nunique() > 1 or rows["site"][rows["is_scored"]].nunique() > 1


def _is_one_person(rows: pd.DataFrame) -> bool:
    return rows["subject"].nunique() == 1 and rows["section"].nunique() == 1


def _repeats(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the scored rows of one image that must go: all if it is trained on, and otherwise all but the first."""
    return rows.iloc[1:] if rows["is_scored"].all() else rows[rows["is_scored"]]


def _leak(rows: pd.DataFrame) -> Problem:
    text = f"{_what_they_are(rows)}, so it would be in training and test at once. Keep one.{_if_different(rows)}"
    return Problem("Leaks between folds", text, tuple(rows["where"]))


def _repeat(rows: pd.DataFrame) -> Problem:
    repeats = _repeats(rows)
    text = f"{_what_they_are(rows)}, so {listing(repeats['id'], 3)} is left out.{_if_different(rows)}"
    return Problem(REPEATS, text, tuple(repeats["where"]))


def _what_they_are(rows: pd.DataFrame) -> str:
    """Name each row, with its file where it has one of its own, and say how alike they are."""
    if rows["digest"].nunique() == 1:
        return f"{listing(rows['where'], 3)}: these are the same image"
    names = []
    for row in rows.itertuples():
        is_named = row.item >= 0 or str(row.path) in row.where
        names.append(row.where if is_named else f"{row.where} ({row.path})")
    return (
        f"{listing(names, 3)}: these are near-copies (likeness {rows['likeness'].min():.2f} of 1), as when one image "
        "is rescaled, recompressed or resampled"
    )


def _if_different(rows: pd.DataFrame) -> str:
    if rows["digest"].nunique() == 1:
        return ""
    return f" If they are different images, or a run was begun with them, set {ALLOW_NEAR_COPIES}."


def _by_ids(rows: pd.DataFrame) -> str:
    ids = rows["id"].tolist()
    rest = f" and {len(ids) - 3} more" if len(ids) > 3 else ""
    return f"{' ≈ '.join(ids[:3])}{rest} (likeness {rows['likeness'].min():.2f})"


def check_prior_subjects(seen: Collection[str], held_out: Cohort, source: object) -> None:
    overlap = set(held_out.subjects.tolist()).intersection(seen)
    if seen and (overlap := overlap.union(shared_subjects(held_out, (x.rpartition("/")[::2] for x in seen)))):
        raise InputError(
            f"{source}: its model was fitted on {len(overlap)} held-out subject(s) of {held_out.source} "
            f"({listing(sorted(overlap))}), who would then not be unseen. Use features fitted on other people."
        )


def check_prior_sites(seen: Collection[str], held_out: Cohort, config: Config) -> list[str]:
    """Return the held-out sites that a prior's outside model has seen, where that is allowed."""
    spelled = set(map(site_key, seen))
    shared = [site for site in np.unique(held_out.sites).tolist() if site_key(site) in spelled]
    if shared and not config.eval.allow_shared_sites:
        raise InputError(
            f"{config.prior.path}: its model has seen scans from {listing(shared)}, which would then not be unseen. "
            "Use other features, or set eval.allow_shared_sites=true to go on with the scores marked."
        )
    return shared


def targets_given_away(given: pd.DataFrame, targets: Sequence[Target]) -> dict[str, str]:
    """Return each target that some part of a table is, by name or, like year of birth, by value, with that part."""
    found: dict[str, str] = {}
    if not len(given.columns):
        return found
    rows = np.arange(0, len(given), -(-len(given) // _MOST_ROWS_AUDITED))
    given = given.iloc[rows].reset_index(drop=True)
    parts = {f'column "{name}"': column for name, column in given.items()}
    parts |= {f'column "{name}", by where it is missing,': x.isna() for name, x in given.items() if x.hasnans}
    parts["set of columns"] = (
        pd.util.hash_pandas_object(given, index=False).astype(str).where(given.notna().any(axis=1))
    )
    for target in targets:
        named = [f'column "{name}"' for name in given if header_key(str(name)) == header_key(target.name)]
        values = target.values[rows]
        if leak := next(chain(named, (name for name, x in parts.items() if _gives_away(x, values, target))), None):
            found[target.name] = leak
    return found


def _gives_away(column: pd.Series, values: np.ndarray, target: Target) -> bool:
    both = column.notna().to_numpy() & ~np.isnan(values)
    numbers, values = column.to_numpy()[both], values[both]
    (codes, levels), (labels, classes) = pd.factorize(numbers), pd.factorize(values)
    if len(values) < 8 or len(classes) < 2 or len(levels) < 2:
        return False
    # Either tells the other: a recoded label, or one that is spread over several columns.
    if (
        target.classes
        and len(pd.unique(codes * len(classes) + labels)) == max(len(levels), len(classes)) <= len(values) / 4
    ):
        return True
    if column.dtype.kind != "f":
        return False
    if len(classes) == 2 and np.bincount(labels).min() >= 15:
        low, high = sorted((numbers[labels == at] for at in (0, 1)), key=np.mean)
        if low.max() < high.min():
            return True
    return bool(abs(np.corrcoef(numbers, values)[0, 1]) > 0.98)
