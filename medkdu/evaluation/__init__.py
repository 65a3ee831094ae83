"""Folds, probes and statistics. Arrays in, numbers out."""
