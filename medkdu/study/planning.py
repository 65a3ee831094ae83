"""Reads and checks everything before any training, and reports all that is wrong at once."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from medkdu.console import say
from medkdu.data.cache import cache_folder, prepare
from medkdu.data.cohort import Cohort
from medkdu.data.preprocessing import Modality
from medkdu.data.scans import Scans
from medkdu.data.seen import SeenHashes
from medkdu.errors import InputError, listing, with_private
from medkdu.evaluation.metrics import Target
from medkdu.images.modalities import modality_named
from medkdu.methods import Method, method_of
from medkdu.priors import prior_class
from medkdu.priors.atlas import regional_volumes
from medkdu.priors.columns import AddedColumns
from medkdu.priors.refine import nuisance
from medkdu.recipe.loading import candidates_of
from medkdu.recipe.schema import Config
from medkdu.recipe.sections.evaluation import Eval
from medkdu.study.checks import leaks
from medkdu.study.checks.appearance import check_appearance, check_familiar, check_processed_alike
from medkdu.study.checks.evaluation import check_evaluation
from medkdu.study.checks.ledger import Ledger, cohort_warnings, refusal, require_no_bad_rows, without_bad_rows
from medkdu.study.checks.priors import audit_prior, check_removed
from medkdu.study.checks.recipe import check_recipe
from medkdu.study.checks.scorable import check_targets
from medkdu.study.checks.seen import (
    check_flags,
    check_image_kind,
    check_unseen,
    flags_of_columns,
    require_allowed,
    seen_sites,
    seen_targets,
    unknown_sites,
)
from medkdu.study.columns import (
    StudyColumns,
    on_controls_alone,
    read_columns,
    rows_as_scans,
    with_features_table,
)
from medkdu.study.covariates import read_covariates
from medkdu.study.fits import check_sizes, make_fits, make_inner_fits
from medkdu.study.folder import check_cache
from medkdu.study.head_size import needs_head_size, with_head_size, with_stand_in_head_size
from medkdu.study.lineup import lineup_of
from medkdu.study.listed_targets import with_listed_findings
from medkdu.study.plan import Candidate, Fit, LabelledScans, Plan, PriorPlan, TrainingPlan
from medkdu.study.splits import Design, make_design, pretraining_design
from medkdu.study.start import Start, load_start
from medkdu.study.targets import check_together, read_target

_QUICKLY_READ = 1000


@dataclass
class _Setup:
    """What is known before any table is read. `problems` are those of the recipe and of the tables as wholes."""

    config: Config
    modality: Modality
    method: Method
    start: Start | None = None
    problems: Ledger = field(default_factory=Ledger)
    warnings: list[str] = field(default_factory=list)


@dataclass
class _Draft:
    """What one attempt has found so far. A part is missing where a problem stands in its way."""

    cohorts: list[Cohort]
    problems: Ledger
    design: Design | None = None
    targets: list[Target] = field(default_factory=list)
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    columns: StudyColumns | None = None
    prior: PriorPlan | None = None
    regions: np.ndarray | None = None
    scans: list[Scans] = field(default_factory=list)
    shared_sites: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def make_plan(config: Config, needs_targets: bool = True) -> Plan:
    """Where targets are not needed and the recipe has none, the plan is for pretraining alone."""
    plan = plan_without_bad_rows(config, needs_targets)
    require_sound(plan)
    return plan


def require_sound(plan: Plan) -> None:
    require_no_bad_rows([scans.cohort for scans in plan.all_scans])


def plan_without_bad_rows(config: Config, needs_targets: bool = True) -> Plan:
    """Return the plan of a recipe, with those of its candidates."""
    plan = _plan_of_one(config, needs_targets or not config.traits.has_images)
    if not plan.targets:
        if config.select:
            raise InputError("select chooses by the targets, and there are none. Set select=null.")
        return plan
    recipes = candidates_of(plan.config)
    candidates = [_candidate(plan, number, *each) for number, each in enumerate(recipes.items(), start=1)]
    warnings = [*plan.warnings, *(warning for each in candidates for warning in each.plan.warnings)]
    plan = replace(plan, candidates=candidates, warnings=list(dict.fromkeys(warnings)))
    return _checked_for_evaluation(plan, is_candidate=False)


def _candidate(plan: Plan, number: int, name: str, config: Config) -> Candidate:
    # Of a candidate, only the encoder and its probes are used.
    unused = {"stack": False, "save": None, "with_covariates": False, "finetune_epochs": 0, "regions": False}
    config = config.model_copy(update={"eval": config.eval.model_copy(update=unused)})

    def planned(config: Config) -> Plan:
        try:
            own = _checked_for_evaluation(_plan_of_one(config, needs_targets=True), is_candidate=True)
        except InputError as error:
            raise InputError(f"The candidate {name}: {error}") from error
        if not np.array_equal(own.cohort.ids, plan.cohort.ids):
            raise InputError(f"The candidate {name} leaves out other rows than the recipe does. Correct the bad rows.")
        return own

    trial = None
    if plan.config.eval.trial_epochs:
        epochs = min(config.train.epochs, plan.config.eval.trial_epochs)
        trial = planned(config.model_copy(update={"train": config.train.model_copy(update={"epochs": epochs})}))
    return Candidate(number, name, planned(config), trial)


def _checked_for_evaluation(plan: Plan, is_candidate: bool) -> Plan:
    """Return the plan with the further fits that judging its encoder takes."""
    lineup = lineup_of(plan)
    check_evaluation(plan, lineup, is_candidate)
    if not plan.learns_from_labels or not (is_candidate or plan.model in lineup.judged):
        return plan
    inner_fits = make_inner_fits(plan)
    warnings = check_sizes(plan.config, [fit for fits in inner_fits.values() for fit in fits])
    return replace(plan, inner_fits=inner_fits, warnings=[*plan.warnings, *warnings])


def _plan_of_one(config: Config, needs_targets: bool) -> Plan:
    """Each attempt takes out the rows that the one before found at fault. No scan is read twice."""
    if not config.data.given and not config.data.download:
        raise InputError("The recipe names no data. Add data.root=FOLDER, the folder with the scans and table.")
    check_cache(config)
    setup = _Setup(config, modality_named(config.modality), method_of(config))
    with setup.problems.noting("Recipe"):
        setup.warnings += check_recipe(config, setup.method, setup.modality)
        setup.start = load_start(config)

    sections = ["data"]
    if config.pretrain_data.given or config.pretrain_data.download:
        if setup.method.needs_labels:
            setup.warnings.append(
                "Supervised training needs the targets, so it uses each fold's training scans, not pretrain_data."
            )
        elif not config.train.epochs:
            setup.warnings.append("With train.epochs=0 nothing is trained, so pretrain_data is not used.")
        else:
            sections.append("pretrain_data")
    cohorts = []
    for section in sections:
        with setup.problems.noting("Table"):
            cohorts.append(setup.modality.load_cohort(section, config))
    if len(cohorts) < len(sections):
        raise refusal(cohorts, setup.problems)
    config = setup.config = with_listed_findings(config, cohorts[0])

    if needs_head_size(cohorts[0], config):
        early = _Draft([with_stand_in_head_size(cohort, config) for cohort in cohorts], Ledger())
        with early.problems.noting("Features"):
            early.cohorts[0] = with_features_table(early.cohorts[0], config)
            _read_labels(config, early, is_scored=needs_targets or bool(config.eval.targets))
        _announce_problems(setup, early)

    def attempt(cohorts: list[Cohort], problems: Ledger) -> Plan | None:
        with problems.noting("Unusable scans"):
            cohorts = [with_head_size(cohort, setup.modality, config) for cohort in cohorts]
        with problems.noting("Features"):
            cohorts = [with_features_table(cohorts[0], config), *cohorts[1:]]
        if problems:
            return None
        draft = _Draft(list(cohorts), problems)
        _read_labels(config, draft, is_scored=needs_targets or bool(config.eval.targets))
        _announce_problems(setup, draft)
        if config.traits.has_images:
            _read_prior(setup, draft)
            _read_scans(setup, draft)
            _read_regions(config, draft)
        else:
            _take_rows_for_scans(config, draft)
        if problems or setup.problems:
            return None
        plan = _assemble(setup, draft)
        return None if problems else plan

    return without_bad_rows(cohorts, attempt, setup.problems)


def _read_labels(config: Config, draft: _Draft, is_scored: bool) -> None:
    """Find the folds, targets and covariates, and hold the two cohorts' tables against each other."""
    noting = draft.problems.noting
    with noting("Design"):
        draft.cohorts[0], draft.design = (make_design if is_scored else pretraining_design)(config, draft.cohorts[0])
    cohort, design = draft.cohorts[0], draft.design
    if not is_scored:
        draft.covariates = cohort.attributes((), "eval.covariates")
        draft.columns = read_columns(config.model_copy(update={"eval": Eval()}), cohort, [], draft.covariates)
        return

    for spec in config.eval.targets:
        with noting("Targets"):
            draft.targets.append(read_target(spec, config, cohort, draft.warnings))
    with noting("Targets"):
        check_together(config, cohort, draft.targets)
    with noting("Covariates"):
        draft.covariates = read_covariates(config, cohort, draft.warnings)
    with noting("Features"):
        draft.columns = read_columns(config, cohort, draft.targets, draft.covariates)
        draft.warnings += draft.columns.warnings
        if config.eval.brain_age:
            draft.columns, draft.targets = on_controls_alone(draft.columns, draft.targets)
    if design:
        with noting("Design"):
            draft.warnings += check_targets(draft.targets, cohort, design)
    if design and len(draft.cohorts) > 1:
        with noting("Leaks from pretraining"):
            shared_sites, warnings = leaks.check_separate(
                cohort.take(design.tested), draft.cohorts[1], design.protocol == "sites", config.eval.allow_shared_sites
            )
            draft.shared_sites.update(shared_sites)
            draft.warnings += warnings


