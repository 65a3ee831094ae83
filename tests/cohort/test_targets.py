"""Cells that look like values and are none, one value in several spellings, and targets that are too rare."""

import numpy as np
import pandas as pd
import pytest
from support import editing, tiny, write_cohort

from medkdu import InputError
from medkdu.cohort.labelled import CohortReader, load_cohort
from medkdu.cohort.problems import Problems, refusal
from medkdu.cohort.targets import check_targets, read_target, with_listed_findings
from medkdu.data.cohort_builders import cohort_of_pictures


def read_labels(root, **keys):
    """Reads the table as a study does, and none of its scans."""
    config, problems = tiny(root, **keys), Problems()
    cohort = load_cohort("data", config)
    reader = CohortReader(config, [cohort], problems)
    reader.read_labels()
    if problems:
        raise refusal([cohort], problems)
    return reader


def with_column(root, name, first_cells, others=None):
    with editing(root) as table:
        table[name] = table["age"] if others is None else list(map(str, np.resize(others, 36)))
        table.loc[: len(first_cells) - 1, name] = first_cells
    return root


def test_small_negative_codes_are_named_and_can_be_declared(root):
    with_column(root, "MMSE", ["-1", "-4"], range(15, 31))
    with pytest.raises(InputError, match=r'(?s)-1 in column "MMSE" looks like a code.*-4 in column'):
        read_labels(root, eval__targets="MMSE")
    assert read_labels(root, eval__targets="MMSE", data__missing="-1,-4").targets[0].known.sum() == 34


@pytest.mark.parametrize(
    ("name", "cell", "others"),
    [
        ("MMSE", "88", range(15, 31)),
        ("moca_total", "35", range(15, 31)),
        ("education", "99", range(8, 21)),
        ("score", "-1", range(14)),
        ("TIV", "0", range(60, 90)),
        ("IQ", "450", range(85, 120)),
    ],
)
def test_a_value_that_nobody_measured_is_refused_in_a_target_and_missing_in_a_covariate(root, name, cell, others):
    with_column(root, name, [cell], others)
    with pytest.raises(InputError, match=f'row 2: {cell} in column "{name}" looks like a code'):
        read_labels(root, eval__targets=name)
    read = read_labels(root, eval__targets="diagnosis", eval__covariates=name)
    assert np.flatnonzero(read.covariates[name].isna()).tolist() == [0]
    assert any(f'{cell} in "{name}" (1 row(s))' in warning for warning in read.warnings)


def test_such_a_value_can_be_ignored_or_vouched_for(root):
    with_column(root, "MMSE", ["88"], range(15, 31))
    assert read_labels(root, eval__targets=[{"column": "MMSE", "ignore": [88]}]).targets[0].known.sum() == 35
    assert read_labels(root, eval__targets="MMSE", data__unchecked="MMSE").targets[0].values[0] == 88


@pytest.mark.parametrize(
    ("name", "cell", "others"),
    [("age", "77", range(18, 30)), ("stay", "88", [1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7, 9, 14, 21, 40])],
)
def test_a_true_value_far_above_the_rest_is_scored(root, name, cell, others):
    assert read_labels(with_column(root, name, [cell], others), eval__targets=name).targets[0].values[0] == int(cell)


def test_an_age_in_another_unit_is_converted_and_named(root):
    read = read_labels(with_column(root, "age", ["18 months"], range(1, 9)), eval__targets="age")
    assert read.targets[0].values[0] == 1.5
    assert any('"18 months" as 1.5' in warning for warning in read.warnings)


def test_a_signed_score_is_left_alone(root):
    read = read_labels(with_column(root, "change", ["-1"], range(-9, 9)), eval__targets="change")
    assert not any("code" in warning for warning in read.warnings)


@pytest.mark.parametrize("header", ["Age at scan (y)", "PatientAge", "AGE_AT_SCAN", "PTAGE"])
def test_an_age_is_checked_whatever_its_header(root, header):
    with pytest.raises(InputError, match="412 in column"):
        read_labels(with_column(root, header, ["412"]), eval__targets=header)


