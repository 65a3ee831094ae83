"""The site files that ship with medkdu."""
