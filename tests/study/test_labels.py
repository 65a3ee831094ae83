"""Fine-tuning, and scores with a share of the labels."""

import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support import build_tiny, editing, run_tiny, same_tensors, score, write_cohort
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from medkdu.cohort.label_draws import label_draws, labelled_rows
from medkdu.errors import InputError
from medkdu.evaluation.splits import Draw
from medkdu.files import read_json
from medkdu.training.checkpoints import read_log

pytestmark = pytest.mark.figures

KEYS = {
    "prior__kind": "pca",
    "eval__finetune_epochs": 2,
    "eval__save": None,
    "eval__label_shares": "0.01,0.5,1",
    "eval__label_draws": 2,
    "train__tensorboard": True,
}


@pytest.fixture(scope="module")
def tuned(clean_root, tmp_path_factory):
    run_tiny(clean_root, out := tmp_path_factory.mktemp("tuned"), **KEYS)
    return out


def test_shares_are_nested_whole_subjects_of_the_training_sites(tmp_path):
    with editing(root := write_cohort(tmp_path / "data", {"a": (40, 40), "b": (10, 10)})) as table:
        table["participant_id"], table["session"] = table["participant_id"][::2].repeat(2).to_numpy(), table.index % 2
    plan = build_tiny(root, eval__targets="diagnosis")
    few, half = (labelled_rows(plan, plan.data.design.folds == 0, Draw(share, 0)) for share in (0.01, 0.5))
    assert (few <= half).all()
    assert (half[::2] == half[1::2]).all()
    assert (half.sum(), half[plan.data.design.folds == 1].sum()) == (40, 0)
    assert sorted(plan.data.targets[0].values[few]) == [0] * 4 + [1] * 4
    assert 5 <= (half & labelled_rows(plan, plan.data.design.folds == 0, Draw(0.5, 1))).sum() <= 35


def test_a_count_labels_exactly_so_many_scans_with_the_rare_class_among_them(tmp_path):
    plan = build_tiny(write_cohort(tmp_path, {"a": (77, 3), "b": (10, 10)}), eval__targets="diagnosis")
    train = plan.data.design.folds == 0
    for number in range(10):
        few, more = (labelled_rows(plan, train, Draw(count, number)) for count in (6, 30))
        assert (few.sum(), more.sum()) == (6, 30)
        assert (few <= more).all()
        assert (more <= train).all()
        assert np.bincount(plan.data.targets[0].values[few].astype(int)).min() >= 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval__label_counts": 25}, "only 24 scans have a label"),
        ({"eval__label_counts": 3}, "Raise eval.label_counts from 3"),
        ({"eval__label_counts": 12, "eval__label_shares": 0.5}, "cannot make one curve"),
        ({"eval__label_counts": 12, "method": "supervised"}, "eval.label_counts would mislead"),
    ],
)
def test_a_count_that_would_be_untrue_is_refused(clean_root, keys, message):
    with pytest.raises(InputError, match=message):
        build_tiny(clean_root, **keys)


def test_smaller_shares_are_drawn_more_often(clean_root):
    draws = label_draws(build_tiny(clean_root, eval__label_shares="0.5,0.01,0.1").config.eval)
    assert Counter(draw.budget for draw in draws) == {1: 1, 0.01: 20, 0.1: 10, 0.5: 5}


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
    same = (first["prediction"] == second["prediction"])[~first["model"].str.startswith("demographics")]
    assert same[first["site"] == "alpha"].all()
    assert not same[first["model"] == "kdu-finetuned"].all()


def test_tensorboard_holds_every_steps_loss(tuned):
    events = EventAccumulator(str(tuned / "fits/fold-0/kdu/tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert np.mean([event.value for event in events[2:]]) == pytest.approx(
        read_log(tuned / "fits/fold-0/kdu")[1]["loss"]
    )
