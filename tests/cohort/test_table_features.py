"""Which columns of a table are features, and which of their values are measurements."""

import numpy as np
import pandas as pd
import pytest
from support import score

import medkdu
from medkdu import InputError
from medkdu.errors import shareable
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study

THICKNESSES = [f"region{number}_thickness" for number in range(12)]


@pytest.fixture
def table():
    """Sixty people at three sites, with noise for features. The patients were entered last."""
    random = np.random.default_rng(0)
    about = {
        "participant_id": [f"p{number:03d}" for number in random.permutation(60)],
        "site": np.resize(["north", "south", "west"], 60),
        "diagnosis": np.repeat(["control", "patient"], 30),
        "age": random.uniform(20, 70, 60).round(1),
    }
    return pd.DataFrame(about).join(pd.DataFrame(random.normal(2.5, 0.12, (60, 12)).round(3), columns=THICKNESSES))


@pytest.fixture
def build(tmp_path):
    def built(table, **keys):
        table.to_csv(tmp_path / "table.csv", index=False)
        keys = {key.replace("__", "."): value for key, value in keys.items()}
        return build_study(
            load_recipe("table", {"data.table": tmp_path / "table.csv", "eval.targets": "diagnosis"} | keys)
        )

    return built


def warning_about(study, words):
    (found,) = [warning for warning in study.warnings if words in warning]
    return found


def test_noise_beside_a_counter_scores_at_chance(table, tmp_path):
    table["entry"] = np.r_[np.arange(1, 28), 61, 62, 63, np.arange(31, 61)]
    results = medkdu.run("table", tmp_path, {"data.table": table, "eval.targets": "diagnosis"})
    low, high = score(results, "features", "diagnosis", "auc")["ci95"]
    assert low < 0.5 < high


def test_ids_and_counters_are_no_features_unless_they_are_named(table, build):
    random = np.random.default_rng(1)
    counters = {
        "record_id": random.integers(1, 10**6, 60),
        "Unnamed: 0": random.permutation(600)[:60],
        "scan_date": 20200100 + random.integers(1, 29, 60),
        "MRID": random.integers(1, 10**6, 60),
        "shuffled": random.permutation(60),
        "with_gaps": random.permutation(90)[:60],
        "by_group": random.permutation(np.r_[1001:1031, 5001:5031]),
        "by_site": np.arange(60) // 3,
        "as_entered": np.cumsum(random.integers(1, 500, 60)),
        "from_the_id": 1000 * table["participant_id"].str[1:].astype(int),
    }
    measures = {
        "Left-Hippocampus": random.normal(4000, 400, 60).round(),
        "CC_Mid": random.normal(450, 60, 60).round(),
        "PT": random.normal(12, 1, 60).round(1),
        "lesion_number": random.poisson(3, 60),
        "body_mass_index": random.integers(18, 35, 60),
    }
    study = build(table.assign(**counters, **measures))
    assert list(study.data.columns.features) == [*THICKNESSES, *measures]
    assert "record_id, Unnamed: 0" in warning_about(study, "no features")
    named = build(table.assign(**counters), eval__features="region*,shuffled")
    assert list(named.data.columns.features) == [*THICKNESSES, "shuffled"]


def test_a_clean_table_gets_no_warning_about_its_features(table, build):
    assert build(table).data.columns.warnings == ()


def test_failed_cells_are_named_and_missing_and_true_zeros_stay(table, build):
    random = np.random.default_rng(1)
    true = {
        "5th-Ventricle": np.r_[np.zeros(6), random.normal(20, 2, 54)].round(1),
        "lithium": random.permutation(np.r_[np.zeros(30), random.normal(0.8, 0.1, 30)]).round(2),
        "crp": random.lognormal(0, 1.5, 60).round(2),
        "z": random.normal(0, 1, 60).round(2),
    }
    table = table.assign(**true, MMSE=random.integers(18, 31, 60))
    cells = [(3, THICKNESSES[0], 0), (4, THICKNESSES[1], 2509), (5, THICKNESSES[2], 0.25), (6, "MMSE", 88)]
    expected = table.set_index("participant_id").iloc[:, 3:].astype(float)
    for row, name, value in cells:
        table.loc[row, name] = value
        expected.loc[table["participant_id"][row], name] = np.nan
    study = build(table)
    np.testing.assert_array_equal(study.data.columns.features, expected.sort_index())
    warning, person = warning_about(study, "4 value(s)"), table["participant_id"][3]
    assert f'{person} has 0 in "{THICKNESSES[0]}"' in warning
    assert person not in shareable(warning)
    assert build(table, data__unchecked="region*,mmse").data.columns.features.notna().all(axis=None)


