"""Writes the guesses and choices down, as a commented recipe and a site file."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from medkdu.cohort.hospitals import hospitals_of
from medkdu.commands.init.guess_folder import Guess
from medkdu.commands.init.measurement_tables import MeasurementTable
from medkdu.commands.init.rules import Choice
from medkdu.completion import schema_file
from medkdu.data.sites import Exclusion, SiteFile
from medkdu.data.tables.spelling import site_key, usual_spellings
from medkdu.files import write_text
from medkdu.recipe.loading import one_run
from medkdu.recipe.schema import Config
from medkdu.study.recipes import load_study

RECIPE = "recipe.yaml"
SITES = "sites.yaml"


@dataclass(frozen=True)
class RecipeFiles:
    """What the files say of the data. `features` are the columns to predict from, where they must be named."""

    guess: Guess
    measurements: MeasurementTable | None = None
    features: list[str] | None = None

    @property
    def unmeasured(self) -> Exclusion | None:
        return self.measurements.unmeasured if self.measurements else None

    @cached_property
    def sites(self) -> list[str]:
        return sorted(usual_spellings(self.guess.sites, site_key).values())

    def write(self, folder: Path, choices: Mapping[str, Choice]) -> list[Path]:
        """Write the recipe with these choices, and the site file if it has anything to say. Return their paths."""
        hospitals = hospitals_of(self.sites, SiteFile())
        sizes = Counter(hospitals.values())
        by_section: dict[str, dict[str, Choice]] = defaultdict(dict)
        for key, choice in choices.items():
            section, name = key.split(".", 1) if "." in key else ("", key)
            by_section[section][name] = choice
        context = {
            "guess": self.guess,
            "schema": schema_file().as_uri(),
            "sites": self.sites,
            "alike": [site for site in self.sites if sizes[hospitals[site]] > 1],
            "measurements": self.measurements,
            "unmeasured": self.unmeasured,
            "features": self.features,
            "choices": by_section,
        }
        names = [SITES, RECIPE] if self.sites or self.unmeasured else [RECIPE]
        texts = {folder / name: _render(name, context) for name in names}
        for path, text in texts.items():
            write_text(path, text)
        return list(texts)

    def read_back(self, scratch: Path, choices: Mapping[str, Choice]) -> Config:
        """Write the files into a scratch folder, and return the recipe as a run would read it."""
        self.write(scratch, choices)
        return one_run(load_study(scratch / RECIPE))


def _render(name: str, context: dict[str, object]) -> str:
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["flow"] = _flow
    template = (files("medkdu.commands.init") / f"{name}.j2").read_text("utf-8")
    return environment.from_string(template).render(context)


def _flow(value: object) -> str:
    """Return a value, or lists and mappings of values, as YAML on one line."""
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value)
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
