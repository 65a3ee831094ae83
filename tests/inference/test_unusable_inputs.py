"""`predict` gives no number for what its model cannot answer for, and no probability that is known to be off."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support import command, editing, run_bare, save, write_cohort

import medkdu
from medkdu import InputError
from medkdu.data.cache import prepare
from medkdu.files import read_json, read_tensors, write_json, write_tensors
from medkdu.images.modalities import modality_named
from medkdu.model.reference import fit_bounds, out_of_bounds
from medkdu.recipe.loading import load_recipe

SIDE = 24
RADIUS = np.linalg.norm(np.indices((SIDE,) * 3) - (SIDE - 1) / 2, axis=0)
BRAIN = RADIUS < 10


def brain(random, tissues=(0.2, 1.0, 0.6)):
    """A simulated T1: a dark ventricle, bright white matter, and a grey rim."""
    layers = np.digitize(RADIUS, [random.uniform(2.5, 4), random.uniform(6.5, 7.5)])
    return (BRAIN * (np.array(tissues)[layers] + random.normal(0, 0.03, BRAIN.shape))).astype(np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Trained on scans in their own units."""
    home, random = tmp_path_factory.mktemp("brains"), np.random.default_rng(0)
    with editing(write_cohort(home / "data")) as table:
        table["path"] = table["participant_id"] + "_T1w.nii.gz"
        for path in table["path"]:
            save(home / "data" / path, brain(random))
    keys = {"image__shape": SIDE, "image__normalise": "none"}
    run_bare(home / "data", home / "run", **keys, data__allow_near_copies=True)
    return home / "run/model"


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    home, random = tmp_path_factory.mktemp("scans"), np.random.default_rng(1)
    shading = np.linspace(0.7, 1.3, SIDE, dtype=np.float32)
    made = {
        "new-hospital": 1.3 * shading * brain(random, (0.3, 1.0, 0.7)),
        "noise": random.random(BRAIN.shape, np.float32),
        "other-contrast": brain(random, (1.0, 0.4, 0.7)),
        "other-scale": 1000 * brain(random),
        "small-scale": brain(random) / 1000,
        "named_FLAIR": brain(random),
    }
    return [save(home / f"{name}.nii.gz", voxels) for name, voxels in made.items()]


def test_noise_another_modality_and_another_scale_get_no_prediction(model, scans, tmp_path):
    assert command("predict", model, *scans, "--out", tmp_path / "all.csv") == 2
    assert not (tmp_path / "all.csv").exists()
    table = medkdu.predict(model, scans, skip_bad=True)
    assert table["age"].notna().tolist() == [True] + [False] * 5
    causes = ["like noise", "another contrast", "far larger scale", "far smaller scale", "named as a flair scan"]
    assert [cause in flag for cause, flag in zip(causes, table["flag"][1:], strict=True)] == [True] * 5
    with pytest.raises(InputError, match="like noise"):
        medkdu.explain(model, scans[1], tmp_path / "maps")
    assert medkdu.features(model, scans[1])["flag"][0].startswith("unlike the training scans")


def test_validate_refuses_the_same(model, scans, tmp_path):
    ids = [f"n{number}" for number in range(6)]
    table = pd.DataFrame({"participant_id": ids, "age": range(30, 36), "path": list(map(str, scans))})
    with pytest.raises(InputError, match=r"(?s)Unusable scans \(5\).*like noise"):
        medkdu.validate(model, table, tmp_path / "out")


def test_a_model_without_stored_bounds_refuses_by_its_mean_image(model, scans, tmp_path):
    earlier = shutil.copytree(model, tmp_path / "model")
    reference = read_tensors(earlier / "reference.safetensors")[0]
    for name in ("least_likeness", "least_inside", "most_roughness", "spreads"):
        del reference[name]
    write_tensors(earlier / "reference.safetensors", reference, {})
    assert medkdu.predict(earlier, scans[:5], skip_bad=True)["age"].notna().tolist() == [True] + [False] * 4


def test_an_absurd_value_is_no_prediction_and_an_impossible_one_is_flagged(model, scans, tmp_path):
    age = medkdu.predict(model, scans[0])["age"][0]
    changed = shutil.copytree(model, tmp_path / "model")
    about = read_json(changed / "model.json")
    write_json(changed / "model.json", about | {"ranges": {"age": [age + 1, age + 2]}})
    assert "age is outside its possible range" in medkdu.predict(changed, scans[0])["flag"][0]
    write_json(changed / "model.json", about | {"ranges": {"age": [age + 10, age + 11]}})
    with pytest.raises(InputError, match='an impossible "age"'):
        medkdu.predict(changed, scans[0])


