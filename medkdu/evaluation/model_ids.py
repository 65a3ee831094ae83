"""Which model a score belongs to. This is the only place where a model's name is put together or taken apart."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self


class Variant(StrEnum):
    """How a model's features are read, other than by a linear probe on them as they are."""

    KNN = "knn"
    FINETUNED = "finetuned"
    ADAPTED = "adapted"
    COVARIATES = "covariates"


@dataclass(frozen=True)
class ModelId:
    """Its text, as in `kdu-adapted@10%`, is the model's name in every stored file.

    Attributes:
        base: The method, or a baseline such as `raw`.
        budget: How many labels it had. Up to 1 it is a share of the training subjects, and above that a count of scans.
    """

    base: str
    variant: Variant | None = None
    budget: float = 1.0

    def __str__(self) -> str:
        variant = f"-{self.variant}" if self.variant else ""
        return f"{self.base}{variant}{budget_suffix(self.budget)}"

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read a name from a stored file."""
        name, _, labels = name.partition("@")
        budget = float(labels[:-1]) / 100 if labels.endswith("%") else float(labels or 1)
        for variant in Variant:
            if name.endswith(f"-{variant}"):
                return cls(name.removesuffix(f"-{variant}"), variant, budget)
        return cls(name, None, budget)

    @property
    def has_all_labels(self) -> bool:
        return self.budget == 1

    def with_variant(self, variant: Variant | None) -> Self:
        return replace(self, variant=variant)

    def with_budget(self, budget: float) -> Self:
        return replace(self, budget=budget)


INITIAL = ModelId("initial")
RANDOM = ModelId("random")
PRIOR = ModelId("prior")
RAW = ModelId("raw")
REGIONS = ModelId("regions")
DEMOGRAPHICS = ModelId("demographics")
FEATURES = ModelId("features")
BASELINES = (INITIAL, RANDOM, PRIOR, RAW, REGIONS, FEATURES, DEMOGRAPHICS)
STACK = ModelId("stack")
SELECTED = ModelId("selected")
# Whichever model each fold's training scans showed to be best, where the folds differ in that.
BEST = ModelId("best")


def budget_name(budget: float) -> str:
    """Return `10%` for a share of the subjects, and `44` for a count of scans."""
    return f"{100 * budget:g}%" if budget <= 1 else f"{budget:.0f}"


def budget_suffix(budget: float) -> str:
    return "" if budget == 1 else f"@{budget_name(budget)}"
