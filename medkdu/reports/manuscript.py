"""The texts for a paper: the methods, the reporting checklists and their references.

Every sentence is in a template, and templates/methods.md.j2 says how to edit them. This module supplies the facts.
"""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from markupsafe import Markup

from medkdu.evaluation.model_ids import BASELINES, DEMOGRAPHICS, REGIONS, ModelId
from medkdu.methods import METHODS
from medkdu.networks.architectures import convnet_plan
from medkdu.recipe.schema import Config
from medkdu.reports import findings, templates
from medkdu.reports.augmentations import transforms_in_words, with_options
from medkdu.reports.cohorts import count_labels
from medkdu.reports.content import Content
from medkdu.reports.names import describe
from medkdu.reports.privacy import without_folders

_TOPICS = ("about_data.md.j2", "about_training.md.j2", "about_scores.md.j2")
# Where a method, prior, network or data set does not go by the key of its entry in references.bib.
_CITED_AS = {
    "kdu": "dufumier2023",
    "du": "dufumier2023",
    "resnet18": "resnet",
    "resnet34": "resnet",
    "resnet50": "resnet",
    "densenet121": "densenet",
    "bhb": "yaware",
    "cifar10": "cifar",
    "cifar100": "cifar",
    "imagenet100": "imagenet",
}
_CITATION = re.compile(r" \[@(\w+)\]")


def manuscript_texts(content: Content) -> dict[str, str]:
    """Return the text of methods.md, checklists.md and references.bib, each by its file's name."""
    facts = _facts(content)
    topics: dict[str, str] = {}
    for template in _TOPICS:
        topics |= without_folders(templates.paragraphs(template, **facts))

    def about(*names: str) -> Markup:
        return Markup(" ".join(topics[name] for name in names if topics[name]))

    methods = templates.fill(
        "methods.md.j2", about=about, bibtex=bibtex, warnings=findings.all_warnings(content.results)
    )
    lists = yaml.safe_load((files(templates) / "checklists.yaml").read_text("utf-8"))
    for items in lists.values():
        for item in items:
            item["answer"] = Markup(_CITATION.sub("", about(*item["facts"])))
    checklists = templates.fill("checklists.md.j2", checklists=lists, cite=cite, simulated=content.results["simulated"])
    return {"methods.md": methods, "checklists.md": checklists, "references.bib": bibtex(methods + checklists)}


def _facts(content: Content) -> dict[str, Any]:
    """Return what the templates of the topics can name. A validation's `config` is None."""
    results, config = content.results, content.config
    models = {ModelId.parse(score["model"]) for score in results["scores"]}
    baselines = [describe(str(model), results) for model in BASELINES if model in models]
    stacks = [shares for folds in results.get("stack_weights", {}).values() for shares in folds.values()]
    return {
        "content": content,
        "results": results,
        "provenance": results["provenance"],
        "config": config,
        "cite": cite,
        "count_labels": count_labels,
        "is_adapted": any("adapted" in score["marks"] for score in results["scores"]),
        "baseline_labels": [label for label in baselines if label != results["method_label"]],
        "has_regions": REGIONS in models,
        "has_demographics": DEMOGRAPHICS in models,
        "budgets": sorted({model.budget for model in models} - {1}),
        "stack_members": [describe(member, results) for member in stacks[0]] if stacks else [],
        **(_facts_of_training(content, config) if config else {}),
    }


def _facts_of_training(content: Content, config: Config) -> dict[str, Any]:
    """Return what a run's recipe adds. `views` is 0 for a method that distorts its images by itself."""
    results, fits = content.results, content.results["provenance"]["fits"]
    method = METHODS.get(config.method)  # a user's own is not imported
    views = config.train.views
    if method:
        views = (method.views or views) if method.augmented else 0
    supervised = {score["target"] for score in results["scores"] if "supervised" in score["marks"]}
    inputs = content.saved.inputs if content.saved else None
    sources = [name.partition("_")[0] for names in (inputs or {}).values() for name in names] or ["image"]
    return {
        "convnet_channels": _convnet_channels(config),
        "is_vae": method and method.vae(config),
        "is_distilled": method and not method.uses_kernel,
        "is_built_in": method and not config.select and config.eval.probe in ("linear", "svm"),
        "batch_size": min([config.train.batch_size, *(fit["scans"] for fit in fits)]),
        "views": views,
        "transforms": transforms_in_words(config) if views and config.traits.has_images else [],
        "kernels": [fit["kernel"] for fit in fits if fit["kernel"]],
        "supervised_targets": [target for target in results["targets"] if target in supervised],
        "probe": with_options(config.eval.probe, config.eval.probe_options),
        "saved_inputs": dict.fromkeys(each if each in ("columns", "demographics") else "image" for each in sources),
    }


def _convnet_channels(config: Config) -> tuple[int, ...]:
    if config.model.encoder != "convnet":
        return ()
    channels, _ = convnet_plan(config.traits.axes, False, int(config.model.options.get("width") or 0))
    return channels


def cite(*names: str) -> Markup:
    """Return citations in pandoc's form, each after a space. A name that has no entry gets none."""
    keys = dict.fromkeys(_CITED_AS.get(name, name) for name in names)
    return Markup("".join(f" [@{key}]" for key in keys if key in _entries()))


def bibtex(text: str) -> str:
    """Return the entries that a text cites, in its order."""
    return "\n\n".join(_entries()[key] for key in dict.fromkeys(_CITATION.findall(text))) + "\n"


@cache
def _entries() -> dict[str, str]:
    text = (files(templates) / "references.bib").read_text("utf-8")
    return {entry[entry.index("{") + 1 : entry.index(",")]: entry for entry in text.strip().split("\n\n")}
