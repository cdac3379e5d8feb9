"""A file's target column: to class codes, or to numbers."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES
from tfmcache.streams.cells import MISSING_TEXT, is_missing, read_value, tidy
from tfmcache.streams.formats import DECORATED_NUMBER, TextColumn
from tfmcache.streams.labels import LabelCodes
from tfmcache.streams.table import Note, Table
from tfmcache.streams.values import Column

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")
_INFINITY = re.compile(r"\s*[-+\u2212]?inf(inity)?\s*", re.IGNORECASE)
_MOST_FRACTIONS = 20  # Enough for ratings in half stars.
_FEW_NUMBERS = 10  # classes that are hardly meant as amounts, such as digits


class Continuous(InputError):
    """A target that began like classes has turned out to hold amounts."""


class Target:
    """Labels are compared as text, so that every file format gives the same classes."""

    def __init__(self, name: str, table: Table, note: Note, task: str | None) -> None:
        self.name, self.task, self.classes = name, task, LabelCodes()
        self._is_guess, self._note, self._place = task is None, note, table.place
        self._no_label = MISSING_TEXT if table.textual else {""}

    def settle_task(self, first: Sequence[Column], is_whole: bool) -> None:
        """From the column's first batches. Whatever can be classes is."""
        if self._is_guess:
            names = {_name(cell) for column in first for cell in set(_cells(column))} - self._no_label
            most = min(_MOST_FRACTIONS, max(4, sum(map(len, first)) / 2)) if is_whole else _MOST_FRACTIONS
            self.task = "regression" if _is_continuous(names, most) else "classification"
            if self.task == "classification" and len(names) > _FEW_NUMBERS and _are_numbers(names):
                self._note(f"the numbers in {self.name!r} are read as classes; see --task regression")

    def codes(self, column: Column, lines: Sequence[int]) -> np.ndarray:
        """(rows,), with -1 for no label."""
        labels = _cells(column)
        codes = dict.fromkeys(labels, -1)
        for label in codes:
            if (name := _name(label)) not in self._no_label:
                if name not in self.classes.labels:
                    self._check_new(name, f"{self._place} {lines[labels.index(label)]}")
                codes[label] = self.classes.code(name)
        return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))

    def numbers(self, column: Column, lines: Sequence[int], text: TextColumn) -> np.ndarray:
        """(rows,), with NaN for no target."""
        read = text.read(column, lines) if type(column) is tuple else column
        cells = read if isinstance(read, np.ndarray) else list(map(read_value, read))
        if not isinstance(cells, np.ndarray):
            cells = np.array([cell if isinstance(cell, float) else np.inf for cell in cells])
        y = cells.astype(np.float64)
        for row in np.flatnonzero(~np.isfinite(y)).tolist():  # A feature's infinity is read as missing.
            if np.isinf(y[row]) or _INFINITY.fullmatch(str(column[row])) or type(column[row]) is int:
                raise InputError(
                    f"{self._place} {lines[row]}: {str(column[row]).strip()[:40]!r} in the target "
                    f"{self.name!r} is not a finite number; correct it, or leave the cell empty"
                )
        return y

    def _check_new(self, name: str, where: str) -> None:
        known, start = self.classes.labels, f"{where}: with {name[:40]!r} the target {self.name!r}"
        if self._is_guess and _is_continuous([*known, name], _MOST_FRACTIONS):
            raise Continuous(f"{start} looks continuous, unlike in the first rows; pass --task regression")
        if len(known) == MAX_CLASSES:
            raise InputError(f"{start} has more than {MAX_CLASSES} classes; see --target and --task")
        if twin := next((other for other in known if _loosely(other) == _loosely(name)), None):
            self._note(f"{where}: the label {name!r} is a class of its own beside {twin!r}")


def _is_continuous(names: Collection[str], most_fractions: float) -> bool:
    fractions = sum(bool(_FRACTION.fullmatch(name)) for name in names)
    return fractions > most_fractions or (len(names) > MAX_CLASSES and _are_numbers(names))


def _are_numbers(names: Collection[str]) -> bool:
    """Mostly, so that a mistyped one is named later."""
    return 2 * sum(bool(DECORATED_NUMBER.fullmatch(name)) for name in names) > len(names)


def _cells(column: Column) -> Sequence[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else column


def _name(label: Any) -> str:
    text = "" if is_missing(label) else tidy(str(label))
    # pandas writes 1 as 1.0 in a column that has gaps.
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
