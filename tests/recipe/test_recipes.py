import re
from pathlib import Path

import pytest

from medkdu import InputError
from medkdu.data.sites import load_site_file
from medkdu.images.picture_transforms import augmentation
from medkdu.recipe.loading import Sweep, dump_recipe, load_recipe, load_recipes, parse_overrides
from medkdu.recipe.yaml_files import shipped


def recipe(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "recipe.yaml"
    path.write_text(text, encoding)
    return path


def test_bipolar_holds_the_papers_settings():
    config = load_recipe("bipolar")
    train = config.train
    assert (config.method, config.prior.kind, config.loss.kernel, config.loss.t) == ("kdu", "vae", "rbf", 2)
    assert (config.model.encoder, config.model.head_out, config.loss.ridge) == ("densenet121", 128, None)
    assert (config.image.shape, config.image.spacing) == ((128,) * 3, (1.5,) * 3)
    assert config.augment == ({"Cutout": {"fraction": 0.25}},)
    assert (train.epochs, train.batch_size, train.views, config.eval.folds) == (50, 64, 2, 5)
    assert (train.optimizer, train.lr, train.weight_decay) == ("adam", 1e-4, 5e-5)
    assert (train.schedule, train.step_epochs, train.step_factor) == ("step", 10, 0.9)


@pytest.mark.parametrize(
    ("name", "optimiser", "schedule", "kernel", "first_channel"),
    [
        ("cifar10", ("sgd", 0.3, 0, 0), (400, 256), ("auto", None), (0.4914, 0.2023)),
        ("cifar100", ("sgd", 0.3, 0, 0), (400, 256), ("auto", None), (0.5071, 0.2009)),
        ("stl10", ("sgd", 0.3, 0, 0), (400, 256), ("auto", None), (0.485, 0.229)),
        ("randbits", ("sgd", 0.3, 0, 0), (200, 256), ("auto", None), (0.4914, 0.2023)),
        ("cub200", ("sgd", 0.3, 0, 0), (1000, 256), (20, 0.01), (0.4863, 0.2070)),
        ("utzappos", ("sgd", 0.3, 0, 0), (1000, 256), (100, 0.01), (0.8342, 0.2804)),
        ("imagenet100", ("lars", 0.32, 0.9, 1e-6), (400, 256), (100, 0.01), (0.485, 0.229)),
        ("chexpert", ("lars", 2, 0.9, 1e-6), (400, 1024), (10, 0.01), (0.5024, 0.2898)),
    ],
)
def test_the_papers_recipes_hold_their_sources_values(name, optimiser, schedule, kernel, first_channel):
    config = load_recipe(name)
    train = config.train
    assert (train.optimizer, train.lr, train.momentum, train.weight_decay) == optimiser
    assert (train.epochs, train.batch_size, train.schedule, train.warmup_epochs) == (*schedule, "cosine", 0)
    assert (config.loss.sigma, config.loss.ridge) == kernel
    assert (config.image.mean[0], config.image.std[0]) == first_channel
    assert (config.model.head_hidden, config.model.head_out) == (2048, 128)
    if name == "chexpert":
        assert (config.data.views, config.prior.paper_input) == (("all",), True)
    else:
        crop, _, jitter, grey = augmentation(config).batched
        assert (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue) == (0.8, 0.8, 0.8, 0.2)
        assert (crop.scale, jitter.p, grey.p) == ((0.08, 1), 0.8, 0.2)


def test_what_a_stored_recipe_leaves_to_the_code_does_not_move(tmp_path):
    config = load_recipe(recipe(tmp_path, "modality: natural\naugment: [all, ColorJitter]\nprior: {kind: gloria}"))
    for jitter in augmentation(config).batched[2::2]:
        assert (jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue) == (0.4, 0.4, 0.4, 0.1)
    assert not config.prior.paper_input


def test_another_optimiser_does_not_inherit_plain_sgds_momentum():
    sweep = load_recipes("cifar10", {"sweep.train.optimizer": "sgd,adamw,lars"})
    assert [point.config.train.momentum for point in sweep.points] == [0, 0.9, 0.9]
    assert load_recipe("cifar10", {"train.optimizer": "adam", "train.momentum": 0}).train.momentum == 0


@pytest.mark.parametrize("name", shipped("configs"))
def test_a_resolved_recipe_reads_back_the_same(name, tmp_path):
    config = load_recipe(name, {"data.root": tmp_path / "no: way", "eval.covariates": ["010", "NO", "null"]})
    assert load_recipe(recipe(tmp_path, dump_recipe(config))) == config


@pytest.mark.parametrize("name", shipped("sites"))
def test_shipped_site_files_are_valid(name):
    _, site_file = load_site_file(name)
    assert site_file.sites or site_file.exclude


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_guesses_nothing(tmp_path, encoding):
    text = "seed: 010\ntrain: {lr: 1e-4}\nloss:\neval: {covariates: [NO, 1.10, âge]}"
    config = load_recipe(recipe(tmp_path, text, encoding))
    assert (config.seed, config.train.lr, config.eval.covariates) == (10, 1e-4, ("NO", "1.10", "âge"))


def test_keywords_take_any_case(tmp_path):
    config = load_recipe(
        recipe(tmp_path, "modality:\xa0XRay\nmethod: MoCo-v2\nloss: {kernel: RBF, sigma: Auto}", "utf-8")
    )
    assert (config.image.shape, config.method, config.loss.kernel, config.loss.sigma) == (
        (224, 224),
        "mocov2",
        "rbf",
        "auto",
    )


def test_overrides_take_short_forms():
    words = ["eval.targets=age,sex", "image.shape=64", "loss.ridge=null", "augment=[cutout, {RandomFlip: {p: 5e-1}}]"]
    config = load_recipe("bipolar", parse_overrides(words))
    assert [target.column for target in config.eval.targets] == ["age", "sex"]
    assert (config.image.shape, config.image.spacing) == ((64, 64, 64), (1.5, 1.5, 1.5))
    assert config.augment == ({"cutout": {}}, {"RandomFlip": {"p": 0.5}})


def test_paths_count_from_where_they_were_written(tmp_path, monkeypatch):
    path = recipe(tmp_path, "extends: bipolar\ndata: {root: scans, table: list.csv}\ntrain.epochs: 3")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load_recipe(path, {"pretrain_data.root": "healthy"})
    assert (config.data.root, config.data.table) == (tmp_path / "scans", tmp_path / "scans/list.csv")
    assert config.pretrain_data.root == tmp_path / "elsewhere/healthy"
    assert (config.train.epochs, config.train.weight_decay) == (3, 5e-5)


def test_a_table_in_two_places_is_not_guessed(tmp_path, monkeypatch):
    (tmp_path / "scans").mkdir()
    (tmp_path / "t.csv").touch()
    monkeypatch.chdir(tmp_path)
    overrides = {"data.root": "scans", "data.table": "t.csv"}
    assert load_recipe("bipolar", overrides).data.table == tmp_path / "t.csv"
    (tmp_path / "scans/t.csv").touch()
    with pytest.raises(InputError, match="Give the full path"):
        load_recipe("bipolar", overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", 'unknown key "train.epoch". Did you mean "epochs"'),
        ("eval: {targets: [{column: a, clases: [x]}]}", 'Did you mean "classes"'),
        ("seed: 1\nseed: 2", 'line 2: the key "seed" is given twice'),
        ("train: {batch_size: 1}", "train.batch_size is '1'"),
        ("train: {lr: nan}", "train.lr"),
        ("loss: {sigma: wide}", 'loss.sigma: give a positive number or "auto"'),
        ("prior: {columns: [age]}", "would ignore prior.columns"),
        ("prior: {paper_input: true}", "would ignore prior.paper_input"),
        ("data: {orientation: LRS}", "no orientation"),
        ("image: {shape: [1, 2]}", "one number or three"),
        ("augment: [{Cutout: 0.3}]", "augment"),
        ("format: 2", "format"),
        ("extends: recipe.yaml", "extends itself"),
        ("train:\n\tepochs: 3", "line 2"),
        ("seed: !!python/name:os.getcwd", "line 1"),
        ("- a", "key: value"),
    ],
)
def test_bad_recipes_are_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe(recipe(tmp_path, text))


