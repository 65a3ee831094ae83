"""Names each stage of a study by its own inputs, so that two runs can tell which stages they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from medkdu.data.cache import cache_key, digest
from medkdu.data.scans import Scans
from medkdu.evaluation.model_ids import INITIAL, RANDOM
from medkdu.evaluation.scores import SCORING
from medkdu.plugins import code_digest
from medkdu.priors.base import training_inputs
from medkdu.priors.refine import nuisance
from medkdu.recipe.identity import FREE_TRAIN
from medkdu.recipe.schema import Config
from medkdu.study.plan import Fit, Plan, PriorPlan
from medkdu.study.store import EMBEDDING, ENCODER, KERNEL, PRIOR_OF_SCORED_SCANS, PRIOR_OF_TRAINING_SCANS, VIEWS


@dataclass(frozen=True)
class Stage:
    """
    Attributes:
        fit: The folder of `fits` that it writes to.
        key: Equal wherever the inputs are.
        files: Patterns for what it writes.
        epochs: For checkpoints, how far the training goes. A longer one can continue from them.
    """

    fit: str
    kind: Literal["prior", "checkpoint", "encoder", "embedding", "views", "fine-tuning"]
    key: str
    files: tuple[str, ...]
    epochs: int = 0


def stages_of(plan: Plan) -> list[Stage]:
    config, start = plan.config, plan.training.start
    if not plan.fits:
        return []
    stages = [stage for fit in plan.with_inner_fits(plan.fits) for stage in _stages_of_fit(plan, fit)]
    features = _features_inputs(config, plan.scans)
    stages.append(Stage(RANDOM.base, "embedding", cache_key("random", config.seed, features), (EMBEDDING,)))
    if start:
        key = cache_key("initial", start.digest, features, _seen_by_start(plan))
        stages.append(Stage(INITIAL.base, "embedding", key, (EMBEDDING,)))
    if config.eval.probe_views:
        views = [config.eval.probe_views, config.seed, _augmentation(config)]
        embeddings = [stage for stage in stages if stage.kind == "embedding"]
        stages += [Stage(stage.fit, "views", cache_key(stage.key, views), (VIEWS,)) for stage in embeddings]
    return stages


def _augmentation(config: Config) -> list[object]:
    return [config.augment, [code_digest(name) for entry in config.augment for name in entry]]


def _stages_of_fit(plan: Plan, fit: Fit) -> Iterator[Stage]:
    config, method = plan.config, plan.training.method
    prior = _prior_keys(plan.prior, fit, plan.scans) if plan.prior else None
    if plan.prior and prior:
        if plan.prior.source.trained:
            yield Stage(fit.name, "prior", prior.learned, _checkpoint_files(plan.prior.source.folder_name))
        yield Stage(fit.name, "prior", prior.stored, (PRIOR_OF_SCORED_SCANS, PRIOR_OF_TRAINING_SCANS))
    used_prior = prior if plan.training.uses_prior else None

    training = {
        "recipe": method.training_inputs(config),
        "start": plan.training.start and plan.training.start.digest,
        "images": _images(fit.train),
        "prior": used_prior and used_prior.values,
        "sites": digest(fit.train.cohort.sites) if config.train.pair_sites else None,
        "labels": [plan.training.classes, digest(fit.labels)] if method.needs_labels else None,
    }
    checkpoints = cache_key("checkpoints", training)
    epochs = method.epochs(config)
    yield Stage(fit.name, "checkpoint", checkpoints, (KERNEL, *_checkpoint_files(method.folder_name(config))), epochs)

    # A read-out wraps the encoder, which changes the names of its tensors.
    encoder = cache_key("encoder", checkpoints, epochs, config.model.is_plain)
    yield Stage(fit.name, "encoder", encoder, (ENCODER,))

    features = cache_key(encoder, _features_inputs(config, plan.scans))
    recorded_with_them = {
        "people": _people(fit.train),
        "start": _seen_by_start(plan),
        "prior": used_prior and used_prior.stored,
        "targets": [target.name for target in plan.targets] if method.needs_labels else None,
    }
    yield Stage(fit.name, "embedding", cache_key(features, recorded_with_them), (EMBEDDING,))
    if config.eval.finetune_epochs:
        key = cache_key("finetuned", features, _fine_tuning_inputs(plan))
        yield Stage(fit.name, "fine-tuning", key, _checkpoint_files("finetune*"))


class _PriorKeys(NamedTuple):
    """Of what a prior learns, of the values that it gives the training scans, and of the files that hold it."""

    learned: str
    values: str
    stored: str


def _prior_keys(prior: PriorPlan, fit: Fit, scored: Scans) -> _PriorKeys:
    source, config = prior.source, prior.source.config
    learned = cache_key("learned", training_inputs(config, source.trained), _images(fit.train))
    settings = config.prior.model_dump(exclude={"path", "supervised", "epochs", "batch_size"}, exclude_defaults=True)
    outside = sorted(source.seen(fit.train.cohort).subjects)
    values = cache_key(learned, settings, source.identity(), outside, _prior_inputs(prior, fit.train))
    stored = cache_key(values, prior.supervised, _people(fit.train), _images(scored), _prior_inputs(prior, scored))
    return _PriorKeys(learned, values, stored)


def _seen_by_start(plan: Plan) -> str | None:
    """The same weights may come with or without a record of whom they have seen."""
    start = plan.training.start
    return digest(start.seen.images, start.seen.gaps) if start else None


def _checkpoint_files(folder: str) -> tuple[str, str]:
    return f"{folder}/checkpoint.safetensors", f"{folder}/metrics.csv"


def _images(scans: Scans) -> str:
    """The ids count too, since they seed each scan's views."""
    return digest(scans.keys, scans.digests)


def _people(scans: Scans) -> str:
    """What stored features record of whom their model has seen."""
    return digest(scans.cohort.samples[["subject", "site"]])


def _prior_inputs(prior: PriorPlan, scans: Scans) -> str:
    tables = [*prior.given(scans.cohort), nuisance(scans, prior.source.config.prior.remove)]
    return digest(*tables, [list(map(str, table.columns)) for table in tables])


def _features_inputs(config: Config, scans: Scans) -> list[object]:
    """What decides the features beside a network's weights."""
    network = config.model.model_dump(exclude={"weights", "freeze"}, exclude_defaults=True)
    return [network, code_digest(config.model.encoder), config.image.model_dump(exclude_defaults=True), _images(scans)]


def _fine_tuning_inputs(plan: Plan) -> dict[str, Any]:
    config = plan.config
    labels = [target.values for target in plan.targets]
    return {
        "labels": digest(*labels, [(target.classes, target.metrics) for target in plan.targets]),
        "folds": [plan.design.protocol, digest(plan.folds), _people(plan.scans)],
        "seed": config.seed,
        "scoring": SCORING,  # it starts from the probes
        "augment": _augmentation(config),
        "freeze": config.model.freeze,
        "train": config.train.model_dump(exclude=FREE_TRAIN, exclude_defaults=True),
        "eval": config.eval.model_dump(include={"finetune_epochs", "finetune_lr", "standardise"}),
        **({"views": config.eval.probe_views} if config.eval.probe_views else {}),
    }
