"""A run's folder: what lies where, whose it is, and what another run may take from it."""
