"""Reads YAML without its guesses, and validates it with errors in the user's terms.

Plain YAML turns the site NO into false and 010 into 8, and lets a repeated key win. Here every
scalar but null stays text, and the schema alone decides what is a number.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from medkdu import limits
from medkdu.errors import InputError, did_you_mean, listing, refuse
from medkdu.files import read_text


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _keywords_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        word = value.strip().lower()
        return word if word in _keywords(annotation) else value


def _keywords(annotation: Any) -> list[Any]:
    """Return the values of a `Literal`, which may be one member of a union."""
    literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
    return [word for literal in literals for word in get_args(literal)]


S = TypeVar("S", bound=Section)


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
    """Count from the parser's events, since a few nested aliases can stand for billions of values."""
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
    """The YAML files in `configs` or `sites`, by name."""
    home = Path(str(files(f"medkdu.{folder}") / "__init__.py")).parent
    return {path.stem: path for path in sorted(home.glob("*.yaml"))}


def find_yaml(name: str, folder: str, beside: Path = Path()) -> Path:
    """A path to a YAML file, or the name of one that ships in `folder`."""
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


def validate(schema: type[S], content: dict[str, Any], source: str) -> S:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        refuse([f"{source}: {_explain(schema, problem)}" for problem in error.errors()])
        raise


def _explain(schema: type[BaseModel], problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        known = list(_section_at(schema, problem["loc"][:-1]).model_fields)
        hint = did_you_mean(str(problem["loc"][-1]), known)
        return f'unknown key "{key}".{hint} The keys there are: {listing(known, 30)}.'
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "value_error":
        error = problem["ctx"]["error"]
        return f"{key}: {error}" if key else str(error)
    wanted = "Input should be `key: value` lines" if problem["type"] == "model_type" else problem["msg"]
    given = "empty" if problem["input"] is None else repr(problem["input"])
    return f"{key} is {given}. {wanted.replace('Input', 'It', 1)}."


def _section_at(schema: type[BaseModel], location: tuple[Any, ...]) -> type[BaseModel]:
    """Return the section that a path of keys leads to. Positions in lists are passed over."""
    for key in location:
        if key in schema.model_fields:
            schema = _section_in(schema.model_fields[key].annotation) or schema
    return schema


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return `Target` for `Target`, and also for `tuple[Target, ...]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        section = _section_in(argument)
        if section:
            return section
    return None
