"""What is predicted."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Target:
    """`values` are floats, NaN where unknown. With `classes` they index into it: class 1 is positive."""

    name: str
    values: np.ndarray
    classes: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return {0: "continuous", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @property
    def metrics(self) -> tuple[str, ...]:
        """The headline first."""
        return {"continuous": ("r", "mae"), "binary": ("auc",), "multiclass": ("auc", "accuracy")}[self.kind]
