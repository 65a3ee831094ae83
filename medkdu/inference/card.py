"""Says what a model is, and how far it can be trusted."""

import re
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined

from medkdu.data.tables.headers import header_key
from medkdu.errors import listing
from medkdu.recipe.schema import Config
from medkdu.reports import findings
from medkdu.reports.findings import MARKS, METRIC_NAMES, Record, headline_alerts, number, span

_SCHEMES = {
    "sites": "the same recipe, scored within each site while that site was left out",
    "subjects": "the same recipe, cross-validated over subjects, so not at a new hospital",
    "split": "this model on the test split, so not at a new hospital",
}


def estimates(about: Record) -> Iterator[str]:
    scans = "simulated scans" if about["simulated"] else "scans"
    sites = "" if about["sites"] == ["all"] else f" from {listing(about['sites'])}"
    what = f"This model, {findings.saved_label(about)}," if "inputs" in about else "This model"
    yield (
        f"{what} was fitted on {about['scans']['probes']} {scans}{sites}. "
        f"It is estimated by {_SCHEMES[about['protocol']]}:"
    )
    for score in about["estimated_by"]:
        metric = score["metric"]
        marks = "".join(f", {MARKS[mark]}" for mark in score["marks"])
        value = f"{METRIC_NAMES[metric]} {number(score['value'], metric)} ({span(score['ci95'], metric)}){marks}"
        yield f"  {score['target']}{_meaning(about, score['target'])}: {value}"
    yield from (f"Warning: {text}" for text in _warnings(about))
    yield "For research, not for diagnosis."


def _warnings(about: Record) -> list[str]:
    """Return how the training or the predictions failed, and what the leak audit could not cover."""
    alerts = headline_alerts(about) if "targets" in about else [alert["text"] for alert in about["alerts"]]
    gaps = (about.get("start") or {}).get("gaps", [])
    return list(dict.fromkeys([*alerts, *gaps]))


def _meaning(about: Record, target: str) -> str:
    if about.get("age_controls") and header_key(target) == "age":
        return ", fitted and scored on controls alone"
    classes = about["targets"].get(target, {}).get("classes", ())
    if target in scores_only(about):
        return f", as {score_name(target)}, which is higher for {classes[1]} and is no probability"
    return f", as the probability of {classes[1]}" if len(classes) == 2 else ""


def scores_only(about: Record, adapt: bool = False) -> list[str]:
    """Return the targets of two classes whose probabilities were off, and of which a score is given instead."""
    off = about.get("uncalibrated_if_adapted" if adapt else "uncalibrated", ())
    return [target for target in off if len(about["targets"][target]["classes"]) == 2]


def score_name(target: str) -> str:
    return f"{target}_score"


def _text(value: object) -> str:
    """Users' text, kept from being read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(value).split()))


def model_card(about: Record, config: Config, loading: str, outputs: dict[str, str], difference: float | None) -> str:
    """`outputs` has the target of each ONNX output. `difference` is ONNX's error, or None where there is no ONNX."""
    environment = Environment(
        loader=PackageLoader("medkdu.inference", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = _text
    card = environment.get_template("card.md.j2").render(
        about=about,
        config=config,
        say=findings,
        scheme=_SCHEMES.get(about.get("protocol", "")),
        warnings=_warnings(about),
        loading=loading,
        outputs=outputs,
        difference=difference,
    )
    return card.rstrip() + "\n"
