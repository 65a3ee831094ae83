"""Which training scans keep their labels, when only some of them are to."""

from collections import Counter

import numpy as np
import pytest
from support import build_tiny, editing, write_cohort

from medkdu.cohort.label_draws import label_draws, labelled_rows
from medkdu.errors import InputError
from medkdu.evaluation.splits import Draw


def test_shares_are_nested_whole_subjects_of_the_training_sites(tmp_path):
    with editing(root := write_cohort(tmp_path / "data", {"a": (40, 40), "b": (10, 10)})) as table:
        table["participant_id"], table["session"] = table["participant_id"][::2].repeat(2).to_numpy(), table.index % 2
    study = build_tiny(root, eval__targets="diagnosis")
    few, half = (
        labelled_rows(study.data, study.data.design.folds == 0, Draw(share, 0), seed=0) for share in (0.01, 0.5)
    )
    assert (few <= half).all()
    assert (half[::2] == half[1::2]).all()
    assert (half.sum(), half[study.data.design.folds == 1].sum()) == (40, 0)
    assert sorted(study.data.targets[0].values[few]) == [0] * 4 + [1] * 4
    assert 5 <= (half & labelled_rows(study.data, study.data.design.folds == 0, Draw(0.5, 1), seed=0)).sum() <= 35


def test_a_count_labels_exactly_so_many_scans_with_the_rare_class_among_them(tmp_path):
    study = build_tiny(write_cohort(tmp_path, {"a": (77, 3), "b": (10, 10)}), eval__targets="diagnosis")
    train = study.data.design.folds == 0
    for number in range(10):
        few, more = (labelled_rows(study.data, train, Draw(count, number), seed=0) for count in (6, 30))
        assert (few.sum(), more.sum()) == (6, 30)
        assert (few <= more).all()
        assert (more <= train).all()
        assert np.bincount(study.data.targets[0].values[few].astype(int)).min() >= 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval__label_counts": 25}, "only 24 scans have a label"),
        ({"eval__label_counts": 3}, "Raise eval.label_counts from 3"),
        ({"eval__label_counts": 12, "eval__label_shares": 0.5}, "cannot make one curve"),
        ({"eval__label_counts": 12, "method": "supervised"}, "eval.label_counts would mislead"),
    ],
)
def test_a_count_that_would_be_untrue_is_refused(clean_root, keys, message):
    with pytest.raises(InputError, match=message):
        build_tiny(clean_root, **keys)


def test_smaller_shares_are_drawn_more_often(clean_root):
    draws = label_draws(build_tiny(clean_root, eval__label_shares="0.5,0.01,0.1").config.eval)
    assert Counter(draw.budget for draw in draws) == {1: 1, 0.01: 20, 0.1: 10, 0.5: 5}
