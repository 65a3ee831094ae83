"""The demo: simulated scans on disk, then the ordinary path."""

from pathlib import Path

from medkdu.console import say
from medkdu.errors import InputError
from medkdu.files import atomic_folder
from medkdu.images.modalities import demo_writer
from medkdu.recipe.documents import shipped
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.traits import TRAITS
from medkdu.runs.folder import RunFolder
from medkdu.study.run import run_study


def demo(modality: str, out: Path | None) -> RunFolder:
    demos = [name for name, traits in TRAITS.items() if traits.demo_recipe]
    if modality not in demos:
        raise InputError(f'There is no demo of "{modality}". Choose from: {", ".join(demos)}.')
    traits = TRAITS[modality]
    name = traits.demo_recipe
    folder = RunFolder((out or Path("runs", name)).expanduser().resolve())
    roots: dict[str, object] = {key: folder.simulated / place for key, place in traits.demo_roots.items()}
    config = load_recipe(shipped("configs")[name], roots | traits.demo_keys)
    folder.check(config)
    say("The demo's images, people and hospitals are all simulated.", style="bold")
    if not folder.simulated.exists():
        with atomic_folder(folder.simulated) as scratch:
            demo_writer(modality)(scratch)
    return run_study(config, folder.path)
