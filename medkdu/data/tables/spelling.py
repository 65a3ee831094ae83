"""Decides when two cells say the same thing, or nothing, however they are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

_MISSING = {"", "n/a", "na", "nan", "#n/a", "null", "<na>", "-", "–", "—", "?", "."}
_SYNONYMS = {"female": "f", "woman": "f", "women": "f", "male": "m", "man": "m", "men": "m"}
_SYNONYMS |= {"yes": "y", "true": "y", "no": "n", "false": "n"}
_SYNONYMS |= {"patients": "patient", "pat": "patient", "cases": "case"}
_SYNONYMS |= dict.fromkeys(
    ("controls", "ctrl", "ctl", "hc", "healthy", "healthy control", "healthy controls"), "control"
)

TRAINING_SPLITS = ("train", "training", "unlabelled", "unlabeled")
# The first of these groups that a table has is the one that is scored.
TESTING_SPLITS = (("test", "testing"), ("valid", "val", "validation", "validate"))


def tidy(text: str) -> str:
    """Return the text without stray spaces and invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text))
    return " ".join(text.split())


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def value_key(text: str) -> str:
    """Return a key that is equal for `F` and `f `, and for `1` and `1.0`."""
    key = tidy(text).casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key) if ".0" in key else key


def meaning_key(text: str) -> str:
    """Return a `value_key` that is also equal for `F` and `female`, `y` and `Yes`, or `HC` and `control`."""
    key = value_key(text)
    return _SYNONYMS.get(key, key)


def site_key(text: str) -> str:
    """Return a key that is equal for `San Diego` and `sandiego`, or `Genève` and `geneve`. A split site would leak."""
    decomposed = unicodedata.normalize("NFKD", value_key(text))
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", unaccented)
    # Punctuation stays between digits, where it tells 1-12 from 11-2.
    unpunctuated = re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", unpadded)
    return unpunctuated or unpadded


def bare_id(text: str) -> str:
    """Return an id without BIDS's prefix, which one tool writes and another does not."""
    return re.sub(r"^(sub|ses)-(?=.)", "", tidy(text))


def person_key(text: str) -> str:
    """Return a key that is equal for `sub-0050772` and `50772`: ids that may be one person, or one session."""
    return re.sub(r"^(sub[-_]|ses[-_])?0*(?=.)", "", value_key(text))


def usual_spellings(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """Return the most frequent spelling of each key, whatever the order of `texts`."""
    counts = Counter(texts)
    rarest_first = sorted(counts, key=lambda text: (counts[text], text.swapcase()))
    return {key(text): text for text in rarest_first}  # a later spelling replaces an earlier one


def map_cells(column: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """Apply `function` to every cell that is not missing. It is called once for each distinct value."""
    return column.map({text: function(text) for text in column.dropna().unique()})


def unify_case(column: pd.Series) -> pd.Series:
    """Return the column with one spelling for the values that share a `value_key`."""
    usual = usual_spellings(column.dropna().tolist(), value_key)
    return map_cells(column, lambda text: usual[value_key(text)])


def unify_synonyms(column: pd.Series) -> pd.Series:
    """Return the column with F and Female, or HC and control, in the spelling that it uses most."""
    keys = map_cells(column, meaning_key)
    if keys.nunique() == column.nunique():
        return column
    usual = usual_spellings(column.dropna().tolist(), meaning_key)
    return map_cells(keys, usual.get)


def without_missing(cells: pd.DataFrame, codes: Iterable[str] = ()) -> pd.DataFrame:
    """Return the cells with NaN for those that are empty, say `n/a` or the like, or hold one of `codes`."""
    declared = set(map(value_key, codes))
    texts = cells.to_numpy(object)
    distinct = [text for text in set(texts.ravel("K")) if isinstance(text, str)]
    blank = [text for text in distinct if is_missing(text) or (declared and value_key(text) in declared)]
    return pd.DataFrame(np.where(cells.isin(blank), np.nan, texts), cells.index, cells.columns, dtype=object)
