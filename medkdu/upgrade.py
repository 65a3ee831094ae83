"""Brings what an earlier release stored up to today's formats. No other module knows of the older ones.

Each function is called where its file is read, and only `remove_sample_views` changes anything on disk. The first
release wrote no `scoring`. The second wrote `scoring: 2`, and no `details` in run.json.
"""

import csv
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medkdu.files import escape_formula, read_json, read_tensors

Content = dict[str, Any]

SCORE_AGAIN = "To score the run again, move its results.json aside, and give medkdu run RUN/config.yaml --out RUN."


@dataclass(frozen=True)
class Rules:
    """How the scores of a run or a model were made, and what a reader must be told of that. The defaults are today's.

    Attributes:
        weights_sites: A site counts by how much it can tell. Otherwise all count equally.
        calibrates: Probabilities are calibrated.
        covers_sites: A second interval covers the choice of hospitals.
        repeats_draws: A score with fewer labels is the mean over several draws of them.
        stores_log_odds: A saturated probability has its log odds in log_odds.csv.
        notices: The sentences that stand above the scores.
        on_intervals: What the methods say in place of how the intervals were made.
        on_expected: What a validation adds to the estimates of the model's own study.
        on_warnings: What a shared file shows in place of the stored warnings, with {} for their number.
    """

    weights_sites: bool = True
    calibrates: bool = True
    covers_sites: bool = True
    repeats_draws: bool = True
    stores_log_odds: bool = True
    notices: tuple[str, ...] = ()
    on_intervals: str = ""
    on_expected: str = ""
    on_warnings: str = ""


_EQUAL_SITES = "These scores were made by an earlier medkdu, by earlier rules: every site counted equally"
_REMEDY = f"medkdu compare RUN scores its stored predictions by today's rules. {SCORE_AGAIN}"
_SECOND_RULES = Rules(
    weights_sites=False,
    notices=(f"{_EQUAL_SITES}, however small it was. {_REMEDY}",),
    # Ids stood anywhere in a warning, also those of people whom no other file of the run names.
    on_warnings=(
        "An earlier medkdu gave {}, which can name participants and so cannot be shown here. Read them in the run's "
        "results.json before you quote a figure."
    ),
)
_FIRST_RULES = replace(
    _SECOND_RULES,
    calibrates=False,
    covers_sites=False,
    repeats_draws=False,
    stores_log_odds=False,
    notices=(f"{_EQUAL_SITES}, the intervals can be too narrow, and the probabilities are not calibrated. {_REMEDY}",),
    on_intervals="The 95% intervals are those of an earlier medkdu, and can be too narrow.",
)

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


def has_unchanged_inputs(record_file: Path, inputs: Iterable[Path]) -> bool:
    """Return whether an earlier release began this run, and none of its input files has changed since.

    Today's checks may refuse those files, or fold them differently, so their fingerprint cannot tell.
    """
    if "details" in read_json(record_file):
        return False
    begun = record_file.stat().st_mtime_ns
    files = (file for path in inputs for file in chain([path], path.rglob("*")))
    return all(file.exists() and file.stat().st_ctime_ns <= begun for file in files)


def warning_of_finished_run(run: Path) -> str:
    """Return what to say of a run that `has_unchanged_inputs`, and is finished."""
    return f"{run} was finished by an earlier medkdu."


def counts_of_sex(text: str) -> str:
    """Return a cell of cohorts.json, which used to call a sex of 0 and 1 no and yes."""
    return text.replace(" no", " coded 0").replace(" yes", " coded 1") if re.match(r"\d+ (no|yes)\b", text) else text


def rules(scoring: int) -> Rules:
    """Return the rules of one version of the scoring."""
    return {1: _FIRST_RULES, 2: _SECOND_RULES}.get(scoring, Rules())


def results(content: Content) -> Content:
    """Upgrade results.json, and add its `rules`. A validation's `provenance` gets the keys of a run's too."""
    content = {"headline": content["method"], **_with_scoring(content)}
    score: Content = {"ci95_over_sites": None, "by_draw": [], "site_weights": {}, "site_mean": None, "pooled": {}}
    provenance: Content = {
        "start": None,
        "audit_gaps": [],
        "fits": [],
        "winners": {},
        "candidates": [],
        "probe": "linear",
        "columns": {"features": [], "removed": [], "kept": []},
    }
    own_rules = rules(content["scoring"])
    if own_rules.weights_sites and any("site_mean" not in each for each in content.get("expected", ())):
        note = "The model's own study was scored by earlier rules, in which every site counted equally."
        own_rules = replace(own_rules, on_expected=note)
    return content | {
        "scores": [_filled(each, score) for each in content["scores"]],
        "details": {target: _filled(each, {"permutation": None}) for target, each in content["details"].items()},
        "provenance": _filled(content["provenance"], provenance),
        "rules": own_rules,
    }


