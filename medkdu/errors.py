"""The errors that users are meant to read, and helpers that word them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple


class InputError(ValueError):
    """The recipe, the data or a folder cannot be used. On the command line, it gives the exit status 2.

    Args:
        message: Names the file, the cause and the remedy.

    Example:
        >>> try:
        ...     medkdu.read_table("absent.tsv")
        ... except medkdu.InputError as error:
        ...     print(error)
        absent.tsv: cannot be read (No such file or directory). Check the path.
    """


class Problem(NamedTuple):
    """One fault of the input.

    `rows` are the table rows that it spoils, each as its `where`. With none, it stops the whole study.
    """

    kind: str
    text: str
    rows: tuple[str, ...] = ()


class ProblemsError(InputError):
    """Several problems of the input, which its message groups by kind."""

    def __init__(self, problems: Sequence[Problem], ending: str = "", most: int = 20) -> None:
        self.problems = list(problems)
        lines = [f"{len(problems)} problem(s)."]
        for kind, texts in by_kind(problems).items():
            lines.append(f"{kind} ({len(texts)}):")
            lines += [f"  {text}" for text in _cut_short(texts, most)]
        if ending:
            lines.append(ending)
        super().__init__("\n".join(lines))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        """Between processes, as in scikit-learn's jobs, only the message travels."""
        return InputError, (str(self),)


class DamagedFileError(InputError):
    """A file of medkdu's own is cut short, or does not hold what was written."""


class TrainingError(RuntimeError):
    """Training could not go on, as when the loss is no longer finite. The last good checkpoint is kept.

    Args:
        message: Names the cause and what to change.

    Example:
        >>> try:
        ...     folder = medkdu.pretrain("recipe.yaml", "runs/usual", fold=0)
        ... except medkdu.TrainingError:
        ...     folder = medkdu.pretrain("recipe.yaml", "runs/gentler", {"train.lr": 1e-5}, fold=0)
    """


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
    """Return a suggestion with a leading space, or nothing when no choice is close."""
    folded = {choice.casefold(): choice for choice in choices}
    close = get_close_matches(word.casefold(), folded, n=1, cutoff=0.7)
    return f' Did you mean "{folded[close[0]]}"?' if close else ""


def _cut_short(lines: Sequence[str], most: int) -> list[str]:
    rest = [f"... and {len(lines) - most} more."] if len(lines) > most else []
    return [*lines[:most], *rest]


def refuse(problems: Sequence[str], most: int = 20) -> None:
    """Raise one error for all the problems, if there are any."""
    if problems:
        raise InputError("\n".join(_cut_short(problems, most)))


def refuse_rows(kind: str, found: Iterable[tuple[Iterable[str], str]]) -> None:
    """Raise one error for faults that leaving some rows out would cure. Each is those rows, and a message."""
    if problems := [Problem(kind, text, tuple(rows)) for rows, text in found]:
        raise ProblemsError(problems)


def with_private(warning: str, details: str) -> str:
    """Add ids or paths to a warning. They go on a second line, which only the terminal and check.html show."""
    return f"{warning}\n  {details}"


def shareable(warning: str) -> str:
    """Return a warning without what `with_private` added."""
    return warning.partition("\n")[0]
