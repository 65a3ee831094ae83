"""A Python function for each command. Import them from `medkdu`.

A `recipe` is a YAML file, the name of a shipped recipe, or a dict of what such a file would hold. `overrides` are
values by dotted key. Bad input raises `InputError` before anything is trained. `TrainingError` means that a training
could not go on, and its last good checkpoint is kept.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from medkdu.commands import bench as _bench
from medkdu.commands import demo as _demo
from medkdu.commands import report as _report
from medkdu.commands.check import check_all
from medkdu.commands.compare import api as _compare
from medkdu.commands.diagnose import api as _diagnose
from medkdu.commands.doctor import api as _doctor
from medkdu.commands.init import write as _init
from medkdu.commands.prepare import api as _prepare
from medkdu.console import say
from medkdu.files import read_json
from medkdu.inference import explain as _explain
from medkdu.inference import export as _export
from medkdu.inference import features as _features
from medkdu.inference import predict as _predict
from medkdu.inference import validate as _validate
from medkdu.recipe.loading import Recipe, one_run
from medkdu.runs import sweeps
from medkdu.runs.folder import RunFolder
from medkdu.study.in_memory import recipe_with_objects, table_as_file
from medkdu.study.run import run_recipe
from medkdu.study.stages import Step
from medkdu.training import distributed

Overrides = Mapping[str, Any] | None
Paths = str | Path | Iterable[str | Path]


def run(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = ()) -> dict[str, Any]:
    r"""Run a study into the folder `out`, or resume it there, and return what results.json holds.

    For a recipe with a `sweep`, it returns what sweep.json holds: the values and scores of each run.

    Args:
        recipe: A YAML file, the name of a shipped recipe, or a dict.
        out: The run folder.
        overrides: Values by dotted key. Here and in a dict, `data.table` may be a DataFrame, and `prior` an array with
            a row for each row of the table. `method`, `model.encoder`, `prior.kind` and the entries of `augment` may
            be objects.
        reuse: Runs to take each stage from whose inputs are the same.

    Raises:
        InputError: The recipe, data or folder cannot be used. Nothing was trained.
        TrainingError: Training could not go on. The last good checkpoint is kept.

    Example:
        >>> table = pd.read_csv("scans/participants.tsv", sep="\t")
        >>> data = {"data.root": "scans", "data.table": table, "prior": table[["volume"]].to_numpy()}
        >>> results = medkdu.run("recipe.yaml", "runs/first", data)
    """
    folder = _run_until(recipe, out, overrides, "evaluate", reuse)
    return sweeps.read_summary(folder) or read_json(RunFolder(folder).results)


def prior(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """As `run`, but stop once the priors are fitted, and return the folder.

    Example:
        >>> medkdu.prior("recipe.yaml", "runs/steps")
    """
    return _run_until(recipe, out, overrides, "prior", reuse, fold)


def pretrain(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """As `run`, but stop once the encoders are trained, and return the folder.

    With `eval.targets` set to None, one encoder is trained on all of `data`. The folder then serves as `model.weights`.

    Example:
        >>> encoder = medkdu.pretrain("recipe.yaml", "encoders/first", {"eval.targets": None})
    """
    return _run_until(recipe, out, overrides, "pretrain", reuse, fold)


def embed(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """As `run`, but stop once the cohort is embedded, and return the folder. `fold` is a number, or "all".

    Example:
        >>> medkdu.embed("recipe.yaml", "runs/steps", fold=0)
    """
    return _run_until(recipe, out, overrides, "embed", reuse, fold)


def evaluate(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = ()) -> dict[str, Any]:
    """The last step, after any that are missing. So it is the same as `run`.

    Example:
        >>> results = medkdu.evaluate("recipe.yaml", "runs/age", {"eval.targets": "age"}, reuse="runs/steps")
    """
    return run(recipe, out, overrides, reuse=reuse)


def check(recipe: Recipe, overrides: Overrides = None, *, out: str | Path | None = None) -> list[str]:
    """Raise every problem with the data and the design at once, or return the warnings. `out` is for the HTML page.

    Example:
        >>> warnings = medkdu.check("recipe.yaml", {"eval.targets": "age"})
    """
    with tempfile.TemporaryDirectory() as scratch, recipe_with_objects(recipe, overrides, Path(scratch)) as loaded:
        return check_all(loaded, Path(out) if out else None)


def prepare(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, part: str | None = None) -> Path:
    """Write brain scans as the recipe prepares them, with masks, participants.tsv and overlays. Return the folder.

    With `part`, such as "2/8", only that share of the scans is prepared. A last call without it writes the table.

    Example:
        >>> folder = medkdu.prepare("recipe.yaml", "prepared")
    """
    with tempfile.TemporaryDirectory() as scratch, recipe_with_objects(recipe, overrides, Path(scratch)) as loaded:
        say(_prepare.prepare(one_run(loaded), Path(out), part))
    return Path(out)


def init(folder: str | Path, *, table: str | Path | None = None, out: str | Path = ".") -> Path:
    """Look at a data folder, write a recipe and a site file into `out`, and return the recipe's path.

    Example:
        >>> recipe = medkdu.init("scans", out="study")
    """
    say(_init.init(Path(folder), Path(table) if table else None, Path(out)))
    return Path(out) / "recipe.yaml"


def demo(modality: str = "mri", out: str | Path | None = None) -> dict[str, Any]:
    """Simulate a cohort of "mri", "xray" or "natural" images, run a study on it, and return the results.

    Example:
        >>> results = medkdu.demo("xray", "runs/demo-xray")
    """
    return read_json(_demo.demo(modality, Path(out) if out else None).results)


def diagnose(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, priors: Sequence[str] = (), **options: Any
) -> dict[str, Any]:
    """Judge priors, augmentation and the encoder, and return what diagnosis.json holds.

    Args:
        priors: Others to rank, each a kind and then keys, as in "pca prior.dim=16".
        options: The command's other flags: strength, target, fold, edges, scans and views.

    Example:
        >>> diagnosis = medkdu.diagnose("recipe.yaml", "runs/steps", priors=["pca"], fold=0, views=2)
    """
    with recipe_with_objects(recipe, overrides, Path(out)) as loaded:
        say(_diagnose.diagnose(one_run(loaded), Path(out), _diagnose.Options(priors, **options)))
    return read_json(RunFolder(Path(out).expanduser()).diagnosis)


def compare(runs: Paths, out: str | Path | None = None) -> str:
    """Return the table of paired tests between finished runs or sweeps, as text. The first is the reference.

    With `out`, the figures are also written there as JSON, CSV, LaTeX and HTML.

    Example:
        >>> table = medkdu.compare(["runs/first", "runs/age"], out="comparison")
    """
    return _compare.compare(_paths(runs), Path(out) if out else None)


def report(run: str | Path, out: str | Path) -> Path:
    """Write a finished run's report, figures, tables and methods into the new folder `out`, and return the page.

    It trains nothing, and needs neither the data nor the cache.

    Example:
        >>> page = medkdu.report("runs/first", "paper")
    """
    return _report.report(Path(run), Path(out))


def validate(
    model: str | Path,
    table: str | Path | pd.DataFrame,
    out: str | Path,
    overrides: Overrides = None,
    *,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a saved model on a new labelled cohort, write a report into `out`, and return what results.json holds.

    Args:
        table: A file, or a DataFrame whose paths count from `data.root` or else the working folder.
        overrides: `data.` keys, and those of `eval.` that say how labels are read.
        trust_code: Import the model's network, if that is not one of medkdu's.

    Example:
        >>> results = medkdu.validate("runs/first", "new/participants.tsv", "runs/validation")
    """
    overrides = overrides or {}
    with _files(table, overrides.get("data.root", ".")) as (file,):
        _validate.validate(Path(model), Path(file), Path(out), overrides, trust_code)
    return read_json(RunFolder(Path(out).expanduser()).results)


