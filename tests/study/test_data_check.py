"""Building and checking a study: everything that is wrong, at once."""

import re
import shutil
from pathlib import Path

import layouts
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from support import TINY, build_tiny, command, editing, run_bare, save, snapshot, table_of, write_cohort

import medkdu
from medkdu import InputError
from medkdu.images.mri import volumes as preparing
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study

KINDS = {"Ids": 1, "Missing files": 1, "Sites": 1, "Bad values": 2, "Unusable scans": 2, "Leaks between folds": 1}


@pytest.fixture
def messy(root):
    with editing(root) as table:
        table.loc[1, "participant_id"] = "p000"
        table.loc[2, "path"] = "gone.nii"
        table.loc[13, "site"] = ""
        table.loc[14, "age"] = "-9999"
        table.loc[25, "diagnosis"] = "patinet"
    (root / "scans/p026.nii.gz").write_bytes(b"not a scan")
    save(root / "scans/p008.nii.gz", np.zeros((8, 8, 8), np.float32))
    shutil.copy(root / "scans/p020.nii.gz", root / "scans/p033.nii.gz")
    return root


def test_every_problem_is_listed_at_once_and_each_scan_read_once(messy, tmp_path, capsys, monkeypatch):
    read, original, before = [], preparing.read_volume, snapshot(messy)
    monkeypatch.setattr(preparing, "read_volume", lambda path, *rest: read.append(path) or original(path, *rest))
    assert command("check", TINY, f"data.root={messy}", "--out", tmp_path / "check.html") == 2
    error = capsys.readouterr().err
    assert {kind: int(n) for kind, n in re.findall(r"^(\w.*) \((\d+)\):$", error, re.M)} == KINDS
    assert "data.skip_bad=true" in error
    assert "patinet" in (tmp_path / "check.html").read_text()
    assert len(read) == len(set(read)) == 33
    assert command("run", TINY, f"data.root={messy}", "--out", tmp_path / "run") == 2
    assert capsys.readouterr().err.partition("Error:")[2] == error.partition("Error:")[2]
    assert not (tmp_path / "run").exists()
    assert snapshot(messy) == before


def test_faults_of_the_recipe_are_listed_with_those_of_the_data(messy):
    with pytest.raises(InputError, match=r'(?s)Cutuot.*gone\.nii.*p026.*no column "agee".*no column "iq"'):
        build_tiny(messy, augment="Cutuot", eval__targets="agee,iq", data__skip_bad=True)


def test_bad_rows_are_named_though_the_recipe_saves_weights_that_were_not_read(root, finished):
    (root / "scans/p004.nii.gz").unlink()
    with pytest.raises(InputError, match=r"p004\.nii\.gz does not exist"):
        build_tiny(root, model__weights=finished, eval__save="initial")


