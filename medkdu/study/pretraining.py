"""Trains a study's encoders, and embeds the cohort with them."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from medkdu.data.augmentation import Augmentation
from medkdu.data.feature_matrix import Features
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.seen import UNNAMED, Seen, SeenCohort, SeenHashes
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import INITIAL, RANDOM, ModelId
from medkdu.evaluation.splits import Split
from medkdu.evaluation.trials import can_judge
from medkdu.files import write_json
from medkdu.losses.kernels import kept_share, solve_sigma
from medkdu.methods.base import Method, Monitor
from medkdu.networks.encoders import empty_network, random_network
from medkdu.networks.weights import describe_encoder
from medkdu.recipe.schema import Config
from medkdu.recipe.training_keys import USUAL_SHARE
from medkdu.runs.folder import EMBEDDING, ENCODER, KERNEL, VIEWS, FitFolder
from medkdu.study.fits import Fit, Sample
from medkdu.study.initial_weights import InitialWeights, initial_network
from medkdu.study.monitor import FeatureMonitor, affordable_scans, scans_to_measure
from medkdu.study.prior import StudyPrior
from medkdu.training import distributed
from medkdu.training.batches import Batches, partners_across_sites
from medkdu.training.checkpoints import save_weights
from medkdu.training.embedding import embed
from medkdu.training.hardware import choose_hardware

# What kernel.json holds.
Kernel = dict[str, Any]

_BATCHES_FOR_SIGMA = 8
# Past any training's last epoch, so that the probes' views are new to the encoder.
_EPOCH_OF_VIEWS = 10**6
_NO_PEOPLE = (
    "The encoder was pretrained on files with no table, so the leak audit finds its images and their near-copies, and "
    "not other scans of the same people."
)


@dataclass(frozen=True)
class Pretraining:
    """How a study's encoders are trained, and on what.

    Attributes:
        start: The weights of `model.weights`, if it is set.
        scans, targets: Those of the cohort that is scored.
        separate: The scans of `pretrain_data`.
        fits: The last one becomes `model/`.
        inner_fits: For a fit that learns from the labels, those without each of its inner folds, if any are needed.
    """

    config: Config
    method: Method
    modality: Modality
    augmentation: Augmentation
    start: InitialWeights | None
    prior: StudyPrior | None
    scans: Scans
    targets: list[Target]
    separate: Scans | None
    fits: list[Fit]
    inner_fits: dict[str, list[Fit]] = field(default_factory=dict)

    @property
    def all_scans(self) -> list[Scans]:
        return [self.scans, self.separate] if self.separate else [self.scans]

    @property
    def classes(self) -> tuple[int, ...]:
        """A count for each target, 0 if it is continuous."""
        return tuple(len(target.classes) for target in self.targets)

    @property
    def uses_prior(self) -> bool:
        return self.method.uses_prior(self.config)

    @property
    def supervised(self) -> list[str]:
        """The targets that the prior contains."""
        return self.prior.supervised if self.prior else []

    @property
    def has_labelled_prior(self) -> bool:
        return self.uses_prior and (bool(self.supervised) or self.config.prior.supervised)

    @property
    def learns_from_labels(self) -> bool:
        """Whether the encoders are trained with the labels of the scored cohort's training scans."""
        return self.separate is None and (self.method.needs_labels or self.has_labelled_prior)

    def fit_of(self, fold: int) -> Fit:
        """Return the fit whose encoder is scored on a fold, or with -1 is saved."""
        return self.fits[-1] if fold < 0 else next(fit for fit in self.fits if fold in fit.folds)

    def fit_for(self, split: Split) -> Fit:
        """Return the fit whose encoder has not learned from the labels that `split` holds out."""
        fit = self.fit_of(split.fold)
        return self.inner_fits[fit.name][split.part] if split.part is not None and self.inner_fits else fit

    def with_inner_fits(self, fit: Fit) -> list[Fit]:
        return [fit, *self.inner_fits.get(fit.name, ())]

    def train(self, fit: Fit, folder: FitFolder) -> None:
        """Train a fit's encoder, from its last checkpoint if there is one, and store it with whom it has seen."""
        config, method = self.config, self.method
        seen = self.history(fit)
        # σ is stored, so that a resumed training on another machine goes on with the same.
        if method.has_kernel and distributed.is_main_process() and folder.kernel() is None:
            write_json(folder.path / KERNEL, self.kernel(fit, folder))
        distributed.barrier()
        if method.has_kernel:
            distributed.wait_for_files((folder.path / KERNEL).exists)
        monitor = self._monitor(fit, folder)
        network = self.train_with(fit, folder, folder.kernel(), folder.path / method.folder_name(config), monitor)
        if distributed.is_main_process():
            description = describe_encoder(config, method.vae(config), seen.as_text())
            hardware = choose_hardware(config.train)
            trained_on = {"device": str(hardware.device), "precision": hardware.precision}
            save_weights(folder.path / ENCODER, network, description | {"hardware": trained_on})

    def train_with(
        self, fit: Fit, folder: FitFolder, kernel: Kernel | None, checkpoints: Path, monitor: Monitor | None = None
    ) -> nn.Module:
        """Return the network that is trained with this kernel. `folder` holds the prior."""
        config, method = self.config, self.method
        guidance = None
        if method.needs_labels:
            guidance = torch.from_numpy(fit.labels)
        chose_no_kernel = kernel is not None and kernel["kernel"] is None
        if method.needs_prior and not chose_no_kernel:
            guidance = _prior_of(fit.train, folder)
        sigma = (kernel and kernel["sigma"]) or 1.0
        parts = method.parts(config, initial_network(config, self.start), sigma, self.classes)
        return method.train(parts, self.batches(fit, folder), guidance, checkpoints, monitor)

    def batches(self, fit: Fit, folder: FitFolder) -> Batches:
        batches = self.method.batches(fit.train, self.config, self.augmentation)
        if not (self.config.train.pair_sites and self.uses_prior):
            return batches
        cohort = fit.train.cohort
        return replace(batches, partners=partners_across_sites(folder.training_prior().rows(cohort.ids), cohort.sites))

    def _monitor(self, fit: Fit, folder: FitFolder) -> FeatureMonitor:
        """Return what watches the training: by the fit's labelled scans, or without any by those that it trains on."""
        views = len(fit.train) * (self.method.views or self.config.train.views)
        affordable = affordable_scans(views, self.config.model)
        count = scans_to_measure(affordable, self.config.train.epochs)
        sample = self.labelled_sample(fit, count)
        prior = None
        if not any(map(can_judge, sample.targets)):
            sample = Sample.of(fit.train, [], np.ones(len(fit.train), bool), count)
            prior = _prior_of(sample.scans, folder).numpy() if self.uses_prior else None
        return FeatureMonitor(sample, prior, self.config.train.epochs, affordable)

    def labelled_sample(self, fit: Fit, most: int) -> Sample:
        """Return at most so many of the labelled scans that may judge a fit's training."""
        return Sample.of(self.scans, self.targets, fit.judged_by, most)

    def kernel(self, fit: Fit, folder: FitFolder, share: float | None = None) -> Kernel:
        """Return σ and the share that it keeps of the fit's first batches. By default that share is the recipe's."""
        loss, by_rows = self.config.loss, self.method.kernel_by_rows
        sample = _first_batches(self.batches(fit, folder), _prior_of(fit.train, folder))
        sigma = None if loss.kernel == "cosine" else loss.sigma
        if isinstance(sigma, str):
            wanted = share or (USUAL_SHARE if loss.share == "auto" else loss.share)
            sigma = solve_sigma(sample, loss.kernel, wanted, loss.ridge, by_rows)
        kept = kept_share(sample, loss.kernel, sigma or 1.0, loss.ridge, by_rows)
        return {"kernel": loss.kernel, "sigma": sigma, "share": kept, "batch_size": len(sample[0])}

    def trained_network(self, folder: FitFolder) -> nn.Module:
        """Return the network that `train` stored."""
        return folder.load_encoder(empty_network(self.config, self.method.vae(self.config)))

    def untrained_network(self, baseline: ModelId) -> nn.Module:
        """Return the network of the baseline `random` or `initial`."""
        return random_network(self.config) if baseline == RANDOM else initial_network(self.config, self.start)

    def embed(self, of: Fit | ModelId, folder: FitFolder) -> None:
        """Store the features of every scored scan, by a fit's encoder or by a baseline's."""
        values = embed(self._network(of, folder), self.scans, self.config.train, f"Embedding with {folder.path.name}")
        if distributed.is_main_process():
            cohort = self.scans.cohort
            features = Features(cohort.ids.tolist(), values, str(cohort.data.folder), self._seen(of, folder))
            features.save(folder.path / EMBEDDING)

    def embed_views(self, of: Fit | ModelId, folder: FitFolder) -> None:
        """Store the features of `eval.probe_views` augmented views of every scored scan."""
        network = self._network(of, folder)
        batches = Batches(self.scans, 2, self.config.seed, 1, self.augmentation)

        def view(number: int, rows: list[int]) -> Tensor:
            return batches.draw(_EPOCH_OF_VIEWS + number, rows)[:, 0]

        views = []
        for number in range(self.config.eval.probe_views):
            title = f"Embedding view {number + 1} with {folder.path.name}"
            views.append(embed(network, self.scans, self.config.train, title, partial(view, number)))
        if distributed.is_main_process():
            Features(self.scans.cohort.ids.tolist(), np.stack(views, axis=1)).save(folder.path / VIEWS)

    def _network(self, of: Fit | ModelId, folder: FitFolder) -> nn.Module:
        return self.trained_network(folder) if isinstance(of, Fit) else self.untrained_network(of)

    def _seen(self, of: Fit | ModelId, folder: FitFolder) -> Seen:
        """Return whom an embedding's encoder was fitted on, by name."""
        seen = Seen(inherited=self.start.seen) if self.start and (isinstance(of, Fit) or of == INITIAL) else Seen()
        if not isinstance(of, Fit):
            return seen
        seen = seen.also(of.train.cohort, self._labels_of_method)
        return seen | folder.training_prior().seen if self.uses_prior else seen

    def history(self, fit: Fit) -> SeenHashes:
        """Return whom a fit's encoder has seen, as hashes: through its start, through its prior, and by itself."""
        seen = self.start.seen if self.start else SeenHashes()
        cohort = fit.train.cohort
        labels = self._labels_of_method
        if self.prior and self.uses_prior:
            labels += [*self.supervised, *self.prior.column_names(cohort)]
            if any(not isinstance(name, str) for table in self.prior.given(cohort) for name in table):
                labels.append(UNNAMED)
            seen |= self.prior.source.seen(cohort).hashed()
        if not len(cohort):
            return seen
        if not cohort.knows_people and not self.config.traits.benchmark:
            seen |= SeenHashes(gaps=(_NO_PEOPLE,))
        return seen.also(SeenCohort.of_scans("encoder", fit.train, set(labels)))

    @property
    def _labels_of_method(self) -> list[str]:
        return [target.name for target in self.targets] if self.method.needs_labels else []


def _first_batches(batches: Batches, values: Tensor) -> list[Tensor]:
    """Return the prior's values in the batches that σ is solved on."""
    rows = (batch for epoch in range(_BATCHES_FOR_SIGMA) for batch in batches.rows(epoch))
    return [values[batch] for batch in islice(rows, _BATCHES_FOR_SIGMA)]


def _prior_of(scans: Scans, folder: FitFolder) -> Tensor:
    return torch.from_numpy(folder.training_prior().rows(scans.cohort.ids))
