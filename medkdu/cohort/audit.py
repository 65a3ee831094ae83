"""Holds a cohort against the people, images and sites that a stored encoder or model has seen."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from medkdu.cohort.folds import Design
from medkdu.cohort.hospitals import sister_names
from medkdu.cohort.labelled import LabelledCohort
from medkdu.cohort.leaks import ALLOW_NEAR_COPIES, tolerated_copies
from medkdu.data.cohort import Cohort
from medkdu.data.feature_matrix import join_rows, keys_and_cells
from medkdu.data.seen import (
    FEATURE_COLUMN,
    HARMONISED,
    HARMONISED_WITH,
    NO_SITE,
    SEEN,
    SEEN_ID,
    SEEN_LABELS,
    SEEN_SITE,
    SeenHashes,
    flags_of,
)
from medkdu.data.tables.headers import header_key
from medkdu.errors import InputError, listing, refuse_rows, with_private
from medkdu.evaluation.metrics import Target
from medkdu.recipe.schema import Config

_ALLOW_SHARED_IDS = "data.allow_shared_ids=true"


def audit_encoder(seen: SeenHashes, who: str, data: LabelledCohort, config: Config, warnings: list[str]) -> list[str]:
    """Hold a study's cohort against whom a stored encoder has seen. Return the seen sites, if those are allowed."""
    if not data.targets:
        return []
    warnings += check_unseen(seen, who, data, config.traits.benchmark)
    if config.eval.label_budgets and seen.labels and seen.same_images(data.digests).any():
        if seen_targets(seen, data.targets):
            key = config.eval.budget_key
            raise InputError(f"{key} would mislead, since {who} was trained on these labels. Unset it.")
        warnings.append(
            f"On these training scans, {who} was trained with {listing(sorted(seen.labels))}. If those give a target "
            "away, the scores with a share of the labels are too good."
        )
    if data.design.protocol != "sites":
        return []
    shared = seen_sites(seen, data.cohort)
    require_allowed(shared, who, config)
    warnings += unknown_sites(seen, who)
    return shared


def check_unseen(seen: SeenHashes, who: str, data: LabelledCohort, benchmark: bool) -> list[str]:
    """Refuse tested scans that `who` has seen, and seen images under another name. Return warnings.

    A fixed split's training scans may be the ones that were pretrained on. A natural image names a person only
    if its table has a column for the subject.
    """
    cohort, settings, tested = data.cohort, data.cohort.data, data.design.tested
    identical = seen.same_images(data.digests)
    near = np.zeros_like(identical) if data.scans is None else seen.near_copies(data.scans) & ~identical
    names_a_person = (cohort.samples["participant"] != cohort.samples["id"]).to_numpy() | (not benchmark)
    people = seen.same_people(cohort.samples) & names_a_person
    warnings = list(seen.gaps)
    namesakes = seen.same_ids(cohort.samples) & names_a_person & tested & ~people
    if namesakes.any():
        text = f"{namesakes.sum()} scan(s) have ids that {who} was trained on under another study"
        warnings.append(with_private(f"{text}, and count as different people.", listing(cohort.ids[namesakes])))
    problems = []

    def report(rows: np.ndarray, what: str, allowed: bool, remedy: str) -> None:
        if not rows.any():
            return
        ids = listing(cohort.ids[rows])
        if allowed:
            text = (
                f"{rows.sum()} scan(s) {what}. If any scored person or image was trained on, the scores are too high."
            )
            warnings.append(with_private(text, ids))
        else:
            text = f"{cohort.source}: {rows.sum()} scan(s) ({ids}) {what}. {remedy}"
            problems.append((cohort.samples["where"][rows], text))

    copies = identical | near
    is_published = benchmark and (copies & tested).sum() <= tolerated_copies(cohort) * tested.sum()
    report(
        identical & tested,
        f"are copies of images that {who} was trained on",
        is_published,
        "Remove them, since a score on a seen image says nothing. To score a run's own cohort again, use --reuse RUN.",
    )
    report(
        near & tested,
        f"are near-copies of images that {who} was trained on",
        is_published or settings.allow_near_copies,
        f"Remove them, or if they are different images, set {ALLOW_NEAR_COPIES}.",
    )
    # One seen image gives its person away, also where the model has no ids, and one seen person their family.
    refused = identical | (near & (not settings.allow_near_copies)) | (people & (not settings.allow_shared_ids))
    report(
        np.isin(cohort.subjects, cohort.subjects[refused]) & tested & ~copies & ~people,
        f"are of people or families whom {who} was trained on, as their other scans show",
        False,
        "Remove them.",
    )
    # Where one image goes by two names, the ids cannot be trusted to show who else is in both cohorts.
    renamed = copies & ~tested & ~people & names_a_person & seen.knows_people
    report(
        renamed,
        f"of the training split are copies of images that {who} was trained on, under other ids",
        settings.allow_near_copies,
        f"Remove them. If no test scan is of a person whom it has seen, set {ALLOW_NEAR_COPIES}.",
    )
    report(
        people & tested & ~identical,
        f"have the ids of people whom {who} was trained on",
        settings.allow_shared_ids,
        f"Remove them, or if they are different people, set {_ALLOW_SHARED_IDS}.",
    )
    refuse_rows("Leaks from pretraining", problems)
    return warnings