def test_the_first_problem_is_said_before_a_long_reading_of_scans(clean_root, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("medkdu.cohort.study_columns.prepare", interrupt)
    measured = {"image__brain_mask": True, "eval__targets": "tiv_ml"}
    for keys, is_said in (({}, False), ({"pretrain_data__root": clean_root}, True)):
        with pytest.raises(KeyboardInterrupt):
            build_tiny(clean_root, **measured, **keys)
        said = capsys.readouterr().err
        assert ("It is safe to stop" in said, "36 subject(s) overlap" in said) == (is_said, is_said)


def test_what_a_reader_noted_is_a_warning_of_the_study_and_of_a_validation(root, finished, tmp_path):
    new = write_cohort(tmp_path / "new", {"north": (4, 4)}, prefix="n", seed=3)
    for path in (root / "scans/p000.nii.gz", new / "scans/n000.nii.gz"):
        voxels = nib.load(path).get_fdata(dtype=np.float32)
        voxels[4, 4, 4] = np.nan
        save(path, voxels)
    validated = medkdu.validate(finished, new / "participants.tsv", tmp_path / "validation")
    for warnings in (build_tiny(root).warnings, validated["warnings"]):
        assert any(warning.startswith("1 scan(s)") and "NaN" in warning for warning in warnings)


def test_skipped_rows_are_reported_and_count_as_if_removed(messy, tmp_path):
    results = run_bare(messy, tmp_path / "skipped", data__skip_bad=True, eval__targets="diagnosis,age")
    assert {kind: len(texts) for kind, texts in results["skipped"].items()} == KINDS
    assert any("left out 10 bad row(s)" in warning for warning in results["warnings"])
    details = ("gone.nii", "p026.nii.gz", "row 27")
    assert all(x in (tmp_path / "skipped/check.html").read_text() for x in details)
    assert not any(x in (tmp_path / "skipped/report.html").read_text() for x in details)
    table_of(messy).drop([0, 1, 2, 8, 13, 14, 20, 25, 26, 33]).to_csv(messy / "participants.tsv", sep="\t", index=False)
    assert run_bare(messy, tmp_path / "removed", eval__targets="diagnosis,age")["scores"] == results["scores"]


@pytest.mark.usefixtures("no_forecast")
def test_the_design_shows_what_predicts_the_target_without_an_image(tmp_path, capsys):
    root = write_cohort(tmp_path / "data", {"a": (15, 5), "b": (5, 15), "c": (3, 0)})
    with editing(root) as table:
        table["age"] = 30 + 20 * (table["diagnosis"] == "patient") + table.index / 10
    found = {x["by"]: x["value"] for x in build_tiny(root, eval__targets="diagnosis").confounds}
    assert found["site"] == pytest.approx((15 * 18 + 5 * 3 + (15 * 5 + 5 * 15) / 2) / (20 * 23))
    assert (found["age"], found["sex"]) == (1, pytest.approx(0.5, abs=0.25))
    assert command("check", TINY, f"data.root={root}") == 0
    printed = capsys.readouterr()
    assert re.search(r"b +1 +20 +20 +5 control, 15 patient", printed.out)
    assert re.search(r"c +2 +3 +3 +3 control  ", printed.out)


@pytest.mark.usefixtures("no_forecast")
def test_a_flipped_and_an_empty_scan_come_first(tmp_path, capsys):
    root = write_cohort(tmp_path / "data", anatomy=2)
    save(root / "scans/p017.nii.gz", nib.load(root / "scans/p017.nii.gz").get_fdata()[:, :, ::-1])
    save(root / "scans/p030.nii.gz", np.random.default_rng(0).random((8, 8, 8)))
    assert command("check", TINY, f"data.root={root}", "--out", tmp_path / "c.html") == 0
    assert "2 scan(s) look unlike the rest of their site: p017, p030." in capsys.readouterr().out
    assert re.findall(r"<figcaption>(p\d+)", (tmp_path / "c.html").read_text())[12::12] == ["p017", "p030"]
    (tmp_path / "mine.html").write_text("mine")
    pages = tmp_path / "c.html", tmp_path / "mine.html", root / "c.html"
    assert [command("check", TINY, f"data.root={root}", "--out", page) for page in pages] == [0, 2, 2]


def test_a_row_without_a_file_is_told_its_near_match(root):
    with editing(root) as table:
        del table["path"]
        table.loc[3, "participant_id"] = "p0003"
    with pytest.raises(InputError, match=r'"p0003" matches no file.*Did you mean "p003"'):
        build_tiny(root)


@pytest.mark.parametrize(
    ("other", "cause"), [("099_T1_2.nii.gz", "matches no file"), ("002_FLAIR.nii.gz", "002_FLAIR.nii.gz matches")]
)
def test_a_row_never_takes_another_persons_scan_or_another_contrast(root, other, cause):
    with editing(root) as table:
        table["participant_id"] = table["participant_id"].str[1:]
        for name, path in zip(table["participant_id"], table.pop("path"), strict=True):
            (root / path).rename(root / (other if name == "002" else f"{name}_T1.nii.gz"))
    with pytest.raises(InputError, match=f"(?s)^1 problem.*row 4: .*{cause}"):
        build_tiny(root)


def test_plain_folders_of_visits_are_matched_by_session(root):
    with editing(root) as table:
        table["session"] = "V1"
        table.loc[1, ["participant_id", "session"]] = ["p000", "V2"]
        for (name, visit), path in zip(table[["participant_id", "session"]].to_numpy(), table.pop("path"), strict=True):
            (root / name / visit).mkdir(parents=True)
            (root / path).rename(root / name / visit / "t1.nii.gz")
    assert [path.parent.name for path, _ in build_tiny(root).data.cohort.sources()][:3] == ["V1", "V2", "V1"]
    (root / "p005/V1").rename(root / "p005/V2")
    with pytest.raises(InputError, match='"p005/V1" matches no file'):
        build_tiny(root)


def test_init_takes_neither_a_path_for_a_patient_nor_a_lesion_for_a_site(tmp_path):
    table = pd.read_csv(layouts.write_radiographs(tmp_path / "data") / "labels.csv")
    table.insert(0, "lesion_site", list("LR" * 24))
    table.rename(columns={"patient_id": "mrn"}).to_csv(tmp_path / "data/labels.csv", index=False)
    assert command("init", tmp_path / "data", "--out", tmp_path / "new") == 0
    cohort = build_study(load_recipe(tmp_path / "new/recipe.yaml")).data.cohort
    assert (len(set(cohort.subjects)), set(cohort.sites)) == (24, set("abc"))


def as_bids(root, names, sessions=()):
    """With the other images that a real BIDS folder has."""
    random = np.random.default_rng(len(sessions))
    for name in names:
        for visit in [f"/ses-{x}" for x in sessions] or [""]:
            stem = name + visit.replace("/", "_")
            for path in (
                f"{name}{visit}/anat/{stem}_T1w",
                f"{name}{visit}/dwi/{stem}_dwi",
                f"derivatives/{name}/{stem}_T1w",
            ):
                (root / path).parent.mkdir(parents=True, exist_ok=True)
                save(root / f"{path}.nii.gz", random.random((8, 8, 8), np.float32))


def test_bids_sessions_of_one_row_stay_one_subject(root):
    shutil.rmtree(root / "scans")
    with editing(root) as table:
        table["participant_id"] = "sub-" + table.pop("path").str[6:10]
    as_bids(root, table["participant_id"][1:])
    as_bids(root, ["sub-p000"], ["a", "b"])
    cohort = build_tiny(root).data.cohort
    assert cohort.ids[:3].tolist() == ["sub-p000/ses-a", "sub-p000/ses-b", "sub-p001"]
    assert (len(cohort), len(set(cohort.subjects))) == (37, 36)
    assert all(path.parent.name == "anat" for path, _ in cohort.sources())


def test_cat12s_grey_matter_is_taken_from_among_its_other_maps(root, clean_root):
    (root / "scans/mri").mkdir()
    with editing(root) as table:
        for path in map(root.joinpath, table.pop("path")):
            shutil.copy(path, root / "scans/mri" / f"mwp1{path.name}")
            for other in (path, root / "scans/mri" / f"mwp2{path.name}"):
                other.write_bytes(b"never read")
    assert build_tiny(root).data.scans.digests.tolist() == build_tiny(clean_root).data.scans.digests.tolist()


def test_bipolar_against_controls_by_scanner_needs_only_a_recipe(real_data, tmp_path):
    table = real_data / "tables/ds000030_participants.tsv"
    as_bids(tmp_path / "ds000030", pd.read_csv(table, sep="\t").dropna(subset="T1w")["participant_id"])
    shutil.copy(table, tmp_path / "ds000030/participants.tsv")
    text = (Path(__file__).parents[2] / "docs/bipolar.md").read_text()
    (tmp_path / "recipe.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.S)[1])
    assert load_recipe(tmp_path / "recipe.yaml").image == load_recipe("t1-raw").image
    # The generated scans are no heads, so the table's side of the recipe is tried without the anatomical steps.
    plain = {"image.brain_mask": False, "image.n4": False, "image.registration": "none", "image.tissues": None}
    plain |= {"image.modulate": False, "image.smooth_mm": None, "image.shape": 16, "image.spacing": 2}
    plain |= {"eval.regions": False, "eval.covariates": "age,gender"}
    study = build_study(load_recipe(tmp_path / "recipe.yaml", plain))
    assert (len(study.data.cohort), len(study.faults), len(study.data.design.groups)) == (265, 7, 2)
    assert study.data.targets[0].classes == ("CONTROL", "BIPOLAR")
    assert np.bincount(study.data.targets[0].values[study.data.targets[0].known].astype(int)).tolist() == [125, 49]


def test_init_finds_odd_headers_and_keeps_odd_names(root, tmp_path):
    names = {"alpha": "NO", "beta": 'x: "y" # {z}', "gamma": "Genève"}
    with editing(root) as table:
        table["site"] = table["site"].map(names)
        table.columns = ["Subj", "Hospital Name", "DX", "Age", "Sex", "volume", "File"]
    before = snapshot(root)
    assert command("init", root, "--out", tmp_path / "new") == 0
    study = build_study(load_recipe(tmp_path / "new/recipe.yaml"))
    assert set(study.data.design.groups) == set(names.values())
    assert ([x.name for x in study.data.targets], study.config.image.shape, study.config.image.spacing) == (
        ["DX"],
        (8,) * 3,
        (2,) * 3,
    )
    assert [command("init", root, "--out", out) for out in (tmp_path / "new", root / "inside")] == [2, 2]
    assert snapshot(root) == before


@pytest.mark.parametrize(("write", "modality"), [(layouts.write_npz, "natural"), (layouts.write_radiographs, "xray")])
def test_init_tells_the_kind_of_image(tmp_path, write, modality):
    write(tmp_path / "data")
    assert command("init", tmp_path / "data", "--out", tmp_path / "new") == 0
    assert build_study(load_recipe(tmp_path / "new/recipe.yaml")).config.modality == modality