def _announce_problems(setup: _Setup, draft: _Draft) -> None:
    """Say the first problem now, if reading the scans will take long."""
    is_slow = setup.config.image.finds_brain or sum(map(len, draft.cohorts)) > _QUICKLY_READ
    if is_slow and (setup.problems or draft.problems.is_fatal):
        first = [*setup.problems, *draft.problems][0]
        say(f"{first.text}\nThe scans are still read, to list every problem. It is safe to stop.", style="yellow")


def _read_prior(setup: _Setup, draft: _Draft) -> None:
    config = setup.config
    # Where nothing is scored, a prior that the training does not use has no use at all.
    has_a_use = config.train.epochs and (config.eval.targets or setup.method.uses_prior(config))
    if has_a_use and not config.prior.is_none:
        with draft.problems.noting("Prior"):
            source = prior_class(config.prior.kind)(config, draft.cohorts)
            columns = AddedColumns(config, draft.cohorts) if config.prior.with_columns else None
            draft.prior = PriorPlan(source, columns, [], setup.modality)


def _read_regions(config: Config, draft: _Draft) -> None:
    """An unusable scan is left out first, so that it is listed once, and with its own cause."""
    if config.eval.regions and config.eval.targets and len(draft.scans) == len(draft.cohorts):
        with draft.problems.noting("Atlas"):
            draft.regions = regional_volumes(config, draft.cohorts[0], config.eval.atlas)


