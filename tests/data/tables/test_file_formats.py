"""Tables in other formats and with odd rows, against the plain CSV of the same cells."""

import gzip
import struct
import zipfile

import pandas as pd
import pyreadstat
import pytest

from medkdu import InputError, limits, read_table

CLEAN = pd.DataFrame(
    {
        "participant_id": ["007", "008", "009", "010"],
        "site": ["north", "south", "north", "south"],
        "age": [35.8, 41.0, 52.5, 60.0],
        "volume": [1338.9, 1402.0, 998.5, 1250.25],
    }
)
TEXT = CLEAN.to_csv(index=False)


def assert_clean(path):
    pd.testing.assert_frame_equal(read_table(path), CLEAN, check_dtype=False)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip", "t.tsv.gz"])
def test_compressed_tables(tmp_path, name):
    CLEAN.to_csv(tmp_path / name, index=False, sep="\t" if "tsv" in name else ",")
    assert_clean(tmp_path / name)


def test_a_compressed_table_has_the_limits_of_a_plain_one(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(TEXT.encode() * 100))
    monkeypatch.setattr(limits, "TABLE_BYTES", 1000)
    with pytest.raises(InputError, match="inflates past the limit"):
        read_table(tmp_path / "t.csv.gz")


@pytest.mark.parametrize(("name", "write"), [("t.dta", pyreadstat.write_dta), ("t.sav", pyreadstat.write_sav)])
def test_statistical_files_give_their_value_labels(tmp_path, name, write):
    coded = CLEAN.assign(site=[1, 2, 1, 2])
    write(coded, str(tmp_path / name), variable_value_labels={"site": {1: "north", 2: "south"}})
    assert_clean(tmp_path / name)


def test_an_xls_of_the_oldest_kind(tmp_path):
    def record(kind, content):
        return struct.pack("<HH", kind, len(content)) + content

    def cell(row, column, value):
        place = struct.pack("<HH3x", row, column)
        if isinstance(value, float):
            return record(3, place + struct.pack("<d", value))
        return record(4, place + bytes([len(value)]) + value.encode())

    rows = [CLEAN.columns, *CLEAN.values]
    cells = b"".join(cell(row, *each) for row, values in enumerate(rows) for each in enumerate(values))
    (tmp_path / "t.xls").write_bytes(record(9, struct.pack("<HH", 2, 16)) + cells + record(10, b""))
    assert_clean(tmp_path / "t.xls")


def test_an_open_document_sheet(tmp_path):
    def cell(value):
        if isinstance(value, float):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'

    rows = [f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in [CLEAN.columns, *CLEAN.values]]
    sheet = f'<table:table table:name="people">{"".join(rows)}</table:table>'
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f"<office:document-content>{sheet}</office:document-content>")
    assert_clean(tmp_path / "t.ods")


@pytest.mark.parametrize("name", ["t.xls", "t.dta", "t.sav", "t.csv.gz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=f"{name}: (not a readable|cannot be unpacked)"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("separator", ["\t", " ", ","])
def test_row_names_as_r_writes_them(tmp_path, separator):
    lines = [[f'"{name}"' for name in CLEAN]]
    lines += [[f'"{at + 1}"', f'"{a}"', f'"{b}"', str(c), str(d)] for at, a, b, c, d in CLEAN.itertuples()]
    (tmp_path / "t.tsv").write_text("\n".join(map(separator.join, lines)))
    assert_clean(tmp_path / "t.tsv")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (TEXT.replace("volume\n", "volume\n,,years,ml\n"), "row 2: it holds units"),
        (TEXT.replace("volume\n", "volume\n,,-,-\n"), "row 2: it holds units"),
        (TEXT + "Total,,189.3,4989.65\n", "row 6: it holds a total"),
        (TEXT.replace("009,", "Subtotal,n=2,,2740.9\n009,"), "row 4: it holds a total"),
        (TEXT + "Mean,,47.3,1247.4\n", "row 6: it holds a total"),
        (TEXT + ",,,4989.65\n", "row 6: it holds a total"),
    ],
)
def test_a_row_of_units_or_totals_is_named_and_left_out(tmp_path, text, note):
    (tmp_path / "t.csv").write_text(text)
    with pytest.warns(UserWarning, match=note):
        assert_clean(tmp_path / "t.csv")


def test_a_last_column_without_a_header_shifts_nothing(tmp_path):
    (tmp_path / "t.tsv").write_text("id\tage\n54\t24\t1\n55\t31\t0\n")
    with pytest.raises(InputError, match="more cells than the header"):
        read_table(tmp_path / "t.tsv")


def test_a_person_called_sd_is_no_summary(tmp_path):
    (tmp_path / "t.csv").write_text(TEXT + "SD,north,30,1200\n")
    assert len(read_table(tmp_path / "t.csv")) == 5


def test_a_table_that_was_pasted_with_its_code_fence(tmp_path):
    (tmp_path / "t.csv").write_text(f"```csv\n{TEXT}```\n")
    assert_clean(tmp_path / "t.csv")


def test_thousands_separators(tmp_path):
    (tmp_path / "t.csv").write_text(TEXT.replace("1338.9", '"1,338.9"').replace("1402.0", '"1,402"'))
    assert_clean(tmp_path / "t.csv")


@pytest.mark.parametrize("header", ["age", "Age at scan (y)", "PatientAge"])
def test_ages_as_people_write_them(tmp_path, header):
    (tmp_path / "t.csv").write_text(f"id,{header}\na,89+\nb,>89\nc,058Y\nd,018M\ne,40 years\nf,33.5\n")
    with pytest.warns(UserWarning, match="is read as"):
        assert read_table(tmp_path / "t.csv")[header].tolist() == [89, 89, 58, 1.5, 40, 33.5]
