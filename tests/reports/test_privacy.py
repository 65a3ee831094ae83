"""What is meant to be shared holds no participant's id, no absolute path and no single scan. check.html does."""

import base64
import re
import shutil

import pytest
from support import editing, run_tiny, write_cohort

import medkdu
from medkdu.errors import with_private
from medkdu.files import read_json, write_json
from medkdu.reports.privacy import without_folders

pytestmark = pytest.mark.figures

SHARED = ["report.html", "*.md", "references.bib", "scores.csv", "tables/*", "figures/*.svg", "figures/*.md", "compar*"]
ID = "zqx"
HOME = "ward 7"


def leaks(folder):
    """Return each shareable file's lines that hold an id, or a folder of the study's paths."""
    paths = [path for pattern in SHARED for path in folder.glob(pattern)]
    assert len(paths) >= 4
    texts = {path.name: re.sub(r"base64,[\w+/=\s]+", "", path.read_text()) for path in paths}
    found = {name: re.findall(rf".*(?:{ID}\d|{HOME}|pytest-).*", text) for name, text in texts.items()}
    return {name: lines for name, lines in found.items() if lines}


def messy_cohort(root, sites, **options):
    """One scan is missing, one is a copy, one label is unreadable, one age is missing and one is odd."""
    write_cohort(root, sites, **options)
    with editing(root) as table:
        (root / table["path"][0]).unlink()
        shutil.copy(root / table["path"][1], root / table["path"][2])
        table.loc[3, "diagnosis"] = "patinet"
        table.loc[[4, 5], "age"] = ["n/a", "999"]
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("privacy") / HOME
    root = messy_cohort(home / "data", {"alpha": (9, 6), "beta": (6, 6)}, prefix=ID)
    keys = {"prior__kind": "pca", "train__epochs": 1, "data__skip_bad": True, "eval__targets": "diagnosis"}
    keys["eval__skip"] = "random,prior"
    run_tiny(root, home / "run", cache=home / "cache", **keys)
    return home / "run"


def test_a_run_shows_its_people_in_the_private_page_alone(run):
    assert leaks(run) == {}
    assert "Missing files: 1 problem" in (run / "report.html").read_text()
    check = (run / "check.html").read_text()
    assert all(words in check for words in ("This page is private", f"{ID}000", HOME))
    views = re.search(r'Sample views</h2>\s*<figure[^>]*><img src="data:image/png;base64,([^"]+)', check)
    assert base64.b64decode(views[1]).startswith(b"\x89PNG")


def test_no_figure_but_the_mean_map_is_a_picture_of_scans(run):
    with_pictures = {path.stem for path in run.glob("figures/*.svg") if "<image" in path.read_text()}
    assert {name.partition("-")[0] for name in with_pictures} <= {"map", "embedding"}


def test_a_validation_shows_its_people_in_the_private_page_alone(run, tmp_path):
    new = messy_cohort(tmp_path / HOME, {"delta": (9, 7)}, prefix=f"{ID}9", seed=4)
    medkdu.validate(run, new / "participants.tsv", tmp_path / "out", {"data.skip_bad": True})
    assert leaks(tmp_path / "out") == {}
    assert f"{ID}9000" in (tmp_path / "out/check.html").read_text()


@pytest.mark.parametrize("scoring", [2, 3])
def test_a_report_and_a_comparison_leave_out_what_stored_warnings_say_of_people(run, tmp_path, monkeypatch, scoring):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)  # no figure shows a warning
    copy = shutil.copytree(run, tmp_path / HOME / "copy")
    results = read_json(copy / "results.json")
    warning = f"{tmp_path / HOME / 'table.csv'}: two rows are twins."
    warning = with_private(warning, f"{ID}555") if scoring == 3 else f"{warning} One is {ID}555."
    results["provenance"]["candidates"] = [f"prior.path={tmp_path / HOME / 'prior.npz'}"]
    results |= {"scoring": scoring, "warnings": [warning], "choices": {"0": results["provenance"]["candidates"][0]}}
    write_json(copy / "results.json", results)

    page = medkdu.report(copy, tmp_path / "paper").read_text()
    printed = medkdu.compare([copy], tmp_path / "compared")
    assert (leaks(tmp_path / "paper"), leaks(tmp_path / "compared")) == ({}, {})
    assert ("two rows are twins" if scoring == 3 else "An earlier medkdu gave 1 warning") in page
    assert f"{ID}555" in printed
    assert ["by earlier rules" in text for text in (page, printed)] == [scoring == 2] * 2


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "/home/ann/My Study/table.csv: ages are in months, and/or years.",
            "…/table.csv: ages are in months, and/or years.",
        ),
        ("model.weights=/runs/nih/model, prior.path=/a/b.npz", "model.weights=…/nih/model, prior.path=…/b.npz"),
        (r"The weights C:\Users\ann\best.pt were given.", "The weights …/best.pt were given."),
        ("timm/resnet18, n/a, 1 / 3, figures/flow.svg and https://example.org/a/b", None),
    ],
)
def test_absolute_paths_lose_their_folders_and_other_slashes_stay(text, shown):
    assert without_folders(text) == (shown or text)
