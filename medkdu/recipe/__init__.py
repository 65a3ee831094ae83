"""Recipes: their keys, and reading them from YAML. Each key's docstring goes into the manual and the JSON Schema."""
