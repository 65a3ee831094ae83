"""Times how soon bad input is refused, in a fresh process each time: python benchmarks/startup.py [REPEATS]

A mistyped key or a missing file should take under 2 s, and a bad table under 4 s.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import TINY, table_of, write_cohort

# Each case's recipe, its changes, and words of the message that it must end with.
CASES = {
    "A mistyped key": (TINY, {"train.epoch": "1"}, "unknown key"),
    "A missing recipe": ("absent.yaml", {}, "no such file"),
    "A missing data folder": (TINY, {"data.root": "absent"}, "no such folder"),
    "A table without the target's column": (TINY, {"data.table": "no-target.csv"}, 'no column "diagnosis"'),
    "A table with a bad cell": (TINY, {"data.table": "bad-cell.csv"}, "forty"),
}


def seconds_until_refused(words: list[str], message: str, folder: Path) -> float:
    environment = os.environ | {"MEDKDU_CACHE": str(folder / "cache")}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if not done.returncode or message not in done.stderr:
        sys.exit(f"It was not refused as expected:\n{done.stderr}")
    return seconds


def main(folder: Path, repeats: int) -> None:
    table = table_of(write_cohort(folder / "scans"))
    table.drop(columns="diagnosis").to_csv(folder / "no-target.csv", index=False)
    table.loc[3, "age"] = "forty"
    table.to_csv(folder / "bad-cell.csv", index=False)

    print(f"{'Median seconds':38}{'medkdu run':>12}{'medkdu.run()':>14}")
    for case, (recipe, changes, message) in CASES.items():
        keys = {"data.root": "scans", **changes}
        in_a_shell = ["-m", "medkdu", "run", str(recipe), *(f"{key}={value}" for key, value in keys.items())]
        in_python = ["-c", f"import medkdu; medkdu.run({str(recipe)!r}, 'run', {keys!r})"]
        medians = [
            statistics.median(seconds_until_refused(words, message, folder) for _ in range(repeats))
            for words in ([*in_a_shell, "--out", "run"], in_python)
        ]
        print(f"{case:38}{medians[0]:12.2f}{medians[1]:14.2f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 3)
