"""A module for each command that neither runs a study (`medkdu.study`) nor uses a saved model (`medkdu.inference`)."""
