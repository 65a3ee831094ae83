"""Chooses the figures of a report, and gives each its name and caption."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import BEST, ModelId
from medkdu.evaluation.records import Score
from medkdu.evaluation.scores import MEAN
from medkdu.files import safe_name
from medkdu.reports import findings
from medkdu.reports.answers import scored_as
from medkdu.reports.content import Content
from medkdu.reports.figures import canvas, encoder_plots, forest_plots, prediction_plots
from medkdu.reports.figures.canvas import DAGGER
from medkdu.reports.figures.flow_diagram import diagram, flow_boxes
from medkdu.reports.findings import METRIC_NAMES
from medkdu.reports.thumbnails import data_uri

_MOST_PANELS = 24
_DOTS_AN_INCH = 300


@dataclass(frozen=True)
class Drawing:
    """A finished figure, in both formats."""

    name: str
    caption: str
    svg: bytes
    pdf: bytes

    @property
    def uri(self) -> str:
        return data_uri(self.svg, "image/svg+xml")


class _Plot(NamedTuple):
    """A figure that is not rendered yet. `scores` are those of the models that it shows."""

    name: str
    caption: str
    figure: Figure
    scores: Sequence[Score] = ()


def figure_name(kind: str, target: str, metric: str = "") -> str:
    """Return the name of a target's figure, by which its files and the page know it."""
    return "-".join(filter(None, [kind, safe_name(target), metric]))


def draw_all(content: Content) -> dict[str, Drawing]:
    """Return every figure of a report by its name, each as wide as one column of a journal."""
    with canvas.styled(canvas.FOR_A_COLUMN):
        return {plot.name: _rendered(plot, content) for plot in _plots(content)}


def _rendered(plot: _Plot, content: Content) -> Drawing:
    """Render a plot, with the notes on its scores."""
    canvas.add_notes(plot.figure, plot.scores, DAGGER, content.results["simulated"])
    svg, pdf = (canvas.saved(plot.figure, kind, _DOTS_AN_INCH) for kind in ("svg", "pdf"))
    return Drawing(plot.name, plot.caption, svg, pdf)


def _plots(content: Content) -> Iterator[_Plot]:
    yield _Plot("flow", "The flow of scans and subjects through the study.", diagram(flow_boxes(content)))
    if content.curves:
        caption = "Each fit's training, by epoch. Its features are measured on training scans, so this is no test."
        yield _Plot("training", caption, encoder_plots.training(content.curves))
    yield from _across_targets(content)
    if content.has_a_mean:
        yield from _of_scores(content, MEAN, "the mean over the targets")
    for target in content.held_out.targets:
        yield from _of_scores(content, target.name, target.name)
        yield from _of_predictions(content, target)
        yield from _of_the_leading_model(content, target)
    yield from _of_the_embedding(content)


def _across_targets(content: Content) -> Iterator[_Plot]:
    by_metric: dict[str, list[str]] = {}
    for name in content.results["targets"]:
        by_metric.setdefault(content.metrics(name)[0], []).append(name)
    for metric, names in by_metric.items():
        if len(names) < 2 or metric == "mae":
            continue
        rows = [{score["model"]: score for score in content.scores(name, metric)} for name in names]
        means: list[Score] = [
            score | {"value": float(np.mean([row[model]["value"] for row in rows]))}
            for model, score in rows[0].items()
            if all(model in row for row in rows)
        ]
        of_models = [[row[mean["model"]] for row in rows] for mean in forest_plots.strongest(means, len(names))]
        shown = [max(own, key=lambda score: len(score["marks"])) for own in of_models]
        caption = f"Held-out {METRIC_NAMES[metric]} for each target, with 95% intervals.{_only(shown, means)}"
        yield _Plot(f"targets-{metric}", caption, forest_plots.by_target(names, shown, of_models), shown)


def _only(shown: Sequence[Score], every: Sequence[Score]) -> str:
    return " Of the other models, only the strongest are shown." if len(shown) < len(every) else ""


