"""From a recipe and its overrides to a `Config`, or to one for each run of a sweep.

The keys are first merged as plain dicts, into a `Draft` of each run. Only a whole draft is validated.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from medkdu import limits, upgrade
from medkdu.errors import InputError
from medkdu.files import safe_name
from medkdu.plugins import is_own
from medkdu.recipe.fields import Section, as_list, validate
from medkdu.recipe.schema import Config, flatten
from medkdu.recipe.training_keys import PRIOR_SOURCES
from medkdu.recipe.yaml_files import find_yaml, parse_yaml, read_yaml, shipped

_COHORTS = ("data", "pretrain_data")
# The keys of `model` that read a network's inner maps, which medkdu knows only of its own networks.
_OF_INNER_MAPS = ("layers", "grid", "head_layer", "head_grid")

# A YAML file, the name of a shipped recipe, or what such a file would hold.
Recipe = str | Path | Mapping[str, Any]
# Nested keys that are not validated yet, so any value may be anything.
Content = dict[str, Any]


@dataclass(frozen=True)
class Point:
    """One run of a sweep. `name` is its folder's."""

    name: str
    values: dict[str, str]
    config: Config


@dataclass(frozen=True)
class Sweep:
    points: list[Point]


class Draft(NamedTuple):
    """The keys of one run. `source` is what a message calls them, and `swept` holds its values in a sweep."""

    content: Content
    source: str
    swept: dict[str, str]


def load_recipes(
    recipe: Recipe,
    overrides: Mapping[str, Any] | None = None,
    defaults_of_weights: Callable[[str], Mapping[str, Any]] | None = None,
) -> Config | Sweep:
    """Return the run or the sweep that a recipe describes.

    `defaults_of_weights` is called with `model.weights`, and returns values for dotted keys that the recipe leaves out.
    """
    points = []
    for content, source, swept in read_drafts(recipe, overrides):
        weights = value_at(content, "model", "weights")
        if weights and defaults_of_weights:
            config = _with_defaults_of_weights(content, _nest(defaults_of_weights(str(weights))), source)
        else:
            config = validate(Config, content, source)
        points.append(Point(_name_of_point(swept), swept, config))
    return Sweep(points) if points[0].values else points[0].config


def load_recipe(recipe: Recipe, overrides: Mapping[str, Any] | None = None) -> Config:
    """Return the one run that a recipe describes."""
    return one_run(load_recipes(recipe, overrides))


def one_run(loaded: Config | Sweep) -> Config:
    if isinstance(loaded, Sweep):
        raise InputError("The recipe is a sweep, and this command takes one run. Add sweep=null.")
    return loaded


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """Return the values of a command line's `key=value` words, by dotted key."""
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
    """Return a run's config.yaml. The report shows it, so it has no account or set-up of a cluster."""
    return yaml.safe_dump(config.model_dump(mode="json", exclude={"cluster"}), sort_keys=False, allow_unicode=True)


def candidates_of(config: Config) -> dict[str, Config]:
    """Return the recipe with each combination of the values under `select`, by a name that lists them."""
    recipe = config.model_dump(mode="json", exclude={"select": True, "eval": {"trial_epochs"}})
    candidates = {}
    for values in product(*config.select.values()) if config.select else ():
        changes = dict(zip(config.select, values, strict=True))
        name = ", ".join(f"{key}={_shown(value, config.select[key])}" for key, value in changes.items())
        if name in candidates:
            raise InputError(f"select lists a value twice, at {name}. Keep one.")
        candidates[name] = validate(Config, _override(recipe, _nest(changes)), f"The candidate {name}")
    return candidates


def _shown(value: Any, among: Sequence[Any]) -> str:
    """Return a value for a candidate's name. It is shared, so a path loses the folders that all have."""
    paths = [each for each in among if isinstance(each, str) and Path(each).is_absolute()]
    if value in paths:
        return Path(value).relative_to(os.path.commonpath([Path(path).parent for path in paths])).as_posix()
    return value if isinstance(value, str) else json.dumps(value)


def _with_defaults_of_weights(content: Content, defaults: Content, source: str) -> Config:
    """Validate a run whose `model.weights` imply these defaults."""
    # Their options and stem belong to their own network, and not to another that the recipe names.
    if value_at(content, "model", "encoder") not in (None, value_at(defaults, "model", "encoder")):
        model = {key: value for key, value in defaults.get("model", {}).items() if key not in ("options", "stem")}
        defaults = defaults | {"model": model}
    try:
        return validate(Config, _merge(defaults, content), source)
    except InputError as error:
        implied = dict(flatten(defaults)).keys() - dict(flatten(content)).keys()
        at_fault = sorted(key for key in implied if key in str(error))
        if not at_fault:
            raise
        raise InputError(
            f"{source}: model.weights={value_at(content, 'model', 'weights')} are for another kind of image than this "
            f"recipe's, as their {', '.join(at_fault)} shows. Set modality, or give other weights."
        ) from error


