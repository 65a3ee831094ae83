"""What is predicted."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Target:
    """`values` are floats, NaN where unknown. With `classes` they index into it: class 1 is positive.

    `guessed` marks uncertain labels that a policy filled in. They are fitted on, and never scored.
    """

    name: str
    values: np.ndarray
    classes: tuple[str, ...] = ()
    guessed: np.ndarray | None = None
    by_accuracy: bool = False

    def scored(self, rows: np.ndarray) -> "Target":
        values = self.values if self.guessed is None else np.where(self.guessed, np.nan, self.values)
        return replace(self, values=values[rows], guessed=None)

    @property
    def kind(self) -> str:
        return {0: "continuous", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The headline first."""
        if self.classes and self.by_accuracy:
            return ("accuracy",)
        return {"continuous": ("r", "mae"), "binary": ("auc",), "multiclass": ("auc", "accuracy")}[self.kind]
