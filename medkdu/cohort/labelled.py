"""A cohort with its labels, folds and scans, and the reader that builds and checks one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from medkdu.cohort import leaks
from medkdu.cohort.folds import Design, make_design, pretraining_design
from medkdu.cohort.hospitals import hospital_of_each_scan
from medkdu.cohort.problems import Problems
from medkdu.cohort.processing import check_processed_alike
from medkdu.cohort.study_columns import (
    StudyColumns,
    on_controls_alone,
    read_columns,
    read_covariates,
    with_features_table,
    with_head_size,
)
from medkdu.cohort.targets import check_targets, check_together, read_target
from medkdu.data.cache import cache_folder, digest, prepare
from medkdu.data.cohort import Cohort
from medkdu.data.cohort_builders import build_cohort, read_whole_table
from medkdu.data.file_search import find_table, require_folder, tables_in
from medkdu.data.scans import Scans
from medkdu.data.seen import Role, SeenCohort, row_digests
from medkdu.data.tables.headers import header_key
from medkdu.evaluation.jackknife import Units
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.splits import Split
from medkdu.images.modalities import modality_named
from medkdu.recipe.eval_keys import Eval
from medkdu.recipe.schema import Config


@dataclass(frozen=True)
class LabelledCohort:
    """The cohort that is scored. Every array has a row for each of its samples.

    Attributes:
        targets: There are none where an encoder is only pretrained.
        columns: The other columns that the evaluation uses.
        scans: The prepared images, or None for a study of a table alone.
    """

    cohort: Cohort
    design: Design
    targets: list[Target]
    covariates: pd.DataFrame
    columns: StudyColumns
    scans: Scans | None

    @cached_property
    def digests(self) -> np.ndarray:
        """What each sample holds, by which a copy is known: its image, or else its features."""
        if self.scans is not None:
            return self.scans.digests
        features = self.columns.features
        rows = zip(self.cohort.ids.tolist(), features.to_numpy(), row_digests(features), strict=True)
        return np.array([own or digest([name, *map(str, row.tolist())]) for name, row, own in rows])

    @cached_property
    def tested(self) -> Cohort:
        return self.cohort.take(self.design.tested)

    @cached_property
    def tested_targets(self) -> list[Target]:
        return [target.scored(self.design.tested) for target in self.targets]

    @cached_property
    def units(self) -> Units:
        """The site, subject and fold of each tested scan."""
        return self.design.units(self.cohort)

    @property
    def tested_folds(self) -> list[int]:
        return np.unique(self.units.folds).tolist()

    @property
    def has_a_label(self) -> np.ndarray:
        return np.any([target.known for target in self.targets], axis=0)

    def covariates_of(self, target: Target) -> pd.DataFrame:
        """Return the covariates without the target itself."""
        return self.covariates[[name for name in self.covariates if header_key(name) != header_key(target.name)]]

    def as_seen(self, role: Role, rows: np.ndarray) -> SeenCohort:
        """Return the record that a part of a model was fitted on the samples in the mask `rows`."""
        labels = [target.name for target in self.targets]
        if self.scans is not None:
            return SeenCohort.of_scans(role, self.scans.take(rows), labels)
        digests = filter(None, row_digests(self.columns.features[rows]))
        return SeenCohort.of_rows(role, self.cohort.take(rows), digests, labels)

    def split(self, fold: int) -> Split:
        return self._holding_out(fold, self.design.folds == fold)

    def final_split(self) -> Split:
        """Return the rows of the saved model: every scan but a fixed split's test scans."""
        return self._holding_out(-1, self.design.tested & (self.design.protocol == "split"))

    @cached_property
    def _hospitals(self) -> np.ndarray:
        return hospital_of_each_scan(self.cohort)

    def _holding_out(self, fold: int, rows: np.ndarray) -> Split:
        cohort = self.cohort
        return Split(fold, ~rows, rows, cohort.sites, cohort.subjects, hospitals=self._hospitals, targets=self.targets)


def load_cohort(section: str, config: Config) -> Cohort:
    """Read the table of `data` or `pretrain_data`, and find each row's scan."""
    if config.traits.has_images:
        return modality_named(config.modality).load_cohort(section, config)
    data = getattr(config, section)
    require_folder(section, data)
    path = find_table(section, data, tables_in(data.folder))
    cohort = build_cohort(section, data, [read_whole_table(section, data, path)])
    return replace(cohort, samples=cohort.samples.assign(path=path))


def is_simulated(cohort: Cohort) -> bool:
    """Return whether the recipe, or a column of the table, says that the data are simulated."""
    if cohort.data.simulated:
        return True
    if not cohort.has("simulated"):
        return False
    return bool(cohort.text("simulated", "").str.casefold().isin(["yes", "true", "1"]).any())


