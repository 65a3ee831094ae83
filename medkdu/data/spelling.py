"""When two pieces of text name the same thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

_MISSING = {"", "n/a", "na", "nan", "#n/a", "null", "<na>", "-", "–", "—", "?", "."}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# A typesetter's minus, and the full-width signs of East Asian keyboards. Python reads their digits by itself.
_PLAIN_SIGNS = str.maketrans("−－＋．", "--+.")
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
    """Without stray spaces and invisible characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text))
    return " ".join(text.split())


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def as_number(text: str) -> float | None:
    if not text.isascii():
        text = text.translate(_PLAIN_SIGNS)
    return float(text) if _NUMBER.fullmatch(text) else None


def value_key(text: str) -> str:
    """Equal for `F` and `f `, and for `1` and `1.0`."""
    key = tidy(text).casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key) if ".0" in key else key


def meaning_key(text: str) -> str:
    """As `value_key`, and equal for `F` and `female`, `y` and `Yes`, or `HC` and `control`."""
    key = value_key(text)
    return _SYNONYMS.get(key, key)


def words_of(header: str) -> list[str]:
    """Return the words of `PatientAge` or `Age at scan (y)`, in small letters."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", tidy(header))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_sex(header: str) -> bool:
    words = words_of(header)
    return bool({"sex", "gender", "ptgender"} & set(words)) or words in (["m", "f"], ["f", "m"])


@lru_cache(maxsize=2**18)  # every search for a column takes the key of each header
def header_key(text: str) -> str:
    """Equal for `Participant ID` and `participant_id`, and for `PatientID` and `patient_id`."""
    key = re.sub(r"[ _-]+", "_", tidy(text).casefold())
    return re.sub(r"^(participant|subject|patient|sample|scan|session|site)\.?id$", r"\1_id", key)


def site_key(text: str) -> str:
    """Equal for `San Diego` and `sandiego`, and for `Genève` and `geneve`. Splitting one site would leak."""
    decomposed = unicodedata.normalize("NFKD", value_key(text))
    unaccented = "".join(character for character in decomposed if not unicodedata.combining(character))
    unpadded = re.sub(r"(?<!\d)0+(?=\d)", "", unaccented)
    # Punctuation stays between digits, where it tells 1-12 from 11-2.
    unpunctuated = re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", unpadded)
    return unpunctuated or unpadded


def person_key(text: str) -> str:
    """Equal for `sub-0050772` and `50772`: ids that may be one person, or one session."""
    return re.sub(r"^(sub[-_]|ses[-_])?0*(?=.)", "", value_key(text))


def usual_spellings(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """For each key, its most frequent spelling, whatever the order of `texts`."""
    counts = Counter(texts)
    rarest_first = sorted(counts, key=lambda text: (counts[text], text.swapcase()))
    return {key(text): text for text in rarest_first}  # a later spelling replaces an earlier one
