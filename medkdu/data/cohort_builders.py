"""Builds a `Cohort`: from tables of scans, from a table of pictures, or from a folder that has no table.

Each way ends in `build_cohort`, which finds the columns, applies the site file and checks the rows. A folder without
a table is enough for pretraining, which needs no target or site.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medkdu.data.channels import without_extension
from medkdu.data.cohort import Cohort
from medkdu.data.file_search import at_listed_paths, tables_in
from medkdu.data.people import column_of_people, person_in_path, with_participants_from_paths, with_rescans_as_one
from medkdu.data.sites import SiteFile, canonical_names, load_site_file, recognise
from medkdu.data.tables.headers import ROLES, find_column, looks_like_an_id, need_column
from medkdu.data.tables.joins import with_joins, with_sessions
from medkdu.data.tables.numbers import require_whole_ids
from medkdu.data.tables.reader import Table, read_with_notes
from medkdu.data.tables.spelling import (
    TESTING_SPLITS,
    TRAINING_SPLITS,
    is_missing,
    map_cells,
    site_key,
    tidy,
    usual_spellings,
    value_key,
    without_missing,
)
from medkdu.errors import InputError, did_you_mean, listing, refuse_rows, with_private
from medkdu.recipe.data_keys import Columns, Data
from medkdu.recipe.schema import Config

SPLIT_FOLDERS = sum(TESTING_SPLITS, TRAINING_SPLITS)

_SESSION = re.compile(r"(?<![A-Za-z0-9])(ses-[A-Za-z0-9]+)")


def read_whole_table(section: str, data: Data, path: Path) -> Table:
    """Return a cohort's table with what BIDS's sessions files, `data.join` and `data.extract` add to it."""
    table = read_with_notes(path)
    if not data.stack:
        columns = site_settings(data)[2]
        stated = {role: [getattr(columns, role)] if getattr(columns, role) else names for role, names in ROLES.items()}
        roles = {role: find_column(table.cells, *names) for role, names in stated.items()}
        table = with_sessions(table, data.folder, roles)
    return with_joins(section, data, table)


def build_cohort(section: str, data: Data, tables: Sequence[Table]) -> Cohort:
    """Return the checked cohort of some tables. `section` is the recipe's name for it.

    `samples` also gets table and item, each row's file and its position there, for a layout to use.
    """
    label, site_file, columns = site_settings(data)
    samples = pd.concat(
        [identify_rows(table.path, table.cells, columns, section) for table in tables], ignore_index=True
    )
    if data.sites == "auto":
        return build_cohort(section, data.model_copy(update={"sites": recognise(samples["site"])}), tables)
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
    """Return the site file's name and content, and its columns with the recipe's over them."""
    label, site_file = load_site_file(data.sites) if data.sites not in (None, "auto") else ("", SiteFile())
    return label, site_file, site_file.columns.model_copy(update=data.columns.model_dump(exclude_none=True))


def identify_rows(path: Path, cells: pd.DataFrame, columns: Columns, section: str) -> pd.DataFrame:
    """Return who and where each row is. A sample's id is its own column, or study/participant/session/run."""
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
        samples[role] = samples[role].mask(map_cells(samples[role], is_missing), "")
    for role in ("id", "participant", "session", "study"):
        samples[role] = map_cells(samples[role], tidy)
    studies = usual_spellings(samples["study"], value_key)
    samples["study"] = map_cells(samples["study"], lambda study: studies[value_key(study)])
    samples["split"] = map_cells(samples["split"], value_key)

    def joined(*roles: str) -> list[str]:
        return ["/".join(filter(None, parts)) for parts in samples[list(roles)].to_numpy()]

    samples["subject"] = joined("study", "participant")
    if found["id"] in (None, found["participant"]):
        samples["id"] = joined("study", "participant", "session", "run")
    samples["where"] = [f"{path}, row {row}" for row in cells.index]
    return samples.assign(table=path, item=range(len(cells)))


def role_column(path: Path, cells: pd.DataFrame, columns: Columns, role: str, section: str) -> str | None:
    """Return the column that holds a role: the one that `columns` names, or else one with a usual header."""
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
    """Give each site its canonical name, and refuse those that the site file called `label` does not list."""
    samples, declared = cohort.samples, cohort.site_file.sites
    names = canonical_names(declared, site_key)
    if not declared:
        names = usual_spellings((tidy(site) for site in samples["site"] if not is_missing(site)), site_key)
    sites = map_cells(samples["site"], lambda site: names.get(site_key(site), "")).tolist()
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


