"""The forecast counts the work that the study then does. How near its times come is a benchmark's question."""

import pytest
from support import TINY, build_tiny, command, run_tiny, same_tensors, stored_fit, write_cohort

import medkdu
from medkdu.runs.folder import RunFolder
from medkdu.study import stages as whole
from medkdu.study.trials import Trend, Usage, bytes_in, grow
from medkdu.training import loop
from medkdu.training import loop as agenda

STUDIES = {
    "plain": {},
    "the prior is the method": {"method": "vae"},
    "inner trainings": {"method": "supervised", "prior__kind": "pca", "eval__save": "stack", "eval__folds": 2},
    "fine-tuning": {"prior__kind": "pca", "eval__finetune_epochs": 1, "eval__folds": 2, "eval__save": None},
    "candidates": {
        "prior__kind": "pca",
        "eval__folds": 2,
        "select": {"loss.share": [0.3, 0.6], "eval.probe": ["linear", "svm"]},
    },
}


@pytest.mark.parametrize("keys", STUDIES.values(), ids=STUDIES)
def test_the_forecast_has_each_training_of_the_study(clean_root, tmp_path, monkeypatch, keys):
    keys = {"train__epochs": 1, "eval__targets": "diagnosis", **keys}
    plan = build_tiny(clean_root, **keys)
    costs = whole.costs_of(plan, RunFolder(tmp_path), plan.fits, evaluates=True)
    assert not list(tmp_path.iterdir())

    trained = []
    take_steps = loop._take_steps
    monkeypatch.setattr(loop, "_take_steps", lambda *given: trained.append(given[1].folder) or take_steps(*given))
    run_tiny(clean_root, tmp_path, **keys)
    assert [cost.checkpoints for cost in costs if cost.checkpoints and cost.seconds] == trained


def test_the_disk_is_forecast_and_a_finished_stage_is_left_out(clean_root, finished, tmp_path):
    plan = build_tiny(clean_root)
    assert 1 / 1.5 < whole.forecast(plan).loc["The study", "disk"] / bytes_in(finished) < 1.5
    stored_fit(plan, tmp_path)
    costs = whole.costs_of(plan, RunFolder(tmp_path), plan.fits, evaluates=False)
    assert {cost.checkpoints.parent.name for cost in costs if cost.checkpoints} == {"fold-1", "fold-2", "all-sites"}


def test_given_weights_that_are_fine_tuned_or_trained_by_a_candidate_are_counted(clean_root, finished, tmp_path):
    new_cohort = write_cohort(tmp_path / "data", {"delta": (6, 6), "eta": (6, 6)}, prefix="q", seed=1)
    frozen = {"model__weights": finished, "train__epochs": 0, "prior__kind": "pca"}
    assert "Fine-tuning" in whole.forecast(build_tiny(new_cohort, **frozen, eval__finetune_epochs=1)).index
    assert "Pretraining" in whole.forecast(build_tiny(new_cohort, **frozen, select={"train.epochs": [0, 2]})).index


def needs_a_whole_batch(z):
    return z.flatten(1).topk(12, dim=0).values.mean()


def test_a_method_that_fails_only_in_a_small_trial_still_passes_the_check(clean_root, monkeypatch, capsys):
    monkeypatch.setattr("medkdu.study.trials._VALUES_IN_A_FIRST_TRIAL", 1)
    medkdu.check(TINY, {"data.root": clean_root, "method": medkdu.Method.from_loss("top", needs_a_whole_batch)})
    assert "There is no forecast" in capsys.readouterr().err


def test_check_prints_it(clean_root, capsys):
    assert command("check", TINY, f"data.root={clean_root}") == 0
    table = capsys.readouterr().out.partition("Forecast")[2]
    stages = [line[:14].strip() for line in table.splitlines()[2:8]]
    assert stages == ["Prior", "Pretraining", "Embedding", "Probes", "Report", "The study"]


def test_training_shows_the_time_left_and_no_result_changes(clean_root, finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(whole, "_WORTH_A_FORECAST", 0)
    run_tiny(clean_root, tmp_path)
    epochs = [line for line in capsys.readouterr().err.splitlines() if line.startswith("  epoch")]
    assert len(epochs) == 4 * 2 * 2
    assert all(line.endswith("left in all") for line in epochs)
    assert same_tensors(tmp_path / "model/encoder.safetensors", finished / "model/encoder.safetensors")
    assert (tmp_path / "predictions.csv").read_bytes() == (finished / "predictions.csv").read_bytes()


def test_later_trainings_of_a_stage_are_corrected_by_the_present_one(tmp_path):
    first, second, prior = tmp_path / "a", tmp_path / "b", tmp_path / "c"
    tasks = [("Pretraining", 10, first), ("Prior", 7, prior), ("Pretraining", 30, second), ("Probes", 5, None)]
    with agenda.estimating_time_left([agenda.UpcomingTask(*task) for task in tasks]):
        assert agenda.seconds_left(first, step=4, steps=10, seconds_a_step=2) == 12 + 7 + 60 + 5
        assert agenda.seconds_left(second, step=10, steps=10, seconds_a_step=2) == 5
    assert agenda.seconds_left(first, step=4, steps=10, seconds_a_step=2) is None


def test_a_trend_leaves_out_what_is_paid_once():
    trend = Trend({10: Usage(3, 0), 40: Usage(6, 0)})
    assert trend.seconds(1000) == pytest.approx(2 + 0.1 * 1000)


def test_trials_end_at_the_full_size(monkeypatch):
    monkeypatch.setattr("medkdu.study.trials._ENOUGH_SECONDS", 1)
    assert list(grow(lambda size: Usage(0, 0), 2, 100).tried) == [2, 8, 32, 100]
    assert list(grow(lambda size: Usage(size / 5, 0), 2, 100).tried) == [2, 8]
