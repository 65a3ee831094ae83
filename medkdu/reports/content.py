"""What a report shows, and how that is read from the folder of a finished run or validation."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from medkdu import upgrade
from medkdu.cohort.labelled import LabelledCohort
from medkdu.data.feature_matrix import Features
from medkdu.data.seen import NO_SITE
from medkdu.evaluation.groups import first_of_each
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import DEMOGRAPHICS, ModelId, Variant
from medkdu.evaluation.new_site import rehearse
from medkdu.evaluation.records import Results, Score
from medkdu.evaluation.scores import MEAN, Predictions, Record, scores_at_thresholds
from medkdu.files import escape_formula, read_json, read_tensors
from medkdu.model.info import ModelInfo, read_info
from medkdu.priors import PRIORS
from medkdu.recipe.schema import TRAITS, Config
from medkdu.reports.answers import answers
from medkdu.reports.augmentations import uses_torchio
from medkdu.reports.cohorts import CohortFacts, read_cohorts, table_rows
from medkdu.reports.findings import has_covariates
from medkdu.reports.names import name_of
from medkdu.runs.folder import EMBEDDING, RunFolder
from medkdu.runs.predictions import FinishedRun, read_predictions
from medkdu.seeds import id_keys
from medkdu.training.checkpoints import EFFECTIVE_RANK, NEIGHBOURS, read_log

MAPS = "maps.safetensors"
_NEIGHBOUR_METRICS = {"accuracy": "accuracy", "auc": "AUC", "r": "correlation", "overlap": "share in common"}
_MOST_TARGETS_SIDE_BY_SIDE = 3
_MOST_SCANS_EMBEDDED = 2000
_DRAWS_OF_LOCAL_PEOPLE = 30


@dataclass(frozen=True)
class HeldOut:
    """The held-out scans that have a label. Every array has a row for each."""

    ids: np.ndarray
    sites: np.ndarray
    subjects: np.ndarray
    folds: np.ndarray
    targets: list[Target]
    predictions: Predictions

    @property
    def fold_count(self) -> int:
        return len(set(self.folds))

    def table_rows(self) -> list[Record]:
        return table_rows(self.sites, self.folds, self.subjects, self.targets, pd.DataFrame())


@dataclass(frozen=True)
class MeanMap:
    """The mean occlusion map of so many `scans`. Its `values` lie on the grid of the `background`."""

    background: np.ndarray
    values: np.ndarray
    scans: int | str


@dataclass(frozen=True)
class Embedding:
    """The saved encoder's `features` of some held-out scans, which are `rows` of `HeldOut`."""

    rows: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Content:
    """All that a report's page, figures, tables and texts are made from. A validation sets nothing from `config` on.

    Attributes:
        pretraining: The cohort of `pretrain_data`.
        start: What `model.weights` were trained on, where all of that is on record.
        answers: The short answer for each target.
        config, recipe: The run's recipe, and its text.
        saved: What its model.json holds.
        curves: A panel's title and unit -> fit -> epoch -> a loss, or a measure of the features.
        diagnosis: What its diagnosis.json holds.
    """

    title: str
    results: Results
    held_out: HeldOut
    cohort: CohortFacts
    pretraining: CohortFacts | None = None
    start: CohortFacts | None = None
    answers: dict[str, str] = field(default_factory=dict)
    config: Config | None = None
    recipe: str = ""
    saved: ModelInfo | None = None
    curves: dict[tuple[str, str], dict[str, dict[float, float]]] = field(default_factory=dict)
    maps: dict[str, MeanMap] = field(default_factory=dict)
    embedding: Embedding | None = None
    diagnosis: Record | None = None

    @property
    def headline(self) -> ModelId:
        return ModelId.parse(self.results["headline"])

    @property
    def has_a_mean(self) -> bool:
        """Whether the mean over the targets was scored."""
        return MEAN not in self.results["targets"] and bool(self.metrics(MEAN))

    @property
    def saved_model(self) -> str | None:
        """The id of the model that the run saved."""
        return self.saved.model if self.saved else None

    @property
    def has_many_targets(self) -> bool:
        """Whether the targets are too many for each to have a plot on the first screen."""
        return self.has_a_mean or len(self.results["targets"]) > _MOST_TARGETS_SIDE_BY_SIDE

    @property
    def versions(self) -> dict[str, str]:
        """The versions of the packages that this study has used."""
        unused = set()
        if not TRAITS[self.results["modality"]].has_images:
            unused = {"torch", "monai", "torchio", "nibabel"}
        elif self.config:
            if not self.config.traits.is_volume:
                unused.add("nibabel")
            if not uses_torchio(self.config):
                unused.add("torchio")
        return {name: version for name, version in self.results["versions"].items() if name not in unused}

    @property
    def shows_openbhb_score(self) -> bool:
        """Whether the study is of OpenBHB. Its challenge's score means little on other data."""
        return "openbhb" in self.cohort.datasets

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
        """Return those of the models that had as many labels as the headline, its own first."""
        own = [score for score in self.results["scores"] if (score["target"], score["metric"]) == (target, metric)]
        own = [score for score in own if ModelId.parse(score["model"]).budget == self.headline.budget]
        return sorted(own, key=lambda score: score["model"] != self.results["headline"])

    def leading_score(self, target: str) -> Score:
        return self.scores(target, self.metrics(target)[0])[0]

    def by_label_budget(self, target: str) -> dict[str, dict[float, Score]]:
        """Return model -> budget of labels -> its score, with all labels last. Empty if every model had them all."""
        metric = self.metrics(target)[0]
        by_model: dict[str, dict[float, Score]] = {}
        for score in self.results["scores"]:
            if (score["target"], score["metric"]) == (target, metric):
                model = ModelId.parse(score["model"])
                by_model.setdefault(str(model.with_budget(1)), {})[model.budget] = score
        return {
            model: {budget: own[budget] for budget in [*sorted(own.keys() - {1}), 1]}
            for model, own in by_model.items()
            if len(own) > 1
        }

    @cached_property
    def local_calibration(self) -> dict[str, list[dict[str, Any]]]:
        """Target -> how the headline does at a held-out site after `medkdu calibrate`, by the number of its people."""
        return {target.name: self._local_calibration(target) for target in self.held_out.targets}

    def _local_calibration(self, target: Target) -> list[dict[str, Any]]:
        if self.results["protocol"] != "sites" or target.kind == "multiclass":
            return []
        held_out = self.held_out
        order = id_keys(held_out.ids).argsort()
        rows = first_of_each(held_out.subjects, order[target.known[order]])
        predicted = held_out.predictions[target.name][self.headline][0]
        aucs = self.leading_score(target.name)["by_site"]
        table = rehearse(target.scored(rows), predicted[rows], held_out.sites[rows], aucs, _DRAWS_OF_LOCAL_PEOPLE)
        return [{str(name): value for name, value in row.items()} for row in table.to_dict("records")]

    def operating_point(self, target: Target) -> Record | None:
        """Return the headline's errors at its thresholds, if the target has two classes."""
        held_out = self.held_out
        predicted = held_out.predictions[target.name][self.headline][0]
        units = Units(held_out.sites, held_out.subjects, held_out.folds)
        compute = partial(scores_at_thresholds, target, predicted, units=units)
        return upgrade.operating_point(self.results["details"][target.name]["operating"], compute)


