"""Which keys make a run what it is."""

from typing import Any

from medkdu.plugins import is_own
from medkdu.recipe.loading import flatten
from medkdu.recipe.schema import Config

# What runs a training, and what it logs, may change between a stop and a resume.
FREE_TRAIN = {"device", "workers", "save_minutes", "tensorboard", "cpu_patches"}
# So may the checks that the data must pass, and where things are. The data's fingerprint guards what files hold.
_CHECKS = {"allow_near_copies", "allow_mixed_processing", "allow_shared_ids"}
_FREE_DATA = {"root", "table", "join", "stack", "sites", *_CHECKS}
FREE_BESIDE_PATHS = {
    "cache",
    *(f"train.{key}" for key in FREE_TRAIN),
    *(f"{section}.{key}" for section in ("data", "pretrain_data") for key in _CHECKS),
}
_FREE: dict[str, Any] = {
    "format": True,
    "cache": True,
    "data": _FREE_DATA,
    "pretrain_data": _FREE_DATA,
    "model": {"weights"},
    "prior": {"path"},
    "eval": {"atlas", "features_table"},
    "train": FREE_TRAIN,
}


def without_free_keys(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude=_FREE)


def identity(config: Config) -> dict[str, Any]:
    """Return the keys that make a run what it is, dotted."""
    return dict(flatten(without_free_keys(config)))


def own_parts(config: Config) -> list[str]:
    """Return the names of the user's own parts that a recipe uses."""
    transforms = [name for entry in config.augment for name in entry]
    names = (config.method, config.model.encoder, config.prior.kind, *transforms, config.eval.probe)
    return [name for name in names if is_own(name)]


def differences(there: Config, here: Config) -> dict[str, tuple[Any, Any]]:
    """Return the keys in which two runs differ, with both values."""
    first = identity(there)
    second = identity(here)
    return {key: (first.get(key), second.get(key)) for key in first | second if first.get(key) != second.get(key)}