@pytest.mark.parametrize("factor", [0, 1000, 0.1, np.nan])
def test_a_row_without_measurements_is_a_bad_row(table, build, factor):
    table.loc[7, THICKNESSES] *= factor
    with pytest.raises(InputError, match="row 9: of its 12 features"):
        build(table)
    assert len(build(table, data__skip_bad=True).data.cohort) == 59
    table.loc[7, "diagnosis"] = np.nan
    assert len(build(table).data.cohort) == 60


@pytest.mark.parametrize(
    ("columns", "factor", "message"),
    [
        (THICKNESSES, np.nan, '20 rows of site "west" lack'),
        (THICKNESSES, 0, '20 rows of site "west" lack'),
        (THICKNESSES[:1], 1000, 'site "west" seem to be in another unit'),
        (THICKNESSES, 0.1, 'site "west" seem to be in another unit'),
    ],
)
def test_a_site_without_measurements_or_in_another_unit_is_refused(table, build, columns, factor, message):
    table.loc[table["site"] == "west", columns] *= factor
    with pytest.raises(InputError, match=message):
        build(table)


def test_a_volume_that_one_site_gives_as_zero_is_missing_there(table, build):
    table["eTIV"] = np.where(table["site"] == "west", 0, np.random.default_rng(1).normal(1.5e6, 1.5e5, 60))
    study = build(table)
    np.testing.assert_array_equal(study.data.columns.features["eTIV"].isna(), study.data.cohort.sites == "west")


def test_labels_and_features_in_different_rows_are_refused(table, build):
    labels = table.drop(columns=THICKNESSES).assign(session="enrolment")
    scans = table.drop(columns=["diagnosis", "age"]).assign(session="mri")
    with pytest.raises(InputError, match="no row that has a label has a feature"):
        build(pd.concat([labels, scans]))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["02. Mai", "02. Jun", "2.4"], "holds 40 date"),
        (["2-May", "2-Jun"], "holds 60 date"),
        (["2024-05-02 00:00:00", "2.45", "2.61"], "holds 20 date"),
    ],
)
def test_a_feature_that_became_dates_is_refused_by_name(table, build, cells, message):
    with pytest.raises(InputError, match=f'the feature "cuneus" {message}'):
        build(table.assign(cuneus=np.resize(cells, 60)))


def test_a_feature_with_thousands_commas_is_read_or_else_named(table, build):
    volumes = np.random.default_rng(1).integers(3000, 5000, 60)
    table["volume"] = [f"{volume:,}" for volume in volumes]
    table["weight"] = [f"{volume // 50} kg" for volume in volumes]
    study = build(table)
    assert study.data.columns.features["volume"][table["participant_id"]].tolist() == volumes.tolist()
    assert "weight" in warning_about(study, "no features")
    with pytest.raises(InputError, match='the feature "volume" holds numbers such as'):
        build(table[["participant_id", "site", "diagnosis", "volume"]])


@pytest.mark.parametrize("form", ["{:.5E}", "{:.3e}"])
def test_ids_that_a_spreadsheet_has_rounded_are_refused(table, build, form):
    table["participant_id"] = [form.format(204500000000 + 400000 * row) for row in range(60)]
    with pytest.raises(InputError, match='rounded the ids in "participant_id"'):
        build(table)


@pytest.mark.parametrize("key", ["eval__features_table", "data__join"])
def test_freesurfers_table_is_joined_as_it_was_written(table, build, tmp_path, key):
    written = table[["participant_id", *THICKNESSES]].rename(columns={"participant_id": "lh.aparc.thickness"})
    written[::-1].to_csv(tmp_path / "lh.tsv", sep="\t", index=False)
    features = build(table.drop(columns=THICKNESSES), **{key: tmp_path / "lh.tsv"}).data.columns.features
    np.testing.assert_array_equal(features, table.sort_values("participant_id")[THICKNESSES])


