"""Where the table is in a delimited file: its header and its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.cells import read_value
from tfmcache.streams.table import Note, ReadOptions

NumberedRow = tuple[int, list[str]]  # line number, cells

_FORMATTED_VALUE = re.compile(r"[-+($€£ ]*\d[\d\s.,:/'-]*[%)$€£]?")
_ORANGE_TYPE = re.compile(r"[cdst]|continuous|discrete|string|text|time|basket|")
_ORANGE_ROLE = re.compile(r"(([cimw]|class|meta|ignore|weight|\w+=\S+)( +|$))*")
_LONGEST_PREAMBLE = 50


class TableLayout(NamedTuple):
    names: list[str]
    first_line: int  # no data comes before this line
    row_names: bool  # each row starts with a cell that is no column


def find_layout(sample: Sequence[NumberedRow], options: ReadOptions, note: Note) -> TableLayout:
    """`sample` is the first rows that are not blank."""
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in sample]
    if options.header is None and _is_orange(dict(rows[:3])):
        raise InputError("lines 2 and 3 hold Orange's column types and roles; remove them, or save as CSV")
    header = _find_header(rows, options, note)
    if header is not None:
        start, body = header, rows[header + 1 :]
    else:
        start = next((i for i, (_, cells) in enumerate(rows) if not _is_title(cells)), 0)
        body = rows[start:]
    if start:
        note(f"skipped what is above line {rows[start][0]} as a title")
    if header is not None and body and set("".join(body[0][1])) <= set("-="):
        note(f"skipped line {body.pop(0)[0]} as a rule under the header")
    if not body:
        raise InputError(f"no rows of data follow line {rows[-1][0]}")

    cells_per_row = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    # Separators at the end of every line make no column.
    width = min(cells_per_row, max(_used_width(cells) for _, cells in body))
    if header is None:
        if options.header is None:
            note(f"line {body[0][0]} looks like data, so the columns are named 1 to {width} (see --header)")
        return TableLayout([str(i + 1) for i in range(width)], body[0][0], row_names=False)

    line, names = rows[header]
    first_cells = [cells[0] for _, cells in body]
    # R leaves out the name of its row names, and pandas leaves it empty.
    unnamed_first = len(names) == width - 1 or (not names[0] and width > 2)
    row_names = unnamed_first and len(set(first_cells)) == len(first_cells)
    if row_names:
        note(f"line {line} has no name for the first column, so it is left out as row names")
        names, width = names[len(names) != width - 1 :], width - 1
    names = names[: max(width, _used_width(names))]
    return TableLayout([name or str(i + 1) for i, name in enumerate(names)], body[0][0], row_names)


def _is_orange(lines: dict[int, list[str]]) -> bool:
    types, roles = lines.get(2, [""]), lines.get(3, [""])
    typed = any(types) and all(map(_ORANGE_TYPE.fullmatch, types))
    marked = any(role.startswith(("class", "meta")) for role in roles)
    return all(map(_ORANGE_ROLE.fullmatch, roles)) and typed + marked + ("" in roles) > 1


def _find_header(rows: Sequence[NumberedRow], options: ReadOptions, note: Note) -> int | None:
    """The index in `rows` of the column names."""
    if options.header is not None:
        found = next((i for i, (line, _) in enumerate(rows) if line == options.header), None)
        if found is None and options.header != 0:
            raise InputError(f"line {options.header} is blank or too far down to be the header")
        return found
    body = [cells for _, cells in rows[len(rows) // 2 :]][:40]
    width = Counter(map(len, body)).most_common(1)[0][0]
    columns = list(zip(*(cells for cells in body if len(cells) == width), strict=True))
    numeric = [sum(map(is_value, column)) > sum(map(_is_word, column)) for column in columns]
    usual_cells = sum(map(any, columns))

    def has_words_for_numbers(cells: list[str]) -> bool:
        aligned = ["", *cells] if len(cells) == width - 1 else cells
        above_numbers = [cell for cell, is_numeric in zip(aligned, numeric, strict=False) if is_numeric]
        return any(map(_is_word, above_numbers)) and not any(map(is_value, cells))

    # Above the data come sparse rows (titles, export details) and rows of names.
    named: list[int] = []
    for i, (_, cells) in enumerate(rows[:_LONGEST_PREAMBLE]):
        sparse = _is_title(cells) or _filled(cells) < usual_cells - 1
        half_full = not _is_title(cells) and 2 * _filled(cells) > usual_cells
        if has_words_for_numbers(cells) and (named or half_full):
            named.append(i)
        elif sparse:
            continue
        elif not named and _stands_out(cells, [c for _, c in rows[i + 1 :] if c != cells], options.target):
            if any(map(is_value, cells)):
                note(f"took line {rows[i][0]} for column names; if it is data, pass --header 0")
            return i
        else:
            break
    if not named:
        return None
    fullest = max(named, key=lambda i: _filled(rows[i][1]))
    if fullest != named[-1]:
        raise InputError(
            f"lines {rows[fullest][0]} and {rows[named[-1]][0]} both look like column names or units; "
            "remove one, or pass --header LINE"
        )
    return fullest


def _stands_out(cells: list[str], below: list[list[str]], target: str | None) -> bool:
    """Whether a row is a header although it has numbers for names, or only text below it."""
    if len(cells) > 2 and cells[:-1] == [str(i) for i in range(len(cells) - 1)]:  # as pandas names columns
        return cells[-1] == str(len(cells) - 1) or all(row[-1] != cells[-1] for row in below)
    columns = [[row[i] for row in below if i < len(row)] for i in range(len(cells))]
    words = [(cell, column) for cell, column in zip(cells, columns, strict=True) if _is_word(cell)]
    new = [cell for cell, column in words if cell not in column]
    if not any(map(is_value, cells)):
        # Identifiers and free text are new in every row, so only columns that repeat can tell.
        telling = [(cell, column) for cell, column in words if 2 * len(set(column)) <= len(column)] or words
        return 2 * sum(cell not in column for cell, column in telling) > len(telling)
    if len(new) < len(words) or not {target, cells[_used_width(cells) - 1]} & {*new}:
        return False
    if any(sum(map(is_value, column)) > sum(map(_is_word, column)) for _, column in words):
        return True
    # The last word may just be a rare class, unless the numbers rise as years or wavelengths do.
    numbers = [value for value in map(read_value, cells) if isinstance(value, float) and value == value]
    steps = np.diff(numbers)
    counts_up = len(steps) > 1 and np.allclose(steps, steps[0], rtol=0.1)
    are_years = all(number in range(1900, 2100) for number in numbers)
    return target in new or bool((steps > 0).all() and (counts_up or are_years or len(steps) > 9))


def is_value(cell: str) -> bool:
    """A number or a date, however it is spelled."""
    value = read_value(cell)
    return bool(_FORMATTED_VALUE.fullmatch(cell)) if isinstance(value, str) else value == value


def _is_word(cell: str) -> bool:
    return isinstance(read_value(cell.strip("-=")), str) and not _FORMATTED_VALUE.fullmatch(cell)


def _is_title(cells: list[str]) -> bool:
    return cells[0].startswith("# ") or (_filled(cells) == 1 and any(map(_is_word, cells)))


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _used_width(cells: list[str]) -> int:
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1]), 0)
