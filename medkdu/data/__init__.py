"""Tables, cohorts, features and the cache of prepared images."""