def flags_of_columns(
    cohort: Cohort, inputs: Collection[str], covariates: Collection[str]
) -> Iterator[tuple[str, pd.Series]]:
    """Yield each table that gives a study a model's outputs, with its flags for each row of the cohort.

    Of a table of `features` those are the features. Of any other they may be any of the `inputs`.
    """
    joined = cohort.cells.columns.isin(cohort.joined_columns)
    for source, cells in (
        (cohort.source, cohort.cells.loc[:, ~joined]),
        (cohort.joined_source, cohort.cells.loc[:, joined]),
    ):
        features = set(filter(FEATURE_COLUMN.fullmatch, cells))
        if not (features.intersection([*inputs, *covariates]) if features else set(cells).intersection(inputs)):
            continue
        if source == cohort.joined_source and cohort.has("flag") and "flag" not in cells:  # so it was not joined
            keys, cells = keys_and_cells(Path(source), cohort)
            cells = cells.iloc[join_rows(Path(source), keys, cohort.samples)[0]]
        flags = flags_of(cells)
        if flags is not None:
            yield source, flags


def check_flags(flags: pd.Series, source: object, cohort: Cohort, design: Design, config: Config) -> list[str]:
    """Refuse scored rows whose values come from a model that has seen them. Return the sites that it shares.

    `flags` are those that `features` or `predict` wrote, for each row of the cohort.
    """

    def flagged(flag: str) -> np.ndarray:
        return flags.fillna("").str.contains(flag, regex=False).to_numpy(bool)

    remedy = "Use a model that was trained on other people, or for a prior prior.kind=run, which takes each fold's own."
    refusals = {SEEN: remedy}
    if not cohort.data.allow_shared_ids:
        refusals[SEEN_ID] = f"{remedy} If they are different people, set {_ALLOW_SHARED_IDS}."
    problems = []
    for flag, remedy in refusals.items():
        rows = flagged(flag) & design.tested
        if rows.any():
            text = (
                f'{source}: {rows.sum()} scored row(s) ({listing(cohort.ids[rows])}) are flagged "{flag}", so the '
                f"model that gave their values was trained on them. {remedy}"
            )
            problems.append((cohort.samples["where"][rows], text))
    refuse_rows("Leaks from pretraining", problems)

    def targets_after(flag: str) -> list[str]:
        listed = flags.fillna("").str.extract(f"{flag}([^;]*)", expand=False).dropna().unique()
        names = {header_key(name) for names in listed for name in names.split(", ")}
        return [target.column for target in config.eval.targets if header_key(target.column) in names]

    if kept := targets_after(HARMONISED_WITH):
        raise InputError(
            f"{source}: its features were harmonised with {listing(kept)} kept, so each carries its own label. Write "
            "them without --harmonise, and set eval.harmonise=combat, which is fitted inside each fold."
        )
    if config.eval.label_budgets and targets_after(SEEN_LABELS):
        key = config.eval.budget_key
        raise InputError(f"{key} would mislead, since the model behind {source} was trained on these labels. Unset it.")
    is_shared = flagged(SEEN_SITE) | flagged(HARMONISED)
    shared = sorted(set(cohort.sites[is_shared].tolist())) if design.protocol == "sites" else []
    require_allowed(shared, f"the model behind {source}", config)
    return shared


def require_allowed(shared_sites: Sequence[str], who: str, config: Config) -> None:
    if shared_sites and not config.eval.allow_shared_sites:
        raise InputError(
            f"Not every site is unseen: {who} has seen scans from {listing(shared_sites)}. Use another, or set "
            "eval.allow_shared_sites=true to go on with the scores marked."
        )


def seen_sites(seen: SeenHashes, cohort: Cohort) -> list[str]:
    """Return the cohort's sites that were seen, under an alias too, or as another sample of their hospital."""
    site_file = cohort.site_file
    names = sorted(set(cohort.sites.tolist()) - {"", NO_SITE})
    spellings = {site: [site, *site_file.sites.get(site, ()), *sister_names(site, site_file)] for site in names}
    return [site for site in names if seen.has_site(spellings[site])]


def seen_targets(seen: SeenHashes, targets: Sequence[Target]) -> list[str]:
    """Return the targets that a column of the same name helped to train on."""
    labels = set(map(header_key, seen.labels))
    return [target.name for target in targets if header_key(target.name) in labels]


def check_image_kind(trained_on: str, who: str, cohort: Cohort, trains_further: bool = False) -> list[str]:
    """Refuse another kind of image, such as grey-matter maps for T1w scans. Return a warning where it is not known."""
    if not trained_on or trained_on == cohort.image_kind:
        return []
    if not cohort.image_kind:
        return [f"The files' names do not show that the scans are {trained_on}, which {who} was trained on."]
    if trains_further:
        return [f"Note that {who} was trained on {trained_on}, and goes on with {cohort.image_kind}."]
    text = f"{who} was trained on {trained_on}, and the scans of {cohort.source} are {cohort.image_kind}"
    raise InputError(f"Another kind of image: {text}. Choose the same with data.pattern, or list the scans' paths.")


def unknown_sites(seen: SeenHashes, who: str) -> Iterator[str]:
    if any(cohort.lacks_sites for cohort in seen.cohorts):
        yield f"Some scans that {who} was trained on have no recorded site, so it may have seen a held-out one."
