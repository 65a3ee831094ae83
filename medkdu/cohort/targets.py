"""Turns the recipe's targets into numbers, and refuses those that cannot be fitted or scored."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
import pandas as pd

from medkdu.cohort.folds import Design
from medkdu.data.cohort import Cohort
from medkdu.data.sites import canonical_names
from medkdu.data.tables.headers import header_key, is_age, is_sex
from medkdu.data.tables.implausible import improbable_values, is_checked, means_missing
from medkdu.data.tables.numbers import as_number
from medkdu.data.tables.spelling import map_cells, meaning_key, unify_synonyms, value_key
from medkdu.data.tables.values import (
    age_readings,
    has_finding,
    is_no_finding,
    listed_findings,
    parse_column,
    plain_matrix,
)
from medkdu.errors import InputError, did_you_mean, listing, refuse, refuse_rows
from medkdu.evaluation.intervals import has_enough_subjects
from medkdu.evaluation.metrics import Target
from medkdu.evaluation.scores import MEAN, Scored, without_a_model
from medkdu.recipe import eval_keys
from medkdu.recipe.schema import Config

# Where the recipe gives no order, these are class 0.
_NEGATIVE = {"control", "controls", "ctrl", "ctl", "hc", "cn", "nc", "healthy", "healthy control", "normal"}
# These may be an outcome, or say that there is none.
_MAY_BE_MISSING = {"refused", "declined", "pending"}
# A rare class that is spelled nearly as one this much commoner is a typing error.
_TIMES_AS_COMMON = 5
_MOST_CLASSES_COMPARED = 50


def with_listed_findings(config: Config, cohort: Cohort) -> Config:
    """Return the recipe with a binary target for each finding in a column that lists several, as `Edema|Mass` does."""
    targets = [each for target in config.eval.targets for each in _as_findings(target, cohort)]
    return config.model_copy(update={"eval": config.eval.model_copy(update={"targets": tuple(targets)})})


def _as_findings(target: eval_keys.Target, cohort: Cohort) -> list[eval_keys.Target]:
    if target.listed_in or target.classes or target.kind not in ("auto", "binary"):
        return [target]
    if not cohort.has(target.column):
        return [target.model_copy(update={"listed_in": column_that_lists(target.column, cohort)})]

    text = cohort.text(target.column, "eval.targets")
    ignored = set(map(value_key, target.ignore))
    is_ignored = text.map(value_key, na_action="ignore").isin(ignored)
    names = [name for name in listed_findings(text[~is_ignored]) if not is_no_finding(name)]
    names = [name for name in names if value_key(name) not in ignored]
    if not names:
        return [target]
    return [eval_keys.Target(column=name, listed_in=target.column, ignore=target.ignore) for name in sorted(names)]


def column_that_lists(finding: str, cohort: Cohort) -> str | None:
    """Return the one column that has this finding in its lists, if there is one."""
    cells = cohort.cells.loc[:, ~plain_matrix(cohort.cells)[1]]
    columns = [name for name, texts in cells.items() if value_key(finding) in map(value_key, listed_findings(texts))]
    return columns[0] if len(columns) == 1 else None


_NEGATIVE |= {"no", "n", "false", "negative", "none", "no finding"}


def read_target(spec: eval_keys.Target, config: Config, cohort: Cohort, warnings: list[str]) -> Target:
    """Read a target that is to be fitted. Its kind and classes follow from the column where the recipe is silent."""
    by_accuracy = config.traits.benchmark
    if by_accuracy and spec.kind == "auto" and header_key(spec.column) == "label":
        spec = spec.model_copy(update={"kind": "multiclass"})  # also where the class folders are numbered
    text, guessed = _labels(spec, config, cohort)
    if not spec.classes:
        are_classes = spec.kind in ("binary", "multiclass")
        text = unify_synonyms(text) if by_accuracy else _as_meant(text, warnings, are_classes=are_classes)
    target = _read(spec, text, cohort)
    if spec.kind == "auto" and not spec.classes and not by_accuracy:
        _refuse_two_spellings(target, text, cohort)
    return replace(target, guessed=guessed, by_accuracy=by_accuracy)


def _as_meant(
    text: pd.Series, warnings: list[str], classes: Sequence[str] = (), are_classes: bool = False
) -> pd.Series:
    """Return the labels with one spelling for a meaning, and without those such as `unknown`, and say so.

    `classes` are a saved model's, which stay what they are.
    """
    kept = set(map(value_key, classes))
    distinct = text.dropna().unique().tolist()
    numbers = [value for value in distinct if as_number(value) is not None]
    are_amounts = not (are_classes or classes) and len(numbers) > len(distinct) / 2
    unrecorded = [value for value in distinct if means_missing(value) and value_key(value) not in kept]
    if are_amounts:  # a code among them is refused
        unrecorded = [value for value in unrecorded if as_number(value) is None]
    if not classes and len(distinct) - len(unrecorded) < 2:  # known or unknown
        unrecorded = []
    meant = text.mask(text.isin(unrecorded))
    if not classes:
        meant = unify_synonyms(meant)
    changed = meant.notna() & (meant != text)
    readings = sorted({f'"{old}" as "{new}"' for old, new in zip(text[changed], meant[changed], strict=True)})
    readings += [f'"{value}" as missing' for value in sorted(unrecorded)]
    remedy = " To read them otherwise, give the target its classes." if readings and not are_amounts else ""
    readings += age_readings(meant)
    if readings:
        warnings.append(f'In the target "{text.name}", these are read: {listing(readings)}.{remedy}')
    return meant


def _refuse_two_spellings(target: Target, text: pd.Series, cohort: Cohort) -> None:
    """Refuse three or more classes of which some may be one, as in two sites' ways to code them, or be none."""
    if len(target.classes) < 3:
        return
    name, counts = target.name, text.value_counts()
    doubtful = [value for value in target.classes if value.casefold() in _MAY_BE_MISSING]
    if doubtful:
        raise InputError(
            f'{cohort.source}: in "{name}", {listing(doubtful)} may be a class or a missing value. List it under '
            "data.missing, or give the target kind: multiclass."
        )
    numbers = [value for value in target.classes if as_number(value) is not None]
    words = [value for value in target.classes if not any(map(str.isdigit, value))]
    suspects = [value for value in words if value.casefold() in _NEGATIVE]
    if min(len(numbers), len(words)) > 1 or (is_sex(name) and (numbers or sum(len(x) == 1 for x in words) > 2)):
        suspects = [*numbers, *words]
    for word in words if len(words) <= _MOST_CLASSES_COMPARED else ():
        usual = [other for other in words if counts[other] >= _TIMES_AS_COMMON * counts[word]]
        twins = [other for other in words if other != word and header_key(other) == header_key(word)]
        if len(suspects) < 2 and (alike := twins or get_close_matches(word, usual, n=1, cutoff=0.85)):
            suspects = [word, *alike]
    if len(suspects) > 1:
        raise InputError(
            f'{cohort.source}: of the classes of "{name}", some of {listing(suspects)} may be one. Group them, as in '
            f"eval.targets='[{{column: {name}, classes: {{first: [A, B], second: [C]}}}}]', or give the target "
            "kind: multiclass if they all differ."
        )


