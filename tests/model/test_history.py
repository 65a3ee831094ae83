"""Whatever medkdu hands on still says what it was fitted on, and does not say who took part."""

import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from support import TINY, build_tiny, editing, save, tiny, write_cohort

import medkdu
from medkdu import InputError
from medkdu.data.seen import NO_IDS, SeenCohort, SeenHashes
from medkdu.files import read_tensors
from medkdu.inference.features import features
from medkdu.recipe.loading import candidates_of

PEOPLE = [f"p{number:03d}" for number in range(36)]


@pytest.fixture(scope="module")
def handed_on(finished, clean_root, tmp_path_factory):
    """A folder with all that can be taken out of the finished run."""
    home = tmp_path_factory.mktemp("handed-on")
    shutil.copytree(finished / "model", home / "model")
    medkdu.export(finished, home / "export")
    shutil.copy(home / "export/encoder.safetensors", home / "exported.safetensors")
    shutil.copy(finished / "model/encoder.safetensors", home / "saved.safetensors")
    shutil.copy(finished / "fits/fold-0/encoder.safetensors", home / "fold.safetensors")
    features(finished, [clean_root / "participants.tsv"], home / "features.csv", keep=["id", "site", "diagnosis"])
    return home


@pytest.fixture
def follow_up(tmp_path):
    """Other scans of the finished run's people, at other sites."""
    return write_cohort(tmp_path / "follow-up", {"north": (6, 6), "south": (6, 6)}, seed=4)


def gives_away(folder, ids):
    """Return the files in which an id, or anything that was hashed from one, can be found."""
    guessed = SeenCohort.of_names("encoder", ids, ())
    hashes = np.concatenate([guessed.people, guessed.people_by_study])
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        contents = [path.read_bytes()]
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as file:
                headers = [json.loads(text) for text in file.metadata().values() if text.startswith("{")]
            records = [SeenHashes.from_text(header["seen"]) for header in headers if "seen" in header]
            contents += [array.tobytes() for record in records for array in record.stored()[0].values()]
        needles = [value.tobytes() for value in hashes] + [f'"{name}"'.encode() for name in ids]
        if any(needle in content for needle in needles for content in contents):
            found.append(path.name)
    return found


@pytest.mark.parametrize("name", ["model", "export", "exported.safetensors", "saved.safetensors", "fold.safetensors"])
def test_weights_are_audited_by_their_images_wherever_they_are_copied(handed_on, root, name):
    with editing(root) as table:
        table["participant_id"] = "other-" + table["participant_id"]
        table["site"] = "other-" + table["site"]
    with pytest.raises(InputError, match="are copies of images"):
        build_tiny(root, model__weights=handed_on / name, train__epochs=0)


def test_an_export_is_audited_on_another_grid_too(handed_on, clean_root):
    with pytest.raises(InputError, match=r"36 scan.* are copies of images"):
        build_tiny(clean_root, model__weights=handed_on / "export", train__epochs=0, image__shape=10)


def test_in_its_run_an_encoder_knows_its_people_and_elsewhere_says_that_it_does_not(finished, handed_on, follow_up):
    for weights in (finished, finished / "model", finished / "fits/all-sites/encoder.safetensors"):
        with pytest.raises(InputError, match=r"24 scan.* have the ids of people"):
            build_tiny(follow_up, model__weights=weights, train__epochs=0)
    for weights in ("model", "export"):
        assert NO_IDS in build_tiny(follow_up, model__weights=handed_on / weights, train__epochs=0).warnings


def test_one_seen_image_takes_the_persons_other_scans_with_it(handed_on, clean_root, follow_up):
    shutil.copy(clean_root / "scans/p030.nii.gz", follow_up / "scans/p000.nii.gz")
    with editing(follow_up) as table:
        table["session"] = "1"
        table.loc[1, ["participant_id", "session", "sex"]] = ["p000", "2", table["sex"][0]]
    study = build_tiny(follow_up, model__weights=handed_on / "model", train__epochs=0, data__skip_bad=True)
    assert "p000" not in set(study.data.cohort.samples["participant"])
    assert len(study.data.cohort) == 22


def test_a_checkpoint_is_no_way_round(finished, clean_root):
    with pytest.raises(InputError, match="the checkpoint of a training"):
        build_tiny(clean_root, model__weights=finished / "fits/fold-0/kdu/checkpoint.safetensors")


def test_no_id_can_be_guessed_from_what_is_shared(finished, handed_on, clean_root, follow_up, tmp_path):
    assert "seen.safetensors" in gives_away(finished, PEOPLE)
    assert gives_away(handed_on, PEOPLE) == []
    for path in [*handed_on.glob("model/*"), *handed_on.glob("export/*")]:
        assert str(clean_root.parent).encode() not in path.read_bytes()

    keys = {"data.root": follow_up, "eval.targets": None, "prior.kind": "pca", "model.weights": finished}
    second = medkdu.pretrain(TINY, tmp_path / "second", keys)
    assert gives_away(second / "model", PEOPLE) == []
    with pytest.raises(InputError, match=r"36 scan.* are copies of images"):
        build_tiny(clean_root, model__weights=shutil.copy(second / "model/encoder.safetensors", tmp_path))


