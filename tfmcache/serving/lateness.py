"""How late a stream's labels are, from how many of them come between a row's prediction and its own."""

import hashlib
import marshal
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from tfmcache.errors import InputError
from tfmcache.streams.cells import read_value

RECENT_LABELS = 15  # the delay is their median, so that a few odd ones change nothing
MAX_WAITING = 8192  # predictions; a quarter of them go when there are more
MAX_RECORD_BYTES = 16 << 20
BURST = 256  # of more predictions than twice this between two labels, those in the middle go first
NEVER = -1


def row_key(row: Mapping[Any, Any] | np.ndarray) -> int:
    """The same for equal rows, in any process and whatever the stream has learned."""
    if isinstance(row, np.ndarray):
        content = row.tobytes()
    else:
        names, texts = _in_order(*row)
        cells: list[str | float] = texts * 2
        cells[::2] = texts
        cells[1::2] = [
            v if type(v) is float and v - v == 0 else _cell(v) for v in map(row.__getitem__, names)
        ]
        content = marshal.dumps(cells, 2)  # the last version whose bytes do not depend on identity
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "little")


@lru_cache(maxsize=16, typed=True)
def _in_order(*names: Any) -> tuple[list[Any], list[Any]]:
    return sorted(names, key=str), sorted(map(str, names))


def _cell(value: Any) -> str | float:
    try:
        return cell if type(cell := read_value(value)) is float else str(cell)
    except InputError:  # a prediction ignores a feature that was never learned, whatever it holds
        return ""


class Prediction(NamedTuple):
    written: int  # labels learned before it
    due: int  # the same plus the gap that the caller stated, or else NEVER
    # Its entries for the rings kept as predicted, under each class so far and then under a new one.
    records: np.ndarray | None


@dataclass
class Lateness:
    """A prediction only waits here. Nothing that a later answer depends on changes until its label comes."""

    delays: tuple[int, ...] = (0,) * RECENT_LABELS
    waiting: dict[int, list[Prediction]] = field(default_factory=dict)  # by row key, oldest first
    count: int = 0
    record_bytes: int = 0

    @property
    def delay(self) -> int:
        return sorted(self.delays)[RECENT_LABELS // 2]

    @property
    def nbytes(self) -> int:
        return 400 * self.count + self.record_bytes  # about what Python needs for a prediction

    def note(self, key: int, written: int, gap: float | None, records: np.ndarray | None) -> None:
        """A prediction replaces those of equal rows, except where a stated gap is still running."""
        due = NEVER if gap is None else written + int(gap)
        running = [p for p in self.waiting.get(key, ()) if written <= p.due != due]
        self._put(key, [*running, Prediction(written, due, records)])
        if self.count > MAX_WAITING or self.record_bytes > MAX_RECORD_BYTES:
            self._prune()

    def match(self, key: int, written: int) -> tuple[Prediction | None, list[Prediction], tuple[int, ...]]:
        """A label's prediction, and what `settle` takes once the label is learned.

        It is the latest of an equal row or, among those with a stated gap, the next that is due.
        """
        equal = self.waiting.get(key, [])
        own, running = equal[-1] if equal else None, [p for p in equal if p.due >= written]
        if own and own.due >= written:
            own = min(running, key=lambda p: p.due)
        left = [p for p in running if p is not own]
        return own, left, (*self.delays[1:], written - own.written if own else 0)

    def settle(self, key: int, left: list[Prediction], delays: tuple[int, ...]) -> None:
        self._put(key, left)
        self.delays = delays

    def _put(self, key: int, predictions: list[Prediction]) -> None:
        before = self.waiting.get(key, [])
        if predictions:
            self.waiting[key] = predictions
        else:
            self.waiting.pop(key, None)
        self.count += len(predictions) - len(before)
        self.record_bytes += _bytes(predictions) - _bytes(before)

    def _listed(self) -> list[tuple[int, Prediction]]:
        pairs = ((key, prediction) for key, equal in self.waiting.items() for prediction in equal)
        return sorted(pairs, key=lambda pair: pair[1].written)

    def _prune(self) -> None:
        """The oldest go, but not for a flood of queries: that displaces its own."""
        listed, passed, ranks = self._listed(), Counter[int](), []
        burst = Counter(prediction.written for _, prediction in listed)
        for index, (_, prediction) in enumerate(listed):
            before = passed[prediction.written]
            passed[prediction.written] += 1
            ranks.append((min(before, burst[prediction.written] - before - 1) // BURST, -index))
        kept, room = {}, MAX_RECORD_BYTES * 3 // 4
        for _, index in sorted(ranks)[: MAX_WAITING * 3 // 4]:
            key, prediction = listed[-index]
            room -= _bytes([prediction])
            kept[-index] = key, prediction if room >= 0 else prediction._replace(records=None)
        self.__dict__ = self._of(self.delays, [kept[index] for index in sorted(kept)]).__dict__

    @classmethod
    def _of(cls, delays: tuple[int, ...], listed: list[tuple[int, Prediction]]) -> Self:
        lateness = cls(delays, {}, len(listed), _bytes([prediction for _, prediction in listed]))
        for key, prediction in listed:
            lateness.waiting.setdefault(key, []).append(prediction)
        return lateness

    def moved(self, dropped: int) -> Self:
        """For another model, which knows that many fewer of the stream's rows."""
        shifted = [(key, Prediction(p.written - dropped, NEVER, None)) for key, p in self._listed()]
        return self._of(self.delays, shifted)

    def arrays(self) -> dict[str, np.ndarray]:
        listed = self._listed()
        rows = [(key, p.written, p.due, 0 if p.records is None else len(p.records)) for key, p in listed]
        records = [p.records for _, p in listed if p.records is not None]
        return {
            "delays": np.array(self.delays, np.int64),
            "waiting": np.array(rows, np.int64).reshape(-1, 4),
            "records": np.concatenate(records) if records else np.zeros((0, 0), np.float32),
        }

    @classmethod
    def from_arrays(cls, delays: np.ndarray, waiting: np.ndarray, records: np.ndarray) -> Self:
        parts = np.split(records, waiting[:, 3].cumsum())
        listed = [
            (key, Prediction(written, due, part.copy() if count else None))
            for (key, written, due, count), part in zip(waiting.tolist(), parts, strict=False)
        ]
        return cls._of(tuple(delays.tolist()), listed)


def _bytes(predictions: list[Prediction]) -> int:
    return sum([p.records.nbytes for p in predictions if p.records is not None]) if predictions else 0
