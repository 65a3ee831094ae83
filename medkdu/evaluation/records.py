"""What results.json holds. docs/formats.md explains each field."""

from typing import Any, NotRequired, TypedDict

from medkdu.upgrade import Rules

# Low and high, or None where there are too few subjects to tell.
Limits = list[float] | None


class Score(TypedDict):
    """One model's score for one target and metric."""

    model: str
    target: str
    metric: str
    value: float
    ci95: Limits
    ci95_over_sites: Limits
    by_site: dict[str, float]
    by_site_ci95: dict[str, Limits]
    unscored_sites: list[str]
    by_draw: list[float]
    fold_mean: float | None
    fold_sd: float | None
    marks: list[str]
    site_weights: dict[str, float]
    site_mean: float | None
    pooled: dict[str, float]
    # Not stored: a report adds what it calls the model.
    name: NotRequired[str]


class Comparison(TypedDict):
    """The model's score minus the baseline's, paired over subjects."""

    model: str
    baseline: str
    target: str
    metric: str
    difference: float
    ci95: Limits


class Alert(TypedDict):
    """A failure that stands above the scores. One of the training has no target."""

    model: str
    target: str | None
    sites: list[str]
    kinds: list[str]
    text: str


class TargetSummary(TypedDict):
    """A target's kind and classes, and how many held-out scans have its label."""

    kind: str
    classes: list[str]
    scans: int


class Confound(TypedDict):
    """How well the site, or one covariate, predicts a target by itself."""

    target: str
    metric: str
    by: str
    value: float


class FitSummary(TypedDict):
    """What one encoder was trained on, the folds that it serves, and its kernel."""

    name: str
    scans: int
    sites: list[str]
    folds: list[int]
    kernel: dict[str, Any] | None


class GroupGap(TypedDict):
    """A group's brain-age gap minus the controls', within sites and at equal age."""

    group: str
    difference: float | None
    ci95: Limits
    subjects: int
    controls: int


class BrainAge(TypedDict):
    """Each group's brain-age gap.

    `r_before` and `r_after` are the gap's correlation with age in held-out controls, within sites.
    """

    model: str
    r_before: float | None
    r_after: float | None
    groups: list[GroupGap]


class Results(TypedDict):
    """The results of a run, or of a validation."""

    scoring: int
    method: str
    method_label: str
    modality: str
    protocol: str
    simulated: bool
    scores: list[Score]
    comparisons: list[Comparison]
    targets: dict[str, TargetSummary]
    site_probes: list[dict[str, Any]]
    details: dict[str, dict[str, Any]]
    confounds: list[Confound]
    skipped: dict[str, list[str]]
    folds: dict[str, int]
    shared_sites: list[str]
    alerts: list[Alert]
    warnings: list[str]
    provenance: dict[str, Any]
    versions: dict[str, str]
    # The model that the report leads with.
    headline: str
    # Not stored: reading the file adds it, by `scoring`.
    rules: Rules
    # Target -> fold -> each member's share of the stack's weight.
    stack_weights: NotRequired[dict[str, dict[str, dict[str, float]]]]
    # Fold -> the candidate that was chosen.
    choices: NotRequired[dict[str, str]]
    brain_age: NotRequired[BrainAge]
    # Of a validation: what the model's own study estimated.
    expected: NotRequired[list[Score]]
