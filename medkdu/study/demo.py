"""The demo: simulated scans on disk, then the ordinary path."""

from pathlib import Path

from medkdu.config.documents import shipped
from medkdu.config.recipes import load_recipe
from medkdu.console import say
from medkdu.mri.simulate import write_demo
from medkdu.study.api import advance
from medkdu.study.folder import RunFolder


def demo(out: Path) -> RunFolder:
    folder = RunFolder(out.expanduser().resolve())
    roots = {"data.root": folder.simulated / "study", "pretrain_data.root": folder.simulated / "healthy"}
    config = load_recipe(shipped("configs")["demo"], roots)
    folder.check(config)
    say("The demo's scans, people and hospitals are all simulated.", style="bold")
    if not folder.simulated.exists():
        write_demo(folder.simulated)
    return advance(config, folder.path, "evaluate")
