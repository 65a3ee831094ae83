"""Compares runs, and writes the table as HTML, CSV, LaTeX and JSON."""

from collections.abc import Sequence
from pathlib import Path

from medkdu.commands.compare.arms import named_arms, run_names
from medkdu.commands.compare.runs import load_runs, shared_targets
from medkdu.commands.compare.table import compare_all
from medkdu.errors import shareable
from medkdu.files import atomic_folder, require_new, write_csv, write_json, write_text
from medkdu.reports import comparison
from medkdu.reports.findings import as_one_warning, baseline_alerts, by_run, data_warnings, is_weighted
from medkdu.reports.privacy import shared_warnings, without_folders
from medkdu.runs.folder import SCORE_AGAIN, RunFolder
from medkdu.runs.predictions import FinishedRun

_EARLIER_PREDICTIONS = (
    "These predictions were made by an earlier medkdu, which neither calibrated them nor checked them for a failure "
    f"at a site. The scores and intervals here are today's. {SCORE_AGAIN}"
)
_EARLIER_RULES = (
    "Its own report was scored by earlier rules, in which every site counted equally. The scores here are today's, of "
    "the same predictions."
)


def compare(paths: Sequence[Path], out: Path | None) -> str:
    """Return the table as text. With `out`, write it there in every format too."""
    if out:
        require_new(out, folder=True)
    runs = load_runs(paths)
    targets = shared_targets(runs)
    arms = named_arms(runs)
    names = run_names(runs)
    content = {
        "simulated": any(run.results["simulated"] for run in runs),
        "protocol": runs[0].results["protocol"],
        "runs": {name: [names[run.path] for run in seeds] for name, seeds in arms.items()},
        "rows": compare_all(arms, targets),
        "warnings": by_run({names[run.path]: _warnings(run, shared=True) for run in runs}),
    }
    text = comparison.as_text(content | {"warnings": by_run({names[run.path]: _warnings(run) for run in runs})})
    if out is None:
        return f"{text}\n\nAdd --out DIR for the forest plot, CSV and LaTeX."
    with atomic_folder(out.absolute()) as scratch:
        write_json(scratch / "comparison.json", content)
        write_csv(scratch / "comparison.csv", *comparison.as_cells(content))
        write_text(scratch / "comparison.tex", comparison.as_latex(content))
        write_text(scratch / "comparison.html", comparison.as_html(content))
    return f"{text}\n\nThe table and forest plot: {out / 'comparison.html'}"


def _warnings(run: FinishedRun, shared: bool = False) -> list[str]:
    """Return what still holds once the predictions are scored anew. If `shared`, without ids and paths."""
    results = run.results
    warnings = [*filter(None, [RunFolder(run.path).objective_warning()]), *as_one_warning(results)]
    warnings += baseline_alerts(results)  # a comparison shows those models too
    if results["scoring"] == 1:
        warnings += [_EARLIER_PREDICTIONS, *run.tie_warnings()]
        results = results | {"warnings": [x for x in results["warnings"] if not x.endswith("too narrow.")]}
    elif not is_weighted(results):
        warnings.append(_EARLIER_RULES)
    if shared:
        return [*without_folders(list(map(shareable, warnings))), *shared_warnings(results)]
    return warnings + data_warnings(results)