@pytest.mark.parametrize("columns", [3, 12])
def test_a_table_model_knows_its_rows_by_their_values_and_never_by_their_ids(tmp_path, columns):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(36, columns)).round(4)).add_prefix("measure_")
    table = table.assign(participant_id=PEOPLE, score=random.normal(size=36).round(2))
    run = tmp_path / "run"
    medkdu.run("table", run, {"data.table": table, "eval.targets": "score", "eval.folds": 2})
    model = shutil.move(run / "model", tmp_path / "shared")
    assert gives_away(model, PEOPLE) == []
    assert len(read_tensors(model / "seen.safetensors")[0]["0/images"]) == (36 if columns == 12 else 0)
    if columns == 12:
        renamed = table.assign(participant_id=[f"q{number}" for number in range(36)])
        assert medkdu.predict(model, renamed)["flag"].str.contains("a training scan").all()
        with pytest.raises(InputError, match="are copies"):
            medkdu.validate(model, renamed, tmp_path / "validation")


def test_a_table_of_features_is_refused_in_every_place_where_a_study_takes_it(handed_on, root, tmp_path):
    path = handed_on / "features.csv"
    frame = pd.read_csv(path)
    frame.to_csv(tmp_path / "features.tsv", sep="\t", index=False)
    as_a_table = {"eval.targets": "diagnosis", "data.table": path}
    for recipe, keys in (
        (TINY, {"data.root": root, "prior.kind": "file", "prior.path": path}),
        (TINY, {"data.root": root, "prior.kind": "file", "prior.path": tmp_path / "features.tsv"}),
        (TINY, {"data.root": root, "eval.features_table": path}),
        ("table", as_a_table | {"data.table": root / "participants.tsv", "eval.features_table": path}),
        ("table", as_a_table),
    ):
        with pytest.raises(InputError, match=r'36 scored row.* are flagged "a training scan"'):
            medkdu.check(recipe, keys)
    with pytest.raises(InputError, match='are flagged "a training scan"'):
        medkdu.prior(TINY, tmp_path / "run", {"data.root": root, "prior": frame})
    with editing(root) as table:
        table["flag"] = "fine"
    with pytest.raises(InputError, match='are flagged "a training scan"'):
        build_tiny(root, eval__features_table=path)


def test_features_flag_near_copies_people_and_sites(finished, clean_root, follow_up, tmp_path):
    voxels = nib.load(clean_root / "scans/p030.nii.gz").get_fdata()
    save(follow_up / "scans/p000.nii.gz", np.rint(50 * voxels).astype(np.int16))
    with editing(follow_up) as table:
        table.loc[2:, "participant_id"] = "new-" + table["participant_id"]
        table["site"] = table["site"].replace("south", "Alpha")
    path = tmp_path / "features.csv"
    features(finished, [follow_up / "participants.tsv"], path, keep=["id"])
    with pytest.raises(
        InputError, match=r"""(?s)\(p000\) are flagged "a training scan".*\(p001\) are flagged "has a"""
    ):
        build_tiny(follow_up, eval__features_table=path)
    with pytest.raises(InputError, match="has seen scans from Alpha"):
        build_tiny(follow_up, eval__features_table=path, data__skip_bad=True)
    study = build_tiny(follow_up, eval__features_table=path, data__skip_bad=True, eval__allow_shared_sites=True)
    assert (len(study.data.cohort), study.shared_sites) == (22, ["Alpha"])


def test_features_of_new_people_are_taken_with_any_id(finished, follow_up, tmp_path):
    with editing(follow_up) as table:
        table["participant_id"] = [f"{'-=+@'[number % 4]}x{number}" for number in range(24)]
    path = tmp_path / "features.csv"
    values = features(finished, [follow_up / "participants.tsv"], path, keep=["id"]).table.set_index("id")
    study = build_tiny(follow_up, prior__kind="file", prior__path=path, eval__features_table=path)
    expected = values.loc[study.data.cohort.ids, "feature_0"]
    np.testing.assert_allclose(study.prior.source.given(study.data.cohort)["feature_0"], expected, rtol=1e-6)
    np.testing.assert_allclose(study.data.columns.features["feature_0"], expected, rtol=1e-6)
    assert not study.prior.source.standardise


def test_a_candidates_name_holds_no_absolute_path(tmp_path):
    paths = [str(tmp_path / name / "prior.csv") for name in ("first", "second")]
    config = tiny(prior__kind="file", select={"prior.path": paths})
    assert list(candidates_of(config)) == ["prior.path=first/prior.csv", "prior.path=second/prior.csv"]
