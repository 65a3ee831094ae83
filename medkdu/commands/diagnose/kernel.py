"""Judges a prior's kernel on one fold's training scans."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from medkdu.commands.diagnose.sample import Sample
from medkdu.errors import InputError
from medkdu.evaluation import theory
from medkdu.losses.kernels import is_collapsed, is_off, kept_share, kernel_matrix
from medkdu.runs.folder import FitFolder
from medkdu.study.fits import Fit
from medkdu.study.pretraining import Pretraining, first_batches, solve_kernel

_SIGMAS = np.logspace(-1.5, 1.5, 13)


def judge_kernel(
    training: Pretraining, fit: Fit, folder: FitFolder, sample: Sample, edges: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the figures of a fitted prior, and the kernel matrix at the σ that training would use."""
    loss = training.config.loss
    scored = folder.scored_prior()
    if scored is None:
        kind = training.config.prior.kind
        raise InputError(f"The {kind} prior does not cover the labelled scans. Choose one that does.")

    by_rows = training.method.kernel_by_rows
    values = torch.from_numpy(folder.training_prior().rows(fit.train.cohort.ids))
    batches = first_batches(training.batches(fit, folder), values)
    solved = solve_kernel(loss, batches, by_rows)
    sigma = solved["sigma"]
    shares = []
    for other_sigma in (sigma * _SIGMAS).tolist() if sigma else ():
        shares.append([other_sigma, kept_share(batches[:2], loss.kernel, other_sigma, loss.ridge, by_rows)])

    kernel = kernel_matrix(torch.from_numpy(scored.rows(sample.scans.cohort.ids)), loss.kernel, sigma or 1.0).numpy()
    spectrum = np.linalg.eigvalsh(kernel)[::-1].clip(0)
    sites = sample.scans.cohort.sites
    site_purity = purity_across_sites = None
    if len(set(sites)) > 1:
        site_purity = theory.purity(kernel, sites)
        purity_across_sites = theory.purity(kernel, sample.labels, sites != sites[:, None])
    figures = solved | {
        "label_purity": theory.purity(kernel, sample.labels),
        "site_purity": site_purity,
        "label_purity_across_sites": purity_across_sites,
        "graph": theory.epsilon_graph(kernel, sample.labels, edges),
        "connecting": theory.connecting_epsilon(kernel, sample.labels),
        "spectrum": (spectrum / spectrum.sum())[:200].tolist(),
        "shares": shares,
    }
    return figures | {"warnings": list(_warnings(figures, loss.ridge, by_rows))}, kernel


def _above_chance(purity: dict[str, float]) -> float:
    return (purity["value"] - purity["chance"]) / (1 - purity["chance"])


def _warnings(found: dict[str, Any], ridge: float | None, by_rows: bool) -> Iterator[str]:
    if is_off(found["share"], found["batch_size"], ridge, by_rows):
        yield "The kernel is off: it is nearly the identity. Raise loss.sigma, or lower loss.share."
    if is_collapsed(found["share"], found["batch_size"]):
        yield "The kernel has collapsed: all centroids merge. Lower loss.sigma, or raise loss.share."
    if found["site_purity"] and _above_chance(found["site_purity"]) > max(0.2, _above_chance(found["label_purity"])):
        yield "The kernel encodes the site more than the label. prior.remove=site takes out its linear part."
