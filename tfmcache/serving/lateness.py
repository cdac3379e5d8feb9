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
STAMP_BITS = 2048  # equal rows are told apart at shorter delays
ALL_STAMPS = (1 << STAMP_BITS) - 1
# Labels in a row that a delay explains: before it overrules the latest equal prediction, and before the
# stamps that it passes over are dropped.
STEADY_LABELS, SURE_LABELS = 8, 64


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
    stamps: int = 1  # bit n is set if an equal row was also asked about n labels earlier


class Agreement(NamedTuple):
    """Where equal rows recur, a label may belong to any of their predictions. A steady delay tells which."""

    delays: int = 0  # bit n is set if each of the last labels had a prediction n labels before it
    labels: int = 0

    def after(self, delays: int) -> "Agreement":
        return Agreement(both, self.labels + 1) if (both := self.delays & delays) else Agreement(delays, 1)


Outcome = tuple[list[Prediction], tuple[int, ...], Agreement]  # equal rows that still wait, and the delays


@dataclass
class Lateness:
    """A prediction only waits here. Nothing that a later answer depends on changes until its label comes."""

    delays: tuple[int, ...] = (0,) * RECENT_LABELS
    waiting: dict[int, list[Prediction]] = field(default_factory=dict)  # by row key, oldest first
    count: int = 0
    record_bytes: int = 0
    agreement: Agreement = field(default_factory=Agreement)

    @property
    def delay(self) -> int:
        return sorted(self.delays)[RECENT_LABELS // 2]

    @property
    def nbytes(self) -> int:
        return 400 * self.count + self.record_bytes  # about what Python needs for a prediction

    def note(self, key: int, written: int, gap: float | None, records: np.ndarray | None) -> None:
        """A prediction replaces those of equal rows, except where a stated gap is still running."""
        due = NEVER if gap is None else written + int(gap)
        equal, stamps = self.waiting.get(key, ()), 1
        if equal and due == NEVER == equal[-1].due:
            stamps |= _aged(equal[-1], written)
        self._put(
            key, [*(p for p in equal if written <= p.due != due), Prediction(written, due, records, stamps)]
        )
        if self.count > MAX_WAITING or self.record_bytes > MAX_RECORD_BYTES:
            self._prune()

    def match(self, key: int, written: int) -> tuple[Prediction | None, Outcome]:
        """A label's prediction, and what `settle` takes once the label is learned.

        It is the latest of an equal row, unless a steady delay or a stated gap names an earlier one.
        """
        equal = self.waiting.get(key, [])
        own, running = equal[-1] if equal else None, [p for p in equal if p.due >= written]
        if own and own.due >= written:
            own = min(running, key=lambda p: p.due)
        left = [p for p in running if p is not own]
        agreement = self.agreement.after(_aged(own, written) if own else 0)
        if own and own.stamps > 1:
            earlier, stamps = 0, own.stamps  # in labels before the latest; kept while the delay is in doubt
            if agreement.labels >= STEADY_LABELS:
                shortest = agreement.delays & -agreement.delays
                earlier = shortest.bit_length() - 1 - (written - own.written)
                if agreement.labels >= SURE_LABELS and shortest == agreement.delays:
                    stamps &= (1 << earlier) - 1
            left += [own._replace(stamps=stamps)] * (stamps > 0)
            own = Prediction(own.written - earlier, NEVER, None) if earlier else own
        return own, (left, (*self.delays[1:], written - own.written if own else 0), agreement)

    def settle(self, key: int, outcome: Outcome) -> None:
        left, self.delays, self.agreement = outcome
        self._put(key, left)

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
        self.__dict__ = self._of(
            self.delays, [kept[index] for index in sorted(kept)], self.agreement
        ).__dict__

    @classmethod
    def _of(cls, delays: tuple[int, ...], listed: list[tuple[int, Prediction]], agreement: Agreement) -> Self:
        lateness = cls(delays, {}, len(listed), _bytes([prediction for _, prediction in listed]), agreement)
        for key, prediction in listed:
            lateness.waiting.setdefault(key, []).append(prediction)
        return lateness

    def moved(self, dropped: int) -> Self:
        """For another model, which knows that many fewer of the stream's rows."""
        shifted = [(key, Prediction(p.written - dropped, NEVER, None, p.stamps)) for key, p in self._listed()]
        return self._of(self.delays, shifted, self.agreement)

    def arrays(self) -> dict[str, np.ndarray]:
        listed = self._listed()
        rows = [(key, p.written, p.due, 0 if p.records is None else len(p.records)) for key, p in listed]
        records = [p.records for _, p in listed if p.records is not None]
        bits = [*self.agreement, *(p.stamps for _, p in listed)]
        size = max(bits).bit_length() // 8 + 1
        return {
            "bits": np.stack([np.frombuffer(each.to_bytes(size), np.uint8) for each in bits]),
            "delays": np.array(self.delays, np.int64),
            "waiting": np.array(rows, np.int64).reshape(-1, 4),
            "records": np.concatenate(records) if records else np.zeros((0, 0), np.float32),
        }

    @classmethod
    def from_arrays(
        cls, delays: np.ndarray, waiting: np.ndarray, records: np.ndarray, bits: np.ndarray | None = None
    ) -> Self:
        """Older snapshots have no `bits`."""
        parts = np.split(records, waiting[:, 3].cumsum())
        numbers = (
            [0, 0, *[1] * len(waiting)] if bits is None else [int.from_bytes(row.tobytes()) for row in bits]
        )
        listed = [
            (key, Prediction(written, due, part.copy() if count else None, stamps))
            for (key, written, due, count), part, stamps in zip(
                waiting.tolist(), parts, numbers[2:], strict=False
            )
        ]
        return cls._of(tuple(delays.tolist()), listed, Agreement(*numbers[:2]))


def _aged(prediction: Prediction, written: int) -> int:
    """Its stamps, counted back from this label."""
    return (prediction.stamps << min(written - prediction.written, STAMP_BITS)) & ALL_STAMPS


def _bytes(predictions: list[Prediction]) -> int:
    return sum([p.records.nbytes for p in predictions if p.records is not None]) if predictions else 0
