"""Pretraining alone, and studies that start from that encoder."""

import shlex
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import (
    TINY,
    command,
    editing,
    run_bare,
    run_tiny,
    same_tensors,
    save,
    score,
    table_of,
    with_figures,
    write_cohort,
)

import medkdu
from medkdu import InputError
from medkdu.data.feature_matrix import Features
from medkdu.files import read_json
from medkdu.study.build import build_study
from medkdu.study.recipes import load_study
from medkdu.training.stepper import Stepper

pytestmark = pytest.mark.usefixtures("no_forecast")

ONE_EPOCH = {"eval.targets": None, "prior.kind": "pca", "train.epochs": 1}
HEALTHY = {"far": (10, 0), "further": (10, 0)}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("healthy"), HEALTHY, prefix="person", seed=1)


@pytest.fixture(scope="module")
def encoder(healthy, tmp_path_factory):
    """The model folder alone, away from its pretraining."""
    home = tmp_path_factory.mktemp("pretrained")
    assert command("pretrain", TINY, f"data.root={healthy}", "eval.targets=null", "--out", home / "run") == 0
    return shutil.move(home / "run/model", home / "shared")


def study_from(encoder, root, **keys):
    overrides = {"data.root": root, "model.weights": encoder, "train.epochs": 0}
    return build_study(load_study(TINY, overrides | {key.replace("__", "."): value for key, value in keys.items()}))


def test_a_folder_with_no_table_is_pretrained_on_and_says_what_it_cannot_do(healthy, clean_root, tmp_path, capsys):
    words = [TINY, f"data.root={healthy / 'scans'}", "eval.targets=null"]
    assert command("check", *words) == 0
    assert "Ready to run" in capsys.readouterr().out
    assert command("pretrain", *words, "--out", tmp_path / "run") == 0
    assert str(tmp_path / "run/model") in capsys.readouterr().out
    gaps = study_from(tmp_path / "run", clean_root).warnings
    assert "and not other scans of the same people" in " ".join(gaps)
    assert command("predict", tmp_path / "run", healthy / "participants.tsv", "--out", tmp_path / "p.csv") == 2
    assert "pretrained without targets" in capsys.readouterr().err
    assert command("run", "t1-raw", f"data.root={healthy}", "image.shape=8", "--out", tmp_path / "other") == 2
    assert "use medkdu pretrain" in capsys.readouterr().err


def test_the_encoder_holds_no_id_and_no_path(encoder, healthy):
    content = b"".join(path.read_bytes() for path in encoder.iterdir())
    assert b"person0" not in content
    assert str(healthy).encode() not in content


def test_a_frozen_encoder_is_scored_without_a_training_step(healthy, clean_root, tmp_path, monkeypatch):
    wide = ONE_EPOCH | {"data.root": healthy, "model.options.width": 16}
    encoder = medkdu.pretrain(TINY, tmp_path / "pretrained", wide) / "model"
    monkeypatch.delattr(Stepper, "__call__")
    # The recipe says nothing of the image or the network.
    recipe = {"data.root": clean_root, "model.weights": encoder, "train.epochs": 0, "eval.targets": "age"}
    with with_figures():
        results = medkdu.run(recipe, tmp_path / "run", {"eval.maps": 0})
    assert [x["model"] for x in results["scores"]] == ["initial", "random", "raw", "demographics"] * 2
    assert score(results, "initial", "age", "r")["value"] > 0.3
    assert same_tensors(tmp_path / "run/model/encoder.safetensors", encoder / "encoder.safetensors")
    stored = Features.load(tmp_path / "run/fits/initial/embedding.safetensors").values
    paths = [clean_root / path for path in table_of(clean_root)["path"]]
    features = medkdu.features(encoder, paths).filter(regex=r"\d$")
    np.testing.assert_allclose(stored, features, atol=1e-5)
    assert "Nothing was pretrained" in (tmp_path / "run/report.html").read_text()