def _of_scores(content: Content, target: str, subject: str) -> Iterator[_Plot]:
    for metric in content.metrics(target):
        own = content.scores(target, metric)
        kind = "Held-out"
        if findings.within_sites(content.results):
            kind = "Weighted mean within-site" if content.results["rules"].weights_sites else "Mean within-site"
        caption = f"{kind} {METRIC_NAMES[metric]} for {subject}, with 95% intervals."
        saved = scored_as(content.results, content.saved_model)
        in_bold = "each fold's choice, made as for the saved model" if saved == str(BEST) else "the saved model"
        caption += f" In bold is {in_bold}."
        figure = forest_plots.by_model(own, saved)
        yield _Plot(figure_name("scores", target, metric), caption, figure, own)
        sites = len(own[0]["by_site"])
        if sites > 1:
            shown = forest_plots.strongest(own, sites + 1)
            caption = f"Each site's {METRIC_NAMES[metric]} for {subject}, with 95% intervals.{_only(shown, own)}"
            yield _Plot(figure_name("sites", target, metric), caption, forest_plots.by_site(shown), shown)


def _of_predictions(content: Content, target: Target) -> Iterator[_Plot]:
    own = content.scores(target.name, content.metrics(target.name)[0])
    masks = {site: target.known & (content.held_out.sites == site) for site in own[0]["by_site"]}
    largest = sorted(masks, key=lambda site: -masks[site].sum())[:_MOST_PANELS]
    sites = {site: masks[site] for site in sorted(largest)}
    where = f" at the {len(sites)} largest of {len(masks)} sites" if len(sites) < len(masks) else ""
    stored = content.held_out.predictions[target.name]
    predicted = [(score, stored[ModelId.parse(score["model"])][0]) for score in own]
    _, leading = predicted[0]

    # A target that is scored by accuracy may have only one class at a site, and so no curve.
    if target.kind == "binary" and "auc" in target.metrics:
        figure = prediction_plots.roc_curves(target, predicted, sites)
        yield _Plot(figure_name("roc", target.name), f"ROC curves for {target.name}{where}.", figure, own)
        figure = prediction_plots.precision_recall_curves(target, predicted, sites)
        caption = f"Precision-recall curves for {target.name}{where}. The level line is the prevalence."
        yield _Plot(figure_name("precision-recall", target.name), caption, figure, own)
    else:
        draw = prediction_plots.confusion if target.classes else prediction_plots.scatter
        caption = f"Predicted against true {target.name}{where}."
        yield _Plot(figure_name("predicted", target.name), caption, draw(target, leading, sites), own[:1])


def _of_the_leading_model(content: Content, target: Target) -> Iterator[_Plot]:
    name = target.name
    figure = prediction_plots.calibration(content.results["details"][name]["calibration"], name)
    caption = f"Calibration for {name}: all held-out scans, in bins of equal size."
    yield _Plot(figure_name("calibration", name), caption, figure, [content.leading_score(name)])

    fewer = content.by_label_budget(name)
    if fewer:
        figure = forest_plots.by_labels(fewer, content.results["provenance"]["labelled"])
        caption = f"Scores for {name} by the number of labelled subjects, with 95% intervals."
        yield _Plot(figure_name("labels", name), caption, figure, [own[1] for own in fewer.values()])

    if name in content.maps:
        mean_map = content.maps[name]
        caption = (
            f"The saved model's mean occlusion map for {name}, over {mean_map.scans} scans that it was "
            "fitted on. Red regions move a score toward the truth, and blue ones away. It describes the model, and is "
            "no test of anatomy. Regions and table columns are in no map."
        )
        yield _Plot(figure_name("map", name), caption, encoder_plots.mean_map(mean_map.background, mean_map.values))


def _of_the_embedding(content: Content) -> Iterator[_Plot]:
    plane = encoder_plots.plane_of(content.embedding.features) if content.embedding else None
    if plane is None or content.embedding is None:
        return
    rows = content.embedding.rows
    about = f"The first two principal components of the pretrained encoder's features of {len(rows):,} scans"
    caution = ""
    if len(content.results["provenance"]["fits"]) > 1:
        caution = " This is the encoder of all folds, which was trained on these scans, so it is no held-out result."
    if "choices" in content.results:
        caution += " It is the base recipe's encoder, and no candidate's."
    sites = content.held_out.sites[rows]
    if len(set(sites)) > 1:
        yield _Plot("embedding", f"{about}, by site.{caution}", encoder_plots.plane_by_group(plane, sites))
    for target in content.held_out.targets:
        values = target.values[rows]
        if target.classes:
            names = np.array([*target.classes, ""])[np.nan_to_num(values, nan=-1).astype(int)]
            figure = encoder_plots.plane_by_group(plane, names)
        else:
            figure = encoder_plots.plane_by_value(plane, values, target.name)
        yield _Plot(figure_name("embedding", target.name), f"{about}, by {target.name}.{caution}", figure)
