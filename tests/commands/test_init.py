"""What `medkdu init` writes for public archives and messy tables, and the keys that it uses."""

import re
from pathlib import Path

import archives
import numpy as np
import pandas as pd
import pytest
import yaml
from layouts import write_radiographs
from support import TINY, build_tiny, editing, table_of

import medkdu
from medkdu import InputError
from medkdu.commands.init.write import init
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study
from medkdu.study.keys import fingerprint

NARROW = {"model.encoder": "convnet", "model.options.width": 4}
DOCS = Path(__file__).parents[2] / "docs/data.md"
# Its name in the docs -> its writer, scans, subjects, sites, and each target's positive scans.
ARCHIVES = {
    "BIDS": (archives.bids, 48, 24, 3, {"diagnosis": 12}),
    "ADNI": (archives.adni, 48, 24, 3, {"Group": 24}),
    "OASIS-1": (archives.oasis, 26, 24, 1, {"CDR": 12}),
    "ABIDE": (archives.abide, 24, 24, 3, {"DX_GROUP": 12}),
    "NIH ChestX-ray14": (archives.nih, 48, 24, 1, {"Edema": 24, "Mass": 24}),
    "MIMIC-CXR-JPG": (archives.mimic, 36, 18, 1, {"Edema": 12}),
    "RSNA Pneumonia": (archives.rsna, 24, 24, 1, {"Target": 12}),
}


def initialised(root, tmp_path):
    said = init(root, None, tmp_path / "study")
    return said, build_study(load_recipe(tmp_path / "study/recipe.yaml", NARROW))


def facts(study):
    positives = {target.name: np.nansum(target.values) for target in study.data.targets}
    return len(study.data.cohort), len(set(study.data.cohort.subjects)), len(set(study.data.cohort.sites)), positives


@pytest.mark.parametrize("name", ARCHIVES)
def test_init_and_the_docs_give_a_right_recipe_for_each_archive(tmp_path, name):
    write, *expected = ARCHIVES[name]
    write(root := tmp_path / "data")
    assert list(facts(initialised(root, tmp_path)[1])) == expected

    (row,) = [line for line in DOCS.read_text().splitlines() if line.startswith(f"| {name} ")]
    keys = yaml.safe_load("\n".join(re.findall(r"`([^`]+)`", row.split(" | ")[1])))
    recipe = load_recipe(keys, {"data.root": root, "image.shape": 16, "prior.kind": "pca", **NARROW})
    assert list(facts(build_study(recipe))) == expected


def test_each_visit_has_its_own_diagnosis_and_age(tmp_path):
    archives.bids(root := tmp_path / "data")
    study = build_tiny(root)
    rows = np.flatnonzero(study.data.cohort.subjects == "sub-02")
    assert [target.values[rows].tolist() for target in study.data.targets] == [[0, 1], [21, 23]]
    assert [path.parts[-3] for path, _ in study.data.cohort.sources(rows)] == ["ses-1", "ses-2"]


def test_a_visits_own_value_replaces_that_of_its_person(tmp_path):
    archives.bids(root := tmp_path / "data")
    with editing(root) as table:
        table[["session", "diagnosis"]] = ["ses-2", "control"]
    study = build_tiny(root)
    assert study.data.targets[0].values[study.data.cohort.subjects == "sub-02"].tolist() == [1]
    assert any("diagnosis is read from the sessions.tsv files" in warning for warning in study.warnings)


def test_a_join_that_leaves_the_visits_unmatched_must_be_asked_for(root):
    with editing(root) as table:
        table["session"] = "m24"
    table[["participant_id"]].assign(ID=range(36), VISCODE="bl").to_csv(root / "labels.csv", index=False)
    with pytest.raises(InputError, match='whatever its "VISCODE"'):
        build_tiny(root, data__join="labels.csv")
    study = build_tiny(root, data__join=[{"table": "labels.csv", "by": {"participant_id": "participant_id"}}])
    assert study.data.cohort.ids[0] == "p000/m24"


