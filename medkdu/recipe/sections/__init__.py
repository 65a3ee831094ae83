"""The sections of a recipe. Each key's docstring goes into the manual and into the JSON Schema."""
