"""Takes a tiny study as far as its prior."""

from support import build_tiny, stored_fit
from tiny_training import SMALL_ENCODER

# For the tests that need a whole study, to see what it says of its prior.
QUICK = {"train__epochs": 1, **SMALL_ENCODER}
IDS = [f"p{row:03d}" for row in range(36)]


def scored_prior(root, folder, **overrides):
    """The whole cohort's prior, fitted without the first site."""
    return stored_fit(build_tiny(root, **overrides), folder / "run", 0, "prior").scored_prior()


def training_prior(folder, **options):
    """The prior of the first fit's training scans."""
    return stored_fit(build_tiny(**options), folder, 0, "prior").training_prior()