def predict(
    model: str | Path,
    files: Paths | pd.DataFrame,
    out: str | Path | None = None,
    *,
    keep: Sequence[str] = (),
    skip_bad: bool = False,
    adapt: bool = False,
    trust_code: bool = False,
) -> pd.DataFrame:
    """Return a row for each new scan, with the model's predictions and a `flag`. With `out`, also write it as CSV.

    Args:
        files: Scans, folders of a DICOM series, or tables of scans. Or a DataFrame with a path column.
        keep: Roles such as id and site, or other columns, to carry along from the tables.

    Example:
        >>> table = medkdu.predict("runs/first", "new/participants.tsv", keep=["id", "site"])
    """
    path = Path(out) if out else None
    with _files(files) as names:
        output = _predict.predict(
            Path(model), names, path, skip_bad=skip_bad, adapt=adapt, keep=keep, trust_code=trust_code
        )
    say(str(output))
    return output.table


def features(
    model: str | Path,
    files: Paths | pd.DataFrame,
    out: str | Path | None = None,
    *,
    keep: Sequence[str] = (),
    skip_bad: bool = False,
    trust_code: bool = False,
) -> pd.DataFrame:
    """As `predict`, but with the encoder's features. `model` may also be a pretraining without targets.

    Example:
        >>> table = medkdu.features("encoders/first", "new/participants.tsv", keep=["id"])
    """
    path = Path(out) if out else None
    with _files(files) as names:
        output = _features.features(Path(model), names, path, skip_bad=skip_bad, keep=keep, trust_code=trust_code)
    say(str(output))
    return output.table


