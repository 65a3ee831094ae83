"""Counts the scans and subjects at each step of a study."""

from collections.abc import Iterator

from medkdu.evaluation.metrics import Target
from medkdu.reports.content import CohortFacts, Content
from medkdu.reports.figures.flow import Box
from medkdu.reports.findings import counted

_MOST_TARGETS_LISTED = 16


def size_of(cohort: CohortFacts) -> str:
    sites = f" at {counted(cohort.sites, 'site')}" if cohort.sites else ""
    subjects = f" of {counted(cohort.subjects, 'subject')}" if cohort.subjects else ""
    return f"{counted(cohort.scans, 'scan')}{subjects}{sites}"


def labels_of(target: Target) -> str:
    """Return how many scans were scored, with the classes' counts if there are few classes."""
    counts = [f"{(target.values == at).sum():,} {name}" for at, name in enumerate(target.classes)]
    if target.classes == ("0", "1"):
        counts = [f"{(target.values == 1).sum():,} positive"]
    return counted(target.known.sum(), "scan") + (f" ({', '.join(counts)})" if 0 < len(counts) <= 4 else "")


def flow_boxes(content: Content) -> list[Box]:
    boxes: list[Box] = []
    if content.start:
        boxes.append(Box("Behind the starting weights", [size_of(content.start)], begins=True))
    if content.pretraining:
        boxes += _up_to(content.pretraining, "Listed for pretraining", "Pretrained on")
    boxes += _up_to(content.cohort, "Listed for the study", "Analysed")

    held_out = content.held_out
    training_only = content.cohort.scans - len(held_out.ids)
    if training_only:
        why = "For training, or without labels"
        if "brain_age" in content.results:
            why += ". Age is scored in controls alone."
        boxes.append(Box(f"Not scored: {counted(training_only, 'scan')}", [why], aside=True))
    design = {
        "sites": f"Held out by site, and scored in {counted(len(set(held_out.folds)), 'fold')}",
        "subjects": f"Held out by subject, and scored in {counted(len(set(held_out.folds)), 'fold')}",
        "split": "Scored in the test split",
        "external": "Scored by the saved model",
    }
    size = f"{counted(len(held_out.ids), 'scan')} of {counted(len(set(held_out.subjects)), 'subject')}"
    if content.cohort.has_families:
        size += " or families"
    boxes.append(Box(design[content.results["protocol"]], [size]))
    targets = [f"{target.name}: {labels_of(target)}" for target in held_out.targets]
    if len(targets) > _MOST_TARGETS_LISTED:
        targets[_MOST_TARGETS_LISTED - 1 :] = [f"and {len(targets) - _MOST_TARGETS_LISTED + 1} more targets"]
    return [*boxes, Box("With a label to score against", targets)]


def _up_to(cohort: CohortFacts, first: str, last: str) -> Iterator[Box]:
    if cohort.left_out is None:
        yield Box(last, [size_of(cohort), "This run did not count what it left out."], begins=True)
        return
    left_out = sum(cohort.left_out.values())
    listed = [counted(cohort.scans + left_out, "scan")]
    if cohort.rows_left_out:
        yield Box(first, ["A table, whose rows stand for several scans"], begins=True)
        yield _leaving(cohort.rows_left_out, "row")
        yield Box("Found for the other rows", listed)
    else:
        yield Box(first, listed, begins=True)
    if left_out:
        yield _leaving(cohort.left_out, "scan")
    yield Box(last, [size_of(cohort)])


def _leaving(counts: dict[str, int], unit: str) -> Box:
    reasons = [f"{count:,}: {reason}" for reason, count in counts.items()]
    return Box(f"Left out: {counted(sum(counts.values()), unit)}", reasons, aside=True)
