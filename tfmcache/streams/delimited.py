"""CSV, TSV and their relatives."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from tfmcache.errors import InputError
from tfmcache.streams.cells import is_missing, read_value
from tfmcache.streams.formats import TextColumn, decimal_mark
from tfmcache.streams.layout import Layout, Row, find_layout, find_separator
from tfmcache.streams.table import Batch, Note, ReadOptions, choose_target, find_column, transposed

_SAMPLE_ROWS = 200
# Fewer spellings than for features, because "none" and "-" are common names of classes.
_NO_LABEL = {"", "?", "NA", "N/A", "n/a", "<NA>", "#N/A", "NaN", "nan", "NULL", "null", "\\N"}


def read_delimited(lines: Iterator[str], options: ReadOptions, note: Note) -> Iterator[Batch]:
    head = list(islice(lines, _SAMPLE_ROWS))
    rows = _split(chain(head, lines), options.separator or find_separator(head or [""]))
    if not (sample := list(islice(rows, _SAMPLE_ROWS))):
        raise InputError("the file is empty")
    layout = find_layout(sample, options, note)
    target = choose_target(layout.names, options.target)
    as_text = {find_column(layout.names, name) for name in options.text}

    first_cells = (cell for _, cells in sample for cell in cells[:50])
    usual_decimal = decimal_mark(first_cells)
    readers = {
        name: TextColumn(name, note, usual_decimal, options.decimal, options.date_format)
        for name in layout.names
    }
    data = _data_rows(_without_totals(chain(sample, rows), note), layout)
    for numbers, cells in transposed(data, len(layout.names)):
        columns = dict(zip(layout.names, cells, strict=True))
        labels = [None if label.strip() in _NO_LABEL else label for label in columns.pop(target)]
        features = {
            name: _as_categories(column) if name in as_text else readers[name].read(column, numbers)
            for name, column in columns.items()
        }
        yield Batch(features, labels, numbers)


def _as_categories(cells: Iterable[str]) -> list[str]:
    """Marked, so that "007" is not read as 7."""
    return [cell if is_missing(read_value(cell)) else f"#{cell.strip()}" for cell in cells]


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank."""
    # Without `strict`, a stray quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: a quote is unclosed or misplaced, or a cell too long ({error})"
        ) from None


def _without_totals(rows: Iterator[Row], note: Note) -> Iterator[Row]:
    """Leaves out a spreadsheet's closing row of totals."""
    last = next(rows)
    for row in rows:
        yield last
        last = row
    if last[1][0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
        note(f"skipped line {last[0]} as a row of totals")
    else:
        yield last


def _data_rows(rows: Iterable[Row], layout: Layout) -> Iterator[Row]:
    names, first_line, skipped = layout
    width = len(names) + skipped
    for line, cells in rows:
        if line < first_line:
            continue
        if len(cells) != width or skipped:
            if len(cells) < width or "".join(cells[width:]).strip():
                raise InputError(f"line {line} has {len(cells)} cells, but the table has {width} columns")
            cells = cells[skipped:width]
        if cells == names and not names[-1].isdigit():
            raise InputError(f"line {line} repeats the header; remove it")
        yield line, cells
