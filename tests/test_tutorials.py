"""The tutorials' commands, as they are printed, on small generated data and with short training."""

import re
import shlex
import shutil
from pathlib import Path

import layouts
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import command, editing, save, write_cohort

from medkdu.recipe.loading import load_recipe

DOCS = Path(__file__).parents[1] / "docs"
SHORT = ["prior.epochs=1", "train.batch_size=12", "eval.label_draws=2", "eval.maps=0"]
SHORT += ["model.encoder=convnet", "model.options.width=4", "model.head_hidden=16"]
FEWER_BASELINES = "eval.skip=random,prior"
SMALL_BRAINS = ["image.shape=8", "image.spacing=2", "image.centre=null"]
SMALL_PICTURES = ["image.shape=32"]
NO_DOWNLOADS = ["model.weights=null", "model.freeze=null", "prior.kind=pca"]
CUTS = {
    "bipolar": ["prior.kind=pca", *SMALL_BRAINS],
    "ixi-best": [*SMALL_BRAINS, "eval.regions=false", "model.grid=2", "model.head_grid=1"],
    "chexpert": [*SMALL_PICTURES, "eval.targets=Edema,Cardiomegaly"],
    "nih-cpu": SMALL_PICTURES,
    "guangzhou-cpu": [*NO_DOWNLOADS, "image.shape=32", "eval.label_counts=12"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def follow(page, *cuts):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    assert lines
    for line in lines:
        program, *words = shlex.split(line)
        if words[0] in ("check", "run", "pretrain", "diagnose") and not words[1].endswith("config.yaml"):
            words += [*SHORT, *CUTS.get(words[1], []), *cuts] + (
                [] if "train.epochs=0" in words else ["train.epochs=1"]
            )
        assert (program, command(*words)) == ("medkdu", 0), line


def write_pneumonia(root):
    """Other pictures and people than those of `layouts.write_radiographs`."""
    labels = [at % 3 for at in range(48)]
    rows = []
    for at, pixels in enumerate(layouts.pictures(labels, 32)):
        layouts.put(root / f"images/{at}.png", pixels[..., 0])
        diagnosis = ["normal", "bacterial", "viral"][labels[at]]
        rows.append([f"child{at}", diagnosis, "train" if at < 36 else "test", f"images/{at}.png"])
    table = pd.DataFrame(rows, columns=["participant_id", "diagnosis", "split", "path"])
    table.to_csv(root / "participants.tsv", sep="\t", index=False)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.effect_noise((40, 50), 60).save("new.png")


def test_heads():
    with editing(write_cohort(Path("HEADS"))) as table:
        del table["diagnosis"]
    shutil.copy("HEADS/scans/p000.nii.gz", "new.nii.gz")
    write_cohort(Path("BIOBD"), seed=1)
    write_cohort(Path("BHB"), {"far": (14, 0)}, prefix="h", seed=2)
    follow("tutorials/heads.md", FEWER_BASELINES, "eval.folds=2")
    assert list(pd.read_csv("predictions.csv")) == ["path", "age", "age_low", "age_high", "sex", "flag"]
    (occlusion,) = Path("maps").glob("*.nii.gz")  # Grad-CAM cannot follow a stack
    assert occlusion.name.endswith("age_occlusion.nii.gz")

    follow("diagnose.md", FEWER_BASELINES, "eval.folds=2", "--fold=0", "--views=2")
    follow("compare.md", FEWER_BASELINES, "eval.folds=2", "eval.targets=age")
    follow("report.md")
    assert "simclr, stack, ensemble of 2" in set(pd.read_csv("comparison/comparison.csv")["model"])

    write_cohort(Path("new"), seed=3)
    exec(blocks("models.md", "python")[0], names := {})
    assert len(names["scores"]) == 3


def test_pretrain_once(capsys):
    recipe = load_recipe("nih-cpu")
    layouts.write_radiographs(Path("NIH"), others=recipe.prior.columns[3:])
    write_pneumonia(Path("GUANGZHOU"))
    follow("tutorials/pretrain-once.md")
    assert "the embedding of initial, random" in "".join(capsys.readouterr())
    assert len(set(pd.read_csv("runs/cause/predictions.csv")["id"])) == 8
    assert list(pd.read_csv("features.csv"))[:3] == ["path", "participant_id", "feature_0"]


def test_few_labels():
    write_pneumonia(Path("GUANGZHOU"))
    layouts.write_chexpert(Path("CheXpert-v1.0-small"), patients=(10, 8))
    layouts.write_gloria(Path("gloria.ckpt"))
    layouts.write_radiographs(Path("radiographs"), ["Edema"])
    follow("tutorials/few-labels.md", FEWER_BASELINES, "image.shape=16")
    assert "kdu@12" in set(pd.read_csv("comparison/comparison.csv")["model"])
    assert "kdu-finetuned" in set(pd.read_csv("runs/own/predictions.csv")["model"])
    assert "The saved model is another one" in Path("runs/own/report.html").read_text()
    assert [path.name for path in Path("overlays").glob("*.png")] == ["001_new_Edema_occlusion.png"]


def test_new_hospital(capsys):
    page = "tutorials/new-hospital.md"
    write_cohort(Path("IXI"), {"Guys": (24, 0), "HH": (24, 0), "IOP": (24, 0)})
    exec("\n".join(blocks(page, "python")), {})
    follow(page, FEWER_BASELINES)
    assert set(pd.read_csv("runs/new/predictions.csv")["site"]) == {"IOP"}
    _, _, *words = shlex.split(blocks(page, "console")[0].splitlines()[0])
    assert command(*words) == 2
    assert "copies of images that the model was trained on" in capsys.readouterr().err


def test_benchmark():
    layouts.write_npz(Path("CIFAR"))
    for at, pixels in enumerate(layouts.pictures(labels := layouts.labels_of(36), 32)):
        layouts.put(Path("pictures", "train" if at < 24 else "val", f"class{labels[at]}", f"{at}.png"), pixels)
    layouts.put(Path("new.png"), layouts.pictures([0], 32, seed=1)[0])
    follow("tutorials/benchmark.md", FEWER_BASELINES, "image.shape=16")
    assert {"simclr", "kdu"} <= set(pd.read_csv("comparison/comparison.csv")["model"])
    assert pd.read_csv("predictions.csv")["label"][0].startswith("class")


def test_pytorch():
    random = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("HEADS", folder).mkdir(parents=True)
    for number in range(12):
        distances = np.linalg.norm(np.indices((20, 20, 20)).T - random.uniform(8, 11, 3), axis=-1)
        brain, affine = distances < random.uniform(5, 7), np.diag([12.0, 12, 12, 1])
        save(f"HEADS/images/h{number:02d}_T1w.nii.gz", np.float32(5 * brain + random.random(brain.shape)), affine)
        save(f"HEADS/masks/h{number:02d}_mask.nii.gz", np.uint8(brain), affine)
    code = "\n".join(blocks("tutorials/pytorch.md", "python"))
    exec(code.replace("48, 30, 150", "16, 1, 100").replace("range(3)", "range(1)"), names := {})
    assert set(names["tested"]).isdisjoint(names["unlabelled"])
    assert min(names["dice"].values()) > 0.6
