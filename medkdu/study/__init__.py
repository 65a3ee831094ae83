"""A study from recipe to report. Start with run.py, stages.py and study.py."""
