"""The page, figures, tables and texts of a run say what the run did, and `medkdu report` writes them again."""

import ast
import html
import os
import re
import shutil
import subprocess
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import command, editing, run_tiny, score, snapshot, write_cohort

import medkdu
from medkdu import InputError, reports
from medkdu.files import read_json
from medkdu.reports.answers import answers
from medkdu.reports.figures.canvas import wrapped
from medkdu.reports.figures.encoder_plots import plane_of
from medkdu.reports.findings import sentences
from medkdu.runs.folder import RunFolder

pytestmark = pytest.mark.figures

FOR_A_PAPER = ["report.html", "methods.md", "checklists.md", "references.bib", "scores.csv", "tables/*", "figures/*"]
NAMES = ["<script>alert(1)</script>", "=1+1", r"$\frac{$ 東京"]


def written(folder):
    paths = [path for pattern in FOR_A_PAPER for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def words_of(figure):
    return " ".join(text.text for text in ET.parse(figure).findall(".//{*}text"))


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    """A run of simulated data, whose sites have awkward names, and one of them only controls.

    Two rows are bad, two have no age, one of those no label at all, and another cohort is pretrained on.
    """
    home = tmp_path_factory.mktemp("messy")
    with editing(write_cohort(home / "data", dict(zip(NAMES, [(6, 6), (7, 5), (12, 0)], strict=True)))) as table:
        table["simulated"] = "yes"
        table.loc[[0, 13], "path"] = ["scans/lost.nii.gz", "scans/gone.nii.gz"]
        table.loc[[1, 2], "age"] = "n/a"
        table.loc[1, "diagnosis"] = "n/a"
    healthy = write_cohort(home / "healthy", {"lake": (7, 0), "hill": (7, 0)}, prefix="h", seed=5)
    keys = {"prior__kind": "pca", "data__skip_bad": True, "train__epochs": 3, "train__lr": 0.002}
    run_tiny(home / "data", home / "run", pretrain_data__root=healthy, eval__skip="random,prior", **keys)
    return home / "run"


def test_the_page_gives_the_finding_then_every_part(finished):
    page, results = (finished / "report.html").read_text(), RunFolder(finished).read_results()
    first = results["scores"][0]
    assert f"AUC of {first['value']:.3f} (95% interval {first['ci95'][0]:.3f} to" in sentences(results)[0]
    parts = [html.escape(answers(results, "kdu")["diagnosis"]), "<img", "<h2>Contents", "What went wrong</h2>"]
    parts += [html.escape(sentences(results)[0]), ">Cohort</h2>", "7 control, 5 patient"]
    parts += [
        ">Training</h2>",
        "Within-site AUC",
        "ROC and precision-recall",
        "Predicted against true",
        ">Warnings</h2>",
    ]
    places = [page.index(part) for part in parts]
    assert places == sorted(places)
    assert "are simulated" not in page
    assert page.partition("<h2>Contents")[0].count("<img") == len(results["targets"])
    assert "OpenBHB" not in page
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert all(link.startswith("data:image/svg+xml") or f'id="{link.removeprefix("#")}"' in page for link in links)


def test_users_text_stays_text(messy):
    page = (messy / "report.html").read_text()
    assert "<script" not in page
    assert all(html.escape(name) in page for name in NAMES)
    assert set(pd.read_csv(messy / "predictions.csv")["site"]) == {NAMES[0], "'=1+1", NAMES[2]}


def test_simulated_data_and_unscored_sites_are_declared(messy):
    page = (messy / "report.html").read_text()
    assert "These data are simulated" in page
    assert "On 2 simulated held-out sites" in page
    assert f"does not vary there: {NAMES[2]}" in page
    assert all("Simulated data" in figure.read_text() for figure in messy.glob("figures/*.svg"))
    assert all("simulated" in table.read_text() for table in (*messy.glob("tables/*"), messy / "methods.md"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_shows_every_figure_and_nothing_overflows(messy, tmp_path):
    # The page itself allows no script, so it is measured from a frame around it.
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{(messy / "report.html").as_uri()}" width="420" onload="const page = this.contentDocument;'
        "document.title = [page.images.length, [...page.images].filter(image => image.naturalWidth > 0).length,"
        ' page.documentElement.scrollWidth <= 420].join()"></iframe>'
    )
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-quic"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    shown = subprocess.run(
        ["chromium", *flags, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    figures = len(list(messy.glob("figures/*.svg")))
    assert f"<title>{figures},{figures},true</title>" in shown.stdout, shown.stderr


def test_every_figure_is_one_column_wide_in_both_formats_with_legible_text(finished):
    figures = sorted(finished.glob("figures/*.svg"))
    expected = {"flow", "roc-diagnosis", "precision-recall-diagnosis", "predicted-age", "embedding", "embedding-age"}
    assert expected <= {figure.stem for figure in figures}
    captions = (finished / "figures/captions.md").read_text()
    for figure in figures:
        assert ET.parse(figure).getroot().get("width") == "248.4pt"
        assert min(map(float, re.findall(r"font(?:-size)?: [^;]*?([\d.]+)px", figure.read_text()))) >= 7
        assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        assert f"`{figure.stem}`" in captions


def test_figures_and_printed_tables_use_the_readers_names_and_files_keep_the_ids(finished):
    shown = [*map(words_of, finished.glob("figures/*.svg")), *map(Path.read_text, finished.glob("tables/*.tex"))]
    shown += re.findall(r"<t[dh][ >].*?</t[dh]>", (finished / "report.html").read_text())
    assert re.findall(r"\b(?:kdu|raw|random)\b", " ".join(shown)) == []
    assert "Untrained encoder" in words_of(finished / "figures/scores-age-mae.svg")
    assert "Linear model on voxels" in (finished / "tables/scores.tex").read_text()
    assert {"kdu", "raw", "random"} <= set(pd.read_csv(finished / "scores.csv")["model"])


@pytest.mark.parametrize("name", ["Cambridge_Buckner", "Hôpital Henri-Mondor, Créteil", "Universitätsklinikum", "a"])
def test_a_long_name_is_wrapped_and_not_cut(name):
    lines = wrapped(name, 10).splitlines()
    assert "".join(lines).replace(" ", "") == name.replace(" ", "")
    assert max(map(len, lines)) <= 11


def test_a_table_without_covariates_has_no_demographics_and_cites_no_imaging_tool(tmp_path, capsys):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(60, 3)), columns=["left", "right", "middle"])
    table = table.assign(participant_id=range(60), site=["north", "south", "west"] * 20, sex=[0, 1, 1, 1] * 15)
    (tmp_path / "data").mkdir()
    table.to_csv(tmp_path / "data/t.csv", index=False)
    run = tmp_path / "run"
    assert command("run", "table", f"data.table={tmp_path / 'data/t.csv'}", "eval.targets=sex", "--out", run) == 0
    ending = capsys.readouterr().out
    assert "The saved model predicts sex at a new hospital with an AUC of" in ending
    assert len(ending.splitlines()) < 12

    page, methods = (run / "report.html").read_text(), (run / "methods.md").read_text()
    assert "15 coded 0, 45 coded 1" in page
    assert "15 coded 0, 45 coded 1" in methods
    assert "3 measures (left, right, middle)" in methods
    assert re.findall(r"(?i)monai|torch|bf16|fp32|demographics", methods + page.partition("<summary>Recipe")[0]) == []
    assert set(pd.read_csv(run / "scores.csv")["model"]) == {"features"}
    assert "demographics" not in medkdu.compare([run])


def test_the_map_of_an_embedding_is_its_principal_plane():
    features = np.random.default_rng(0).normal(size=(500, 6)) * [0.1, 4, 0.1, 2, 0.1, 0.1] + 50
    plane = plane_of(features)
    assert plane.shares == pytest.approx([0.8, 0.2], abs=0.04)
    assert abs(np.corrcoef(plane.points[:, 0], features[:, 1])[0, 1]) > 0.99
    assert plane_of(np.ones((5, 3))) is None


def test_the_tables_hold_the_scores_of_the_results(finished):
    results = read_json(finished / "results.json")
    table = pd.read_csv(finished / "scores.csv")
    assert len(table) == len(results["scores"])
    for row in table.itertuples():
        own = score(results, row.model, row.target, row.metric)
        assert [row.value, row.low, row.high] == pytest.approx([own["value"], *own["ci95"]], rel=1e-12)
        pooled = {name: getattr(row, f"pooled_{name}") for name in own["pooled"]}
        assert (row.site_mean, pooled) == (pytest.approx(own["site_mean"]), pytest.approx(own["pooled"]))
    assert table.filter(like="pooled_").notna().sum(axis=1).eq(1).all()
    first = results["scores"][0]
    assert f"{first['value']:.3f} ({first['ci95'][0]:.3f} to" in (finished / "tables/scores.tex").read_text()
    names = {suffix: {path.stem for path in finished.glob(f"tables/*.{suffix}")} for suffix in ("csv", "tex")}
    assert (
        names["csv"] == names["tex"] >= {"scores", "comparisons", "sites", "cohort", "operating-points", "permutation"}
    )


def test_predictive_values_are_those_of_the_predictions(finished):
    thresholds = read_json(finished / "results.json")["details"]["diagnosis"]["operating"]["thresholds"]
    rows = pd.read_csv(finished / "predictions.csv").query("model == 'kdu' and target == 'diagnosis'")
    called = rows["prediction"] >= rows["fold"].astype(str).map(thresholds)
    expected = {
        "positive predictive value": rows[called]["truth"].mean(),
        "negative predictive value": 1 - rows[~called]["truth"].mean(),
        "prevalence": rows["truth"].mean(),
    }
    table = pd.read_csv(finished / "tables/operating-points.csv", index_col="measure")
    assert table["value"][list(expected)].to_dict() == pytest.approx(expected)


def test_the_methods_state_this_runs_own_facts(messy):
    methods = (messy / "methods.md").read_text()
    facts = [
        "analysed 34 scans of 34 subjects at 3 sites",
        "Of the 36 listed, it left out 2",
        "a separate cohort of 14 scans of 14 subjects at 2 sites",
        "age (continuous), in 32 scans",
        "resampled linearly to 8 × 8 × 8 voxels of 2 mm",
        "trained once with the Kernel Decoupled Uniformity loss [@dufumier2023], for 3 epochs in batches of 12",
        "learning rate 0.002",
        "a 3D convolutional network of five layers",
        "[AUTHOR: describe the acquisition: each site's scanner",
        "[AUTHOR: name the committee",
        "the jackknife over subjects [@efron1981]",
        "Each site was weighted by its number of subjects, or for an AUC by",
        "within each site and fold [@winkler2015]",
        "Whole sites were held out, and scored in 3 folds",
        f"PyTorch {read_json(messy / 'results.json')['versions']['torch']}",
    ]
    assert [fact for fact in facts if fact not in methods] == []
    cited = set(re.findall(r"\[@(\w+)\]", methods + (messy / "checklists.md").read_text()))
    assert cited == set(re.findall(r"(?m)^@\w+\{(\w+),", (messy / "references.bib").read_text()))


def test_the_flow_and_the_cohort_table_count_both_cohorts(messy):
    flow = words_of(messy / "figures/flow.svg")
    steps = ["Pretrained on 14 scans", "Listed for the study 36 scans", "Left out: 2 scans", "Analysed 34", "age: 32"]
    places = [flow.index(step) for step in steps]
    assert places == sorted(places)
    cohort = pd.read_csv(messy / "tables/cohort.csv", index_col="site")
    expected = {NAMES[0]: 11, "'=1+1": 11, NAMES[2]: 12, "Total": 34, "Pretraining cohort (2 sites)": 14}
    assert cohort["scans"].to_dict() == expected
    ages = pd.read_csv(messy.parent / "healthy/participants.tsv", sep="\t")["age"]
    assert cohort["age"].iloc[-1].startswith(f"{ages.mean():.3g} ±")


def test_each_checklist_item_is_answered_or_left_to_the_author(messy):
    _, tripod, claim = re.split(r"(?m)^## ", (messy / "checklists.md").read_text())
    for text, count in ((tripod, 52), (claim, 44)):
        answered = re.findall(r"(?m)^\| (\d+[a-g]?) \|", text)
        left = re.findall(r"(?m)^- \[ \] (\w+):", text)
        assert len(answered + left) == len({*answered, *left}) == count
    assert re.search(r"(?m)^\| 35 \|.*it left out 2", claim)
    assert "- [ ] 27: " in claim  # nothing was combined


def test_report_writes_the_same_files_from_the_folder_alone(messy, tmp_path, monkeypatch):
    run = shutil.copytree(messy, tmp_path / "run")
    recipe = run / "config.yaml"
    recipe.write_text(recipe.read_text().replace(str(messy.parent), str(tmp_path / "gone")))
    monkeypatch.delattr("medkdu.training.stepper.Stepper.__call__")
    before = snapshot(run)
    assert command("report", run, "--out", tmp_path / "paper") == 0
    assert snapshot(run) == before
    first, again = written(run), written(tmp_path / "paper")
    assert first.keys() == again.keys()
    assert [name for name in first if first[name] != again[name]] == []


def test_a_validation_is_reported_again(finished, tmp_path):
    new = write_cohort(tmp_path / "new", {"delta": (8, 8)}, prefix="n", seed=9)
    medkdu.validate(finished, new / "participants.tsv", tmp_path / "there", {"eval.targets": "diagnosis"})
    page = medkdu.report(tmp_path / "there", tmp_path / "paper")
    assert written(page.parent) == written(tmp_path / "there")
    assert "nothing was fitted, calibrated or chosen on this cohort" in (page.parent / "methods.md").read_text()


def test_report_refuses_to_write_over_anything_or_among_the_data(finished, clean_root, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    cases = [
        (finished, tmp_path, "exists"),
        (finished, clean_root / "paper", "data folder"),
        (tmp_path, tmp_path / "paper", "no finished run"),
    ]
    for run, out, cause in cases:
        with pytest.raises(InputError, match=cause):
            medkdu.report(run, out)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_only_the_figures_import_the_slow_libraries_at_once():
    slow = ("matplotlib", "sklearn", "medkdu.reports.figures")
    paths = [path for path in Path(reports.__file__).parent.rglob("*.py") if path.parent.name != "figures"]
    assert len(paths) > 10
    for path in paths:
        statements = ast.parse(path.read_text()).body
        imports = [ast.unparse(each) for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
        assert [line for line in imports if any(name in line for name in slow)] == [], path
