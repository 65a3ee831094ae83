"""What `medkdu init` measures, what its rules make of that, and how it fits a study into its time."""

import re
import shutil
from dataclasses import replace

import heads
import layouts
import numpy as np
import pandas as pd
import pytest
from support import command, editing, save, table_of, tiny

import medkdu
from medkdu import InputError
from medkdu.commands.init import rules, sizing, write
from medkdu.commands.init.measure import Counts, Images, first_available
from medkdu.commands.init.rules import Situation
from medkdu.commands.init.sizing import Forecast, forecast
from medkdu.commands.init.write import _choices, init
from medkdu.images.mri.template import template
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import STAND_INS, build_study
from medkdu.study.recipes import load_study
from medkdu.study.stages import costs_of_study
from medkdu.study.study import model_choices
from medkdu.study.timings import Timings

IMAGES = {
    "mri": [Images(kind, (180, 216, 180), 1.5, True) for kind in ("heads", "brains", "maps", "volumes")],
    "xray": [Images("radiographs", (320, 390))],
    "natural": [Images("photographs", (32, 32)), Images("photographs", (375, 500))],
}
CASES = [(modality, images) for modality, kinds in IMAGES.items() for images in kinds]
THOUSANDS = Counts(scans=9000, people=8000, sites=5, labels=7000, folds=5)


def recipe_of(modality, case):
    keys = {key: choice.value for key, choice in rules.choose(case).items()}
    return load_recipe({"modality": modality}, keys)


def initialised(root, tmp_path, **options):
    said = init(root, None, tmp_path / "study", **options)
    return said, load_study(tmp_path / "study/recipe.yaml")


def members(config):
    return list(map(str, model_choices(build_study(config)).stacked))


@pytest.mark.parametrize(("modality", "images"), CASES)
def test_every_situation_gives_a_valid_kernel_pretraining(modality, images):
    hub = {} if modality == "mri" else {"weights": rules.WEIGHTS, "prior_model": rules.PRIOR_MODELS[0]}
    for labels in (0, 40):
        for downloads in ({}, hub):
            case = Situation(images, replace(THOUSANDS, labels=labels), has_gpu=True, **downloads)
            for size in case.sizes:
                config = recipe_of(modality, replace(case, size=size))
                assert (config.method, config.prior.is_none, config.prior.supervised) == ("kdu", False, False)
                assert (config.prior.kind == "frozen") == bool(downloads)
                assert bool(config.select) == bool(modality != "mri" and labels and size is None)


@pytest.mark.parametrize(
    ("modality", "images", "name"),
    [(*CASES[2], "bipolar"), (*CASES[4], "chexpert"), (*CASES[5], "cifar10"), (*CASES[6], "imagenet100")],
)
def test_a_gpu_and_thousands_of_scans_get_the_papers_recipe(modality, images, name, monkeypatch):
    monkeypatch.setattr(sizing, "forecast", lambda config, timings: Forecast(600, 60))
    case = Situation(images, THOUSANDS, has_gpu=True)
    plan = sizing.plan_for(60 * rules.MINUTES_ON_A_GPU, case, lambda plan: None)
    ours, papers = recipe_of(modality, plan.case), load_recipe(name)
    assert (ours.model, ours.augment, ours.image.shape) == (papers.model, papers.augment, papers.image.shape)
    assert (
        ours.train.model_copy(update={"epochs": plan.epochs, "micro_batch": papers.train.micro_batch}) == papers.train
    )
    assert None not in replace(case, has_gpu=False).sizes
    assert None not in replace(case, counts=replace(THOUSANDS, scans=500)).sizes


@pytest.mark.parametrize("minutes", [3, 10, 25])
def test_the_study_is_sized_to_its_time(monkeypatch, minutes):
    monkeypatch.setattr(sizing, "forecast", lambda side, timings: Forecast(30 + side**2 / 100, side**2 / 100))
    case = Situation(IMAGES["xray"][0], THOUSANDS, has_gpu=False, weights=rules.WEIGHTS)
    plan = sizing.plan_for(60 * minutes, case, lambda plan: plan.case.size)
    assert plan.case.size == {3: 56, 10: 98, 25: 168}[minutes]
    assert 1 / 1.5 < plan.seconds / 60 / minutes < 1


@pytest.mark.parametrize(("minutes", "labels", "has_trials"), [(60, 7000, True), (5.5, 7000, False), (60, 10, False)])
def test_time_that_is_left_after_the_most_epochs_goes_to_trials(monkeypatch, minutes, labels, has_trials):
    monkeypatch.setattr(sizing, "forecast", lambda plan, timings: Forecast(0, 100 if plan.has_trials else 70))
    case = Situation(IMAGES["xray"][0], replace(THOUSANDS, labels=labels), has_gpu=False, weights=rules.WEIGHTS)
    plan = sizing.plan_for(60 * minutes, case, lambda plan: plan)
    assert (plan.epochs, plan.has_trials, plan.seconds) == (3, has_trials, 300 if has_trials else 210)
    assert (_choices(plan)["loss.share"].value == "auto") == has_trials


