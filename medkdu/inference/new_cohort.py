"""Reads and checks the labelled cohort that a saved model is validated on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.data.cache import cache_folder, prepare
from medkdu.data.cohort import Cohort
from medkdu.data.scans import Scans
from medkdu.data.seen import NO_SITE
from medkdu.data.tables.headers import find_column, header_key, need_column
from medkdu.data.tables.implausible import masked
from medkdu.data.tables.reader import read_cells
from medkdu.errors import InputError, listing, refuse_rows, with_private
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.model_ids import REGIONS
from medkdu.evaluation.scores import without_a_model
from medkdu.inference.table_inputs import failed_in, feature_columns, given_columns, measured_columns, table_inputs
from medkdu.priors.atlas import measure_regions
from medkdu.recipe.loading import flatten, load_recipe
from medkdu.recipe.schema import Config
from medkdu.study.checks import leaks
from medkdu.study.checks.appearance import check_familiar, check_processed_alike
from medkdu.study.checks.ledger import Ledger, cohort_warnings, require_no_bad_rows, without_bad_rows
from medkdu.study.checks.scorable import check_targets
from medkdu.study.checks.seen import check_image_kind, check_unseen, seen_sites, unknown_sites
from medkdu.study.columns import control_mask, rows_as_scans, with_features_table
from medkdu.study.covariates import read_covariates
from medkdu.study.head_size import with_head_size
from medkdu.study.listed_targets import column_that_lists
from medkdu.study.plan import LabelledScans
from medkdu.study.saved import ATLAS, Model, SavedModel
from medkdu.study.splits import Design, external_design
from medkdu.study.targets import read_fitted_target

# The other keys are the model's, and cannot be changed.
_KEYS_OF_LABELS = (
    "eval.targets",
    "eval.uncertain",
    "eval.unmentioned",
    "eval.mean",
    "eval.covariates",
    "eval.features_table",
)


@dataclass(frozen=True)
class NewCohort(LabelledScans):
    """
    Attributes:
        shared_sites: Those that the model has seen other people from.
        inputs: Those of the model's that do not come from the prepared images.
    """

    config: Config
    shared_sites: list[str]
    warnings: list[str]
    inputs: dict[str, np.ndarray]


def read_new_cohort(model: Model, table: Path, overrides: Mapping[str, Any], out: Path) -> NewCohort:
    config = _recipe(model, table, overrides)
    cohort = model.modality.load_cohort("data", config)
    if config.traits.has_images:
        _require_outside_scans(out, cohort, "Choose an --out outside it.")
        _require_outside_scans(cache_folder(config), cohort, "Set cache=DIR to a folder outside it.")
    cohort = cohort.warn(*check_image_kind(model.about["image_kind"], "the model", cohort))

    new = without_bad_rows([cohort], lambda cohorts, problems: _attempt(model, config, cohorts[0], problems))
    require_no_bad_rows([new.cohort])
    return new


def _recipe(model: Model, table: Path, overrides: Mapping[str, Any]) -> Config:
    """Return the model's own keys, with this table and the user's account of it."""
    for key, _ in flatten(overrides):
        if key != "cache" and not key.startswith("data.") and key not in _KEYS_OF_LABELS:
            raise InputError(f"{key} cannot be set here. The keys are cache, data.*, {listing(_KEYS_OF_LABELS)}.")
    cells = read_cells(table)
    # Another site's files need not lie as the training cohort's did.
    data = model.config.data.model_dump(mode="json", exclude={"orientation"}, exclude_defaults=True)
    # The new table may use the usual headers where the model's did not.
    columns = {role: name for role, name in data.get("columns", {}).items() if find_column(cells, name)}
    columns |= {role: name for role, name in data.get("columns", {}).items() if name == "none" and role != "site"}
    recipe = {
        "modality": model.config.modality,
        "image": model.config.image.model_dump(mode="json"),
        "data": data | {"table": table.absolute(), "columns": columns},
        # The first release stored only the targets' names and classes.
        "eval": model.about.get("labels", {"targets": list(model.targets)}),
    }
    return load_recipe(recipe, overrides)


def _require_outside_scans(path: Path, cohort: Cohort, remedy: str) -> None:
    """A table that only lists scans elsewhere does not make its own folder a data folder."""
    folder = cohort.data.folder.resolve()
    holds_scans = cohort.data.root or Path(cohort.samples["path"].iloc[0]).resolve().is_relative_to(folder)
    if holds_scans and path.resolve().is_relative_to(folder):
        raise InputError(f"{path}: this would be written into the data folder {folder}. {remedy}")


def _attempt(model: Model, config: Config, cohort: Cohort, problems: Ledger) -> NewCohort | None:
    """Return the cohort, or else leave what stands in its way in `problems`."""
    warnings: list[str] = []
    with problems.noting("Unusable scans"):
        cohort = with_head_size(cohort, model.modality, config)
    with problems.noting("Features"):
        cohort = with_features_table(cohort, config)
    with problems.noting("Sites"):
        cohort, design = external_design(cohort, [spec.column for spec in config.eval.targets])
    if problems:
        return None
    with problems.noting("Targets"):
        targets = _scorable_targets(model, config, cohort, design, warnings)
    with problems.noting("Covariates"):
        covariates = read_covariates(config, cohort, warnings)
    scans = None
    with problems.noting("Unusable scans"):
        scans = _scans(model, config, cohort)
    if scans is None:
        return None
    inputs = {}
    with problems.noting("Bad values"):
        inputs = _inputs(model, config, scans, warnings)

    benchmark = config.traits.benchmark
    with problems.noting("Leaks from training"):
        warnings += check_unseen(model.seen, "the model", scans, design.tested, benchmark)
    with problems.noting("Copies"):
        warnings += leaks.check_copies([scans], design.folds, benchmark, cache_folder(config))
    if problems:
        return None
    with problems.noting("Scans processed differently"):
        warnings += check_processed_alike(scans, targets)
    if problems:
        return None
    if set(cohort.sites) == {NO_SITE} and not benchmark:
        warnings.append("The table names no site, so it is not known whether the model has seen this hospital.")
    elif not benchmark:
        warnings += unknown_sites(model.seen, "the model")
    if isinstance(model, SavedModel):
        warnings += check_familiar(scans, model.appearance, "the model")
    warnings = [*cohort_warnings([scans.cohort]), *warnings]
    return NewCohort(scans, targets, covariates, design, config, seen_sites(model.seen, scans), warnings, inputs)


def _scans(model: Model, config: Config, cohort: Cohort) -> Scans:
    if config.traits.has_images:
        scans = prepare(cohort, model.modality, config)
        if isinstance(model, SavedModel):
            _refuse_unusable(model, scans)
        return scans
    features = cohort.attributes(feature_columns(model), "an input of the model")
    return rows_as_scans(cohort, masked(features, failed_in(model, features)), config)


def _refuse_unusable(model: SavedModel, scans: Scans) -> None:
    """Refuse the scans that `predict` would not answer for."""
    problems = []
    for row, (where, (path, _)) in enumerate(zip(scans.cohort.samples["where"], scans.cohort.sources(), strict=True)):
        cause = model.misnamed(path) or model.unusable(scans[row], scans.facts[row])
        if cause:
            problems.append(([where], f"{where}: {cause}"))
    refuse_rows("Unusable scans", problems)


def _inputs(model: Model, config: Config, scans: Scans, warnings: list[str]) -> dict[str, np.ndarray]:
    cohort = scans.cohort
    inputs = {}
    if model.predictor.encodings:
        names = given_columns(model)
        found = [need_column(cohort.cells, name, cohort.source, "an input of the model") for name in names]
        cells = cohort.cells[found].set_axis(names, axis=1)
        for name in measured_columns(model):
            cells[name] = [str(facts.tiv_ml) for facts in scans.facts]
        table = table_inputs(model, cells)
        faults = zip(cohort.samples["where"], table.faults, strict=True)
        refuse_rows("Bad values", (([where], f"{where}: {fault}") for where, fault in faults if fault))
        noted = [f"{name} ({notes[0]})" for name, notes in zip(cohort.ids, table.notes, strict=True) if notes]
        if noted:
            text = f"{len(noted)} row(s) have values outside the training range, or gaps that take the training mean."
            warnings.append(with_private(text, listing(noted, 3)))
        inputs = table.inputs
    if isinstance(model, SavedModel) and model.has_regions:
        inputs[str(REGIONS)] = model.regional_volumes(measure_regions(config, cohort, model.folder / ATLAS))
    return inputs


def _on_controls(age: Target, controls: Mapping[str, Sequence[str]], cohort: Cohort, warnings: list[str]) -> Target:
    """A brain-age model was fitted and scored on controls. A patient's gap is a finding, and no error."""
    ((column, values),) = controls.items()
    if not cohort.has(column):
        raise InputError(
            f'{cohort.source}: the model\'s age is scored on controls, and no column "{column}" says who they are. Add '
            f"it, with {listing(values)} for each control."
        )
    is_control = control_mask(cohort.text(column, "eval.controls"), values)
    warnings.append(f"Age is scored on the {is_control.sum()} scan(s) of controls, as it was in the model's own study.")
    return replace(age, values=np.where(is_control, age.values, np.nan))