def read_drafts(recipe: Recipe, overrides: Mapping[str, Any] | None) -> list[Draft]:
    """Merge a recipe with those that it extends and with its overrides, and return each run that this gives.

    Paths in a file count from that file, and other paths from the working directory.
    """
    if isinstance(recipe, Mapping):
        source = "The recipe"
        content = _with_parent(_anchor(_nest(recipe), Path()), Path(), seen=())
    else:
        source = str(recipe)
        content = _read(find_yaml(source, "configs"), seen=())
    if overrides:
        source += " with its overrides"

    changes = _anchor(_nest(overrides or {}), Path())
    axes = _take_lists("sweep", content, changes)
    selected = _take_lists("select", content, changes)
    if changes.get("pretrain_data", {}) is None:
        content.pop("pretrain_data", None)
    content = _override(content, changes) | {"select": selected}
    if not axes:
        return [Draft(_completed(content), source, {})]

    if math.prod(map(len, axes.values())) > limits.SWEEP_RUNS:
        raise InputError(f"{source}: the sweep is past the limit of {limits.SWEEP_RUNS:,} runs. Split it.")
    drafts = []
    for chosen in product(*axes.values()):
        swept = {key: text for key, (text, _) in zip(axes, chosen, strict=True)}
        merged = reduce(_override, (change for _, change in chosen), content)
        drafts.append(Draft(_completed(merged), f"{source}, at {_name_of_point(swept)}", swept))
    if len({_name_of_point(draft.swept).casefold() for draft in drafts}) < len(drafts):
        raise InputError(f"{source}: the sweep lists a value twice. Keep one.")
    return drafts


def _read(path: Path, seen: tuple[Path, ...]) -> Content:
    if path.resolve() in seen:
        raise InputError(f"{path}: this recipe extends itself. Remove the loop.")
    content = upgrade.recipe(_nest(read_yaml(path)))
    return _with_parent(_anchor(content, path.parent), path.parent, (*seen, path.resolve()))


def _with_parent(content: Content, folder: Path, seen: tuple[Path, ...]) -> Content:
    parent = content.pop("extends", None)
    if parent is None:
        return content
    return _override(_read(find_yaml(str(parent), "configs", folder), seen), content)


def _take_lists(heading: str, content: Content, changes: Content) -> dict[str, list[Any]]:
    """Take `sweep` or `select` out of a recipe and its overrides, and return the values under each dotted key.

    A key that the overrides fix is no longer varied, and `sweep=null` or `select=null` ends it for all.
    """
    in_recipe = content.pop(heading, None) or {}
    is_ended = heading in changes and not changes[heading]
    in_overrides = changes.pop(heading, {})
    if is_ended:
        return {}
    fixed = dict(flatten(changes))
    lists = {key: values for key, values in in_recipe.items() if key not in fixed} | in_overrides
    return {key: values for key, values in lists.items() if values}


def _name_of_point(swept: dict[str, str]) -> str:
    return ",".join(f"{key}={safe_name(text)}" for key, text in swept.items())


def value_at(content: Content, section: str, key: str) -> Any:
    """Return a key of a section, or None if either is not there."""
    keys = content.get(section)
    return keys.get(key) if isinstance(keys, dict) else None


def _nest(flat: Mapping[str, Any]) -> Content:
    """Turn dotted keys into nested ones."""
    nested: Content = {}
    for key, value in flat.items():
        value = dict(value) if isinstance(value, Mapping) else value
        if str(key).count(".") > limits.YAML_DEPTH:
            raise InputError(f"The key {str(key)[:40]}… is past the limit of {limits.YAML_DEPTH} levels. Correct it.")
        for part in reversed(str(key).split(".")):
            value = {part: value}
        nested = _merge(nested, value)
    return nested


def _merge(base: Content, change: Content) -> Content:
    merged = dict(base)
    for key, value in change.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict | None):
            value = _merge(base[key], value or {})
        merged[key] = value
    return merged