def _refuse_improbable(numbers: pd.Series, text: pd.Series, cohort: Cohort) -> None:
    """Refuse the amounts that nobody measured, such as an MMSE of 88."""
    if not is_checked(str(text.name), cohort.data.unchecked):
        return
    is_odd = improbable_values(numbers)
    others = numbers[~is_odd]
    refuse_rows(
        "Bad values",
        (
            (
                [where],
                f'{where}: {value} in column "{text.name}" looks like a code or a slip, beside values from '
                f"{others.min():g} to {others.max():g}. Correct it, or if it means that there is no value, set "
                f"eval.targets='[{{column: {text.name}, ignore: [{value}]}}]'. If it is true, list the column under "
                f"{cohort.section}.unchecked.",
            )
            for where, value in zip(cohort.samples["where"][is_odd], text[is_odd], strict=True)
        ),
    )


def read_fitted_target(
    spec: eval_keys.Target, classes: Sequence[str], config: Config, cohort: Cohort, warnings: list[str]
) -> Target:
    """Read the truth for a saved model, whose `classes` keep their numbers whichever of them this cohort has."""
    text, guessed = _labels(spec, config, cohort)
    text = _as_meant(text, warnings, [*classes, *(value for values in spec.classes.values() for value in values)])
    if classes:
        aliases = {value_key(name): values for name, values in spec.classes.items()}
        if not set(aliases) <= set(map(value_key, classes)):
            raise InputError(f'The model\'s classes of "{spec.column}" are {listing(classes, 30)}. Use those names.')
        values = _class_numbers(text, {name: aliases.get(value_key(name), ()) for name in classes}, cohort)
    else:
        numbers = parse_column(text, cohort.samples["where"], cohort.missing_remedy, unchecked=cohort.data.unchecked)
        if numbers.dtype != float:
            raise InputError(f'{cohort.source}: the model predicts "{spec.column}" as a number. Give numbers.')
        _refuse_improbable(numbers, text, cohort)
        values = numbers.to_numpy(float)
    return Target(spec.column, values, tuple(classes), guessed, config.traits.benchmark)


