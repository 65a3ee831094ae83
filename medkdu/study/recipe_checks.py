"""Refuses a recipe that would fail after hours of training, or whose evaluation would mislead."""

import math
import warnings
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import torch

from medkdu import plugins
from medkdu.cohort.label_draws import check_label_counts
from medkdu.cohort.labelled import LabelledCohort
from medkdu.cohort.leaks import targets_given_away
from medkdu.errors import InputError
from medkdu.evaluation.cross_validation import ModelChoices
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import DEMOGRAPHICS, INITIAL
from medkdu.evaluation.nonlinear_probes import MOST_ROWS_FOR_AN_SVM, estimator_named
from medkdu.images.modalities import modality_named
from medkdu.methods import Method
from medkdu.networks.encoders import check_network, check_shape
from medkdu.recipe.eval_keys import Eval
from medkdu.recipe.schema import Config
from medkdu.study.initial_weights import initial_network
from medkdu.study.study import Study, learned_labels_elsewhere
from medkdu.training import distributed
from medkdu.training.activations import bytes_per_sample, recompute_activations
from medkdu.training.hardware import Hardware, choose_hardware
from medkdu.training.objectives import Objective, each_view

_FEWEST_CONTROLS = 10
_ROWS_OF_NOISE = 200


def check_training(config: Config, method: Method) -> None:
    """Refuse settings of the training that do not go together, and an augmentation that cannot be built."""
    choose_hardware(config.train)
    method.check_recipe(config)
    trains_on_labels = method.needs_labels or (config.prior.supervised and config.train.epochs)
    if trains_on_labels and config.eval.label_budgets:
        raise InputError(
            f"{config.eval.budget_key} would mislead, since this encoder is trained on all labels. Unset it."
        )
    if config.train.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs a package that is not installed. Run: pip install tensorboard")
    modality_named(config.modality).augmentation(config)
    if not config.eval.targets:
        _check_pretraining_alone(config, method)


def check_encoder(config: Config, method: Method) -> list[str]:
    """Refuse a network that does not fit the images or the GPU, and return warnings."""
    check_network(config)
    require_gpu_memory(config, method, choose_hardware(config.train))
    return list(check_shape(config.model, config.image.shape))


def require_images(config: Config, command: str) -> None:
    if not config.traits.has_images:
        raise InputError(f"medkdu {command} is for an encoder, and modality=table has none. Use medkdu run.")


def _check_pretraining_alone(config: Config, method: Method) -> None:
    if method.needs_labels:
        raise InputError(f"method={method.name} trains on the targets. Name them in eval.targets, or choose another.")
    if config.pretrain_data.given:
        raise InputError(
            "Without eval.targets nothing is scored, and the encoder is pretrained on data. Name the cohort there, "
            "and set pretrain_data=null."
        )


class _EncoderAlone(Objective):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def encode(self, views: torch.Tensor) -> torch.Tensor:
        return each_view(self.encoder, views)


def require_gpu_memory(config: Config, method: Method, hardware: Hardware) -> None:
    """Refuse a batch whose activations alone are more than the card has."""
    train = config.train
    if hardware.device.type != "cuda" or train.micro_batch == "auto" or not train.epochs or method.vae(config):
        return
    samples = math.ceil(train.batch_size / distributed.world_size())
    samples = min(samples, train.micro_batch or samples)
    needed = samples * activation_bytes(config, method, hardware)
    total = torch.cuda.mem_get_info(hardware.device)[1]
    if needed > total:
        raise InputError(
            f"A step on {samples} samples at once needs over {needed / 2**30:.1f} GiB, and the "
            f"{torch.cuda.get_device_name(hardware.device)} has {total / 2**30:.1f}. Add train.micro_batch=auto."
        )


def activation_bytes(config: Config, method: Method, hardware: Hardware) -> float:
    """Return the most that the encoder needs for one sample's views in a training step."""
    objective = _EncoderAlone(method.parts(config, initial_network(config, None)).encoder)
    if config.train.checkpointing:
        recompute_activations(objective)
    # The processes check one after another, so no batch norm may wait for the others.
    with distributed.single_process():
        hardware.place(objective.train())
    views = torch.zeros(2, method.views or config.train.views, *config.input_shape, device=hardware.device)
    return bytes_per_sample(objective, views, hardware)


