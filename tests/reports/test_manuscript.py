"""The sentences and counts for a paper stay true where a study is out of the ordinary."""

import re
import shutil
from dataclasses import replace

import layouts
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from support import build_tiny, editing, run_tiny, save, small, table_of, tiny, write_cohort

from medkdu.images import picture_transforms
from medkdu.images.mri import transforms
from medkdu.methods import METHODS
from medkdu.networks.encoders import ENCODERS
from medkdu.priors import PRIORS
from medkdu.recipe.loading import load_recipe
from medkdu.reports.augmentations import transforms_in_words, uses_torchio
from medkdu.reports.cohorts import read_cohorts, write_cohorts
from medkdu.reports.content import held_out_of, read_content
from medkdu.reports.manuscript import cite, manuscript_texts
from medkdu.reports.templates import markdown_text
from medkdu.runs.folder import RunFolder

QUICK = {"prior__kind": "pca", "train__epochs": 1, "eval__targets": "diagnosis", "eval__skip": "random,prior,raw"}


@pytest.fixture(scope="module")
def content(finished):
    return read_content(RunFolder(finished))


def text_of(content):
    return "".join(manuscript_texts(content).values())


def text_of_a_run(root, out, **keys):
    run_tiny(root, out, **QUICK | keys)
    return (out / "methods.md").read_text() + (out / "checklists.md").read_text()


def with_study(content, study, folder):
    """Return a finished run's content with the recipe and the cohort of another study, which need not be run."""
    write_cohorts(folder, study.data)
    return replace(
        content,
        config=study.config,
        cohort=read_cohorts(folder, content.results, list)["scored"],
        held_out=held_out_of(study.data, {}, study.model),
        results=content.results | {"protocol": study.data.design.protocol},
    )


def test_uncertain_labels_are_no_findings_and_a_crop_is_stated(content, tmp_path):
    root = layouts.write_radiographs(tmp_path / "data", ["Edema"])
    table = pd.read_csv(root / "labels.csv").drop(columns="hospital")
    table.loc[table.query("split == 'test' and Edema == 0").index[:2], "Edema"] = -1
    table.to_csv(root / "labels.csv", index=False)
    study = build_tiny(**small("xray", root, image__resize=24, eval__uncertain="positive"))
    content = with_study(content, study, tmp_path)
    assert {row["fold"]: row["columns"]["Edema"] for row in content.cohort_rows}["test"] == "4 no, 6 yes, 2 missing"
    text = text_of(content)
    assert "A fixed test split, with 10 labelled scans" in text
    assert "squeezed to 24 × 24 pixels, of which the middle 16 × 16 were scored" in text


def test_brain_age_keeps_the_patients_ages_and_adapting_is_declared(tmp_path):
    root = write_cohort(tmp_path / "data", {"alpha": (10, 5), "beta": (10, 5), "gamma": (10, 5)})
    keys = {"eval__brain_age": True, "eval__controls": {"diagnosis": "control"}, "eval__covariates": "volume"}
    keys |= {"eval__targets": "age", "eval__harmonise": "centre", "eval__adapt": True}
    text = text_of_a_run(root, tmp_path / "run", **keys)
    total = pd.read_csv(tmp_path / "run/tables/cohort.csv").iloc[-1]
    ages, volumes = (table_of(root)[name].astype(float) for name in ("age", "volume"))
    assert total["age"] == f"{ages.mean():.3g} ± {ages.std():.3g}"
    assert total["volume"].startswith(f"{volumes.mean():.0f} ±")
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
    text = text_of_a_run(
        root, tmp_path / "run", data__sites=tmp_path / "sites.yaml", eval__save="demographics", eval__folds=2
    )
    assert "66 scans of 33 subjects" in text
    assert "It left out 3 rows of the table, with all their scans (Motion: 3)." in text
    assert "69" not in text.partition("**Models.**")[0]
    assert "The saved model is demographics. It takes the covariates." in text