def test_overrides_can_change_the_kind_of_prior_and_drop_a_cohort(tmp_path):
    sweep = load_recipes("nih-cpu", {"sweep.prior.kind": "columns,vae", "sweep.loss.ridge": "null"})
    assert [(len(x.config.prior.columns), x.config.loss.ridge) for x in sweep.points] == [(12, None), (0, None)]
    assert not load_recipe(recipe(tmp_path, "pretrain_data.root: x"), {"pretrain_data": None}).pretrain_data.given


@pytest.mark.parametrize("heading", ["sweep", "select"])
def test_an_override_fixes_a_varied_key_and_null_ends_them_all(heading):
    def varied(overrides):
        loaded = load_recipes({heading: {"seed": [0, 1], "loss.t": [1, 2]}}, overrides)
        return list(loaded.points[0].values if isinstance(loaded, Sweep) else loaded.select)

    assert varied({f"{heading}.method": "kdu,du"}) == ["seed", "loss.t", "method"]
    assert varied({"seed": 3}) == varied({f"{heading}.seed": None}) == ["loss.t"]
    assert varied({heading: None}) == []
    with pytest.raises(InputError, match=f"{heading} must list values under keys"):
        varied({heading: "seed"})


def test_the_commands_for_the_papers_tables_are_valid():
    page = (Path(__file__).parents[2] / "docs/paper.md").read_text()
    commands = [row.split("`")[1].split() for row in page.splitlines() if re.match(r"\| \d", row)]
    assert len(commands) == 13
    for name, *words in commands:
        assert load_recipes(name, parse_overrides(words))
