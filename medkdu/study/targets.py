"""Turns the recipe's targets into numbers, and checks that they can be scored."""

import numpy as np
import pandas as pd

from medkdu.config import schema
from medkdu.data.cohort import Cohort, typed
from medkdu.data.sites import canonical_names
from medkdu.data.spelling import as_number, header_key, value_key
from medkdu.errors import InputError, did_you_mean, listing, refuse
from medkdu.evaluation.targets import Target

# Where the recipe gives no order, these are class 0.
_NEGATIVE = {"control", "controls", "ctrl", "ctl", "hc", "cn", "nc", "healthy", "healthy control", "normal"}
_NEGATIVE |= {"no", "n", "false", "negative", "none"}
_FEW_SUBJECTS = 5


def read_targets(specs: tuple[schema.Target, ...], cohort: Cohort) -> list[Target]:
    if not specs:
        raise InputError(f"eval.targets is empty. Name what to predict, from: {listing(cohort.cells, 40)}.")
    if len({header_key(spec.column) for spec in specs}) < len(specs):
        raise InputError("eval.targets names one column twice. Keep one.")
    return [_read(spec, cohort) for spec in specs]


def _read(spec: schema.Target, cohort: Cohort) -> Target:
    text = cohort.text(spec.column, "eval.targets")
    text = text.mask(text.map(value_key, na_action="ignore").isin([value_key(value) for value in spec.ignore]))
    where, example = (
        f'{cohort.source}: the target "{spec.column}"',
        f"eval.targets='[{{column: {spec.column}, ",
    )
    if text.nunique() < 2:
        raise InputError(f"{where} has fewer than two values, so there is nothing to predict. Choose another.")
    if spec.kind in ("auto", "continuous") and not spec.classes:
        numbers = typed(text, cohort.samples["where"], cohort.missing_remedy)
        if numbers.dtype == float:
            few = numbers.nunique() <= 10 and numbers.count() >= 3 * numbers.nunique()
            if spec.kind == "auto" and numbers.nunique() > 2 and few and header_key(spec.column) != "age":
                raise InputError(
                    f"{where} holds {listing(sorted(text.dropna().unique()), 10)}, which could be classes or "
                    f"amounts. Say which: {example}kind: multiclass}}]', or kind: continuous."
                )
            if spec.kind == "continuous" or numbers.nunique() > 2:
                return Target(spec.column, numbers.to_numpy(float))
    if spec.kind == "continuous":
        raise InputError(f"{where} is continuous, so it needs numbers and no classes. Correct its kind.")

    groups = spec.classes or dict.fromkeys(sorted(text.dropna().unique(), key=_class_order), ())
    if len(groups) < 2 or (spec.kind == "binary" and len(groups) != 2):
        raise InputError(
            f"{where} should have two classes, and has: {listing(groups)}. Group or ignore the values, as in "
            f"{example}classes: {{control: [HC], case: [BD1, BD2]}}, ignore: [other]}}]'."
        )
    if spec.kind == "auto" and not spec.classes and len(groups) > 2:
        _refuse_stray_classes(text, cohort)
    return Target(spec.column, _class_numbers(text, groups, cohort), tuple(groups))


def _refuse_stray_classes(text: pd.Series, cohort: Cohort) -> None:
    """A typing error would otherwise turn a binary target into one with three classes."""
    counts = text.map(text.value_counts())
    refuse(
        [
            f'{cohort.samples["where"][row]}: only this row has "{value}" for "{text.name}".'
            f"{did_you_mean(value, text[counts > 1].unique())} Correct it, or give the target an ignore list or a kind."
            for row, value in text[counts == 1].items()
        ]
    )


def _class_order(name: str) -> tuple[bool, float, str]:
    return name.casefold() not in _NEGATIVE, as_number(name) or 0, name.casefold()


def _class_numbers(text: pd.Series, groups: dict[str, tuple[str, ...]], cohort: Cohort) -> np.ndarray:
    try:
        names = canonical_names(groups, value_key)
    except ValueError as error:
        raise InputError(f"eval.targets: {error}") from error
    numbers = text.map(value_key, na_action="ignore").map({key: [*groups].index(c) for key, c in names.items()})
    refuse(
        [
            f'{cohort.samples["where"][row]}: "{value}" is in none of the classes of "{text.name}" '
            f"({listing(groups)}).{did_you_mean(value, groups)} Add it to one, or to the target's ignore list."
            for row, value in text[numbers.isna()].dropna().drop_duplicates().items()
        ]
    )
    if absent := [name for at, name in enumerate(groups) if not (numbers == at).any()]:
        raise InputError(f'{cohort.source}: no row has "{text.name}" {listing(absent)}. Correct the classes.')
    return numbers.to_numpy(float)


def check_target(target: Target, cohort: Cohort, folds: np.ndarray) -> list[str]:
    """Refuse a target that cannot be fitted or scored, and warn of sites that weaken its score."""
    known, name = target.known, f'"{target.name}"'
    table = pd.DataFrame({"site": cohort.sites, "subject": cohort.subjects, "value": target.values})
    sites = table[known].groupby("site")["value"]
    scorable = (sites.nunique() > 1) & (sites.size() >= (2 if target.classes else 3))
    if not scorable.any():
        raise InputError(
            f"{cohort.source}: {name} does not vary within any site, so it cannot be told from the site, and "
            "no model can score above chance. Add sites that hold more than one value of it."
        )
    warnings = []
    for fold in np.unique(folds):
        seen, held = (
            np.unique(target.values[known & (folds != fold)]),
            listing(np.unique(cohort.sites[folds == fold])),
        )
        if len(seen) < 2:
            raise InputError(
                f"{cohort.source}: without {held}, the other sites hold fewer than two values of {name}, "
                "so nothing can be fitted for that fold. Add sites, or change eval.folds."
            )
        if unseen := [c for at, c in enumerate(target.classes) if at not in seen]:
            warnings.append(f"{name}: only {held} has {listing(unseen)}, so that fold cannot predict it.")
    if not known.all():
        warnings.append(
            f"{name} is missing or ignored for {(~known).sum()} scan(s), which are left out of its probes "
            f"and scores: {listing(cohort.ids[~known], 20)}."
        )
    if unscored := sorted(set(cohort.sites) - set(scorable.index[scorable])):
        score = "an AUC" if target.classes else "a correlation"
        warnings.append(
            f"{name} does not vary enough at {listing(unscored, 20)} to give {score}. "
            f"That score is the mean over the other {scorable.sum()} site(s)."
        )
    cells = table[known].groupby(["site", "value"] if target.classes else ["site"])["subject"].nunique()
    least = cells.groupby("site").min()
    if small := list(least.index[(least < _FEW_SUBJECTS) & (scorable | (len(target.metrics) > 1))]):
        warnings.append(
            f"{name}: fewer than {_FEW_SUBJECTS} subjects{' of a class' if target.classes else ''} at "
            f"{listing(small, 20)}. Each site counts equally in the mean, and intervals there are too narrow."
        )
    return warnings
