"""The report of a run, and every other page and summary that medkdu shows.

`content` reads a run's folder, and `writing` makes the report from that: `figures`, `tables`, the `manuscript` and
the page. `answers` gives the short answer, `findings` words the results in full, `names` says what each model is
called, and `templates` holds the pages and the manuscript's sentences.
"""
