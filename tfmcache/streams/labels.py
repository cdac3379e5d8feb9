"""Class labels to dense integer codes, and a regression's targets to floats."""

import math
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any, Self

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES
from tfmcache.streams.cells import is_missing, read_value
from tfmcache.streams.tagged import from_json, to_json

MOST_LEVELS = 20  # fractional labels, such as ratings in half stars; those off the twentieths count twice
REGRESSION_ADVICE = "to predict a number, use StreamRegressor or the checkpoint 'regressor'"


def read_target(y: Any) -> float:
    """A finite number, in any form that a feature may have."""
    if type(y) is float and y - y == 0:
        return y
    with suppress(InputError, ArithmeticError):
        is_boxed = not isinstance(y, Hashable) and getattr(y, "ndim", 1) == 0 and not is_missing(y)
        if type(number := read_value(y.item() if is_boxed else y)) is float and math.isfinite(number):
            return number
    shown = "too large a number" if isinstance(y, int) else reprlib.repr(y)
    raise InputError(f"the target must be a finite number, got {shown}")


def refuse_fractions(known: Sequence[Any], y: Any) -> None:
    """Raises if this new label shows that the labels are measurements."""
    if _fineness(y) and sum(map(_fineness, [*known, y])) > MOST_LEVELS:
        raise InputError(
            f"the labels look continuous, with {y} as yet another fraction: {REGRESSION_ADVICE}. "
            "If they are classes, pass them as text"
        )


def _fineness(label: Any) -> int:
    is_number = isinstance(label, Real | Decimal)
    if not is_number or not abs(label) < 2**52 or label % 1 == 0:
        return 0
    return 1 if abs(math.remainder(float(label) * MOST_LEVELS, 1)) < 1e-4 else 2


class LabelCodes:
    """Numbers labels by first appearance: `labels[code]` is the label as it was first given."""

    def __init__(self) -> None:
        self.labels: list[Any] = []
        self._codes: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def peek(self, y: Hashable) -> int:
        """What `code` would return or raise, without learning the label."""
        if is_missing(y):
            raise InputError(f"the label is missing ({y!r}); learn only from rows that have one")
        try:
            code = self._codes.get(y, len(self.labels))
        except TypeError:
            raise InputError(f"a label must be one hashable value, not a {type(y).__name__}") from None
        if code == MAX_CLASSES:
            limit = f"the label {y!r} is new, and a stream holds at most {MAX_CLASSES} classes"
            raise InputError(f"{limit}; {REGRESSION_ADVICE}" if isinstance(y, Real | Decimal) else limit)
        return code

    def code(self, y: Hashable) -> int:
        code = self.peek(y)
        if code == len(self.labels):
            self._codes[y] = code
            self.labels.append(y)
        return code

    def state(self) -> dict[str, Any]:
        return {"labels": [to_json(label) for label in self.labels]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        codes = cls()
        for label in state["labels"]:
            codes.code(from_json(label))
        return codes
