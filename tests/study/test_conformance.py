"""What every modality, recipe and method must do."""

from dataclasses import replace

import heads
import layouts
import numpy as np
import pandas as pd
import pytest
import torch
from support import (
    build_tiny,
    editing,
    run_tiny,
    same_tensors,
    score,
    small,
    snapshot,
    stored_fit,
    trained_network,
    untrained_embedding,
    with_figures,
    write_cohort,
)

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.methods import METHODS
from medkdu.networks.encoders import random_network
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.yaml_files import shipped
from medkdu.study.build import build_study
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import Checkpoints, read_log
from medkdu.training.embedding import embed

PROTOCOLS = {"sites": {}, "subjects": {"eval__folds": 2}, "split": {}}


@pytest.fixture(params=["mri", "xray", "natural"])
def cohort(request, tmp_path):
    """The tiny recipe's overrides, and the table, for a cohort with sites, a split and two scans a subject."""
    root = tmp_path / "data"
    if request.param != "mri":
        options = small(
            request.param, layouts.write_radiographs(root), eval__targets="Edema", data__columns__site="hospital"
        )
        return options, root / "labels.csv"
    with editing(write_cohort(root, dict.fromkeys("abc", (8, 8)), effect=4)) as table:
        table["participant_id"], table["session"] = np.arange(48) // 2, np.arange(48) % 2
        table["split"] = np.where(np.arange(48) % 8 > 5, "test", "train")
    return {"root": root, "prior__kind": "pca", "eval__targets": "diagnosis"}, root / "participants.tsv"


def rewrite(path, change):
    separator = "\t" if path.suffix == ".tsv" else ","
    change(pd.read_csv(path, sep=separator, dtype=str)).to_csv(path, sep=separator, index=False)


@with_figures()
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_scores_only_unseen_subjects(cohort, tmp_path, protocol):
    options, before = cohort[0] | PROTOCOLS[protocol], snapshot(tmp_path / "data")
    results = run_tiny(
        out=tmp_path / "run", eval__protocol=protocol, train__epochs=1, eval__skip="random,prior", **options
    )
    table = pd.read_csv(tmp_path / "run/predictions.csv", dtype={"subject": str}).query("model == 'raw'")
    assert len(table) == (12 if protocol == "split" else 48)
    for fit in results["provenance"]["fits"]:
        seen = Features.load(tmp_path / "run/fits" / fit["name"] / "embedding.safetensors").seen.subjects
        held_out = set(table["subject"][table["fold"].isin(fit["folds"])])
        assert (len(held_out) + len(seen), held_out & set(seen)) == (24, set())
    first = results["scores"][0]
    assert score(results, "raw", first["target"], first["metric"])["value"] > 0.9
    assert ("held-out sites" in (tmp_path / "run/report.html").read_text()) == (protocol == "sites")
    assert snapshot(tmp_path / "data") == before


def test_held_out_labels_and_the_order_of_rows_change_nothing_fitted(cohort, tmp_path):
    options, path = cohort
    target, options = options["eval__targets"], options | {"eval__protocol": "split", "method": "supervised"}
    options |= {"train__epochs": 1, "prior__kind": "none", "eval__skip": "random"}
    run_tiny(out=tmp_path / "a", **options)
    rewrite(
        path, lambda x: x.assign(**{target: x[target].where(x["split"] == "train", x[target].to_numpy()[::-1])})[::-1]
    )
    run_tiny(out=tmp_path / "b", **options)
    for name in ("model/encoder", "model/probes", "probes/fold-0"):
        assert same_tensors(tmp_path / f"a/{name}.safetensors", tmp_path / f"b/{name}.safetensors")
    assert (tmp_path / "a/predictions.csv").read_text() != (tmp_path / "b/predictions.csv").read_text()


def test_a_subject_on_both_sides_of_a_split_is_refused(cohort):
    rewrite(cohort[1], lambda x: x.assign(split=["test", *x["split"][1:]]))
    with pytest.raises(InputError, match='subject "0" is in several splits'):
        build_tiny(eval__protocol="split", **cohort[0])


def test_views_follow_from_the_id_and_not_from_the_batch(cohort):
    study = build_tiny(**cohort[0])
    batches = Batches(study.data.scans, 8, 0, 2, study.pretraining.augmentation)
    views = batches.draw(1, list(range(8)))
    assert views.shape == (8, 2, *study.config.input_shape)
    torch.testing.assert_close(batches.draw(1, [5])[0], views[5])
    assert not torch.equal(views[:, 0], views[:, 1])


@pytest.mark.parametrize("method", [name for name in METHODS if name != "cmc"])  # CMC needs several channels
def test_every_method_trains_in_3d_and_in_chunks(clean_root, tmp_path, method):
    study = build_tiny(
        clean_root, method=method, prior__kind="pca", train__epochs=3, train__micro_batch=6, loss__queue=12
    )
    trained, untrained = (
        stored_fit(study, tmp_path).embedding(),
        untrained_embedding(study, tmp_path),
    )
    assert len(read_log(next(tmp_path.glob("fits/fold-0/*/metrics.csv")).parent)) == 3
    assert not np.array_equal(trained.values, untrained.values)
    assert np.array_equal(
        embed(trained_network(study, tmp_path), study.data.scans, study.config.train, ""),
        trained.values,
    )


