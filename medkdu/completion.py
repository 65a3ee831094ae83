"""What a shell offers after Tab. It reads the shipped JSON Schema, since importing the recipe's code takes seconds."""

import json
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any


def schema_file() -> Path:
    return Path(str(files("medkdu.configs") / "recipe.schema.json"))


def recipes(incomplete: str) -> list[str]:
    """Return the shipped recipes and the YAML files of the working folder. For any other path, the shell takes over."""
    shipped = [path.stem for path in schema_file().parent.glob("*.yaml")]
    own = [path.name for path in Path().glob("*.y*ml")]
    return sorted(name for name in (*shipped, *own) if name.startswith(incomplete))


def keys(incomplete: str) -> list[str]:
    schema = json.loads(schema_file().read_text("utf-8"))
    return [f"{key}=" for key in _dotted(schema) if key.startswith(incomplete) and key not in ("extends", "format")]


def _dotted(section: dict[str, Any]) -> Iterator[str]:
    for name, entry in section["properties"].items():
        if "properties" in entry:
            yield from (f"{name}.{key}" for key in _dotted(entry))
        else:
            yield name
