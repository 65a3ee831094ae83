"""Puts the files that the manual links to outside docs/ on its site, so that one link works in both places."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
FOLDERS = ("configs", "sites", "examples")


def on_files(files: Files, config: Any) -> Files:
    for path in (path for folder in FOLDERS for path in (ROOT / folder).glob("[!_]*.*")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(rf"\]\(((?:\.\./)*)\.\./({'|'.join(FOLDERS)})/", r"](\1\2/", markdown)
