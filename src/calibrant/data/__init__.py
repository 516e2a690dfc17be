"""Tables, labels and splits, with NumPy and pandas alone."""

from calibrant.core.columns import Columns
from calibrant.data.formats.writing import check_writable_format, table_writer
from calibrant.data.reading import TableLike, read_table, stream_inputs, stream_table
from calibrant.data.rows import Rows, read_rows
from calibrant.data.scored.arrays import array_rows, infer_array_task
from calibrant.data.scored.scores import ScoreKind
from calibrant.data.splits import assign_folds, group_ids, overlap_warnings
from calibrant.data.table import Table
from calibrant.data.targets.label_map import LabelMap, read_label_map
from calibrant.data.targets.tasks import infer_task
from calibrant.data.targets.vocabulary import read_label_names

__all__ = [
    "Columns",
    "LabelMap",
    "Rows",
    "ScoreKind",
    "Table",
    "TableLike",
    "array_rows",
    "assign_folds",
    "check_writable_format",
    "group_ids",
    "infer_array_task",
    "infer_task",
    "overlap_warnings",
    "read_label_map",
    "read_label_names",
    "read_rows",
    "read_table",
    "stream_inputs",
    "stream_table",
    "table_writer",
]
