"""A source of features, and the fit of its probes on one split."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from medkdu.evaluation.confounds import CovariateEffect, harmonised
from medkdu.evaluation.linear_models import take_rows
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.outcomes import Outcome
from medkdu.evaluation.probes import Learner, Probe, fit_probe
from medkdu.evaluation.splits import Draw, Split

# A split -> some columns of the table as numbers, with a row for every scan.
Covariates = Callable[[Split], np.ndarray]


@dataclass(frozen=True)
class Adjustment:
    """What is taken out of features before a probe gets them.

    Attributes:
        harmonise: How the training sites are moved together: "none", "centre" or "combat".
        adapt: The held-out sites are also scored after they have been moved.
        kept: The covariates whose effect harmonising leaves in.
        removed: The covariates that are regressed out.
        controls: A mask of the scans that their effect is fitted on.
    """

    harmonise: str = "none"
    adapt: bool = False
    kept: Covariates | None = None
    removed: Covariates | None = None
    controls: np.ndarray | None = None


@dataclass(frozen=True)
class Adjusted:
    """Every scan's features, as a split's probes get them.

    Attributes:
        values: With the training sites moved together, and covariates regressed out, where the recipe asks.
        adapted: The same with the held-out sites moved too, if any were.
        views: Those of augmented views, if the probes are fitted on such.
        removed: What was regressed out.
    """

    values: np.ndarray
    adapted: np.ndarray | None = None
    views: np.ndarray | None = None
    removed: CovariateEffect | None = None


@dataclass(frozen=True, kw_only=True)
class FeatureSource:
    """Anything that probes are fitted on: an encoder, a table's columns, or another baseline.

    Attributes:
        model: The name that its probes are scored under.
        targets: Those that it is scored on.
        standardise: Whether a probe scales each feature to one variance.
        learner: The kind of probe, if it is not linear.
        has_inner_fits: `features` learns from the labels, and so gives other features for each inner split.
    """

    model: ModelId
    targets: list[Target]
    adjustment: Adjustment = Adjustment()
    standardise: bool = True
    learner: Learner | None = None
    has_inner_fits: bool = False

    def features(self, split: Split) -> np.ndarray:
        """Learn from the split's training rows alone, and return a row of features for every scan."""
        raise NotImplementedError

    def views(self, split: Split) -> np.ndarray | None:
        """Return (scans, views, features) of augmented views, if the probes are fitted on those too."""
        return None

    def adjusted(self, split: Split, plain: np.ndarray | None = None) -> Adjusted:
        """Return the features as the split's probes get them. `plain` is `features(split)`, if that is at hand."""
        adjustment = self.adjustment
        plain = self.features(split) if plain is None else plain
        values, adapted, removed = plain, None, None
        if adjustment.harmonise != "none":
            kept = adjustment.kept(split) if adjustment.kept else None
            adapted = harmonised(adjustment.harmonise, plain, split.sites, split.train, kept)
            values = np.where(split.train[:, None], adapted, plain)
        if adjustment.removed:
            rows = split.train if adjustment.controls is None else split.train & adjustment.controls
            rows = rows if rows.any() else split.train  # an inner split may hold out every control
            covariates = adjustment.removed(split)
            removed = CovariateEffect.fit(covariates[rows], values[rows], split.sites[rows])
            effect = removed(covariates)
            values = values - effect
            adapted = None if adapted is None else adapted - effect
        views = self.views(split)
        if views is not None:  # a scan's views are moved as far as the scan is
            views = views + (values - plain)[:, None]
        return Adjusted(values, adapted, views, removed)

    def fit(self, split: Split, draws: Mapping[Draw, Split], is_judged: bool) -> Iterator[Outcome]:
        """Fit a probe for each draw of the labels and each target, and yield its held-out predictions.

        Args:
            draws: For each draw, `split` with only the labelled scans as its training rows.
            is_judged: Also predict those scans, each by a fit without it, so that the model can be weighed or chosen.
        """
        plain = self.features(split)
        adjusted = self.adjusted(split, plain)
        for draw, with_labels in draws.items():
            model = self.model.with_budget(draw.budget)
            inner = self._inner_predictions(split, with_labels, plain) if is_judged else {}
            for target in self.targets:
                probe = self._probe(with_labels, target, adjusted)
                predicted = _decide(probe, adjusted.values[split.held_out])
                outcome = Outcome(target.name, model, draw.number, predicted, probe, probe.threshold)
                yield replace(outcome, inner=inner.get(target.name), merits=probe.merits)
                if self.adjustment.adapt and adjusted.adapted is not None:
                    predicted = _decide(probe, adjusted.adapted[split.held_out])
                    yield replace(outcome, model=model.with_variant(Variant.ADAPTED), predicted=predicted)

    def _probe(self, split: Split, target: Target, adjusted: Adjusted) -> Probe:
        return fit_on(split, target, adjusted.values, self.standardise, self.learner, adjusted.views)

    def _inner_predictions(self, split: Split, with_labels: Split, plain: np.ndarray) -> dict[str, np.ndarray]:
        """Return each target's predictions for the rows of `with_labels.train`, from the whole fit without them."""
        count = int(with_labels.train.sum())
        predictions = {
            target.name: np.full((count, len(target.classes)) if target.classes else count, np.nan)
            for target in self.targets
        }
        for inner in with_labels.for_weighing():
            # Features are adjusted by the unlabelled training scans too, as they are for the outer fold.
            every_scan = replace(inner, train=split.train & ~inner.held_out)
            adjusted = self.adjusted(every_scan, None if self.has_inner_fits else plain)
            for target in filter(inner.can_fit, self.targets):
                predicted = self._probe(inner, target, adjusted).decide(adjusted.values[inner.held_out])
                predictions[target.name][inner.held_out[with_labels.train]] = predicted
        return predictions


def _decide(probe: Probe, features: np.ndarray) -> np.ndarray:
    # The saved model's split holds out no scan, and scikit-learn refuses to predict none.
    return probe.decide(features) if len(features) else probe.decide(probe.mean[None])[:0]


def fit_on(
    split: Split,
    target: Target,
    features: np.ndarray,
    standardise: bool = True,
    learner: Learner | None = None,
    views: np.ndarray | None = None,
) -> Probe:
    """Fit on the split's training rows that have a label, and on their `views` (scans, views, features) if given."""
    rows = np.flatnonzero(split.train & target.known)
    fitted_on = take_rows(features, rows)
    if views is not None:
        fitted_on = np.concatenate([features[rows, None], views[rows]], axis=1).reshape(-1, features.shape[1])
        rows = rows.repeat(1 + views.shape[1])  # a scan's views are its subject's, and so share its inner fold
    return fit_probe(
        fitted_on,
        target.values[rows],
        len(target.classes),
        split.sites[rows],
        split.subjects[rows],
        standardise,
        target.metrics[0],
        learner,
        split.whole_sites[rows],
    )
