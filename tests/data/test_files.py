import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import openpyxl
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from calibrant.core.errors import InputError
from calibrant.data import read_table, stream_table
from tests.data.reading import rows_of

TEXTS = ["Great café, really", 'She said "no" twice', "NA", "007", "Two\nlines of text"]
LABELS = ["positive", "negative", "neutral", "positive", "negative"]
TARGETS = [2, 0, 1, 2, 0]
PAIRS = [list(pair) for pair in zip(TEXTS, LABELS, strict=True)]
OBJECTS = [{"text": text, "label": label} for text, label in PAIRS]
FRAME = pd.DataFrame(OBJECTS)


def delimited(rows, **options):
    out = io.StringIO(newline="")
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


GRID = [["text", "label"], *PAIRS]
CSV = delimited(GRID)
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)
FORMS = {
    "plain.csv": CSV,
    "capitals.CSV": CSV,
    "tabs.tsv": delimited(GRID, delimiter="\t"),
    "tabs.csv": delimited(GRID, delimiter="\t"),
    "commas.txt": CSV,
    "semicolons.csv": delimited(GRID, delimiter=";"),
    "bars.csv": delimited(GRID, delimiter="|"),
    "all-quoted.tsv": delimited(GRID, delimiter="\t", quoting=csv.QUOTE_ALL),
    "spaced.csv": delimited(GRID, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "old-mac.csv": CSV.replace("\r\n", "\r"),
    "no-header.csv": delimited(PAIRS),
    "no-header.tsv": delimited(PAIRS, delimiter="\t"),
    "own-names.csv": delimited([["Beschreibung", "Urteil"], *PAIRS]),
    "untidy-names.csv": delimited([[" Text ", "LABEL "], *PAIRS]),
    "titled.csv": "sep=,\nExported,2024-01-02\nReviews\n\n" + CSV,
    "gaps.csv": delimited([*GRID[:2], ["", ""], [], ["  "], *GRID[2:], ["", ""]]),
    "trailing.csv": delimited([[*row, ""] for row in GRID]),
    "indexed.csv": FRAME.to_csv(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16be.csv": ("\ufeff" + CSV).encode("utf-16-be"),
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "objects.json": json.dumps(OBJECTS, indent=1),
    "array.jsonl": json.dumps(OBJECTS),
    "lists.json": json.dumps(PAIRS),
    "columns.json": json.dumps({"text": TEXTS, "label": LABELS}),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "pandas.json": FRAME.to_json(),
    "pandas-index.json": FRAME.to_json(orient="index"),
    "rows.parquet": FRAME.to_parquet(),
    "rows.xlsx": workbook(data=GRID),
    "offset.xlsx": workbook(notes=[["Read me"]], data=[["Title"], [], *([None, *row] for row in GRID)]),
}


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_whole_or_streamed(save, name, gzipped):
    path = save(FORMS[name], name)
    path = save(gzip.compress(path.read_bytes()), name + ".gz") if gzipped else path
    rows = rows_of(path)
    assert (rows.texts, rows.targets.tolist()) == (TEXTS, TARGETS)
    chunks = [chunk.frame for chunk in stream_table(path, "val", chunk_rows=2)]
    assert [len(chunk) for chunk in chunks] == [2, 2, 1]
    pd.testing.assert_frame_equal(pd.concat(chunks, ignore_index=True), read_table(path, "val").frame)


@pytest.mark.parametrize(
    "source", [FRAME, FRAME.set_axis([9, 9, 3, 2, 1]), OBJECTS, PAIRS, FRAME.to_dict("list")]
)
def test_data_in_memory(source):
    rows = rows_of(source)
    assert (rows.texts, rows.targets.tolist()) == (TEXTS, TARGETS)


def test_a_list_of_str_is_texts():
    assert rows_of(["text", "a.csv", "007"], labels="none").texts == ["text", "a.csv", "007"]


def test_a_datasets_class_order_is_matched_by_name():
    datasets = pytest.importorskip("datasets")
    classes = datasets.ClassLabel(names=["Positive", "Negative", "Neutral"])
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 2, 0, 1]}).cast_column("label", classes)
    assert rows_of(data.with_format("numpy")).targets.tolist() == TARGETS
    with pytest.raises(InputError, match="splits 'train'"):
        rows_of(datasets.DatasetDict(train=data))


