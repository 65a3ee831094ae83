"""Reads a new labelled cohort as a saved model read its own, audits it for leaks, and gives the model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from medkdu.cohort.audit import check_image_kind, check_unseen, unknown_sites
from medkdu.cohort.folds import Design, external_design
from medkdu.cohort.labelled import CohortReader, LabelledCohort, load_cohort
from medkdu.cohort.problems import Problems, cohort_warnings, require_no_bad_rows, without_bad_rows
from medkdu.cohort.processing import check_familiar
from medkdu.cohort.study_columns import StudyColumns, control_mask
from medkdu.cohort.targets import column_that_lists, read_fitted_target
from medkdu.data.cache import cache_folder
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
from medkdu.inference.table_inputs import failed_in, feature_columns, given_columns, table_inputs
from medkdu.model.predictor import ENCODER
from medkdu.model.saved import ATLAS, Model, SavedModel, TableModel
from medkdu.priors.atlas import measure_regions
from medkdu.recipe.loading import load_recipe
from medkdu.recipe.schema import Config, flatten
from medkdu.recipe.training_keys import Train
from medkdu.training.embedding import embed

_VOXELS_AT_ONCE = 2**22

# The other keys are the model's, and cannot be changed.
_KEYS_OF_LABELS = (
    "eval.targets",
    "eval.uncertain",
    "eval.unmentioned",
    "eval.mean",
    "eval.covariates",
    "eval.features_table",
)


def read_new_cohort(
    model: Model, config: Config, out: Path, is_scored: bool
) -> tuple[LabelledCohort, dict[str, np.ndarray], list[str]]:
    """Return the cohort, the model's inputs for each of its samples, and warnings.

    Args:
        config: What `recipe_for_table` gave.
        out: Where the caller will write, which must not be among the scans.
        is_scored: A target must then vary, and have enough subjects for a score.
    """
    cohort = load_cohort("data", config)
    if isinstance(model, SavedModel):
        _require_outside_scans(out, cohort, "Choose an --out outside it.")
        _require_outside_scans(cache_folder(config), cohort, "Set cache=DIR to a folder outside it.")
    cohort = cohort.warn(*check_image_kind(model.info.image_kind, "the model", cohort))
    data, inputs, warnings = without_bad_rows([cohort], partial(_attempt, model, config, is_scored))
    require_no_bad_rows([data.cohort])

    if isinstance(model, SavedModel) and data.scans is not None:
        for name, reader in model.readers.items():
            inputs[name] = embed(reader, data.scans, Train(), f"Embedding {len(data.scans)} scans for {name}")
        warnings += _unlike_scans(model, data.scans, inputs[ENCODER])
    return data, inputs, warnings


class _NewCohortReader(CohortReader):
    """Reads a cohort as a study does, but holds all of it out, and takes the targets and features of a saved model."""

    def __init__(
        self, model: Model, config: Config, cohorts: list[Cohort], problems: Problems, needs_a_score: bool
    ) -> None:
        super().__init__(config, cohorts, problems)
        self.model = model
        self.needs_a_score = needs_a_score

    def make_design(self, cohort: Cohort) -> tuple[Cohort, Design]:
        return external_design(cohort, [spec.column for spec in self.config.eval.targets])

    def read_targets(self, cohort: Cohort) -> None:
        """Read those of the model's targets that the table holds. To be scored, they must vary in it."""
        if self.design is None:
            return
        info = self.model.info
        names = {header_key(name): name for name in info.targets}
        specs = {header_key(spec.column): spec for spec in self.config.eval.targets}
        for key, spec in specs.items():
            if key not in names:
                raise InputError(
                    f'The model has no target "{spec.column}". Its targets are {listing(info.targets, 30)}.'
                )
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
            target = read_fitted_target(spec, info.classes(name), self.config, cohort, self.warnings)
            if key == "age" and info.age_controls:
                target = _on_controls(target, info.age_controls, cohort, self.warnings)
            scored = target.scored(self.design.tested)
            units = self.design.units(cohort)
            if not scored.known.any():
                left_out.append(f'No row has a label for "{name}".')
            elif self.needs_a_score and not without_a_model(target.metrics[0], scored, units).sites:
                left_out.append(f'"{name}" does not vary within any site.')
            else:
                self.targets.append(target)
        used = "scored" if self.needs_a_score else "calibrated"
        if not self.targets:
            raise InputError(f"{cohort.source}: no target can be {used}. {' '.join(left_out)} Add its labels.")
        if left_out:
            self.warnings.append(f"{len(left_out)} target(s) are not {used}. {' '.join(left_out)}")

    def check_targets(self, cohort: Cohort, design: Design) -> None:
        if self.needs_a_score:
            super().check_targets(cohort, design)

    def read_columns(self, cohort: Cohort) -> None:
        """Read the features by which a row is known, where there are no images to know it by."""
        names = feature_columns(self.model) if isinstance(self.model, TableModel) else []
        features = cohort.attributes(names, "an input of the model")
        none = features[[]]
        everyone = np.ones(len(cohort), bool)
        self.columns = StudyColumns(masked(features, failed_in(self.model, features)), none, none, None, everyone)


