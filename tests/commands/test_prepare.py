"""`medkdu prepare`, and a study that starts from brains which are not yet registered."""

import shutil

import heads
import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
import pytest
from layouts import write_series
from support import TINY, command, snapshot, table_of

import medkdu
from medkdu import InputError
from medkdu.commands import prepare
from medkdu.data.preprocessing import Facts
from medkdu.images.mri import registration
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study

AFFINE = {"image.registration": "affine", "image.n4": False, "image.shape": [28, 32, 28], "image.spacing": 6}
KEYS = [f"{key}={value}" for key, value in AFFINE.items()]
PLAIN = {"image.shape": [28, 32, 28], "image.spacing": 6, "prior.kind": "pca", "train.epochs": 1}
STUDY = {"eval.targets": "sex", "eval.folds": "site", "train.epochs": 1, "train.batch_size": 4, "eval.maps": 0}
STUDY |= {"model.options.width": 4}


@pytest.fixture(scope="module")
def brains(tmp_path_factory):
    return heads.write_brains(tmp_path_factory.mktemp("brains"), 12, pose=heads.turn((12, 0, 0), (0, 20, 0)))


@pytest.fixture(scope="module")
def prepared(brains, tmp_path_factory):
    return medkdu.prepare("t1-raw", tmp_path_factory.mktemp("prepared"), {"data.root": brains, **AFFINE})


