import shutil

import layouts
import numpy as np
import pytest
from support import TINY, command, editing, run_tiny, small, write_cohort

from medkdu.files import read_json

QUICK = ["prior.kind=pca", "prior.dim=8", "train.epochs=1"]


def diagnosed(root, out, *words):
    assert command("diagnose", TINY, f"data.root={root}", *QUICK, *words, "--out", out) == 0
    return read_json(out / "diagnosis.json")["folds"]


def test_priors_are_ranked_and_bad_kernels_named(tmp_path):
    with editing(root := write_cohort(tmp_path / "data", dict.fromkeys("abc", (15, 15)), effect=4)) as table:
        table["scanner"] = table["site"]
    priors = [
        "columns prior.columns=volume",
        "columns prior.columns=scanner",
        "pca loss.sigma=1e-3",
        "pca loss.sigma=1e5",
    ]
    (fold,) = diagnosed(root, tmp_path / "out", "--fold", 0, *(word for x in priors for word in ("--prior", x)))
    kernels = {x["prior"]: x for x in fold["kernels"]}
    assert list(kernels).index("pca (the recipe's)") < min(list(kernels).index(x) for x in priors[:3])
    assert [" ".join(kernels[x]["warnings"])[:22] for x in priors] == [
        "",
        "The kernel encodes the",
        "The kernel is off: it ",
        "The kernel has collaps",
    ]
    assert kernels[priors[1]]["site_purity"]["value"] == 1
    assert (np.diff([share for _, share in kernels[priors[0]]["shares"]]) < 0).all()
    assert fold["encoder"] is None
    assert (np.diff([row["pixels"]["same_image"] for row in fold["strengths"]["rows"]][:4]) > 0).all()


def test_a_trained_run_is_diagnosed_into_its_report_without_held_out_labels(clean_root, tmp_path):
    keys = {"prior__kind": "pca", "prior__dim": 8, "train__epochs": 1}
    diagnosed(clean_root, tmp_path / "a")
    run_tiny(clean_root, tmp_path / "a", **keys)
    assert "None is trained yet" in (tmp_path / "a/report.html").read_text()
    folds = diagnosed(clean_root, tmp_path / "a", "--strength", "crop")
    report = (tmp_path / "a/report.html").read_text()
    assert (report.count("Theorem 7"), report.count("None is trained yet")) == (3, 0)
    assert folds[0]["kernels"][0]["sigma"] == read_json(tmp_path / "a/fits/fold-0/kernel.json")["sigma"]
    assert (folds[0]["encoder"]["space"], folds[0]["strengths"]["by"]) == ("projection", "features")

    with editing(root := shutil.copytree(clean_root, tmp_path / "data")) as table:
        table.loc[:11, "diagnosis"] = ["patient", "control"] * 6
    assert command("pretrain", TINY, f"data.root={root}", *QUICK, "--out", tmp_path / "b") == 0
    changed = diagnosed(root, tmp_path / "b", "--strength", "crop")
    assert [a == b for a, b in zip(folds, changed, strict=True)] == [True, False, False]


@pytest.mark.parametrize("kind", ["crop", "colour", "cutout"])
def test_each_strength_is_swept_in_2d(tmp_path, kind):
    layouts.write_npz(tmp_path / "data")
    keys = [f"{key.replace('__', '.')}={x}" for key, x in small("natural", None).items() if x]
    (fold,) = diagnosed(tmp_path / "data", tmp_path / "out", *keys, "augment=no-colour-no-crop", "--strength", kind)
    rows = fold["strengths"]["rows"]
    assert rows[-1]["pixels"]["same_image"] > rows[0]["pixels"]["same_image"]
    assert fold["strengths"]["recommended"] == rows[np.argmin([x["pixels"]["sum"] for x in rows])]["entry"]
