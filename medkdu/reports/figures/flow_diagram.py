"""The participant flow diagram: from the scans that were listed to those that were scored."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from medkdu.reports.cohorts import CohortFacts, count_labels
from medkdu.reports.content import Content
from medkdu.reports.figures.canvas import COLUMN
from medkdu.reports.findings import counted

_MOST_TARGETS_LISTED = 16
# In inches.
_LINE = 0.135
_PADDING = 0.07
_GAP = 0.2
_STEM = 0.45
_INDENT = 0.85
_CHARACTERS_AN_INCH = 16


class Box(NamedTuple):
    """One step of the flow. A box that is `aside` leaves it, and one that `begins` has no arrow into it."""

    title: str
    lines: Sequence[str] = ()
    aside: bool = False
    begins: bool = False


def flow_boxes(content: Content) -> list[Box]:
    """Count the scans and subjects at each step of a study."""
    boxes: list[Box] = []
    if content.start:
        boxes.append(Box("Behind the starting weights", [content.start.size], begins=True))
    if content.pretraining:
        boxes += _exclusion_boxes(content.pretraining, "Listed for pretraining", "Pretrained on")
    boxes += _exclusion_boxes(content.cohort, "Listed for the study", "Analysed")

    held_out = content.held_out
    training_only = content.cohort.scans - len(held_out.ids)
    if training_only:
        why = "For training, or without labels"
        if "brain_age" in content.results:
            why += ". Age is scored in controls alone."
        boxes.append(Box(f"Not scored: {counted(training_only, 'scan')}", [why], aside=True))
    design = {
        "sites": f"Held out by site, and scored in {counted(held_out.fold_count, 'fold')}",
        "subjects": f"Held out by subject, and scored in {counted(held_out.fold_count, 'fold')}",
        "split": "Scored in the test split",
        "external": "Scored by the saved model",
    }
    size = f"{counted(len(held_out.ids), 'scan')} of {counted(len(set(held_out.subjects)), 'subject')}"
    if content.cohort.has_families:
        size += " or families"
    boxes.append(Box(design[content.results["protocol"]], [size]))
    targets = [f"{target.name}: {count_labels(target)}" for target in held_out.targets]
    if len(targets) > _MOST_TARGETS_LISTED:
        targets[_MOST_TARGETS_LISTED - 1 :] = [f"and {len(targets) - _MOST_TARGETS_LISTED + 1} more targets"]
    return [*boxes, Box("With a label to score against", targets)]


def _exclusion_boxes(cohort: CohortFacts, first: str, last: str) -> Iterator[Box]:
    """Yield the steps from the listed scans to those that were kept. `first` and `last` are their titles."""
    if cohort.left_out is None:
        yield Box(last, [cohort.size, "This run did not count what it left out."], begins=True)
        return
    left_out = sum(cohort.left_out.values())
    listed = [counted(cohort.scans + left_out, "scan")]
    if cohort.rows_left_out:
        yield Box(first, ["A table, whose rows stand for several scans"], begins=True)
        yield _left_out(cohort.rows_left_out, "row")
        yield Box("Found for the other rows", listed)
    else:
        yield Box(first, listed, begins=True)
    if left_out:
        yield _left_out(cohort.left_out, "scan")
    yield Box(last, [cohort.size])


def _left_out(counts: dict[str, int], unit: str) -> Box:
    reasons = [f"{count:,}: {reason}" for reason, count in counts.items()]
    return Box(f"Left out: {counted(sum(counts.values()), unit)}", reasons, aside=True)


def diagram(boxes: Sequence[Box]) -> Figure:
    """Draw the boxes from top to bottom, with arrows between them."""
    texts = [_wrapped(box) for box in boxes]
    heights = [2 * _PADDING + _LINE * (len(title) + len(lines)) for title, lines in texts]
    total = sum(heights) + _GAP * (len(boxes) - 1) + 0.04
    figure = Figure((COLUMN, total + 0.2))
    axes = figure.add_subplot()
    axes.set(xlim=(0, COLUMN), ylim=(total, 0))
    axes.set_axis_off()
    arrow = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}

    top = stem_from = 0.02
    for box, (title, lines), height in zip(boxes, texts, heights, strict=True):
        left = _INDENT if box.aside else 0.02
        fill = "white" if box.aside else "#eef2f6"
        axes.add_patch(Rectangle((left, top), COLUMN - left - 0.02, height, fc=fill, ec="black", linewidth=0.6))
        for at, line in enumerate([*title, *lines]):
            weight = "bold" if at < len(title) else "normal"
            axes.text(left + _PADDING, top + _PADDING + _LINE * (at + 0.5), line, va="center", size=7, weight=weight)
        if box.aside:
            axes.annotate("", (left, top + height / 2), (_STEM, top + height / 2), arrowprops=arrow)
        else:
            if not box.begins:
                axes.annotate("", (_STEM, top), (_STEM, stem_from), arrowprops=arrow)
            stem_from = top + height
        top += height + _GAP
    return figure


def _wrapped(box: Box) -> tuple[list[str], list[str]]:
    width = int(_CHARACTERS_AN_INCH * (COLUMN - (_INDENT if box.aside else 0) - 2 * _PADDING))
    lines = [part for line in box.lines for part in textwrap.wrap(line, width, subsequent_indent="   ")]
    return textwrap.wrap(box.title, int(0.88 * width)), lines
