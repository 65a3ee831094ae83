"""Prior, pretraining and embedding for one fit. Each step reads its file if that is already there."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from medkdu.config.schema import Config
from medkdu.core.bandwidth import kept_share, solve_sigma
from medkdu.core.losses import KernelDecoupledUniformity
from medkdu.core.seeds import seeded
from medkdu.data.features import Features
from medkdu.errors import TrainingError
from medkdu.files import read_json, write_json
from medkdu.models.encoders import ENCODERS, projection_head
from medkdu.study.folder import RunFolder
from medkdu.study.plan import Fit, Plan
from medkdu.training import inference, loop
from medkdu.training.batches import Batches
from medkdu.training.checkpoints import load_weights, save_weights
from medkdu.training.objectives import UniformityObjective

_BATCHES_FOR_SIGMA = 8


def prior(plan: Plan, run: RunFolder, fit: Fit) -> tuple[Features, Features] | None:
    """The prior of the scans that `fit` learns from, and of the scored cohort."""
    if plan.prior is None:
        return None
    folder, settings = run.fit(fit.name), plan.config.prior
    paths = [folder / "prior-train.safetensors", folder / "prior.safetensors"]
    if not all(path.exists() for path in paths):
        transform = plan.prior.fit(fit.train, folder / settings.kind)
        seen = None if plan.prior.seen is None else [*fit.train.cohort.subjects.tolist(), *plan.prior.seen]
        train, scored = transform(fit.train).astype(float), transform(plan.scans).astype(float)
        if plan.prior.standardise if settings.standardise is None else settings.standardise:
            mean, spread = train.mean(0), np.where(np.ptp(train, axis=0) > 0, train.std(0), 1.0)
            train, scored = (train - mean) / spread, (scored - mean) / spread
        if not np.ptp(train, axis=0).any():
            raise TrainingError(f"{folder}: the prior is the same for every scan. Check the prior's settings.")
        for path, scans, values in zip(paths, (fit.train, plan.scans), (train, scored), strict=True):
            Features(scans.cohort.ids.tolist(), values, f"{settings.kind} prior", seen).save(path)
    return Features.load(paths[0]), Features.load(paths[1])


def pretrain(plan: Plan, run: RunFolder, fit: Fit) -> nn.Module:
    config, folder = plan.config, run.fit(fit.name)
    encoder, weights = initial_encoder(config), folder / "encoder.safetensors"
    if weights.exists():
        load_weights(weights, encoder)
        return encoder
    batches = Batches(fit.train, config.train.batch_size, config.seed, config.train.views, plan.augmentation)
    values, sigma = None, None
    if config.method == "kdu" and (features := prior(plan, run, fit)):
        values = torch.tensor(features[0].rows(fit.train.cohort.ids))
        sigma = _kernel(config, batches, values, folder / "kernel.json")["sigma"]
    loss = KernelDecoupledUniformity(config.loss.kernel, sigma or 1.0, config.loss.t, config.loss.ridge)
    with seeded(config.seed, "head"):
        width = ENCODERS[config.model.encoder].width
        head = projection_head(width, config.model.head_hidden, config.model.head_out)
    loop.train(UniformityObjective(encoder, head, loss), batches, config.train, folder / config.method, values)
    save_weights(weights, encoder, {"encoder": config.model.encoder})
    return encoder


def embed(plan: Plan, run: RunFolder, fit: Fit) -> Features:
    seen = fit.train.cohort.subjects.tolist()
    if plan.config.method == "kdu" and (features := prior(plan, run, fit)):
        seen = features[0].fitted_on
    return _embedding(plan, run.fit(fit.name), lambda: pretrain(plan, run, fit), seen)


def embed_untrained(plan: Plan, run: RunFolder) -> Features:
    return _embedding(plan, run.fit("random"), lambda: initial_encoder(plan.config), [])


def initial_encoder(config: Config) -> nn.Module:
    """Where every fit starts, and so also the `random` baseline."""
    with seeded(config.seed, "encoder"):
        return ENCODERS[config.model.encoder].build()


def _embedding(plan: Plan, folder: Path, encoder: Callable[[], nn.Module], seen: list[str] | None) -> Features:
    path = folder / "embedding.safetensors"
    if not path.exists():
        values = inference.embed(encoder(), plan.scans, plan.config.train, f"Embedding with {folder.name}")
        Features(plan.cohort.ids.tolist(), values, f"{plan.config.model.encoder}, {folder.name}", seen).save(path)
    return Features.load(path)


def _kernel(config: Config, batches: Batches, values: torch.Tensor, path: Path) -> dict[str, Any]:
    """σ and the share that it keeps, measured on the first batches of training."""
    if not path.exists():
        loss = config.loss
        rows = [batch for epoch in range(_BATCHES_FOR_SIGMA) for batch in batches.rows(epoch)]
        sample = [values[batch] for batch in rows[:_BATCHES_FOR_SIGMA]]
        sigma = None if loss.kernel == "cosine" else loss.sigma
        if isinstance(sigma, str):
            sigma = solve_sigma(sample, loss.kernel, loss.share, loss.ridge)
        share = kept_share(sample, loss.kernel, sigma or 1.0, loss.ridge)
        write_json(path, {"kernel": loss.kernel, "sigma": sigma, "share": share, "batch_size": len(rows[0])})
    return read_json(path)
