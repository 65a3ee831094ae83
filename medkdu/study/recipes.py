"""Loads a recipe, with the keys that its `model.weights` imply."""

from collections.abc import Mapping
from typing import Any

from medkdu.recipe.loading import Recipe, Sweep, load_recipes
from medkdu.recipe.schema import Config


def load_study(recipe: Recipe, overrides: Mapping[str, Any] | None = None) -> Config | Sweep:
    return load_recipes(recipe, overrides, _defaults_of_weights)


def _defaults_of_weights(weights: str) -> Mapping[str, Any]:
    # Imported here, so that a typing error in a recipe is refused without the wait for torch.
    from medkdu.study.initial_weights import defaults_of_weights

    return defaults_of_weights(weights)
