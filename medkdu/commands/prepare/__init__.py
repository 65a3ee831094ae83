"""`medkdu prepare`: a cohort's prepared images, masks and table, for use in other tools."""
