"""The errors that users are meant to read, and helpers that word them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the remedy."""


class Problem(NamedTuple):
    """`rows` are the table rows that it spoils, each as its `where`. With none, it stops the whole study."""

    kind: str
    text: str
    rows: tuple[str, ...] = ()


class ProblemsError(InputError):
    """Several problems, grouped by kind."""

    def __init__(self, problems: Sequence[Problem], ending: str = "", most: int = 20) -> None:
        self.problems, lines = list(problems), []
        for kind, texts in by_kind(problems).items():
            rest = [f"  ... and {len(texts) - most} more."] * (len(texts) > most)
            lines += [f"{kind} ({len(texts)}):", *(f"  {text}" for text in texts[:most]), *rest]
        super().__init__("\n".join(filter(None, [f"{len(problems)} problem(s).", *lines, ending])))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Between processes, as in scikit-learn's jobs, only the message travels."""
        return InputError, (str(self),)


class DamagedFileError(InputError):
    """A file of medkdu's own is cut short, or does not hold what was written."""


class TrainingError(RuntimeError):
    """Training could not go on. The last good checkpoint is kept."""


def by_kind(problems: Iterable[Problem]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for problem in problems:
        groups.setdefault(problem.kind, []).append(problem.text)
    return groups


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items with commas, cutting a long list short."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A suggestion with a leading space, or nothing when no choice is close."""
    folded = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), folded, n=1, cutoff=0.7)
    return f' Did you mean "{folded[close[0]]}"?' if close else ""


def refuse(problems: Sequence[str], most: int = 20) -> None:
    """Raise one error for all the problems, if there are any."""
    if problems:
        rest = [f"... and {len(problems) - most} more."] if len(problems) > most else []
        raise InputError("\n".join([*problems[:most], *rest]))


def refuse_rows(kind: str, found: Iterable[tuple[Iterable[str], str]]) -> None:
    """As `refuse`, for faults that leaving some rows out would cure. Each is those rows, and a message."""
    if problems := [Problem(kind, text, tuple(rows)) for rows, text in found]:
        raise ProblemsError(problems)


def with_private(warning: str, details: str) -> str:
    """Add ids or paths to a warning. They go on a second line, which only the terminal and check.html show."""
    return f"{warning}\n  {details}"


def shareable(warning: str) -> str:
    """Return a warning without what `with_private` added."""
    return warning.partition("\n")[0]