def test_the_forecast_counts_a_candidate_that_needs_a_training_of_its_own(clean_root):
    config = tiny(clean_root, prior__kind="pca", select={"method": ["kdu", "distill"]})
    trainings = [cost for cost in costs_of_study(sizing.build_for_forecast(config)) if cost.stage == "Pretraining"]
    assert sum(cost.seconds > 0 for cost in trainings) == 2 * 4


def test_a_time_that_cannot_be_kept_is_named(clean_root, tmp_path):
    said, config = initialised(clean_root, tmp_path, minutes=1)
    assert (config.train.epochs, "That is more than 60 s" in said) == (1, True)
    assert command("init", clean_root, "--minutes", 0, "--out", tmp_path / "never") == 2


def test_the_forecast_prepares_only_a_few_scans_and_counts_them_all(clean_root, tmp_path):
    config = initialised(clean_root, tmp_path)[1].model_copy(update={"cache": tmp_path / "cache"})
    timed = forecast(config, Timings())
    assert min(timed.fixed, timed.an_epoch) > 0
    assert sum(len(np.load(shard)) for shard in (tmp_path / "cache/images").rglob("*.npy")) == STAND_INS
    assert len(sizing.build_for_forecast(config).data.scans) == 36


def test_the_recipe_runs_unedited_and_gives_each_choice_its_reason(clean_root, tmp_path):
    recipe = medkdu.init(clean_root, out=tmp_path)
    choices = recipe.read_text().partition("\nimage:\n")[2].splitlines()
    assert len(choices) > 20
    assert [line for line in choices if not re.fullmatch(r"(\w+:)?|.+: .+ # .+", line)] == []
    results = medkdu.run(recipe, tmp_path / "run")
    assert results["headline"] == "stack"
    assert members(load_study(recipe)) == ["raw", "kdu", "random"]
    assert load_study(recipe, {"model.encoder": "monai/DenseNet121"}).model.is_plain


def write_volumes(root, voxels, affine):
    root.mkdir()
    for number in range(4):
        save(root / f"sub-{number}.nii.gz", voxels.astype(np.float32) * (1 + number / 50), affine)
    return root


def test_masked_brains_become_tissue_maps_and_one_skull_makes_heads(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "seconds_to_prepare", lambda *given: 1)
    root = heads.write_brains(tmp_path / "data", 4)
    said, config = initialised(root, tmp_path / "first")
    assert (config.image.tissues, config.image.registration, config.image.n4) == (
        ("gm", "wm", "csf"),
        "deformable",
        False,
    )
    assert "brains without a skull" in said

    heads.write(root / "s0.nii")
    steps = {"brain_mask", "n4", "registration", "tissues", "modulate", "smooth_mm", "normalise"}
    ours = initialised(root, tmp_path / "second")[1].image
    assert ours.model_dump(include=steps) == load_recipe("t1-raw").image.model_dump(include=steps)


@pytest.mark.parametrize(("kind", "scale", "said"), [("gm", 1, "tissue maps"), ("gm", 900, "no T1"), ("t1", 1, "T1-w")])
def test_the_kind_of_volume_is_told_by_its_voxels(tmp_path, kind, scale, said):
    volume = template(kind, 4.0)
    text, config = initialised(write_volumes(tmp_path / "data", scale * volume.values, volume.affine), tmp_path)
    assert said in text
    assert config.image.finds_brain == (kind == "t1")
    assert config.image.normalise == ("zscore" if scale > 1 else "none")


def test_scans_without_a_table_are_pretrained_on(clean_root, tmp_path, capsys):
    root = shutil.copytree(clean_root / "scans", tmp_path / "data")
    layouts.put(root / "report/overview.png", layouts.pictures([0], 32)[0])
    recipe = medkdu.init(root, out=tmp_path / "study")
    assert command("run", recipe, "--out", tmp_path / "run") == 0
    assert "The encoder is in" in capsys.readouterr().out
    assert len(medkdu.features(tmp_path / "run", [root / "p000.nii.gz"])) == 1
    assert medkdu.run(recipe, tmp_path / "run") == {}


