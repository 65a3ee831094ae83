"""Refuses an evaluation that would fail after training, or would mislead."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor

from medkdu import plugins
from medkdu.errors import InputError
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import DEMOGRAPHICS, INITIAL
from medkdu.evaluation.nonlinear_probes import MOST_ROWS_FOR_AN_SVM
from medkdu.study.checks.leaks import targets_in_prior
from medkdu.study.feature_sources import covariates_for
from medkdu.study.labels import check_label_counts
from medkdu.study.lineup import Lineup, learned_labels_elsewhere
from medkdu.study.plan import Plan
from medkdu.study.probing import estimator_named

_FEWEST_CONTROLS = 10
_ROWS_OF_NOISE = 200


def check_evaluation(plan: Plan, lineup: Lineup, is_candidate: bool) -> None:
    _check_probe(plan)
    _check_controls(plan)
    check_label_counts(plan)
    if plan.config.eval.trial_epochs and plan.config.eval.label_budgets:
        key = plan.config.eval.budget_key
        raise InputError(f"{key} would mislead, since eval.trial_epochs judges by all labels. Unset one.")
    if is_candidate or lineup.judged & {plan.model, INITIAL}:
        _require_an_encoder_that_can_be_judged(plan)
    if DEMOGRAPHICS in lineup.judged or DEMOGRAPHICS in lineup.leaves(lineup.saved):
        _check_covariates(plan)


def _check_probe(plan: Plan) -> None:
    settings = plan.config.eval
    rows = int((plan.final_split().train & plan.has_a_label).sum()) * (1 + settings.probe_views)
    if settings.probe == "svm" and rows > MOST_ROWS_FOR_AN_SVM:
        raise InputError(
            f"eval.probe=svm would be fitted on {rows:,} rows, past its limit of {MOST_ROWS_FOR_AN_SVM:,}. Use linear."
        )
    if not plugins.is_own(settings.probe):
        return
    estimator = estimator_named(settings.probe, settings.probe_options)
    for target in plan.targets:
        wanted, suits = ("classifier", is_classifier) if target.classes else ("regressor", is_regressor)
        if not suits(estimator):
            raise InputError(
                f'eval.probe={settings.probe} is no {wanted}, which the target "{target.name}" needs. Choose another, '
                "or score that target in a run of its own."
            )
        _try_on_noise(estimator, settings.probe, target, min(rows, _ROWS_OF_NOISE))


def _try_on_noise(estimator: Any, name: str, target: Target, rows: int) -> None:
    """scikit-learn checks an estimator's options only when it is fitted. Its other errors may be due to the noise."""
    noise = np.random.default_rng(0).normal(size=(rows, 4))
    truth = np.arange(rows) % len(target.classes) if target.classes else noise[:, 0]
    try:
        with warnings.catch_warnings(action="ignore"):
            clone(estimator).fit(noise, truth)
    except (TypeError, ValueError) as error:
        if isinstance(error, TypeError):  # as scikit-learn's error for a wrong option is
            raise InputError(f"eval.probe={name}: {error} Correct eval.probe_options.") from error


def _check_controls(plan: Plan) -> None:
    config = plan.config
    if not config.eval.controls:
        return
    (column,) = config.eval.controls
    is_control = pd.DataFrame({column: plan.columns.controls.astype(float)})
    if config.eval.label_budgets and targets_in_prior(is_control, plan.targets):
        raise InputError(
            f'{config.eval.budget_key} would mislead, since eval.controls uses all labels of "{column}". Unset it.'
        )
    for fold in np.unique(plan.units.folds).tolist():
        count = int((plan.split(fold).train & plan.columns.controls).sum())
        if count < _FEWEST_CONTROLS:
            raise InputError(
                f"eval.controls: without {plan.design.held_out(fold)} there are {count} controls to fit on, and the "
                f"least is {_FEWEST_CONTROLS}. Add some, or unset it."
            )


def _check_covariates(plan: Plan) -> None:
    for target in plan.targets:
        for part in targets_in_prior(covariates_for(plan, target), [target]).values():
            raise InputError(f'eval.covariates: the {part} gives away the target "{target.name}". Take it out.')


def _require_an_encoder_that_can_be_judged(plan: Plan) -> None:
    """What learned from the training scans' labels elsewhere cannot be trained again without an inner fold."""
    learned = learned_labels_elsewhere(plan)
    if learned:
        raise InputError(
            f"{learned} has learned from these training scans' labels, so they cannot judge it. Do without "
            "eval.stack, eval.with_covariates, eval.brain_age and select, and set eval.save=encoder."
        )
