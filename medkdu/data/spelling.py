"""When two pieces of text name the same thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

_MISSING = {"", "n/a", "na", "nan", "#n/a", "null", "<na>", "-", "–", "—", "?", "."}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

TRAINING_SPLITS = ("train", "training", "unlabelled", "unlabeled")
# The first of these groups that a table has is the one that is scored.
TESTING_SPLITS = (("test", "testing"), ("valid", "val", "validation"))


def tidy(text: str) -> str:
    """Without stray spaces and invisible characters."""
    return " ".join(unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", text)).split())


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def as_number(text: str) -> float | None:
    text = text.replace("−", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def value_key(text: str) -> str:
    """Equal for `F` and `f `, and for `1` and `1.0`."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", tidy(text).casefold())


def header_key(text: str) -> str:
    """Equal for `Participant ID` and `participant_id`, and for `PatientID` and `patient_id`."""
    key = re.sub(r"[ _-]+", "_", tidy(text).casefold())
    return re.sub(r"^(participant|subject|patient|sample|scan|session|site)\.?id$", r"\1_id", key)


def site_key(text: str) -> str:
    """Equal for `San Diego` and `sandiego`, and for `Genève` and `geneve`. Splitting one site would leak."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", value_key(text)) if not unicodedata.combining(c))
    plain = re.sub(r"(?<!\d)0+(?=\d)", "", plain)
    return re.sub(r"(?<!\d)[\W_]+|[\W_]+(?!\d)", "", plain) or plain


def person_key(text: str) -> str:
    """Equal for `sub-0050772` and `50772`: ids that may be one person, or one session."""
    return re.sub(r"^(sub[-_]|ses[-_])?0*(?=.)", "", value_key(text))


def usual_spellings(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """For each key, its most frequent spelling, whatever the order of `texts`."""
    counts = Counter(texts)
    return {key(text): text for text in sorted(counts, key=lambda text: (counts[text], text.swapcase()))}
