"""From a table and its files to a `Cohort`, and on to its prepared `Scans` in the cache."""