def cohort_of_pictures(section: str, data: Data, path: Path) -> Cohort:
    """Read a table with a path column. A picture's id is its path, unless it has one."""
    table = read_whole_table(section, data, path)
    columns = site_settings(data)[2]
    found = {role: role_column(path, table.cells, columns, role, section) for role in ROLES}
    if not found["path"]:
        raise InputError(
            f"{path}: no column gives the images' files. Call one path, or set {section}.columns.path to one of: "
            f"{listing(table.cells, 40)}."
        )
    # Among pictures, "study" is a visit. Taken for a cohort, it would split one patient into several.
    roles = {"study": columns.study or "none"}
    if not found["id"]:
        roles["id"] = found["path"]
    if found["subject"] == found["path"]:  # the files are named for the people
        roles["subject"] = found["path"]
    table = _one_row_a_picture(table, [name for name in dict.fromkeys(found.values()) if name], found["path"])
    with_roles = data.model_copy(update={"columns": data.columns.model_copy(update=roles)})
    cohort = build_cohort(section, with_roles, [table]).sifted(at_listed_paths)
    return with_participants_from_paths(replace(cohort, data=cohort.data.model_copy(update={"columns": data.columns})))


def _one_row_a_picture(table: Table, roles: list[str], path: str) -> Table:
    """Merge the rows that an archive gives each box or finding. Where they differ, a cell lists all values."""
    is_repeated = table.cells.duplicated(roles, keep=False) & (table.cells[path] != "")
    if not is_repeated.any():
        return table
    pictures = table.cells[is_repeated].groupby(roles, sort=False).ngroup()
    merged = table.cells[is_repeated].groupby(pictures).agg(_all_values)
    first_rows = pictures.drop_duplicates()
    cells = table.cells.drop(index=pictures.index.difference(first_rows.index))
    differing = [name for name in cells if (merged[name].to_numpy() != cells.loc[first_rows.index, name]).any()]
    cells.loc[first_rows.index] = merged.to_numpy()
    note = f"{len(merged)} image(s) have several rows, and count once."
    if differing:
        note += f" Their rows differ in {listing(differing)}, so those cells list all values, as in a|b."
    return table.changed(cells, [note])


def _all_values(cells: Iterable[str]) -> str:
    given = usual_spellings((text for text in cells if not is_missing(text)), value_key)
    return "|".join(sorted(given.values()))


def goes_without_table(data: Data, config: Config) -> bool:
    """Return whether the folder has no table, and the recipe asks for no target that one would hold."""
    return not config.eval.targets and data.table is None and not tables_in(data.folder)


def cohort_of_files(section: str, data: Data, sources: Sequence[tuple[Path, int]]) -> Cohort:
    """Return a sample for each file under the root, or each position in one, with what its path says of it."""
    root = data.folder
    if not sources:
        raise InputError(f"{root}: it holds neither a table nor any scans. Check {section}.root and the modality.")
    # A file that a link leads to a second time is one sample.
    distinct: dict[tuple[Path, int], tuple[Path, int]] = {}
    for path, item in sources:
        distinct.setdefault((path.resolve(), item), (path, item))
    files = pd.DataFrame(distinct.values(), columns=["path", "item"])
    # The recipe may name a stack that lies elsewhere.
    relative = [path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name for path in files["path"]]
    ids = _ids_of_files(relative, files["item"].tolist())
    subjects = list(map(person_in_path, relative))
    cells = pd.DataFrame(
        {
            "id": ids,
            "participant_id": [subject or name for subject, name in zip(subjects, ids, strict=True)],
            "session": [_session(path) for path in relative],
            "split": [_split(path) for path in relative],
        },
        dtype=object,
    )
    knows_people = all(subjects)
    cohort = replace(cohort_of_listing(section, data, cells, files), knows_people=knows_people)
    if knows_people:
        return cohort
    return cohort.warn(
        f"{section}.root has no table. Where a path names no subject, as sub-01 does, a later leak audit knows the "
        "scan and not the person."
    )


def cohort_of_listing(section: str, data: Data, cells: pd.DataFrame, files: pd.DataFrame) -> Cohort:
    """Return the cohort of a table that medkdu made itself. `files` has the path and item of each of its rows."""
    # The recipe's column names are those of a user's table.
    roles = Columns(subject="participant_id") if "participant_id" in cells else Columns()
    cohort = build_cohort(section, data.model_copy(update={"columns": roles}), [Table(data.folder, cells)])
    rows = cohort.samples["order"].to_numpy()
    samples = cohort.samples.assign(
        path=files["path"].to_numpy()[rows],
        item=files["item"].to_numpy()[rows],
        where=f"{data.folder}, " + cohort.samples["id"],
    )
    return replace(cohort, samples=samples, data=data)


def _ids_of_files(paths: list[str], items: list[int]) -> list[str]:
    """Return the files' names without extensions, or where those repeat, their whole paths."""
    positions = [f"-{item:06d}" if item >= 0 else "" for item in items]
    names = [without_extension(path.rpartition("/")[2]) for path in paths]
    ids = [name + position for name, position in zip(names, positions, strict=True)]
    if len(set(ids)) == len(ids):
        return ids
    return [path + position for path, position in zip(paths, positions, strict=True)]


def _session(path: str) -> str:
    match = _SESSION.search(path)
    return match[1] if match else ""


def _split(path: str) -> str:
    folder = path.partition("/")[0].lower()
    return folder if folder in SPLIT_FOLDERS else ""
