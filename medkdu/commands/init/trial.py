"""Tries a written recipe on the table, without reading the scans, to say at once what `check` will."""

from pathlib import Path

from medkdu.cohort.folds import make_design
from medkdu.cohort.labelled import load_cohort
from medkdu.cohort.targets import read_target
from medkdu.errors import InputError, Problem, ProblemsError
from medkdu.recipe.loading import load_recipe

_MOST_PROBLEMS = 3


def try_on_the_table(recipe: Path) -> list[str]:
    """Return the warnings and problems that the table gives under this recipe."""
    messages: list[str] = []
    try:
        config = load_recipe(recipe, {})
        cohort = load_cohort("data", config)
        problems = list(cohort.faults)
        try:
            cohort = make_design(config, cohort)[0]
        except ProblemsError as error:
            problems += error.problems
        except InputError as error:
            problems.append(Problem("Design", str(error)))
        messages += cohort.warnings
        for target in config.eval.targets:
            try:
                read_target(target, config, cohort, messages)
            except ProblemsError as error:
                problems += error.problems
    except ProblemsError as error:
        problems = error.problems
    except InputError as error:
        return [*messages, str(error)]
    messages += [problem.text for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        messages.append(f"medkdu check lists {len(problems) - _MOST_PROBLEMS} more problem(s).")
    return messages