def test_further_pretraining_starts_from_the_weights_and_keeps_frozen_layers(encoder, clean_root, tmp_path):
    keys = {"model__weights": encoder, "model__freeze": "encode_1", "prior__kind": "pca", "eval__folds": 2}
    keys |= {"train__epochs": 1, "eval__skip": "prior,raw,demographics"}
    results = run_tiny(
        clean_root, tmp_path / "run", **keys, eval__finetune_epochs=1, eval__save=None, eval__targets="age"
    )
    assert [x["model"] for x in results["scores"]][:3] == ["kdu", "initial", "random"]
    assert "initial" in {x["baseline"] for x in results["comparisons"]}
    before, after = (load_file(folder / "encoder.safetensors") for folder in (encoder, tmp_path / "run/model"))
    changed = {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"encode_2", "encode_3", "encode_4"}


def test_the_audit_reaches_through_an_encoder_that_started_from_another(encoder, healthy, clean_root, tmp_path):
    second = write_cohort(tmp_path / "second", {"elsewhere": (12, 0)}, prefix="q", seed=2)
    medkdu.pretrain(TINY, tmp_path / "run", ONE_EPOCH | {"data.root": second, "model.weights": encoder})
    with pytest.raises(InputError, match=r'20 scan.* are copies of images that the encoder "run" was trained on'):
        study_from(tmp_path / "run", healthy, eval__targets="age")
    assert study_from(tmp_path / "run", clean_root).shared_sites == []


def test_a_runs_probes_do_not_count_as_seen_by_its_encoder_but_its_pretraining_does(
    encoder, finished, clean_root, tmp_path
):
    run_bare(clean_root, tmp_path / "run", model__weights=encoder, train__epochs=0)
    assert len(study_from(tmp_path / "run", clean_root).data.cohort) == 36
    with pytest.raises(InputError, match="36 scan"):
        study_from(finished, clean_root)


def test_a_copy_a_near_copy_a_person_and_a_site_are_each_refused(healthy, root, tmp_path):
    # Only in its own folder does an encoder know ids.
    encoder = medkdu.pretrain(TINY, tmp_path / "run", ONE_EPOCH | {"data.root": healthy})
    shutil.copy(healthy / "scans/person003.nii.gz", root / "scans/p001.nii.gz")
    with pytest.raises(InputError, match=r"1 scan\(s\) \(p001\) are copies"):
        study_from(encoder, root)
    assert "p001" not in study_from(encoder, root, data__skip_bad=True).data.cohort.ids

    voxels = nib.load(healthy / "scans/person003.nii.gz").get_fdata()
    save(root / "scans/p001.nii.gz", np.rint(50 * voxels).astype(np.int16))
    with pytest.raises(InputError, match=r"\(p001\) are near-copies"):
        study_from(encoder, root)
    assert "near-copies" in " ".join(study_from(encoder, root, data__allow_near_copies=True).warnings)

    save(root / "scans/p001.nii.gz", np.random.default_rng(9).normal(10, 1, (8, 8, 8)))
    with editing(root) as table:
        table.loc[2, "participant_id"] = "sub-Person007"
    with pytest.raises(InputError, match=r"\(sub-Person007\) have the ids of people"):
        study_from(encoder, root)

    with editing(root) as table:
        table["site"] = table["site"].replace("beta", "FAR")
    with pytest.raises(InputError, match="has seen scans from FAR"):
        study_from(encoder, root, data__allow_shared_ids=True)
    assert study_from(encoder, root, data__allow_shared_ids=True, eval__allow_shared_sites=True).shared_sites == ["FAR"]


