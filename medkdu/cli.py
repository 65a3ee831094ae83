"""The command line. Each command declares its flags, and calls the function of its name in `medkdu.api`.

That module is imported only then, so that --help and completion are instant.
"""

import atexit
import gc
import io
import json
import os
import sys
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import medkdu
from medkdu import completion
from medkdu.console import concluding_on_stdout, exiting_on_errors, say
from medkdu.errors import InputError

if TYPE_CHECKING:
    from medkdu.study.stages import Step

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Recipe = Annotated[
    str,
    typer.Argument(
        help="A YAML file, or a shipped recipe such as bipolar or ixi-cpu.", autocompletion=completion.recipes
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Changes to it, such as data.root=scans.", autocompletion=completion.keys
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")]
Fold = Annotated[str | None, typer.Option(metavar="N", help="Train this fold only, or with `all` the final model.")]
Reuse = Annotated[
    list[Path] | None,
    typer.Option(metavar="RUN", help="Take from this run each stage whose inputs are the same. It can be repeated."),
]
Model = Annotated[Path, typer.Argument(help="A finished run, or its model/ folder.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Import the model's network, if that is not one of medkdu's.")
]
SkipBad = Annotated[bool, typer.Option("--skip-bad", help="Leave an unusable scan's row empty, and go on.")]
Keep = Annotated[
    str, typer.Option(metavar="COLUMNS", show_default=False, help="Carry these along from the tables, as in id,site.")
]
Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Scans, folders of a DICOM series, or tables of scans.")
]
TableKeys = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="How to read it, such as data.columns.site=hospital."),
]
NewFolder = Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")]


class MapMethod(StrEnum):
    occlusion = "occlusion"
    gradcam = "gradcam"


class Modality(StrEnum):
    mri = "mri"
    xray = "xray"
    natural = "natural"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"medkdu {version('medkdu')}")
        raise typer.Exit


@app.callback()
def _options(
    show: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show it.")] = False,
) -> None:
    """Pretrain image encoders with Kernel Decoupled Uniformity, and score them on unseen hospitals."""


@app.command()
def demo(
    modality: Annotated[Modality, typer.Argument(help="The kind of image.")] = Modality.mri,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. By default, one in runs/.")] = None,
) -> None:
    """Simulate a cohort and run a whole study on it."""
    from medkdu.commands.demo import folder_of_demo

    medkdu.demo(modality.value, out)
    print(_findings(folder_of_demo(modality.value, out)))


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="The folder with the scans.")],
    table: Annotated[Path | None, typer.Option(metavar="FILE", help="Its table, if that is not obvious.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where recipe.yaml and sites.yaml go.")] = Path(),
    minutes: Annotated[
        float | None,
        typer.Option(metavar="N", help="About how long the study is to take. By default 15, and with a GPU 720."),
    ] = None,
) -> None:
    """Measure a data folder and this machine, and write the recipe that suits them."""
    medkdu.init(folder, table=table, out=out, minutes=minutes)


@app.command()
def check(
    recipe: Recipe,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(metavar="HTML", help="Where the page of thumbnails goes.")] = None,
) -> None:
    """List every problem with the data and the design, without training."""
    medkdu.check(recipe, _parsed(overrides), out=out)


@app.command()
def prepare(
    recipe: Recipe,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the images, masks, table and overlays go.")],
    overrides: Overrides = None,
    part: Annotated[
        str | None, typer.Option(metavar="K/N", help="Prepare only this share of the scans, as one of N jobs.")
    ] = None,
) -> None:
    """Write brain scans as the recipe prepares them, with masks, a table and overlays. Run it again to resume."""
    medkdu.prepare(recipe, out, _parsed(overrides), part=part)


@app.command()
def submit(
    recipe: Recipe,
    out: Out,
    overrides: Overrides = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="YAML", help="The cluster's keys. By default, ~/.config/medkdu/cluster.yaml.")
    ] = None,
    reuse: Reuse = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the jobs and the cache, and queue nothing.")] = False,
) -> None:
    """Queue a study or a sweep on a Slurm cluster. Submit it again to do what is missing."""
    medkdu.submit(recipe, out, _parsed(overrides), cluster=cluster, reuse=reuse or (), dry_run=dry_run)


