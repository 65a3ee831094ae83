"""A cohort is built from its table and files, checked, and cached."""

import re
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from layouts import write_radiographs
from support import build_tiny, editing, save, small, snapshot, table_of, tiny, write_cohort

from medkdu import InputError
from medkdu.images.modalities import modality_named
from medkdu.images.mri import volumes as preparing

STACK = {"data__orientation": "LAS", "data__voxel_mm": 2}


def las_array(root, table):
    return np.stack([nib.load(root / path).get_fdata()[None, ::-1] for path in table["path"]])


def assert_same_scans(root, clean_root, **overrides):
    study, clean = build_tiny(root, **overrides), build_tiny(clean_root)
    order = study.data.cohort.samples["participant"].argsort().to_numpy()
    assert study.data.scans.digests[order].tolist() == clean.data.scans.digests.tolist()
    assert study.data.targets[1].values[order].tolist() == clean.data.targets[1].values.tolist()
    return study


def site_file(tmp_path, text):
    (tmp_path / "sites.yaml").write_text(text)
    return tmp_path / "sites.yaml"


def test_stacks_are_paired_with_their_tables_row_for_row(tmp_path, clean_root):
    (root := tmp_path / "stacks").mkdir()
    table = table_of(clean_root).sample(frac=1, random_state=0)
    for study, part in (("abide1", table[:20]), ("abide2", table[20:])):
        np.save(root / f"{study}_t1mri_mwp1_gs-raw_data64.npy", las_array(clean_root, part))
        part = part.drop(columns="path").assign(study=study, session=1)
        part.to_csv(root / f"{study}_t1mri_mwp1_participants.csv", sep="\t", index=False)
    study = assert_same_scans(root, clean_root, **STACK)
    assert re.fullmatch(r"abide1/p\d+/1", study.data.cohort.ids[0])

    exclusion = site_file(tmp_path, "exclude: [{column: participant_id, values: [p000], reason: Motion.}]")
    fewer = build_tiny(root, data__sites=exclusion, **STACK)
    assert set(fewer.data.scans.digests) == set(build_tiny(clean_root).data.scans.digests[1:])
    assert any("p000" in warning and "Motion." in warning for warning in fewer.warnings)

    with pytest.raises(InputError, match=r"data\.orientation=LAS"):
        build_tiny(root)
    part[1:].to_csv(root / "abide2_t1mri_mwp1_participants.csv", index=False)
    with pytest.raises(InputError, match=r"has 15 rows.*\(16, 1, 8, 8, 8\)"):
        build_tiny(root, **STACK)


def test_a_pickled_stack_is_not_opened(tmp_path, root):
    np.save(root / "stack.npy", np.array([{}] * 36))
    with pytest.raises(InputError, match=r"not a whole \.npy array of numbers"):
        build_tiny(root, data__stack="stack.npy", **STACK)


def test_openbhb_is_read_as_it_is(tmp_path, clean_root):
    root, table = tmp_path / "openbhb", table_of(clean_root)
    table["participant_id"] = [str(100053248969 + row) for row in range(len(table))]
    for at, (name, array) in enumerate(zip(table["participant_id"], las_array(clean_root, table), strict=True)):
        (folder := root / ["train", "val"][at % 2] / f"derivatives/sub-{name}/ses-1").mkdir(parents=True)
        np.save(folder / f"sub-{name}_preproc-cat12vbm_desc-gm_T1w.npy", array[None])
        np.save(folder / f"sub-{name}_preproc-quasiraw_T1w.npy", array[None] ** 2)
    table["siteXacq"] = table["site"].map({"alpha": "0.0", "beta": "1.0", "gamma": "10.0"})
    table.drop(columns=["site", "path"]).to_csv(root / "participants.tsv", sep="\t", index=False)
    assert len(assert_same_scans(root, clean_root, **STACK).data.design.groups) == 3


@pytest.mark.parametrize("layout", ["sub-{0}/ses-1/anat/sub-{0}_ses-1_T1w.nii.gz", "mri/mwp1{0}_T1w.nii.gz"])
def test_scans_are_found_by_id_without_a_path_column(root, clean_root, layout):
    with editing(root) as table:
        table["participant_id"] = [f"{row:02d}" for row in range(len(table))]
        for name, path in zip(table["participant_id"], table.pop("path"), strict=True):
            (root / layout.format(name)).parent.mkdir(parents=True, exist_ok=True)
            (root / path).rename(root / layout.format(name))
    assert_same_scans(root, clean_root)
    shutil.copy(root / layout.format("03"), root / layout.format("03").replace("T1w", "acq-fast_T1w"))
    with pytest.raises(InputError, match='"03" matches several files'):
        build_tiny(root)
    assert_same_scans(root, clean_root, data__pattern="**/*[0-9]_T1w.nii.gz")


