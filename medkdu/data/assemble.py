"""Builds a `Cohort` from tables: finds the columns, applies the site file, and checks the rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medkdu.data.cohort import Cohort
from medkdu.data.completing import completed
from medkdu.data.people import column_of_people, looks_like_an_id, with_rescans_as_one
from medkdu.data.sessions import with_sessions
from medkdu.data.sites import SiteFile, canonical_names, load_site_file, recognise
from medkdu.data.spelling import is_missing, site_key, tidy, usual_spellings, value_key
from medkdu.data.tables import (
    ROLES,
    Table,
    each,
    find_column,
    need_column,
    read_with_notes,
    require_whole_ids,
    without_missing,
)
from medkdu.errors import InputError, did_you_mean, listing, refuse_rows, with_private
from medkdu.recipe.sections.data import Columns, Data


def read_whole_table(section: str, data: Data, path: Path) -> Table:
    """Return a cohort's table with what BIDS's sessions files, `data.join` and `data.extract` add to it."""
    table = read_with_notes(path)
    if not data.stack:
        columns = site_settings(data)[2]
        stated = {role: [getattr(columns, role)] if getattr(columns, role) else names for role, names in ROLES.items()}
        roles = {role: find_column(table.cells, *names) for role, names in stated.items()}
        table = with_sessions(table, data.folder, roles)
    return completed(section, data, table)


def assemble(section: str, data: Data, tables: Sequence[Table]) -> Cohort:
    """`samples` also gets table and item, each row's file and its position there, for a layout to use."""
    label, site_file, columns = site_settings(data)
    samples = pd.concat([identify(table.path, table.cells, columns, section) for table in tables], ignore_index=True)
    if data.sites == "auto":
        return assemble(section, data.model_copy(update={"sites": recognise(samples["site"])}), tables)
    source = listing((table.path for table in tables), 3)
    cells = without_missing(pd.concat([table.cells for table in tables], ignore_index=True), data.missing)
    samples["order"] = range(len(samples))
    for name, groups in site_file.values.items():
        if column := find_column(cells, name):
            names = canonical_names(groups, value_key)
            cells[column] = [names.get(value_key(x), x) if isinstance(x, str) else x for x in cells[column]]

    notes = tuple(note for table in tables for note in table.notes)
    cohort = _exclude(Cohort(section, data, source, samples, cells, site_file, notes), label)
    cohort = cohort.without([fault for table in tables for fault in table.faults])
    cohort = cohort.sifted(_check_ids).sifted(lambda rest: name_sites(rest, label))
    cohort = cohort.take(cohort.ids.argsort())
    first = tables[0]
    roles = {role: role_column(first.path, first.cells, columns, role, section) for role in ROLES}
    cohort = replace(cohort, roles=roles)
    # In a listing of a folder, medkdu has named the subjects itself.
    return cohort if first.path.is_dir() or columns.family == "none" else with_rescans_as_one(cohort)


def site_settings(data: Data) -> tuple[str, SiteFile, Columns]:
    """The site file's name and content, and its columns with the recipe's over them."""
    label, site_file = load_site_file(data.sites) if data.sites not in (None, "auto") else ("", SiteFile())
    return label, site_file, site_file.columns.model_copy(update=data.columns.model_dump(exclude_none=True))


