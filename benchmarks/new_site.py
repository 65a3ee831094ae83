"""What `medkdu calibrate` gains at each held-out site of 40 people or more, with 20 of them.

    python benchmarks/new_site.py RUN...
    python benchmarks/new_site.py --commands TABLE DIR

A RUN is a leave-site-out study of age, and its held-out predictions are calibrated with 200 draws of the people. With
--commands, each such site of a table of features is taken out, and goes through run, calibrate and predict 10 times.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import medkdu
from medkdu.cohort.hospitals import hospitals_of
from medkdu.console import quiet
from medkdu.data.sites import SiteFile
from medkdu.evaluation import new_site
from medkdu.files import read_json

LOCAL_PEOPLE = 20
SMALLEST_SITE = 40


def scores(before: np.ndarray, after: np.ndarray, margin: float, truth: np.ndarray) -> dict[str, float]:
    return {
        "offset before": abs(np.mean(before - truth)),
        "offset": abs(np.mean(after - truth)),
        "MAE before": np.abs(before - truth).mean(),
        "MAE": np.abs(after - truth).mean(),
        "half width": margin,
        "coverage, %": 100 * np.mean(np.abs(after - truth) <= margin),
    }


def large_sites(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    return [(site, rows) for site, rows in table.groupby("site") if len(rows) >= SMALLEST_SITE]


def from_predictions(run: Path) -> list[dict]:
    table = pd.read_csv(run / "predictions.csv")
    table = table[(table["model"] == read_json(run / "results.json")["headline"]) & (table["target"] == "age")]
    found = []
    for site, rows in large_sites(table):
        predicted, truth = rows[["prediction", "truth"]].to_numpy(float).T
        for draw in range(200):
            local = np.random.default_rng(draw).permutation(len(rows)) < LOCAL_PEOPLE
            line = new_site.correct_value(predicted[local], truth[local])
            after = line.slope * predicted[~local] + line.intercept
            found.append(
                {"site": site} | scores(predicted[~local], after, new_site.local_margin(line.errors), truth[~local])
            )
    return found


def from_commands(file: Path, home: Path) -> list[dict]:
    table = pd.read_csv(file)
    table = table[~table.iloc[:, 1:].duplicated()]
    sites = table["site"].unique()
    hospitals = hospitals_of(sites, SiteFile())
    found = []
    for site, rows in large_sites(table):
        others = table[table["site"].map(hospitals) != hospitals[site]]
        keys = {
            "data.table": others,
            "eval.targets": "age",
            "eval.folds": 5,
            "eval.report": False,
            "data.skip_bad": True,
        }
        medkdu.run("table", home / site, keys)
        before = medkdu.predict(home / site, rows)["age"].to_numpy()
        for draw in range(10):
            local = np.random.default_rng(draw).permutation(len(rows)) < LOCAL_PEOPLE
            after = medkdu.predict(medkdu.calibrate(home / site, rows[local], home / f"{site}-{draw}"), rows[~local])
            margin = (after["age_high"] - after["age"]).mean()
            truth = rows["age"].to_numpy()[~local]
            found.append({"site": site} | scores(before[~local], after["age"].to_numpy(), margin, truth))
    return found


def show(title: object, found: list[dict]) -> None:
    by_site = pd.DataFrame(found).groupby("site").mean()
    by_site.loc["Mean over sites"] = by_site.mean()
    print(title, by_site.round(2).to_string(), sep="\n", end="\n\n")


if __name__ == "__main__":
    if sys.argv[1] == "--commands":
        with quiet(True):
            rows = from_commands(Path(sys.argv[2]), Path(sys.argv[3]))
        show(sys.argv[2], rows)
    else:
        for name in sys.argv[1:]:
            show(name, from_predictions(Path(name)))
