"""What is worth knowing about a cohort before training: its design, and the scans that stand out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.cohort.problems import row_count
from medkdu.console import say
from medkdu.data.scans import Scans
from medkdu.data.seen import NO_SITE
from medkdu.errors import by_kind, listing
from medkdu.evaluation.failures import unlikeness, usual_limit
from medkdu.files import write_text
from medkdu.reports import templates
from medkdu.reports.cohorts import cohort_summary, cohort_table
from medkdu.reports.thumbnails import thumbnail
from medkdu.runs.folder import RunFolder
from medkdu.study.pretraining import Pretraining
from medkdu.study.stages import fit_stages
from medkdu.study.study import Study
from medkdu.training.batches import Batches

_MOST_THUMBNAILS = 1200
_FEWEST_PEERS = 8
_MOST_SITES_PICTURED = 6


@dataclass(frozen=True)
class Gallery:
    """One site's scans, most unusual first, each with its distance as a multiple of the usual limit."""

    title: str
    scans: Scans
    rows: np.ndarray
    ratios: np.ndarray


def introduce(study: Study) -> None:
    """Say what the study is, and its warnings."""
    data, cohort = study.data, study.data.cohort
    folds = len(set(data.design.folds))
    scheme = {
        "sites": f" at {len(set(cohort.sites))} sites, in {folds} folds",
        "subjects": f", in {folds} folds of whole subjects",
        "split": f", with {len(data.tested)} scans held out",
        "none": ", for pretraining alone, since eval.targets is empty",
    }
    say(f"{len(cohort)} scans of {len(set(cohort.people))} subjects{scheme[data.design.protocol]}.")
    if cohort.faults:
        kinds = listing(kind.lower() for kind in by_kind(cohort.faults))
        say(f"{row_count(cohort.faults)} more row(s) are left out ({kinds}). The data check's page names them.")
    for target in data.targets:
        classes = listing((f"{number} = {name}" for number, name in enumerate(target.classes)), 10)
        say(f"Target {target.name}: {target.kind}" + (f" ({classes})." if classes else "."))
    if study.candidates or (study.pretraining and study.pretraining.inner_fits):
        nowhere = RunFolder(Path())
        stages = [
            stage for each in study.with_candidates for fit in each.fits for stage in fit_stages(each, fit, nowhere)
        ]
        trainings = {output.key for stage in stages for output in stage.outputs if output.epochs}
        line = f"Choosing and weighing inside the folds brings the trainings to at most {len(trainings)}."
        only_to_choose_the_saved_model = not (study.candidates or study.config.eval.save or study.config.eval.stack)
        say(f"{line} With eval.save=encoder, none is chosen." if only_to_choose_the_saved_model else line)
    for warning in study.warnings:
        say(f"Warning: {warning}", style="yellow")


def _galleries(pretraining: Pretraining) -> Iterator[Gallery]:
    """Hold each scan against its own site's median, so that the scanner alone makes no outlier."""
    for scans in pretraining.all_scans:
        coarse = scans.coarse(2048 if pretraining.config.traits.is_volume else 256)
        for site in np.unique(scans.cohort.sites).tolist():
            at_site = scans.cohort.sites == site
            peers = coarse[at_site] if at_site.sum() >= _FEWEST_PEERS else coarse
            typical = np.median(peers[:: math.ceil(len(peers) / 2000)], axis=0)
            ratios = unlikeness(coarse[at_site], typical) / usual_limit(unlikeness(peers, typical))
            order = (-ratios).argsort(kind="stable")
            title = site or NO_SITE
            if scans is pretraining.separate:
                title += ", for pretraining"
            yield Gallery(title, scans, np.flatnonzero(at_site)[order], ratios[order])


def write_data_check(study: Study, path: Path) -> list[str]:
    """Write the page, and return its findings as lines for a terminal."""
    by_site = list(_galleries(study.pretraining)) if study.pretraining else []
    cohort = cohort_table(study.data)
    room = min(120, max(6, _MOST_THUMBNAILS // max(1, len(by_site))))
    html = templates.fill(
        "check.html.j2",
        cohort=cohort,
        confounds=study.confounds,
        faults=by_kind(study.faults),
        warnings=study.warnings,
        galleries=[_pictures(gallery, room, study.config.traits.is_volume) for gallery in by_site],
        views=_picture_of_views(study.pretraining) if study.pretraining else None,
        simulated=study.simulated,
    )
    write_text(path, html)

    lines = [cohort_summary(cohort, study.confounds)]
    odd = [name for gallery in by_site for name in gallery.scans.cohort.ids[gallery.rows[gallery.ratios > 1]].tolist()]
    if odd:
        lines.append(f"{len(odd)} scan(s) look unlike the rest of their site: {listing(odd)}.")
    return lines


def _pictures(gallery: Gallery, room: int, are_wide: bool) -> dict[str, Any]:
    """Return a site's thumbnails. Where not all fit, the most typical few close the list, to compare with."""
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
    return {"title": gallery.title, "count": count, "pictures": pictures, "wide": are_wide}


def _picture_of_views(pretraining: Pretraining) -> str:
    """Return a few scans with their augmented views, as a data URI."""
    from medkdu.reports.figures.encoder_plots import sample_views

    return sample_views(_views(pretraining))


def _views(pretraining: Pretraining) -> dict[str, list[np.ndarray]]:
    """Site -> its first scan, then two views of it. Where there is one site, a few scans by number."""
    scans = pretraining.scans.without_bits()
    sites, first = np.unique(scans.cohort.sites, return_index=True)
    names = sites.tolist()
    if len(sites) == 1:
        first = np.unique(np.linspace(0, len(scans) - 1, 4).astype(int))
        names = [f"scan {row + 1}" for row in first]
    batches = Batches(scans, 2, pretraining.config.seed, 2, pretraining.augmentation)
    pictures = {}
    for name, row in zip(names, first[:_MOST_SITES_PICTURED], strict=False):
        scan = scans[row].numpy()
        views = batches.draw(0, [row])[0].numpy()
        pictures[name] = [pretraining.modality.picture(image, scan) for image in (scan, *views)]
    return pictures
