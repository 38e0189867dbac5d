"""A CSV of products' shapes, as people save them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

import torch

from tilewright.core import Policy, Spec
from tilewright.core.dtype_names import dtype_named, find_dtype, means_tf32
from tilewright.core.dtypes import FLOATS, FP8, short_name
from tilewright.core.spec import SMALL_STORAGE_BYTES
from tilewright.kernels.hints import INT32_REACH
from tilewright.runtime.formats.workload import Call

MOST_CHARACTERS = 2**20
MOST_ROWS = 10_000

_SIZES = ("m", "n", "k")
_LAYOUTS = ("nt", "nn", "tn", "tt")
_COLUMNS = {
    **{name: name for name in (*_SIZES, "layout")},
    **dict.fromkeys(("dtype", "type", "datatype", "precision"), "dtype"),
    **dict.fromkeys(("batch", "b", "batches", "batchsize", "batchcount"), "batch"),
}
_TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_DELIMITERS = "\t;, "  # a comma may also group digits, so it loses a tie
# Spreadsheets may add ".0", or group the digits. "4.096" could be either, and is refused.
_WHOLE_NUMBER = re.compile(r"(\d{1,18}|\d{1,3}(?:[,\s']\d{3}){1,5})(?:[.,]00?)?")
# What a person may have meant as a size, such as -1, 4k, 4.10E+03 or 8x16x32. A row of these is no title.
_LIKE_A_SIZE = re.compile(r"[-+]?\d[\d.,\s']*(?:k|e[-+]?\d+|(?:[x*]\d+)+)?", re.IGNORECASE)


class ShapeList(NamedTuple):
    calls: dict[int, Call]  # by line
    ignored_columns: list[str]


def parse(text: str, default_dtype: str) -> ShapeList:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it is over the limit of {MOST_CHARACTERS // 1024:,} KiB for a list of shapes")
    header, rows = _split_header([] if "\0" in text else _rows(text))
    header = header or _commented_header(text)
    if not rows:
        raise ValueError("it holds no shapes; each row needs M, N and K. If it is a spreadsheet, save it as CSV")
    if len(rows) > MOST_ROWS:
        raise ValueError(f"it has {len(rows):,} rows, and the limit is {MOST_ROWS:,}")
    columns = [_column(title) for title in header]
    calls = {}
    for line, cells in rows:
        try:
            if cells[0].lower().rstrip(":") in _TOTALS:
                raise ValueError(f"{cells[0]!r} looks like a row of totals; delete it, or give it another name")
            calls[line] = _call(_by_header(columns, cells) if header else _by_content(cells), default_dtype)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
    return ShapeList(calls, [title for title, column in zip(header, columns) if title and not column])


_Rows = list[tuple[int, list[str]]]


def _commented_header(text: str) -> list[str]:
    """NumPy writes its header as a comment, and a first column may be titled "#". Either says which size is which."""
    for comment in re.findall(r"^ *#(.*)", text, re.MULTILINE):
        titles = re.split(r"[,;\t]", comment) if re.search(r"[,;\t]", comment) else comment.split()
        if sorted(column for column in map(_column, titles) if column in _SIZES) == sorted(_SIZES):
            return [title.strip() for title in titles]
    return []


def _rows(text: str) -> _Rows:
    lines = ["" if line.lstrip().startswith("#") else line + "\n" for line in text.split("\n")]
    sample = [line for line in lines if line.strip()][:100]
    # Any label may hold spaces, so they separate cells only where nothing else does.
    shapes = [line for line in sample if len(re.findall(r"\d+", line)) >= len(_SIZES)]
    scores = {mark: sum([line.count(mark) >= 2 for line in shapes]) for mark in _DELIMITERS[:-1]}
    if any(scores.values()):
        delimiter = max(scores, key=lambda mark: scores[mark])
    else:
        delimiter = next((mark for mark in _DELIMITERS if sample and mark in sample[-1]), ",")
    return [(line, cells) for line, cells in _split(lines, delimiter) if any(cells)]


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if "\n" in "".join(cells) and reader.line_num == len(lines):
                raise csv.Error("a quote is never closed")
            yield start, [cell.strip() for cell in cells]
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start}: {error}") from error


def _column(title: str) -> str | None:
    return _COLUMNS.get(re.sub(r"\(.*|[\W_]", "", title.lower()))


def _split_header(rows: _Rows) -> tuple[list[str], _Rows]:
    """What stands above the header, or above the first shape, is a title unless it holds sizes."""
    # Above a whole header, only a whole shape is no title.
    above = takewhile(lambda row: _count_sizes(row[1]) < len(_SIZES), rows)
    start = next((index for index, row in enumerate(above) if set(_SIZES) <= set(map(_column, row[1]))), 0)
    for index, (line, cells) in enumerate(rows[start:], start):
        columns = [column for column in map(_column, cells) if column]
        if len(set(columns) & set(_SIZES)) >= 2:
            for name in (*_SIZES, *columns):
                if columns.count(name) != 1:
                    fault = "more than one" if name in columns else "no"
                    raise ValueError(f"line {line}: the header has {fault} column for {name.upper()}")
            return cells, rows[index + 1 :]
        if _LIKE_A_SIZE.fullmatch(next(filter(None, cells))) or _count_sizes(cells) >= 2:
            return [], rows[index:]
    return [], []


def _count_sizes(cells: list[str]) -> int:
    return sum([_LIKE_A_SIZE.fullmatch(cell) is not None for cell in cells])


def _by_header(columns: list[str | None], cells: list[str]) -> dict[str, str]:
    if any(cells[len(columns) :]):
        raise ValueError(f"there are {len(cells)} cells, and the header has {len(columns)}")
    return {column: cell for column, cell in zip(columns, cells) if column and cell}


def _by_content(cells: list[str]) -> dict[str, str]:
    cells = cells[cells.index(next(filter(None, cells))) :]
    row = {name: cell for name, cell in zip(_SIZES, cells) if cell}
    for cell in filter(None, cells[len(_SIZES) :]):
        column = "layout" if cell.lower() in _LAYOUTS else "dtype" if find_dtype(cell) else None
        if column is None or column in row:
            raise ValueError(
                f"with no header, a row is M, N, K and perhaps a dtype and a layout, which leaves {cell[:40]!r}; "
                "add a header such as batch,M,N,K"
            )
        row[column] = cell
    return row


def _size(name: str, cell: str | None) -> int:
    if cell is None:
        raise ValueError(f"{name} is missing")
    match = _WHOLE_NUMBER.fullmatch(cell)
    size = int(re.sub(r"\D", "", match[1])) if match else 0
    if not 1 <= size <= INT32_REACH:
        raise ValueError(f"{name} must be a whole number from 1 to {INT32_REACH:,}, not {cell[:40]!r}")
    return size


def _call(row: dict[str, str], default_dtype: str) -> Call:
    m, n, k = (_size(name.upper(), row.get(name)) for name in _SIZES)
    batch, layout = _size("batch", row.get("batch", "1")), row.get("layout", "nt").lower()
    dtype = dtype_named(dtype_name := row.get("dtype", default_dtype))
    if layout not in _LAYOUTS:
        raise ValueError(f"the layout must be NT, NN, TN or TT, not {row['layout'][:40]!r}")
    if dtype not in FLOATS | FP8:
        raise ValueError(f"there is no product of {short_name(dtype)}")

    x, w = _matrix(0, dtype, batch, m, k, layout[0] == "t"), _matrix(1, dtype, batch, k, n, layout[1] == "t")
    policy = Policy("all", tf32=means_tf32(dtype_name))
    if dtype in FLOATS:
        return Call("mm" if batch == 1 else "bmm", (x, w), policy)
    if batch > 1:
        raise ValueError("PyTorch has no batched fp8 product")
    scales = Spec(2, torch.float32, (), ()), Spec(3, torch.float32, (), ())
    return Call("_scaled_mm", (x, w, *scales, None, None, torch.bfloat16, False), policy)


def _matrix(slot: int, dtype: torch.dtype, batch: int, rows: int, columns: int, transposed: bool) -> Spec:
    shape, strides = (batch, rows, columns), (rows * columns, *((1, rows) if transposed else (columns, 1)))
    small = batch * rows * columns * dtype.itemsize <= SMALL_STORAGE_BYTES
    return Spec(slot, dtype, shape[batch == 1 :], strides[batch == 1 :], small_storage=small)
