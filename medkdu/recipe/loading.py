"""From a recipe and overrides to a `Config`, and back to YAML."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from medkdu import limits, upgrade
from medkdu.errors import InputError
from medkdu.files import safe_name
from medkdu.recipe.documents import Section, find_yaml, parse_yaml, read_yaml, shipped, validate
from medkdu.recipe.fields import as_list
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.training import PRIOR_SOURCES

_COHORTS = ("data", "pretrain_data")

# A YAML file, the name of a shipped recipe, or what such a file would hold.
Recipe = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    """One run of a sweep. `name` is its folder's."""

    name: str
    values: dict[str, str]
    config: Config


@dataclass(frozen=True)
class Sweep:
    points: list[Point]


def load_recipes(
    recipe: Recipe,
    overrides: Mapping[str, Any] | None = None,
    defaults_of_weights: Callable[[str], Mapping[str, Any]] | None = None,
) -> Config | Sweep:
    """Paths in a file count from that file, and other paths from the working directory.

    `defaults_of_weights` is called with `model.weights`, and returns values for dotted keys that the recipe leaves out.
    """
    if isinstance(recipe, Mapping):
        content = _with_parent(_anchor(_nest(recipe), Path()), Path(), seen=())
        recipe = "The recipe"
    else:
        content = _read(find_yaml(str(recipe), "configs"), seen=())
    changes = _anchor(_nest(overrides or {}), Path())
    source = f"{recipe} with its overrides" if overrides else str(recipe)

    def finish(content: dict[str, Any], source: str) -> Config:
        weights = _value(content, "model", "weights")
        if not (weights and defaults_of_weights):
            return _config(content, source)
        return _config_with_defaults(content, _nest(defaults_of_weights(str(weights))), source)

    # A key that the overrides fix is no longer swept, and `sweep=null` ends the sweep.
    fixed = dict(flatten(changes))
    axes = {key: x for key, x in content.pop("sweep", {}).items() if key not in fixed}
    axes = {} if "sweep" in (overrides or {}) and not changes["sweep"] else axes | changes.get("sweep", {})
    changes.pop("sweep", None)
    # The same holds for `select`.
    selected = {key: values for key, values in (content.pop("select", None) or {}).items() if key not in fixed}
    if changes.get("select", {}) is not None:
        selected |= changes.get("select", {})
        content["select"] = {key: values for key, values in selected.items() if values}
    changes.pop("select", None)
    if changes.get("pretrain_data", {}) is None:
        content.pop("pretrain_data", None)
    content, axes = _change(content, changes), {key: values for key, values in axes.items() if values}
    if not axes:
        return finish(content, source)
    if math.prod(map(len, axes.values())) > limits.SWEEP_RUNS:
        raise InputError(f"{source}: the sweep is past the limit of {limits.SWEEP_RUNS:,} runs. Split it.")
    points = []
    for chosen in product(*axes.values()):
        values = {key: text for key, (text, _) in zip(axes, chosen, strict=True)}
        name = ",".join(f"{key}={safe_name(text)}" for key, text in values.items())
        merged = reduce(_change, (change for _, change in chosen), content)
        points.append(Point(name, values, finish(merged, f"{source}, at {name}")))
    if len({point.name.casefold() for point in points}) < len(points):
        raise InputError(f"{source}: the sweep lists a value twice. Keep one.")
    return Sweep(points)


def _config_with_defaults(content: dict[str, Any], defaults: dict[str, Any], source: str) -> Config:
    """`defaults` are the keys that `model.weights` imply."""
    # Their options and stem belong to their own network, and not to another that the recipe names.
    if _value(content, "model", "encoder") not in (None, _value(defaults, "model", "encoder")):
        model = {key: value for key, value in defaults.get("model", {}).items() if key not in ("options", "stem")}
        defaults = defaults | {"model": model}
    try:
        return _config(_merge(defaults, content), source)
    except InputError as error:
        implied = dict(flatten(defaults)).keys() - dict(flatten(content)).keys()
        at_fault = sorted(key for key in implied if key in str(error))
        if not at_fault:
            raise
        raise InputError(
            f"{source}: model.weights={_value(content, 'model', 'weights')} are for another kind of image than this "
            f"recipe's, as their {', '.join(at_fault)} shows. Set modality, or give other weights."
        ) from error


def load_recipe(recipe: Recipe, overrides: Mapping[str, Any] | None = None) -> Config:
    return one_run(load_recipes(recipe, overrides))


def one_run(loaded: Config | Sweep) -> Config:
    if isinstance(loaded, Sweep):
        raise InputError("The recipe is a sweep, and this command takes one run. Add sweep=null.")
    return loaded


def flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _config(content: dict[str, Any], source: str) -> Config:
    content = {key: dict(value) if isinstance(value, dict) else value for key, value in content.items()}
    for section, field in Config.model_fields.items():
        if isinstance(field.default, Section) and content.get(section) is None:
            content[section] = {}  # a heading with nothing under it
    for section in _COHORTS:
        if isinstance(content.get(section), dict):
            _find_in_root(content[section])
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
    content = upgrade.recipe(_nest(read_yaml(path)))
    return _with_parent(_anchor(content, path.parent), path.parent, (*seen, path.resolve()))


