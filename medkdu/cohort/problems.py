"""Collects everything that is wrong with the input, so that it is reported at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from medkdu.cohort import leaks
from medkdu.data.cohort import Cohort
from medkdu.errors import InputError, Problem, ProblemsError, by_kind, listing, with_private

Result = TypeVar("Result")

# No page will hold the rest.
_MOST_PROBLEMS_SHOWN = 1000
# So small a share of repeated rows is only counted in a study's opening line.
_FEW_REPEATS = 0.01


class Problems(list[Problem]):
    """What has been found wrong so far."""

    @contextmanager
    def noting(self, kind: str) -> Iterator[None]:
        """Write bad input down, and go on after the block."""
        try:
            yield
        except ProblemsError as error:
            self.extend(error.problems)
        except InputError as error:
            self.extend(Problem(kind, line) for line in str(error).splitlines())

    @property
    def of_rows(self) -> list[Problem]:
        return [problem for problem in self if problem.rows]


def without_bad_rows(
    cohorts: list[Cohort], attempt: Callable[[list[Cohort], Problems], Result | None], earlier: Sequence[Problem] = ()
) -> Result:
    """Repeat `attempt`, each time without the rows that it found at fault, until it gives a result.

    `earlier` are problems that were found before, and are listed with the others if it never does.
    """
    while True:
        problems = Problems()
        result = attempt(cohorts, problems)
        if result is not None:
            return result
        try:
            fewer = [cohort.without(problems.of_rows) for cohort in cohorts]
        except ProblemsError:  # no row would be left
            fewer = cohorts
        if sum(map(len, fewer)) == sum(map(len, cohorts)):
            raise refusal(cohorts, earlier, problems)
        cohorts = fewer


def refusal(cohorts: Sequence[Cohort], earlier: Sequence[Problem], later: Sequence[Problem] = ()) -> ProblemsError:
    """Return the error that lists these problems, with the cohorts' bad rows between them."""
    faults = [fault for cohort in cohorts for fault in cohort.faults]
    problems = [*earlier, *faults]
    for problem in later:
        follows_from_faults = faults and problem.kind == "Design"
        problems.append(problem._replace(kind="Design, without those rows") if follows_from_faults else problem)
    return ProblemsError(list(dict.fromkeys(problems)), most=_MOST_PROBLEMS_SHOWN)


def with_bad_rows(cohorts: Sequence[Cohort]) -> list[Cohort]:
    """Return the cohorts that have lost rows which the recipe does not ask to skip."""
    return [cohort for cohort in cohorts if _bad(cohort) and not cohort.data.skip_bad]


def require_no_bad_rows(cohorts: Sequence[Cohort]) -> None:
    """Refuse the rows that were left out, unless the recipe asks to skip them."""
    spoiled = with_bad_rows(cohorts)
    if spoiled:
        keys = " ".join(f"{cohort.section}.skip_bad=true" for cohort in spoiled)
        faults = dict.fromkeys(fault for cohort in cohorts for fault in _bad(cohort))
        raise ProblemsError(list(faults), f"Correct these, or leave their rows out with {keys}.")


def cohort_warnings(cohorts: list[Cohort]) -> Iterator[str]:
    """Yield what was left out of each cohort, in one line, and what else its reader noticed."""
    for cohort in cohorts:
        bad = _bad(cohort) if cohort.data.skip_bad else []
        repeats = [fault for fault in cohort.faults if fault.kind == leaks.REPEATS]
        if row_count(repeats) <= _FEW_REPEATS * len(cohort):
            repeats = []
        sentences = []
        if bad:
            kinds = listing(kind.lower() for kind in by_kind(bad))
            sentences.append(f"{cohort.section}.skip_bad left out {row_count(bad)} bad row(s): {kinds}.")
        if repeats:
            sentences.append(f"{row_count(repeats)} row(s) repeat another row's scan, and are left out of the scores.")
        if any(leaks.ALLOW_NEAR_COPIES in fault.text for fault in [*bad, *repeats]):
            sentences.append(f"Some are near-copies, which {leaks.ALLOW_NEAR_COPIES} would keep.")
        if sentences:
            yield with_private(" ".join(sentences), f"The first: {[*bad, *repeats][0].text}")
        yield from cohort.warnings


def _bad(cohort: Cohort) -> list[Problem]:
    """Return the faults that are the user's to decide on."""
    return [fault for fault in cohort.faults if fault.kind != leaks.REPEATS]


def row_count(faults: Sequence[Problem]) -> int:
    """Count the rows that these problems spoil."""
    return len({row for fault in faults for row in fault.rows})
