"""methods.md, checklists.md and captions.md."""

from collections.abc import Mapping
from importlib.resources import files

import yaml

from medkdu.reports import findings
from medkdu.reports.content import Content
from medkdu.reports.figures.gallery import Drawing
from medkdu.reports.manuscript.about_data import data_facts
from medkdu.reports.manuscript.about_scores import score_facts
from medkdu.reports.manuscript.about_training import training_facts
from medkdu.reports.manuscript.formats import markdown_text as plain
from medkdu.reports.manuscript.references import bibtex, cite, without_citations
from medkdu.reports.privacy import without_folders

_PARAGRAPHS = {
    "Data": ("cohort", "exclusions", "pretraining_cohort", "outcomes", "missing", "preprocessing"),
    "Models": ("model", "initialisation", "training", "selection", "ensemble", "baselines", "output"),
    "Evaluation": ("partition", "external", "metrics", "uncertainty", "permutation", "software"),
}
_CHECKLIST_REFERENCES = {"TRIPOD+AI": "tripodai", "CLAIM": "claim"}


def facts_of(content: Content) -> dict[str, str]:
    """Return each topic's sentences. One that the run cannot speak of is missing."""
    facts = data_facts(content) | training_facts(content) | score_facts(content)
    return {topic: without_folders(text) for topic, text in facts.items() if text}


def methods(content: Content, facts: Mapping[str, str]) -> str:
    paragraphs = [
        f"**{title}.** " + " ".join(facts[topic] for topic in topics if topic in facts)
        for title, topics in _PARAGRAPHS.items()
    ]
    lines = ["# Methods", "Written from this run's own records. Complete what is marked AUTHOR.", *paragraphs]
    warnings = findings.all_warnings(content.results)
    if warnings:
        lines += ["## Warnings that your text may need to mention", "\n".join(f"- {plain(text)}" for text in warnings)]
    lines += ["## References", f"```bibtex\n{bibtex(' '.join(paragraphs))}```"]
    return "\n\n".join(lines) + "\n"


def checklists(content: Content, facts: Mapping[str, str]) -> str:
    lines = [
        "# Reporting checklists",
        "The numbers are the checklists' own, and the topics are in medkdu's words. A journal will want the official "
        "form, with the page of each item.",
    ]
    if content.results["simulated"]:
        lines.append("**These data are simulated.**")
    items_of = yaml.safe_load((files("medkdu.reports.manuscript") / "checklists.yaml").read_text("utf-8"))
    for name, items in items_of.items():
        answered = ["| Item | Topic | From this run | Left to you |", "| --- | --- | --- | --- |"]
        left = []
        for item in items:
            answer = without_citations(" ".join(facts[topic] for topic in item["facts"] if topic in facts))
            if answer:
                is_partial = item["author"] or "[AUTHOR" in answer
                answered.append(f"| {item['item']} | {item['topic']} | {answer} | {'The rest' if is_partial else ''} |")
            else:
                left.append(f"- [ ] {item['item']}: {item['topic']}")
        title = f"## {name}{cite(_CHECKLIST_REFERENCES[name])}"
        lines += [title, "### Answered by this run", "\n".join(answered), "### For the author", "\n".join(left)]
    return "\n\n".join(lines) + "\n"


def captions(figures: Mapping[str, Drawing]) -> str:
    lines = [f"- `{name}`: {plain(figure.caption)}" for name, figure in figures.items()]
    return "# Captions\n\n" + "\n".join(lines) + "\n"
