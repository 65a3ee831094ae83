"""Takes a plan's fits and baselines through their stages."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from torch import nn

from medkdu.data.seen import UNNAMED, Seen, SeenCohort, SeenHashes
from medkdu.evaluation.model_ids import INITIAL, PRIOR, RANDOM
from medkdu.study import stages
from medkdu.study.folder import RunFolder
from medkdu.study.networks import random_network
from medkdu.study.plan import Fit, Plan
from medkdu.study.start import initial_network
from medkdu.study.store import ENCODER, Store

Step = Literal["prior", "pretrain", "embed", "evaluate"]

_NO_PEOPLE = (
    "The encoder was pretrained on files with no table, so the leak audit finds its images and their near-copies, and "
    "not other scans of the same people."
)


def advance_fit(plan: Plan, run: RunFolder, fit: Fit, until: Step) -> None:
    """Take one fit through its prior, pretraining and embedding, as far as `until` needs."""
    store, training = run.store(fit.name), plan.training
    scores_the_prior = until == "evaluate" and not plan.skips(PRIOR)
    if plan.prior and (training.uses_prior or until == "prior" or scores_the_prior):
        stages.fit_prior(store, plan.prior, fit.train, plan.scans)
    if until == "prior":
        return
    if not store.has(ENCODER):
        run.require_current_objective()
        stages.pretrain(store, training, fit, seen_in_pretraining(plan, fit))
    # An encoder that is pretrained alone is saved with what its features are like.
    if until != "pretrain" or not plan.targets:
        _embed(plan, store, partial(stages.trained_network, store, training), _seen_by_encoder(plan, store, fit))


def embed_baselines(plan: Plan, run: RunFolder) -> None:
    """Embed the cohort with the untrained network, and with the given weights if there are any."""
    config, start = plan.config, plan.training.start
    if plan.scans.has_images and plan.training.has_random_baseline and not plan.skips(RANDOM):
        _embed(plan, run.store(RANDOM.base), partial(random_network, config), Seen())
    if start and not plan.skips(INITIAL):
        _embed(plan, run.store(INITIAL.base), partial(initial_network, config, start), _seen_by_start(plan))


def seen_in_pretraining(plan: Plan, fit: Fit | None = None) -> SeenHashes:
    """Return whom a fit's encoder, by default the saved one, has seen: by its start, its prior, and by itself."""
    start = plan.training.start
    seen = start.seen if start else SeenHashes()
    if not plan.fits:
        return seen
    train = (fit or plan.fits[-1]).train
    labels = [target.name for target in plan.targets] if plan.training.method.needs_labels else []
    if plan.prior and plan.training.uses_prior:
        labels += [*plan.supervised, *plan.prior.column_names(train.cohort)]
        if any(not isinstance(name, str) for table in plan.prior.given(train.cohort) for name in table):
            labels.append(UNNAMED)
        seen |= plan.prior.source.seen(train.cohort).hashed()
    if not len(train):
        return seen
    if not train.cohort.knows_people and not plan.config.traits.benchmark:
        seen |= SeenHashes(gaps=(_NO_PEOPLE,))
    return seen.also(SeenCohort.of_scans("encoder", train, set(labels)))


def _embed(plan: Plan, store: Store, network: Callable[[], nn.Module], seen: Seen) -> None:
    stages.embed(store, network, plan.scans, plan.config.train, seen)
    if plan.targets:
        stages.embed_views(store, network, plan.scans, plan.training)


def _seen_by_start(plan: Plan) -> Seen:
    start = plan.training.start
    return Seen(inherited=start.seen) if start else Seen()


def _seen_by_encoder(plan: Plan, store: Store, fit: Fit) -> Seen:
    labels = [target.name for target in plan.targets] if plan.training.method.needs_labels else []
    seen = _seen_by_start(plan).also(fit.train.cohort, labels)
    return seen | store.training_prior().seen if plan.training.uses_prior else seen
