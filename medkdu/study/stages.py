"""The stages that train or encode. Each does nothing if its output is in the store, and needs those before it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from medkdu.data.feature_matrix import Features
from medkdu.data.scans import Scans
from medkdu.data.seen import Seen, SeenHashes
from medkdu.errors import TrainingError
from medkdu.files import write_json
from medkdu.losses.bandwidth import kept_share, solve_sigma
from medkdu.networks.weight_files import describe_encoder
from medkdu.priors.refine import fit_combination, fit_refinement
from medkdu.recipe.sections.training import Loss, Train
from medkdu.study.networks import empty_network
from medkdu.study.plan import Fit, PriorPlan, TrainingPlan
from medkdu.study.prior_cache import prior_values
from medkdu.study.start import initial_network
from medkdu.study.store import EMBEDDING, ENCODER, KERNEL, PRIOR_OF_SCORED_SCANS, PRIOR_OF_TRAINING_SCANS, VIEWS, Store
from medkdu.training import distributed, embedding
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import save_weights
from medkdu.training.pairing import across_sites

_BATCHES_FOR_SIGMA = 8
# Past any training's last epoch, so that the probes' views are new to the encoder.
_EPOCH_OF_VIEWS = 10**6


def fit_prior(store: Store, prior: PriorPlan, train: Scans, scored: Scans) -> None:
    """Fit the prior on `train`, and store its values for those scans and for the scored cohort."""
    if store.has(PRIOR_OF_TRAINING_SCANS):
        return
    values = prior_values(prior, train, scored, store.folder / prior.source.folder_name)
    if values is not None:
        _refine_and_save(store, prior, train, scored, *values)
    distributed.barrier()


def _refine_and_save(
    store: Store, prior: PriorPlan, train: Scans, scored: Scans, of_train: np.ndarray, of_scored: np.ndarray | None
) -> None:
    config = prior.source.config
    standardise = prior.source.standardise if config.prior.standardise is None else config.prior.standardise
    refine = fit_refinement(config, train, of_train, standardise)
    if prior.columns:
        refine = fit_combination(refine, prior.columns.given, train, of_train, config.prior.column_share)
    refined = refine(train, of_train)
    if not (np.ptp(refined, axis=0) > 1e-7 * np.abs(refined).max(0)).any():
        raise TrainingError(f"{store.folder}: the prior is the same for every scan. Check the prior's settings.")

    seen = prior.source.seen(train.cohort).also(train.cohort, [*prior.supervised, *prior.column_names(train.cohort)])
    source = str(scored.cohort.data.folder)
    if of_scored is not None:
        features = Features(scored.cohort.ids.tolist(), refine(scored, of_scored), source, seen)
        features.save(store.folder / PRIOR_OF_SCORED_SCANS)
    Features(train.cohort.ids.tolist(), refined, source, seen).save(store.folder / PRIOR_OF_TRAINING_SCANS)


def pretrain(store: Store, training: TrainingPlan, fit: Fit, seen: SeenHashes) -> None:
    """Train the fit's encoder, from its last checkpoint if there is one, and store it with whom it has `seen`."""
    if store.has(ENCODER):
        return
    config, method = training.config, training.method
    batches = batches_of(store, training, fit)
    guidance = None
    sigma = None
    if method.needs_prior:
        guidance = torch.from_numpy(store.training_prior().rows(fit.train.cohort.ids))
        sigma = _stored_sigma(store, training, first_batches(batches, guidance))
    elif method.needs_labels:
        guidance = torch.from_numpy(fit.labels)
    parts = method.parts(config, initial_network(config, training.start), sigma or 1.0, training.classes)
    network = method.train(parts, batches, guidance, store.folder / method.folder_name(config))
    if distributed.leads():
        save_weights(store.folder / ENCODER, network, describe_encoder(config, method.vae(config), seen.as_text()))
    distributed.barrier()


def trained_network(store: Store, training: TrainingPlan) -> nn.Module:
    """Return the network that `pretrain` stored."""
    return store.load_encoder(empty_network(training.config, training.method.vae(training.config)))


def embed(store: Store, network: Callable[[], nn.Module], scans: Scans, settings: Train, seen: Seen) -> None:
    """Store the features of every scan. The network is built only if they are missing."""
    if store.has(EMBEDDING):
        return
    values = embedding.embed(network(), scans, settings, f"Embedding with {store.folder.name}")
    if distributed.leads():
        features = Features(scans.cohort.ids.tolist(), values, str(scans.cohort.data.folder), seen)
        features.save(store.folder / EMBEDDING)
    distributed.barrier()


def embed_views(store: Store, network: Callable[[], nn.Module], scans: Scans, training: TrainingPlan) -> None:
    """Store the features of `eval.probe_views` augmented views of every scan."""
    config = training.config
    if not config.eval.probe_views or store.has(VIEWS):
        return
    module = network()
    batches = Batches(scans, 2, config.seed, 1, training.augmentation)

    def view(number: int, rows: list[int]) -> torch.Tensor:
        return batches.draw(_EPOCH_OF_VIEWS + number, rows)[:, 0]

    views = []
    for number in range(config.eval.probe_views):
        title = f"Embedding view {number + 1} with {store.folder.name}"
        views.append(embedding.embed(module, scans, config.train, title, partial(view, number)))
    if distributed.leads():
        Features(scans.cohort.ids.tolist(), np.stack(views, axis=1)).save(store.folder / VIEWS)
    distributed.barrier()


def batches_of(store: Store, training: TrainingPlan, fit: Fit) -> Batches:
    batches = training.method.batches(fit.train, training.config, training.augmentation)
    if not (training.config.train.pair_sites and training.uses_prior):
        return batches
    cohort = fit.train.cohort
    return replace(batches, partners=across_sites(store.training_prior().rows(cohort.ids), cohort.sites))


def first_batches(batches: Batches, values: torch.Tensor) -> list[torch.Tensor]:
    rows = (batch for epoch in range(_BATCHES_FOR_SIGMA) for batch in batches.rows(epoch))
    return [values[batch] for batch in islice(rows, _BATCHES_FOR_SIGMA)]


def solve_kernel(loss: Loss, sample: list[torch.Tensor], by_rows: bool) -> dict[str, Any]:
    """Return σ and the share that it keeps, measured on some batches of the prior."""
    sigma = None if loss.kernel == "cosine" else loss.sigma
    if isinstance(sigma, str):
        sigma = solve_sigma(sample, loss.kernel, loss.share, loss.ridge, by_rows)
    share = kept_share(sample, loss.kernel, sigma or 1.0, loss.ridge, by_rows)
    return {"kernel": loss.kernel, "sigma": sigma, "share": share, "batch_size": len(sample[0])}


def _stored_sigma(store: Store, training: TrainingPlan, sample: list[torch.Tensor]) -> float | None:
    """σ is solved once, so that a resumed training on another machine goes on with the same."""
    if distributed.leads() and store.kernel() is None:
        write_json(store.folder / KERNEL, solve_kernel(training.config.loss, sample, training.method.kernel_by_rows))
    distributed.barrier()
    kernel = store.kernel()
    assert kernel is not None
    return kernel["sigma"]