def _labels(spec: eval_keys.Target, config: Config, cohort: Cohort) -> tuple[pd.Series, np.ndarray | None]:
    """Return the column without its ignored rows, and for a finding a mask of the uncertain labels."""
    text = cohort.text(spec.listed_in or spec.column, "eval.targets")
    keys = map_cells(text, value_key)
    ignored = keys.isin([value_key(value) for value in spec.ignore]) | cohort.unlabelled
    if not spec.classes:
        _refuse_disagreement(spec, text[~ignored], cohort)
    if spec.listed_in:
        text = keys = has_finding(text, spec.column)
    is_finding = not spec.classes and spec.kind in ("auto", "binary") and set(keys.dropna()) <= {"1", "0", "-1"}
    if is_finding and (config.traits.findings or config.eval.uncertain or config.eval.unmentioned):
        text = _apply_policies(keys[~ignored], config.eval, cohort).reindex(keys.index)
        return text, (keys == "-1").to_numpy()
    return text.mask(ignored), None


def _refuse_disagreement(spec: eval_keys.Target, text: pd.Series, cohort: Cohort) -> None:
    """Refuse labels such as `0|1` and `no|yes`, which an image gets where several readers have a row each."""

    def is_contested(cell: str) -> bool:
        answers = cell.split("|")
        are_numbers = not spec.listed_in and all(as_number(answer) is not None for answer in answers)
        has_a_denial = any(meaning_key(answer) in ("n", "negative", "control") for answer in answers)
        return len(answers) > 1 and (are_numbers or has_a_denial)

    contested = text[text.isin(list(filter(is_contested, text.dropna().unique())))]
    if len(contested):
        values = ", ".join(f'"{value}"' for value in sorted(contested.unique())[:5])
        raise InputError(
            f'{cohort.samples["where"][contested.index[0]]}: the rows of this image disagree on "{text.name}", as they '
            f"do for {len(contested)} image(s) in all ({values}). Give each image one label, such as its readers' "
            f"majority. Or leave those images unlabelled, with eval.targets='[{{column: {text.name}, ignore: "
            f"[{values}]}}]', which scores only the clear cases."
        )


