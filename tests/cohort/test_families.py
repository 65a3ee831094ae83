"""One person or family under several ids is kept in one fold, and sites and classes are not taken for people."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_score
from support import score, small, tiny

import medkdu
from medkdu import InputError
from medkdu.cohort.families import related_to
from medkdu.cohort.folds import make_design
from medkdu.cohort.labelled import load_cohort
from medkdu.errors import shareable
from medkdu.evaluation.splits import Split
from medkdu.recipe.loading import load_recipe

ROWS = range(120)


def designed(config):
    return make_design(config, load_cohort("data", config))


def table_recipe(folder, columns, **keys):
    columns = {"participant_id": [f"P{row:03d}" for row in ROWS], "y": [row // 2 % 2 for row in ROWS], **columns}
    folder.mkdir(exist_ok=True)
    pd.DataFrame(columns).dropna(axis=1, how="all").to_csv(folder / "people.csv", index=False)
    return load_recipe("table", {"data.table": folder / "people.csv", "eval.targets": "y", **keys})


def of_table(folder, columns, **keys):
    return designed(table_recipe(folder, columns, **keys))


def of_files(root, paths, **keys):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return designed(tiny(**small("natural", root, **keys)))


def each_row(text):
    """Fill in the row's number, its pair's, and which of the pair it is."""
    return [text.format(row=row, pair=row // 2 + 1, one=row % 2 + 1, letter="ab"[row % 2]) for row in ROWS]


def sexes(step):
    return ["FM"[row // step % 2] for row in ROWS]


@pytest.mark.parametrize(
    ("columns", "people"),
    [
        ({"mrn": each_row("{pair}")}, 60),
        ({"Hospital No": each_row("H{pair:04d}")}, 60),
        ({"Hospital No": each_row("1{pair:03d}")}, 60),
        ({"record": each_row("H{pair:04d}"), "sex": sexes(2)}, 60),
        ({"who": each_row("{pair}"), "sex": sexes(2)}, 60),
        ({"urn": [1000003 + (row // 2) ** 3 * 41 for row in ROWS]}, 60),
        ({"family_id": each_row("{pair}"), "sex": sexes(1)}, 120),
        ({"FID": each_row("F{pair}")}, 120),
        ({"twin_id": [f"P{row ^ 1:03d}" for row in ROWS]}, 120),
        ({"participant_id": each_row("P{pair}{letter}")}, 60),
        ({"participant_id": each_row("P{pair}{letter}"), "sex": sexes(1)}, 120),
        ({"participant_id": each_row("{pair}-0{one}")}, 60),
        ({"participant_id": each_row("V{one}_p{pair}")}, 60),
        ({"participant_id": each_row("p{pair}_{one}2m")}, 60),
        ({"participant_id": [f"{'sub-0' * (row % 2)}{row // 2 + 1}" for row in ROWS]}, 60),
        ({"participant_id": each_row("P{pair}"), "study": each_row("wave {one}")}, 120),
        ({"participant_id": None, "id": each_row("{row}"), "MRN": each_row("{pair}")}, 60),
    ],
)
def test_pairs_share_every_fold(tmp_path, columns, people):
    cohort, design = of_table(tmp_path, columns)
    pairs = cohort.samples["order"].to_numpy() // 2
    split = Split(0, design.folds != 0, design.folds == 0, cohort.sites, cohort.subjects)
    for side in (design.folds, cohort.subjects, *(inner.held_out for inner in split.inner())):
        assert pd.Series(side).groupby(pairs).nunique().max() == 1
    assert (len(set(cohort.subjects)), len(set(cohort.people))) == (60, people)


@pytest.mark.parametrize(
    "columns",
    [
        {"participant_id": [f"site{row // 40}_{row % 40}" for row in ROWS]},
        {"participant_id": [f"{101 + row // 10}-{row % 10:02d}" for row in ROWS]},
        {"participant_id": [f"{101 + row // 4}-{row % 4}" for row in ROWS], "site": [row // 4 for row in ROWS]},
        {"participant_id": each_row("{pair}{letter}"), "site": each_row("{letter}"), "sex": sexes(3)},
        {"participant_id": each_row("{pair}"), "study": each_row("{letter}"), "sex": sexes(3)},
        {"participant_id": [f"{number:x}" for number in [0x5E9B1A, 0x5E9B1C, *range(0x1A2B3C, 9**8, 331777)][:120]]},
        {"family_id": [0] * 60 + ["unrelated"] * 30 + list(range(1, 31))},
        {"family": [row % 5 for row in ROWS], "twin_no": each_row("{one}"), "pt": [11.5 + row % 30 for row in ROWS]},
        {"rater_id": [row % 30 for row in ROWS], "first_name": [f"name {row % 50}" for row in ROWS]},
        {"CC_Mid": [400 + row * 7 % 90 for row in ROWS], "lesion_number": [row % 30 for row in ROWS]},
        {"long_name_1": [""] + [row % 50 / 8 - 3 for row in range(119)]},
        {"icv": [1400000 + row % 119 * 3011 for row in ROWS], "score": [row % 30 + 1 for row in ROWS]},
    ],
)
def test_unrelated_people_stay_apart(tmp_path, columns):
    cohort, _ = of_table(tmp_path, columns)
    assert len(set(cohort.subjects)) == 120
    assert not any("one fold" in warning for warning in cohort.warnings)


def test_the_key_names_a_group_or_turns_the_search_off(tmp_path):
    columns = {"mrn": each_row("{pair}"), "ward": [f"ward {row // 10}" for row in ROWS]}
    for key, value, count in [("subject", "participant_id", 60), ("family", "ward", 12), ("family", "none", 120)]:
        assert len(set(of_table(tmp_path, columns, **{f"data.columns.{key}": value})[0].subjects)) == count
    (note,) = of_table(tmp_path, columns)[0].warnings
    assert "P000, P001" in note
    assert "P000" not in shareable(note)


@pytest.mark.parametrize(("role", "sides"), [("site", ["north", "south"]), ("split", ["train", "test"])])
def test_a_family_on_both_sides_is_refused(tmp_path, role, sides):
    columns = {"family_id": each_row("{pair}"), role: [sides[0]] * 61 + [sides[1]] * 59}
    with pytest.raises(InputError, match=rf'"family_id", P060, P061 are one .* several {role}s .*columns.family=none'):
        of_table(tmp_path, columns)


def test_families_that_each_site_numbers_anew(tmp_path):
    columns = {"family_id": [row % 60 // 2 for row in ROWS], "site": ["north"] * 60 + ["south"] * 60}
    with pytest.raises(InputError, match=r"data\.columns\.study"):
        of_table(tmp_path, columns)
    assert len(set(of_table(tmp_path, columns, **{"data.columns.study": "site"})[0].subjects)) == 60


@pytest.mark.parametrize(
    "name",
    [
        "patient{pair:03d}/view{one}.png",
        "{pair}/{letter}.png",
        "{pair:08d}_00{one}.png",
        "person{pair}_bacteria_{row}.jpeg",
        "IM-{pair:04d}-000{one}.jpeg",
        "OAS1_{pair:04d}_slice_{one}.jpg",
        "P{pair}{letter}.png",
    ],
)
def test_pictures_of_one_person_share_a_fold(tmp_path, name):
    cohort, design = of_files(tmp_path, [f"{'AB'[row // 2 % 2]}/{path}" for row, path in enumerate(each_row(name))])
    assert len(set(cohort.people)) == 60
    assert set(pd.Series(cohort.subjects).value_counts()) == {2}
    assert pd.Series(design.folds).groupby(cohort.subjects).nunique().max() == 1


@pytest.mark.parametrize(
    "path",
    [
        "{side}/class{kind}/cat_{number:03d}.png",
        "{side}/{kind}/IMG_{number:04d}.JPG",
        "{side}/{kind}/IMG_2021030{day}_1200{number:02d}.jpg",
        "{side}/n0144{kind:04d}/n0144{kind:04d}_{row}.JPEG",
        "{side}/{day}/n0144{kind:04d}_{row}.JPEG",
        "{side}/{kind}/{kind:03d}_{row:04d}.jpg",
        "{side}/{day}/site{kind}_{row:03d}.png",
        "{side}/{day}/batch{kind}/{row}.png",
        "{side}/{kind}/patient_{number}.png",
        "{side}/class{day}/{anew}_class{day}.png",
    ],
)
def test_numbered_pictures_are_not_one_person(tmp_path, path):
    fields = [{"side": "train" if row < 96 else "test", "kind": row % 12, "day": row % 5 + 1} for row in ROWS]
    paths = [path.format(row=row, number=row % 96 // 12, anew=row % 96, **fields[row]) for row in ROWS]
    cohort, design = of_files(tmp_path, paths)
    assert (len(set(cohort.subjects)), design.tested.sum()) == (120, 24)


def test_a_class_that_is_named_like_a_person_is_none(tmp_path):
    kinds = ["solid", "sub-solid", "ground-glass"]
    cohort, _ = of_files(tmp_path, [f"{'train' if row < 96 else 'test'}/{kinds[row % 3]}/{row}.png" for row in ROWS])
    assert len(set(cohort.subjects)) == 120


def test_a_patient_in_both_folders_of_a_split_is_refused(tmp_path):
    paths = [
        f"{'train' if row < 91 else 'test'}/A/{name}" for row, name in enumerate(each_row("{pair:08d}_00{one}.png"))
    ]
    with pytest.raises(InputError, match=r"00000046_001.png.* several splits"):
        of_files(tmp_path, paths)
    assert len(of_files(tmp_path, [], data__columns__family="none")[0]) == 120


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"mrn": range(120)}, {"participant_id": each_row("Q{row}"), "MRN": range(117, 237)}),
        ({"participant_id": each_row("P{row}a")}, {"participant_id": [f"P{row + 117}b" for row in ROWS]}),
    ],
)
def test_relatives_in_another_cohort_are_found(tmp_path, ours, theirs):
    recipes = [table_recipe(tmp_path / name, columns) for name, columns in [("a", ours), ("b", theirs)]]
    cohort, other = (load_cohort("data", recipe) for recipe in recipes)
    assert len(related_to(cohort, other)) == 3


def test_random_labels_score_at_chance(tmp_path):
    random = np.random.default_rng(0)
    features = random.normal(size=(60, 150)).repeat(2, axis=0) + random.normal(0, 0.05, (120, 150))
    columns = {f"region_{at}": column for at, column in enumerate(features.T)}
    columns |= {"participant_id": each_row("P{pair}{letter}"), "y": random.permutation([0, 1] * 30).repeat(2)}
    # Folds that part the pairs would let even the plainest model find the labels.
    cohort, parted = of_table(tmp_path / "data", columns, **{"data.columns.family": "none"})
    folds = PredefinedSplit(parted.folds[cohort.samples["order"].argsort()])
    assert cross_val_score(RidgeClassifier(), features, columns["y"], cv=folds, scoring="roc_auc").mean() > 0.85

    keys = {"data.table": tmp_path / "data/people.csv", "eval.targets": "y", "eval.folds": 3}
    assert score(medkdu.run("table", out=tmp_path / "run", overrides=keys), "features", "y", "auc")["value"] < 0.7