class CohortReader:
    """Builds a `LabelledCohort` in four steps: `add_columns`, `read_labels`, `read_scans` and `check_scans`.

    A step writes what is wrong into `problems` and goes on, so that all of it can be listed at once. A study uses this
    class as it is. A saved model reads the labels as it did in training, and so overrides the methods that do that.

    Args:
        cohorts: The one that is scored, and then any that is pretrained on.
        is_scored: False where an encoder is only pretrained, which needs no targets and holds nothing out.
    """

    def __init__(self, config: Config, cohorts: Sequence[Cohort], problems: Problems, is_scored: bool = True) -> None:
        self.config = config
        self.cohorts = list(cohorts)
        self.problems = problems
        self.is_scored = is_scored
        self.warnings: list[str] = []
        self.scans: list[Scans] = []
        self.design: Design | None = None
        self.targets: list[Target] = []
        self.covariates = pd.DataFrame()
        self.columns: StudyColumns | None = None

    @property
    def labelled(self) -> LabelledCohort | None:
        """The result, or None where a problem stands in the way of some part of it."""
        lacks_scans = self.config.traits.has_images and len(self.scans) < len(self.cohorts)
        if self.design is None or self.columns is None or lacks_scans:
            return None
        scans = self.scans[0] if self.scans else None
        return LabelledCohort(self.cohorts[0], self.design, self.targets, self.covariates, self.columns, scans)

    def add_columns(self) -> None:
        """Add the head size where the recipe names it, which prepares the scans, and `eval.features_table`."""
        with self.problems.noting("Unusable scans"):
            self.cohorts = [with_head_size(cohort, self.config) for cohort in self.cohorts]
        with self.problems.noting("Features"):
            self.cohorts[0] = with_features_table(self.cohorts[0], self.config)

    def read_labels(self) -> None:
        """Find the folds, targets, covariates and features."""
        config, noting = self.config, self.problems.noting
        with noting("Design"):
            self.cohorts[0], self.design = self.make_design(self.cohorts[0])
        cohort = self.cohorts[0]
        if not self.is_scored:
            self.covariates = cohort.attributes((), "eval.covariates")
            self.columns = read_columns(config.model_copy(update={"eval": Eval()}), cohort, [], self.covariates)
            return
        with noting("Targets"):
            self.read_targets(cohort)
        with noting("Covariates"):
            self.covariates = read_covariates(config, cohort, self.warnings)
        with noting("Features"):
            self.read_columns(cohort)
        if self.design:
            with noting("Design"):
                self.check_targets(cohort, self.design)

    def make_design(self, cohort: Cohort) -> tuple[Cohort, Design]:
        return make_design(self.config, cohort) if self.is_scored else pretraining_design(self.config, cohort)

    def read_targets(self, cohort: Cohort) -> None:
        for spec in self.config.eval.targets:
            with self.problems.noting("Targets"):
                self.targets.append(read_target(spec, self.config, cohort, self.warnings))
        check_together(self.config, cohort, self.targets)

    def check_targets(self, cohort: Cohort, design: Design) -> None:
        self.warnings += check_targets(self.targets, cohort, design)

    def read_columns(self, cohort: Cohort) -> None:
        self.columns = read_columns(self.config, cohort, self.targets, self.covariates)
        self.warnings += self.columns.warnings
        if self.config.eval.brain_age:
            self.columns, self.targets = on_controls_alone(self.columns, self.targets)

    def read_scans(self) -> None:
        """Prepare every image into the cache, if there are images. Each cohort gains the warnings of its readers."""
        if not self.config.traits.has_images:
            return
        for position, cohort in enumerate(self.cohorts):
            with self.problems.noting("Unusable scans"):
                scans = self.prepare_scans(cohort)
                self.scans.append(scans)
                self.cohorts[position] = scans.cohort

    def prepare_scans(self, cohort: Cohort) -> Scans:
        return prepare(cohort, modality_named(self.config.modality), self.config)

    def check_scans(self, data: LabelledCohort) -> None:
        """Look for samples that are copies of each other, and for scans that were processed differently."""
        config, folds, noting = self.config, data.design.folds, self.problems.noting
        if data.scans is None:
            with noting("Leaks between folds"):
                leaks.check_copied_rows(data.cohort, data.digests, folds)
            return
        with noting("Leaks between folds"):
            self.warnings += leaks.check_copies(self.scans, folds, config.traits.benchmark, cache_folder(config))
        with noting("Scans processed differently"):
            self.warnings += check_processed_alike(data.scans, data.targets)