def _override(base: Content, change: Content) -> Content:
    """Merge, but let no other part or optimiser inherit what belongs to the one that it replaces."""
    kind = value_at(change, "prior", "kind")
    if kind and isinstance(base.get("prior"), dict):
        kept = {key: value for key, value in base["prior"].items() if kind in PRIOR_SOURCES.get(key, [kind])}
        base = base | {"prior": kept}
    for section, key in (("prior", "kind"), ("model", "encoder")):
        if value_at(change, section, key) not in (None, value_at(base, section, key)):
            base = _without_options(base, section)
    if _names_a_foreign_network(change) and isinstance(base.get("model"), dict):
        base = base | {"model": {key: value for key, value in base["model"].items() if key not in _OF_INNER_MAPS}}
    if value_at(change, "eval", "probe") not in (None, value_at(base, "eval", "probe")):
        base = _without_options(base, "eval", "probe_options")
    if change.get("method") not in (None, base.get("method")):
        base = _without_options(base, "loss")
    # Plain SGD's momentum of 0 would become Adam's β₁.
    optimizer = value_at(change, "train", "optimizer")
    plain_sgd = value_at(base, "train", "optimizer") == "sgd" and value_at(base, "train", "momentum") == "0"
    if plain_sgd and optimizer and str(optimizer).strip().lower() != "sgd":
        base = base | {"train": {key: value for key, value in base["train"].items() if key != "momentum"}}
    return _merge(base, change)


def _names_a_foreign_network(change: Content) -> bool:
    name = value_at(change, "model", "encoder")
    return isinstance(name, str) and ("/" in name or is_own(name))


def _without_options(content: Content, section: str, key: str = "options") -> Content:
    if not value_at(content, section, key):
        return content
    return content | {section: content[section] | {key: {}}}


class _Relative(str):
    """A relative table or stack path, which may count from the cohort's root or from `base`."""

    base: Path


def _anchor(content: Content, base: Path) -> Content:
    """Make the paths among these keys count from the folder `base`, also those under `select` and `sweep`."""
    places = [(content, "cache"), (content.get("prior"), "path")]
    places += [(content.get("eval"), key) for key in ("atlas", "features_table")]
    for cohort in map(content.get, _COHORTS):
        places += [(cohort, key) for key in ("root", "sites", "table", "stack")]
        if isinstance(cohort, dict) and cohort.get("join"):
            cohort["join"] = [
                dict(join) if isinstance(join, dict) else {"table": join} for join in as_list(cohort["join"])
            ]
            places += [(join, "table") for join in cohort["join"]]
    places.append((content.get("model"), "weights"))
    for section, key in places:
        if isinstance(section, dict) and isinstance(section.get(key), str | Path):
            section[key] = _anchored_path(key, str(section[key]), base)

    for heading, example in (("select", "select.loss.share=0.1,0.25"), ("sweep", "sweep.seed=0,1,2")):
        if not isinstance(content.get(heading), dict | None):
            raise InputError(f"{heading} must list values under keys, as in {example}.")

    def change(key: str, value: Any) -> Content:
        return _anchor(_nest({key: None if value == "null" else value}), base)

    if content.get("select"):
        content["select"] = {
            key: [reduce(getitem, key.split("."), change(key, value)) for value in as_list(values)]
            for key, values in flatten(content["select"])
        }
    if content.get("sweep"):  # each value as it was written, which names its run, and the change that it makes
        content["sweep"] = {
            key: [("null" if value is None else str(value), change(key, value)) for value in as_list(values)]
            for key, values in flatten(content["sweep"])
        }
    return content


def _anchored_path(key: str, text: str, base: Path) -> str:
    if key in ("table", "stack"):  # the root is not known until all keys are merged
        relative = _Relative(Path(text).expanduser())
        relative.base = base
        return relative
    path = base / Path(text).expanduser()
    is_a_shipped_name = key == "sites" and (text in shipped("sites") or not path.is_file())
    may_be_a_hubs_name = key == "weights" and not path.exists()
    return text if is_a_shipped_name or may_be_a_hubs_name else str(path.resolve())


def _completed(content: Content) -> Content:
    """Return a run's merged keys with every section there, and with its tables found."""
    content = dict(content)
    for section, field in Config.model_fields.items():
        if isinstance(field.default, Section) and content.get(section) is None:
            content[section] = {}  # a heading with nothing under it
    for section in _COHORTS:
        if isinstance(content[section], dict):
            content[section] = _with_tables_found(content[section])
    return content


def _with_tables_found(cohort: Content) -> Content:
    """Look for each relative table or stack in the cohort's root, and beside the file that names it."""
    roots = [Path(cohort["root"])] if isinstance(cohort.get("root"), str) else []

    def located(key: str, value: Any) -> Any:
        if not isinstance(value, _Relative):
            return value
        options = [(base / value).absolute() for base in (*roots, value.base)]
        found = [path for path in options if path.exists()]
        if len(found) == 2 and not found[0].samefile(found[1]):
            raise InputError(f"{key} {value} could be {found[0]} or {found[1]}. Give the full path.")
        return (found or options)[0]

    cohort = {key: located(key, value) for key, value in cohort.items()}
    if cohort.get("join"):
        cohort["join"] = [{key: located("join", value) for key, value in join.items()} for join in cohort["join"]]
    return cohort
