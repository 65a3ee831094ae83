"""A study of a table against the script that a researcher would write, each as a whole process.

python benchmarks/table_speed.py fcon1000.csv
"""

import os
import subprocess
import sys
import tempfile
import time

ROUNDS = 3


def plain_script(file: str) -> None:
    """Predict age from every measure with RidgeCV, and leave one site out at a time."""
    import numpy as np
    import pandas as pd
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    table = pd.read_csv(file)
    measures = table.select_dtypes("number").drop(columns=["age", "sex"])
    model = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 7, 21)))
    predicted = cross_val_predict(model, measures, table["age"], groups=table["site"], cv=LeaveOneGroupOut())
    print((predicted - table["age"]).abs().mean())


def cpu_and_clock_seconds(*words: str) -> tuple[float, float]:
    before, started = os.times(), time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True)
    after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    return used, time.perf_counter() - started


def main(file: str) -> None:
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as scratch:
            keys = [f"data.table={file}", "eval.targets=age", "eval.report=false", f"cache={scratch}/cache"]
            ours = cpu_and_clock_seconds("-m", "medkdu", "run", "table", *keys, "--out", f"{scratch}/run")
        theirs = cpu_and_clock_seconds(__file__, "--plain", file)
        for name, mine, plain in zip(("CPU", "Clock"), ours, theirs, strict=True):
            print(f"{name}: {mine:.1f} s against {plain:.1f} s, {mine / plain:.1f} times")


if __name__ == "__main__":
    if sys.argv[1] == "--plain":
        plain_script(sys.argv[2])
    else:
        main(sys.argv[1])
