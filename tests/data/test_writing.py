import csv
import json
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from calibrant.core.errors import InputError
from calibrant.data import check_writable_format, read_table, table_writer


def written(tmp_path, name, *frames):
    with table_writer(tmp_path / "partial", Path(name)) as write:
        for frame in frames:
            write(frame)
    return (tmp_path / "partial").rename(tmp_path / name)


@pytest.mark.parametrize("gz", ["", ".gz"])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_chunks_come_back_exactly(tmp_path, suffix, gz):
    texts, probs = ['a, "b"\tc\r\nd', "007", "é\x1b[0m 😂"], [0.1 + 0.2, 1e-300, 1 / 3]
    frame = pd.DataFrame({"text": texts, "p": probs, "set": [[], ["a"], ["a", "b"]]})
    table = read_table(written(tmp_path, f"out.{suffix}{gz}", frame[:1], frame[1:]), "out")
    assert table.cells("text") == texts
    assert [float(cell) for cell in table.cells("p")] == probs
    assert table.cells("set")[2] == ("a|b" if suffix in ("csv", "tsv", "xlsx") else ["a", "b"])


def test_parquet_columns_whose_type_changes_between_chunks(tmp_path):
    first = pd.DataFrame({"late": [None], "mixed": [1], "wider": [1], "empty": [{}]}, dtype=object)
    second = pd.DataFrame({"late": [5], "mixed": ["x"], "wider": [0.5], "empty": [{}]}, dtype=object)
    frame = pd.read_parquet(written(tmp_path, "out.parquet", first, second))
    assert frame.iloc[1].tolist() == [5, "x", 0.5, "{}"]
    assert frame["mixed"][0] == "1"


OWN_CELLS = [
    "007",
    "12345678901234567890123",
    "NA",
    "nan",
    "null",
    "1e5",
    "1.10",
    "01/02/2024",
    "TRUE",
    " pad ",
]
OWN_CELLS += ["+1-555-0100", "1,5", "_x000D_"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
def test_the_cells_of_a_users_file_come_back_as_they_went_in(tmp_path, suffix):
    columns = {f"c{i}": [cell, cell] for i, cell in enumerate(OWN_CELLS)}
    pd.DataFrame({"text": "a text", "label": "x"} | columns).to_csv(tmp_path / "in.csv", index=False)
    out = read_table(written(tmp_path, f"out.{suffix}", read_table(tmp_path / "in.csv", "in").frame), "out")
    assert {name: out.cells(name) for name in columns} == columns


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet", "xlsx"])
def test_typed_cells_keep_their_values(tmp_path, suffix):
    cells = {"id": [2**60 + 1, None, 0.5], "label": [date(1850, 1, 2)] * 3}
    frame = pd.DataFrame(cells, dtype=object)
    out = read_table(written(tmp_path, f"out.{suffix}", frame[:2], frame[2:]), "out")
    assert (str(out.cells("id")[0]), str(out.cells("label")[0])) == (str(2**60 + 1), "1850-01-02")


def test_a_list_that_bars_would_garble_is_written_as_json(tmp_path):
    frame = pd.DataFrame({"text": "a text", "tags": [["a|b", "c"], ["a", None]]})
    cells = read_table(written(tmp_path, "out.csv", frame), "out").cells("tags")
    assert list(map(json.loads, cells)) == frame.tags.tolist()


def test_json_is_strict(tmp_path):
    frame = pd.DataFrame({"x": [np.nan, np.inf], "day": pd.to_datetime(["2024-01-02", None])})
    rows = json.loads(written(tmp_path, "out.json", frame).read_text())
    assert rows == [{"x": None, "day": "2024-01-02 00:00:00"}, {"x": "inf", "day": None}]


FORMULAS = [
    "=1+1",
    " =A1",
    "+SUM(A1:A2)",
    "@SUM(1)",
    "@SUM (1)",
    "-1+cmd|' /C calc'!A0",
    "=sum (1)",
    "\t+now()",
]
FORMULAS += [
    '+hyperlink ("x")',
    "-2+_xlfn.WEBSERVICE(A1)",
    "='file:///a.ods'#$Sheet1.A1",
    "+[a.xlsx]Sheet1!A1",
]
ORDINARY = [
    "-3",
    "+1e-5",
    "-2+3",
    "+A1",
    "+1-555-0100",
    "+1(555)010-0100",
    "+1 (555) 010-0100",
    "+44 20 7946 0000",
]
ORDINARY += ["@user hello", "@ab12", "@user OK (thanks)", "@a | wow!", "- a bullet (really)", "- my item(s)"]
ORDINARY += ["-", "a=b", "-_-", "=)", "=D so good", "== Title ==", "-12/31/2024", "'quoted"]


def test_only_formulas_are_escaped_in_csv(tmp_path):
    path = written(tmp_path, "out.csv", pd.DataFrame({"=now()": FORMULAS + ORDINARY}))
    with path.open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [
            "'=now()",
            *("'" + text for text in FORMULAS),
            *ORDINARY,
        ]


def test_xlsx_stores_formulas_as_text(tmp_path):
    path = written(tmp_path, "out.xlsx", pd.DataFrame({"text": [*FORMULAS, "#N/A"]}))
    cells = [row[0] for row in openpyxl.load_workbook(path).active.iter_rows(min_row=2)]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in [*FORMULAS, "#N/A"]]


def test_what_cannot_be_written_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"out\.xls\b.*\.csv"):
        check_writable_format(Path("out.xls"))
    with pytest.raises(InputError, match="too long for xlsx"):
        written(tmp_path, "out.xlsx", pd.DataFrame({"text": ["x" * 40_000]}))
