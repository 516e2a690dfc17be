"""Tables as NumPy, pandas, R, `datasets` and archivers save them."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from calibrant.core.errors import InputError
from calibrant.core.task import Task
from calibrant.data import read_table, stream_inputs, stream_table
from calibrant.data.corpus import open_corpus
from calibrant.data.questions.multiple_choice import LETTERS, has_options
from calibrant.data.reading import Expected
from tests.data.reading import MOODS, rows_of
from tests.data.test_files import CSV, FRAME, LABELS, LINES, TARGETS, TEXTS, delimited

LOGITS = np.random.default_rng(0).normal(size=(5, 3))
MATRIX = np.column_stack([LOGITS, TARGETS])


def is_the_sample(source):
    rows = rows_of(source)
    return (rows.texts, rows.targets.tolist()) == (TEXTS, TARGETS)


def numbers(path):
    table = read_table(path, "val")
    return table.numbers(table.names)


@pytest.mark.parametrize("packing", ["zip", "bz2", "xz", "tar", "tar.gz"])
def test_what_pandas_compresses(tmp_path, packing):
    FRAME.to_csv(path := tmp_path / f"a.csv.{packing}", index=False)
    assert is_the_sample(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=r"a\.csv\..* is damaged"):
        rows_of(path)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.parquet.zst", "a.jsonl.lz4"])
def test_what_pyarrow_compresses(tmp_path, name):
    with pa.output_stream(path := tmp_path / name) as file:
        file.write(FRAME.to_parquet() if "parquet" in name else LINES.encode())
    assert is_the_sample(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="is damaged"):
        rows_of(path)


def test_a_zip_file_is_read_as_the_one_file_that_it_shows(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "Archive.zip", "w") as archive:
        for name in ("data/", "__MACOSX/data/._a.jsonl", "data/.DS_Store"):
            archive.writestr(name, "")
        archive.writestr("data/a.jsonl", LINES)
    assert is_the_sample(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CSV)
    with pytest.raises(InputError, match=r"holds 'data/a\.jsonl', 'b\.csv'\. Unpack it"):
        rows_of(path)


@pytest.mark.parametrize("name", ["rows.xls", "rows.ods"])
def test_other_spreadsheets(name):
    table = read_table(path := Path(__file__).parent / "fixtures" / name, "val")
    assert is_the_sample(path)
    assert (str(table.cells("id")), table.where(0)) == ("[1, 2, 3, 4, 5]", f"{path}, row 3")


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ", "])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("comments", [None, "# ", ""])
def test_savetxt(tmp_path, name, delimiter, comments):
    names = ["p_a", "p_b", "p_c", "label"]
    header = {} if comments is None else {"header": delimiter.join(names), "comments": comments}
    np.savetxt(path := tmp_path / name, MATRIX, delimiter=delimiter, **header)
    assert read_table(path, "val").names == (names if header else ["1", "2", "3", "4"])
    assert (numbers(path) == MATRIX).all()


@pytest.mark.parametrize("matrix", [MATRIX, MATRIX[:1], MATRIX[:, :1]])
def test_savetxt_with_padding_and_comments(tmp_path, matrix):
    np.savetxt(
        path := tmp_path / "a.txt", matrix, fmt="%25.17g", header="what my model gave, once", footer="The end"
    )
    assert numbers(path).tolist() == matrix.tolist()


def test_npy(tmp_path):
    np.save(path := tmp_path / "a.npy", MATRIX.astype(">f8"))
    assert (numbers(path) == MATRIX).all() and not read_table(path, "val").header
    assert [len(chunk) for chunk in stream_table(path, "val", 2)] == [2, 2, 1]
    np.save(path, np.rec.fromarrays([TEXTS, np.array(LABELS, "S")], names="text,label"))
    assert is_the_sample(path)
    np.save(path, TEXTS)
    assert rows_of(path, labels="none").texts == TEXTS


@pytest.mark.parametrize(
    ("unnamed", "named"),
    [
        ([LOGITS, TARGETS], {}),
        ([], {"logits": LOGITS, "labels": np.array(TARGETS)[:, None], "seed": 0}),
        ([], {"y_true": np.eye(3)[TARGETS], "y_pred": LOGITS}),
        ([], {"logits": LOGITS[:, ::-1], "y": LABELS, "classes": MOODS.labels[::-1]}),
    ],
)
def test_npz(tmp_path, unnamed, named):
    np.savez_compressed(path := tmp_path / "a.npz", *unnamed, **named)
    rows = rows_of(path, scores="logits")
    assert (rows.scores.tolist(), rows.targets.tolist()) == (LOGITS.tolist(), TARGETS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"text": np.array(TEXTS, object)}, "pickle can run code"),
        ({"val": LOGITS, "test": LOGITS[:2]}, r"not one table: it holds 'val \(5, 3\)', 'test \(2, 3\)'"),
        ({"logits": np.zeros((2, 2, 2))}, r"shape \(2, 2, 2\)"),
    ],
)
def test_arrays_that_are_no_table(tmp_path, arrays, message):
    np.savez(path := tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_table(path, "val")


def test_a_class_label_keeps_its_names_on_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    classes = datasets.ClassLabel(names=["Positive", "Negative", "Neutral"])
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 2, 0, 1]}).cast_column("label", classes)
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "both")
    assert all(is_the_sample(tmp_path / name) for name in ("a.parquet", "one", "both/test"))
    assert [text for text, _ in open_corpus(tmp_path / "one").passages()] == TEXTS
    with pytest.raises(InputError, match="holds the splits 'test', 'train'"):
        rows_of(tmp_path / "both")
    lists = datasets.Features(text=datasets.Value("string"), label=datasets.Sequence(classes))
    datasets.Dataset.from_dict({"text": ["a text"], "label": [[0]]}, lists).to_parquet(tmp_path / "lists.pq")
    assert rows_of(tmp_path / "lists.pq").targets.tolist() == [2]
    data.cast_column("label", datasets.ClassLabel(names=list(MOODS.labels))).to_parquet(
        tmp_path / "b.parquet"
    )
    with pytest.raises(InputError, match="do not name their classes alike"):
        rows_of(tmp_path / "*.parquet")


def r_table(separator):
    rows = [
        [str(2 * row + 3), text, label] for row, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True))
    ]
    quoted = (['"' + cell.replace('"', '\\"') + '"' for cell in row] for row in [["text", "label"], *rows])
    return "".join(separator.join(row) + "\n" for row in quoted)


@pytest.mark.parametrize(
    "content",
    [
        pd.read_csv(io.StringIO(FRAME.to_csv()), dtype=str, keep_default_na=False).to_csv(),
        pd.concat([FRAME[:2], FRAME[2:]], keys=[0, 1]).to_csv(),
        FRAME.to_csv(sep="\t", index_label=False),
        *map(r_table, " \t,"),
    ],
)
def test_index_columns_and_row_names(save, content):
    assert is_the_sample(save(content))


def test_one_column_beside_an_index(save):
    assert rows_of(save(FRAME.text.to_csv()), labels="none").texts == TEXTS
    scores = pd.DataFrame({"p": [0.25, 0.5]}, index=[[0, 0], [7, 3]])
    assert read_table(save(scores.to_csv()), "val").cells("p") == ["0.25", "0.5"]
    assert read_table(save(scores.to_csv(index=False)), "val").cells("p") == ["0.25", "0.5"]
    assert read_table(save('"p" "label"\n"Fiat 128" 0.25 1\n"Valiant" 0.5 0\n'), "val").cells("p") == [
        "0.25",
        "0.5",
    ]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("a;b\n1,234;-0,5\n", [[1.234, -0.5]]),
        ('a,b\n"1,234","-0,5"\n', [[1.234, -0.5]]),
        ("logit\n1,5\n-2,25\n0,75\n", [[1.5], [-2.25], [0.75]]),
        ("p\n0,25\n", [[0.25]]),
        ("1,25;-0,5\n", [[1.25, -0.5]]),
        ("a;b\n0.25;1.234\n0,5;0,125\n1;0.5\n", [[0.25, 1.234], [0.5, 0.125], [1, 0.5]]),
    ],
)
def test_one_row_with_a_decimal_comma(save, content, values):
    assert numbers(save(content)).tolist() == values


@pytest.mark.parametrize("content", ["a;b\n1,234;2\n", "a;b\n0.5;1\n1,234;2\n", "a;b\n0,5;1\n1.234;2\n"])
def test_a_mark_that_may_part_thousands_is_refused(save, content):
    with pytest.raises(InputError, match="no thousands marks"):
        numbers(save(content))


def test_an_unquoted_decimal_comma_makes_no_row_name(save):
    with pytest.raises(InputError, match=r"line 2.*3 fields.*decimal comma"):
        numbers(save("logit,label\n2,25,1\n"))


def test_mmlu(save):
    rows = [["Sum", "class", "y", "value", "id", "B"], ["What is 2 + 2?", "None", "3", "4", "5", "C"]]
    for grid, answers in ((rows, [1, 2]), (rows[::-1], [2, 1])):
        path = save(delimited(grid))
        assert has_options(read_table(path, "val"))
        found = rows_of(path, Task("multiclass", LETTERS[:4], options=True))
        assert found.targets.tolist() == answers
        assert any("What is 2 + 2?\nA. None\nB. 3\nC. 4\nD. 5" in text for text in found.texts)


LONG = [f"This is text number {row}, and it is a long one." for row in range(6)]


@pytest.mark.parametrize(
    "grid",
    [
        [["Hi", "neutral"], *([text, "positive"] for text in LONG)],
        [["review", "positive"], *([text, "positive"] for text in LONG)],
        [["question", "1"], *([text, "0"] for text in LONG)],
        [["Hi", "NA"], *([text, "3"] for text in LONG)],
        [["Hi", "#DIV/0!"], *([text, "3"] for text in LONG)],
        [[LONG[0], "about 3"], *([text, "3"] for text in LONG)],
        [["Hi", "neutral|positive"], *([text, "positive"] for text in LONG)],
        [["Thanks", "ann"], *([text, name] for text, name in zip(LONG, "bcdefg", strict=True))],
        [["Thanks", "web"], *([text, "mail"] for text in LONG)],
        [["thank_you"], *([text] for text in LONG)],
    ],
)
def test_a_short_first_text_is_no_header(save, grid):
    path = save(delimited(grid))
    chunks = list(stream_inputs(path, ["text"], 3, MOODS.labels))
    assert [row for chunk in chunks for row in chunk.frame.to_numpy().tolist()] == grid
    assert np.concatenate([chunk.lines for chunk in chunks]).tolist() == list(range(1, 8))
    assert len(read_table(path, "ood", Expected(labels=MOODS.labels, labelled=False))) == 7


def test_a_familiar_word_may_be_the_first_of_plain_lines(save):
    path = save("\n".join(["question", *LONG * 9]), "a.txt")
    assert len(next(stream_inputs(path, ["text"]))) == 55
    assert len(next(stream_inputs(path, ["question"]))) == 54


def test_unfamiliar_names_are_a_header_where_something_shows_it(save):
    path = save(delimited([["Nachricht", "Urteil"], *([text, "positive"] for text in LONG)]))
    assert next(stream_inputs(path, ["Nachricht"])).header
    assert next(stream_inputs(path, ["text"], labels=MOODS.labels)).header
    path = save(delimited([["Nachricht", "Kanal"], *([text, "mail"] for text in LONG * 5)]))
    assert next(stream_inputs(path, ["text"], labels=MOODS.labels)).header
