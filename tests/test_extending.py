"""docs/extending.md, followed as it is written."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import TINY, command, score, write_cohort

import medkdu
from medkdu.files import read_json
from medkdu.training.checkpoints import read_log

PAGE = (Path(__file__).parents[1] / "docs/extending.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def forget_the_module():
    sys.modules.pop("my_parts", None)
    medkdu.plugins._OBJECTS.clear()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with the page's module, scans and a recipe."""
    write_cohort(tmp_path / "scans")
    (tmp_path / "recipe.yaml").write_text(f"extends: {TINY}\ndata: {{root: scans}}\neval: {{folds: 2}}")
    (tmp_path / "my_parts.py").write_text("\n\n".join(x for x in blocks("python") if x.startswith("# my_parts.py")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    forget_the_module()


def test_the_commands_train_an_outside_method_prior_and_encoder(project, capsys):
    run, predict = (shlex.split(line)[1:] for line in blocks("sh")[0].replace("\\\n", "").splitlines())
    assert command(*run) == 0
    assert "The saved model predicts diagnosis" in capsys.readouterr().out
    results = read_json(project / "runs/soft/results.json")
    assert {x["model"] for x in results["scores"]} == {"soft", "random", "prior", "raw", "demographics"}
    assert score(results, "prior", "age", "r")["value"] > 0.3
    assert results["provenance"]["fits"][0]["kernel"]["share"] == pytest.approx(0.25, abs=1e-3)
    assert len(read_log(project / "runs/soft/fits/fold-0/soft")) == 2

    forget_the_module()
    assert command(*predict[:-1]) == 2
    assert "--trust-code" in capsys.readouterr().err
    with pytest.raises(medkdu.InputError, match="trust_code=True"):
        medkdu.Embedder("runs/soft").fit([])
    assert command("check", "recipe.yaml", "model.weights=runs/soft", "eval.targets=null") == 2
    assert "model.encoder=my_parts:two_layers" in capsys.readouterr().err
    assert "my_parts" not in sys.modules
    assert command(*predict) == 0
    assert len(pd.read_csv("predictions.csv").dropna(subset="age")) == 36

    Path("my_parts.py").write_text(Path("my_parts.py").read_text().replace("nn.ReLU", "nn.Softplus"))
    assert command(*run) == 0  # the module in memory is still the one that trained it
    forget_the_module()
    assert command(*run) == 2
    assert "holds a different run" in capsys.readouterr().err
    with pytest.raises(medkdu.InputError, match="no longer gives the features"):
        medkdu.predict("runs/soft", "scans/participants.tsv", trust_code=True)


def test_the_same_parts_as_objects(project):
    sys.path.append(str(project))
    Path("script.py").write_text(blocks("python")[-1])
    results = runpy.run_path("script.py")["results"]
    assert (results["method"], results["method_label"]) == ("mirror", "the mirror-trained encoder")
    first, second = read_log(project / "runs/mirror/fits/all-sites/mirror")
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["method=my_parts:ABSENT"], "cannot be imported"),
        (["method=my_parts:Histogram"], "is no medkdu.Method"),
        (["method=my_parts:SOFT", "prior.kind=none"], "method=soft needs a prior"),
        (["method=my_parts:SOFT", "loss.options.heat=1"], "Its options are: temperature"),
        (["prior.kind=my_parts:Histogram", "prior.options.bars=1"], "Correct prior.options"),
        (["prior.kind=none"], "method=kdu needs a prior"),
        (["method=simcrl"], 'Did you mean "simclr"'),
        (["prior.kind=pcaa"], 'Did you mean "pca"'),
    ],
)
def test_a_wrong_part_is_refused_before_training(project, capsys, keys, message):
    assert command("run", "recipe.yaml", *keys, "--out", "run") == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()