def test_each_adni_row_gets_its_own_image(tmp_path):
    archives.adni(root := tmp_path / "data")
    with pytest.raises(InputError, match=r'data\.columns\.id="Image Data ID"'):
        build_tiny(root, eval__targets="Group")
    cohort = initialised(root, tmp_path)[1].data.cohort
    assert [path.parent.name for path, _ in cohort.sources()] == cohort.ids.tolist()


def test_listed_findings_are_trained_resumed_predicted_and_validated(tmp_path):
    archives.nih(root := tmp_path / "data")
    table = pd.read_csv(root / "Data_Entry_2017.csv")
    table[:32].to_csv(root / "ours.csv", index=False)
    table[32:].to_csv(root / "theirs.csv", index=False)
    keys = {"modality": "xray", "image.spacing": 1.5, "image.shape": 16, "prior.kind": "pca", "eval.folds": 2}
    keys |= {"train.epochs": 1}
    keys |= {"data.table": root / "ours.csv", "data.columns.path": "Image Index", "eval.targets": "Finding Labels"}
    results = medkdu.run(TINY, out=tmp_path / "run", overrides=keys)
    assert {score["target"] for score in results["scores"]} == {"Edema", "Mass"}
    assert medkdu.run(TINY, out=tmp_path / "run", overrides=keys) == results
    assert len(medkdu.predict(tmp_path / "run", root / "theirs.csv")) == 16
    validated = medkdu.validate(tmp_path / "run", root / "theirs.csv", out=tmp_path / "new")
    assert {score["target"] for score in validated["scores"]} == {"Edema", "Mass"}
    assert [target.name for target in build_study(load_recipe(TINY, keys | {"eval.targets": "Mass"})).data.targets] == [
        "Mass"
    ]


def test_a_bare_name_that_fits_two_files_is_refused(tmp_path):
    archives.nih(root := tmp_path / "data")
    archives.write_picture(root / "masks/00000000_000.png")
    with pytest.raises(InputError, match=r'row 2: "00000000_000\.png" could be .*masks'):
        initialised(root, tmp_path)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("stand_in", ["link", "pointer"])
def test_a_clone_that_was_not_fetched_says_so(root, tmp_path, listed, stand_in):
    for path in (root / "scans").iterdir():
        path.unlink()
        if stand_in == "link":
            path.symlink_to(f"../.git/annex/objects/ab/{path.name}")
        else:
            path.write_text(f"/annex/objects/MD5E-s1--{path.name}\n")
    with editing(root) as table:
        if not listed:
            del table["path"]
    with pytest.raises(InputError, match="datalad get"):
        build_tiny(root)
    with pytest.raises(InputError, match="datalad get"):
        init(root, None, tmp_path / "study")


def test_a_join_gives_what_one_table_does(root, clean_root):
    with editing(root) as table:
        labels = pd.DataFrame({"Who": table["participant_id"], "diagnosis": table.pop("diagnosis")})
    labels[::-1].to_csv(root / "labels.csv", index=False)
    join = [{"table": "labels.csv", "by": {"participant_id": "Who"}}]
    assert fingerprint(build_tiny(root, data__join=join)) == fingerprint(build_tiny(clean_root))
    with pytest.raises(InputError, match="shares no id column"):
        build_tiny(root, data__join="labels.csv")
    labels[1:].to_csv(root / "labels.csv", index=False)
    with pytest.raises(InputError, match=r'row 2: .*labels\.csv has no row for "p000"'):
        build_tiny(root, data__join=join)
    pd.concat([labels, labels[:1].assign(diagnosis="patient")]).to_csv(root / "labels.csv", index=False)
    with pytest.raises(InputError, match="several rows are for p000, and differ in diagnosis"):
        build_tiny(root, data__join=join)


