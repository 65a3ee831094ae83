"""Probes, scores and their statistics, on arrays alone.

scikit-learn and scipy.stats are imported inside the functions that use them. They take a second to load, and a study
imports this package before it checks its input.
"""