def test_a_training_split_may_be_the_pretraining_cohort_but_hold_no_renamed_copy(root, tmp_path):
    with editing(root) as table:
        table["split"] = ["train", "train", "test"] * 12
    keys = ONE_EPOCH | {"data.root": root, "eval.protocol": "split"}
    encoder = medkdu.pretrain(TINY, tmp_path / "run", keys)
    assert read_json(encoder / "model/model.json")["scans"] == {"pretraining": 24}
    assert len(study_from(encoder, root, eval__protocol="split").data.tested) == 12
    with editing(root) as table:
        table.loc[0, "participant_id"] = "stranger"
    with pytest.raises(InputError, match=r"\(stranger\) of the training split are copies"):
        study_from(encoder, root, eval__protocol="split")


def test_another_preprocessing_or_network_is_refused_with_the_keys_that_mend_it(encoder, clean_root, tmp_path, capsys):
    wrong = ["image.spacing=3", "image.normalise=none", "model.encoder=resnet18"]
    words = ["check", TINY, f"data.root={clean_root}", f"model.weights={encoder}", *wrong]
    assert command(*words) == 2
    remedy = capsys.readouterr().err.partition("Set: ")[2].splitlines()[0]
    assert command(*words, *shlex.split(remedy)) == 0


def test_the_audit_follows_the_encoder_into_a_prior_and_the_model_that_it_shapes(encoder, healthy, root, tmp_path):
    with editing(root) as table:
        table["site"] = table["site"].replace("beta", "far")
    keys = {"data.root": root, "eval.targets": "age", "eval.folds": 2, "train.epochs": 1}
    allowed = keys | {"eval.allow_shared_sites": True}
    frozen = medkdu.embed(TINY, tmp_path / "frozen", allowed | {"model.weights": encoder, "train.epochs": 0})
    as_a_run = {"prior.kind": "run", "prior.path": frozen}
    as_a_file = {"prior.kind": "file", "prior.path": frozen / "fits/initial/embedding.safetensors"}
    for prior in (as_a_run, as_a_file):
        with pytest.raises(InputError, match="the encoder behind the prior has seen scans from far"):
            medkdu.check(TINY, keys | prior)
    results = medkdu.run(TINY, tmp_path / "run", allowed | as_a_run | {"eval.skip": "random,raw,demographics"})
    assert score(results, "kdu", "age", "r")["marks"] == ["shared_sites"]
    with pytest.raises(InputError, match=r"20 scan.* are copies"):
        medkdu.validate(tmp_path / "run", healthy / "participants.tsv", tmp_path / "validation")


def test_pretraining_with_a_targets_column_marks_its_scores(root, tmp_path):
    with editing(root) as table:
        table["split"] = ["train", "train", "test"] * 12
    alone = {"data.root": root, "eval.targets": None, "eval.protocol": "split"}
    named = medkdu.pretrain(TINY, tmp_path / "named", alone | {"prior.kind": "columns", "prior.columns": "age"})
    results = run_tiny(root, tmp_path / "run", model__weights=named, train__epochs=0, eval__protocol="split")
    marked = {(x["model"], x["target"]) for x in results["scores"] if x["marks"] == ["supervised"]}
    assert marked == {("initial", "age")}
    with pytest.raises(InputError, match="label_shares would mislead"):
        study_from(named, root, eval__protocol="split", eval__label_shares=0.5)

    unnamed = medkdu.pretrain(TINY, tmp_path / "unnamed", alone | {"prior": table["age"].astype(float)})
    warnings = study_from(unnamed, root, eval__protocol="split", eval__label_shares=0.5).warnings
    assert "was trained with unnamed values" in " ".join(warnings)


def test_equal_ids_of_another_study_are_named(root, tmp_path):
    first = write_cohort(tmp_path / "first", HEALTHY, seed=1)
    for cohort, study in ((first, "ADNI1"), (root, "ADNI2")):
        with editing(cohort) as table:
            table["study"] = study
    encoder = medkdu.pretrain(TINY, tmp_path / "run", ONE_EPOCH | {"data.root": first})
    assert "20 scan(s) have ids that the encoder" in " ".join(study_from(encoder, root).warnings)


