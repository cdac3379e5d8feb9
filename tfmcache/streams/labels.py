"""Class labels to dense integer codes."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

from tfmcache.errors import InputError
from tfmcache.limits import MAX_CLASSES
from tfmcache.streams.cells import is_missing
from tfmcache.streams.tagged import from_json, to_json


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
            raise InputError(f"the label {y!r} is new, and a stream holds at most {MAX_CLASSES} classes")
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
