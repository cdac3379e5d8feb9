"""A file's target column to class codes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES
from tfmcache.streams.cells import is_missing, tidy
from tfmcache.streams.labels import LabelCodes
from tfmcache.streams.table import Note

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?|[-+]?\d+[eE]-\d+")
_MOST_FRACTIONS = 20  # Enough for ratings in half stars.
_ADVICE = "tfmcache predicts classes, so name the label column with --target, or bin the values"


class Target:
    """Labels are compared as text, so that every file format gives the same classes."""

    def __init__(self, note: Note, place: str = "line") -> None:
        self.classes = LabelCodes()
        self._note, self._place = note, place

    def codes(self, labels: Sequence[Any], lines: Sequence[int]) -> np.ndarray:
        """(rows,), with -1 for no label."""
        names = {label: _name(label) for label in dict.fromkeys(labels)}
        fractions = [
            n for n in dict.fromkeys([*self.classes.labels, *names.values()]) if _FRACTION.fullmatch(n)
        ]
        if len(fractions) > _MOST_FRACTIONS or (lines[0] < 100 and len(fractions) > max(4, len(labels) / 2)):
            examples = ", ".join(fractions[:3])
            raise InputError(f"the target looks continuous, with values such as {examples}; {_ADVICE}")
        codes = {}
        for label, name in names.items():
            if name and name not in self.classes.labels:
                self._check_new(name, f"{self._place} {lines[labels.index(label)]}")
            codes[label] = self.classes.code(name) if name else -1
        return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))

    def _check_new(self, name: str, where: str) -> None:
        if len(self.classes) == MAX_CLASSES:
            raise InputError(
                f"{where}: with {name[:40]!r} the target has more than {MAX_CLASSES} values, "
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