@pytest.mark.parametrize("key", ["eval__features_table", "data__join"])
@pytest.mark.parametrize(
    ("ours", "our_prefix", "theirs", "their_prefix"),
    [
        ("participant_id", "", "participant_id", "sub-"),
        ("participant_id", "sub-", "sub_id", ""),
        ("SUB_ID", "", "Subject", "sub-"),
    ],
)
def test_people_are_joined_whatever_their_header_and_prefix(
    table, build, tmp_path, key, ours, our_prefix, theirs, their_prefix
):
    ids = table.pop("participant_id")
    table[THICKNESSES].assign(**{theirs: their_prefix + ids})[::-1].to_csv(tmp_path / "lh.csv", index=False)
    people = table.drop(columns=THICKNESSES).assign(**{ours: our_prefix + ids})
    features = build(people, **{key: tmp_path / "lh.csv"}).data.columns.features
    np.testing.assert_array_equal(features, table.loc[ids.sort_values().index, THICKNESSES])


@pytest.mark.parametrize(("ours", "theirs"), [("{}", "{}"), ("sub-{:02d}", "{:02d}")])
def test_people_that_each_table_counts_in_its_own_way_are_not_joined_unasked(table, build, tmp_path, ours, theirs):
    table["participant_id"] = [ours.format(number) for number in range(1, 61)]
    numbers = [theirs.format(number) for number in range(60, 0, -1)]
    table[["diagnosis"]].assign(pat_no=numbers).to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(InputError, match="Say which columns match"):
        build(table.drop(columns="diagnosis"), data__join=tmp_path / "labels.csv")


@pytest.mark.parametrize("key", ["eval__features_table", "data__join"])
def test_a_column_in_both_tables_is_named_only_if_they_differ(table, build, tmp_path, key):
    def warnings_with(ages):
        table[["participant_id", *THICKNESSES]].assign(Age=ages).to_csv(tmp_path / "lh.csv", index=False)
        return build(table.drop(columns=THICKNESSES), eval__features="region*", **{key: tmp_path / "lh.csv"}).warnings

    assert warnings_with(table["age"].map("{:.3f}".format)) == []
    (warning,) = warnings_with(table["age"] + 1)
    assert "tables differ in age" in warning


def test_a_join_by_row_numbers_alone_must_be_asked_for(table, build, tmp_path):
    table["participant_id"] = range(1, 61)
    table = table.rename(columns={"participant_id": "id"})
    table[["id", "diagnosis"]].to_csv(labels := tmp_path / "labels.csv", index=False)
    with pytest.raises(InputError, match="which numbers the rows"):
        build(table.drop(columns="diagnosis"), data__join=labels)
    assert (
        len(build(table.drop(columns="diagnosis"), data__join=[{"table": labels, "by": {"id": "id"}}]).data.cohort)
        == 60
    )


@pytest.mark.parametrize("key", ["covariates", "residualise", "features"])
def test_free_text_is_refused_wherever_it_would_be_encoded(table, build, key):
    table["notes"] = [f"seen by {name}" for name in table["participant_id"]]
    with pytest.raises(InputError, match='"notes" holds 60 different texts'):
        build(table, **{f"eval__{key}": "notes"})


def test_a_target_in_disguise_is_found_among_very_many_columns(table, build):
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 400)).round(3)).add_prefix("a_long_name_" * 30)
    table = table.join(noise)
    assert build(table).data.columns.features.shape == (60, 412)
    table["dose"] = np.where(table["diagnosis"] == "patient", table["age"], np.nan)
    with pytest.raises(InputError, match='"dose", by where it is missing, gives away'):
        build(table)


def test_a_counter_that_two_rows_share_is_no_feature(build, table):
    assert list(build(table.assign(enrol=np.arange(60) // 2 + 1)).data.columns.features) == THICKNESSES


def test_the_zeros_of_those_who_never_smoked_are_true(build, table):
    years = np.where(np.arange(60) % 5, np.random.default_rng(1).normal(30, 6, 60).round(1), 0)
    assert build(table.assign(years_smoked=years)).data.columns.features["years_smoked"].eq(0).sum() == 12


def test_declined_is_asked_about_and_never_dropped(build, table):
    table["diagnosis"] = np.repeat(["improved", "stable", "declined"], 20)
    with pytest.raises(InputError, match="declined may be a class or a missing value"):
        build(table)
    (target,) = build(table, eval__targets=[{"column": "diagnosis", "kind": "multiclass"}]).data.targets
    assert (len(target.classes), target.known.all()) == (3, True)