def _read_scans(setup: _Setup, draft: _Draft) -> None:
    """Prepare every image, and look for copies among them and among those that the given encoder has seen."""
    config, noting = setup.config, draft.problems.noting
    for cohort in draft.cohorts:
        with noting("Unusable scans"):
            draft.scans.append(prepare(cohort, setup.modality, config))
    if draft.design is None or len(draft.scans) < len(draft.cohorts):
        return

    draft.warnings += check_appearance([(scans.cohort, scans.facts) for scans in draft.scans], config.image)
    folds, benchmark = draft.design.folds, config.traits.benchmark
    with noting("Leaks between folds"):
        draft.warnings += leaks.check_copies(draft.scans, folds, benchmark, cache_folder(config))
    with noting("Scans processed differently"):
        draft.warnings += check_processed_alike(draft.scans[0], draft.targets)
    if setup.start:
        who = f'the encoder "{setup.start.name}"'
        if setup.start.appearance is not None:
            draft.warnings += check_familiar(draft.scans[0], setup.start.appearance, who)
        with noting("Recipe"):
            trained_on = draft.scans[-1].cohort if config.train.epochs else draft.scans[0].cohort
            draft.warnings += check_image_kind(setup.start.image_kind, who, trained_on, bool(config.train.epochs))
        with noting("Leaks from pretraining"):
            scans = draft.scans[0]
            if setup.start.image not in (None, config.image) and len(setup.start.seen.images) and draft.targets:
                # Images are recognised only on the grid that they were recorded on.
                scans = prepare(scans.cohort, setup.modality, config.model_copy(update={"image": setup.start.image}))
            _audit_encoder(config, setup.start.seen, who, scans, draft)


def _take_rows_for_scans(config: Config, draft: _Draft) -> None:
    if draft.design is None or draft.columns is None:
        return
    draft.scans.append(rows_as_scans(draft.cohorts[0], draft.columns.features, config))
    with draft.problems.noting("Leaks between folds"):
        draft.warnings += leaks.check_copies(
            draft.scans, draft.design.folds, benchmark=False, cache=cache_folder(config)
        )