def _with_parent(content: dict[str, Any], folder: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    parent = content.pop("extends", None)
    if parent is None:
        return content
    return _change(_read(find_yaml(str(parent), "configs", folder), seen), content)


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        value = dict(value) if isinstance(value, Mapping) else value
        if str(key).count(".") > limits.YAML_DEPTH:
            raise InputError(f"The key {str(key)[:40]}… is past the limit of {limits.YAML_DEPTH} levels. Correct it.")
        for part in reversed(str(key).split(".")):
            value = {part: value}
        nested = _merge(nested, value)
    return nested


def _change(base: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """As `_merge`, but another part or optimiser does not inherit what belongs to the one that it replaces."""
    kind = _value(change, "prior", "kind")
    if kind and isinstance(base.get("prior"), dict):
        kept = {key: value for key, value in base["prior"].items() if kind in PRIOR_SOURCES.get(key, [kind])}
        base = base | {"prior": kept}
    for section, key in (("prior", "kind"), ("model", "encoder")):
        if _value(change, section, key) not in (None, _value(base, section, key)):
            base = _without_options(base, section)
    if _value(change, "eval", "probe") not in (None, _value(base, "eval", "probe")):
        base = _without_options(base, "eval", "probe_options")
    if change.get("method") not in (None, base.get("method")):
        base = _without_options(base, "loss")
    # Plain SGD's momentum of 0 would become Adam's β₁.
    optimizer = _value(change, "train", "optimizer")
    plain_sgd = _value(base, "train", "optimizer") == "sgd" and _value(base, "train", "momentum") == "0"
    if plain_sgd and optimizer and str(optimizer).strip().lower() != "sgd":
        base = base | {"train": {key: value for key, value in base["train"].items() if key != "momentum"}}
    return _merge(base, change)


def _without_options(content: dict[str, Any], section: str, key: str = "options") -> dict[str, Any]:
    if not _value(content, section, key):
        return content
    return content | {section: content[section] | {key: {}}}


def _value(content: dict[str, Any], section: str, key: str) -> Any:
    """Of a recipe that is not validated yet, so its sections may be anything."""
    keys = content.get(section)
    return keys.get(key) if isinstance(keys, dict) else None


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
    places = [(content, "cache"), (content.get("prior"), "path"), (content.get("eval"), "atlas")]
    places.append((content.get("eval"), "features_table"))
    places += [(content.get(name), key) for name in _COHORTS for key in ("root", "sites", "table", "stack")]
    for cohort in filter(None, map(content.get, _COHORTS)):
        if isinstance(cohort, dict) and cohort.get("join"):
            cohort["join"] = [
                dict(join) if isinstance(join, dict) else {"table": join} for join in as_list(cohort["join"])
            ]
            places += [(join, "table") for join in cohort["join"]]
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
    weights = _value(content, "model", "weights")
    if isinstance(weights, str | Path):
        # What is no file or folder may be a hub's name.
        path = base / Path(weights).expanduser()
        content["model"]["weights"] = str(path.resolve() if path.exists() else weights)
    if "select" in content:
        content["select"] = _anchored_candidates(content["select"], base)
    if "sweep" in content:
        if not isinstance(content["sweep"], dict | None):
            raise InputError("sweep must list values under keys, as in sweep.seed=0,1,2.")
        content["sweep"] = {
            key: [
                ("null" if x is None else str(x), _anchor(_nest({key: None if x == "null" else x}), base))
                for x in as_list(values)
            ]
            for key, values in flatten(content["sweep"] or {})
        }
    return content


def _anchored_candidates(select: Any, base: Path) -> dict[str, list[Any]] | None:
    """Return the values under each dotted key of `select`."""
    if select is None:
        return None
    if not isinstance(select, dict):
        raise InputError("select must list values under keys, as in select.loss.share=0.1,0.25.")

    def anchored(key: str, value: Any) -> Any:
        nested = _anchor(_nest({key: None if value == "null" else value}), base)
        return reduce(getitem, key.split("."), nested)

    return {key: [anchored(key, value) for value in as_list(values)] for key, values in flatten(select)}


def candidates_of(config: Config) -> dict[str, Config]:
    """Return the recipe with each combination of the values under `select`, by a name that lists them."""
    recipe = config.model_dump(mode="json", exclude={"select": True, "eval": {"trial_epochs"}})
    candidates = {}
    for values in product(*config.select.values()) if config.select else ():
        changes = dict(zip(config.select, values, strict=True))
        name = ", ".join(f"{key}={_shown(value, config.select[key])}" for key, value in changes.items())
        if name in candidates:
            raise InputError(f"select lists a value twice, at {name}. Keep one.")
        candidates[name] = _config(_change(recipe, _nest(changes)), f"The candidate {name}")
    return candidates


def _shown(value: Any, among: Sequence[Any]) -> str:
    """Return a value for a candidate's name. It is shared, so a path loses the folders that all have."""
    paths = [each for each in among if isinstance(each, str) and Path(each).is_absolute()]
    if value not in paths:
        return _as_text(value)
    return Path(value).relative_to(os.path.commonpath([Path(path).parent for path in paths])).as_posix()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _find_in_root(section: dict[str, Any]) -> None:
    roots = [Path(section["root"])] if isinstance(section.get("root"), str) else []

    def located(key: str, value: Any) -> Any:
        if not isinstance(value, _Relative):
            return value
        options = [(base / value).absolute() for base in (*roots, value.base)]
        found = [path for path in options if path.exists()]
        if len(found) == 2 and not found[0].samefile(found[1]):
            raise InputError(f"{key} {value} could be {found[0]} or {found[1]}. Give the full path.")
        return (found or options)[0]

    for key in {"table", "stack"} & section.keys():
        section[key] = located(key, section[key])
    if section.get("join"):
        section["join"] = [{key: located("join", value) for key, value in join.items()} for join in section["join"]]
