"""Finds and reads the YAML of recipes and site files, without YAML's guesses.

Plain YAML turns the site NO into false and 010 into 8, and lets a repeated key win. Here every
scalar but null stays text, and the schema alone decides what is a number.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from medkdu import limits
from medkdu.errors import InputError, did_you_mean, listing
from medkdu.files import read_text


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f'the key "{key.value}" is given twice'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


@dataclass
class _OpenCollection:
    """A list or mapping that is being parsed. `levels_inside` is how deep its contents nest so far."""

    anchor: str | None
    values_before: int
    levels_inside: int = 0

    def holds(self, levels: int) -> None:
        self.levels_inside = max(self.levels_inside, levels)


def _check_size(text: str, source: str) -> None:
    """Refuse YAML that is too large or deep before it is built. A few aliases can stand for billions of values."""
    values = 0
    stack = [_OpenCollection(None, 0)]  # the document, and the collections that are open in it
    anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's values and levels
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_OpenCollection(event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            levels = closed.levels_inside + 1
            anchored[closed.anchor] = values - closed.values_before, levels
            stack[-1].holds(levels)
        elif isinstance(event, yaml.AliasEvent):
            repeated_values, levels = anchored.get(event.anchor, (0, 0))
            if any(collection.anchor == event.anchor for collection in stack):
                levels = limits.YAML_DEPTH + 1  # it holds itself, without end
            values += repeated_values
            stack[-1].holds(levels)
        values += 1
        depth = len(stack) - 1 + stack[-1].levels_inside
        if depth > limits.YAML_DEPTH or values > limits.YAML_VALUES:
            raise InputError(
                f"{source}: past the limit of {limits.YAML_DEPTH} levels or {limits.YAML_VALUES:,} values, with its "
                "aliases written out. Simplify it."
            )


def parse_yaml(text: str, source: str) -> Any:
    text = text.replace(":\xa0", ": ")  # as in text copied from a web page
    try:
        _check_size(text, source)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: {error.problem}. Correct the YAML: indent with spaces, give each key once, "
            "and quote text that holds a colon or starts with *."
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{source}: this is not YAML ({error}). Check the path.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    content = parse_yaml(read_text(path, limits.YAML_BYTES), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form `key: value`. Check the path.")
    return content


def shipped(folder: str) -> dict[str, Path]:
    """Return the YAML files in `configs` or `sites`, by name."""
    home = Path(str(files(f"medkdu.{folder}") / "__init__.py")).parent
    return {path.stem: path for path in sorted(home.glob("*.yaml"))}


def find_yaml(name: str, folder: str, beside: Path = Path()) -> Path:
    """Return the file for a path, or for the name of one that ships in `folder`."""
    known = shipped(folder)
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    bare = name.removeprefix(f"{folder}/").removesuffix(".yaml")
    if bare in known:
        return known[bare]
    raise InputError(
        f"{name}: no such file, and none of that name in {folder}/ ({listing(known, 30)})." + did_you_mean(name, known)
    )