def _audit_encoder(config: Config, seen: SeenHashes, who: str, scans: Scans, draft: _Draft) -> None:
    """Hold the scored cohort against whom a stored encoder has seen."""
    design = draft.design
    if design is None or not draft.targets:
        return
    draft.warnings += check_unseen(seen, who, scans, design.tested, config.traits.benchmark)
    if config.eval.label_budgets and seen.labels and seen.same_images(scans).any():
        if seen_targets(seen, draft.targets):
            key = config.eval.budget_key
            raise InputError(f"{key} would mislead, since {who} was trained on these labels. Unset it.")
        draft.warnings.append(
            f"On these training scans, {who} was trained with {listing(sorted(seen.labels))}. If those give a target "
            "away, the scores with a share of the labels are too good."
        )
    if design.protocol != "sites":
        return
    shared = seen_sites(seen, scans)
    require_allowed(shared, who, config)
    draft.shared_sites.update(shared)
    draft.warnings += unknown_sites(seen, who)


def _assemble(setup: _Setup, draft: _Draft) -> Plan:
    """Lay out the fits, and make the checks that need them."""
    assert draft.design is not None, "it is missing only beside a problem"
    assert draft.columns is not None
    config = setup.config.model_copy(update={cohort.section: cohort.data for cohort in draft.cohorts})
    labelled = LabelledScans(draft.scans[0], draft.targets, draft.covariates, draft.design)
    pretrain = draft.scans[1] if len(draft.scans) > 1 else None
    classes = tuple(len(target.classes) for target in draft.targets)
    training = TrainingPlan(config, setup.method, setup.modality.augmentation(config), setup.start, classes)
    fits = make_fits(labelled, pretrain, training)
    with draft.problems.noting("Design"):
        draft.warnings += check_sizes(config, fits)
        if config.eval.harmonise != "none" and draft.targets and draft.design.protocol != "sites":
            raise InputError("eval.harmonise is for leaving sites out. Set eval.protocol=sites, or unset it.")
    if draft.prior:
        with draft.problems.noting("Prior"):
            _audit_priors(config, draft.prior, draft, labelled, fits)
    if draft.targets:
        with draft.problems.noting("Leaks from pretraining"):
            _audit_flags(config, draft, draft.columns, labelled)
    cohorts = [scans.cohort for scans in draft.scans]
    return Plan(
        scans=labelled.scans,
        targets=labelled.targets,
        covariates=labelled.covariates,
        design=labelled.design,
        config=config,
        modality=setup.modality,
        pretrain=pretrain,
        prior=draft.prior,
        training=training,
        regions=draft.regions,
        fits=fits,
        shared_sites=sorted(draft.shared_sites),
        warnings=list(dict.fromkeys([*setup.warnings, *cohort_warnings(cohorts), *draft.warnings])),
        columns=draft.columns,
    )


def _audit_flags(config: Config, draft: _Draft, columns: StudyColumns, labelled: LabelledScans) -> None:
    """Follow a model's history through the tables that `features` and `predict` wrote."""
    cohort, inputs = labelled.cohort, list(columns.features)
    flagged = []
    if draft.prior:
        flags = draft.prior.source.flags(cohort)
        if flags is None:
            inputs += draft.prior.column_names(cohort)
        else:
            flagged.append((str(config.prior.path), flags))
            inputs += list(draft.prior.columns.given(cohort)) if draft.prior.columns else []
    flagged += flags_of_columns(cohort, inputs, [*labelled.covariates, *columns.removed, *columns.kept])
    for source, flags in flagged:
        draft.shared_sites.update(check_flags(flags, source, cohort, labelled.design, config))


def _audit_priors(config: Config, prior: PriorPlan, draft: _Draft, labelled: LabelledScans, fits: list[Fit]) -> None:
    supervised = []
    for each in filter(None, (prior.source, prior.columns)):
        targets, sites = audit_prior(config, each, labelled, fits)
        supervised += targets
        draft.shared_sites.update(sites)
        draft.warnings += each.warnings
    # All of a run's embeddings have inherited the same.
    inherited = prior.source.seen(fits[-1].train.cohort).inherited
    if inherited:
        _audit_encoder(config, inherited, "the encoder behind the prior", labelled.scans, draft)
    draft.prior = replace(prior, supervised=supervised)
    check_removed(config, labelled.scans, labelled.targets)
    for scans in draft.scans[1:]:
        nuisance(scans, config.prior.remove)
    lacking = prior.source.lacks(labelled.cohort)
    if lacking:
        draft.warnings.append(with_private("The prior lacks some scored scans, so it is not scored alone.", lacking))
