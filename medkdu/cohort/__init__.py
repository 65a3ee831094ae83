"""A study's cohort: who is who, and which sites are one hospital."""
