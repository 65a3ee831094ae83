"""The keys of `eval`, which say what is predicted and how it is scored."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from medkdu.plugins import is_own
from medkdu.recipe.fields import AtLeastTwo, Groups, Names, Options, PartName, Section, as_list, expecting, guess_types


class Target(Section):
    column: str
    """The column, or a finding that one lists."""
    kind: Literal["auto", "binary", "multiclass", "continuous"] = "auto"
    """`auto` tells it from the values."""
    classes: Groups = Field(default_factory=dict)
    """The classes, each with its other spellings. Their order numbers them, so the second of two is the positive one.
    Without it, names such as `control`, `HC` and `no` come first, and the rest follow in sorted order. `check` prints
    the numbering."""
    ignore: Names = ()
    """Values that count as missing."""
    listed_in: str | None = None
    """For a finding: the column that lists several in a cell."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value


Baseline = Literal["initial", "random", "prior", "raw", "demographics"]


class Eval(Section):
    targets: Annotated[tuple[Target, ...], BeforeValidator(as_list)] = ()
    """What to predict: columns' names, or entries with the keys below. `null` is for pretraining alone."""
    protocol: Literal["auto", "sites", "subjects", "split"] = "auto"
    """[What is held out](method.md#what-is-held-out)."""
    test: Names = ()
    """The split or splits to score. By default `test`, else `valid`."""
    uncertain: Literal["ignore", "positive", "negative"] | None = None
    """How a finding of -1 counts."""
    unmentioned: Literal["ignore", "negative"] | None = None
    """How an empty finding counts."""
    mean: bool = False
    """Also score the mean over the targets, as the target `mean`."""
    folds: Annotated[AtLeastTwo | Literal["site"] | None, expecting('a number from 2 up, or "site"')] = None
    """A number of folds, or `site` for one site each. By default the site file's, else `site`, and 5 of subjects."""
    covariates: Names | None = None
    """What the `demographics` baseline may use. By default age and sex, if the table has them."""
    allow_shared_sites: bool = False
    """Let the pretraining cohort, or `model.weights`, have seen other people's scans from a scored site. Scores are
    marked."""
    label_shares: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], BeforeValidator(as_list)] = ()
    """Also score with [these shares](experiments.md#fewer-labels-and-fine-tuning) of the labels, as in `0.01,0.1`."""
    label_counts: Annotated[tuple[AtLeastTwo, ...], BeforeValidator(as_list)] = ()
    """Or with so many labelled scans, as in `44,440`."""
    label_draws: Annotated[AtLeastTwo | Literal["auto"], expecting('a number from 2 up, or "auto"')] = "auto"
    """Draws of the labels for each share or count. `auto` is 1 / share or 2,000 / count, and from 5 to 20."""
    standardise: bool = True
    """Whether a probe scales each of an encoder's features to one variance."""
    harmonise: Literal["none", "centre", "combat"] = "none"
    """How the sites' features are [harmonised](experiments.md#remove-the-differences-between-sites)."""
    adapt: bool = False
    """Add scores that adapt to the new site's unlabelled scans."""
    mirror_raw: bool = False
    """MRI: `raw` gets the mean of a scan and its mirror image."""
    standardise_raw: bool = False
    """MRI: `raw` divides each voxel by its [spread in the training scans](method.md#probes-and-baselines)."""
    skip: Annotated[tuple[Baseline, ...], BeforeValidator(as_list)] = ()
    """Baselines to leave out. The report says so."""
    regions: bool = False
    """MRI: add the baseline of [regional volumes](experiments.md#regional-volumes)."""
    atlas: Path | None = None
    """Their atlas. By default, a built-in one."""
    features: Names = ()
    """[Columns](experiments.md#measurements-from-a-table) to score as the model `features`."""
    features_table: Path | None = None
    """Another table that holds them."""
    probe: PartName = "linear"
    """`linear`, [`svm` or a scikit-learn estimator](experiments.md#other-probes)."""
    probe_options: Options = Field(default_factory=dict)
    """That estimator's arguments."""
    probe_views: NonNegativeInt = 0
    """Augmented views of each training scan that the encoders' probes are fitted on too."""
    stack: Annotated[bool | Names | None, expecting("true, false or a list of models")] = None
    """Also score the [stack](experiments.md#the-stack), or a list of its members. By default, if it is saved."""
    save: str | None = None
    """The [model that is saved](experiments.md#the-saved-model), such as `encoder` or `stack`. By default, the one that
    the training scans show to be best."""
    trial_epochs: NonNegativeInt = 0
    """After so many epochs, stop all [candidates](experiments.md#let-each-fold-choose) but the finalists."""
    finalists: PositiveInt = 2
    """How many go on."""
    with_covariates: bool = False
    """Test whether the model [adds anything](experiments.md#does-the-image-add-anything) to the covariates."""
    residualise: Names = ()
    """Covariates to regress out of the features."""
    harmonise_keep: Names = ()
    """Covariates whose effects harmonising keeps."""
    controls: Annotated[dict[str, Names], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """A column and the values that mean a control, for residualising and brain age."""
    brain_age: bool = False
    """Fit age on the controls, and [compare the groups' gaps](experiments.md#brain-age)."""
    finetune_epochs: NonNegativeInt = 0
    """Also [fine-tune](experiments.md#fewer-labels-and-fine-tuning), for so many epochs."""
    finetune_lr: PositiveFloat = 1e-4
    """The learning rate for that."""
    maps: Annotated[NonNegativeInt | Literal["auto"], expecting('a number of scans, or "auto"')] = "auto"
    """Scans in the report's [mean map](models.md#see-where-a-prediction-comes-from). 0 turns it off."""
    report: bool = True
    """Write the report and its maps. Without it there are only the scores and the model, and `medkdu report` makes the
    report later."""

    @property
    def says_no_targets(self) -> bool:
        """Whether the recipe says that there are no targets, and has not just left them out."""
        return "targets" in self.model_fields_set and not self.targets

    @property
    def has_features(self) -> bool:
        return bool(self.features or self.features_table)

    @property
    def label_budgets(self) -> list[float]:
        """The shares or counts of labels that are scored beside all of them, from the smallest."""
        return sorted({*self.label_shares, *self.label_counts} - {1})

    @property
    def budget_key(self) -> str:
        return "eval.label_counts" if self.label_counts else "eval.label_shares"

    @field_validator("stack", mode="before")
    @classmethod
    def _a_truth_is_no_name(cls, value: Any) -> Any:
        return guess_types(value)

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.probe not in ("linear", "svm") and not is_own(self.probe):
            raise ValueError(
                f'probe is "{self.probe}". Give linear, svm, or an estimator such as sklearn.svm:LinearSVC.'
            )
        if self.probe_options and not is_own(self.probe):
            raise ValueError(
                f"probe={self.probe} would ignore probe_options, which are for an estimator that you name."
            )
        if self.finetune_epochs and (self.probe != "linear" or self.residualise):
            raise ValueError("fine-tuning starts from a plain linear probe. Unset eval.probe and eval.residualise.")
        if self.with_covariates and "demographics" in self.skip:
            raise ValueError("with_covariates is judged against demographics. Take that out of eval.skip.")
        if self.label_shares and self.label_counts:
            raise ValueError("label_shares and label_counts cannot make one curve. Set one of them to null.")
        if self.harmonise_keep and self.harmonise == "none":
            raise ValueError("harmonise_keep needs a way to harmonise. Set eval.harmonise to centre or combat.")
        if len(self.controls) > 1 or not all(self.controls.values()):
            raise ValueError("controls takes one column and its values, as in eval.controls.diagnosis=control.")
        if self.controls and not (self.residualise or self.brain_age):
            raise ValueError("controls would be ignored. Add eval.residualise or eval.brain_age.")
        if self.brain_age and not self.controls:
            raise ValueError("brain_age is fitted on controls. Name them, as in eval.controls.diagnosis=control.")
        return self
