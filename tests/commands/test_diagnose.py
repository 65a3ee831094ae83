import html
import re
import shutil
from pathlib import Path

from support import TINY, command, editing, write_cohort

from medkdu.files import read_json, write_json
from medkdu.reports.diagnosis import KNOWN

QUICK = ["prior.kind=pca", "prior.dim=8", "train.epochs=1", "eval.targets=diagnosis", "eval.skip=random,prior,raw"]


def finish_run(root, out):
    assert command("run", TINY, f"data.root={root}", *QUICK, "--out", out) == 0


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
    assert fold["encoder"] is None


def test_a_trained_run_is_diagnosed_into_its_report_without_held_out_labels(clean_root, tmp_path):
    diagnosed(clean_root, tmp_path / "a", "--views", 2)
    finish_run(clean_root, tmp_path / "a")
    assert "None is trained yet" in (tmp_path / "a/report.html").read_text()
    folds = diagnosed(clean_root, tmp_path / "a", "--views", 2)
    report = (tmp_path / "a/report.html").read_text()
    assert (report.count("Its alignment is"), report.count("None is trained yet")) == (3, 0)
    assert folds[0]["kernels"][0]["sigma"] == read_json(tmp_path / "a/fits/fold-0/kernel.json")["sigma"]
    assert folds[0]["encoder"]["space"] == "projection"

    with editing(root := shutil.copytree(clean_root, tmp_path / "data")) as table:
        table.loc[:11, "diagnosis"] = ["patient", "control"] * 6
    assert command("pretrain", TINY, f"data.root={root}", *QUICK, "--out", tmp_path / "b") == 0
    changed = diagnosed(root, tmp_path / "b", "--views", 2)
    assert [a == b for a, b in zip(folds, changed, strict=True)] == [True, False, False]


def test_without_augmentation_the_views_are_aligned_and_with_it_they_are_not(clean_root, tmp_path):
    alignments = []
    for name, words in (("plain", ["augment=null"]), ("cut", [])):
        keys = [*words, "--fold", 0]
        assert command("pretrain", TINY, f"data.root={clean_root}", *QUICK, *keys, "--out", tmp_path / name) == 0
        alignments.append(diagnosed(clean_root, tmp_path / name, *keys)[0]["encoder"]["alignment"])
    assert alignments[0] < alignments[1] / 100


def test_every_output_says_what_is_known_and_recommends_nothing(clean_root, tmp_path, capsys):
    assert command("pretrain", TINY, f"data.root={clean_root}", *QUICK, "--fold", 0, "--out", tmp_path) == 0
    capsys.readouterr()
    diagnosed(clean_root, tmp_path, "--fold", 0, "--prior", "pca loss.sigma=1e5")
    assert read_json(tmp_path / "diagnosis.json")["known"] == KNOWN

    printed = " ".join(capsys.readouterr().out.split())
    page = html.unescape((tmp_path / "diagnosis.html").read_text())
    for text in (printed, page):
        assert all(sentence in text for sentence in KNOWN.values())
        assert not re.search(r"best first|recommend(s|ed)\b", text)


def test_an_older_diagnosis_is_shown_in_a_report_with_what_is_known(clean_root, tmp_path):
    diagnosed(clean_root, tmp_path, "--fold", 0, "--views", 2)
    content = read_json(tmp_path / "diagnosis.json")
    del content["known"]
    write_json(tmp_path / "diagnosis.json", content)

    finish_run(clean_root, tmp_path)
    report = html.unescape((tmp_path / "report.html").read_text())
    assert KNOWN["purity"] in report
    assert KNOWN["encoder"] not in report


def test_what_is_known_quotes_the_measured_results():
    results = (Path(__file__).parents[2] / "docs/results.md").read_text("utf-8")
    quoted = re.findall(r"\d+\.\d+", " ".join(KNOWN.values()))
    assert quoted
    assert set(quoted) <= set(re.findall(r"\d+\.\d+", results))
