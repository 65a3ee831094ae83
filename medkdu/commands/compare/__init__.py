"""`medkdu compare`: finished runs side by side, on the same subjects and folds."""