@pytest.mark.parametrize(
    ("path", "colours", "side", "modality", "classes"),
    [
        ("{split}/{label}/person{at}_1.png", 1, 64, "xray", 3),
        ("{label}/{at}.png", 1, 64, "xray", 3),
        ("unpacked/{split}/{label}/person{at}_1.png", 1, 64, "xray", 3),
        ("{split}/{label}/{at}.png", 1, 28, "natural", 3),
        ("{split}/{label}/{at}.png", 3, 64, "natural", 3),
        ("images/{at}.png", 1, 64, "xray", 0),
        ("patient{person}/{at}.png", 1, 64, "xray", 0),
        ("{at}.png", 3, 64, "natural", 0),
    ],
)
def test_pictures_without_a_table(tmp_path, path, colours, side, modality, classes):
    labels = layouts.labels_of(48)
    for at, pixels in enumerate(layouts.pictures(labels, side)):
        name = path.format(split="train" if at < 36 else "test", label="abc"[labels[at]], at=at, person=at // 6)
        layouts.put(tmp_path / "data" / name, pixels[..., :colours].squeeze())
    study = build_study(initialised(tmp_path / "data", tmp_path)[1], needs_targets=False)
    assert (study.config.modality, len(study.data.cohort)) == (modality, 48)
    assert sum(len(target.classes) for target in study.data.targets) == classes
    assert any("name no patient" in warning for warning in study.warnings) == (path == "{label}/{at}.png")


def test_a_table_that_names_no_picture_does_not_hide_class_folders(tmp_path):
    for at, pixels in enumerate(layouts.pictures(labels := layouts.labels_of(24), 32)):
        layouts.put(tmp_path / f"data/{'abc'[labels[at]]}/{at}.png", pixels)
    (tmp_path / "data/counts.csv").write_text("class,count\na,8\nb,8\nc,8\n")
    assert build_study(initialised(tmp_path / "data", tmp_path)[1]).data.targets[0].classes == ("a", "b", "c")


def test_a_bad_row_changes_neither_the_counts_nor_the_recipe(root, tmp_path):
    with editing(root) as table:
        table.loc[0, "site"] = ""
    said, config = initialised(root, tmp_path)
    assert all(words in said for words in ("35 volumes", "at least 23 labelled", "the site is missing"))
    assert (config.eval.save, config.prior.remove) == ("stack", ("site",))


def test_without_a_network_it_says_so_and_weights_can_be_added(tmp_path):
    said, config = initialised(layouts.write_radiographs(tmp_path / "data"), tmp_path)
    assert (config.model.weights, config.prior.kind, "could not be downloaded" in said) == (None, "pca", True)
    weights = layouts.write_timm_model(tmp_path / "resnet", "resnet18", global_pool="avg")
    assert members(load_study(tmp_path / "study/recipe.yaml", {"model.weights": weights})) == ["kdu", "initial", "raw"]


def test_with_the_hub_its_models_start_the_encoder_and_join_the_stack(tmp_path, monkeypatch):
    if not first_available([str(tmp_path / "no such model"), rules.WEIGHTS]):
        pytest.skip("the hub cannot be reached")
    monkeypatch.setattr(write, "first_available", first_available)
    config = initialised(layouts.write_radiographs(tmp_path / "data"), tmp_path)[1]
    assert members(config) == ["kdu", "initial", "prior", "raw"]


def measurements(ids, whole=False):
    values = np.random.default_rng(0).normal(20, 3, (len(ids), 12)).round(0 if whole else 3)
    return pd.DataFrame(values).add_prefix("m").assign(participant_id=list(ids))


def test_measurements_beside_the_scans_join_the_stack_without_their_ratings(root, tmp_path):
    table = measurements("sub-" + table_of(root)["participant_id"][2:])
    table.assign(ymrs=np.arange(34) % 7, record_no=range(1000, 1034), age_at_scan=np.linspace(20, 30, 34)).to_csv(
        root / "freesurfer.csv", index=False
    )
    said, config = initialised(root, tmp_path)
    data = build_study(config).data
    assert members(config) == ["raw", "kdu", "random", "features"]
    assert data.cohort.ids.tolist() == table_of(root)["participant_id"][2:].tolist()
    np.testing.assert_allclose(data.columns.features, table.iloc[:, :12])
    assert "excludes 2 scan(s)" in said


@pytest.mark.parametrize(
    ("name", "rows", "whole"), [("a.csv", 36, True), ("a.csv", 20, False), ("phenotype/a.csv", 36, False)]
)
def test_ratings_and_tables_of_few_people_are_no_input(root, tmp_path, name, rows, whole):
    (root / "phenotype").mkdir()
    measurements(table_of(root)["participant_id"][:rows], whole).to_csv(root / name, index=False)
    assert not initialised(root, tmp_path)[1].eval.has_features


@pytest.mark.parametrize("in_one_table", [True, False])
def test_a_folder_with_only_tables(root, tmp_path, in_one_table):
    shutil.rmtree(root / "scans")
    with editing(root) as table:
        table["autism"] = (table.pop("diagnosis") == "patient").astype(int)
        del table["path"], table["volume"]
    with pytest.raises(InputError, match="no scans found"):
        init(root, None, tmp_path / "study")

    measured = measurements(table["participant_id"]).assign(ados=table["autism"] * 5 + np.arange(36) % 7)
    table["male"] = (table["sex"] == "M").astype(int)
    layouts.put(root / "plot.png", layouts.pictures([0], 32)[0])
    (root / "participants.tsv").unlink()
    (table.merge(measured) if in_one_table else table).to_csv(root / "people.csv", index=False)
    if not in_one_table:
        measured.to_csv(root / "measures.csv", index=False)
    data = build_study(initialised(root, tmp_path)[1]).data
    assert [target.name for target in data.targets] == ["autism", "age", "sex"]
    assert (data.scans, data.design.protocol, data.columns.features.shape) == (None, "sites", (36, 12))
