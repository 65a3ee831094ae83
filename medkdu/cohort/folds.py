"""Which scans are held out together: whole sites, whole subjects, or a fixed split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from medkdu.cohort.families import with_families_as_one
from medkdu.cohort.hospitals import hospital_of_each_scan
from medkdu.data.cohort import Cohort
from medkdu.data.seen import NO_SITE
from medkdu.data.tables.spelling import TESTING_SPLITS, TRAINING_SPLITS, value_key
from medkdu.errors import InputError, listing, refuse_rows
from medkdu.evaluation.groups import assign_folds, deal_subjects
from medkdu.evaluation.jackknife import Units
from medkdu.recipe.schema import Config


@dataclass(frozen=True)
class Design:
    """How a cohort is cut into folds. Fold -1 is never held out.

    Attributes:
        protocol: One of a recipe's, or "none" for pretraining alone, or "external" for validating a saved model.
        groups: The fold of each site, subject or split.
        folds: The fold of each scan.
    """

    protocol: str
    groups: dict[str, int]
    folds: np.ndarray

    @property
    def tested(self) -> np.ndarray:
        return self.folds >= 0

    @property
    def summary(self) -> dict[str, int]:
        """`groups`, unless that would list every subject."""
        return {} if self.protocol == "subjects" else self.groups

    def units(self, cohort: Cohort) -> Units:
        """Return the site, subject and fold of each tested scan."""
        return Units(cohort.sites[self.tested], cohort.subjects[self.tested], self.folds[self.tested])

    def held_out(self, fold: int) -> str:
        return listing(name for name, own in self.summary.items() if own == fold) or f"fold {fold}"


def make_design(config: Config, cohort: Cohort) -> tuple[Cohort, Design]:
    """Return the folds, after the cohort: without unused splits, with a site for every scan, and families joined."""
    protocol = _protocol(config, cohort)
    if config.eval.test and protocol != "split":
        raise InputError(
            f"eval.test names a split, and the protocol is {protocol}. Set eval.protocol=split, or unset it."
        )
    cohort = _with_sites(with_families_as_one(cohort, [spec.column for spec in config.eval.targets]), protocol)
    if protocol == "sites":
        cohort, groups = _site_folds(config, cohort)
    elif protocol == "split":
        cohort, groups = _split_folds(config, cohort)
    else:
        groups = _subject_folds(config, cohort)
    column = {"sites": "site", "split": "split", "subjects": "subject"}[protocol]
    return cohort, Design(protocol, groups, cohort.samples[column].map(groups).to_numpy(int))


def pretraining_design(config: Config, cohort: Cohort) -> tuple[Cohort, Design]:
    """Hold nothing out. Only a benchmark, or a recipe that asks for its split, keeps to the training split."""
    splits = cohort.samples["split"]
    is_test = splits.isin([name for names in TESTING_SPLITS for name in names] + list(map(value_key, config.eval.test)))
    if is_test.any() and (config.traits.benchmark or config.eval.protocol == "split"):
        is_train = splits.isin(TRAINING_SPLITS).to_numpy()
        if not is_train.any():
            raise InputError(f"{cohort.source}: no split is called train. Rename it, or set data.columns.split=none.")
        note = f"{(~is_train).sum()} scan(s) outside the training split are not used."
        cohort = cohort.excluding(~is_train, "outside the training split").warn(note)
    elif is_test.any():
        cohort = cohort.warn(
            f"Pretraining uses all scans, also the {is_test.sum()} of the test or validation split, so the encoder "
            "cannot be scored on those. To leave them out, set eval.protocol=split."
        )
    return cohort, Design("none", {}, np.full(len(cohort), -1))


def external_design(cohort: Cohort, targets: Sequence[str] = ()) -> tuple[Cohort, Design]:
    """Hold every scan out, for a model that is fitted already."""
    cohort = with_families_as_one(cohort, targets)
    return _with_sites(cohort, "external"), Design("external", {}, np.zeros(len(cohort), int))


def _protocol(config: Config, cohort: Cohort) -> str:
    if config.eval.protocol != "auto":
        return config.eval.protocol
    if config.traits.multi_site or config.eval.folds == "site":
        return "sites"
    if config.eval.folds is None and cohort.samples["split"].nunique() > 1:
        return "split"
    return "sites" if cohort.samples["site"].nunique() > 1 else "subjects"


def _with_sites(cohort: Cohort, protocol: str) -> Cohort:
    samples = cohort.samples
    if not samples["site"].any():
        if protocol != "sites":
            return replace(cohort, samples=samples.assign(site=NO_SITE))
        raise InputError(
            f"{cohort.source}: no column gives the site. Call one site, or set data.columns.site to one of: "
            f"{listing(cohort.cells, 40)}. Without sites, set eval.protocol=subjects."
        )
    cause = "the site is missing. Fill it in. If a site is really called NA, list it in a site file."
    refuse_rows("Sites", (([where], f"{where}: {cause}") for where in samples["where"][samples["site"] == ""]))
    return cohort


def _refuse_crossing(cohort: Cohort, role: str) -> None:
    pairs = cohort.samples[["subject", role]].drop_duplicates()
    crossing = cohort.samples[cohort.samples["subject"].isin(pairs["subject"][pairs.duplicated("subject")])]

    def problem(subject: str, rows: pd.DataFrame) -> str:
        place = f"{'at' if role == 'site' else 'in'} several {role}s ({listing(rows[role].unique())})"
        leak = f"{place}, so would be in training and test at once. Keep one {role}'s scans"
        if len(rows[["study", "participant"]].drop_duplicates()) == 1 and cohort.names_subjects:
            return f'subject "{subject}" is {leak}, or add a study column if these are two people.'
        remedy = "If they are unrelated, set data.columns.family=none."
        if role == "site":
            remedy += " If each site has a numbering of its own, set data.columns.study to the sites' column."
        evidence = cohort.joined_by or "their ids"
        return f"by {evidence}, {listing(rows['id'], 4)} are one person or family. They are {leak}. {remedy}"

    found = ((rows["where"], f"{cohort.source}: {problem(name, rows)}") for name, rows in crossing.groupby("subject"))
    refuse_rows("Leaks between folds", found)


def _subject_folds(config: Config, cohort: Cohort) -> dict[str, int]:
    count = config.eval.folds or 5
    subjects = len(set(cohort.subjects))
    if count == "site" or count > subjects:
        raise InputError(f"eval.folds is {count}, which {subjects} subjects cannot be split into. Lower it.")
    return deal_subjects(cohort.subjects.tolist(), cohort.sites.tolist(), count)


def _site_folds(config: Config, cohort: Cohort) -> tuple[Cohort, dict[str, int]]:
    wanted = config.eval.folds
    fixed = cohort.site_file.folds
    sites = np.unique(cohort.sites).tolist()
    if len(sites) < 2:
        raise InputError(
            f'{cohort.source}: every scan is from the single site "{sites[0]}", and leaving a site out needs at '
            "least two. Add another, name a scanner column with data.columns.site, or set eval.protocol=subjects."
        )
    of_scans = hospital_of_each_scan(cohort)
    hospitals = dict(zip(cohort.sites.tolist(), of_scans.tolist(), strict=True))
    cohort = _with_note_on_hospitals(cohort, hospitals)
    _refuse_crossing(replace(cohort, samples=cohort.samples.assign(site=of_scans)), "site")
    if fixed and wanted != "site":
        count = len({fixed[site] for site in sites})
        if count < 2 or wanted not in (None, count):
            raise InputError(
                f"{cohort.data.sites} puts these sites in {count} fold(s), and eval.folds is {wanted or 'null'}. "
                "Set eval.folds=null to use its folds, which must be two or more, or eval.folds=site."
            )
        return cohort, {site: fixed[site] for site in sites}
    folds = assign_folds(of_scans, wanted if isinstance(wanted, int) else None)
    if isinstance(wanted, int) and wanted > len(folds):
        cohort = cohort.warn(f"eval.folds is {wanted}, and there are only {len(folds)} sites, so each is one fold.")
    return cohort, {site: folds[hospitals[site]] for site in sites}


def _with_note_on_hospitals(cohort: Cohort, hospitals: dict[str, str]) -> Cohort:
    sets: dict[str, list[str]] = {}
    for site, hospital in sorted(hospitals.items()):
        sets.setdefault(hospital, []).append(site)
    joined = listing(" = ".join(sites) for sites in sets.values() if len(sites) > 1)
    remedy = "List any that is a hospital of its own under `separate:` in a site file (data.sites)."
    if len(sets) == 1:
        raise InputError(
            f"{cohort.source}: its sites may all be one hospital ({joined}), and leaving one out needs at least two. "
            f"{remedy} If they are one, set eval.protocol=subjects."
        )
    if not joined:
        return cohort
    return cohort.warn(f"Sites that may be one hospital are held out together: {joined}. {remedy}")


def _split_folds(config: Config, cohort: Cohort) -> tuple[Cohort, dict[str, int]]:
    samples, counts = cohort.samples, Counter(cohort.samples["split"])
    if not any(counts):
        raise InputError(f"{cohort.source}: no column gives the split. Call one split, or set data.columns.split.")
    unsplit = samples["where"][samples["split"] == ""]
    refuse_rows("Bad values", (([where], f"{where}: the split is missing. Fill it in.") for where in unsplit))
    usual = ([name for name in names if name in counts] for names in TESTING_SPLITS)
    tested = [value_key(name) for name in config.eval.test] or next(filter(None, usual), [])
    groups = {name: -1 for name in TRAINING_SPLITS if name in counts} | dict.fromkeys(tested, 0)
    if not tested or not set(tested) <= set(counts) or -1 not in groups.values():
        raise InputError(
            f"{cohort.source}: its splits are {listing(sorted(counts))}. One must be called train, and the one to "
            "score test or valid, or be named by eval.test."
        )
    if unused := sorted(set(counts) - set(groups)):
        note = f"{sum(counts[x] for x in unused)} scan(s) of the split(s) {listing(unused)} are not used."
        cohort = cohort.excluding(~samples["split"].isin(groups).to_numpy(), "in an unused split").warn(note)
    sides = cohort.samples["split"].map({name: "test" if fold == 0 else "train" for name, fold in groups.items()})
    _refuse_crossing(replace(cohort, samples=cohort.samples.assign(split=sides)), "split")
    if config.eval.folds:
        cohort = cohort.warn("eval.folds is not used, since the split is fixed.")
    return cohort, groups
