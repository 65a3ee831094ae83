"""Reads and checks everything before any training, and reports all that is wrong at once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medkdu.cohort import audit, leaks
from medkdu.cohort.labelled import CohortReader, LabelledCohort, load_cohort
from medkdu.cohort.problems import (
    Problems,
    cohort_warnings,
    refusal,
    require_no_bad_rows,
    with_bad_rows,
    without_bad_rows,
)
from medkdu.cohort.processing import check_appearance, check_familiar
from medkdu.cohort.study_columns import needs_head_size, with_stand_in_head_size
from medkdu.cohort.targets import with_listed_findings
from medkdu.console import say
from medkdu.data.cache import prepare
from medkdu.data.cohort import Cohort
from medkdu.data.scans import Scans
from medkdu.errors import InputError, listing, with_private
from medkdu.images.modalities import modality_named
from medkdu.methods import method_of
from medkdu.priors import prior_class
from medkdu.priors.atlas import regional_volumes
from medkdu.priors.columns import AddedColumns
from medkdu.priors.refine import nuisance_variables
from medkdu.recipe.loading import candidates_of
from medkdu.recipe.schema import Config
from medkdu.runs.folder import check_cache
from medkdu.study.fits import Fit, check_sizes, make_fits, make_inner_fits
from medkdu.study.initial_weights import InitialWeights, load_initial_weights
from medkdu.study.kernel_trials import check_trials
from medkdu.study.pretraining import Pretraining
from medkdu.study.prior import StudyPrior, audit_prior, check_removed
from medkdu.study.recipe_checks import check_encoder, check_evaluation, check_training
from medkdu.study.study import Candidate, Study, model_choices

# So many scans are read in a few seconds.
_QUICKLY_READ = 100
# The scans that a forecast prepares.
STAND_INS = 4


def build_study(config: Config, needs_targets: bool = True) -> Study:
    """Return the study of a recipe. Where targets are not needed and the recipe has none, it only pretrains."""
    study = build_without_bad_rows(config, needs_targets)
    require_no_bad_rows(study.cohorts)
    return study


def build_without_bad_rows(config: Config, needs_targets: bool = True) -> Study:
    """Return the study of a recipe without its bad rows. It must not be run unless `require_no_bad_rows` passes."""
    study = _Builder(config, needs_targets or not config.traits.has_images).build()
    if with_bad_rows(study.cohorts):  # it will be refused, and may lack the `model.weights` that the checks below need
        return study
    if not study.data.targets:
        if config.select:
            raise InputError("select chooses by the targets, and there are none. Set select=null.")
        return study
    return _with_candidates(study, CohortReader)


def _with_candidates(study: Study, reader: type[CohortReader]) -> Study:
    recipes = candidates_of(study.config)
    candidates = [_candidate(study, number, *each, reader) for number, each in enumerate(recipes.items(), start=1)]
    warnings = [*study.warnings, *(warning for each in candidates for warning in each.study.warnings)]
    study = replace(study, candidates=candidates, warnings=list(dict.fromkeys(warnings)))
    return _ready_for_evaluation(study, is_candidate=False)


def build_for_forecast(config: Config) -> Study:
    """Return the study with a few of its scans standing in for all. It can be timed, and must not be run."""
    # Regions are measured while the scans are prepared, and their few features cost a probe next to nothing.
    config = config.model_copy(update={"eval": config.eval.model_copy(update={"regions": False})})
    study = _Builder(config, needs_targets=False, reader=_StandInReader).build()
    return _with_candidates(study, _StandInReader) if study.data.targets else study


class _StandInReader(CohortReader):
    """Prepares a few scans, and gives them to all rows in turn."""

    def prepare_scans(self, cohort: Cohort) -> Scans:
        few = super().prepare_scans(cohort.sample(STAND_INS))
        repeated = few.take(np.arange(len(cohort)) % len(few))
        return replace(repeated, cohort=cohort)

    def check_scans(self, data: LabelledCohort) -> None:
        """They are copies of each other."""


def _candidate(study: Study, number: int, name: str, config: Config, reader: type[CohortReader]) -> Candidate:
    # Of a candidate, only the encoder and its probes are used.
    unused = {"stack": False, "save": None, "with_covariates": False, "finetune_epochs": 0, "regions": False}
    config = config.model_copy(update={"eval": config.eval.model_copy(update=unused)})

    def build_candidate(config: Config) -> Study:
        try:
            candidate = _Builder(config, needs_targets=True, reader=reader).build()
            require_no_bad_rows(candidate.cohorts)  # it may read a pretrain_data that the recipe itself does not
            candidate = _ready_for_evaluation(candidate, is_candidate=True)
        except InputError as error:
            raise InputError(f"The candidate {name}: {error}") from error
        if not np.array_equal(candidate.data.cohort.ids, study.data.cohort.ids):
            raise InputError(f"The candidate {name} leaves out other rows than the recipe does. Correct the bad rows.")
        return candidate

    trial = None
    if study.config.eval.trial_epochs:
        epochs = min(config.train.epochs, study.config.eval.trial_epochs)
        trial = build_candidate(config.model_copy(update={"train": config.train.model_copy(update={"epochs": epochs})}))
    return Candidate(number, name, build_candidate(config), trial)


def _ready_for_evaluation(study: Study, is_candidate: bool) -> Study:
    """Check the evaluation, and return the study with the further fits that judging its encoder takes."""
    choices, pretraining = model_choices(study), study.pretraining
    check_evaluation(study, choices, is_candidate)
    if not (pretraining and pretraining.learns_from_labels and (is_candidate or study.model in choices.judged)):
        return study
    inner_fits = make_inner_fits(study.data, pretraining.fits, pretraining.method.needs_labels)
    warnings = check_sizes(study.config, [fit for fits in inner_fits.values() for fit in fits])
    return replace(
        study, pretraining=replace(pretraining, inner_fits=inner_fits), warnings=[*study.warnings, *warnings]
    )


class _Builder:
    """Builds the study of one recipe, without its candidates.

    Each attempt takes out the rows that the one before found at fault. No scan is read twice.
    """

    def __init__(self, config: Config, needs_targets: bool, reader: type[CohortReader] = CohortReader) -> None:
        if not config.data.given and not config.data.download:
            raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans and table.")
        check_cache(config)
        self.config = config
        self.reader = reader
        self.is_scored = needs_targets or bool(config.eval.targets)
        self.method = method_of(config)
        self.start: InitialWeights | None = None
        self.has_checked_encoder = False
        self.has_announced = False
        # Those of the recipe and of the tables as wholes, which no attempt changes.
        self.problems = Problems()
        self.warnings: list[str] = []

    def build(self) -> Study:
        config = self.config
        if config.eval.skip:
            skipped = listing(config.eval.skip)
            self.warnings.append(f"eval.skip leaves out {skipped}, so nothing shows that these are beaten.")
        if config.traits.has_images:
            with self.problems.noting("Recipe"):
                check_training(config, self.method)
        cohorts = self._load_cohorts()
        self.config = config = with_listed_findings(config, cohorts[0])
        if needs_head_size(cohorts[0], config):  # measuring that takes hours, so the table is tried without it first
            stand_ins = [with_stand_in_head_size(cohort, config) for cohort in cohorts]
            early = CohortReader(config, stand_ins, Problems(), self.is_scored)
            early.add_columns()
            if not early.problems:
                early.read_labels()
                _audit_separate_cohort(early)
            self._check_before_the_scans(early)
        return without_bad_rows(cohorts, self._attempt, self.problems)

    def _load_cohorts(self) -> list[Cohort]:
        config, sections = self.config, ["data"]
        if config.pretrain_data.given or config.pretrain_data.download:
            if self.method.needs_labels:
                self.warnings.append(
                    "Supervised training needs the targets, so it uses each fold's training scans, not pretrain_data."
                )
            elif not config.train.epochs:
                self.warnings.append("With train.epochs=0 nothing is trained, so pretrain_data is not used.")
            else:
                sections.append("pretrain_data")
        cohorts = []
        for section in sections:
            with self.problems.noting("Table"):
                cohorts.append(load_cohort(section, config))
        if len(cohorts) < len(sections):
            raise refusal(cohorts, self.problems)
        return cohorts

    def _attempt(self, cohorts: list[Cohort], problems: Problems) -> Study | None:
        """Return the study of these cohorts, or else leave what stands in its way in `problems`."""
        config = self.config
        reader = self.reader(config, cohorts, problems, self.is_scored)
        reader.add_columns()
        if problems:
            return None
        reader.read_labels()
        shared_sites = _audit_separate_cohort(reader)
        self._check_before_the_scans(reader)
        prior = self._read_prior(reader)

        reader.read_scans()
        data = reader.labelled
        if data is None:
            return None
        if data.scans is not None:
            reader.warnings += check_appearance([(scans.cohort, scans.facts) for scans in reader.scans], config.image)
        reader.check_scans(data)
        if self.start:
            shared_sites += _audit_start(self.start, reader, data)
        regions = None
        if config.eval.regions and config.eval.targets:
            with problems.noting("Atlas"):
                regions = regional_volumes(config, data.cohort, config.eval.atlas)
        if problems or self.problems:
            return None

        config = config.model_copy(update={cohort.section: cohort.data for cohort in reader.cohorts})
        with problems.noting("Design"):
            if config.eval.harmonise != "none" and data.targets and data.design.protocol != "sites":
                raise InputError("eval.harmonise is for leaving sites out. Set eval.protocol=sites, or unset it.")
        pretraining = self._pretraining(config, reader, data, prior, shared_sites) if reader.scans else None
        if data.targets:
            with problems.noting("Leaks from pretraining"):
                shared_sites += _audit_flags(config, data, prior)
        warnings = list(dict.fromkeys([*self.warnings, *cohort_warnings(reader.cohorts), *reader.warnings]))
        return None if problems else Study(config, data, pretraining, regions, sorted(set(shared_sites)), warnings)

    def _check_before_the_scans(self, reader: CohortReader) -> None:
        """Check the encoder, and say the first problem now if reading the scans will take long.

        Importing a network's library takes seconds, which a table that is refused anyway need not wait for.
        """
        config, cohorts = self.config, reader.cohorts
        if not config.traits.has_images:
            return
        bad_rows = [fault for cohort in with_bad_rows(cohorts) for fault in cohort.faults]
        may_skip_rows = any(cohort.data.skip_bad for cohort in cohorts)
        of_the_table = [*bad_rows, *(problem for problem in reader.problems if not (problem.rows and may_skip_rows))]
        if not (of_the_table or self.problems or self.has_checked_encoder):
            self.has_checked_encoder = True
            with self.problems.noting("Recipe"):
                self.warnings += check_encoder(config, self.method)
                self.start = load_initial_weights(config)
        found = [*self.problems, *of_the_table]
        is_slow = config.image.finds_brain or sum(map(len, cohorts)) > _QUICKLY_READ
        if found and is_slow and not self.has_announced:
            self.has_announced = True
            say(f"{found[0].text}\nThe scans are still read, to list every problem. It is safe to stop.", "yellow")

    def _read_prior(self, reader: CohortReader) -> StudyPrior | None:
        config = self.config
        # Where nothing is scored, a prior that the training does not use has no use at all.
        has_a_use = config.train.epochs and (config.eval.targets or self.method.uses_prior(config))
        if has_a_use and not config.prior.is_none:
            with reader.problems.noting("Prior"):
                source = prior_class(config.prior.kind)(config, reader.cohorts)
                columns = AddedColumns(config, reader.cohorts) if config.prior.with_columns else None
                return StudyPrior(source, columns, [], modality_named(config.modality))
        return None

    def _pretraining(
        self,
        config: Config,
        reader: CohortReader,
        data: LabelledCohort,
        prior: StudyPrior | None,
        shared_sites: list[str],
    ) -> Pretraining:
        """Lay out the fits, and make the checks that need them. Sites that the prior has seen join `shared_sites`."""
        scans, *others = reader.scans
        separate = others[0] if others else None
        fits = make_fits(data, separate, config.train.epochs, self.method.needs_labels)
        with reader.problems.noting("Design"):
            reader.warnings += check_sizes(config, fits)
        if prior:
            with reader.problems.noting("Prior"):
                prior, sites = _audit_prior(prior, reader, data, fits)
                shared_sites += sites
        modality = modality_named(config.modality)
        augmentation = modality.augmentation(config)
        pretraining = Pretraining(
            config, self.method, modality, augmentation, self.start, prior, scans, data.targets, separate, fits
        )
        reader.warnings += check_trials(pretraining)
        return pretraining


def _audit_separate_cohort(reader: CohortReader) -> list[str]:
    """Hold `pretrain_data` against the scored table. Like each audit, it returns the held-out sites that were seen."""
    design = reader.design
    if design and reader.is_scored and len(reader.cohorts) > 1:
        scored, separate = reader.cohorts
        is_allowed = reader.config.eval.allow_shared_sites
        with reader.problems.noting("Leaks from pretraining"):
            sites, warnings = leaks.check_separate(
                scored.take(design.tested), separate, design.protocol == "sites", is_allowed
            )
            reader.warnings += warnings
            return sites
    return []


def _audit_start(start: InitialWeights, reader: CohortReader, data: LabelledCohort) -> list[str]:
    """Hold the cohort against what `model.weights` were trained on."""
    config, who = reader.config, f'the encoder "{start.name}"'
    if start.appearance is not None:
        reader.warnings += check_familiar(reader.scans[0], start.appearance, who)
    with reader.problems.noting("Recipe"):
        trained_on = reader.cohorts[-1] if config.train.epochs else data.cohort
        reader.warnings += audit.check_image_kind(start.image_kind, who, trained_on, bool(config.train.epochs))
    with reader.problems.noting("Leaks from pretraining"):
        if start.image not in (None, config.image) and len(start.seen.images) and data.targets:
            # Images are recognised only on the grid that they were recorded on.
            on_its_grid = config.model_copy(update={"image": start.image})
            data = replace(data, scans=prepare(data.cohort, modality_named(config.modality), on_its_grid))
        return audit.audit_encoder(start.seen, who, data, config, reader.warnings)
    return []


def _audit_prior(
    prior: StudyPrior, reader: CohortReader, data: LabelledCohort, fits: Sequence[Fit]
) -> tuple[StudyPrior, list[str]]:
    """Return the prior with the targets that it contains, and the sites."""
    config = reader.config
    supervised, shared_sites = [], []
    for part in filter(None, (prior.source, prior.columns)):
        targets, sites = audit_prior(part, data, fits)
        supervised += targets
        shared_sites += sites
        reader.warnings += part.warnings
    # All of a run's embeddings have inherited the same.
    inherited = prior.source.seen(fits[-1].train.cohort).inherited
    if inherited:
        shared_sites += audit.audit_encoder(inherited, "the encoder behind the prior", data, config, reader.warnings)
    check_removed(config, reader.scans[0], data.targets)
    for scans in reader.scans[1:]:
        nuisance_variables(scans, config.prior.remove)  # which refuses a cohort without those columns
    lacking = prior.source.lacks(data.cohort)
    if lacking:
        reader.warnings.append(with_private("The prior lacks some scored scans, so it is not scored alone.", lacking))
    return replace(prior, supervised=supervised), shared_sites


def _audit_flags(config: Config, data: LabelledCohort, prior: StudyPrior | None) -> list[str]:
    """Follow a model's history through the tables that `features` and `predict` wrote."""
    cohort, columns = data.cohort, data.columns
    inputs = list(columns.features)
    flagged = []
    if prior:
        flags = prior.source.flags(cohort)
        if flags is None:
            inputs += prior.column_names(cohort)
        else:
            flagged.append((str(config.prior.path), flags))
            inputs += list(prior.columns.given(cohort)) if prior.columns else []
    flagged += audit.flags_of_columns(cohort, inputs, [*data.covariates, *columns.removed, *columns.kept])
    return [site for source, flags in flagged for site in audit.check_flags(flags, source, cohort, data.design, config)]
