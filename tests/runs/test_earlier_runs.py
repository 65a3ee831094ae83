"""Run folders that were begun with other values, or with another revision of a method."""

import shlex
import shutil
import signal

import pytest
from support import TINY, command, same_tensors, snapshot

from medkdu.files import read_json, write_json
from medkdu.training.stepper import Stepper

ENCODER = "fits/fold-0/encoder.safetensors"


@pytest.fixture
def medkdu(clean_root, capsys):
    """Runs a step of the tiny study, and returns its exit status and messages."""

    def run(step, out, *keys):
        quick = [f"data.root={clean_root}", "prior.kind=pca", "eval.targets=age", "eval.folds=2"]
        quick.append("eval.skip=random,prior,raw,demographics")
        capsys.readouterr()
        status = command(step, TINY, *quick, *keys, "--out", out)
        return status, capsys.readouterr().err

    return run


@pytest.fixture
def half_train(medkdu):
    def run(out, *keys):
        take_step = Stepper.__call__

        def step_and_stop(*given):
            take_step(*given)
            signal.raise_signal(signal.SIGTERM)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Stepper, "__call__", step_and_stop)
            assert "saved at step 1" in medkdu("run", out, *keys)[1]

    return run


def as_first_released(out):
    record = read_json(out / "run.json")
    del record["revision"]
    del record["recipe"]["prior"]["paper_input"], record["recipe"]["eval"]["label_draws"]
    write_json(out / "run.json", record)
    recipe = (out / "config.yaml").read_text()
    (out / "config.yaml").write_text(recipe.replace("  paper_input: false\n", "").replace("  label_draws: auto\n", ""))


def test_the_refusal_gives_the_command_that_resumes_with_the_runs_own_values(medkdu, half_train, tmp_path):
    out, own_values = tmp_path / "my run", ["train.optimizer=sgd", "train.momentum=0"]
    half_train(out, *own_values)
    as_first_released(out)
    status, message = medkdu("run", out)
    assert (status, "train.momentum is 0.0 there and 0.9 here" in message) == (2, True)
    remedy = shlex.split(message.splitlines()[-1])
    assert remedy == ["medkdu", "run", str(out / "config.yaml"), "--out", str(out)]
    assert command(*remedy[1:]) == 0
    medkdu("pretrain", tmp_path / "unbroken", *own_values)
    assert same_tensors(out / ENCODER, tmp_path / "unbroken" / ENCODER)


def test_a_sweep_resumes_from_one_runs_recipe(medkdu, half_train, tmp_path):
    half_train(tmp_path, "sweep.seed=0,1", "train.lr=0.01")
    assert f"add the same sweep keys and give --out {tmp_path}." in medkdu("run", tmp_path, "sweep.seed=0,1")[1]
    assert command("pretrain", tmp_path / "seed=0/config.yaml", "sweep.seed=0,1", "--out", tmp_path) == 0
    assert read_json(tmp_path / "seed=1/run.json")["recipe"]["train"]["lr"] == 0.01


def test_an_edited_or_missing_recipe_is_not_offered(medkdu, tmp_path):
    medkdu("prior", tmp_path)
    recipe = tmp_path / "config.yaml"
    recipe.write_text(recipe.read_text().replace("seed: 0", "seed: 2"))
    assert medkdu("run", tmp_path, "seed=1")[1].endswith(f"--reuse {tmp_path} to keep what still holds.\n")
    recipe.unlink()
    assert medkdu("run", tmp_path, "seed=1")[1].endswith(f"--reuse {tmp_path} to keep what still holds.\n")


@pytest.mark.parametrize("method", ["cclk", "yaware", "byol", "genesis"])
def test_an_unfinished_run_of_a_corrected_objective_is_refused_and_left_as_it_is(medkdu, half_train, tmp_path, method):
    half_train(tmp_path, f"method={method}")
    as_first_released(tmp_path)
    before = snapshot(tmp_path)
    status, message = medkdu("pretrain", tmp_path, f"method={method}")
    assert (status, f"whose {method} has since been corrected" in message) == (2, True)
    assert "Train it anew with another --out" in message
    assert snapshot(tmp_path) == before


def test_compare_pools_seeds_across_releases_but_not_across_objectives(medkdu, tmp_path, capsys):
    for method, pooled in (("du", True), ("cclk", False)):
        medkdu("run", tmp_path / method, f"method={method}", "sweep.seed=0,1", "train.epochs=1")
        as_first_released(tmp_path / method / "seed=0")
        assert command("compare", tmp_path / method) == 0
        printed = capsys.readouterr().out
        assert ("ensemble of 2" in printed, "has since been corrected" in printed) == (pooled, not pooled)


def test_a_folder_without_training_takes_the_present_objective(medkdu, tmp_path):
    medkdu("prior", tmp_path, "method=cclk")
    as_first_released(tmp_path)
    assert medkdu("pretrain", tmp_path, "method=cclk")[0] == 0
    assert read_json(tmp_path / "run.json")["revision"] == 2


def test_a_finished_run_is_kept_with_a_warning_and_no_fit_is_added_to_it(medkdu, tmp_path):
    medkdu("run", tmp_path, "method=cclk")
    as_first_released(tmp_path)
    record = (tmp_path / "run.json").read_text()
    status, message = medkdu("run", tmp_path, "method=cclk")
    assert (status, "has since been corrected" in message) == (0, True)
    assert (tmp_path / "run.json").read_text() == record

    shutil.rmtree(tmp_path / "fits/fold-0")
    (tmp_path / "report.html").unlink()
    status, message = medkdu("run", tmp_path, "method=cclk")
    assert (status, "would mix two objectives" in message) == (2, True)


def test_a_newer_objective_is_not_called_corrected(medkdu, half_train, tmp_path):
    half_train(tmp_path)
    write_json(tmp_path / "run.json", read_json(tmp_path / "run.json") | {"revision": 99})
    assert "trained by a newer medkdu" in medkdu("run", tmp_path)[1]
