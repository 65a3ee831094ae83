"""Writes the guesses down as a commented recipe and site file, and tries them on the table."""

import json
from collections import Counter
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from medkdu.cohort.folds import make_design
from medkdu.cohort.hospitals import hospitals_of
from medkdu.cohort.labelled import load_cohort
from medkdu.cohort.targets import read_target
from medkdu.commands.init.guess_folder import Guess, guess_folder
from medkdu.completion import schema_file
from medkdu.data.sites import SiteFile
from medkdu.data.tables.spelling import site_key, usual_spellings
from medkdu.errors import InputError, Problem, ProblemsError, listing
from medkdu.files import require_new, write_text
from medkdu.recipe.loading import load_recipe

_RECIPE = "recipe.yaml"
_SITES = "sites.yaml"
# The shipped recipe that the written one points to, and the pixels that it gives a picture's side.
_GPU_RECIPES = {"mri": "bipolar", "xray": "chexpert", "natural": "imagenet100"}
_SIDES_FOR_A_CPU = {"xray": 96, "natural": 64}
_MOST_PROBLEMS = 3


def init(folder: Path, table: Path | None, out: Path) -> str:
    """Write recipe.yaml into `out`, and sites.yaml if the table has sites. Return what was found."""
    root = folder.expanduser().resolve()
    if out.resolve().is_relative_to(root):
        raise InputError(f"{out}: the recipe would be written into the data folder {root}. Choose an --out outside it.")
    for name in (_RECIPE, _SITES):
        require_new(out / name, folder=False)

    guess = guess_folder(root, table.resolve() if table else None)
    sites = sorted(usual_spellings(guess.sites, site_key).values())
    hospitals = hospitals_of(sites, SiteFile())
    sizes = Counter(hospitals.values())
    context = {
        "guess": guess,
        "schema": schema_file().as_uri(),
        "sites": sites,
        "alike": [site for site in sites if sizes[hospitals[site]] > 1],
        "gpu_recipe": _GPU_RECIPES[guess.modality],
        "side": _SIDES_FOR_A_CPU.get(guess.modality),
    }
    names = [_SITES, _RECIPE] if sites else [_RECIPE]
    texts = {out / name: _render(name, context) for name in names}
    for path, text in texts.items():
        write_text(path, text)

    lines = _found(guess, sites)
    doubts = [guess.archive.caveat] if guess.archive and guess.archive.caveat else []
    doubts += guess.doubts
    if not guess.cells.empty:
        doubts += _try_on_the_table(out / _RECIPE)
    if doubts:
        lines += ["To look into:", *(f"  - {doubt}" for doubt in dict.fromkeys(doubts))]
    return "\n".join([*lines, f"Read {listing(texts)}, then run: medkdu check {out / _RECIPE}"])


def _found(guess: Guess, sites: list[str]) -> list[str]:
    """Return a sentence on the data, and one on any columns that were guessed."""
    summary = f"Found {guess.modality} data"
    if guess.archive:
        summary += f" from {guess.archive.name}"
    if guess.has_heads:
        summary += " (heads with a skull, so the recipe extends t1-raw)"
    if sites:
        summary += f" at {len(sites)} site(s) ({listing(sites)})"
    guessed = [f'"{names[0]}" as the {role}' for role, names in guess.columns.items()]
    return [f"{summary}.", f"Took {listing(guessed)}."] if guessed else [f"{summary}."]


def _render(name: str, context: dict[str, object]) -> str:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quoted"] = _quoted
    environment.filters["flow"] = _flow
    template = (files("medkdu.commands.init") / f"{name}.j2").read_text("utf-8")
    return environment.from_string(template).render(context)


def _flow(value: object) -> str:
    """Return text, or lists and mappings of it, as YAML on one line."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_quoted(key)}: {_flow(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return _quoted(value)


def _quoted(value: object) -> str:
    """Return any text as a YAML string on one line. JSON's strings are YAML's too, once all that they hold prints."""
    characters = []
    for character in json.dumps(str(value), ensure_ascii=False):
        characters.append(character if character.isprintable() else f"\\U{ord(character):08x}")
    return "".join(characters)


def _try_on_the_table(recipe: Path) -> list[str]:
    """Return the warnings and problems that `check` would find in the table, without reading the scans."""
    messages: list[str] = []
    try:
        config = load_recipe(recipe, {})
        cohort = load_cohort("data", config)
        problems = list(cohort.faults)
        try:
            cohort = make_design(config, cohort)[0]
        except ProblemsError as error:
            problems += error.problems
        except InputError as error:
            problems.append(Problem("Design", str(error)))
        messages += cohort.warnings
        for target in config.eval.targets:
            try:
                read_target(target, config, cohort, messages)
            except ProblemsError as error:
                problems += error.problems
    except ProblemsError as error:
        problems = error.problems
    except InputError as error:
        return [*messages, str(error)]
    messages += [problem.text for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        messages.append(f"medkdu check lists {len(problems) - _MOST_PROBLEMS} more problem(s).")
    return messages
