"""The forecast counts the work that the study then does. How near its times come is a benchmark's question."""

import pytest
from support import (
    TINY,
    build_tiny,
    command,
    run_tiny,
    same_tensors,
    stored_fit,
    tiny,
    write_cohort,
)

import medkdu
from medkdu.commands.check import forecast_table
from medkdu.runs.folder import RunFolder
from medkdu.study import stages
from medkdu.study.forecast import Cost
from medkdu.study.run import run_study
from medkdu.study.stages import Stage, costs_of, stages_of
from medkdu.study.timings import Trend, Usage, bytes_in, grow
from medkdu.training import loop
from medkdu.training import loop as agenda


@pytest.fixture(autouse=True)
def _no_figure_is_timed(monkeypatch):
    monkeypatch.setattr("medkdu.study.forecast.seconds_a_panel", lambda: 0.1)


STUDIES = {
    "plain": {},
    "the prior is the method": {"method": "vae"},
    "inner trainings": {"method": "supervised", "prior__kind": "pca", "eval__save": "stack"},
    "fine-tuning": {"prior__kind": "pca", "eval__finetune_epochs": 1, "eval__save": None, "eval__targets": "diagnosis"},
    "candidates": {
        "prior__kind": "pca",
        "select": {"loss.share": [0.3, 0.6], "eval.probe": ["linear", "svm"]},
    },
}


@pytest.mark.parametrize("keys", STUDIES.values(), ids=STUDIES)
def test_the_forecast_has_each_training_of_the_study(clean_root, tmp_path, monkeypatch, keys):
    keys = {"train__epochs": 1, "eval__targets": "age", "eval__folds": 2, **keys}
    keys["eval__skip"] = "random,demographics"
    study = build_tiny(clean_root, **keys)
    costs = costs_of(stages_of(study, RunFolder(tmp_path)))
    assert not list(tmp_path.iterdir())

    trained = []
    take_steps = loop._take_steps
    monkeypatch.setattr(loop, "_take_steps", lambda *given: trained.append(given[1].folder) or take_steps(*given))
    run_tiny(clean_root, tmp_path, **keys)
    assert [cost.checkpoints for cost in costs if cost.checkpoints and cost.seconds] == trained


def test_the_disk_is_forecast_and_a_finished_stage_is_left_out(clean_root, finished, tmp_path):
    study = build_tiny(clean_root)
    assert 1 / 1.5 < forecast_table(study).loc["The study", "disk"] / bytes_in(finished) < 1.5
    stored_fit(study, tmp_path)
    costs = costs_of(stage for stage in stages_of(study, RunFolder(tmp_path)) if "pretrain" in stage.steps)
    assert {cost.checkpoints.parent.name for cost in costs if cost.checkpoints} == {"fold-1", "fold-2", "all-sites"}


def test_given_weights_that_are_fine_tuned_or_trained_by_a_candidate_are_counted(clean_root, finished, tmp_path):
    new_cohort = write_cohort(tmp_path / "data", {"delta": (6, 6), "eta": (6, 6)}, prefix="q", seed=1)
    frozen = {"model__weights": finished, "train__epochs": 0, "prior__kind": "pca"}
    assert "Fine-tuning" in forecast_table(build_tiny(new_cohort, **frozen, eval__finetune_epochs=1)).index
    assert "Pretraining" in forecast_table(build_tiny(new_cohort, **frozen, select={"train.epochs": [0, 2]})).index


def needs_a_whole_batch(z):
    return z.flatten(1).topk(12, dim=0).values.mean()


def test_a_method_that_fails_only_in_a_small_trial_still_passes_the_check(clean_root, monkeypatch, capsys):
    monkeypatch.setattr("medkdu.study.timings._VALUES_IN_A_FIRST_TRIAL", 1)
    medkdu.check(TINY, {"data.root": clean_root, "method": medkdu.Method.from_loss("top", needs_a_whole_batch)})
    assert "There is no forecast" in capsys.readouterr().err


def test_check_prints_it(clean_root, capsys, monkeypatch):
    monkeypatch.undo()
    assert command("check", TINY, f"data.root={clean_root}") == 0
    table = capsys.readouterr().out.partition("Forecast")[2]
    rows = [line[:14].strip() for line in table.splitlines()[2:8]]
    assert rows == ["Prior", "Pretraining", "Embedding", "Probes", "Report", "The study"]


def test_training_shows_the_time_left_and_no_result_changes(clean_root, finished, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("medkdu.study.run._WORTH_A_FORECAST", 0)
    run_tiny(clean_root, tmp_path)
    epochs = [line for line in capsys.readouterr().err.splitlines() if line.startswith("  epoch")]
    assert len(epochs) == 4 * 2 * 2
    assert all(line.endswith("left in all") for line in epochs)
    assert same_tensors(tmp_path / "model/encoder.safetensors", finished / "model/encoder.safetensors")
    assert (tmp_path / "predictions.csv").read_bytes() == (finished / "predictions.csv").read_bytes()


def test_training_a_prior_alone_shows_it_too(clean_root, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("medkdu.study.run._WORTH_A_FORECAST", 0)
    run_study(tiny(clean_root), tmp_path, "prior", fold="0")
    assert capsys.readouterr().err.count("left in all") == 2


def test_running_one_fold_and_the_forecast_read_one_list_of_stages(clean_root, tmp_path, monkeypatch):
    done = []

    def other_stages(study, fit, run):
        return [
            Stage(
                steps=("pretrain", "evaluate"),
                job=fit.name,
                is_done=lambda: fit.name in done,
                work=lambda: done.append(fit.name),
                costs=lambda timings: [Cost("Other", seconds=7)],
            )
        ]

    monkeypatch.setattr(stages, "fit_stages", other_stages)
    assert forecast_table(build_tiny(clean_root)).loc["Other", "seconds"] == 4 * 7
    run_study(tiny(clean_root), tmp_path, "pretrain", fold="1")
    assert done == ["fold-1"]
    run_study(tiny(clean_root), tmp_path, "pretrain")
    assert done == ["fold-1", "fold-0", "fold-2", "all-sites"]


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
    monkeypatch.setattr("medkdu.study.timings._ENOUGH_SECONDS", 1)
    assert list(grow(lambda size: Usage(0, 0), 2, 100).tried) == [2, 8, 32, 100]
    assert list(grow(lambda size: Usage(size / 5, 0), 2, 100).tried) == [2, 8]
