"""The tiny study, whole and step by step, and the input that it refuses."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from support import (
    TINY,
    command,
    editing,
    run_bare,
    run_tiny,
    same_tensors,
    score,
    snapshot,
    table_of,
    with_figures,
    write_cohort,
)

import medkdu
from medkdu.data.feature_matrix import Features
from medkdu.files import read_json
from medkdu.images.mri.modality import MODALITY as MRI
from medkdu.networks.encoders import build_encoder
from medkdu.recipe.data_keys import Data, Image
from medkdu.recipe.training_keys import Model

MODELS = ["kdu", "random", "prior", "raw", "demographics"]


def test_scores_can_be_recomputed_from_the_predictions(finished, clean_root):
    results, table = read_json(finished / "results.json"), pd.read_csv(finished / "predictions.csv")
    assert list(table) == ["id", "subject", "site", "fold", "model", "target", "truth", "prediction"]
    assert [s["model"] for s in results["scores"]] == MODELS * 3
    assert dict(zip(table["site"], table["fold"], strict=True)) == read_json(finished / "folds.json")["folds"]
    metrics = {"auc": roc_auc_score, "mae": lambda a, b: (a - b).abs().mean(), "r": lambda a, b: a.corr(b)}
    for found in results["scores"]:
        rows = table[(table["model"] == found["model"]) & (table["target"] == found["target"])]
        assert rows["id"].tolist() == table_of(clean_root)["participant_id"].tolist()
        by_site = {site: metrics[found["metric"]](x["truth"], x["prediction"]) for site, x in rows.groupby("site")}
        assert found["by_site"] == pytest.approx(by_site)
        assert [found["site_mean"], found["fold_mean"]] == pytest.approx([np.mean(list(by_site.values()))] * 2)
        truths = rows.groupby("site")["truth"]
        sizes = truths.size() * (truths.var(ddof=0) if found["metric"] == "auc" else 1)
        assert found["value"] == pytest.approx(np.average(list(by_site.values()), weights=sizes))
        assert found["ci95"][0] <= found["value"] <= found["ci95"][1]


def test_planted_effects_are_found_and_covariates_do_not_hold_the_target(finished):
    results = read_json(finished / "results.json")
    assert score(results, "raw", "diagnosis", "auc")["value"] > 0.95
    assert score(results, "raw", "age", "r")["value"] > 0.9
    assert score(results, "demographics", "age", "r")["value"] < 0.5
    assert [fit["kernel"]["share"] for fit in results["provenance"]["fits"]] == pytest.approx([0.25] * 4, abs=1e-3)


def test_the_model_folder_alone_scores_a_scan(finished, clean_root):
    description = read_json(finished / "model/model.json")
    encoder = build_encoder(Model(**description["encoder"]), (1, 8, 8, 8)).eval()
    encoder.load_state_dict(load_file(finished / "model/encoder.safetensors"))
    image = Image(**{key: value for key, value in description["preprocessing"].items() if key != "version"})
    table = table_of(clean_root)
    scans = np.stack([MRI.prepare(clean_root / path, -1, Data(), image).image for path in table["path"]])
    features = encoder(torch.tensor(scans)).detach()
    stored = Features.load(finished / "fits/all-sites/embedding.safetensors").values
    np.testing.assert_allclose(features, stored, atol=1e-5)
    probe = {key[4:]: x for key, x in load_file(finished / "model/probes.safetensors").items() if key[:4] == "age/"}
    predicted = ((features - probe["mean"]) / probe["scale"]) @ probe["weight"].T + probe["bias"]
    ridge = Ridge(36 * probe["penalty"].item()).fit(
        x := (stored - stored.mean(0)) / probe["scale"].numpy(), table["age"].astype(float)
    )
    np.testing.assert_allclose(predicted[:, 0], ridge.predict(x), atol=0.05)


@with_figures()
def test_a_multi_class_target_without_a_kernel_or_covariates(root, tmp_path):
    with editing(root) as table:
        table["band"] = pd.cut(table["age"].astype(float), [0, 40, 60, 99], labels=["young", "middle", "old"])
    options = {"method": "du", "prior__kind": "none", "eval__targets": "band", "eval__covariates": []}
    results = run_tiny(root, tmp_path / "run", **options)
    assert [s["model"] for s in results["scores"]] == ["du", "random", "raw", "demographics"] * 2
    assert score(results, "raw", "band", "auc")["value"] > 0.75
    assert score(results, "demographics", "band", "auc")["value"] == 0.5
    rows = pd.read_csv(tmp_path / "run/predictions.csv").query("model == 'raw'")
    accuracy = (rows["truth"] == rows["prediction"]).mean()
    assert score(results, "raw", "band", "accuracy")["value"] == pytest.approx(accuracy)
    shares = pd.read_csv(tmp_path / "run/probabilities.csv").groupby(["model", "id"])["probability"]
    np.testing.assert_allclose(shares.sum(), np.ones(4 * 36))


def test_a_separate_cohort_is_pretrained_on_once_with_densenet(clean_root, tmp_path):
    healthy = write_cohort(tmp_path / "healthy", {"far": (4, 0)}, prefix="h", seed=1)
    options = {"model__encoder": "densenet121", "image__shape": 32, "image__spacing": 0.5}
    run_bare(clean_root, tmp_path / "run", pretrain_data__root=healthy, **options)
    assert {path.name for path in (tmp_path / "run/fits").iterdir()} == {"pretrain"}
    embedding = Features.load(tmp_path / "run/fits/pretrain/embedding.safetensors")
    assert (embedding.values.shape, sorted(embedding.seen.subjects)) == ((36, 1024), ["h000", "h001", "h002", "h003"])


def test_the_steps_one_at_a_time_equal_one_run(clean_root, finished, tmp_path, capsys):
    words = [TINY, f"data.root={clean_root}", "--out", tmp_path]
    made = ["fits/fold-2/prior.safetensors", "fits/fold-2/encoder.safetensors", "fits/fold-2/embedding.safetensors"]
    for count, step in enumerate(["prior", "pretrain", "embed", "evaluate"], start=1):
        assert command(step, *words) == 0
        assert [(tmp_path / name).exists() for name in [*made, "report.html"]] == [at < count for at in range(4)]
    assert (tmp_path / "predictions.csv").read_text() == (finished / "predictions.csv").read_text()
    assert "The saved model predicts diagnosis at a new hospital" in capsys.readouterr().out


def test_a_killed_run_resumes_to_the_same_result(clean_root, finished, tmp_path):
    words = ["run", str(TINY), f"data.root={clean_root}", "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "medkdu", *words], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "fits/fold-1/kdu/checkpoint.safetensors").exists():
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "results.json").exists()
    done = (tmp_path / "fits/fold-0/encoder.safetensors").stat().st_mtime_ns
    assert command(*words) == 0
    assert (tmp_path / "fits/fold-0/encoder.safetensors").stat().st_mtime_ns == done
    assert same_tensors(tmp_path / "model/encoder.safetensors", finished / "model/encoder.safetensors")
    assert (tmp_path / "predictions.csv").read_text() == (finished / "predictions.csv").read_text()


def test_a_finished_run_is_left_as_it_is_even_if_the_data_moved(root, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    before = snapshot(out / "fits") | snapshot(out / "model")
    assert run_tiny(root, out, train__workers=1) == json.loads((finished / "results.json").read_text())
    assert medkdu.run(out / "config.yaml", out=out)["scores"]
    assert snapshot(out / "fits") | snapshot(out / "model") == before


def test_a_newer_format_is_refused(clean_root, finished, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    (out / "run.json").write_text('{"format": 99}')
    with pytest.raises(medkdu.InputError, match="newer medkdu"):
        run_tiny(clean_root, out)


def test_divergence_exits_with_1_and_its_cause(clean_root, tmp_path, capsys):
    assert command("run", TINY, f"data.root={clean_root}", "prior.lr=1e30", "--out", tmp_path) == 1
    assert "vae: stopped in epoch 1" in capsys.readouterr().err


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "medkdu", "run", "--help"], capture_output=True, text=True
    )
    assert "--out" in process.stdout
    assert "typer" in process.stderr
    assert "torch" not in process.stderr


class TestBadInputExitsWith2BeforeTraining:
    @pytest.fixture
    def refused(self, root, tmp_path, capsys):
        def check(message, *overrides, out=tmp_path / "run", recipe=TINY):
            before = snapshot(tmp_path)
            assert command("run", recipe, f"data.root={root}", *overrides, "--out", out) == 2
            assert message in capsys.readouterr().err
            assert snapshot(tmp_path) == before

        return check

    @pytest.mark.parametrize(
        ("override", "message"),
        [
            ("train.epoch=1", 'unknown key "train.epoch"'),
            ("epochs", "not of the form key=value"),
            ("eval.targets=diagnoses", 'Did you mean "diagnosis"? The columns are: participant_id, site'),
            ("eval.covariates=weight", 'no column "weight" (eval.covariates)'),
            ("data.columns.site=centre", 'no column "centre"'),
            ("prior={kind: columns, columns: [tiv]}", 'no column "tiv" (prior.columns)'),
            ("prior={kind: file, path: absent.csv}", "absent.csv: no such file"),
            ("prior.kind=file", "prior.path"),
            ("data.table=absent.tsv", "absent.tsv: cannot be read"),
            ("data.root=absent", "absent: no such folder"),
            ("data.root=null", "names no data"),
            ("data.sites=absent", "absent: no such file"),
            ("model.encoder=densenet121", "at least 29 voxels"),
            ("train.device=cuda:99", "train.device"),
        ],
    )
    def test_in_the_recipe(self, refused, override, message):
        refused(message, override)

    def test_an_unknown_recipe(self, refused):
        refused('Did you mean "bipolar"', recipe="bipolr")

    def test_a_missing_scan(self, refused, root):
        (root / "scans/p004.nii.gz").unlink()
        refused(f"row 6: the file {root}/scans/p004.nii.gz does not exist")

    def test_a_single_site(self, refused, root):
        with editing(root) as table:
            table["site"] = ["Guys", "guys "] * 18
        refused("single site")

    def test_a_fold_that_would_train_on_one_class(self, refused, root):
        with editing(root) as table:
            table.loc[12:, "diagnosis"] = "control"
        refused("without alpha")

    def test_a_folder_with_another_recipe_or_other_data(self, refused, root, finished, tmp_path):
        shutil.copytree(finished, tmp_path / "run")
        refused("holds a different run: seed is 0 there and 1 here", "seed=1")
        with editing(root) as table:
            table.loc[0, "age"] = "33"
        refused("holds a different run: the recipe is the same")

    def test_a_folder_in_use(self, refused, tmp_path):
        with FileLock(tmp_path / "run/.lock"):
            refused("another process")

    def test_a_folder_with_other_files(self, refused, tmp_path):
        refused("holds other files (data)", out=tmp_path)

    def test_writing_into_the_data_folder(self, refused, root):
        refused("into the data folder", out=root / "run")
        refused("into the data folder", f"cache={root}/cache")


def test_baselines_that_are_skipped_cost_nothing_and_the_report_says_so(clean_root, tmp_path):
    skipped = "random,prior,raw,demographics"
    results = run_tiny(
        clean_root, tmp_path, method="du", train__epochs=1, eval__folds=2, eval__skip=skipped, eval__targets="age"
    )
    assert {each["model"] for each in results["scores"]} == {"du"}
    assert not (tmp_path / "fits/random").exists()
    assert not list(tmp_path.glob("fits/*/prior*"))
    assert "eval.skip leaves out random, prior, raw" in (tmp_path / "report.html").read_text()