def test_spellings_of_one_site_are_one_site(root):
    with editing(root) as table:
        table.loc[:2, "site"] = [" Alpha", "ALPHA", "ál-pha"]
    assert build_tiny(root).data.design.groups == {"alpha": 0, "beta": 1, "gamma": 2}


def test_a_misspelt_site_shares_its_fold_or_is_with_a_site_file_an_error(root):
    with editing(root) as table:
        table["site"] = table["site"].map({"alpha": "mannheim", "beta": "udine", "gamma": "San Diego"})
        table.loc[3, "site"] = "Mannhiem"
    folds = build_tiny(root).data.design.groups
    assert folds["Mannhiem"] == folds["mannheim"]
    message = 'participants.tsv, row 5: site "Mannhiem" is not in sites/biobd.yaml. Did you mean "mannheim"?'
    for name in ("biobd", "auto"):
        with pytest.raises(InputError, match=re.escape(message)):
            build_tiny(root, data__sites=name)


def test_auto_leaves_an_unknown_cohort_alone(clean_root):
    assert build_tiny(clean_root, data__sites="auto").config.data.sites is None


def test_a_site_file_declares_names_spellings_and_folds(root, tmp_path):
    with editing(root) as table:
        table["site"] = table["site"].map({"alpha": "NA", "beta": "NO", "gamma": "010"})
        table.loc[12, "site"] = "Oslo"
        table.loc[[6, 7], "diagnosis"] = ["BD I", "bd ii"]
        table["Hospital"] = table.pop("site")
    with pytest.raises(InputError, match="really called NA"):
        build_tiny(root, data__columns__site="hospital")
    text = """
    columns: {site: hospital}
    sites: {NA: , NO: [Oslo], 010: []}
    values: {diagnosis: {patient: [BD I, BD II]}}
    folds: {NA: 1, NO: 1, 010: 2}
    """
    study = build_tiny(root, data__sites=site_file(tmp_path, text))
    assert study.data.design.groups == {"010": 2, "NA": 1, "NO": 1}
    assert (study.data.targets[0].classes, study.data.targets[0].values.sum()) == (("control", "patient"), 18)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("participant_id", "p000", 'row 5: the id "p000" is also at'),
        ("participant_id", "n/a", "row 5: the id is missing"),
        ("site", "", "row 5: the site is missing"),
        ("path", "", "row 5: the path is empty"),
        ("path", "scans/p030.nii.gz", "these are the same image"),
        ("age", "-9999", 'row 5: -9999 in column "age" looks like a code'),
        ("age", "888", "looks like a code"),
        ("age", "-1", "looks like a code"),
        ("age", "5O", 'row 5: "5O" in column "age" is not a plain number'),
        ("diagnosis", "patinet", 'only this row has "patinet" for "diagnosis". Did you mean "patient"?'),
    ],
)
def test_a_bad_cell_is_refused(root, column, value, message):
    with editing(root) as table:
        table.loc[3, column] = value
    with pytest.raises(InputError, match=re.escape(message)):
        build_tiny(root)


def test_a_declared_code_is_missing(root):
    with editing(root) as table:
        table.loc[3, "age"] = "-9999.0"
    study = build_tiny(root, data__missing=[-9999])
    assert np.flatnonzero(~study.data.targets[1].known).tolist() == [3]
    assert np.nanmin(study.data.targets[1].values) >= 20


def test_sessions_stay_one_subject_at_one_site(root):
    with editing(root) as table:
        table["session"] = "1"
        table.loc[1, ["participant_id", "session"]] = ["p000", "2"]
    cohort = build_tiny(root).data.cohort
    assert (cohort.ids[:2].tolist(), cohort.subjects[:2].tolist()) == (["p000/1", "p000/2"], ["p000", "p000"])
    with editing(root) as table:
        table.loc[1, "site"] = "beta"
    with pytest.raises(InputError, match='subject "p000" is at several sites'):
        build_tiny(root)


def test_classes_can_be_grouped_ordered_and_ignored(root):
    with editing(root) as table:
        table.loc[:3, "diagnosis"] = ["ADHD", "ADHD", "BD", "bd"]
    target = {"column": "Diagnosis", "classes": {"patient": ["BD"], "control": []}}
    with pytest.raises(InputError, match='row 2: "ADHD" is in none of the classes'):
        build_tiny(root, eval__targets=[target])
    values = build_tiny(root, eval__targets=[{**target, "ignore": "adhd"}]).data.targets[0].values
    np.testing.assert_array_equal(values[:7], [np.nan, np.nan, 0, 0, 1, 1, 0])


def test_controls_are_class_zero_and_number_codes_are_not_guessed(root):
    with editing(root) as table:
        table["diagnosis"] = table["diagnosis"].replace("patient", "bipolar")
        table["stage"] = [1, 2, 3] * 12
    assert build_tiny(root).data.targets[0].classes == ("control", "bipolar")
    with pytest.raises(InputError, match="classes or amounts"):
        build_tiny(root, eval__targets="stage")
    assert (
        build_tiny(root, eval__targets=[{"column": "stage", "kind": "multiclass"}]).data.targets[0].kind == "multiclass"
    )


