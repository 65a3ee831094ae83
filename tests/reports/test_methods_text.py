"""The sentences and counts of a report stay true where a study is out of the ordinary."""

import shutil

import layouts
import nibabel as nib
import numpy as np
import pandas as pd
from support import editing, run_tiny, save, small, table_of, write_cohort

QUICK = {"prior__kind": "pca", "train__epochs": 1, "eval__targets": "diagnosis"}


def report_of(root, out, **keys):
    """Returns the methods with the checklists, and the cohort's table."""
    run_tiny(root, out, **QUICK | keys)
    text = (out / "methods.md").read_text() + (out / "checklists.md").read_text()
    return text, pd.read_csv(out / "tables/cohort.csv")


def test_uncertain_labels_are_no_findings_and_a_crop_is_stated(tmp_path):
    root = layouts.write_radiographs(tmp_path / "data", ["Edema"])
    table = pd.read_csv(root / "labels.csv").drop(columns="hospital")
    table.loc[table.query("split == 'test' and Edema == 0").index[:2], "Edema"] = -1
    table.to_csv(root / "labels.csv", index=False)
    keys = small("xray", root, image__resize=24, eval__uncertain="positive")
    text, cohort = report_of(keys.pop("root"), tmp_path / "run", **keys)
    assert cohort.set_index("fold")["Edema"]["test"] == "4 no, 6 yes, 2 missing"
    assert "A fixed test split, with 10 labelled scans" in text
    assert "squeezed to 24 × 24 pixels, of which the middle 16 × 16 were scored" in text


def test_brain_age_keeps_the_patients_ages_and_adapting_is_declared(tmp_path):
    root = write_cohort(tmp_path / "data", {"alpha": (10, 5), "beta": (10, 5), "gamma": (10, 5)})
    keys = {"eval__brain_age": True, "eval__controls": {"diagnosis": "control"}, "eval__covariates": "volume"}
    keys |= {"eval__targets": "age", "eval__harmonise": "centre", "eval__adapt": True}
    text, cohort = report_of(root, tmp_path / "run", **keys)
    ages, volumes = (table_of(root)[name].astype(float) for name in ("age", "volume"))
    assert cohort["age"].iloc[-1] == f"{ages.mean():.3g} ± {ages.std():.3g}"
    assert cohort["volume"].iloc[-1].startswith(f"{volumes.mean():.0f} ±")
    assert "used the held-out site's unlabelled scans" in text
    assert "Nothing that was fitted" not in text


def test_rows_that_stand_for_several_scans_are_not_added_to_scans(root, tmp_path):
    random = np.random.default_rng(0)
    with editing(root) as table:
        for name, path in zip(table["participant_id"], table.pop("path"), strict=True):
            for session in (1, 2):
                (folder := root / f"sub-{name}/ses-{session}/anat").mkdir(parents=True)
                voxels = nib.load(root / path).get_fdata() + random.normal(size=(8, 8, 8))
                save(folder / f"sub-{name}_ses-{session}_T1w.nii.gz", voxels.astype(np.float32))
        table["qc"] = ["bad"] * 3 + ["good"] * 33
    shutil.rmtree(root / "scans")
    (tmp_path / "sites.yaml").write_text("exclude: [{column: qc, values: [bad], reason: Motion}]")
    text, _ = report_of(root, tmp_path / "run", data__sites=tmp_path / "sites.yaml", eval__save="demographics")
    assert "66 scans of 33 subjects" in text
    assert "It left out 3 rows of the table, with all their scans (Motion: 3)." in text
    assert "69" not in text.partition("**Models.**")[0]
    assert "The saved model is demographics. It takes the covariates." in text


def test_candidates_are_named_and_a_split_by_site_is_one(root, tmp_path):
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    keys = {"select": {"method": ["simclr", "du"]}, "eval__save": "selected", "eval__protocol": "split"}
    text, _ = report_of(root, tmp_path / "run", **keys)
    assert "candidates that changed it: method=simclr; method=du. For the saved model, the choice fell on" in text
    assert "No site of the test split had scans in the training split." in text
    assert "No hospital was held out" not in (tmp_path / "run/report.html").read_text()


def test_a_users_own_probe_is_not_vouched_for(root, tmp_path):
    keys = {"eval__probe": "sklearn.svm:LinearSVC", "eval__probe_options": {"class_weight": "balanced"}}
    text, _ = report_of(root, tmp_path / "run", **keys)
    assert "LinearSVC (class_weight balanced)" in text
    assert "neither resampled nor reweighted" not in text
