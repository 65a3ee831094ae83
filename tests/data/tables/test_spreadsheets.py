"""What spreadsheets and FreeSurfer do to a table."""

import openpyxl
import pandas as pd
import pytest

from medkdu import InputError, read_table
from medkdu.files import escape_formula


def read_text(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    return read_table(tmp_path / "t.csv")


def read_workbook(tmp_path, rows, merged):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    return read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        "id;age;volume\na;35,8;1.197\nb;40;537\nc;41;1.020\nd;42;1.000\n",
        "id\tage\tvolume\na\t35,8\t1.197\nb\t40\t537\nc\t41\t1.020\nd\t42\t1.000\n",
    ],
)
def test_a_point_separates_thousands_in_a_file_with_decimal_commas(tmp_path, text):
    with pytest.warns(UserWarning, match="In volume, the point separates thousands"):
        assert read_text(tmp_path, text)["volume"].tolist() == [1197, 537, 1020, 1000]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("ages", "cells", "expected"),
    [
        (["35.8", "40", "41", "42"], ["1,197", "537", "1,020", "1,000"], [1197, 537, 1020, 1000]),
        (["35", "40", "41", "42"], ["1,197", "537", "820", "990"], [1197, 537, 820, 990]),
        (["35,8", "40", "41", "42"], ["2,197", "2,537", "2,020", "3"], [2.197, 2.537, 2.02, 3]),
        (["35.8", "40", "41", "42"], ["2.197", "2.537", "999", "3"], [2.197, 2.537, 999, 3]),
        (["35", "40", "41", "42"], ["2.197", "2.537", "999", "3"], [2.197, 2.537, 999, 3]),
        (["35,8", "40", "41", "42"], ["2.197", "2.53", "2.6", "3"], [2.197, 2.53, 2.6, 3]),
    ],
)
def test_the_rest_of_the_file_decides_a_number_with_two_readings(tmp_path, delimiter, ages, cells, expected):
    table = pd.DataFrame({"id": list("abcd"), "age": ages, "volume": cells})
    assert read_text(tmp_path, table.to_csv(sep=delimiter, index=False))["volume"].tolist() == expected


def test_cells_that_are_merged_down_fill_their_rows_and_a_merged_title_stays_a_title(tmp_path):
    rows = [["Our cohort"], ["id", "age", "diagnosis"], ["a", 30, "control"], ["b", 31], ["c", 32, "patient"]]
    table = read_workbook(tmp_path, [*rows, ["d", 33], ["e", 34]], ["A1:C1", "C3:C4", "C5:C6"])
    assert table["diagnosis"].fillna("").tolist() == ["control", "control", "patient", "patient", ""]


@pytest.mark.parametrize(
    "header",
    [
        "id,age,Left,,,Right,,\n,,a,b,c,a,b,c",
        "id,age,Left,Left,Left,Right,Right,Right\n,,a,b,c,a,b,c",
        "Person,,Left,,,Right,,\nid,age,a,b,c,a,b,c",
        "id,age,Left,,,Right,,\nid,age,a,b,c,a,b,c",
    ],
)
def test_a_header_in_two_rows(tmp_path, header):
    table = read_text(tmp_path, f"{header}\np,30,1,2,3,4,5,6\nq,31,7,8,9,10,11,12\n")
    assert list(table) == ["id", "age", "Left_a", "Left_b", "Left_c", "Right_a", "Right_b", "Right_c"]
    assert table["Right_a"].tolist() == [4, 10]


def test_a_header_in_two_rows_of_merged_cells(tmp_path):
    rows = [["id", "age", "hippocampus", None, "amygdala"], [None, None, "L", "R", "L", "R"], ["p", 30, 1, 2, 3, 4]]
    table = read_workbook(tmp_path, rows, ["A1:A2", "B1:B2", "C1:D1", "E1:F1"])
    assert table.to_dict("records") == [
        {"id": "p", "age": 30, "hippocampus_L": 1, "hippocampus_R": 2, "amygdala_L": 3, "amygdala_R": 4}
    ]


PASTED = "lh.aparc.thickness,lh_a,eTIV,rh.aparc.thickness,rh_a,eTIV\n007,2.5,15.0,007,2.6,15\n008,2.7,16.0,008,2.8,16\n"


def test_a_column_that_pasted_tables_repeat_counts_once(tmp_path):
    table = read_text(tmp_path, PASTED)
    assert list(table.select_dtypes("number")) == ["lh_a", "eTIV", "rh_a"]
    assert table["lh.aparc.thickness"].tolist() == ["007", "008"]


@pytest.mark.parametrize(
    "text",
    [
        "lh.aparc.thickness,lh_a,Measure:volume,CSF\na,2.5,b,900\nb,2.7,a,800\n",
        "participant_id,age,lh.aparc.area,lh_a\n1,30,sub-02,900\n2,31,sub-01,800\n",
        "participant_id,age,participant_id,lh_a\na,30,b,900\nb,31,a,800\n",
    ],
)
def test_tables_that_were_pasted_in_different_orders_are_refused(tmp_path, text):
    with pytest.raises(InputError, match="pasted side by side"):
        read_text(tmp_path, text)


def test_an_id_that_was_kept_from_running_as_a_formula_is_read_as_it_was(tmp_path):
    ids = ["-a12", "=b", "@c", "'d"]
    assert (
        read_text(tmp_path, "id,age\n" + "".join(f"{escape_formula(name)},30\n" for name in ids))["id"].tolist() == ids
    )


@pytest.mark.parametrize(
    "rows",
    [
        "a,2.954,2.9539999999999997\nb,2.50,2.5\nc,NA,\n",  # side by side
        "a,2.954,\nb,n/a,2.5\nc,,\n",  # one below the other
    ],
)
@pytest.mark.parametrize("second", ["SupraTentorialVol", "SupratentorialVol"])
def test_columns_of_one_name_that_never_differ_are_one(tmp_path, rows, second):
    table = read_text(tmp_path, f"id,SupraTentorialVol,{second}\n{rows}")
    assert list(table) == ["id", "SupraTentorialVol"]
    assert table["SupraTentorialVol"].fillna(-1).tolist() == [2.954, 2.5, -1]


def test_repeated_columns_are_compared_as_numbers_however_those_are_written(tmp_path):
    table = read_text(tmp_path, "id;eTIV;etiv\na;1.500.123,5;1500123,50\nb;1.400.456,25;1400456,25\n")
    assert table["eTIV"].tolist() == [1500123.5, 1400456.25]


def test_a_repeated_id_may_have_the_bids_prefix_and_no_other_padding(tmp_path):
    assert read_text(tmp_path, "subject,age,Subject\n007,30,sub-007\n008,31,sub-008\n")["subject"][0] == "007"
    with pytest.raises(InputError, match='"subject" is 007 and "Subject" is 7'):
        read_text(tmp_path, "subject,age,Subject\n007,30,7\n008,31,8\n")


def test_columns_of_one_name_that_differ_are_refused_with_the_row_and_both_values(tmp_path):
    with pytest.raises(InputError, match=r'row 3: .*"eTIV" is 1500\.1 and "etiv" is 1500\.2'):
        read_text(tmp_path, "id,eTIV,etiv\na,1400,\nb,1500.1,1500.2\n")