def _imagenet(root):
    ids = [path.relative_to(root).as_posix() for path in sorted(layouts.write_imagenet(root).glob("train/*/*"))]
    np.savez(root.parent / "bigbigan.npz", ids=ids, features=np.random.default_rng(0).normal(0, 50, (len(ids), 4)))
    return {"prior.path": root.parent / "bigbigan.npz", "image.shape": 32, "image.resize": 36, "train.batch_size": 64}


def _chexpert(root):
    layouts.write_chexpert(root)
    layouts.write_gloria(root.parent / "gloria.ckpt")
    return {"prior.path": root.parent / "gloria.ckpt", "image.shape": 32}


def _brains(root):
    write_cohort(root, dict.fromkeys(["Guys", "HH", "IOP"], (4, 4)))
    return {"image.shape": 32, "image.spacing": 0.5, "image.centre": None}


def _brains_in_no_atlas(root):
    return _brains(root) | {"eval.regions": False}


def _anatomical_brains(root):
    heads.write_brains(root, 4, sites=("Guys", "HH"))
    return {"eval.targets": "sex", "eval.regions": False, "prior.kind": "pca", "image.n4": False, "eval.save": "raw"}


def _guangzhou(root):
    layouts.write_radiographs(root, ["diagnosis"])
    without_downloads = {"model.weights": None, "model.freeze": None, "prior.kind": "pca"}
    return without_downloads | {"image.shape": 32, "eval.label_counts": 12}


def _nih(root):
    recipe = load_recipe("nih-cpu")
    layouts.write_radiographs(root, [target.column for target in recipe.eval.targets], recipe.prior.columns[3:])


RECIPES = {
    "bipolar": _brains,
    "ixi-cpu": _brains,
    "ixi-best": _brains_in_no_atlas,
    "bipolar-robust": _brains_in_no_atlas,
    "bipolar-stack": _brains_in_no_atlas,
    "t1-raw": _anatomical_brains,
    "ixi-vbm": _anatomical_brains,
    "chexpert": _chexpert,
    "nih-cpu": _nih,
    "guangzhou-cpu": _guangzhou,
    "cifar10": lambda root: layouts.write_cifar(root, "cifar10"),
    "randbits": lambda root: layouts.write_cifar(root, "cifar10"),
    "cifar100": lambda root: layouts.write_cifar(root, "cifar100"),
    "stl10": layouts.write_stl10,
    "imagenet100": _imagenet,
    "cub200": lambda root: layouts.write_cub(root) and {"image.shape": 32, "image.resize": 36},
    "utzappos": layouts.write_utzappos,
    "cifar10-cpu": layouts.write_npz,
    "randbits-cpu": layouts.write_npz,
    "randbits-small": layouts.write_npz,
}


@pytest.mark.parametrize("name", [name for name in shipped("configs") if not name.startswith(("demo", "table"))])
def test_every_recipe_trains_on_its_own_layout(tmp_path, monkeypatch, name):
    cuts = RECIPES[name](tmp_path / "data")
    overrides = {"data.root": tmp_path / "data", "train.epochs": 1, "prior.epochs": 1, "train.batch_size": 16}
    study = build_study(load_recipe(name, overrides | (cuts if isinstance(cuts, dict) else {})))
    # One step on a few scans shows as much, and the checkpoints of these networks take seconds to write.
    few = replace(study.fits[0], train=study.fits[0].train.sample(6))
    study = replace(study, pretraining=replace(study.pretraining, fits=[few]))
    monkeypatch.setattr(Checkpoints, "save", lambda *given, **options: None)
    trained = trained_network(study, tmp_path / "run")
    before = next(random_network(study.config).parameters())
    assert 0 < (next(trained.parameters()).cpu() - before).abs().max() < np.inf


def test_a_sweep_runs_each_combination_reuses_the_prior_and_resumes(clean_root, tmp_path, capsys):
    (recipe := tmp_path / "sweep.yaml").write_text(
        f"extends: {layouts.__file__.replace('layouts.py', 'tiny.yaml')}\ndata.root: {clean_root}\n"
        "eval: {targets: age, folds: 2, skip: [random, raw, demographics]}\ntrain.epochs: 1\n"
        "sweep: {method: [du, kdu], train.views: [2, 3]}"
    )
    first = medkdu.run(recipe, tmp_path / "out", {"train.views": 2})
    assert [run["folder"] for run in first["runs"]] == ["method=du", "method=kdu"]
    assert capsys.readouterr().err.count("Training fold-0/vae") == 1
    alone = medkdu.run(recipe, tmp_path / "alone", {"sweep": None, "cache": tmp_path / "cache"})
    assert first["runs"][1]["scores"] == alone["scores"]

    capsys.readouterr()
    medkdu.run(recipe, tmp_path / "out", {"train.views": 2, "sweep.method": "du,kdu,simclr"})
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines() if line.startswith("Training fold-0")] == [
        "fold-0/simclr"
    ]
    table = pd.read_csv(tmp_path / "out/sweep.csv").query("model == method and metric == 'r'")
    assert table["method"].tolist() == ["du", "kdu", "simclr"]
    with pytest.raises(InputError, match=r"different sweep.*train\.epochs"):
        medkdu.run(recipe, tmp_path / "out", {"train.views": 2, "sweep.method": "byol", "train.epochs": 9})
    with pytest.raises(InputError, match="views to 2"):
        medkdu.run(recipe, tmp_path / "bad", {"sweep.method": "du,simclr", "train.views": 1})
    assert not (tmp_path / "bad").exists()
