"""Writes a finished run's report anew, from its folder alone."""

from pathlib import Path

from medkdu.errors import InputError, listing
from medkdu.files import atomic_folder, require_new
from medkdu.recipe.yaml_files import read_yaml
from medkdu.reports.content import read_content
from medkdu.reports.writing import write_report
from medkdu.runs.folder import RunFolder
from medkdu.runs.sweeps import listed_runs


def report(path: Path, out: Path) -> Path:
    """Write the page and all files for a paper into the new folder `out`, and return the page."""
    run = RunFolder(path.expanduser().resolve())
    out = out.expanduser().resolve()
    _require_finished(run)
    require_new(out, folder=True)
    _require_outside_the_data(out, run)

    content = read_content(run)
    with atomic_folder(out) as scratch:
        write_report(content, scratch)
    return out / "report.html"


def _require_finished(run: RunFolder) -> None:
    folders = [each["folder"] for each in listed_runs(run.path)]
    if folders:
        raise InputError(f"{run.path}: this is a sweep. Give one of its runs ({listing(folders, 4)}), or compare them.")
    if not run.results.is_file():
        raise InputError(f"{run.path}: this is no finished run. Check the path, or finish it with medkdu run.")


def _require_outside_the_data(out: Path, run: RunFolder) -> None:
    recipe = read_yaml(run.recipe) if run.recipe.is_file() else {}
    for section in ("data", "pretrain_data"):
        root = (recipe.get(section) or {}).get("root")
        if root and out.is_relative_to(Path(root).resolve()):
            raise InputError(f"{out}: the report would be written into the data folder {root}. Choose another --out.")
