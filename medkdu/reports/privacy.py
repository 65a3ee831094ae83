"""Keeps ids and paths out of the files that are meant to be shared. They belong in check.html."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from medkdu.errors import shareable
from medkdu.reports import findings
from medkdu.reports.content import Content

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


def shared_warnings(results: findings.Described) -> list[str]:
    """Return a run's warnings as anyone may read them, without its alerts.

    Earlier releases wrote ids anywhere in a warning, also of people whom no other file of the run names. So their
    warnings are only counted.
    """
    warnings = findings.data_warnings(results)
    if warnings and not findings.is_weighted(results):
        return [
            f"An earlier medkdu gave {findings.counted(len(warnings), 'warning')}, which can name participants and "
            "so cannot be shown here. Read them in the run's results.json before you quote a figure."
        ]
    return [without_folders(shareable(warning)) for warning in warnings]


def shared_content(content: Content) -> Content:
    """Return what a report may show. Of the bad rows, only their number is kept."""
    results = content.results.copy()
    results["warnings"] = shared_warnings(results)
    results["skipped"] = {kind: [""] * len(texts) for kind, texts in results["skipped"].items()}
    results["provenance"] = without_folders(results["provenance"])
    if "alerts" in results:
        results["alerts"] = [alert | {"text": without_folders(shareable(alert["text"]))} for alert in results["alerts"]]
    if "choices" in results:
        results["choices"] = without_folders(results["choices"])
    recipe = yaml.safe_dump(without_folders(yaml.safe_load(content.recipe) or {}), sort_keys=False, allow_unicode=True)
    return replace(content, results=results, recipe=recipe)
