"""What a run writes for a paper says what the run did, and `medkdu report` writes it again."""

import re
import shutil
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest
from support import command, editing, run_tiny, score, snapshot, write_cohort

import medkdu
from medkdu import InputError
from medkdu.files import read_json
from medkdu.methods import METHODS
from medkdu.reports.figures.embedding import plane_of
from medkdu.reports.manuscript.formats import Estimate, Table, as_latex, markdown_text
from medkdu.reports.manuscript.references import cite

pytestmark = pytest.mark.figures

FOR_A_PAPER = ["report.html", "methods.md", "checklists.md", "references.bib", "scores.csv", "tables/*", "figures/*"]


def written(folder):
    paths = [path for pattern in FOR_A_PAPER for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def words_of(figure):
    return " ".join(text.text for text in ET.parse(figure).findall(".//{*}text"))


@pytest.fixture(scope="module")
def messy(tmp_path_factory):
    """Two rows are bad, two have no age, one of those no label at all, and another cohort is pretrained on."""
    home = tmp_path_factory.mktemp("messy")
    with editing(write_cohort(home / "data")) as table:
        table.loc[[0, 13], "path"] = ["scans/lost.nii.gz", "scans/gone.nii.gz"]
        table.loc[[1, 2], "age"] = "n/a"
        table.loc[1, "diagnosis"] = "n/a"
    healthy = write_cohort(home / "healthy", {"lake": (7, 0), "hill": (7, 0)}, prefix="h", seed=5)
    keys = {"prior__kind": "pca", "data__skip_bad": True, "train__epochs": 3, "train__lr": 0.002}
    run_tiny(home / "data", home / "run", pretrain_data__root=healthy, **keys)
    return home / "run"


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
    expected = {"alpha": 11, "beta": 11, "gamma": 12, "Total": 34, "Pretraining cohort (2 sites)": 14}
    assert cohort["scans"].to_dict() == expected
    ages = pd.read_csv(messy.parent / "healthy/participants.tsv", sep="\t")["age"]
    assert cohort["age"].iloc[-1].startswith(f"{ages.mean():.3g} ±")


def test_the_cohort_behind_the_starting_weights_is_counted(finished, tmp_path):
    new = write_cohort(tmp_path / "new", {"delta": (6, 6), "zeta": (6, 6)}, prefix="n", seed=9)
    run_tiny(new, tmp_path / "run", model__weights=finished, train__epochs=0, eval__targets="age")
    assert "trained on 36 scans of 36 subjects at 3 sites" in (tmp_path / "run/methods.md").read_text()
    last = pd.read_csv(tmp_path / "run/tables/cohort.csv").iloc[-1]
    assert (last["site"], last["scans"]) == ("Behind the starting weights (3 sites)", 36)


def test_each_checklist_item_is_answered_or_left_to_the_author(messy):
    _, tripod, claim = re.split(r"(?m)^## ", (messy / "checklists.md").read_text())
    for text, count in ((tripod, 52), (claim, 44)):
        answered = re.findall(r"(?m)^\| (\d+[a-g]?) \|", text)
        left = re.findall(r"(?m)^- \[ \] (\w+):", text)
        assert len(answered + left) == len({*answered, *left}) == count
    assert re.search(r"(?m)^\| 35 \|.*it left out 2", claim)
    assert "- [ ] 27: " in claim  # nothing was combined


def test_every_built_in_objective_has_a_reference():
    assert [name for name in METHODS if not cite(name)] == ["supervised"]


def test_users_text_stays_text_in_latex_and_markdown():
    latex = as_latex(Table("50% of $x", [{"site": r"\input{a}_b & c", "value": Estimate(-0.5, None, "r")}]), False)
    assert r"\caption{50\% of \$x}" in latex
    assert r"\textbackslash{}input\{a\}\_b \& c & $-$0.500 (too few to tell) \\" in latex
    assert markdown_text("[a](b) <i>|\n@c d_e") == r"\[a\](b) \<i\>\| \@c d_e"


def test_a_table_of_many_columns_is_transposed_in_latex():
    rows = [{"site": site, **{f"finding{at}": f"{site}{at}" for at in range(14)}} for site in "ab"]
    assert "Site & a & b \\\\\n\\midrule\nFinding0 & a0 & b0 \\\\" in as_latex(Table("", rows), False)


def test_the_map_of_an_embedding_is_its_principal_plane():
    features = np.random.default_rng(0).normal(size=(500, 6)) * [0.1, 4, 0.1, 2, 0.1, 0.1] + 50
    plane = plane_of(features)
    assert plane.shares == pytest.approx([0.8, 0.2], abs=0.04)
    assert abs(np.corrcoef(plane.points[:, 0], features[:, 1])[0, 1]) > 0.99
    assert plane_of(np.ones((5, 3))) is None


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
    medkdu.validate(finished, new / "participants.tsv", tmp_path / "there")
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
