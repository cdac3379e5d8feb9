"""A text column's number and date formats, which only the column as a whole can settle."""

import datetime as dt
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.cells import MISSING_TEXT, read_value
from tfmcache.streams.table import Note
from tfmcache.streams.values import Column

_GROUPING = {".": ", '\xa0\u202f", ",": ". '\xa0\u202f"}  # by decimal mark
_NUMBER = {
    mark: re.compile(
        rf"[-+\u2212]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d+)?(?<=\d)"
    )
    for mark, group in _GROUPING.items()
}
_TO_PLAIN = {mark: str.maketrans(mark, ".", group) for mark, group in _GROUPING.items()}
_WITH_UNIT = re.compile(r"([$€£¥]?) ?([-+\u2212]?\d(?:[\d.,'\s]*\d)?)(\s?[%$€£¥]|\s?°[CF]?|\s[^\W\d][\w/]*|)")
DECORATED_NUMBER = re.compile(
    rf"[-+($€£¥\s]*({_NUMBER['.'].pattern}|{_NUMBER[','].pattern})([-)%$€£¥]|\s[^\W\d]\S*)?\s*"
)
_ADDRESS = re.compile(r"\d+(\.\d+){3}")  # 192.168.100.200 is no proof of points between thousands.
_AS_NAN = dict.fromkeys(MISSING_TEXT, "nan")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\3\d{4}|\d\d?/\d\d?/\d\d"
    r"|[A-Za-z]{3,9} \d\d?,? \d{4})([ T,]+\d\d?:\d\d.*)?"
)


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that the cells prove: "12,5" and "1.234,5" do, "1,234" does not."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        marks = [mark for mark in votes if _NUMBER[mark].fullmatch(cell)]
        if len(marks) == 1 and not _ADDRESS.fullmatch(cell):
            votes[marks[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


@dataclass
class TextColumn:
    """Reads one column a batch at a time, and holds later batches to the format of the first."""

    name: str
    note: Note
    usual_decimal: str | None  # what the file's other columns prove
    decimal: str | None = None
    date_format: str | None = None
    as_text: str = "--text"  # how else a cell that is no number could be read
    _unit: tuple[str, str] | None = None  # before and after every number
    _dated: bool = False
    _numbers_less_words: int = 0  # counts each batch's distinct cells
    _has_values: bool = False
    _first_word: tuple[int, str] | None = None
    _known_mixed: bool = False

    def read(self, cells: Sequence[str], lines: Sequence[int]) -> Column:
        if (numbers := self._plain_numbers(cells)) is not None:
            if not np.isnan(numbers).all():
                self._numbers_less_words += len(numbers)
                self._check_mixture({"": 0.0}, cells, lines)
            return numbers
        present = {}  # Each distinct cell is read once.
        for cell in dict.fromkeys(cells):
            if (value := read_value(cell)) == value:
                present[cell] = value
        words = [cell for cell, value in present.items() if isinstance(value, str)]
        if self._dated or (not self._has_values and 2 * sum(map(self._is_like_date, words)) > len(words)):
            values = self._dates(words, cells, lines)
        else:
            values = self._numbers(list(present), cells, lines)
        self._check_mixture(present | values, cells, lines)
        read = {cell: values.get(cell, value) for cell, value in present.items()}
        if all(isinstance(value, float) for value in read.values()):
            return np.array([read.get(cell, np.nan) for cell in cells])
        return [values.get(cell, cell) for cell in cells]

    def _plain_numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """The common case at C speed. Whatever is in doubt goes to `read_value` instead."""
        joined = "".join(cells)
        if "_" in joined or self._dated:
            return None
        mark = self.decimal or self.usual_decimal or "."
        if mark == ",":
            if "." in joined:
                return None
            cells = [cell.replace(",", ".") for cell in cells]
        for attempt in (cells, map(_AS_NAN.get, cells, cells)):
            with suppress(ValueError):
                numbers = np.fromiter(map(float, attempt), np.float64, len(cells))
                if mark in joined:
                    self.decimal = mark
                return None if np.isinf(numbers).any() else numbers
        return None

    def _is_like_date(self, word: str) -> bool:
        return bool(
            _DATE.fullmatch(word.strip()) or (self.date_format and _leading_dates([word], self.date_format))
        )

    def _numbers(self, distinct: list[str], cells: Sequence[str], lines: Sequence[int]) -> dict[str, Any]:
        """The cells that are numbers with a unit, thousands marks or a decimal comma."""
        parts = {cell: match for cell in distinct if (match := _WITH_UNIT.fullmatch(cell.strip()))}
        self._numbers_less_words += 2 * len(parts) - len(distinct)
        if self._numbers_less_words < 0:
            return {}  # In a column of text, "1,000" is text too.
        if self._unit is None and distinct:
            units = {(match[1], match[3]) for match in parts.values()}
            self._unit = units.pop() if len(units) == 1 and len(parts) == len(distinct) else ("", "")
        bare = {cell: cell.strip() for cell in distinct}
        bare |= {cell: match[2] for cell, match in parts.items() if (match[1], match[3]) == self._unit}
        self.decimal = self.decimal or decimal_mark(bare.values())
        mark = self.decimal or self.usual_decimal
        values = {}
        for cell, text in bare.items():
            if _NUMBER[mark or "."].fullmatch(text):
                if mark is None and "," in text:
                    raise self._error(
                        cell, cells, lines, "has a comma for thousands or decimals", "--decimal"
                    )
                if isinstance(number := read_value(text.translate(_TO_PLAIN[mark or "."])), float):
                    values[cell] = number
            elif mark == "," and _NUMBER["."].fullmatch(text):
                raise self._error(
                    cell, cells, lines, "has a decimal point among decimal commas", self.as_text
                )
        return values

    def _dates(self, words: list[str], cells: Sequence[str], lines: Sequence[int]) -> dict[str, Any]:
        if not words:
            return {}
        example = next(filter(self._is_like_date, words), words[0]).strip()
        formats = [self.date_format] if self.date_format else _date_formats(example)
        readings = {form: _leading_dates(words, form) for form in formats}
        form = max(readings, key=lambda form: len(readings[form]), default=None)
        dates = readings[form] if form else []
        if not formats and not self._dated:
            return {}  # It only looked like a date.
        if len(dates) < len(words):
            raise self._error(words[len(dates)], cells, lines, f"is no date like {form}", "--date-format")
        if any(len(other) == len(dates) and other != dates for other in readings.values()):
            hint = " or ".join(f"--date-format '{form}'" for form in formats)
            raise self._error(words[0], cells, lines, "may have the day or the month first", hint)
        self._dated = True
        if sum(len(other) == len(dates) for other in readings.values()) == 1:
            self.date_format = form
        return dict(zip(words, dates, strict=True))

    def _check_mixture(self, values: dict[str, Any], cells: Sequence[str], lines: Sequence[int]) -> None:
        """Text among numbers is reported; a number that would be taken for a category is refused."""
        if self._known_mixed:
            return
        words = [cell for cell, value in values.items() if isinstance(value, str)]
        self._has_values |= len(words) < len(values)
        if (
            words
            and self._has_values
            and not self._first_word
            and all(map(DECORATED_NUMBER.fullmatch, words))
        ):
            raise self._error(words[0], cells, lines, "is not written like the other numbers", self.as_text)
        if words and not self._first_word:
            self._first_word = lines[cells.index(words[0])], words[0]
        if self._first_word and self._has_values:
            self._known_mixed = True
            line, word = self._first_word
            self.note(
                f"line {line}: column {self.name!r} mixes numbers with categories such as {word[:40]!r}"
            )

    def _error(
        self, cell: str, cells: Sequence[str], lines: Sequence[int], fault: str, fix: str
    ) -> InputError:
        where = f"line {lines[cells.index(cell)]}: {cell.strip()[:40]!r} in column {self.name!r}"
        return InputError(f"{where} {fault}; correct it, or pass {fix}")


def _date_formats(example: str) -> list[str]:
    if re.fullmatch(r"\d\d?/\d\d?/\d\d( \d\d?:\d\d(:\d\d)?)?", example):  # pandas guesses no short years.
        clock = ["", " %H:%M", " %H:%M:%S"][example.count(":")]
        return ["%m/%d/%y" + clock, "%d/%m/%y" + clock]
    from pandas.tseries.api import guess_datetime_format  # Slow to import, and rarely needed.

    # Nobody writes the day before the month after a year, or the month first with dots.
    orders = [False] if example[:4].isdigit() else [True] if "." in example[:3] else [False, True]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, dayfirst=day_first) for day_first in orders]
    return [form for form in dict.fromkeys(guesses) if form]


def _leading_dates(texts: list[str], form: str) -> list[dt.datetime]:
    """The texts as dates, up to the first that does not fit."""
    dates = []
    with suppress(ValueError):
        for text in texts:
            dates.append(dt.datetime.strptime(text.strip(), form))
    return dates
