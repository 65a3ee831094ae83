"""A Python function for each command. Import them from `medkdu`. The command line calls the same functions.

A `recipe` is a YAML file, the name of a shipped recipe, or a dict of what such a file would hold. `overrides` are
values by dotted key. Bad input raises `InputError` before anything is trained. `TrainingError` means that a training
could not go on, and its last good checkpoint is kept.
"""

# Each function checks its arguments first, and only then imports its command, which takes seconds.
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from medkdu.arguments import (
    Overrides,
    Paths,
    as_files,
    existing,
    open_recipe,
    overrides_of_prior,
    refuse_typos,
    require_any_scan,
)
from medkdu.console import conclude
from medkdu.errors import InputError
from medkdu.files import read_json
from medkdu.recipe.loading import Recipe, one_run

if TYPE_CHECKING:
    from medkdu.study.stages import Step


def run(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = ()) -> dict[str, Any]:
    r"""Run a study into the folder `out`, or resume it there, and return what results.json holds.

    For a recipe with a `sweep`, it returns what sweep.json holds: the values and scores of each run. A recipe whose
    `eval.targets` is None only pretrains, and gives an empty dict.

    Args:
        recipe: A YAML file, the name of a shipped recipe, or a dict.
        out: The run folder.
        overrides: Values by dotted key. Here and in a dict, `data.table` may be a DataFrame, and `prior` an array with
            a row for each row of the table. `data.scans` may hold a scan for each row too: a list, a batch or a torch
            Dataset of whatever `Embedder` takes. `method`, `model.encoder`, `prior.kind` and the entries of `augment`
            may be objects.
        reuse: Runs to take each stage from whose inputs are the same.

    Raises:
        InputError: The recipe, data or folder cannot be used. Nothing was trained.
        TrainingError: Training could not go on. The last good checkpoint is kept.

    Example:
        >>> table = pd.read_csv("scans/participants.tsv", sep="\t")
        >>> data = {"data.root": "scans", "data.table": table, "prior": table[["volume"]].to_numpy()}
        >>> results = medkdu.run("recipe.yaml", "runs/first", data)
    """
    folder = run_until("evaluate", recipe, out, overrides, reuse)
    from medkdu.runs.folder import RunFolder
    from medkdu.runs.sweeps import read_summary

    results = RunFolder(folder).results
    return read_summary(folder) or (read_json(results) if results.exists() else {})


