"""Stored predictions that are not whole give an error, and no score."""

import shutil

import pandas as pd
import pytest
from support import command

from medkdu.errors import DamagedFileError
from medkdu.runs.folder import RunFolder
from medkdu.runs.predictions import FinishedRun, load_run

DAMAGE = {
    "empty": lambda text: b"",
    "only the header": lambda text: text[: text.index(b"\n") + 1],
    "cut in the middle": lambda text: text[: len(text) // 2],
    "cut in the last number": lambda text: text[:-4],
    "cut at a line's end": lambda text: text[: text.rindex(b"\n", 0, -1) + 1],
    "zeroed": lambda text: text[:500] + bytes(300) + text[800:],
    "a repeated row": lambda text: text + text[text.rindex(b"\n", 0, -1) + 1 :],
    "no number": lambda text: text[:-2] + b"x\n",
    "a lost column": lambda text: text.replace(b"truth,", b"", 1),
}


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("fits", "figures", "model"))


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", DAMAGE)
def test_report_and_compare_name_the_file(run, tmp_path, capsys, damage, has_checksums):
    if not has_checksums:  # as in the first two releases
        (run / "checksums.json").unlink()
    path = run / "predictions.csv"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for words in (["compare", run], ["report", run, "--out", tmp_path / "paper"]):
        assert command(*words) == 2
        assert f"{path}: the file is missing, cut short or damaged" in capsys.readouterr().err
    assert not (tmp_path / "paper").exists()


def test_one_changed_digit_is_noticed(run):
    path = run / "predictions.csv"
    path.write_text(path.read_text().replace(",0.", ",0.0", 1))
    with pytest.raises(DamagedFileError, match="not what was written"):
        load_run(run)


def test_sure_predictions_are_not_scored_without_their_log_odds(run):
    (run / "log_odds.csv").unlink(missing_ok=True)
    table = pd.read_csv(run / "predictions.csv", dtype=str).assign(prediction="1.0")
    stored = FinishedRun(run, {}, None, RunFolder(run).read_results(), table)
    with pytest.raises(DamagedFileError, match=r"log_odds\.csv"):
        stored.predictions(stored.target("diagnosis"), "raw")
