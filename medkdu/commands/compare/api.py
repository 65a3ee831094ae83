"""Compares runs, and writes the table as HTML, CSV, LaTeX and JSON."""

from collections.abc import Sequence
from pathlib import Path

from medkdu.commands.compare.arms import named_arms, run_names
from medkdu.commands.compare.runs import load_runs, shared_targets
from medkdu.commands.compare.table import compare_all
from medkdu.files import atomic_folder, require_new, write_csv, write_json, write_text
from medkdu.reports import comparison
from medkdu.reports.findings import by_run


def compare(paths: Sequence[Path], out: Path | None, resamples: int) -> str:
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
        "resamples": resamples,
        "runs": {name: [names[run.path] for run in seeds] for name, seeds in arms.items()},
        "rows": compare_all(arms, targets),
        "warnings": by_run({names[run.path]: run.warnings(shared=True) for run in runs}),
    }
    text = comparison.as_text(content | {"warnings": by_run({names[run.path]: run.warnings() for run in runs})})
    if out is None:
        return f"{text}\n\nAdd --out DIR for the forest plot, CSV and LaTeX."
    with atomic_folder(out.absolute()) as scratch:
        write_json(scratch / "comparison.json", content)
        write_csv(scratch / "comparison.csv", *comparison.as_cells(content))
        write_text(scratch / "comparison.tex", comparison.as_latex(content))
        write_text(scratch / "comparison.html", comparison.as_html(content))
    return f"{text}\n\nThe table and forest plot: {out / 'comparison.html'}"