def identify(path: Path, cells: pd.DataFrame, columns: Columns, section: str) -> pd.DataFrame:
    """Who and where each row is. A sample's id is its own column, or study/participant/session/run."""
    found = {role: role_column(path, cells, columns, role, section) for role in ROLES}
    if found["subject"] is None and found["id"] is None:
        raise InputError(
            f"{path}: no column names the subjects. Call one participant_id, or set "
            f"{section}.columns.subject to one of: {listing(cells, 40)}."
        )
    for name in filter(None, (found["id"], found["subject"])):
        require_whole_ids(path, cells[name])
    found["participant"] = found.pop("subject") or found["id"]
    found["run"] = find_column(cells, "run")
    samples = pd.DataFrame({role: cells[name] if name else "" for role, name in found.items()}, dtype=object)
    for role in ("id", "participant", "session", "run", "study", "split", "path"):
        samples[role] = samples[role].mask(each(samples[role], is_missing), "")
    for role in ("id", "participant", "session", "study"):
        samples[role] = each(samples[role], tidy)
    studies = usual_spellings(samples["study"], value_key)
    samples["study"] = each(samples["study"], lambda study: studies[value_key(study)])
    samples["split"] = each(samples["split"], value_key)

    def joined(*roles: str) -> list[str]:
        return ["/".join(filter(None, parts)) for parts in samples[list(roles)].to_numpy()]

    samples["subject"] = joined("study", "participant")
    if found["id"] in (None, found["participant"]):
        samples["id"] = joined("study", "participant", "session", "run")
    samples["where"] = [f"{path}, row {row}" for row in cells.index]
    return samples.assign(table=path, item=range(len(cells)))


def role_column(path: Path, cells: pd.DataFrame, columns: Columns, role: str, section: str) -> str | None:
    name = getattr(columns, role)
    if name is None:
        usual = find_column(cells, *ROLES[role])
        names_scans = role == "subject" and usual in (None, role_column(path, cells, columns, "id", section))
        return (column_of_people(cells) or usual) if names_scans else usual
    return None if name == "none" else need_column(cells, name, path, f"{section}.columns.{role}")


def _exclude(cohort: Cohort, label: str) -> Cohort:
    for rule in cohort.site_file.exclude:
        column = cohort.text(rule.column, f"exclude, in {label}").fillna("")
        out = column.map(value_key).isin([value_key(value) for value in rule.values]).to_numpy()
        if out.any():
            note = with_private(
                f"The site file excludes {out.sum()} scan(s): {tidy(rule.reason)}",
                f"{label}: {listing(sorted(cohort.ids[out]))}.",
            )
            cohort = cohort.excluding(out, rule.reason.rstrip(".")).warn(note)
    if not len(cohort):
        raise InputError(f"{cohort.source}: {label} excludes every row. Check its `exclude` list.")
    return cohort


def name_sites(cohort: Cohort, label: str) -> Cohort:
    samples, declared = cohort.samples, cohort.site_file.sites
    names = canonical_names(declared, site_key)
    if not declared:
        names = usual_spellings((tidy(site) for site in samples["site"] if not is_missing(site)), site_key)
    sites = each(samples["site"], lambda site: names.get(site_key(site), "")).tolist()
    unknown = samples[[not new and not is_missing(old) for new, old in zip(sites, samples["site"], strict=True)]]
    remedy = f"Correct it, or name a site file that lists it with {cohort.section}.sites=FILE."
    refuse_rows(
        "Sites",
        (
            (rows, f'{rows.iloc[0]}: site "{site}" is not in {label}.{did_you_mean(site, declared)} {remedy}')
            for site, rows in unknown.groupby("site")["where"]
        ),
    )
    samples["site"] = sites
    return cohort


def _check_ids(cohort: Cohort) -> Cohort:
    samples = cohort.samples
    unnamed = samples[(samples["id"] == "") | (samples["participant"] == "")]
    refuse_rows("Ids", (([x], f"{x}: the id is missing. Fill it in, or remove the row.") for x in unnamed["where"]))
    remedy = _remedy_for_repeated_ids(cohort) if samples["id"].duplicated().any() else ""
    refuse_rows(
        "Ids",
        (
            (rows, f'{rows.iloc[1]}: the id "{name}" is also at {rows.iloc[0]}. {remedy}')
            for name, rows in samples[samples.duplicated("id", keep=False)].groupby("id")["where"]
        ),
    )
    return cohort


def _remedy_for_repeated_ids(cohort: Cohort) -> str:
    remedy = "Remove the repeat, or add a session column if the person was scanned more than once."
    for name, column in cohort.cells.items():
        if looks_like_an_id(name) and column.notna().all() and column.is_unique:
            return f'{remedy} If "{name}" names the scans, set {cohort.section}.columns.id="{name}".'
    return remedy
