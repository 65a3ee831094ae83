"""From a recipe and overrides to a `Config`, and back to YAML."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from medkdu.config.documents import Section, find_yaml, parse_yaml, read_yaml, shipped, validate
from medkdu.config.schema import Config
from medkdu.errors import InputError

_COHORTS = ("data", "pretrain_data")


def load_recipe(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Paths in a file count from that file, and paths in overrides from the working directory."""
    content = _read(find_yaml(str(recipe), "configs"), seen=())
    content = _merge(content, _anchor(_nest(overrides or {}), Path()))
    for section, field in Config.model_fields.items():
        if isinstance(field.default, Section) and content.get(section) is None:
            content[section] = {}  # a heading with nothing under it
    for section in _COHORTS:
        if isinstance(content.get(section), dict):
            _find_in_root(content[section])
    source = f"{recipe} with its overrides" if overrides else str(recipe)
    return validate(Config, content, source)


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words from a command line."""
    overrides: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not key or not equals:
            raise InputError(f'"{word}" is not of the form key=value, as in train.epochs=5.')
        if not text:
            raise InputError(f'"{word}" has no value. Give one, or write {key}=null to unset it.')
        structured = text.startswith(("[", "{", '"', "'")) or text == "null"
        overrides[key] = parse_yaml(text, key) if structured else text
    return overrides


def dump_recipe(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in seen:
        raise InputError(f"{path}: this recipe extends itself. Remove the loop.")
    content = _anchor(_nest(read_yaml(path)), path.parent)
    parent = content.pop("extends", None)
    if parent is None:
        return content
    return _merge(_read(find_yaml(str(parent), "configs", path.parent), (*seen, path.resolve())), content)


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        value = dict(value) if isinstance(value, Mapping) else value
        for part in reversed(str(key).split(".")):
            value = {part: value}
        nested = _merge(nested, value)
    return nested


def _merge(base: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in change.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict | None):
            value = _merge(base[key], value or {})
        merged[key] = value
    return merged


class _Relative(str):
    """A relative table or stack path, which may count from the cohort's root or from `base`."""

    base: Path


def _anchor(content: dict[str, Any], base: Path) -> dict[str, Any]:
    places = [(content, "cache"), (content.get("prior"), "path")]
    places += [(content.get(name), key) for name in _COHORTS for key in ("root", "sites", "table", "stack")]
    for section, key in places:
        if not isinstance(section, dict) or not isinstance(section.get(key), str | Path):
            continue
        text = str(section[key])
        if key in ("table", "stack"):
            section[key] = _Relative(Path(text).expanduser())
            section[key].base = base
        elif key != "sites" or (text not in shipped("sites") and (base / Path(text).expanduser()).is_file()):
            section[key] = str((base / Path(text).expanduser()).resolve())
        else:
            section[key] = text
    return content


def _find_in_root(section: dict[str, Any]) -> None:
    for key in ("table", "stack"):
        value = section.get(key)
        if not isinstance(value, _Relative):
            continue
        bases = [Path(section["root"])] if isinstance(section.get("root"), str) else []
        options = [(base / value).absolute() for base in (*bases, value.base)]
        found = [path for path in options if path.exists()]
        if len(found) == 2 and not found[0].samefile(found[1]):
            raise InputError(f"{key} {value} could be {found[0]} or {found[1]}. Give the full path.")
        section[key] = (found or options)[0]
