"""What is worth knowing about a cohort before training: its design, and the scans that stand out."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from medkdu.console import say
from medkdu.data.cache import cache_folder, if_writable
from medkdu.data.scans import Scans
from medkdu.data.seen import NO_SITE
from medkdu.data.tables.headers import header_key
from medkdu.data.tables.values import encode_columns
from medkdu.errors import by_kind, listing
from medkdu.evaluation.failures import unlikeness, usual_limit
from medkdu.evaluation.metrics import Target, measure
from medkdu.evaluation.records import Confound
from medkdu.evaluation.scores import Scored
from medkdu.files import require_new, write_text
from medkdu.recipe.loading import Sweep
from medkdu.recipe.schema import Config
from medkdu.reports import page, tables
from medkdu.reports.thumbnails import thumbnail
from medkdu.study.checks.ledger import row_count
from medkdu.study.folder import require_outside_data
from medkdu.study.forecast.whole import describe, forecast
from medkdu.study.keys import stages_of
from medkdu.study.plan import LabelledScans, Plan
from medkdu.study.planning import plan_without_bad_rows, require_sound
from medkdu.study.probing import fit_on
from medkdu.study.sample_views import sample_views

_MOST_THUMBNAILS = 1200
_FEWEST_PEERS = 8


@dataclass(frozen=True)
class Gallery:
    """One site's scans, most unusual first, each with its distance as a multiple of the usual limit."""

    title: str
    scans: Scans
    rows: np.ndarray
    ratios: np.ndarray


def check_all(loaded: Config | Sweep, page: Path | None) -> list[str]:
    """Check a run, or every run of a sweep, and return the warnings. `page` and the forecast are for the first."""
    configs = [point.config for point in loaded.points] if isinstance(loaded, Sweep) else [loaded]
    first = check(configs[0], page)
    warnings = [*first.warnings, *(warning for config in configs[1:] for warning in check(config).warnings)]
    table = forecast(first)
    if table is not None:
        print(*describe(first, table), sep="\n", flush=True)
        if len(configs) > 1:
            print(f"  That is the first of {len(configs)} runs. They share the stages that they have in common.")
    return list(dict.fromkeys(warnings))


def check(config: Config, page: Path | None = None) -> Plan:
    """Plan a study without running it. The page is written even over bad rows, to help find what is wrong with them."""
    if page:
        require_outside_data(page, config, "the page", "Choose an --out outside it.")
        is_an_earlier_check = page.is_file() and b"<title>Data check" in page.read_bytes()[:1000]
        if not is_an_earlier_check:
            require_new(page, folder=False)
    plan = plan_without_bad_rows(config, needs_targets=False)
    page = page or _folder_for_checks(config) / f"{plan.fingerprint[:16]}.html"
    introduce(plan)
    print(*write_survey(plan, confounds(plan), page), f"Thumbnails and every problem: {page}", sep="\n", flush=True)
    require_sound(plan)
    return plan


def _folder_for_checks(config: Config) -> Path:
    folder = cache_folder(config) / "checks"
    with if_writable(cache_folder(config)):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    return Path(tempfile.mkdtemp(prefix="medkdu-check-"))


def introduce(plan: Plan) -> None:
    """Say what the study is, and its warnings."""
    cohort, folds = plan.cohort, len(set(plan.folds))
    scheme = {
        "sites": f" at {len(set(cohort.sites))} sites, in {folds} folds",
        "subjects": f", in {folds} folds of whole subjects",
        "split": f", with {len(plan.tested)} scans held out",
        "none": ", for pretraining alone, since eval.targets is empty",
    }
    say(f"{len(cohort)} scans of {len(set(cohort.people))} subjects{scheme[plan.design.protocol]}.")
    if cohort.faults:
        kinds = listing(kind.lower() for kind in by_kind(cohort.faults))
        say(f"{row_count(cohort.faults)} more row(s) are left out ({kinds}). The data check's page names them.")
    for target in plan.targets:
        classes = listing((f"{number} = {name}" for number, name in enumerate(target.classes)), 10)
        say(f"Target {target.name}: {target.kind}" + (f" ({classes})." if classes else "."))
    if plan.candidates or plan.inner_fits:
        plans = [plan, *(candidate.plan for candidate in plan.candidates)]
        trainings = {
            stage.key for each in plans for stage in stages_of(each) if stage.kind == "checkpoint" and stage.epochs
        }
        line = f"Choosing and weighing inside the folds brings the trainings to at most {len(trainings)}."
        only_to_choose_the_saved_model = not (plan.candidates or plan.config.eval.save or plan.config.eval.stack)
        say(f"{line} With eval.save=encoder, none is chosen." if only_to_choose_the_saved_model else line)
    for warning in plan.warnings:
        say(f"Warning: {warning}", style="yellow")


