"""CSV, TSV and their relatives."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, repeat, tee

from tfmcache.errors import InputError
from tfmcache.streams.layout import NumberedRow, TableLayout, find_layout, is_value
from tfmcache.streams.table import SAMPLE_ROWS, Note, ReadOptions, Table, transposed

_SEPARATORS = "\t;|,"  # The comma loses ties, because decimal commas also split every line evenly.
_SPACED_NUMBER = re.compile(r"\d\.\d+ [-+]?\d|\d  +\S")  # two cells, unlike "1 234" and "12.5 kg"


def read_delimited(head: Sequence[str], rest: Iterable[str], options: ReadOptions, note: Note) -> Table:
    """`head` is the first lines. A space as the separator stands for any run of spaces and tabs."""
    filled = [line.strip("\r\n ") for line in head if line.strip()] or [""]
    separator = options.separator or _find_separator(filled)
    lines: Iterable[str] = chain(head, rest)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    for ending in set(";,|") - {separator}:
        if 2 * sum(line.endswith(ending) for line in filled) > len(filled):
            lines = map(re.compile(rf"(?<![{ending}])[{ending}]+(?=\s*$)").sub, repeat(""), lines)
    quote = _find_quote(filled, separator)
    edge = re.escape(separator)
    if any(re.search(rf"(^|{edge}){quote}[^{quote}]*\\{quote}[^{quote}{edge}]", line) for line in filled):
        lines = (line.replace("\\" + quote, quote * 2) for line in lines)  # as Spark and Weka escape quotes
    rows = _split(lines, separator, quote)
    if not (sample := list(islice(rows, SAMPLE_ROWS))):
        raise InputError("the file is empty")
    layout = find_layout(sample, options, note)
    data = _data_rows(_without_totals(chain(sample, rows), note), layout, separator)
    return Table(layout.names, transposed(data, layout.names), textual=True)


def _find_separator(lines: Sequence[str]) -> str:
    """The separator that splits the most lines into the same number of cells."""
    if hint := re.fullmatch(r'"?sep=(.)"?', lines[0]):  # Excel's convention
        return hint[1]
    tabs = {line.count("\t") for line in lines}
    lined_up = len(tabs) > 1 or (tabs != {0} and all(map(_SPACED_NUMBER.search, lines[1:] or lines)))
    if lined_up and len({len(line.split()) for line in lines}) == 1:
        return " "

    def even_lines(separator: str) -> int:
        widths: Counter[int] = Counter()
        quote, done = _find_quote(lines, separator), 0
        reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
        with suppress(csv.Error):  # Reported with its line when the rows are read.
            for row in reader:
                widths[len(row)] += any(row[1:]) * (reader.line_num - done)
                done = reader.line_num
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=even_lines)
    return " " if even_lines(" ") > 2 * even_lines(best) else best


def _find_quote(lines: Sequence[str], separator: str) -> str:
    edge, text = f"[{re.escape(separator)}\n]", "\n".join(["", *lines, ""])
    return "'" if re.search(f"{edge} ?'[^'\n]*'{edge}", text) and not re.search(f'{edge} ?"', text) else '"'


def _split(lines: Iterable[str], separator: str, quote: str) -> Iterator[NumberedRow]:
    """The rows that are not blank."""
    (lines, again), width = tee(lines), 0
    # Without `strict`, a stray quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    for first in again:
        number, fault = reader.line_num + 1, None
        try:
            rows = [next(reader)]
        except csv.Error as error:
            fault = error
        if fault or reader.line_num > number:
            spanned = [first, *islice(again, reader.line_num - number)]
            plain = _with_quotes_as_text(spanned, separator, quote)
            if plain and (fault or len(plain[0]) == width):
                rows = plain
            elif fault:
                raise InputError(
                    f"line {number}: a quote is unclosed or misplaced, or a cell too long ({fault})"
                )
        for cells in rows:
            if cells and (cells[0].strip() or _is_filled(cells)):
                width = len(cells)
                yield number, cells
            number += 1


def _with_quotes_as_text(lines: list[str], separator: str, quote: str) -> list[list[str]] | None:
    """Most TSV is written without quoting, so there a quote may open a text and never close."""
    rows = [line.rstrip("\r\n").split(separator) for line in lines]
    widths = {len(row) for row in rows if _is_filled(row)}
    has_quoted_cell = any(cell[:1] == cell[1:][-1:] == quote for cell in map(str.strip, rows[0]))
    could_be_text = separator == "\t" or (separator != " " and lines[0].count(quote) % 2 == 0)
    fits = len(widths) == 1 and widths != {1} and max(map(len, chain(*rows))) <= csv.field_size_limit()
    return rows if could_be_text and fits and not has_quoted_cell else None


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _without_totals(rows: Iterator[NumberedRow], note: Note) -> Iterator[NumberedRow]:
    """Leaves out a spreadsheet's closing row of totals."""
    last = next(rows)
    for row in rows:
        yield last
        last = row
    if last[1][0].strip(" :").lower() in ("total", "totals", "grand total", "sum"):
        note(f"skipped line {last[0]} as a row of totals")
    else:
        yield last


def _data_rows(rows: Iterable[NumberedRow], layout: TableLayout, separator: str) -> Iterator[NumberedRow]:
    names, first_line, skipped = layout
    width = len(names) + skipped
    for line, cells in rows:
        if line < first_line:
            continue
        if len(cells) < width or (len(cells) > width and _is_filled(cells[width:])):
            # Typed by hand: a tab too many, or spaces for one. One space parts only numbers.
            loose = [part for cell in cells for part in _parts(cell)]
            if separator != "\t" or len(loose) != width:
                raise InputError(f"line {line} has {len(cells)} cells, but the table has {width} columns")
            cells = loose
        if skipped or len(cells) > width:
            cells = cells[skipped:width]
        if cells == names and not names[-1].isdigit():
            raise InputError(f"line {line} repeats the header; remove it")
        yield line, cells


def _parts(cell: str) -> list[str]:
    return (
        cell.split()
        if ":" not in cell and all(map(is_value, cell.split()))
        else re.split("  +", cell.strip())
    )