def test_the_cache_is_keyed_on_file_and_settings(root, monkeypatch):
    read, original = [], preparing.read_volume
    monkeypatch.setattr(preparing, "read_volume", lambda path, *rest: read.append(path.name) or original(path, *rest))
    before = snapshot(root)
    first = build_tiny(root)
    assert isinstance(first.data.scans.mapped(0), np.memmap)
    assert (len(read), snapshot(root)) == (36, before)

    read.clear()
    save(root / "scans/p005.nii.gz", np.random.default_rng(1).random((9, 8, 8), np.float32))
    second = build_tiny(root)
    assert read == ["p005.nii.gz"]
    second.data.scans.files[5].write_bytes(b"cut short")
    assert build_tiny(root).data.scans.digests.tolist() == second.data.scans.digests.tolist()
    assert read == ["p005.nii.gz"] * 2
    assert np.flatnonzero(first.data.scans.digests != second.data.scans.digests).tolist() == [5]
    assert {facts.voxel_mm for facts in second.data.scans.facts} == {"2.0×2.0×2.0"}

    assert build_tiny(root, image__normalise="none").data.scans[0].mean() > 9


def test_all_unreadable_scans_are_listed_together(root):
    for name in ("p001", "p020"):
        (root / f"scans/{name}.nii.gz").write_bytes(b"not a scan")
    with pytest.raises(InputError, match=r"(?s)p001\.nii\.gz.*p020\.nii\.gz"):
        build_tiny(root)


class TestSeparatePretraining:
    @pytest.fixture
    def healthy(self, tmp_path):
        return write_cohort(tmp_path / "healthy", {"far": (14, 0)}, prefix="h", seed=1)

    @pytest.mark.parametrize("name", ["p004", "sub-P004"])
    def test_a_shared_subject_is_refused(self, clean_root, healthy, name):
        with editing(healthy) as table:
            table.loc[0, "participant_id"] = name
        with pytest.raises(InputError, match=r"1 subject\(s\) overlap.*p004"):
            build_tiny(clean_root, pretrain_data__root=healthy)

    def test_studies_set_equal_ids_apart_and_bhb_drops_biobd(self, root, healthy):
        with editing(root) as table:
            table["study"] = "BIOBD"
        with editing(healthy) as table:
            table["study"] = ["biobd"] + ["HCP"] * 13
            table.loc[:1, "participant_id"] = ["p000", "p001"]
        with pytest.raises(InputError, match=r"\(BIOBD/p000\)"):
            build_tiny(root, pretrain_data__root=healthy)
        study = build_tiny(root, pretrain_data__root=healthy, pretrain_data__sites="bhb")
        assert [(fit.name, len(fit.train), fit.folds) for fit in study.fits] == [("pretrain", 13, (0, 1, 2))]
        assert any("BIOBD/p001" in warning for warning in study.warnings)

    def test_a_shared_image_is_refused(self, clean_root, healthy):
        shutil.copy(clean_root / "scans/p009.nii.gz", healthy / "scans/h002.nii.gz")
        with pytest.raises(InputError, match="the same image"):
            build_tiny(clean_root, pretrain_data__root=healthy)

    def test_a_shared_site_is_opt_in(self, clean_root, healthy):
        with editing(healthy) as table:
            table.loc[0, "site"] = "Beta"
        with pytest.raises(InputError, match=r"scans from beta.*eval\.allow_shared_sites"):
            build_tiny(clean_root, pretrain_data__root=healthy)
        assert build_tiny(clean_root, pretrain_data__root=healthy, eval__allow_shared_sites=True).shared_sites == [
            "beta"
        ]


@pytest.mark.slow
def test_real_ixi_is_read_whole(real_data):
    study = build_tiny(
        real_data / "ixi", data__sites="ixi", image__shape=(20, 24, 20), image__spacing=8.4, eval__targets="age,sex"
    )
    assert pd.Series(study.data.cohort.sites).value_counts().to_dict() == {"Guys": 249, "HH": 145, "IOP": 60}
    assert [int(target.known.sum()) for target in study.data.targets] == [438, 441]
    assert not [warning for warning in study.warnings if "missing" not in warning]


@pytest.mark.parametrize(("views", "count"), [("frontal", 24), ("lateral", 24), ("AP", 12)])
def test_views_are_known_as_padchest_writes_them(tmp_path, views, count):
    table = pd.read_csv(write_radiographs(tmp_path) / "labels.csv")
    table.assign(view=np.resize(["PA", "L", "AP_horizontal", "L"], 48)).to_csv(tmp_path / "labels.csv", index=False)
    assert len(modality_named("xray").load_cohort("data", tiny(**small("xray", tmp_path, data__views=views)))) == count
