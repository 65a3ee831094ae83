"""The HTML report, and the same findings as text."""
