"""Cells that look like values and are none, and one value in several spellings."""

import numpy as np
import pytest
from support import editing, plan_tiny

from medkdu import InputError


def with_column(root, name, first_cells, others=None):
    with editing(root) as table:
        table[name] = table["age"] if others is None else list(map(str, np.resize(others, 36)))
        table.loc[: len(first_cells) - 1, name] = first_cells
    return root


def test_small_negative_codes_are_named_and_can_be_declared(root):
    with_column(root, "MMSE", ["-1", "-4"], range(15, 31))
    with pytest.raises(InputError, match=r'(?s)-1 in column "MMSE" looks like a code.*-4 in column'):
        plan_tiny(root, eval__targets="MMSE")
    assert plan_tiny(root, eval__targets="MMSE", data__missing="-1,-4").targets[0].known.sum() == 34


def test_a_code_that_could_be_a_value_gets_a_warning(root):
    plan = plan_tiny(with_column(root, "score", ["-1"], range(14)), eval__targets="score")
    assert any("-1 (1 row(s)) may be a code" in warning for warning in plan.warnings)


@pytest.mark.parametrize(("name", "cell", "words"), [("TIV", "0", "0 (1 row(s))"), ("age", "18 months", "into 1.5")])
def test_a_value_far_from_the_rest_or_in_another_unit_is_named(root, name, cell, words):
    plan = plan_tiny(with_column(root, name, [cell], range(60, 90)), eval__targets=name)
    assert any(words in warning for warning in plan.warnings)


def test_a_signed_score_is_left_alone(root):
    plan = plan_tiny(with_column(root, "change", ["-1"], range(-9, 9)), eval__targets="change")
    assert not any("code" in warning for warning in plan.warnings)


@pytest.mark.parametrize("header", ["Age at scan (y)", "PatientAge", "AGE_AT_SCAN", "PTAGE"])
def test_an_age_is_checked_whatever_its_header(root, header):
    with pytest.raises(InputError, match="412 in column"):
        plan_tiny(with_column(root, header, ["412"]), eval__targets=header)


def test_a_capped_age_is_continuous_with_a_note(root):
    plan = plan_tiny(with_column(root, "age", ["89+", "058Y"]), eval__targets="age")
    assert plan.targets[0].values[:2].tolist() == [89, 58]
    assert any('"89+" as 89' in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("first_cells", "others", "known"),
    [
        (["20-25"], ["20-25", "25-30", "30-35", "35+"], 36),
        (["-9999", "old"], None, 34),
        (["412"], None, 35),
        (["?40"] * 12, None, 0),
        ([""] * 36, None, 0),
    ],
)
def test_a_covariate_that_nobody_named_blocks_nothing(root, first_cells, others, known):
    plan = plan_tiny(with_column(root, "age", first_cells, others), eval__targets="diagnosis")
    assert len(plan.cohort) == 36
    assert plan.covariates.filter(["age"]).count().sum() == known


def test_a_covariate_that_is_named_must_be_right(root):
    with pytest.raises(InputError, match="412 in column"):
        plan_tiny(with_column(root, "age", ["412"]), eval__targets="diagnosis", eval__covariates="age")


def test_spellings_of_a_sex_are_one_class(root):
    plan = plan_tiny(with_column(root, "sex", ["F"], ["F", "M", "Female", "male", "F", "M"]), eval__targets="sex")
    assert plan.targets[0].classes == ("F", "M")
    assert plan.targets[0].values[:4].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(("third", "words"), [("unknown", "may stand for a missing"), ("HC", "spellings of one")])
def test_a_doubtful_class_is_named(root, third, words):
    with_column(root, "diagnosis", ["control"], ["control", "patient", third])
    assert any(words in warning for warning in plan_tiny(root, eval__targets="diagnosis").warnings)