def _attempt(
    model: Model, config: Config, is_scored: bool, cohorts: list[Cohort], problems: Problems
) -> tuple[LabelledCohort, dict[str, np.ndarray], list[str]] | None:
    """Return the cohort, the inputs that are not from its images, and warnings. Or else leave why not in `problems`."""
    reader = _NewCohortReader(model, config, cohorts, problems, is_scored)
    reader.add_columns()
    if problems:
        return None
    reader.read_labels()
    reader.read_scans()
    data, warnings = reader.labelled, reader.warnings
    if data is None:
        return None
    if isinstance(model, SavedModel) and data.scans is not None:
        with problems.noting("Unusable scans"):
            _refuse_unusable(model, data.scans)
    inputs = {}
    with problems.noting("Bad values"):
        inputs = _inputs(model, config, data, warnings)
    with problems.noting("Leaks from training"):
        who = "the model or its calibration" if model.info.calibration else "the model"
        warnings += check_unseen(model.seen, who, data, config.traits.benchmark)
    if not problems.of_rows:  # those go first, or the sound scans might be taken for the rarer kind
        reader.check_scans(data)
    if problems:
        return None
    if set(data.cohort.sites) == {NO_SITE} and not config.traits.benchmark:
        warnings.append("The table names no site, so it is not known whether the model has seen this hospital.")
    elif not config.traits.benchmark:
        warnings += unknown_sites(model.seen, "the model")
    if data.scans is not None:
        warnings += check_familiar(data.scans, model.info.appearance, "the model")
    return data, inputs, [*cohort_warnings([data.cohort]), *warnings]


def _inputs(model: Model, config: Config, data: LabelledCohort, warnings: list[str]) -> dict[str, np.ndarray]:
    cohort = data.cohort
    inputs = {}
    if model.predictor.encodings:
        names = given_columns(model)
        found = [need_column(cohort.cells, name, cohort.source, "an input of the model") for name in names]
        head_sizes = [] if data.scans is None else [facts.tiv_ml for facts in data.scans.facts]
        table = table_inputs(model, cohort.cells[found].set_axis(names, axis=1), head_sizes)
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


def _unlike_scans(model: SavedModel, scans: Scans, features: np.ndarray) -> Iterator[str]:
    """Yield a warning if some scans are unlike the model's own."""
    step = max(1, _VOXELS_AT_ONCE // model.reference["template"].size)
    strangeness = []
    for start in range(0, len(features), step):
        rows = np.arange(start, min(start + step, len(features)))
        strangeness.append(model.strangeness(scans.plain(rows), features[rows]))
    unlike = ~(np.concatenate(strangeness) <= 1)
    if unlike.any():
        text = f"{unlike.sum()} of {len(unlike)} scan(s) are unlike the training scans."
        yield with_private(text, listing(scans.cohort.ids[unlike]))


def recipe_for_table(model: Model, table: Path, overrides: Mapping[str, Any]) -> Config:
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
        "eval": model.info.labels,
    }
    return load_recipe(recipe, overrides)


def _require_outside_scans(path: Path, cohort: Cohort, remedy: str) -> None:
    """Refuse a path in the data folder. A table that only lists scans elsewhere does not make its folder one."""
    folder = cohort.data.folder.resolve()
    holds_scans = cohort.data.root or Path(cohort.samples["path"].iloc[0]).resolve().is_relative_to(folder)
    if holds_scans and path.resolve().is_relative_to(folder):
        raise InputError(f"{path}: this would be written into the data folder {folder}. {remedy}")


def _refuse_unusable(model: SavedModel, scans: Scans) -> None:
    """Refuse the scans that `predict` would not answer for."""
    problems = []
    for row, (where, (path, _)) in enumerate(zip(scans.cohort.samples["where"], scans.cohort.sources(), strict=True)):
        cause = model.misnamed(path) or model.unusable(scans[row], scans.facts[row])
        if cause:
            problems.append(([where], f"{where}: {cause}"))
    refuse_rows("Unusable scans", problems)


def _on_controls(age: Target, controls: Mapping[str, Sequence[str]], cohort: Cohort, warnings: list[str]) -> Target:
    """Keep the controls' ages alone, as in the model's own study. A patient's gap is a finding, and no error."""
    ((column, values),) = controls.items()
    if not cohort.has(column):
        raise InputError(
            f'{cohort.source}: the model\'s age is that of controls, and no column "{column}" says who they are. Add '
            f"it, with {listing(values)} for each control."
        )
    is_control = control_mask(cohort.text(column, "eval.controls"), values)
    warnings.append(
        f"Age is taken from the {is_control.sum()} scan(s) of controls, as it was in the model's own study."
    )
    return replace(age, values=np.where(is_control, age.values, np.nan))
