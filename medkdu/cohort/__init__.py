"""Reads a cohort's people, sites, targets and folds, and refuses whatever would leak between folds."""