def _filled(content: Content, defaults: Content) -> Content:
    """Add the keys that are missing. The others keep their order, since sweep.json stores the scores again."""
    return content | {key: value for key, value in defaults.items() if key not in content}


def _with_scoring(content: Content) -> Content:
    label = content.get("method_label") or _FIRST_METHOD_LABELS[content["method"]]
    return {"scoring": 1, "alerts": [], **content, "method_label": label}


def compared_results(content: Mapping[str, Any], run: Path) -> Content:
    """Return upgraded results with the `notices` and `warnings` that hold once their predictions are scored anew."""
    notices, warnings = [], content["warnings"]
    if content["scoring"] == 1:
        notices.append(
            "These predictions were made by an earlier medkdu, which neither calibrated them nor checked them for a "
            f"failure at a site. The scores and intervals here are today's. {SCORE_AGAIN}"
        )
        notices += _tie_warnings(content, run)
        warnings = [text for text in warnings if not text.endswith("too narrow.")]
    elif content["scoring"] == 2:
        notices.append(
            "Its own report was scored by earlier rules, in which every site counted equally. The scores here are "
            "today's, of the same predictions."
        )
    return {**content, "warnings": warnings, "rules": replace(content["rules"], notices=tuple(notices))}


def _tie_warnings(content: Mapping[str, Any], run: Path) -> list[str]:
    """Warn of probabilities that were rounded to 1. The first release stored no log odds to rank them by."""
    ranked = {escape_formula(score["target"]) for score in content["scores"] if score["metric"] == "auc"}
    tied = []
    for path, column in ((run / "predictions.csv", "prediction"), (run / "probabilities.csv", "probability")):
        if path.exists():
            with path.open(newline="", encoding="utf-8", errors="replace") as file:
                tied += [(row["model"], row["target"]) for row in csv.DictReader(file) if row.get(column) == "1.0"]
    return [
        f'{model} has probabilities of exactly 1 for "{target}", whose ties can distort its AUC.'
        for model, target in dict.fromkeys(tied)
        if target in ranked
    ]


def operating_point(stored: Content | None, compute: Callable[[dict[int, float]], Content]) -> Content | None:
    """Add the predictive values that the first release did not store. `compute` takes each fold's threshold."""
    if not stored or "ppv" in stored:
        return stored
    return compute({int(fold): threshold for fold, threshold in stored["thresholds"].items()}) | stored


def cohorts(path: Path, provenance: Content, rows_of_scored_scans: Callable[[], list[Content]]) -> Content:
    """Read cohorts.json. The first release wrote none: it stored the totals, and of single scans the scored ones."""
    if path.exists():
        return read_json(path)
    *rows, total = rows_of_scored_scans()
    counts = {key: provenance[key] for key in ("scans", "subjects")}
    sites = len({row["site"] for row in rows} - {"all"})
    content = {"scored": {"rows": [*rows, total | {"site": "All scored scans"}], **counts, "sites": sites}}
    for fit in provenance["fits"]:
        if fit["name"] == "pretrain":
            total = {"scans": fit["scans"], "subjects": "–", "columns": {}}
            sites = len(set(fit["sites"]) - {"all"})
            content["pretraining"] = {"rows": [total], "scans": fit["scans"], "subjects": 0, "sites": sites}
    return content


def maps_header(header: Content) -> Content:
    """Upgrade that of maps.safetensors. The first release did not store how many scans a map is the mean of."""
    return {"scans": "some", **header}


def remove_sample_views(folder: Path) -> None:
    """Delete the pictures of single scans that the second release left among a run's figures, which are shared."""
    for path in folder.glob("figures/views.*"):
        path.unlink()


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
        "margins": {},
        "margins_if_adapted": {},
        "age_gap": None,
        "calibration": None,
    }
    return defaults_of_probes | _with_scoring(content)


def cautions_of_model(scoring: int) -> list[str]:
    """Return what a validation must say of a model with this version of the scoring."""
    if rules(scoring).calibrates:
        return []
    return ["The model was made by an earlier medkdu, which did not calibrate its probabilities."]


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
