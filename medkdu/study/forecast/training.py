"""The costs of a study's priors, trainings and embeddings, in the order in which it runs them."""

from collections.abc import Iterator, Sequence

from medkdu.evaluation.model_ids import INITIAL, PRIOR, RANDOM
from medkdu.priors.pretrained import PretrainedPrior
from medkdu.study.folder import RunFolder
from medkdu.study.forecast.networks import Encoding, NetworkTrials
from medkdu.study.forecast.trials import BYTES_A_FEATURE, Cost
from medkdu.study.keys import stages_of
from medkdu.study.lineup import single_models
from medkdu.study.plan import Fit, Plan
from medkdu.study.selection import folder_of
from medkdu.study.store import EMBEDDING, ENCODER, PRIOR_OF_TRAINING_SCANS

# Two checkpoints hold the weights and about two moments of each. The stored encoder holds the weights once more.
_WITH_THE_ENCODER = 7 / 6


class TrainingCosts:
    """Leaves out what a folder already holds. A stage that fits or candidates share takes its time once."""

    def __init__(self) -> None:
        self._counted: set[str] = set()
        self._trials: dict[str, NetworkTrials] = {}

    def trials(self, plan: Plan) -> NetworkTrials:
        """Candidates that differ only in their numbers, such as σ, share their trials."""
        config = plan.config
        work = [config.method, config.model, config.image, config.augment, config.prior.kind, config.prior.model]
        work += [config.train.batch_size, config.train.views, bool(config.train.epochs)]
        return self._trials.setdefault(repr(work), NetworkTrials(plan))

    def of_fits(self, plan: Plan, run: RunFolder, fits: Sequence[Fit]) -> Iterator[Cost]:
        keys = {(stage.fit, stage.kind): stage.key for stage in stages_of(plan)}
        for fit in plan.with_inner_fits(fits):
            folder = run.fit(fit.name)
            if _fits_prior(plan):
                is_new = self._is_new(keys[fit.name, "prior"])
                if is_new and not (folder / PRIOR_OF_TRAINING_SCANS).exists():
                    yield from self._prior(plan, run, fit)
            if plan.config.train.epochs and not (folder / ENCODER).exists():
                yield self._pretraining(plan, run, fit, self._is_new(keys[fit.name, "encoder"]))
            if not (folder / EMBEDDING).exists():
                yield _embedding(plan, self.trials(plan).embedding, self._is_new(keys[fit.name, "embedding"]))

    def of_candidates(self, plan: Plan, run: RunFolder, fits: Sequence[Fit]) -> Iterator[Cost]:
        """Which candidates will win their trials is not known, so the first ones stand for them."""
        settings = plan.config.eval
        finalists = plan.candidates[: settings.finalists if settings.trial_epochs else None]
        entries = [(each.trial, run.candidate(f"{each.number}-trial")) for each in plan.candidates if each.trial]
        entries += [(each.plan, folder_of(run, each)) for each in finalists]
        for fit in fits:
            for own_plan, folder in entries:
                yield from self.of_fits(own_plan, folder, [own_plan.fit_of(fit.folds[0] if fit.folds else -1)])

    def of_baselines(self, plan: Plan, run: RunFolder) -> Iterator[Cost]:
        for model in single_models(plan):
            is_an_encoder_baseline = model in (INITIAL, RANDOM) and model != plan.model
            if is_an_encoder_baseline and not (run.fit(model.base) / EMBEDDING).exists():
                yield _embedding(plan, self.trials(plan).untrained_embedding, is_new=True)

    def _is_new(self, key: str) -> bool:
        is_new = key not in self._counted
        self._counted.add(key)
        return is_new

    def _prior(self, plan: Plan, run: RunFolder, fit: Fit) -> Iterator[Cost]:
        assert plan.prior is not None
        source, config, trials = plan.prior.source, plan.config, self.trials(plan)
        if source.trained:
            pace = trials.prior_training
            seconds = pace.seconds(len(fit.train), config.prior.epochs or config.train.epochs)
            yield Cost("Prior", seconds, pace.memory, pace.disk, run.fit(fit.name) / source.folder_name)
        if trials.prior_encoding is None:
            return
        rows = len(fit.train) + len(plan.scans)
        encoded = rows
        if isinstance(source, PretrainedPrior):  # which encodes each cohort once, for all fits
            cohorts = [scans.cohort for scans in plan.all_scans] if self._is_new(repr(source.identity())) else []
            encoded = sum(len(cohort) for cohort in cohorts if not source.is_cached(cohort, plan.modality))
        usage = trials.prior_encoding.usage(encoded)
        yield Cost("Prior", usage.seconds, usage.memory, rows * trials.prior_encoding.width * BYTES_A_FEATURE)

    def _pretraining(self, plan: Plan, run: RunFolder, fit: Fit, is_new: bool) -> Cost:
        config, method = plan.config, plan.training.method
        pace = self.trials(plan).pretraining
        prior = plan.prior if _fits_prior(plan) else None
        is_the_prior = prior is not None and prior.source.folder_name == method.folder_name(config)
        seconds = pace.seconds(len(fit.train), method.epochs(config)) if is_new and not is_the_prior else 0
        folder = run.fit(fit.name) / method.folder_name(config)
        return Cost("Pretraining", seconds, pace.memory, pace.disk * _WITH_THE_ENCODER, folder)


def _fits_prior(plan: Plan) -> bool:
    return plan.prior is not None and (plan.training.uses_prior or not plan.skips(PRIOR))


def _embedding(plan: Plan, encoding: Encoding, is_new: bool) -> Cost:
    rows = len(plan.scans) * (1 + plan.config.eval.probe_views)
    usage = encoding.usage(rows)
    return Cost("Embedding", usage.seconds if is_new else 0, usage.memory, rows * encoding.width * BYTES_A_FEATURE)
