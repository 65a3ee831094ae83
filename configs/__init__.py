"""The recipes that ship with medkdu."""