@app.command()
def status(out: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run or a sweep.")]) -> None:
    """Show which of a submitted study's jobs are done, running or failed, and why."""
    medkdu.status(out)


@app.command()
def diagnose(
    recipe: Recipe,
    out: Out,
    overrides: Overrides = None,
    prior: Annotated[
        list[str] | None,
        typer.Option(metavar="'KIND [KEY=VALUE]...'", help="Another prior to rank. It can be repeated."),
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first.")] = None,
    fold: Annotated[int | None, typer.Option(metavar="N", help="One fold. By default, each.")] = None,
    scans: Annotated[int, typer.Option(min=8, max=2000, help="Scans that the encoder is judged on.")] = 200,
    views: Annotated[int, typer.Option(min=2, max=64, help="Views of each.")] = 8,
) -> None:
    """Judge priors before training, and the encoder once the run folder has one."""
    medkdu.diagnose(
        recipe,
        out,
        _parsed(overrides),
        priors=prior or (),
        target=target,
        fold=fold,
        scans=scans,
        views=views,
    )


@app.command()
def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Finished runs or sweeps. The first is the reference.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder for HTML, CSV and LaTeX.")] = None,
) -> None:
    """Compare methods and seeds on the same folds, with paired tests."""
    print(medkdu.compare(runs, out))


@app.command()
def report(run: Annotated[Path, typer.Argument(help="A finished run or validation.")], out: NewFolder) -> None:
    """Write a finished run's report, figures, tables and methods anew. It trains nothing, and needs no data."""
    print(f"Report, with its figures, tables and methods.md beside it: {medkdu.report(run, out)}")


@app.command()
def predict(
    model: Model,
    files: Files,
    out: Annotated[Path, typer.Option(metavar="CSV", help="A new file for the predictions.")],
    skip_bad: SkipBad = False,
    adapt: Annotated[bool, typer.Option("--adapt", help="These scans are one new site: harmonise it first.")] = False,
    keep: Keep = "",
    trust_code: TrustCode = False,
) -> None:
    """Score new scans with a finished model."""
    medkdu.predict(model, files, out, keep=_columns(keep), skip_bad=skip_bad, adapt=adapt, trust_code=trust_code)


@app.command()
def features(
    model: Annotated[Path, typer.Argument(help="A finished run, a pretraining without targets, or its model/ folder.")],
    files: Files,
    out: Annotated[Path, typer.Option(metavar="CSV", help="A new file for the features.")],
    skip_bad: SkipBad = False,
    keep: Keep = "",
    harmonise: Annotated[bool, typer.Option("--harmonise", help="Take the sites' effects out, by ComBat.")] = False,
    harmonise_keep: Annotated[
        str, typer.Option(metavar="COLUMNS", show_default=False, help="Keep the effects of these, as in age,sex.")
    ] = "",
    trust_code: TrustCode = False,
) -> None:
    """Write the encoder's features of new scans as a table."""
    medkdu.features(
        model,
        files,
        out,
        keep=_columns(keep),
        skip_bad=skip_bad,
        harmonise=harmonise,
        harmonise_keep=_columns(harmonise_keep),
        trust_code=trust_code,
    )


@app.command()
def validate(
    model: Model,
    table: Annotated[Path, typer.Argument(help="The new cohort's table, with the model's targets.")],
    out: NewFolder,
    overrides: TableKeys = None,
    trust_code: TrustCode = False,
) -> None:
    """Score a finished model on a new labelled cohort, with intervals, calibration and a report."""
    results = medkdu.validate(model, table, out, _parsed(overrides), trust_code=trust_code)
    alerts = [alert["text"] for alert in results["alerts"]]  # they follow the scores
    for warning in results["warnings"]:
        if warning not in alerts:
            say(f"Warning: {warning}", style="yellow")
    print(_findings(out.expanduser().resolve()))


@app.command()
def calibrate(
    model: Model,
    table: Annotated[Path, typer.Argument(help="A few scans of the new site, with the model's targets.")],
    out: NewFolder,
    overrides: TableKeys = None,
    prevalence: Annotated[
        list[str] | None,
        typer.Option(metavar="[TARGET=]SHARE", help="How common the second class is there. It can be repeated."),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Fit a finished model to one new site, from a few labelled scans of it."""
    medkdu.calibrate(model, table, out, _parsed(overrides), prevalence=_prevalence(prevalence), trust_code=trust_code)


@app.command()
def explain(
    model: Model,
    files: Files,
    out: NewFolder,
    target: Annotated[str | None, typer.Option(metavar="NAME", help="One target. By default, all.")] = None,
    method: Annotated[MapMethod | None, typer.Option(help="One kind of map. By default, both.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Write maps of where each scan's scores come from."""
    medkdu.explain(model, files, out, target=target, method=method.value if method else None, trust_code=trust_code)


@app.command()
def export(model: Model, out: NewFolder, trust_code: TrustCode = False) -> None:
    """Write the encoder for plain MONAI or torchvision, the model as ONNX, and a model card."""
    medkdu.export(model, out, trust_code=trust_code)


@app.command()
def bench(
    recipe: Recipe = "cifar10",
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time.")] = 5,
    warmup: Annotated[int, typer.Option(min=0, help="Steps before those.")] = 2,
    out: Annotated[Path | None, typer.Option(metavar="JSON", help="A new file for the figures.")] = None,
) -> None:
    """Time full training steps, on the recipe's images or else on noise, and print the figures as JSON."""
    from medkdu.files import FORMAT, require_new, write_json

    if out:
        require_new(out, folder=False)
    found = medkdu.bench(recipe, _parsed(overrides), steps=steps, warmup=warmup)
    if _is_main_process():
        print(json.dumps({"format": FORMAT, **found}, indent=1))
        if out:
            write_json(out, found)


@app.command()
def doctor(
    out: Annotated[Path, typer.Option(metavar="JSON", help="A new file for the findings.")] = Path(
        "medkdu-doctor.json"
    ),
) -> None:
    """Check that this machine trains correctly, and time it. It needs no data."""
    passed = medkdu.doctor(out)["passed"]
    print(f"{'No check' if passed else 'A check'} failed. To get help, send this file: {out}")
    raise typer.Exit(0 if passed else 1)


def _add_step(name: str, stop_after: "Step", summary: str, hidden: bool = False) -> None:
    @app.command(name, help=summary, hidden=hidden)
    def step(recipe: Recipe, out: Out, overrides: Overrides = None, fold: Fold = None, reuse: Reuse = None) -> None:
        from medkdu.api import run_until

        run_until(stop_after, recipe, out, _parsed(overrides), reuse or (), fold)
        if _is_main_process():
            print(_outcome(out, stop_after, fold))


_add_step("run", "evaluate", "Run a whole study. Run it again to resume.")
_add_step("prior", "prior", "Go as far as fitting the prior.")
_add_step("pretrain", "pretrain", "Go as far as pretraining. With eval.targets=null, save one encoder to reuse.")
_add_step("embed", "embed", "Go as far as embedding the cohort.")
_add_step("evaluate", "evaluate", "The same as run.", hidden=True)


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from medkdu.recipe.loading import parse_overrides

    return parse_overrides(overrides or [])


def _columns(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _prevalence(words: list[str] | None) -> float | dict[str, float] | None:
    shares = {}
    for word in words or ():
        target, _, share = word.rpartition("=")
        try:
            shares[target] = float(share)
        except ValueError:
            raise InputError(f"--prevalence {word}: give a share, as in 0.05 or diagnosis=0.05.") from None
    if list(shares) == [""]:  # one share, without a target's name
        return shares[""]
    return shares or None


def _is_main_process() -> bool:
    """Read this from torchrun's variables, since the process group has ended when a command's function returns."""
    return int(os.environ.get("WORLD_SIZE", 1)) < 2 or os.environ.get("RANK", "0") == "0"


def _outcome(out: Path, stop_after: "Step", fold: str | None) -> str:
    """Return what to say when a study has run as far as it was asked to."""
    from medkdu.reports.findings import sweep_summary
    from medkdu.runs.folder import RunFolder
    from medkdu.runs.sweeps import read_summary

    folder = out.expanduser().resolve()
    run = RunFolder(folder)
    if sweep := read_summary(folder):
        return f"{sweep_summary(sweep)}\n\nEvery run and score: {out}"
    if fold is not None:
        return f"Fold {fold} is done. When all are, run this without --fold."
    if run.is_complete and not run.stored_config().eval.targets:
        return f"The encoder is in {run.model}. Give it to a study as model.weights, or to medkdu features."
    if stop_after == "evaluate":
        return _findings(folder)
    return f"Done as far as {stop_after}: {folder}"


def _findings(folder: Path) -> str:
    from medkdu.files import read_json
    from medkdu.reports.answers import summary
    from medkdu.reports.findings import counted, data_warnings
    from medkdu.runs.folder import RunFolder

    run = RunFolder(folder)
    results = run.read_results()
    what, where = ("Report", run.report) if run.report.exists() else ("Scores", run.results)
    about_the_model = run.model / "model.json"
    saved = read_json(about_the_model).get("model") if about_the_model.exists() else None
    if warnings := data_warnings(results):
        what += f", with {counted(len(warnings), 'warning')}"
    return f"{summary(results, saved)}\n\n{what}: {where}"


def main() -> None:
    """Run the command that the program was called with."""
    atexit.register(gc.freeze)  # or Python would spend a second on torch's objects as it ends
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a batch job's log may be ASCII
    with exiting_on_errors(), concluding_on_stdout():
        app(prog_name="medkdu")