def counts(labelled: LabelledScans) -> list[dict[str, Any]]:
    """Return the rows of the cohort's table: one for each site and fold."""
    sites, folds = labelled.cohort.sites, labelled.folds
    names = {"split": {-1: "train", 0: "test"}, "none": {-1: "train"}, "external": {0: "test"}}
    fold_names = names.get(labelled.design.protocol, {})
    groups = []
    for site, fold in sorted(set(zip(sites.tolist(), folds.tolist(), strict=True))):
        groups.append((site or NO_SITE, fold_names.get(fold, fold), (sites == site) & (folds == fold)))
    return tables.cohort(groups, labelled.cohort.people, labelled.targets, labelled.covariates)


def confounds(labelled: LabelledScans) -> list[Confound]:
    """Return how well the site predicts each target by itself, and each covariate if there are scans to fit it on."""
    sites = labelled.cohort.sites
    covariates = list(labelled.covariates) if np.ptp(labelled.folds) else []
    records: list[Confound] = []
    for target, scored in zip(labelled.targets, labelled.tested_targets, strict=True):
        values = {"site": _by_site_alone(target, sites)} if len(set(sites)) > 1 else {}
        for name in covariates:
            if header_key(name) != header_key(target.name):
                values[name] = _by_column_alone(labelled, target, scored, labelled.covariates[[name]])
        for by, value in values.items():
            records.append({"target": target.name, "metric": target.metrics[0], "by": by, "value": value})
    return records


def _by_site_alone(target: Target, sites: np.ndarray) -> float:
    """What a score pooled over sites would give a model that recognises the scanner and nothing else."""
    truth = target.values[target.known]
    columns = pd.DataFrame(np.eye(len(target.classes))[truth.astype(int)] if target.classes else truth)
    predicted = columns.groupby(sites[target.known]).transform("mean").to_numpy()
    return measure(target.metrics[0], truth, predicted if target.classes else predicted[:, 0])


def _by_column_alone(labelled: LabelledScans, target: Target, scored: Target, column: pd.DataFrame) -> float:
    predicted = np.zeros((len(column), len(target.classes)) if target.classes else len(column))
    for split in map(labelled.split, np.unique(labelled.units.folds)):
        features = encode_columns(column[split.train], column)
        predicted[split.held_out] = fit_on(split, target, features).decide(features[split.held_out])
    return Scored.of(scored.metrics[0], scored, [predicted[labelled.design.tested]], labelled.units).mean.value


def galleries(plan: Plan) -> Iterator[Gallery]:
    """A scan is held against its own site's median, so that the scanner alone makes no outlier."""
    for scans in plan.all_scans if plan.scans.has_images else ():
        coarse = scans.coarse(2048 if plan.config.traits.is_volume else 256)
        for site in np.unique(scans.cohort.sites).tolist():
            at_site = scans.cohort.sites == site
            peers = coarse[at_site] if at_site.sum() >= _FEWEST_PEERS else coarse
            typical = np.median(peers[:: math.ceil(len(peers) / 2000)], axis=0)
            ratios = unlikeness(coarse[at_site], typical) / usual_limit(unlikeness(peers, typical))
            order = (-ratios).argsort(kind="stable")
            title = site or NO_SITE
            if scans is plan.pretrain:
                title += ", for pretraining"
            yield Gallery(title, scans, np.flatnonzero(at_site)[order], ratios[order])


def write_survey(plan: Plan, confounds: list[Confound], path: Path) -> list[str]:
    """Write the page, and return its findings as lines for a terminal."""
    by_site = list(galleries(plan))
    cohort = counts(plan)
    room = min(120, max(6, _MOST_THUMBNAILS // max(1, len(by_site))))
    html = page.fill(
        "check.html.j2",
        cohort=cohort,
        confounds=confounds,
        faults=by_kind(plan.faults),
        warnings=plan.warnings,
        galleries=[_pictures(plan, gallery, room) for gallery in by_site],
        views=sample_views(plan),
        simulated=plan.simulated,
    )
    write_text(path, html)

    lines = [tables.as_text(cohort, confounds)]
    odd = [name for gallery in by_site for name in gallery.scans.cohort.ids[gallery.rows[gallery.ratios > 1]].tolist()]
    if odd:
        lines.append(f"{len(odd)} scan(s) look unlike the rest of their site: {listing(odd)}.")
    return lines


def _pictures(plan: Plan, gallery: Gallery, room: int) -> dict[str, Any]:
    """Where not all fit, the most typical few close the list, to compare with."""
    count, scans = len(gallery.rows), gallery.scans
    places = np.arange(count) if count <= room else np.r_[: room - room // 6, count - room // 6 : count]
    pictures = [
        {
            "id": scans.cohort.ids[row],
            "ratio": ratio,
            "fit": scans.facts[row].fit,
            "image": thumbnail(scans.stored([row])[0].numpy()),
        }
        for row, ratio in zip(gallery.rows[places], gallery.ratios[places], strict=True)
    ]
    return {"title": gallery.title, "count": count, "pictures": pictures, "wide": plan.config.traits.is_volume}
