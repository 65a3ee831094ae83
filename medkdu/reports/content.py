"""What a report shows. All of it can be read from a finished run's folder."""

from dataclasses import dataclass, field

import numpy as np
from markupsafe import Markup

from medkdu.data.seen import NO_SITE
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import ModelId
from medkdu.evaluation.records import Comparison, Results, Score
from medkdu.evaluation.scores import MEAN, Predictions, scores_at_thresholds
from medkdu.model.info import EncoderInfo
from medkdu.recipe.schema import Config
from medkdu.reports.findings import Record, headline_model


@dataclass(frozen=True)
class MeanMap:
    """`values` lie on `background`'s grid. The first release did not store how many `scans` they are the mean of."""

    background: np.ndarray
    values: np.ndarray
    scans: int | None


@dataclass(frozen=True)
class HeldOut:
    """The held-out scans that have a label. Every array has a row for each."""

    ids: np.ndarray
    sites: np.ndarray
    subjects: np.ndarray
    folds: np.ndarray
    targets: list[Target]
    predictions: Predictions


@dataclass(frozen=True)
class CohortFacts:
    """
    Attributes:
        rows: Those of its table: one for each site and fold, and then the total.
        left_out: How many scans were left out, by reason. None in a run that did not count them.
        rows_left_out: How many rows of the table were, where a row stands for several scans.
        datasets: The public data sets that it was recognised as.
        covariates: Their names.
        has_families: Several of its people count as one subject in folds and intervals.
    """

    rows: list[Record]
    scans: int
    subjects: int
    sites: int
    left_out: dict[str, int] | None = None
    rows_left_out: dict[str, int] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    has_families: bool = False


@dataclass(frozen=True)
class Embedding:
    """The saved encoder's `features` of some held-out scans, which are `rows` of `HeldOut`."""

    rows: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Content:
    """
    Attributes:
        pretraining: The cohort of `pretrain_data`.
        start: What `model.weights` were trained on, where all of that is on record.
        config, recipe: The run's recipe, and its text. A validation has none.
        saved: What its model.json holds.
        curves: Objective -> fit -> the loss of each epoch.
    """

    title: str
    results: Results
    held_out: HeldOut
    cohort: CohortFacts
    pretraining: CohortFacts | None = None
    start: CohortFacts | None = None
    config: Config | None = None
    recipe: str = ""
    saved: EncoderInfo | None = None
    curves: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    maps: dict[str, MeanMap] = field(default_factory=dict)
    embedding: Embedding | None = None
    diagnosis: Markup = field(default_factory=Markup)

    @property
    def headline(self) -> str:
        return headline_model(self.results)

    @property
    def has_a_mean(self) -> bool:
        """Whether the mean over the targets was scored."""
        return MEAN not in self.results["targets"] and bool(self.metrics(MEAN))

    @property
    def is_split_by_site(self) -> bool:
        """Whether no site of a fixed split has both training and test scans."""
        train, test = ({row["site"] for row in self.cohort.rows if row["fold"] == part} for part in ("train", "test"))
        return bool(train) and train.isdisjoint(test) and NO_SITE not in train | test

    @property
    def cohort_rows(self) -> list[Record]:
        """The cohort's table, with a further row for each other cohort that the encoder was trained on."""
        rows = list(self.cohort.rows)
        for title, cohort in (("Pretraining cohort", self.pretraining), ("Behind the starting weights", self.start)):
            if cohort:
                total = cohort.rows[-1]
                columns = {name: total["columns"].get(name, "–") for name in rows[0]["columns"]}
                sites = f" ({cohort.sites} sites)" if cohort.sites > 1 else ""
                rows.append(total | {"site": title + sites, "fold": "", "columns": columns})
        return rows

    def metrics(self, target: str) -> list[str]:
        return list(dict.fromkeys(score["metric"] for score in self.results["scores"] if score["target"] == target))

    def scores(self, target: str, metric: str) -> list[Score]:
        """Return those of the models that had all labels, the headline's first."""
        own = [score for score in self.results["scores"] if (score["target"], score["metric"]) == (target, metric)]
        own = [score for score in own if ModelId.parse(score["model"]).has_all_labels]
        return sorted(own, key=lambda score: score["model"] != self.headline)

    def leading_score(self, target: str) -> Score:
        return self.scores(target, self.metrics(target)[0])[0]

    def comparisons(self, target: str, metric: str) -> dict[str, Comparison]:
        """Return the headline's difference from each baseline."""
        wanted = (self.headline, target, metric)
        own = [
            each for each in self.results["comparisons"] if (each["model"], each["target"], each["metric"]) == wanted
        ]
        return {each["baseline"]: each for each in own}

    def operating_point(self, target: Target) -> Record | None:
        """Return the headline's errors at its thresholds. An earlier release stored no predictive values."""
        stored = self.results["details"][target.name]["operating"]
        if not stored or "ppv" in stored:
            return stored
        held_out = self.held_out
        thresholds = {int(fold): value for fold, value in stored["thresholds"].items()}
        predicted = held_out.predictions[target.name][ModelId.parse(self.headline)][0]
        units = Units(held_out.sites, held_out.subjects, held_out.folds)
        return scores_at_thresholds(target, predicted, thresholds, units) | stored
