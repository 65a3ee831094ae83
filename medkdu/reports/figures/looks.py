"""Each model's colour, marker and line, which are the same in every figure."""

from typing import NamedTuple

from medkdu.evaluation.model_ids import ModelId, Variant
from medkdu.evaluation.records import Score
from medkdu.reports.canvas import COLOURS

BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK = COLOURS
GREY = "#808080"
DAGGER = "†"


class Look(NamedTuple):
    colour: str
    marker: str
    line: str


# There are more models than safe colours, so two of one colour differ in their markers and lines.
_LOOKS = {
    "initial": Look(SKY, "h", "--"),
    "random": Look(GREY, "s", "--"),
    "prior": Look(GREEN, "D", "-."),
    "raw": Look(VERMILION, "^", "-"),
    "demographics": Look(PURPLE, "v", ":"),
    "regions": Look(ORANGE, "p", "--"),
    "features": Look(ORANGE, "<", "-"),
    "knn": Look(SKY, "P", "-"),
    "finetuned": Look(BLACK, "X", "--"),
    "stack": Look(BLACK, "*", "-"),
    "selected": Look(GREEN, ">", "-"),
    "best": Look(BLACK, "o", "-"),
    "covariates": Look(SKY, "d", "-."),
}
_METHOD = Look(BLUE, "o", "-")


def look_of(name: str) -> Look:
    model = ModelId.parse(name)
    if model.variant == Variant.ADAPTED:
        return Look(look_of(model.base).colour, "x", ":")
    return _LOOKS.get(model.variant or model.base, _METHOD)


def marked(score: Score) -> str:
    """Return a model's name, with a dagger if a note belongs to its score."""
    return score["model"] + (f" {DAGGER}" if score["marks"] else "")