def check_together(config: Config, cohort: Cohort, targets: list[Target]) -> None:
    specs = config.eval.targets
    if not specs:
        raise InputError(
            f"eval.targets is empty. Name what to predict, from: {listing(cohort.cells, 40)}. To train an encoder "
            "without targets, use medkdu pretrain."
        )
    if len({header_key(spec.column) for spec in specs}) < len(specs):
        raise InputError("eval.targets names one column twice. Keep one.")
    if config.eval.mean and (len({x.metrics for x in targets}) > 1 or MEAN in (x.name for x in targets)):
        raise InputError(f'eval.mean needs targets of one kind, none of them called "{MEAN}". Set eval.mean=false.')


def _apply_policies(keys: pd.Series, settings: eval_keys.Eval, cohort: Cohort) -> pd.Series:
    """A finding is 1, 0, -1 for uncertain, or empty for unmentioned. Neither of the last two is guessed at."""
    for rows, name, choices in (
        (keys == "-1", "uncertain", "ignore, positive or negative"),
        (keys.isna(), "unmentioned", "ignore or negative"),
    ):
        policy = getattr(settings, name)
        if rows.any() and policy is None:
            raise InputError(
                f'{cohort.source}: "{keys.name}" is {"-1" if name == "uncertain" else "empty"} in {rows.sum()} row(s). '
                f"Say how {name} labels count: set eval.{name} to {choices}."
            )
        keys = keys.astype(object).mask(rows, {"positive": "1", "negative": "0"}.get(policy, "-1"))
    return keys.mask(keys == "-1")


def _read(spec: eval_keys.Target, text: pd.Series, cohort: Cohort) -> Target:
    where = f'{cohort.source}: the target "{spec.column}"'
    example = f"eval.targets='[{{column: {spec.column}, "
    if text.nunique() < 2:
        raise InputError(f"{where} has fewer than two values, so there is nothing to predict. Choose another.")
    if spec.kind in ("auto", "continuous") and not spec.classes:
        numbers = parse_column(text, cohort.samples["where"], cohort.missing_remedy, unchecked=cohort.data.unchecked)
        if numbers.dtype == float:
            few = numbers.nunique() <= 10 and numbers.count() >= 3 * numbers.nunique()
            if spec.kind == "auto" and numbers.nunique() > 2 and few and not is_age(spec.column):
                raise InputError(
                    f"{where} holds {listing(sorted(text.dropna().unique()), 10)}, which could be classes or "
                    f"amounts. Say which: {example}kind: multiclass}}]', or kind: continuous."
                )
            if spec.kind == "continuous" or numbers.nunique() > 2:
                _refuse_improbable(numbers, text, cohort)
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
    values = _class_numbers(text, groups, cohort)
    absent = [name for number, name in enumerate(groups) if not (values == number).any()]
    if absent:
        raise InputError(f'{cohort.source}: no row has "{text.name}" {listing(absent)}. Correct the classes.')
    return Target(spec.column, values, tuple(groups))


def _refuse_stray_classes(text: pd.Series, cohort: Cohort) -> None:
    """A typing error would otherwise turn a binary target into one with three classes."""
    counts = text.map(text.value_counts())
    if (counts == 1).sum() > text.count() / 2:
        raise InputError(f'{cohort.source}: nearly every row has its own "{text.name}". Choose another target.')
    usual, remedy = text[counts > 1].unique(), "Correct it, or give the target an ignore list or a kind."
    refuse_rows(
        "Bad values",
        (
            ([where], f'{where}: only this row has "{value}" for "{text.name}".{did_you_mean(value, usual)} {remedy}')
            for where, value in zip(cohort.samples["where"][counts == 1], text[counts == 1], strict=True)
        ),
    )


def _class_order(name: str) -> tuple[bool, float, str]:
    return name.casefold() not in _NEGATIVE, as_number(name) or 0, name.casefold()


