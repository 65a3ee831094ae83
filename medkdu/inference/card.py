"""Says what a model is, and how far it can be trusted."""

import re
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined

from medkdu import plugins
from medkdu.data.seen import NO_SITE
from medkdu.data.tables.headers import header_key
from medkdu.errors import listing
from medkdu.model.info import EncoderInfo, ModelInfo
from medkdu.recipe.schema import Config
from medkdu.reports import findings, names
from medkdu.reports.findings import METRIC_NAMES, model_alerts, number, span
from medkdu.reports.names import MARKS

_SCHEMES = {
    "sites": "the same recipe, scored within each site while that site was left out",
    "subjects": "the same recipe, cross-validated over subjects, so not at a new hospital",
    "split": "this model on the test split, so not at a new hospital",
}


def estimates(info: ModelInfo) -> Iterator[str]:
    """Yield the lines that say what a model was fitted on, and how well it is expected to do."""
    scans = "simulated scans" if info.simulated else "scans"
    sites = "" if info.sites == ["all"] else f" from {listing(info.sites)}"
    what = f"This model, {names.saved_label(info)}," if info.inputs else "This model"
    yield f"{what} was fitted on {info.scans['probes']} {scans}{sites}. It is estimated by {_SCHEMES[info.protocol]}:"
    for score in info.estimated_by:
        metric = score["metric"]
        marks = "".join(f", {MARKS[mark]}" for mark in score["marks"])
        value = f"{METRIC_NAMES[metric]} {number(score['value'], metric)} ({span(score['ci95'], metric)}){marks}"
        yield f"  {score['target']}{_meaning(info, score['target'])}: {value}"
    yield from at_a_site(info)
    yield from (f"Warning: {text}" for text in _warnings(info))
    yield "For research, not for diagnosis."


def at_a_site(info: ModelInfo) -> Iterator[str]:
    """Yield what a calibration has changed, and what each value's interval promises."""
    calibrated = info.calibration["targets"] if info.calibration else {}
    if info.calibration:
        site = "" if info.calibration["site"] == NO_SITE else f" ({info.calibration['site']})"
        yield f"It has been calibrated for one site{site}, and is for that site alone. Its scores are from before."
        for target in info.targets:
            yield f"  {target}: {_correction(info, target) if target in calibrated else 'not calibrated'}"
    for target in info.targets:
        if info.classes(target):
            continue
        if target not in info.margins:
            yield f"There is no interval for {target}. medkdu calibrate gives one, from nine local people or more."
            continue
        interval = f"The 90% interval of {target} is ±{number(info.margins[target], 'mae')}"
        if calibrated.get(target, {}).get("has_local_interval"):
            yield f"{interval}, for people like those that it was calibrated on."
        else:
            yield (
                f"{interval}, from the held-out errors. A new site with an offset may have far fewer than 90% inside "
                "it. medkdu calibrate corrects that, from about 20 labelled local people."
            )


def _correction(info: ModelInfo, target: str) -> str:
    assert info.calibration is not None
    own, classes = info.calibration["targets"][target], info.classes(target)
    people = f"on {own['people']} people"
    if len(classes) > 2:
        return f"{people}, for classes as common as among them"
    if classes:
        return f"{people}, for a prevalence of {own['prevalence']:.3g} of {classes[1]}, which is also the threshold"
    moved = f"moved by {number(own['offsets'][0], 'mae', signed=True)}"
    return f"{people}, {moved}" if own["slope"] == 1 else f"{people}, multiplied by {own['slope']:.2f} and {moved}"


def _warnings(info: EncoderInfo) -> list[str]:
    """Return how the training or the predictions failed, and what the leak audit could not cover."""
    alerts = model_alerts(info) if isinstance(info, ModelInfo) else [each["text"] for each in info.alerts]
    gaps = info.start["gaps"] if info.start else []
    return list(dict.fromkeys([*alerts, *gaps]))


def _meaning(info: ModelInfo, target: str) -> str:
    if info.age_controls and header_key(target) == "age":
        count = f" ({info.scans['age_controls']} scans)" if "age_controls" in info.scans else ""
        return f", fitted and scored on controls alone{count}"
    classes = info.classes(target) if target in info.targets else []  # the mean over the targets has none
    if target in scores_only(info):
        return f", as {score_name(target)}, which is higher for {classes[1]} and is no probability"
    return f", as the probability of {classes[1]}" if len(classes) == 2 else ""


def scores_only(info: ModelInfo, adapt: bool = False) -> list[str]:
    """Return the targets of two classes whose probabilities were off, and of which a score is given instead."""
    off = info.uncalibrated_if_adapted if adapt else info.uncalibrated
    return [target for target in off if len(info.classes(target)) == 2]


def score_name(target: str) -> str:
    return f"{target}_score"


def _text(value: object) -> str:
    """Users' text, kept from being read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", " ".join(str(value).split()))


def model_card(
    info: EncoderInfo,
    config: Config,
    loading: str,
    inputs: list[str],
    outputs: dict[str, str],
    difference: float | None,
) -> str:
    """Return an export's README.

    Args:
        loading: The Python that builds its encoder.
        inputs, outputs: The names of the ONNX graph's inputs, and the target of each of its outputs.
        difference: ONNX's error, or None where there is no ONNX.
    """
    environment = Environment(
        loader=PackageLoader("medkdu.inference", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["text"] = _text
    card = environment.get_template("card.md.j2").render(
        info=info,
        predicts=isinstance(info, ModelInfo),
        config=config,
        has_encoder=config.traits.has_images,
        say=findings,
        names=names,
        schemes=_SCHEMES,
        warnings=_warnings(info),
        at_a_site=list(at_a_site(info)) if isinstance(info, ModelInfo) else [],
        preprocessing=_preprocessing_code(environment, config),
        loading=loading,
        scores_only=scores_only(info) if isinstance(info, ModelInfo) else [],
        needs_trust=plugins.needs_import(config.model.encoder),
        inputs=inputs,
        outputs=outputs,
        difference=difference,
    )
    return card.rstrip() + "\n"


def _preprocessing_code(environment: Environment, config: Config) -> str:
    """Return Python that defines `preprocess(path)` without medkdu, or "" where its steps are too many for that."""
    image = config.image
    if not config.traits.has_images or image.needs_anatomy or image.bits:
        return ""
    if len(image.channels) > 1 or config.data.volumes:
        return ""
    name = "preprocess_volume.py.j2" if config.traits.is_volume else "preprocess_picture.py.j2"
    return environment.get_template(name).render(image=image, config=config)
