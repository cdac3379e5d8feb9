"""A file's target column to class codes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES
from tfmcache.streams.cells import MISSING_TEXT, is_missing, tidy
from tfmcache.streams.labels import LabelCodes
from tfmcache.streams.table import Note, Table
from tfmcache.streams.values import Column

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")
_MOST_FRACTIONS = 20  # Enough for ratings in half stars.
_ADVICE = "tfmcache predicts classes, so name the label column with --target, or bin the values"


class Target:
    """Labels are compared as text, so that every file format gives the same classes."""

    def __init__(self, name: str, table: Table, note: Note) -> None:
        self.classes = LabelCodes()
        self._name, self._note, self._place = name, note, table.place
        self._no_label = MISSING_TEXT if table.textual else {""}

    def codes(self, column: Column, lines: Sequence[int]) -> np.ndarray:
        """(rows,), with -1 for no label."""
        labels = column.tolist() if isinstance(column, np.ndarray) else column
        codes = dict.fromkeys(labels, -1)
        for label in codes:
            if (name := _name(label)) not in self._no_label:
                if name not in self.classes.labels:
                    self._check_new(name, f"{self._place} {lines[labels.index(label)]}")
                codes[label] = self.classes.code(name)
        self.refuse_fractions(_MOST_FRACTIONS)
        return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))

    def refuse_fractions(self, most: float) -> None:
        fractions = list(filter(_FRACTION.fullmatch, self.classes.labels))
        if len(fractions) > most:
            examples = f"with values such as {', '.join(fractions[:3])}"
            raise InputError(f"the target {self._name!r} looks continuous, {examples}; {_ADVICE}")

    def _check_new(self, name: str, where: str) -> None:
        self.refuse_fractions(_MOST_FRACTIONS)
        if len(self.classes) == MAX_CLASSES:
            raise InputError(
                f"{where}: with {name[:40]!r} the target {self._name!r} has more than {MAX_CLASSES} values, "
                f"so it looks continuous or like an identifier; {_ADVICE}"
            )
        if twin := next((known for known in self.classes.labels if _loosely(known) == _loosely(name)), None):
            self._note(f"{where}: the label {name!r} is a class of its own beside {twin!r}")


def _name(label: Any) -> str:
    text = "" if is_missing(label) else tidy(str(label))
    # pandas writes 1 as 1.0 in a column that has gaps.
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")