def test_every_real_brain_of_a_new_hospital_passes_and_its_negative_does_not(real_data, tmp_path):
    table = pd.read_csv(real_data / "ixi/participants.tsv", sep="\t").groupby("site").head(12)
    table.assign(path=[real_data / "ixi" / path for path in table["path"]]).to_csv(tmp_path / "t.csv", index=False)
    config = load_recipe("ixi-cpu", {"data.table": tmp_path / "t.csv"})
    modality = modality_named("mri")
    scans = prepare(modality.load_cohort("data", config), modality, config)
    is_new = np.char.lower(scans.cohort.sites) == "iop"
    train, new = scans.take(~is_new), scans.take(is_new)
    template = train.plain(range(len(train))).mean(0).numpy()
    reference = fit_bounds(train, template, len(train), config) | {"template": template}
    assert [out_of_bounds(image.numpy(), reference, 1) for image in new.plain(range(12))] == [""] * 12

    scan = nib.load(new.cohort.samples["path"][0])
    voxels = scan.get_fdata()
    path = save(tmp_path / "negative.nii", (voxels > 0) * (1.1 * voxels.max() - voxels), scan.affine)
    assert "another contrast" in out_of_bounds(
        modality.prepare(path, -1, config.data, config.image).image, reference, 1
    )


@pytest.fixture(scope="module")
def measures():
    """The marker tells the diagnosis within each site, and one site's is shifted."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"participant_id": [f"p{x}" for x in range(240)], "site": np.repeat(["a", "b", "c"], 80)})
    is_ill = np.arange(240) % 2
    table["diagnosis"] = np.where(is_ill, "patient", "control")
    table["marker"] = (2 * is_ill + random.normal(size=240) + 3 * (table["site"] == "c")).round(3)
    table["thickness"] = random.normal(2.5, 0.15, 240).round(3)
    table["lesions"] = random.lognormal(7, 0.8, 240).round()
    table["side"] = random.choice(["left", "right"], 240)
    return table


@pytest.fixture(scope="module")
def table_model(measures, tmp_path_factory):
    out = tmp_path_factory.mktemp("table") / "run"
    medkdu.run("table", out, {"data.table": measures, "eval.targets": "diagnosis,side"})
    return out


def test_probabilities_that_were_off_at_a_new_site_are_written_as_a_score(table_model, measures, tmp_path, capsys):
    measures.to_csv(tmp_path / "new.csv", index=False)
    assert command("predict", table_model, tmp_path / "new.csv", "--out", tmp_path / "out.csv") == 0
    assert "as diagnosis_score, which is higher for patient and is no probability" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "out.csv")
    assert list(table) == ["path", "diagnosis_score", "side", "flag"]
    assert table["side"].between(0, 1).all()

    earlier = shutil.copytree(table_model / "model", tmp_path / "model")
    write_json(earlier / "model.json", read_json(earlier / "model.json") | {"uncalibrated": []})
    np.testing.assert_allclose(expit(table["diagnosis_score"]), medkdu.predict(earlier, measures)["diagnosis"])
    assert "is no probability" in (medkdu.export(table_model, tmp_path / "export") / "README.md").read_text()


@pytest.mark.parametrize(
    ("column", "factor", "rows"),
    [("thickness", 0.1, 1), ("thickness", 1000, 1), ("lesions", 1000, 1), ("lesions", 0.001, 20), ("marker", -9999, 1)],
)
def test_a_column_in_another_unit_gets_no_prediction(table_model, measures, column, factor, rows):
    new = measures[:rows].assign(**{column: measures[column] * factor})
    with pytest.raises(InputError, match=f"{column} is in another unit"):
        medkdu.predict(table_model, new)


def test_an_unusual_row_is_predicted_and_a_code_leaves_its_row_empty(table_model, measures):
    new = measures[:20].copy()
    new.loc[0, ["thickness", "lesions"]] = [1.6, 40_000]
    new.loc[1, "marker"] = -9999
    new.loc[2, "thickness"] = 0
    table = medkdu.predict(table_model, new, skip_bad=True)
    assert table["side"].isna().tolist() == [False, True] + [False] * 18
    assert "outside the range" in table["flag"][0]
    assert "thickness is 0, a code or in another unit, so the training mean was used" in table["flag"][2]