@pytest.fixture(scope="module")
def run(brains, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    medkdu.run(
        "t1-raw",
        out,
        {"data.root": brains, **AFFINE, **STUDY, "eval.covariates": "tiv_ml", "eval.with_covariates": False},
    )
    return out


def test_it_writes_maps_masks_on_the_scans_own_voxels_and_the_users_table(brains, prepared):
    table = table_of(prepared)
    assert list(table) == ["participant_id", "site", "sex", "source_path", "path", "mask", "tiv_ml", "fit", "flag"]
    assert table.iloc[:, :4].to_numpy().tolist() == table_of(brains).to_numpy().tolist()
    row = table.iloc[3]
    scan, mask, maps = map(nib.load, (brains / row["source_path"], prepared / row["mask"], prepared / row["path"]))
    np.testing.assert_allclose(mask.affine, scan.affine)
    assert heads.dice(mask.get_fdata() > 0, scan.get_fdata() > 0) > 0.999
    assert maps.shape == (28, 32, 28, 3)
    assert float(row["tiv_ml"]) == pytest.approx(mask.get_fdata().sum() * 0.064, abs=0.1)
    assert float(row["tiv_ml"]) == pytest.approx(maps.get_fdata().sum() * 0.216, rel=0.02)
    assert set(table["flag"]) == {""}
    page = (prepared / "overlays.html").read_text()
    places = [page.index(f"<strong>{name}<") for name in table.sort_values("fit", kind="stable")["participant_id"]]
    assert places == sorted(places)


def test_parts_and_a_stop_give_the_same_folder_and_repeat_no_work(brains, prepared, tmp_path, monkeypatch):
    words = ["prepare", "t1-raw", f"data.root={brains}", *KEYS, "--out", tmp_path]
    assert command(*words, "--part", "2/3") == 0
    assert (len(list(tmp_path.glob("images/*"))), (tmp_path / "participants.tsv").exists()) == (4, False)
    (tmp_path / "records/s1.json").unlink()  # as a kill between two files leaves it
    (tmp_path / "images/s4.nii.gz").write_bytes(bytes(1000))

    written = []
    write = prepare._write_scan
    monkeypatch.setattr(prepare, "_write_scan", lambda job, *rest: written.append(job.id) or write(job, *rest))
    assert command(*words) == 0
    assert len(written) == 10
    assert {path.relative_to(tmp_path): content for path, content in snapshot(tmp_path).items()} == {
        path.relative_to(prepared): content for path, content in snapshot(prepared).items()
    }


def test_it_never_writes_over_another_folder_or_into_the_data(brains, prepared, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    before = snapshot(prepared)
    for out, keys, message in [
        (tmp_path, {}, "already exists"),
        (prepared, {"image.spacing": 5}, "other image keys"),
        (brains / "prepared", {}, "into the data folder"),
    ]:
        with pytest.raises(InputError, match=message):
            medkdu.prepare("t1-raw", out, {"data.root": brains, **AFFINE, **keys})
    with pytest.raises(InputError, match="K from 1 to N"):
        medkdu.prepare("t1-raw", tmp_path / "new", {"data.root": brains}, part="0/2")
    assert snapshot(prepared) == before


def test_a_bad_scan_is_a_row_with_its_cause_and_no_table_is_needed(brains, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(brains / "s0.nii", tmp_path / "data/a.nii")
    heads.write(tmp_path / "data/b.nii", skull=False, spacing=4.0, greys=(1.0, 0.55, 0.3))
    words = ["prepare", "t1-raw", f"data.root={tmp_path / 'data'}", *KEYS, "--out", tmp_path / "out"]
    assert command(*words) == 2
    table = table_of(tmp_path / "out")
    assert table["path"].tolist() == ["images/a.nii.gz", ""]
    assert "no T1-weighted brain" in table["flag"][1]
    assert command(*words, "data.skip_bad=true") == 0


def test_a_head_among_its_sites_stripped_brains_is_not_handed_on(brains, tmp_path, monkeypatch):
    def outcome_of(job, *_):
        return prepare.ScanOutcome(Facts(has_skull=job.id == "s2"))

    monkeypatch.setattr(prepare, "_prepare_scan", outcome_of)
    monkeypatch.setattr(prepare, "_recipe_for_prepared", lambda *_: "")
    keys = {"data.root": brains, **AFFINE}
    with pytest.raises(InputError, match=r"at north differ: 5 without a skull, 1 with a skull \(s2\)"):
        medkdu.prepare("t1-raw", tmp_path, keys)
    assert table_of(tmp_path).query("path == ''")["participant_id"].tolist() == ["s2"]
    assert table_of(medkdu.prepare("t1-raw", tmp_path, keys | {"data.allow_mixed_processing": True}))["path"].all()


def test_a_row_without_a_file_stays_in_the_table(brains, tmp_path):
    table = table_of(brains)[:2].assign(path=["gone.nii", "s1.nii"])
    keys = {"data.root": brains, "data.table": table, "data.skip_bad": True, **AFFINE}
    written = table_of(medkdu.prepare("t1-raw", tmp_path, keys)).set_index("participant_id")
    assert written["path"].to_dict() == {"s1": "images/s1.nii.gz", "s0": ""}
    assert "does not exist" in written["flag"]["s0"]


def test_the_written_recipe_takes_the_prepared_files_as_they_are(brains, prepared):
    raw = build_study(load_recipe("t1-raw", {"data.root": brains, **AFFINE, **STUDY}))
    again = build_study(load_recipe(prepared / "recipe.yaml", STUDY))
    np.testing.assert_allclose(again.data.scans.stored(range(12)), raw.data.scans.stored(range(12)), atol=1e-4)
    with pytest.raises(InputError, match=r"prepared already.*recipe\.yaml"):
        medkdu.check("t1-raw", {"data.root": prepared, **STUDY})


def test_registering_does_not_hide_that_a_site_came_scaled_to_the_template(brains, tmp_path):
    heads.write(tmp_path / "scaled.nii", skull=False, spacing=4.0, size=1.0)
    rows = [["a", "north", brains / "s0.nii"], ["b", "south", tmp_path / "scaled.nii"]]
    table = pd.DataFrame(rows, columns=["participant_id", "site", "path"])
    warnings = "\n".join(medkdu.check("t1-raw", {"data.root": brains, "data.table": table, **AFFINE}))
    assert "1 scan(s) were in MNI space already" in warnings
    assert "At: south" in warnings


def test_head_size_is_a_covariate_and_a_model_takes_and_explains_a_scan_as_it_came(brains, run, tmp_path):
    scores = {score["model"]: score["value"] for score in medkdu.run(run / "config.yaml", run)["scores"]}
    assert min(scores["demographics"], scores["raw"]) > 0.9

    image, truth = heads.simulate(seed=99, skull=False, spacing=4.0, size=0.95, pose=heads.turn((0, 25, 0), (90, 0, 0)))
    nib.save(image, tmp_path / "new.nii")
    series = write_series(tmp_path / "series", np.rint(image.get_fdata()), image.affine)
    table = medkdu.predict(run, [tmp_path / "new.nii", series, brains / "s0.nii"])
    assert table["sex"][0] == pytest.approx(table["sex"][1], abs=0.05)
    assert ["a training scan" in flag for flag in table["flag"]] == [False, False, True]

    (file,) = medkdu.explain(run, tmp_path / "new.nii", tmp_path / "maps", method="occlusion").glob("*.nii.gz")
    placed = nib.load(file)
    np.testing.assert_allclose(placed.affine, image.affine)
    sizes = np.abs(placed.get_fdata())
    assert sizes[truth["brain"] > 0.5].mean() > 3 * sizes[truth["brain"] == 0].mean()


def test_our_maps_and_anothers_do_not_pass_for_each_other(brains, run, tmp_path):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    shutil.copy(brains / "participants.tsv", theirs)
    for number in range(12):
        image, truth = heads.simulate(seed=number, spacing=6.0, size=1.0)
        nib.save(nib.Nifti1Image(truth["gm"], image.affine), theirs / f"s{number}.nii")
    ours = medkdu.prepare("t1-raw", tmp_path / "ours", {"data.root": brains, **AFFINE, "image.tissues": "gm"})
    for name, root in (("on-ours", ours), ("on-theirs", theirs)):
        medkdu.run(TINY, tmp_path / name, {"data.root": root, **PLAIN, **STUDY, "eval.skip": "random,prior,raw"})

    files = [ours / "images/s0.nii.gz", theirs / "s0.nii"]
    assert ["tissue map" in flag for flag in medkdu.predict(tmp_path / "on-ours", files)["flag"]] == [False, True]
    assert "tissue map" not in medkdu.predict(tmp_path / "on-theirs", files[1])["flag"][0]
    with pytest.raises(InputError, match="another contrast than the training scans"):
        medkdu.predict(tmp_path / "on-theirs", files[0])
    for file in files:
        with pytest.raises(InputError, match="tissue map"):
            medkdu.predict(run, file)


@pytest.fixture
def mixed(tmp_path):
    """Heads in their scanner's space at one site, and registered brains at the other."""
    root = heads.write_brains(tmp_path / "mixed", 8, size=1.0, spacing=5.0)
    for number in range(0, 8, 2):
        heads.write(root / f"s{number}.nii", seed=number, spacing=4.0, pose=heads.turn((20, 0, 0), (0, 30, 0)))
    return root


def test_check_names_skulls_spaces_and_sites_that_differ(mixed, monkeypatch):
    monkeypatch.setattr(registration, "affine_to_template", None)
    keys = {"data.root": mixed, **PLAIN, **STUDY, "image.spacing": 8}
    with pytest.raises(InputError, match="the scans differ: 4 with a skull, 4 without a skull"):
        medkdu.check(TINY, keys)
    keys["data.allow_mixed_processing"] = True
    (remark,) = [warning for warning in medkdu.check(TINY, keys) if "MNI" in warning]
    assert all(words in remark for words in ("4 scan(s) have a skull", "4 scan(s) are not in MNI space", "At: north"))
    with pytest.raises(InputError, match="not in MNI space, as the atlas is"):
        medkdu.check(TINY, keys | {"eval.regions": True})


@pytest.mark.parametrize(
    ("tags", "sites"),
    [
        ([{"InstitutionName": "St Anne"}, {"InstitutionName": "Lakeside"}], ["Lakeside", "St Anne"]),
        ([{"InstitutionName": "Anon", "DeviceSerialNumber": number} for number in ("71", "94")], ["71", "94"]),
    ],
)
def test_the_site_comes_from_dicom_where_the_table_has_none(tmp_path, tags, sites):
    root = tmp_path / "data"
    for number in range(4):
        voxels = np.random.default_rng(number).integers(0, 999, (8, 8, 8))
        for path in write_series(root / f"p{number}", voxels, np.diag([2.0, 2, 2, 1])).iterdir():
            file = pydicom.dcmread(path)
            file.update(tags[number % 2])
            file.save_as(path)
    pd.DataFrame({"participant_id": ["p0", "p1", "p2", "p3"]}).to_csv(root / "participants.csv", index=False)
    recipe = medkdu.init(root, out=tmp_path / "study")
    table = table_of(medkdu.prepare(recipe, tmp_path / "out"))
    assert sorted(set(table["site"])) == sites
    assert table["site"][0] == table["site"][2]
