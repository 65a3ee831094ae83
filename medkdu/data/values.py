"""Reads a column of text as numbers or as categories, and finds the values that stand for no value."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from medkdu.data.ages import as_years, is_age, is_capped, is_in_another_unit
from medkdu.data.spelling import as_number, meaning_key, usual_spellings, words_of
from medkdu.data.tables import each
from medkdu.errors import listing, refuse_rows

# Codes that stand for "not recorded" in many clinical tables.
_CODES = (-1, -9, -99, -999, -9999, -99999, 999, 9999, 99999)
# These are as often true values, so they get only a warning.
_POSSIBLE_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 7777, 8888, 9997, 9998)
_MOST_NEGATIVE_CODES = 4
_LIKE_A_NUMBER = re.compile(r"[-+−]?[\d.,' ]*\d.{0,8}")
_BAND = re.compile(r"[(\[]?\d+(\.\d+)? ?([-–]|to) ?\d+(\.\d+)?\D{0,8}|[(\[]\d+(\.\d+)?, ?\d+(\.\d+)?[)\]]|\d0'?s")
_OLDEST = 130
_FEWEST_LEVELS = 8
_SIGNED = {"change", "diff", "difference", "delta", "gap", "z"}
_CONTROL = re.compile(r"controls?|ctr?l|hc|healthy( controls?)?", re.IGNORECASE)
_NOT_RECORDED = re.compile(
    r"unknown|unk|missing|not (known|recorded|available|assessed|done|reported)"
    r"|n\.?[ad]\.?|refused|declined|pending|tbd",
    re.IGNORECASE,
)


def typed(column: pd.Series, places: Mapping[int, str], remedy: str, other_table: str = "") -> pd.Series:
    """Floats or text. A stray word among numbers is refused, since it would turn them into categories.

    `other_table` names the file that holds the column, where that is not the one in `places`.
    """
    present = column.dropna().astype(str)
    numbers = _numbers(present)
    if _are_categories(present, numbers):
        return one_word_a_meaning(column)

    named = f'column "{column.name}" of {other_table}' if other_table else f'column "{column.name}"'

    def refuse(rows: pd.Index, cause: str, quote: str = "") -> None:
        problems = [
            ([places[row]], f"{places[row]}: {quote}{present[row]}{quote} in {named} {cause}. {remedy}") for row in rows
        ]
        refuse_rows("Bad values", problems)

    refuse(present.index[~np.isfinite(numbers)], "is not a plain number such as 1234.5", '"')
    refuse(numbers.index[_are_codes(numbers)], "looks like a code, not a value")
    return numbers.reindex(column.index)


def one_word_a_meaning(column: pd.Series) -> pd.Series:
    """Return the column with F and Female, or y and yes, in the spelling that it uses most."""
    keys = each(column, meaning_key)
    if keys.nunique() == column.nunique():
        return column
    usual = usual_spellings(column.dropna().tolist(), meaning_key)
    return each(keys, usual.get)


def means_control(text: str) -> bool:
    return bool(_CONTROL.fullmatch(text))


def means_missing(text: str) -> bool:
    """Return whether a category, such as `unknown` or -9999, more likely says that there is no value."""
    return bool(_NOT_RECORDED.fullmatch(text)) or (as_number(text) in _CODES and as_number(text) != -1)


def doubts(column: pd.Series) -> list[str]:
    """Return warnings about a column of text that `typed` accepts."""
    present = column.dropna().astype(str)
    numbers = _numbers(present)
    if _are_categories(present, numbers):
        merged = one_word_a_meaning(present)
        pairs = sorted({f'"{old}" as "{new}"' for old, new in zip(present, merged, strict=True) if old != new})
        return [f'In "{column.name}", one value has several spellings. Read: {listing(pairs)}.'] if pairs else []

    warnings = []
    capped = present[each(present, is_capped).astype(bool)]
    if len(capped):
        readings = (f'"{text}" as {as_years(text):g}' for text in sorted(capped.unique()))
        warnings.append(
            f'In "{column.name}", {len(capped)} age(s) are capped, and may be higher. Read: {listing(readings)}.'
        )
    converted = present[each(present, is_in_another_unit).astype(bool)]
    if len(converted):
        example = min(converted)
        warnings.append(
            f'In "{column.name}", {len(converted)} age(s) were turned into years, as "{example}" into '
            f"{as_years(example):.2g}. A number without a unit counts as years."
        )
    possible = present[_may_be_codes(numbers.dropna()).reindex(present.index, fill_value=False)]
    if len(possible):
        warnings.append(
            f'In "{column.name}", {listing(sorted(possible.unique()))} ({len(possible)} row(s)) may be a code for a '
            "missing value, and counts as a number. If it is one, list it under data.missing."
        )
    return warnings


def _numbers(present: pd.Series) -> pd.Series:
    return each(present, as_years if is_age(present.name) else as_number).astype(float)


def _are_categories(present: pd.Series, numbers: pd.Series) -> bool:
    if numbers.notna().all():
        return False
    is_band = each(present, lambda text: bool(_BAND.fullmatch(text))).astype(bool)
    is_open_band = each(present, lambda text: bool(re.fullmatch(r"[<>≤≥]=? ?\d+|\d+ ?\+", text))).astype(bool)
    if is_band.any() and (is_band | is_open_band).all():
        return True
    numeric = each(present, lambda text: bool(_LIKE_A_NUMBER.fullmatch(text))).astype(bool) | numbers.notna()
    return numeric.mean() <= 0.5


def _are_codes(numbers: pd.Series) -> pd.Series:
    usual = numbers[~numbers.isin(_CODES)]
    if usual.nunique() < 2:
        return pd.Series(False, numbers.index)
    span = usual.max() - usual.min()
    odd = (numbers < usual.min() - span) | (numbers > usual.max() + span)
    if is_age(numbers.name) and usual.median() > 5:
        odd |= numbers < 0
    if is_age(numbers.name) and usual.median() < 110:  # or else they are months
        odd |= numbers > max(_OLDEST, 1.4 * numbers[numbers <= _OLDEST].max())

    # As -1 and -4 are among scores from 15 to 30.
    levels = np.unique(numbers[numbers >= 0])
    is_signed = not _SIGNED.isdisjoint(words_of(str(numbers.name)))
    if not is_signed and _has_negative_codes(numbers) and levels[0] > max(4, 2 * np.diff(levels).max()):
        odd |= numbers < 0
    return odd


def _has_negative_codes(numbers: pd.Series) -> bool:
    """Return whether its only negative values are a few whole numbers, beside many others."""
    negative = numbers[numbers < 0].unique()
    are_few = 0 < len(negative) <= _MOST_NEGATIVE_CODES and numbers[numbers >= 0].nunique() >= 4 + 2 * len(negative)
    return are_few and bool((negative % 1 == 0).all())


def _may_be_codes(numbers: pd.Series) -> pd.Series:
    is_listed = numbers.isin(_CODES + _POSSIBLE_CODES)
    usual = numbers[~is_listed]
    is_far_above = is_listed & (numbers > usual.max() + (usual.max() - usual.min()) / 2) & (usual.nunique() > 2)
    is_too_old = (numbers > _OLDEST) & is_age(numbers.name) & (numbers.median() < 110)
    return is_far_above | is_too_old | _stand_apart(numbers) | ((numbers < 0) & _has_negative_codes(numbers))


def _stand_apart(numbers: pd.Series) -> pd.Series:
    """Return a mask of the few values that lie further from all the others than those reach, as a volume of 0 does."""
    levels = np.unique(numbers)
    if len(levels) < _FEWEST_LEVELS:
        return pd.Series(False, numbers.index)
    gaps = np.diff(levels)
    is_above = numbers > levels[gaps.argmax()]
    is_apart = is_above if is_above.mean() < 0.5 else ~is_above
    return is_apart & (is_apart.mean() <= 0.1 and gaps.max() > np.ptp(numbers[~is_apart].to_numpy()))