def test_colour_pictures_of_seen_patients_are_refused(tmp_path):
    random = np.random.default_rng(0)
    for visit in ("first", "second"):
        (tmp_path / visit).mkdir()
        for number in range(20):
            Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(tmp_path / visit / f"{number}.png")
        columns = {"path": [f"{number}.png" for number in range(20)], "label": ["mole", "melanoma"] * 10}
        table = pd.DataFrame(columns | {"patient_id": [f"p{number}" for number in range(20)]})
        table.to_csv(tmp_path / visit / "table.csv", index=False)
    keys = {"modality": "natural", "image.shape": 16, "image.spacing": 1.5, "prior.kind": "pca"}
    encoder = medkdu.pretrain(TINY, tmp_path / "run", keys | {"data.root": tmp_path / "first", "eval.targets": None})
    scored = keys | {"data.root": tmp_path / "second", "eval.targets": "label", "model.weights": encoder}
    with pytest.raises(InputError, match="have the ids of people"):
        medkdu.check(TINY, scored)
    table.drop(columns="patient_id").to_csv(tmp_path / "second/table.csv", index=False)
    assert "the ids of people" not in " ".join(medkdu.check(TINY, scored))


def test_another_kind_of_image_is_refused_when_frozen(root, tmp_path):
    first = write_cohort(tmp_path / "first", HEALTHY, prefix="h", seed=1)
    for cohort, name in ((first, "sub-{0}/anat/sub-{0}_T1w.nii.gz"), (root, "mri/mwp1sub-{0}_T1w.nii.gz")):
        with editing(cohort) as table:
            for person, path in zip(table["participant_id"], table.pop("path"), strict=True):
                (cohort / name.format(person)).parent.mkdir(parents=True, exist_ok=True)
                (cohort / path).rename(cohort / name.format(person))
    encoder = medkdu.pretrain(TINY, tmp_path / "run", ONE_EPOCH | {"data.root": first})
    with pytest.raises(InputError, match="Another kind of image"):
        study_from(encoder, root)
    assert "Note that the encoder" in " ".join(study_from(encoder, root, train__epochs=1).warnings)


def test_weights_of_another_modality_are_named_as_the_cause(encoder):
    with pytest.raises(InputError, match="for another kind of image"):
        load_study({"modality": "xray", "model.weights": encoder})


def test_other_weights_at_the_same_place_are_another_run(encoder, healthy, clean_root, tmp_path):
    weights = shutil.copytree(encoder, tmp_path / "weights")
    keys = {"data.root": clean_root, "model.weights": weights, "train.epochs": 0}
    medkdu.embed(TINY, tmp_path / "run", keys)
    other = medkdu.pretrain(TINY, tmp_path / "other", ONE_EPOCH | {"data.root": healthy, "seed": 1})
    shutil.copytree(other / "model", weights, dirs_exist_ok=True)
    with pytest.raises(InputError, match="holds a different run"):
        medkdu.embed(TINY, tmp_path / "run", keys)
    (weights / "seen.safetensors").unlink()
    with pytest.raises(InputError, match="the leak audit cannot be made"):
        study_from(weights, clean_root)


def test_a_bad_row_that_only_the_candidates_read_is_refused_and_never_costs_them_the_weights(
    encoder, clean_root, tmp_path
):
    others = write_cohort(tmp_path / "others", {"elsewhere": (6, 0)}, prefix="other", seed=2)
    keys = {"pretrain_data__root": others, "select": {"train.epochs": [1, 2]}}
    (others / "scans/other000.nii.gz").unlink()
    with pytest.raises(InputError, match=r"(?s)The candidate.*other000"):
        study_from(encoder, clean_root, **keys)
    study = study_from(encoder, clean_root, **keys, pretrain_data__skip_bad=True)
    assert [candidate.study.start.digest for candidate in study.candidates] == [study.start.digest] * 2