def explain(
    model: str | Path,
    files: Paths | pd.DataFrame,
    out: str | Path,
    *,
    target: str | None = None,
    method: str | None = None,
    trust_code: bool = False,
) -> Path:
    """Write maps of where each scan's scores come from, and return the folder. `method` is "occlusion" or "gradcam".

    Example:
        >>> medkdu.explain("runs/first", "new/scans/n000.nii.gz", "maps", target="age")
    """
    methods = [method] if method else _explain.METHODS
    with _files(files) as names:
        say(_explain.explain(Path(model), names, Path(out), target, methods, trust_code=trust_code))
    return Path(out)


def export(model: str | Path, out: str | Path, *, trust_code: bool = False) -> Path:
    """Write the encoder's state dict, the model as ONNX and a model card, and return the folder.

    Example:
        >>> medkdu.export("runs/first", "exported")
    """
    say(_export.export(Path(model), Path(out), trust_code=trust_code))
    return Path(out)


def bench(
    recipe: Recipe = "cifar10", overrides: Overrides = None, *, steps: int = 5, warmup: int = 2
) -> dict[str, Any]:
    """Time full training steps, on the recipe's images or else on noise, and return the figures.

    Example:
        >>> rate = medkdu.bench("recipe.yaml", steps=2)["views_per_second"]
    """
    with (
        distributed.process_group(),
        tempfile.TemporaryDirectory() as scratch,
        recipe_with_objects(recipe, overrides, Path(scratch)) as loaded,
    ):
        return _bench.bench(one_run(loaded), steps, warmup)


def doctor(out: str | Path = "medkdu-doctor.json") -> dict[str, Any]:
    """Check that this machine trains correctly, time it, and return what the new JSON file `out` then holds.

    Example:
        >>> is_sound = medkdu.doctor("doctor.json")["passed"]
    """
    return _doctor.doctor(Path(out).expanduser())


def _run_until(
    recipe: Recipe, out: str | Path, overrides: Overrides, stop_after: Step, reuse: Paths, fold: int | str | None = None
) -> Path:
    folder = Path(out).expanduser().resolve()
    with distributed.process_group(), recipe_with_objects(recipe, overrides, folder) as loaded:
        run_recipe(loaded, folder, stop_after, None if fold is None else str(fold), _paths(reuse))
    return folder


@contextmanager
def _files(files: Paths | pd.DataFrame, root: str | Path = ".") -> Iterator[list[str]]:
    if isinstance(files, pd.DataFrame):
        with table_as_file(files, root) as path:
            yield [str(path)]
    else:
        yield _names(files)


def _paths(paths: Paths) -> list[Path]:
    return [Path(name) for name in _names(paths)]


def _names(paths: Paths) -> list[str]:
    return [str(paths)] if isinstance(paths, str | os.PathLike) else [str(path) for path in paths]