@pytest.mark.parametrize("listed", [True, False])
def test_a_messy_table(root, tmp_path, listed):
    clean = table_of(root)
    messy = pd.DataFrame({"MRID": clean["participant_id"], "Centre": clean["site"], "Age at scan (y)": clean["age"]})
    messy["Sex"] = np.resize(["F", "M", "Female", "male"], 36)
    messy["ICV"] = [f"{float(volume):,.1f}" for volume in clean["volume"]]
    messy.loc[3, "Age at scan (y)"] = ">89"
    if listed:
        messy["File"] = clean["path"]
    messy.loc[36] = {"MRID": "Total", "ICV": "50,400.0"}
    messy.to_csv(root / "participants.tsv", sep="\t", index=False)
    said, study = initialised(root, tmp_path)
    assert study.data.cohort.ids.tolist() == clean["participant_id"].tolist()
    assert {target.name: len(target.classes) for target in study.data.targets} == {"Age at scan (y)": 0, "sex": 2}
    assert study.data.covariates["Age at scan (y)"].iloc[3] == 89
    assert all(words in said for words in ('"MRID" as the id', '">89" as 89', "row 38: it holds a total"))


def test_init_groups_spellings_of_control_and_ignores_unknown(root, tmp_path):
    with editing(root) as table:
        table.loc[:2, "diagnosis"] = ["HC", "HC", "unknown"]
    (target,) = initialised(root, tmp_path)[1].data.targets
    assert (target.classes, target.known.sum(), np.nansum(target.values)) == (("control", "patient"), 35, 18)


def test_init_says_what_it_could_not_tell(root, tmp_path):
    table_of(root)[["site", "volume", "path"]].to_csv(root / "participants.tsv", sep="\t", index=False)
    said = init(root, None, tmp_path / "study")
    assert "No column looks like an outcome" in said
    assert "no column names the subjects" in said


def test_init_finds_the_column_of_visits(root, tmp_path):
    with editing(root) as table:
        table["Visit"] = "baseline"
        table.loc[1, ["participant_id", "Visit"]] = ["p000", "m12"]
    assert facts(initialised(root, tmp_path)[1])[:2] == (36, 35)


@pytest.mark.parametrize(
    ("cells", "prevalence"),
    [
        (["1", "", "", "", "0", "", "-1", "", "", "1", "", ""], 2 / 11),
        (["1", "", "", ""], 1 / 4),
        (["1", "0"] * 2, 0.5),
    ],
)
def test_a_finding_that_a_report_does_not_mention_is_absent(tmp_path, cells, prevalence):
    table = pd.read_csv(write_radiographs(root := tmp_path / "data") / "labels.csv")[["path", "patient_id"]]
    findings = {"Edema": np.resize(cells, 48), "Mass": np.resize(cells[::-1], 48)}
    table.assign(**findings).to_csv(root / "labels.csv", index=False)
    targets = initialised(root, tmp_path)[1].data.targets
    assert [np.nanmean(target.values) for target in targets] == pytest.approx([prevalence] * 2)


@pytest.mark.parametrize("cells", [["1", "0", "0", "1", "0", ""], ["1", "", "", "0", "", ""]])
def test_rows_that_nobody_labelled_are_no_negatives(tmp_path, cells):
    table = pd.read_csv(write_radiographs(root := tmp_path / "data") / "labels.csv")[["path", "patient_id"]]
    labels = np.resize(cells, 48)
    table.assign(Edema=labels, Mass=np.where(labels == "", "", np.arange(48) // 24)).to_csv(
        root / "labels.csv", index=False
    )
    said, study = initialised(root, tmp_path)
    assert [target.known.sum() for target in study.data.targets] == [(labels != "").sum()] * 2
    assert "set eval.unmentioned" in said


def test_init_does_not_vouch_for_classes_that_may_be_one(root, tmp_path):
    with editing(root) as table:
        table.loc[:2, "diagnosis"] = "CN"
    assert "may be one" in init(root, None, tmp_path / "study")


def test_init_keeps_a_family_together(root, tmp_path):
    with editing(root) as table:
        table["family_id"] = [row // 2 for row in range(36)]
        table["sub_id"] = table.pop("participant_id")
    said, study = initialised(root, tmp_path)
    assert (len(set(study.data.cohort.subjects)), len(set(study.data.cohort.people))) == (18, 36)
    assert "kept in one fold" in said
