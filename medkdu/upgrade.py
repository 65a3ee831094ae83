"""Brings what an earlier release stored up to today's formats. No other module knows of the older ones.

Each function is called where its file is read, and changes nothing on disk. The first release wrote no `scoring`. The
second wrote `scoring: 2`, and no `details` in run.json.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medkdu.files import read_json, read_tensors

Content = dict[str, Any]

_FIRST_METHOD_LABELS = {
    "kdu": "the kernel-pretrained encoder",
    "du": "the encoder pretrained without a kernel",
    "simclr": "the SimCLR encoder",
    "yaware": "the y-aware encoder",
    "cclk": "the CCLK encoder",
    "byol": "the BYOL encoder",
    "mocov2": "the MoCo v2 encoder",
    "mocov3": "the MoCo v3 encoder",
    "genesis": "the Models Genesis encoder",
    "supervised": "the supervised encoder",
    "vae": "the VAE's code",
}
_NO_PEOPLE = (
    "The encoder was saved by an earlier medkdu, which did not record its people, or the sites of a separate "
    "pretraining cohort. The leak audit finds its very images, and neither near-copies nor other scans of the same "
    "people."
)
_NO_IMAGES = "The encoder was saved by an earlier medkdu, which did not record its images, so no copy can be found."


def recipe(content: Content) -> Content:
    """Return a stored recipe without the keys that have been deleted."""
    settings = content.get("eval")
    if not isinstance(settings, dict):
        return content
    return content | {"eval": {key: value for key, value in settings.items() if key != "resamples"}}


def run_record(content: Content, results_file: Path, digest: Callable[[object], str]) -> Content:
    """Upgrade run.json. `caution` is what to add when its data are found to differ."""
    content = {"revision": 1, **content, "recipe": recipe(content["recipe"])}
    if "details" in content:
        return content
    details = {}
    if results_file.exists():  # which alone listed the features
        features = read_json(results_file)["provenance"].get("columns", {}).get("features", [])
        details["the names of the features"] = digest(features)
    caution = "An earlier medkdu began it, which may have read or folded the same files differently."
    return content | {"details": details, "caution": caution}


def is_settled(record_file: Path, inputs: Iterable[Path]) -> bool:
    """Return whether an earlier release began this run, and none of its input files has changed since.

    Today's checks may refuse those files, or fold them differently, so their fingerprint cannot tell.
    """
    if "details" in read_json(record_file):
        return False
    begun = record_file.stat().st_mtime_ns
    files = (file for path in inputs for file in chain([path], path.rglob("*")))
    return all(file.exists() and file.stat().st_ctime_ns <= begun for file in files)


def results(content: Content) -> Content:
    """Upgrade results.json."""
    return _with_scoring(content) | {"headline": content.get("headline", content["method"])}


def _with_scoring(content: Content) -> Content:
    label = content.get("method_label") or _FIRST_METHOD_LABELS[content["method"]]
    return {"scoring": 1, "alerts": [], **content, "method_label": label}


def model_info(content: Content) -> Content:
    """Upgrade model.json."""
    defaults: Content = {
        "anatomy_version": None,
        "orients_headers": False,
        "suffixes": [],
        "appearance": {"is_our_map": [False]},  # the first release made no tissue maps
        "start": None,
        "alerts": [],
    }
    content = defaults | content | {"preprocessing": preprocessing(content["preprocessing"])}
    if "targets" not in content:
        return content
    defaults_of_probes = {
        "labels": {"targets": list(content["targets"])},
        "choice": None,
        "members": [content["model"]],
        "holds_training_rows": False,
        "age_controls": None,
        "uncalibrated": [],
        "uncalibrated_if_adapted": [],
        "ranges": {},
    }
    return defaults_of_probes | _with_scoring(content)


def cautions_of_model(scoring: int) -> list[str]:
    """Return what a validation must say of a model with this version of the scoring."""
    return (
        ["The model was made by an earlier medkdu, which did not calibrate its probabilities."] if scoring == 1 else []
    )


def preprocessing(image: Content) -> Content:
    """Upgrade the `image` keys of a model or of its weights. Before `trim_halo`, a stripped brain kept its halo."""
    is_registered = image.get("registration", "none") != "none"
    finds_brain = is_registered or any(image.get(key) for key in ("brain_mask", "n4", "tissues"))
    return {"trim_halo": False, **image} if finds_brain else image


def reference(
    tensors: Mapping[str, np.ndarray], colours: int, look_alike: bool, has_units: bool
) -> dict[str, np.ndarray]:
    """Upgrade reference.safetensors. Without the bounds of usable inputs, wider ones follow from the mean image.

    Args:
        colours: The channels of an image.
        look_alike: The images are of one part of the body.
        has_units: Their values are not normalised.
    """
    if "spreads" in tensors:
        return dict(tensors)
    least_likeness = 1 - tensors["limits"][0]
    are_alike = look_alike and least_likeness > 0.5
    spread = tensors["template"][:colours].reshape(colours, -1).std(1)
    return {
        **tensors,
        "least_likeness": np.array(0.45 * least_likeness if are_alike else -1),
        "least_inside": np.array(-0.4 if are_alike else -1),
        "most_roughness": np.array(np.inf),
        "spreads": np.stack([spread / 8, spread * 8]) if has_units else np.array([0, np.inf]),
    }


class PartialHistory(NamedTuple):
    """What is known of whom an encoder has seen. `gap` is a sentence on what is not."""

    gap: str
    sites: list[str] | None = None
    images: np.ndarray | None = None


def history_of_model(folder: Path) -> PartialHistory | None:
    """Return what stands in for seen.safetensors, if the model is from before that file."""
    content = read_json(folder / "model.json")
    if "start" in content:
        return None
    images = read_tensors(folder / "reference.safetensors")[0]["seen"]
    return PartialHistory(_NO_PEOPLE, content["sites"], images)


def history_of_weights(path: Path) -> PartialHistory | None:
    """Return what stands in for the record in an encoder.safetensors that has none, if medkdu wrote the file."""
    if path.with_name("embedding.safetensors").is_file():  # it lies in its run
        return PartialHistory(_NO_IMAGES)
    if path.with_name("model.json").is_file():  # it was exported
        return PartialHistory(_NO_IMAGES, read_json(path.with_name("model.json"))["sites"])
    return None
