"""Finds a cohort's tables and, for every row, its scan: by path, in a stack, or by id."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd

from medkdu.config.schema import Config, Data
from medkdu.data import tables
from medkdu.data.assemble import assemble
from medkdu.data.cohort import Cohort
from medkdu.data.finding import find_table, listed_paths, require_folder, visible
from medkdu.data.spelling import person_key
from medkdu.errors import InputError, listing, refuse
from medkdu.files import open_array
from medkdu.mri import volumes

_OPENBHB = "*/derivatives/sub-*/ses-*/sub-*_preproc-cat12vbm_desc-gm_T1w.npy"


def load_cohort(section: str, config: Config) -> Cohort:
    data: Data = getattr(config, section)
    require_folder(section, data)
    stacks = [data.stack] if data.stack else [] if data.pattern else _stacks(data.folder)
    cells = {path: tables.read_cells(path) for path in _find_tables(section, data, stacks)}
    cohort = assemble(section, data, cells)
    samples = cohort.samples
    if data.stack is None and (samples["path"] != "").any():
        samples = samples.assign(path=listed_paths(cohort), item=-1)
    elif stacks:
        paired = _pair(section, cells, stacks)
        samples = samples.assign(path=samples["table"].map(paired))
    else:
        paths, warnings = _paths_by_id(cohort)
        samples, cohort = samples.assign(path=paths, item=-1), cohort.warn(*warnings)
    array = next((path for path in samples["path"] if path.suffix.lower() == ".npy"), None)
    if array and not (data.orientation and data.voxel_mm):
        raise InputError(
            f"{array}: an .npy file has no header, so the recipe must describe it. For BHB, BIOBD and "
            f"OpenBHB, add {section}.orientation=LAS {section}.voxel_mm=1.5."
        )
    return replace(cohort, samples=samples)


def _stacks(folder: Path) -> list[Path]:
    """The .npy files that hold volumes along their first axis."""
    shapes = {path: open_array(path).shape for path in visible(folder, (".npy",))}
    return [path for path, shape in shapes.items() if len(shape) > 3 and shape[0] > 1]


def _find_tables(section: str, data: Data, stacks: list[Path]) -> list[Path]:
    found = visible(data.folder, tables.SUFFIXES)
    if len(stacks) > 1 and found and not data.table:
        return [path for path in found if "participants" in path.stem.lower()] or found
    return [find_table(section, data, found)]


def _pair(section: str, cells: dict[Path, pd.DataFrame], stacks: list[Path]) -> dict[Path, Path]:
    """Each table's stack is the one whose name starts most like its own."""
    paired: dict[Path, Path] = {}
    for table, rows in cells.items():
        shared = [_shared_start(table.name.lower(), stack.name.lower()) for stack in stacks]
        stack = stacks[shared.index(max(shared))]
        if shared.count(max(shared)) > 1 or stack in paired.values():
            raise InputError(
                f"{table}: its name does not tell which stack it describes ({listing(s.name for s in stacks)}). "
                f"Start both names alike, or set {section}.table and {section}.stack."
            )
        shape = open_array(stack).shape
        if len(shape) < 4 or shape[0] != len(rows):
            raise InputError(
                f"{table} has {len(rows)} rows, and {stack} has shape {shape}. They are matched row for row, "
                "so use the table that was written with the stack, and leave rows out with a site file."
            )
        paired[table] = stack
    if len(cells) > 1 and (unused := set(stacks) - set(paired.values())):
        raise InputError(f"{listing(sorted(unused))}: no table describes this stack. Add one, or move it away.")
    return paired


def _shared_start(a: str, b: str) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _paths_by_id(cohort: Cohort) -> tuple[list[Path], list[str]]:
    """Each row's only file that has its participant, and its session if it has one, in its path."""
    root, pattern, section = cohort.data.folder, cohort.data.pattern, cohort.section
    if pattern and Path(pattern).is_absolute():
        raise InputError(f"{section}.pattern is {pattern}. Give it relative to {section}.root.")
    files = sorted(root.glob(pattern)) if pattern else sorted(root.glob(_OPENBHB)) or sorted(root.rglob("*"))
    files = [f for f in files if f.name.lower().endswith(volumes.SUFFIXES) and not f.name.startswith(".")]
    if not files:
        raise InputError(
            f"{cohort.source} has no path column, and no scans were found under {root / (pattern or '')}. "
            f"Add that column, or check {section}.root and {section}.pattern."
        )
    words = {file: _words(file.relative_to(root)) for file in files}
    index = defaultdict(list)
    for file, found in words.items():
        for word in found:
            index[word].append(file)
    paths, problems = [], []
    for sample in cohort.samples.itertuples():
        matches = index[f"sub:{person_key(sample.participant)}"] or index[person_key(sample.participant)]
        if sample.session:
            wanted = f"ses:{person_key(sample.session)}"
            matches = [f for f in matches if wanted in words[f] or not any(w[:4] == "ses:" for w in words[f])]
        if len(matches) != 1:
            cause = f"several files ({listing((f.relative_to(root) for f in matches), 3)})" if matches else "no file"
            problems.append(
                f'{sample.where}: "{sample.id}" matches {cause} under {root}. Add a path column, '
                f"choose files with {section}.pattern=GLOB, or remove the row."
            )
        paths += matches
    refuse(problems)
    spare = [file.relative_to(root) for file in sorted(set(files) - set(paths))]
    return paths, [f"{len(spare)} scan(s) under {root} are not used: {listing(spare, 5)}."] if spare else []


def _words(path: Path) -> set[str]:
    """What a path could be naming. BIDS labels are marked, so that session 1 is never taken for subject 1."""
    text = path.as_posix()
    labels = {f"{kind}:{person_key(name)}" for kind, name in re.findall(r"(sub|ses)-([A-Za-z0-9]+)", text)}
    for part in re.sub(r"(ses|run)-[A-Za-z0-9]+", "", text).split("/"):
        # CAT12 puts its prefix straight before the name.
        pieces = re.split(r"([_.-])", re.sub(r"^(s\d*)?m?0?wp[123]", "", part))
        spans = [(a, b) for a in range(0, len(pieces), 2) for b in range(a + 1, len(pieces) + 1, 2)]
        labels |= {person_key("".join(pieces[a:b])) for a, b in spans}
    return labels
