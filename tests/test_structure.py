"""A method, prior or modality is known by name only in its own package, and a model's name is parsed in one file."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest

import medkdu
from medkdu.methods import METHODS
from medkdu.priors import PRIORS
from medkdu.recipe.schema import TRAITS

PACKAGE = Path(medkdu.__file__).parent
# The attribute or key that holds a name -> the names, and the package that may branch on them.
NAMES = {"method": (METHODS, "methods"), "kind": (PRIORS, "priors"), "modality": (TRAITS, "images")}


@cache
def comparisons(source):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Compare | ast.Match)]


def branches(source, holder, names):
    """Yield each comparison of something called `holder` with one of these names."""
    for node in comparisons(source):
        texts = {x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and isinstance(x.value, str)}
        if texts & set(names) and re.search(rf"\b{holder}\b", ast.unparse(node)):
            yield ast.unparse(node)


def test_the_search_finds_a_branch():
    source = 'a = config.method in ("kdu", "du")\nb = results["method"] != "vae"\nc = method.needs_prior'
    assert len(list(branches(source, "method", METHODS))) == 2


@pytest.mark.parametrize("holder", NAMES)
def test_no_code_branches_on_a_name_outside_its_package(holder):
    names, package = NAMES[holder]
    outside = [path for path in PACKAGE.rglob("*.*") if package not in path.relative_to(PACKAGE).parts]
    found = [x for path in outside if path.suffix == ".py" for x in branches(path.read_text(), holder, names)]
    in_template = re.compile(rf"{holder} *(==|!=|in) *\(?\"({'|'.join(names)})\"")
    found += [path.name for path in outside if path.suffix == ".j2" and in_template.search(path.read_text())]
    assert found == []


def test_only_one_file_takes_a_models_name_apart():
    parsing = re.compile(r"""["'](@|-knn|-adapted|-finetuned)["']""")
    files = [path for pattern in ("*.py", "*.j2") for path in PACKAGE.rglob(pattern)]
    # files.py has "@" among the characters that start a spreadsheet's formula.
    assert {path.name for path in files if parsing.search(path.read_text())} == {"model_ids.py", "files.py"}