def as_shown(results: Results) -> Results:
    """Return results with each model's name, and without the models that only add covariates where there are none."""

    def is_shown(model: str, target: str) -> bool:
        parsed = ModelId.parse(model)
        needs_covariates = parsed.base == DEMOGRAPHICS.base or parsed.variant == Variant.COVARIATES
        return model == results["headline"] or not needs_covariates or has_covariates(results, target)

    shown = results.copy()
    shown["scores"] = [
        score | {"name": name_of(score["model"], results)}
        for score in results["scores"]
        if is_shown(score["model"], score["target"])
    ]
    shown["comparisons"] = [
        each
        for each in results["comparisons"]
        if is_shown(each["model"], each["target"]) and is_shown(each["baseline"], each["target"])
    ]
    shown["site_probes"] = [probe | {"name": name_of(probe["model"], results)} for probe in results["site_probes"]]
    return shown


def read_content(run: RunFolder, held_out: HeldOut | None = None) -> Content:
    """Read a folder that has its results. The predictions are read too, unless the caller still has them."""
    stored = run.read_results()
    results = as_shown(stored)
    held_out = held_out or _stored_held_out(run, results)
    cohorts = read_cohorts(run.path, results, held_out.table_rows)
    content = Content(
        run.path.name, results, held_out, cohorts["scored"], cohorts.get("pretraining"), cohorts.get("start")
    )
    if results["protocol"] == "external":
        return replace(content, answers=answers(stored))
    config = run.stored_config()
    info = read_info(run.model) if (run.model / "model.json").exists() else None
    saved = info if isinstance(info, ModelInfo) else None
    return replace(
        content,
        answers=answers(stored, saved.model if saved else None),
        config=config,
        recipe=run.recipe.read_text("utf-8") if run.recipe.exists() else "",
        saved=saved,
        curves=_curves(run, results),
        maps=_maps(run, config.colours),
        embedding=_embedding(run, results, held_out),
        diagnosis=read_json(run.diagnosis) if run.diagnosis.exists() else None,
    )