def prior(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """Run a study until its priors are fitted, and return its folder.

    Args:
        recipe, out, overrides, reuse: As for `run`.
        fold: Take only the fold with this number, or with "all" only the saved model.

    Example:
        >>> medkdu.prior("recipe.yaml", "runs/steps")
    """
    return run_until("prior", recipe, out, overrides, reuse, fold)


def pretrain(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """Run a study until its encoders are trained, and return its folder.

    With `eval.targets` set to None, one encoder is trained on all of `data`. The folder then serves as `model.weights`.

    Args:
        recipe, out, overrides, reuse: As for `run`.
        fold: Take only the fold with this number, or with "all" only the saved model.

    Example:
        >>> encoder = medkdu.pretrain("recipe.yaml", "encoders/first", {"eval.targets": None})
    """
    return run_until("pretrain", recipe, out, overrides, reuse, fold)


def embed(
    recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = (), fold: int | str | None = None
) -> Path:
    """Run a study until its cohort is embedded, and return its folder.

    Args:
        recipe, out, overrides, reuse: As for `run`.
        fold: Take only the fold with this number, or with "all" only the saved model.

    Example:
        >>> medkdu.embed("recipe.yaml", "runs/steps", fold=0)
    """
    return run_until("embed", recipe, out, overrides, reuse, fold)


def evaluate(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, reuse: Paths = ()) -> dict[str, Any]:
    """Take a study's last step, after any that are missing. So it is the same as `run`.

    Args:
        recipe, out, overrides, reuse: As for `run`.

    Example:
        >>> results = medkdu.evaluate("recipe.yaml", "runs/age", {"eval.targets": "age"}, reuse="runs/steps")
    """
    return run(recipe, out, overrides, reuse=reuse)


def run_until(
    step: "Step", recipe: Recipe, out: str | Path, overrides: Overrides, reuse: Paths, fold: int | str | None = None
) -> Path:
    """Do the work of the five functions above, and return the folder. It is not public."""
    folder = Path(out).expanduser().resolve()
    reused = existing("reuse", reuse)
    with open_recipe(recipe, overrides, folder) as loaded:
        from medkdu.study.run import run_recipe
        from medkdu.training import distributed

        with distributed.process_group():
            run_recipe(loaded, folder, step, None if fold is None else str(fold), reused)
    return folder


def init(
    folder: str | Path, *, table: str | Path | None = None, out: str | Path = ".", minutes: float | None = None
) -> Path:
    """Measure a data folder and this machine, write the recipe that suits them, and return its path.

    Args:
        folder: The folder with the scans.
        table: Its table, if that is not obvious.
        out: The folder for recipe.yaml and sites.yaml.
        minutes: About how long the study is to take, once its scans are prepared. By default 15, and with a GPU 720.

    Example:
        >>> recipe = medkdu.init("scans", out="study")
    """
    (root,) = existing("data.root", folder)
    file = existing("data.table", table)[0] if table else None
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"--minutes is {minutes:g}. Give a number above 0.")
    from medkdu.commands.init.write import init

    conclude(init(root, file, Path(out), minutes))
    return Path(out) / "recipe.yaml"


def check(recipe: Recipe, overrides: Overrides = None, *, out: str | Path | None = None) -> list[str]:
    """Raise every problem with the data and the design at once, or print a forecast and return the warnings.

    Args:
        recipe, overrides: As for `run`.
        out: The HTML file for the thumbnails and problems. By default, one in the cache.

    Example:
        >>> warnings = medkdu.check("recipe.yaml", {"eval.targets": "age"})
    """
    with open_recipe(recipe, overrides) as loaded:
        from medkdu.commands.check import check_all

        return check_all(loaded, Path(out) if out else None)


def prepare(recipe: Recipe, out: str | Path, overrides: Overrides = None, *, part: str | None = None) -> Path:
    """Write brain scans as the recipe prepares them, with masks, participants.tsv and overlays. Return the folder.

    Args:
        recipe, overrides: As for `run`.
        out: A new folder, or one that an earlier call began.
        part: Prepare only this share of the scans, such as "2/8". A last call without it writes the table.

    Example:
        >>> folder = medkdu.prepare("recipe.yaml", "prepared")
    """
    with open_recipe(recipe, overrides, only_data=True) as loaded:
        config = one_run(loaded)
        from medkdu.commands.prepare import prepare

        conclude(prepare(config, Path(out), part))
    return Path(out)


def submit(
    recipe: Recipe,
    out: str | Path,
    overrides: Overrides = None,
    *,
    cluster: str | Path | None = None,
    reuse: Paths = (),
    dry_run: bool = False,
) -> Path:
    """Queue what is missing of a study or a sweep on a Slurm cluster, and return its folder at once.

    Args:
        recipe, out, overrides, reuse: As for `run`. Your own parts must be named by their import paths.
        cluster: A YAML file with the keys under `cluster`, and any `cache`. The recipe's own come first.
        dry_run: Show the jobs, their GPU-hours and the cache, and queue nothing.

    Example:
        >>> folder = medkdu.submit("recipe.yaml", "runs/cluster", {"cluster.gpus": 4}, dry_run=True)
    """
    folder, reused = Path(out).expanduser(), existing("reuse", reuse)
    with open_recipe(recipe, overrides, None if dry_run else folder) as loaded:
        from medkdu.commands.cluster.submit import submit

        conclude(submit(loaded, folder, Path(cluster).expanduser() if cluster else None, reused, dry_run))
    return folder


def status(out: str | Path) -> dict[str, Any]:
    """Show what a submitted study's jobs have done, and return its `state` with each of its `tasks`.

    Args:
        out: The folder of a run or a sweep.

    Example:
        >>> is_done = medkdu.status("runs/first")["state"] == "done"
    """
    from medkdu.commands.cluster.status import as_text, status

    found = status(Path(out))
    conclude(as_text(found, Path(out)))
    return found


def diagnose(
    recipe: Recipe,
    out: str | Path,
    overrides: Overrides = None,
    *,
    priors: Sequence[str] = (),
    target: str | None = None,
    fold: int | None = None,
    scans: int = 200,
    views: int = 8,
) -> dict[str, Any]:
    """Judge priors and any trained encoder, and return what diagnosis.json holds.

    Args:
        recipe, out, overrides: As for `run`.
        priors: Others to rank, each a kind and then keys, as in "pca prior.dim=16".
        target: The one whose classes are used. By default, the first.
        fold: One fold. By default, each.
        scans: How many the encoder is judged on.
        views: How many each of them gets.

    Example:
        >>> diagnosis = medkdu.diagnose("recipe.yaml", "runs/steps", priors=["pca"], fold=0, views=2)
    """
    others = {text: overrides_of_prior(text) for text in priors}
    with open_recipe(recipe, overrides, Path(out)) as loaded:
        config = one_run(loaded)
        from medkdu.commands.diagnose import Options, diagnose
        from medkdu.runs.folder import RunFolder

        conclude(diagnose(config, Path(out), Options(others, target, fold, scans, views)))
    return read_json(RunFolder(Path(out).expanduser()).diagnosis)


def compare(runs: Paths, out: str | Path | None = None) -> str:
    """Return the table of paired tests between methods and seeds on the same folds, as text.

    Args:
        runs: Finished runs or sweeps. The first is the reference.
        out: A new folder for the figures as JSON, CSV, LaTeX and HTML.

    Example:
        >>> table = medkdu.compare(["runs/first", "runs/age"], out="comparison")
    """
    folders = existing("run", runs)
    from medkdu.commands.compare import compare

    return compare(folders, Path(out) if out else None)


def report(run: str | Path, out: str | Path) -> Path:
    """Write a run's report, figures, tables and methods anew, and return the page. It needs no data and no cache.

    Args:
        run: A finished run or validation.
        out: A new folder.

    Example:
        >>> page = medkdu.report("runs/first", "paper")
    """
    (folder,) = existing("run", run)
    from medkdu.commands.report import report

    return report(folder, Path(out))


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
    """Return a row for each new scan, with the model's predictions and a `flag`.

    Args:
        model: A finished run, its model/ folder, or a sweep over seeds, whose predictions are averaged.
        files: Scans, folders of a DICOM series, or tables of scans. Or a DataFrame with a path column.
        out: A new CSV file to write the rows to.
        keep: Roles such as id and site, or other columns, to carry along from the tables.
        skip_bad: Leave an unusable scan's row empty, and go on.
        adapt: The scans are one new site, whose features are harmonised first.
        trust_code: Import the model's network, if that is not one of medkdu's.

    Example:
        >>> table = medkdu.predict("runs/first", "new/participants.tsv", keep=["id", "site"])
    """
    (folder,) = existing("model", model)
    require_any_scan(files)
    from medkdu.inference.predict import predict

    path = Path(out) if out else None
    with as_files(files) as names:
        output = predict(folder, names, path, skip_bad=skip_bad, adapt=adapt, keep=keep, trust_code=trust_code)
    conclude(str(output))
    return output.table


def features(
    model: str | Path,
    files: Paths | pd.DataFrame,
    out: str | Path | None = None,
    *,
    keep: Sequence[str] = (),
    skip_bad: bool = False,
    harmonise: bool = False,
    harmonise_keep: Sequence[str] = (),
    trust_code: bool = False,
) -> pd.DataFrame:
    """Return a row for each new scan, with the encoder's features and a `flag`.

    Args:
        model: A finished run, a pretraining without targets, or the model/ folder of either.
        files, out, keep, skip_bad, trust_code: As for `predict`.
        harmonise: Take the sites' effects out of the features, by ComBat.
        harmonise_keep: Columns such as age and sex, whose effects it keeps.

    Example:
        >>> table = medkdu.features("encoders/first", "new/participants.tsv", keep=["id"])
    """
    (folder,) = existing("model", model)
    require_any_scan(files)
    from medkdu.inference.features import features

    path = Path(out) if out else None
    with as_files(files) as names:
        output = features(
            folder,
            names,
            path,
            skip_bad=skip_bad,
            keep=keep,
            harmonise=harmonise,
            harmonise_keep=harmonise_keep,
            trust_code=trust_code,
        )
    conclude(str(output))
    return output.table


def validate(
    model: str | Path,
    table: str | Path | pd.DataFrame,
    out: str | Path,
    overrides: Overrides = None,
    *,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a saved model on a new labelled cohort, write a report, and return what results.json holds.

    Args:
        model: A finished run, or its model/ folder.
        table: A file, or a DataFrame whose paths count from `data.root` or else the working folder.
        out: A new folder.
        overrides: `data.` keys, and those of `eval.` that say how labels are read.
        trust_code: As for `predict`.

    Example:
        >>> results = medkdu.validate("runs/first", "new/participants.tsv", "runs/validation")
    """
    with _model_and_table(model, table, overrides) as (folder, file):
        from medkdu.inference.validate import validate
        from medkdu.runs.folder import RunFolder

        validate(folder, file, Path(out), overrides or {}, trust_code)
    return read_json(RunFolder(Path(out).expanduser()).results)


def calibrate(
    model: str | Path,
    table: str | Path | pd.DataFrame,
    out: str | Path,
    overrides: Overrides = None,
    *,
    prevalence: float | Mapping[str, float] | None = None,
    trust_code: bool = False,
) -> Path:
    """Fit a saved model to one new site from a few labelled scans of it, and return the folder of the new model.

    Args:
        model, table, overrides, trust_code: As for `validate`.
        out: A new folder. Every command takes it as a model.
        prevalence: For two classes, the share of the second among the people whom the model will be used on. Give a
            dict by target where there are several. By default, its share in the table.

    Example:
        >>> north = medkdu.read_table("new/participants.tsv").query("site == 'north'")
        >>> model = medkdu.calibrate("runs/first", north, "models/north", {"data.root": "new"}, prevalence=0.2)
    """
    with _model_and_table(model, table, overrides) as (folder, file):
        from medkdu.inference.calibrate import calibrate

        conclude(calibrate(folder, file, Path(out), overrides or {}, prevalence, trust_code))
    return Path(out)


@contextmanager
def _model_and_table(
    model: str | Path, table: str | Path | pd.DataFrame, overrides: Overrides
) -> Iterator[tuple[Path, Path]]:
    (folder,) = existing("model", model)
    refuse_typos({}, overrides or {})
    with as_files(table, (overrides or {}).get("data.root", ".")) as names:
        (file,) = existing("data.table", names)
        yield folder, file


def explain(
    model: str | Path,
    files: Paths | pd.DataFrame,
    out: str | Path,
    *,
    target: str | None = None,
    method: str | None = None,
    trust_code: bool = False,
) -> Path:
    """Write maps of where each scan's scores come from, and return their folder.

    Args:
        model: A finished run, or its model/ folder.
        files, trust_code: As for `predict`.
        out: A new folder.
        target: One target. By default, all.
        method: "occlusion" or "gradcam". By default, both.

    Example:
        >>> medkdu.explain("runs/first", "new/scans/n000.nii.gz", "maps", target="age")
    """
    (folder,) = existing("model", model)
    require_any_scan(files)
    from medkdu.inference.explain import METHODS, explain

    with as_files(files) as names:
        conclude(explain(folder, names, Path(out), target, [method] if method else METHODS, trust_code=trust_code))
    return Path(out)


def export(model: str | Path, out: str | Path, *, trust_code: bool = False) -> Path:
    """Write the encoder's state dict, the model as ONNX and a model card, and return their folder.

    Args:
        model: A finished run, a pretraining without targets, or the model/ folder of either.
        out: A new folder.
        trust_code: As for `predict`.

    Example:
        >>> medkdu.export("runs/first", "exported")
    """
    (folder,) = existing("model", model)
    from medkdu.inference.export import export

    conclude(export(folder, Path(out), trust_code=trust_code))
    return Path(out)


def demo(modality: str = "mri", out: str | Path | None = None) -> dict[str, Any]:
    """Simulate a cohort, run a whole study on it, and return what results.json holds.

    Args:
        modality: "mri", "xray" or "natural".
        out: The run folder. By default, one in runs/.

    Example:
        >>> results = medkdu.demo("xray", "runs/demo-xray")
    """
    from medkdu.commands.demo import demo

    return read_json(demo(modality, out).results)


def bench(
    recipe: Recipe = "cifar10", overrides: Overrides = None, *, steps: int = 5, warmup: int = 2
) -> dict[str, Any]:
    """Time full training steps, on the recipe's images or else on noise, and return the figures.

    Args:
        recipe, overrides: As for `run`.
        steps: The steps to time.
        warmup: The steps to take before those.

    Example:
        >>> rate = medkdu.bench("recipe.yaml", steps=2)["views_per_second"]
    """
    with open_recipe(recipe, overrides, only_data=True) as loaded:
        config = one_run(loaded)
        from medkdu.commands.bench import bench
        from medkdu.training import distributed

        with distributed.process_group():
            return bench(config, steps, warmup)


def doctor(out: str | Path = "medkdu-doctor.json") -> dict[str, Any]:
    """Check that this machine trains correctly, time it, and return the findings.

    Args:
        out: A new JSON file for them.

    Example:
        >>> is_sound = medkdu.doctor("doctor.json")["passed"]
    """
    from medkdu.commands.doctor import doctor

    return doctor(Path(out).expanduser())
