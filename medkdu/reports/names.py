"""What a reader calls each model. Stored files and recipes go by ids such as `kdu` and `raw`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from medkdu.evaluation.model_ids import DEMOGRAPHICS, FEATURES, RAW, ModelId, Variant, budget_name
from medkdu.evaluation.records import Results
from medkdu.model.info import EncoderInfo
from medkdu.recipe.schema import TRAITS


class _Words(NamedTuple):
    """A model's name in a figure or a table, and in a sentence."""

    name: str
    phrase: str


_BASELINES = {
    "initial": _Words("Starting weights", "the encoder as it was given"),
    "random": _Words("Untrained encoder", "an untrained encoder"),
    "prior": _Words("Prior alone", "the prior alone"),
    "raw": _Words("Linear model on voxels", "a linear model on voxels"),
    "regions": _Words("Regional volumes", "regional volumes"),
    "features": _Words("Table's measures", "the table's features"),
    "demographics": _Words("Demographics", "demographics"),
    "stack": _Words("Combined model", "the combined model"),
    "selected": _Words("Selected candidate", "the selected candidate"),
    "best": _Words("Best model of each fold", "the model chosen inside each fold"),
}
# Each {} is the plain model's own name or phrase.
_VARIANTS = {
    Variant.KNN: _Words("Nearest neighbours", "the nearest neighbours in the features of {}"),
    Variant.FINETUNED: _Words("Fine-tuned encoder", "the same encoder after fine-tuning"),
    Variant.ADAPTED: _Words("{}, adapted", "{}, moved by the held-out site's own scans"),
    Variant.COVARIATES: _Words("{} + covariates", "{} with the covariates"),
}
MARKS = {
    "supervised": "pretrained with this label",
    "shared_sites": "saw scans of held-out sites",
    "adapted": "used the held-out site's unlabelled scans",
    "calibrated": "calibrated on local labels",
}


def name_of(model: str, results: Results) -> str:
    """Return what a figure or a table calls one of a run's models."""
    return _words(model, results["method"], results["method_label"], results["modality"]).name


def describe(model: str, results: Results) -> str:
    """Return what a sentence calls one of a run's models."""
    return _words(model, results["method"], results["method_label"], results["modality"]).phrase


def saved_label(info: EncoderInfo) -> str:
    """Return what a sentence calls a saved model."""
    if ModelId.parse(info.model).variant == Variant.FINETUNED:
        return f"{info.method_label} after fine-tuning"
    return _words(info.model, info.method, info.method_label, info.modality).phrase


def label(score: Mapping[str, Any]) -> str:
    """Return a score's model with its marks: by its `name` if it has been given one, and else by its id."""
    return score.get("name", score["model"]) + in_brackets(score["marks"])


def in_brackets(marks: Iterable[str]) -> str:
    return "".join(f" ({MARKS[mark]})" for mark in marks)


def capitalised(text: str) -> str:
    """Return a text with a capital first letter, and the rest as it is."""
    return text[:1].upper() + text[1:]


def _words(name: str, method: str, method_label: str, modality: str) -> _Words:
    model = ModelId.parse(name)
    if name == method and (model.variant or not model.has_all_labels):  # a validation's label says it all
        return _Words(_as_a_name(method_label), method_label)
    if not model.has_all_labels:
        whole = _words(str(model.with_budget(1)), method, method_label, modality)
        labels = f"{budget_name(model.budget)} {'labels' if model.budget > 1 else 'of the labels'}"
        return _Words(f"{whole.name}, {labels}", f"{whole.phrase} with {labels}")
    if model.variant:
        plain = _words(model.base, method, method_label, modality)
        forms = _VARIANTS[model.variant]
        return _Words(forms.name.format(plain.name), forms.phrase.format(plain.phrase))
    if model.base == ModelId.parse(method).base:
        return _Words(_BASELINES[name].name if model == FEATURES else _as_a_name(method_label), method_label)
    if model == RAW and not TRAITS[modality].is_volume:
        return _Words("Linear model on pixels", "a linear model on pixels")
    if model == DEMOGRAPHICS and TRAITS[modality].benchmark:
        return _Words("Commonest class", "the commonest class")
    return _BASELINES[model.base]


def _as_a_name(phrase: str) -> str:
    article, _, rest = phrase.partition(" ")
    return capitalised(rest if article in ("the", "a", "an") else phrase)
