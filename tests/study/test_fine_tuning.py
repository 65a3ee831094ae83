"""Fine-tuning, and scores with a share of the labels."""

import shutil

import numpy as np
import pandas as pd
import pytest
from support import editing, run_tiny, same_tensors, score, with_figures
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medkdu.files import read_json
from medkdu.training.checkpoints import read_log

KEYS = {
    "prior__kind": "pca",
    "eval__folds": 2,
    "eval__skip": "random,prior,demographics",
    "eval__finetune_epochs": 1,
    "eval__save": None,
    "eval__label_shares": "0.01,0.5,1",
    "eval__label_draws": 2,
    "train__tensorboard": True,
}


@pytest.fixture(scope="module")
def tuned(clean_root, tmp_path_factory):
    with with_figures():
        run_tiny(clean_root, out := tmp_path_factory.mktemp("tuned"), **KEYS)
    return out


def test_every_share_is_scored_and_the_saved_model_is_the_fine_tuned_one(tuned):
    results = read_json(tuned / "results.json")
    values = {
        score(results, x + y, "age", "mae")["value"]
        for x in ("kdu", "kdu-finetuned", "raw")
        for y in ("", "@1%", "@50%")
    }
    assert len(values) == 9
    for model in ("kdu@50%", "kdu-finetuned@50%"):
        found = score(results, model, "age", "mae")
        assert len(set(found["by_draw"])) == 2
        assert found["value"] == pytest.approx(np.mean(found["by_draw"]))
    assert {x["model"] for x in results["comparisons"] if x["baseline"] == "raw@50%"} == {"kdu@50%"}
    assert {x["model"] for x in read_json(tuned / "model/model.json")["estimated_by"]} == {"kdu-finetuned"}
    assert not same_tensors(tuned / "model/encoder.safetensors", tuned / "fits/all-sites/encoder.safetensors")
    assert "With fewer labels" in (tuned / "report.html").read_text()


def test_held_out_labels_change_none_of_their_own_fine_tuned_predictions(tuned, clean_root, tmp_path):
    with editing(root := shutil.copytree(clean_root, tmp_path / "data")) as table:
        table.loc[:11, ["age", "diagnosis"]] = table.loc[11::-1, ["age", "diagnosis"]].to_numpy()
    run_tiny(root, tmp_path / "run", **KEYS)
    first, second = (pd.read_csv(x / "predictions.csv") for x in (tuned, tmp_path / "run"))
    same = first["prediction"] == second["prediction"]
    assert same[first["site"] == "alpha"].all()
    assert not same[first["model"] == "kdu-finetuned"].all()


def test_tensorboard_holds_every_steps_loss(tuned):
    events = EventAccumulator(str(tuned / "fits/fold-1/kdu/tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    second_epoch = read_log(tuned / "fits/fold-1/kdu")[1]["loss"]
    assert np.mean([event.value for event in events[2:]]) == pytest.approx(second_epoch)