def check_evaluation(study: Study, choices: ModelChoices, is_candidate: bool) -> None:
    """Refuse an evaluation that would fail after training, or would mislead."""
    data, settings = study.data, study.config.eval
    _check_probe(data, settings)
    _check_controls(data, settings)
    check_label_counts(data, study.config)
    if settings.trial_epochs and settings.label_budgets:
        raise InputError(
            f"{settings.budget_key} would mislead, since eval.trial_epochs judges by all labels. Unset one."
        )
    is_judged = is_candidate or choices.judged & {study.model, INITIAL}
    if is_judged and (learned := learned_labels_elsewhere(study)):
        raise InputError(
            f"{learned} has learned from these training scans' labels, so they cannot judge it. Do without "
            "eval.stack, eval.with_covariates, eval.brain_age and select, and set eval.save=encoder."
        )
    if DEMOGRAPHICS in choices.judged or DEMOGRAPHICS in choices.leaves(choices.saved):
        _check_covariates(data)


def _check_probe(data: LabelledCohort, settings: Eval) -> None:
    rows = int((data.final_split().train & data.has_a_label).sum()) * (1 + settings.probe_views)
    if settings.probe == "svm" and rows > MOST_ROWS_FOR_AN_SVM:
        raise InputError(
            f"eval.probe=svm would be fitted on {rows:,} rows, past its limit of {MOST_ROWS_FOR_AN_SVM:,}. Use linear."
        )
    if not plugins.is_own(settings.probe):
        return
    from sklearn.base import is_classifier, is_regressor

    estimator = estimator_named(settings.probe, settings.probe_options)
    for target in data.targets:
        wanted, suits = ("classifier", is_classifier) if target.classes else ("regressor", is_regressor)
        if not suits(estimator):
            raise InputError(
                f'eval.probe={settings.probe} is no {wanted}, which the target "{target.name}" needs. Choose another, '
                "or score that target in a run of its own."
            )
        _try_on_noise(estimator, settings.probe, target, min(rows, _ROWS_OF_NOISE))


def _try_on_noise(estimator: Any, name: str, target: Target, rows: int) -> None:
    """Fit an estimator, which is when scikit-learn checks its options. Its other errors may be due to the noise."""
    from sklearn.base import clone

    noise = np.random.default_rng(0).normal(size=(rows, 4))
    truth = np.arange(rows) % len(target.classes) if target.classes else noise[:, 0]
    try:
        with warnings.catch_warnings(action="ignore"):
            clone(estimator).fit(noise, truth)
    except (TypeError, ValueError) as error:
        if isinstance(error, TypeError):  # as scikit-learn's error for a wrong option is
            raise InputError(f"eval.probe={name}: {error} Correct eval.probe_options.") from error


def _check_controls(data: LabelledCohort, settings: Eval) -> None:
    if not settings.controls:
        return
    (column,) = settings.controls
    is_control = pd.DataFrame({column: data.columns.controls.astype(float)})
    if settings.label_budgets and targets_given_away(is_control, data.targets):
        raise InputError(
            f'{settings.budget_key} would mislead, since eval.controls uses all labels of "{column}". Unset it.'
        )
    for fold in data.tested_folds:
        count = int((data.split(fold).train & data.columns.controls).sum())
        if count < _FEWEST_CONTROLS:
            raise InputError(
                f"eval.controls: without {data.design.held_out(fold)} there are {count} controls to fit on, and the "
                f"least is {_FEWEST_CONTROLS}. Add some, or unset it."
            )


def _check_covariates(data: LabelledCohort) -> None:
    for target in data.targets:
        for part in targets_given_away(data.covariates_of(target), [target]).values():
            raise InputError(f'eval.covariates: the {part} gives away the target "{target.name}". Take it out.')
