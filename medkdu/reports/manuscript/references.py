"""Citations in pandoc's form, [@key], and their BibTeX entries."""

import re
from functools import cache
from importlib.resources import files

# Where a method, prior, network or data set does not go by its entry's key.
_KEYS = {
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


@cache
def _entries() -> dict[str, str]:
    text = (files("medkdu.reports.manuscript") / "references.bib").read_text("utf-8")
    return {entry[entry.index("{") + 1 : entry.index(",")]: entry for entry in text.strip().split("\n\n")}


def cite(name: str) -> str:
    """Return a citation with its leading space, or nothing for what has no entry, such as a user's own part."""
    key = _KEYS.get(name, name)
    return f" [@{key}]" if key in _entries() else ""


def bibtex(text: str) -> str:
    """Return the entries that a text cites, in its order."""
    return "\n\n".join(_entries()[key] for key in dict.fromkeys(_CITATION.findall(text))) + "\n"


def without_citations(text: str) -> str:
    return _CITATION.sub("", text)