def test_candidates_are_named_and_a_split_by_site_is_one(root, tmp_path):
    with editing(root) as table:
        table["split"] = np.where(table["site"] == "gamma", "test", "train")
    keys = {"select": {"method": ["simclr", "du"]}, "eval__save": "selected", "eval__protocol": "split"}
    text = text_of_a_run(root, tmp_path / "run", **keys)
    assert "candidates that changed it: method=simclr; method=du. For the saved model, the choice fell on" in text
    assert "No site of the test split had scans in the training split." in text
    assert "No hospital was held out" not in (tmp_path / "run/report.html").read_text()


def test_the_cohort_behind_the_starting_weights_is_counted(finished, tmp_path):
    new = write_cohort(tmp_path / "new", {"delta": (6, 6), "zeta": (6, 6)}, prefix="n", seed=9)
    text = text_of_a_run(new, tmp_path / "run", model__weights=finished, train__epochs=0, eval__targets="age")
    assert "trained on 36 scans of 36 subjects at 3 sites" in text
    last = pd.read_csv(tmp_path / "run/tables/cohort.csv").iloc[-1]
    assert (last["site"], last["scans"]) == ("Behind the starting weights (3 sites)", 36)


def test_a_users_own_probe_is_not_vouched_for(content, clean_root):
    assert "neither resampled nor reweighted" in text_of(content)
    keys = {"eval__probe": "sklearn.svm:LinearSVC", "eval__probe_options": {"class_weight": "balanced"}}
    text = text_of(replace(content, config=tiny(clean_root, **keys)))
    assert "LinearSVC (class_weight balanced)" in text
    assert "neither resampled nor reweighted" not in text


def test_every_built_in_method_and_prior_has_its_own_words(content):
    config = content.config
    changes = [{"method": name} for name in METHODS]
    changes += [{"prior": config.prior.model_copy(update={"kind": kind, "columns": ("age",)})} for kind in PRIORS]
    for change in changes:
        methods = manuscript_texts(replace(content, config=config.model_copy(update=change)))["methods.md"]
        assert re.findall(r"with the objective \w+|over the prior \w+| [,.;)]|  ", methods.partition("## ")[0]) == []


def test_every_built_in_network_has_its_own_words(content):
    for name in ENCODERS:
        model = content.config.model.model_copy(update={"encoder": name, "options": {}})
        text = text_of(replace(content, config=content.config.model_copy(update={"model": model})))
        assert "The encoder was a 3D " in text, name


def test_every_built_in_augmentation_is_put_into_words():
    volumes = load_recipe("bipolar", {"augment": [kind.__name__ for kind in transforms._BATCHED]})
    pictures = load_recipe("cifar10", {"augment": [kind.__name__ for kind in picture_transforms._KINDS]})
    for config in (volumes, pictures):
        phrases = transforms_in_words(config)
        assert len(phrases) == len(config.augment)
        assert not any(re.search("[A-Z]", phrase) for phrase in phrases)
        assert not uses_torchio(config)
    assert "blanking a box of 25% of each side" in phrases

    strong = transforms_in_words(load_recipe("cifar10", {"augment": "all-strong"}))
    assert "by up to 80%, 80% and 80%, and the hue by up to 0.2 of a turn (with probability 0.8)" in strong[2]
    others = load_recipe("bipolar", {"augment": [{"RandomNoise": {"std": 0.1}}]})
    assert (transforms_in_words(others), uses_torchio(others)) == (["TorchIO's RandomNoise (std 0.1)"], True)


def test_every_built_in_objective_has_a_reference():
    assert [name for name in METHODS if not cite(name)] == ["distill", "supervised"]


def test_users_text_stays_text_in_markdown(content):
    name, shown = "[a](b) <i>|\n@c d_e", r"\[a\](b) \<i\>\| \@c d_e"
    assert markdown_text(name) == shown
    cohort = replace(content.cohort, left_out={name: 1, ".x": 2}, covariates=[name])
    text = text_of(replace(content, cohort=cohort, results=content.results | {"warnings": [name]}))
    assert f"it left out 3 ({shown}: 1; .x: 2)." in text
    assert f"Demographics were {shown}, less" in text
    assert f"\n- {shown}\n" in text
