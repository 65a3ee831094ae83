"""A sweep's folder: one run folder for each combination of values, and their scores side by side."""

from pathlib import Path

from medkdu.config.recipes import Sweep
from medkdu.errors import InputError, listing
from medkdu.files import read_json, write_csv, write_json
from medkdu.study.folder import RunFolder


def check_folder(sweep: Sweep, out: Path) -> None:
    if out.exists() and not (out / "sweep.json").exists():
        others = (
            [path.name for path in sorted(out.iterdir()) if not path.name.startswith(".")]
            if out.is_dir()
            else [out.name]
        )
        if others:
            raise InputError(f"{out}: this is not a sweep's folder ({listing(others, 4)}). Choose another --out.")
    for point in sweep.points:
        RunFolder(out / point.name).check(point.config)


def write_summary(sweep: Sweep, out: Path) -> None:
    """Runs of an earlier sweep into this folder stay listed."""
    earlier = read_json(out / "sweep.json")["runs"] if (out / "sweep.json").exists() else []
    values = {run["folder"]: run["values"] for run in earlier} | {point.name: point.values for point in sweep.points}
    runs = []
    for name, chosen in values.items():
        results = RunFolder(out / name).results
        runs.append(
            {"folder": name, "values": chosen, "scores": read_json(results)["scores"] if results.exists() else []}
        )
    write_json(out / "sweep.json", {"runs": runs})
    keys, fields = list({key: None for run in runs for key in run["values"]}), ["model", "target", "metric", "value"]
    rows = [
        [*map(run["values"].get, keys), *map(score.get, fields), *score["ci95"], " ".join(score["marks"])]
        for run in runs
        for score in run["scores"]
    ]
    write_csv(out / "sweep.csv", [*keys, *fields, "low", "high", "marks"], rows)
