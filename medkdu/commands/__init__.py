"""The commands beside a run: init, demo, bench, diagnose and compare."""