def held_out_of(data: LabelledCohort, predictions: Predictions, headline: ModelId) -> HeldOut:
    """Return the held-out scans of a study that has just been scored. Those without any label are left out."""
    rows = np.any([target.known for target in data.tested_targets], axis=0)
    tested = data.tested
    targets = [target.scored(rows) for target in data.tested_targets]
    kept = {
        name: {model: [draws[0][rows]] for model, draws in models.items() if model.budget == headline.budget}
        for name, models in predictions.items()
    }
    return HeldOut(tested.ids[rows], tested.sites[rows], tested.subjects[rows], data.units.folds[rows], targets, kept)


def _stored_held_out(folder: RunFolder, results: Results) -> HeldOut:
    """Return the same from a folder, which has a target's predictions only for the scans that have its label."""
    run = FinishedRun(folder.path, {}, None, results, read_predictions(folder.path, results))
    names = list(results["targets"])
    scans = pd.concat(map(run.scored_scans, names))
    scans = scans[~scans.index.duplicated()].sort_index()
    budget = ModelId.parse(results["headline"]).budget
    targets = []
    predictions: Predictions = {}
    for name in names:
        target = run.target(name)
        rows = scans.index.get_indexer(run.scored_scans(name).index)
        targets.append(replace(target, values=_spread(target.values, rows, len(scans), np.nan)))
        models = [model for model in map(ModelId.parse, run.marks(name)) if model.budget == budget]
        predictions[name] = {
            model: [_spread(run.predictions(target, str(model)), rows, len(scans), 0)] for model in models
        }

    sites = {site for score in results["scores"] for site in (*score["by_site"], *score["unscored_sites"])}
    as_typed = {escape_formula(site): site for site in sites}
    site_names = np.array([as_typed.get(site, site) for site in scans["site"]])
    folds = scans["fold"].to_numpy(str).astype(int)
    return HeldOut(scans.index.to_numpy(str), site_names, scans["subject"].to_numpy(str), folds, targets, predictions)


def _spread(values: np.ndarray, rows: np.ndarray, count: int, fill: float) -> np.ndarray:
    """Return `count` rows, of which `rows` hold the values."""
    whole = np.full((count, *values.shape[1:]), fill, float)
    whole[rows] = values
    return whole


def _curves(run: RunFolder, results: Results) -> dict[tuple[str, str], dict[str, dict[float, float]]]:
    """Return what `Content.curves` holds. Fine-tuning is left out."""
    curves: dict[tuple[str, str], dict[str, dict[float, float]]] = {}
    for fit in results["provenance"]["fits"]:
        for folder in sorted(run.fit(fit["name"]).path.glob("*/")):
            if folder.name.startswith("finetune"):
                continue
            for row in read_log(folder):
                for panel, value in _plotted(folder.name, row, results).items():
                    curves.setdefault(panel, {}).setdefault(fit["name"], {})[row["epoch"]] = value
    return curves


def _plotted(objective: str, row: dict[str, float], results: Results) -> dict[tuple[str, str], float]:
    """Return an epoch's value for each panel. The neighbours' scores are averaged over the targets of one metric."""
    values = {}
    title = objective.upper() if objective in PRIORS else name_of(results["method"], results)
    for column in PRIORS[objective].curves if objective in PRIORS else ("loss",):
        values[title if column == "loss" else f"{title} {column}", "training loss"] = row[column]
    if EFFECTIVE_RANK in row:
        values["Dimensions that the features use", "effective rank"] = row[EFFECTIVE_RANK]
    for metric, label in _NEIGHBOUR_METRICS.items():
        prefix = f"{NEIGHBOURS}_{metric}_"
        scores = {column.removeprefix(prefix): row[column] for column in row if column.startswith(prefix)}
        if scores:
            values[f"Nearest neighbours: {', '.join(scores)}", label] = float(np.mean(list(scores.values())))
    return values


def _maps(run: RunFolder, colours: int) -> dict[str, MeanMap]:
    reference = run.model / "reference.safetensors"
    if not ((run.path / MAPS).exists() and reference.exists()):
        return {}
    maps, header = read_tensors(run.path / MAPS)
    background = read_tensors(reference)[0]["template"][:colours].mean(0)
    return {name: MeanMap(background, values, upgrade.maps_header(header)["scans"]) for name, values in maps.items()}


def _embedding(run: RunFolder, results: Results, held_out: HeldOut) -> Embedding | None:
    """Return the last fit's features of evenly spaced held-out scans."""
    fits = results["provenance"]["fits"]
    if not fits:
        return None
    path = run.fit(fits[-1]["name"]).path / EMBEDDING
    if not path.exists():
        return None
    features = Features.load(path)
    rows = np.arange(0, len(held_out.ids), math.ceil(len(held_out.ids) / _MOST_SCANS_EMBEDDED))
    # The ids of stored predictions are as a CSV file holds them.
    positions = pd.Series(range(len(features.ids)), list(map(escape_formula, features.ids)))
    chosen = positions[list(map(escape_formula, held_out.ids[rows].tolist()))].to_numpy()
    return Embedding(rows, np.asarray(features.values[chosen], np.float32))
