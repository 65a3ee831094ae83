"""Keeps ids and paths out of the files that are meant to be shared. They belong in check.html."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from medkdu.errors import shareable
from medkdu.evaluation.records import Alert, Results
from medkdu.reports.content import Content
from medkdu.reports.findings import counted, data_warnings
from medkdu.reports.names import capitalised, describe

# An absolute path up to its last name. Every run has a model/, so that keeps its run's name too.
_FOLDERS = re.compile(
    r"""
    (?<![^\s="'(\[,])  (?: ~?/ | [A-Za-z]:[\\/]+ | \\\\+(?=\w+\\) )  (?=[\w.])
    (?:
        (?: [^\s/\\]+ (?: (?<![.:;]) [ ] [^\s/\\]+ ){0,3} [/\\]+ )  # a folder's name may have a few words
        (?! model(?![\w./\\-]) )
    )*
    """,
    re.VERBOSE,
)


def without_folders(value: Any) -> Any:
    """Cut each absolute path in a text, or in the texts of lists and dicts, down to its last name."""
    if isinstance(value, str):
        return _FOLDERS.sub("…/", value)
    if isinstance(value, Mapping):
        return {key: without_folders(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_folders(each) for each in value]
    return value


def shared_warnings(results: Results) -> list[str]:
    """Return a run's warnings as anyone may read them, without its alerts."""
    warnings = data_warnings(results)
    if warnings and results["rules"].on_warnings:
        return [results["rules"].on_warnings.format(counted(len(warnings), "warning"))]
    return list(map(shared_text, warnings))


def shared_text(warning: str) -> str:
    """Return a warning or an alert without its ids and folders."""
    return without_folders(shareable(warning))


def shared_alerts(results: Results) -> list[Alert]:
    """Return a run's alerts as anyone may read them, with the reader's name for each model."""
    alerts = []
    for alert in results["alerts"]:
        name = capitalised(describe(alert["model"], results))
        alerts.append(alert | {"text": shared_text(alert["text"].replace(f'The model "{alert["model"]}"', name))})
    return alerts


def shared_content(content: Content) -> Content:
    """Return what a report may show. Of the bad rows, only their number is kept."""
    results = content.results.copy()
    results["warnings"] = shared_warnings(results)
    results["skipped"] = {kind: [""] * len(texts) for kind, texts in results["skipped"].items()}
    results["provenance"] = without_folders(results["provenance"])
    results["alerts"] = shared_alerts(results)
    if "choices" in results:
        results["choices"] = without_folders(results["choices"])
    recipe = yaml.safe_dump(without_folders(yaml.safe_load(content.recipe) or {}), sort_keys=False, allow_unicode=True)
    return replace(content, results=results, recipe=recipe)