@settings(derandomize=True, deadline=None, max_examples=120)
@given(
    st.lists(st.text(",;|\t\"'\n\r \\ab1é😂\0=#") | st.text(), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives_a_csv_writer(tmp_path_factory, texts, separator, quoting):
    # A tab and a line break in one text can make a file that is equally valid without quoting.
    assume(separator != "\t" or not any("\t" in text and {"\n", "\r"} & set(text) for text in texts))
    path = tmp_path_factory.getbasetemp() / "any.csv"
    grid = [["text", "label"], *([text, "neutral"] for text in texts)]
    path.write_bytes(delimited(grid, delimiter=separator, quoting=quoting).encode())
    assert rows_of(path).texts == texts


def test_a_line_break_in_the_first_row_of_a_headerless_file(save):
    assert rows_of(save(delimited(PAIRS[::-1], delimiter="\t"), "a.tsv")).texts == TEXTS[::-1]


def test_unquoted_tabs_keep_their_quote_marks_even_far_down(save):
    texts = ["a plain row"] * 700 + ['"Opens here', "between them", 'closes here"', '"Wholly quoted"']
    assert rows_of(save("".join(f"{text}\tneutral\n" for text in texts), "a.tsv")).texts == texts


@pytest.mark.parametrize(
    "texts",
    [
        ["Yes, good", "No, bad", "Well, fine", "Oh, dear", "Hm, so", "A, b"],
        ["great review", '"Quoted"', "a\tb", "c"],
    ],
)
def test_one_text_a_line(save, texts):
    assert rows_of(save("\n".join(texts), "a.txt"), labels="none").texts == texts


def test_one_column_csv(save):
    path = save('text\n"Yes, good"\n""\nNo, bad\nOh, dear\n')
    assert rows_of(path, labels="none").texts == ["Yes, good", "", "No, bad", "Oh, dear"]


@pytest.mark.parametrize(
    "text", ["¯\\_(ツ)_/¯", "ÀÉÎÕÜ", "共翅疯浮", "a\0", "<meta charset=latin-1> é", "x" * 200_000]
)
def test_utf8_is_never_taken_for_another_encoding(save, text):
    assert rows_of(save(f"text,label\n{text},neutral\n")).texts == [text]


def test_globs_know_each_rows_file_and_line(save, tmp_path):
    save(CSV, "a.csv")
    save("Label,Text\nneutral,fine by me\n\nnuetral,so so\n", "b.csv")
    with pytest.raises(InputError, match=r"b\.csv, line 4.*'nuetral'\. Did you mean 'neutral'"):
        rows_of(str(tmp_path / "*.csv"))
    assert len(read_table([tmp_path / "b.csv", tmp_path / "a.csv"], "val")) == 7
    save("text,other\nfine by me,1\n", "c.csv")
    with pytest.raises(InputError, match="need the same columns"):
        read_table(str(tmp_path / "*.csv"), "val")


def test_a_key_that_appears_late_is_in_every_chunk(save):
    path = save('{"text": "a"}\n{"text": "b", "n": 1}\n', "a.jsonl")
    assert [chunk.frame.to_dict("list") for chunk in stream_table(path, "val", 1)] == [
        {"text": ["a"], "n": [None]},
        {"text": ["b"], "n": [1]},
    ]


def test_two_sheets_of_data_give_a_warning(save):
    rows = rows_of(save(workbook(first=GRID, second=GRID[:3]), "a.xlsx"))
    assert rows.texts == TEXTS
    assert "not 'second'" in rows.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.json", "[]", "no rows"),
        ("a.parquet", FRAME[:0].to_parquet(), "no rows"),
        ("a.csv", "text,label\nfine,neutral\nYes, good,positive\n", "line 3.*3 fields"),
        ("a.csv", "text,label\nfine,neutral\nno label\n", "line 3.*1 field"),
        ("a.csv", 'text,label\n"a, b",neutral\n"never closed,neutral\n', "line 3.*quoted text"),
        ("a.csv", "text,label,label\nfine,0,1\n", "two columns named 'label'"),
        ("a.csv", "Hello,neutral\n" + "This is a much longer text.,positive\n" * 4, "looks like a header"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "damaged"),
        ("a.csv.gz", CSV, "damaged"),
        ("a.xlsx", CSV, "not an xlsx"),
        ("a.xlsx", workbook(data=GRID)[:-200], "not an xlsx"),
        ("a.parquet", FRAME.to_parquet()[:-9], "not a Parquet"),
        ("a.xls", CSV, "not an xls"),
        ("a.csv", workbook(data=GRID), "is no text"),
        ("a.jsonl", LINES + '{"text": \n', "line 6: not valid JSON"),
        ("a.jsonl", LINES + "[1, 2]\n", "line 6 is a list"),
        ("a.jsonl", '{"text": "cut \\ud83d", "label": 0}\n', "half of a character"),
        ("a.jsonl", '{"text": ["a", "b"], "label": 0}\n', "not a text"),
        ("a.json", json.dumps({"train": PAIRS, "test": PAIRS}), "not one table"),
        ("a.json", "3", "not a table"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 24 else "",
)
def test_bad_files_are_named(save, name, content, message):
    with pytest.raises(InputError, match=message) as error:
        rows_of(save(content, name))
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"), [("no.csv", "No such file"), ("*.csv", "No file matches"), ("", "folder")]
)
def test_missing_files(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_table(str(tmp_path / name), "val")


def test_streaming_memory_does_not_grow_with_the_file(save):
    path = save("text,label\n" + f"{'é word ' * 150},neutral\n" * 12_000)
    tracemalloc.start()
    count = sum(len(chunk) for chunk in stream_table(path, "val", 200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 12_000
    assert peak < path.stat().st_size / 3


def test_the_package_does_not_import_torch():
    code = "import sys, calibrant.data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
