"""Site files: a cohort's canonical site names, spellings, exclusions and folds."""

from collections.abc import Callable, Iterable, Mapping
from typing import Self

from pydantic import Field, model_validator

from medkdu.data.tables.spelling import site_key, value_key
from medkdu.errors import listing
from medkdu.files import FORMAT
from medkdu.recipe.data_keys import Columns
from medkdu.recipe.fields import Groups, Section, Spellings, validate
from medkdu.recipe.schema import Format
from medkdu.recipe.yaml_files import find_yaml, read_yaml, shipped


class Exclusion(Section):
    """Leaves out the rows that have one of `values` in `column`."""

    column: str
    values: Spellings
    reason: str


class SiteFile(Section):
    """What a site file holds."""

    format: Format = FORMAT
    columns: Columns = Columns()
    sites: Groups = Field(default_factory=dict)
    values: dict[str, Groups] = Field(default_factory=dict)
    exclude: tuple[Exclusion, ...] = ()
    separate: Spellings = ()
    folds: dict[str, int] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        canonical_names(self.sites, site_key)
        for groups in self.values.values():
            canonical_names(groups, value_key)
        if self.folds and set(self.folds) != set(self.sites):
            odd = sorted(set(self.folds) ^ set(self.sites))
            raise ValueError(f"`folds` and `sites` must list the same sites, and differ in: {listing(odd)}.")
        return self


def canonical_names(groups: Mapping[str, Iterable[str]], key: Callable[[str], str]) -> dict[str, str]:
    """Map the key of every spelling to its canonical name."""
    names: dict[str, str] = {}
    for name, spellings in groups.items():
        for spelling in (name, *spellings):
            earlier = names.setdefault(key(spelling), name)
            if earlier != name:
                raise ValueError(f'"{spelling}" stands for both "{earlier}" and "{name}". Keep one.')
    return names


def load_site_file(name: str) -> tuple[str, SiteFile]:
    """Return what to call a site file in messages, and its content."""
    path = find_yaml(name, "sites")
    label = f"sites/{path.name}" if path in shipped("sites").values() else str(path)
    return label, validate(SiteFile, read_yaml(path), label)


def is_shipped(label: str) -> bool:
    return label in (f"sites/{path.name}" for path in shipped("sites").values())


def recognise(sites: Iterable[str]) -> str | None:
    """Return the shipped site file that knows more than half of these sites, if there is one."""
    keys = set(map(site_key, sites))
    for name in sorted(shipped("sites").keys() - {"template", "demo"}):
        _, site_file = load_site_file(name)
        known = canonical_names(site_file.sites, site_key)
        if len(keys & known.keys()) > len(keys) / 2:
            return name
    return None
