"""A table is read alike however it was saved, and a broken one is refused."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

from medkdu import InputError, read_table

CLEAN = "participant_id,site,age,sex\n007,Genève,35.8,F\n7,Guys,n/a,M\n1e3,Guys,60.25,F\n"
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "title": ("Export of 3 May,,,\nby:,the registry\n\n" + CLEAN).encode(),
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n").encode(),
    "headers": CLEAN.replace("participant_id,site,age", " Participant ID ,SITE,Age").encode(),
    "values": CLEAN.replace("1e3,Guys,60.25,F", " 1e3 , guys , 60.25,f").encode(),
    "NA": CLEAN.replace("n/a", "NA").encode(),
    "empty cell": CLEAN.replace("n/a", "").encode(),
    "saved index": "".join(f"{at or ''},{line}\n" for at, line in enumerate(CLEAN.splitlines())).encode(),
}


def assert_clean(table):
    assert list(table) == ["participant_id", "site", "age", "sex"]
    assert table["participant_id"].tolist() == ["007", "7", "1e3"]
    assert table["site"].tolist() == ["Genève", "Guys", "Guys"]
    assert table["sex"].tolist() == ["F", "M", "F"]
    np.testing.assert_array_equal(table["age"], [35.8, np.nan, 60.25])


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_read_as_the_clean_one(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(FORMS[form])
    assert_clean(read_table(tmp_path / "t.csv"))


def test_a_workbook_with_notes_and_a_padded_number(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("people")
    for row in [["Title"], ["participant_id", "site", "age", "sex"], [7, "Genève", 35.8, "F"], [7, "Guys", None, "M"]]:
        sheet.append(row)
    sheet.append(["1e3", "Guys", 60.25, "F"])
    sheet["A3"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert_clean(read_table(tmp_path / "t.xlsx"))


def test_a_number_with_two_readings_stays_text(tmp_path):
    (tmp_path / "t.tsv").write_text("id\tvolume\na\t1,234\nb\t1,456\n")
    assert read_table(tmp_path / "t.tsv")["volume"].tolist() == ["1,234", "1,456"]


def column_of(tmp_path, cells, delimiter="\t"):
    lines = [f"id{delimiter}volume"] + [f'{row}{delimiter}"{cell}"' for row, cell in enumerate(cells)]
    (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    return read_table(tmp_path / "t.csv")["volume"].tolist()


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("separator", "mark"), [(",", "."), (".", ","), (" ", ","), ("\xa0", ","), ("\u202f", "."), ("’", ".")]
)
def test_one_number_shows_the_whole_columns_thousands_separator(tmp_path, separator, mark, delimiter):
    shown = [cell.translate({ord("_"): separator, ord("."): mark}) for cell in ["1_412.25", "1_530", "-987.125", "NA"]]
    np.testing.assert_array_equal(column_of(tmp_path, shown, delimiter), [1412.25, 1530, -987.125, np.nan])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,412,250", "987,750"], [1412250, 987750]),
        (["1\xa0412", "987"], [1412, 987]),
        (["４１．５", "－３"], [41.5, -3]),
    ],
)
def test_other_ways_to_write_a_number(tmp_path, cells, expected):
    assert column_of(tmp_path, cells) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["1,412.25", "1.530,5"],
        ["1,412.25", "987,75"],
        ["1.412,25", "987.75"],
        ["1 412,25", "1.530"],
        ["1.234.567", "7.654.321"],
        ["123 456", "654 321"],
        ["120/100.5", "130/100.5"],
    ],
)
def test_numbers_that_disagree_or_may_be_codes_stay_text(tmp_path, cells):
    assert column_of(tmp_path, cells)[0] == cells[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "no rows"),
        ("t.csv", b"id,age\n", "no rows"),
        ("t.csv", b"id,age,Age\na,1,2\n", "more than one column is called age"),
        ("t.csv", b"id,site,age\na,x,3\nb,y,35,8\n", "row 3: more cells"),
        ("t.csv", b'id,site,age\na,"x,3\nb,y,4\nc,z,5\n', "row 2: a quote opens"),
        ("t.csv", b"PK\x03\x04\x00\x00\x81", "not a text file"),
        ("t.xlsx", b"id,age\n", "not a readable workbook"),
    ],
)
def test_broken_tables_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_table(tmp_path / name)


def test_a_real_bids_table(real_data):
    path = real_data / "tables/ds000030_participants.tsv"
    table, plain = read_table(path), pd.read_csv(path, sep="\t")
    assert (table["diagnosis"] == "BIPOLAR").sum() == 49
    pd.testing.assert_frame_equal(table, plain, check_dtype=False)
