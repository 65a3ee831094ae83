"""`medkdu demo`: writes simulated scans to disk, and runs an ordinary study on them."""

from pathlib import Path
from typing import NamedTuple

from medkdu.console import say
from medkdu.errors import InputError
from medkdu.files import atomic_folder
from medkdu.images.modalities import demo_writer
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.yaml_files import shipped
from medkdu.runs.folder import RunFolder
from medkdu.study.run import run_study


class Demo(NamedTuple):
    """A shipped recipe, where its cohorts lie in the folder that the simulator fills, and its further keys."""

    recipe: str
    roots: dict[str, str]
    overrides: dict[str, object]


DEMOS = {
    "mri": Demo(
        "demo",
        {"data.root": "study", "pretrain_data.root": "healthy"},
        {"eval.stack": True, "eval.label_shares": [0.15, 0.4], "eval.label_draws": 3},
    ),
    "xray": Demo("demo-xray", {"data.root": "."}, {}),
    "natural": Demo("demo-natural", {"data.root": "."}, {}),
}


def demo(modality: str, out: str | Path | None) -> RunFolder:
    """Run a modality's demo, or resume it."""
    if modality not in DEMOS:
        raise InputError(f'There is no demo of "{modality}". Choose from: {", ".join(DEMOS)}.')
    recipe, roots, overrides = DEMOS[modality]
    run = RunFolder(folder_of_demo(modality, out))
    cohorts = {key: run.simulated / place for key, place in roots.items()}
    config = load_recipe(shipped("configs")[recipe], cohorts | overrides)
    run.check(config)
    say("The demo's images, people and hospitals are all simulated.", style="bold")
    if not run.simulated.exists():
        with atomic_folder(run.simulated) as scratch:
            demo_writer(modality)(scratch)
    return run_study(config, run.path)


def folder_of_demo(modality: str, out: str | Path | None) -> Path:
    return Path(out or Path("runs", DEMOS[modality].recipe)).expanduser().resolve()