def _scorable_targets(
    model: Model, config: Config, cohort: Cohort, design: Design, warnings: list[str]
) -> list[Target]:
    """Return those of the model's targets that the table holds, and that vary in it."""
    names = {header_key(name): name for name in model.targets}
    specs = {header_key(spec.column): spec for spec in config.eval.targets}
    for key, spec in specs.items():
        if key not in names:
            raise InputError(f'The model has no target "{spec.column}". Its targets are {listing(model.targets, 30)}.')

    targets = []
    left_out = []
    for key, name in names.items():
        if key not in specs:
            continue
        listed_in = specs[key].listed_in
        if not (listed_in and cohort.has(listed_in)):
            listed_in = None if cohort.has(name) else column_that_lists(name, cohort)
        if not cohort.has(listed_in or name):
            left_out.append(f'The table has no column "{name}".')
            continue
        spec = specs[key].model_copy(update={"column": name, "listed_in": listed_in})
        target = read_fitted_target(spec, model.classes(name), config, cohort, warnings)
        if key == "age" and model.about.get("age_controls"):
            target = _on_controls(target, model.about["age_controls"], cohort, warnings)
        scored = target.scored(design.tested)
        if scored.known.any() and without_a_model(target.metrics[0], scored, design.units(cohort)).sites:
            targets.append(target)
        else:
            left_out.append(f'"{name}" does not vary within any site.')
    if not targets:
        raise InputError(f"{cohort.source}: no target can be scored. {' '.join(left_out)} Add its labels.")
    warnings += check_targets(targets, cohort, design)
    if left_out:
        warnings.append(f"{len(left_out)} target(s) are not scored. {' '.join(left_out)}")
    return targets