def _class_numbers(text: pd.Series, groups: dict[str, tuple[str, ...]], cohort: Cohort) -> np.ndarray:
    try:
        names = canonical_names(groups, value_key)
    except ValueError as error:
        raise InputError(f"eval.targets: {error}") from error
    by_spelling = {key: [*groups].index(name) for key, name in names.items()}
    by_meaning = {meaning_key(key): number for key, number in by_spelling.items()}
    numbers = map_cells(text, lambda cell: by_spelling.get(value_key(cell), by_meaning.get(meaning_key(cell)))).astype(
        float
    )
    refuse_rows(
        "Bad values",
        (
            (
                rows,
                f'{rows.iloc[0]}: "{value}" is in none of the classes of "{text.name}" ({listing(groups)}).'
                f"{did_you_mean(value, groups)} Add it to one, or to the target's ignore list.",
            )
            for value, rows in cohort.samples["where"].groupby(text[numbers.isna()])
        ),
    )
    return numbers.to_numpy(float)


def check_targets(targets: Sequence[Target], cohort: Cohort, design: Design) -> list[str]:
    """Refuse a target that these folds cannot score, and return one warning on the scores that rest on too little."""
    problems, too_few, lone_classes = [], [], []
    for target in targets:
        try:
            scored = _scored(target, cohort, design)
            unseen = [] if design.protocol == "external" else _classes_unseen_in_training(target, cohort, design)
        except InputError as error:
            problems.append(str(error))
            continue
        if not has_enough_subjects(scored.mean):
            too_few.append(target)
        if unseen:
            lone_classes.append(f'{listing(unseen)} of "{target.name}"')
    refuse(problems)

    sentences = []
    if too_few:
        subjects = "subjects of a class" if all("auc" in target.metrics for target in too_few) else "subjects"
        names = listing(f'"{target.name}"' for target in too_few)
        sentences.append(f"For {names}, there are too few {subjects} to tell, so there is no interval and no verdict.")
    if lone_classes:
        sentences.append(f"One fold holds every scan of {listing(lone_classes)}, and so cannot predict that class.")
    return [" ".join([*sentences, "Add subjects."])] if sentences else []


def _scored(target: Target, cohort: Cohort, design: Design) -> Scored:
    name = f'"{target.name}"'
    tested = target.scored(design.tested)
    units = design.units(cohort)
    scored = without_a_model(target.metrics[0], tested, units) if tested.known.any() else None
    if scored is None or not scored.sites:
        if design.protocol == "sites":
            raise InputError(
                f"{cohort.source}: {name} does not vary within any site, so it cannot be told from the site, and "
                "no model can score above chance. Add sites that hold more than one value of it."
            )
        raise InputError(
            f"{cohort.source}: {name} does not vary among the held-out scans of any one site and fold, so it cannot "
            "be scored. Choose another split, fewer folds, or another target."
        )
    return scored


def untested_classes(tested: Target) -> str | None:
    """Return a warning if some class has no held-out scan."""
    present = set(tested.values[tested.known].tolist())
    absent = [name for number, name in enumerate(tested.classes) if number not in present]
    if not absent:
        return None
    return (
        f'"{tested.name}": no held-out scan is of the class(es) {listing(absent)}, so the scores say nothing about '
        "them. A model that never predicts them loses nothing."
    )


def _classes_unseen_in_training(target: Target, cohort: Cohort, design: Design) -> list[str]:
    unseen = []
    for fold in np.unique(design.folds[design.tested]).tolist():
        seen, held = np.unique(target.values[target.known & (design.folds != fold)]), design.held_out(fold)
        if len(seen) < 2:
            raise InputError(
                f'{cohort.source}: without {held}, the other scans hold fewer than two values of "{target.name}", '
                "so nothing can be fitted for that fold. Add data, or change eval.folds."
            )
        if (
            target.classes
            and not np.isin(target.values[design.folds == fold], seen).any()
            and design.protocol == "split"
        ):
            raise InputError(
                f'{cohort.source}: {held} shares no class of "{target.name}" with the training split. Check its labels.'
            )
        present = np.unique(target.values[target.known & (design.folds == fold)])
        unseen += [name for at, name in enumerate(target.classes) if at in present and at not in seen]
    return unseen