def test_a_capped_age_is_continuous_with_a_note(root):
    read = read_labels(with_column(root, "age", ["89+", "058Y"]), eval__targets="age")
    assert read.targets[0].values[:2].tolist() == [89, 58]
    assert any('"89+" as 89' in warning for warning in read.warnings)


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
    read = read_labels(with_column(root, "age", first_cells, others), eval__targets="diagnosis")
    assert len(read.cohorts[0]) == 36
    assert read.covariates.filter(["age"]).count().sum() == known


def test_a_covariate_that_is_named_must_be_right(root):
    with pytest.raises(InputError, match="412 in column"):
        read_labels(with_column(root, "age", ["412"]), eval__targets="diagnosis", eval__covariates="age")


def test_spellings_of_a_sex_are_one_class(root):
    read = read_labels(with_column(root, "sex", ["F"], ["F", "M", "Female", "male", "F", "M"]), eval__targets="sex")
    assert read.targets[0].classes == ("F", "M")
    assert read.targets[0].values[:4].tolist() == [0, 1, 0, 1]


def test_spellings_of_a_control_are_one_class_and_unknown_is_none(root):
    with_column(root, "diagnosis", ["control"], ["control", "patient", "HC", "patient", "control", "unknown"])
    read = read_labels(root, eval__targets="diagnosis")
    assert read.targets[0].classes == ("control", "patient")
    np.testing.assert_array_equal(read.targets[0].values[:6], [0, 1, 0, 1, 0, np.nan])
    assert any('"HC" as "control", "unknown" as missing' in warning for warning in read.warnings)


@pytest.mark.parametrize(
    ("first_cells", "others"),
    [
        (["control"], ["control", "patient", "CN"]),
        (["0", "1"] * 4, ["control", "patient"]),
        (["patinet"] * 2, ["control", "patient"]),
    ],
)
def test_classes_that_may_be_one_are_refused_until_the_recipe_decides(root, first_cells, others):
    with_column(root, "diagnosis", first_cells, others)
    with pytest.raises(InputError, match="may be one"):
        read_labels(root, eval__targets="diagnosis")
    target = {"column": "diagnosis", "kind": "multiclass"}
    assert set(read_labels(root, eval__targets=[target]).targets[0].classes) == {*first_cells, *others}


def warnings_of(root, targets):
    read = read_labels(root, eval__targets=targets)
    return check_targets(read.targets, read.cohorts[0], read.design)


def test_tiny_sites_and_missing_labels_give_no_warning(tmp_path):
    root = write_cohort(tmp_path, {"large": (15, 15), "pair": (1, 1), "controls": (3, 0)})
    with editing(root) as table:
        table.loc[[0, 1], "age"] = "n/a"
    assert warnings_of(root, "diagnosis,age") == []


def test_rare_findings_share_one_warning(root):
    with editing(root) as table:
        table["hernia"] = table.index.isin([0, 12]).astype(int)
        table["fibrosis"] = table.index.isin([1, 24]).astype(int)
    (warning,) = warnings_of(root, "diagnosis,hernia,fibrosis")
    assert warning.startswith('For "hernia", "fibrosis", there are too few subjects of a class')


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("no", "yes"), ("control", "patient")])
def test_readers_who_disagree_are_named_and_their_images_can_be_left_unlabelled(tmp_path, no, yes):
    votes = {"a": [no, no, no], "b": [yes, yes, yes], "c": [no, yes, yes], "d": [yes, yes, ""]}
    rows = [{"path": name, "reader": at, "finding": vote} for name in votes for at, vote in enumerate(votes[name])]
    pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", index=False)
    for name in votes:
        (tmp_path / name).touch()

    def labels(**keys):
        config = tiny(tmp_path, eval__targets=[{"column": "finding", **keys}])
        cohort = cohort_of_pictures("data", config.data, tmp_path / "labels.csv")
        return read_target(with_listed_findings(config, cohort).eval.targets[0], config, cohort, []).values

    with pytest.raises(InputError, match=r'row 8: the rows of this image disagree on "finding", as they do for 1 '):
        labels()
    np.testing.assert_array_equal(labels(ignore=[f"{no}|{yes}"]), [0, 1, np.nan, 1])
