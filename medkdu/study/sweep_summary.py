"""Lists the scores of a sweep's runs side by side, in sweep.json and sweep.csv."""

from pathlib import Path
from typing import Any

from medkdu.files import write_csv, write_json
from medkdu.recipe.loading import Sweep
from medkdu.reports.findings import SWEEP_CAUTION, all_warnings
from medkdu.runs.folder import RunFolder
from medkdu.runs.sweeps import listed_runs


def write_summary(sweep: Sweep, out: Path) -> None:
    """Write both files. Runs of an earlier sweep into this folder stay listed."""
    values = {run["folder"]: run["values"] for run in listed_runs(out)}
    values |= {point.name: point.values for point in sweep.points}
    runs = [{"folder": name, "values": chosen, **_outcome(RunFolder(out / name))} for name, chosen in values.items()]
    write_json(out / "sweep.json", {"runs": runs, "note": SWEEP_CAUTION})

    keys = list(dict.fromkeys(key for run in runs for key in run["values"]))
    fields = ["model", "target", "metric", "value"]
    rows = []
    for run in runs:
        swept = [run["values"].get(key) for key in keys]
        for score in run["scores"]:
            low, high = score["ci95"] or (None, None)
            notes = [" ".join(score["marks"]), " ".join(run["warnings"]), SWEEP_CAUTION]
            rows.append([*swept, *(score[field] for field in fields), low, high, *notes])
    write_csv(out / "sweep.csv", [*keys, *fields, "low", "high", "marks", "warnings", "note"], rows)


def _outcome(run: RunFolder) -> dict[str, Any]:
    if not run.results.exists():
        return {"scores": [], "warnings": []}
    results = run.read_results()
    objective = run.objective_warning()
    warnings = ([objective] if objective else []) + all_warnings(results)
    return {"headline": results["headline"], "scores": results["scores"], "warnings": warnings}
