"""What a stream remembers beyond its window: a causal stage whose answers the network weighs with its own.

Gradient steps amplify rounding, so all learning happens at the refreshes: on the host, on one thread, from
raw rows alone and with draws seeded by the row count. However rows are batched, and on whatever device the
network runs, the memory is then the same to the bit. Learning returns a new memory and leaves the old one,
so an interrupt cannot damage it.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from tfmcache.models.long_memory.arrays import empty, grown, plain_arithmetic, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.learner import BLOCK_ROWS, LabelledRow, Learner, stack
from tfmcache.models.long_memory.lesson import Lesson
from tfmcache.models.long_memory.number_learner import NumberLearner
from tfmcache.models.long_memory.tallies import Tokens
from tfmcache.models.schedule import next_refresh

EXPERTS = ["concept", "timeless", "linear", "tallies"]
FACTS = ["size", "concept_gain", "timeless_gain", "lead", "decay"]  # what a short record cannot tell
SCORE_FLOOR = 0.02
TIMELESS = -3  # among what `read` gives
IDLE_ROWS = 2  # that start a block and do none of a lesson, since the network refreshes then
MOST_SPREAD = 31  # rows, so that a lesson ends before the next refresh
NO_RUN, DOUBT_FLOOR = 30.0, 1e-6


def recalled_parts(classes: int) -> dict[str, int]:
    """What the memory gives the network for a row. See LongMemory for `learned` and `doubt`."""
    return {"experts": len(EXPERTS) * classes, "learned": classes, "doubt": 1, "facts": len(FACTS)}


class _Fields(NamedTuple):
    config: LongMemoryConfig
    budget: int
    learner: Learner = Learner()
    written: int = 0
    learned: np.ndarray = empty(0)  # (classes,): flags those so far
    scores: np.ndarray = empty(0)  # the fading log-likelihood of each concept that a row can choose
    # In a run of one label since the newest block began: the timeless expert's highest log odds against it.
    doubt: float = NO_RUN
    last_label: int = -1
    facts: np.ndarray = empty(len(FACTS))
    pending: tuple[LabelledRow, ...] = ()  # that the learner has yet to get
    lesson: Lesson | None = None  # the work so far on those of them that ended a block


class LongMemory(_Fields):
    """With a budget of 0 it knows only which classes were learned."""

    __slots__ = ()

    def __new__(cls, config: LongMemoryConfig, budget: int, *state: Any, regresses: bool = False) -> Any:
        if regresses:
            return NumberMemory(config, budget, NumberLearner())
        return super().__new__(cls, config, budget, *state)

    def read(self, x: np.ndarray, tokens: Tokens) -> np.ndarray:
        """The costly part of `recall` and `learn`, for float64 x (rows, columns), each as the next row."""
        return self._read(x, tokens, (), None)

    @np.errstate(all="ignore")
    def _read(
        self, x: np.ndarray, tokens: Tokens, rows: tuple[LabelledRow, ...], after: np.ndarray | None
    ) -> np.ndarray:
        """Each of x follows as many of these further rows as `after` says, or else all of them."""
        learner, since = self.learner, self.pending + rows
        if not len(learner.store.y):
            return empty(len(x), 1, 0)
        if len(x) == 1 and after is None:  # one row gets no threads
            return learner.read(x, tokens, since, None)
        with plain_arithmetic():
            return learner.read(x, tokens, since, None if after is None else len(self.pending) + after)

    def recall(self, read: np.ndarray, classes: int) -> np.ndarray:
        """(rows, width of `recalled_parts`). An expert answers with zeros until it has a basis."""
        return self._answers(read, self.scores[None], self.learned[None], self.doubt, classes)

    def learn(self, row: LabelledRow, read: np.ndarray) -> Self:
        scores, doubt = self.scores * self._kept + self._fits(read[0, : len(self.scores)], row[2]), NO_RUN
        if self.doubt < NO_RUN:
            doubt = self._doubts(read, np.array(row[2:]), self.doubt, self.last_label)[-1]
        return self._with((row,), scores, doubt)

    def advance(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        classes: int,
        queries: tuple[np.ndarray, Tokens, np.ndarray] | None = None,
    ) -> tuple[Self, np.ndarray, np.ndarray]:
        """Learn rows in order. Also returns what `recall` gives for each just before, and for the queries.

        Queries are rows, their tokens, and how many of x each follows, ascending.
        """
        asked, asked_tokens, position = queries or (x[:0], None, y[:0])
        memory, own, others = self, [self.recall(empty(0, 1, 0), classes)], []
        while (start := memory.written - self.written) < len(y):
            block = slice(start, min(memory._next_stop - self.written, len(y)))
            labels, block_tokens = y[block], _part(tokens, block)
            each = [()] * len(labels) if block_tokens is None else block_tokens
            rows = tuple(zip(x[block].copy(), each, labels.tolist(), strict=True))
            read = memory._read(x[block], block_tokens, rows, np.arange(len(rows)))
            scores, learned = memory._scores(read, labels, memory.scores), memory._learned(labels, classes)
            doubts = memory._doubts(read, labels, memory.doubt, memory.last_label)
            own.append(memory._answers(read, scores[:-1], learned[:-1], doubts[:-1], classes))
            chosen = slice(*position.searchsorted([block.start, block.stop]))
            if len(after := position[chosen] - block.start):
                read = memory._read(asked[chosen], _part(asked_tokens, chosen), rows, after)
                others.append(memory._answers(read, scores[after], learned[after], doubts[after], classes))
            memory = memory._with(rows, scores[-1], doubts[-1])
        last = slice(position.searchsorted(len(y)), None)
        if len(position[last]):
            others.append(memory.recall(memory.read(asked[last], _part(asked_tokens, last)), classes))
        return memory, np.concatenate(own), np.concatenate([own[0], *others])

    @property
    def _kept(self) -> float:
        return 1 - 1 / self.config.concept_horizon

    @np.errstate(all="ignore")
    def _answers(
        self,
        read: np.ndarray,
        scores: np.ndarray,
        learned: np.ndarray,
        doubts: np.ndarray | float,
        classes: int,
    ) -> np.ndarray:
        width, known = (len(EXPERTS) + 1) * classes, read.shape[-1]
        recalled = empty(len(read), width + 1 + len(FACTS))
        recalled[:, width], recalled[:, width + 1 :] = doubts, self.facts
        answers = recalled[:, :width].reshape(len(read), len(EXPERTS) + 1, classes)  # a view
        answers[:, -1, : learned.shape[1]] = learned
        answers[:, -1 - min(read.shape[1], 3) : -1, :known] = read[:, -3:]
        if scores.size and known:
            answers[:, :1, :known] = softmax(scores)[:, None] @ read[:, :-3]
        return recalled

    def _learned(self, y: np.ndarray, classes: int) -> np.ndarray:
        """The flags before each row and after the last, (rows + 1, classes)."""
        flags = [grown(self.learned, classes)[None], np.eye(classes, dtype=np.float32)[y]]
        return np.maximum.accumulate(np.concatenate(flags))

    def _fits(self, read: np.ndarray, y: Any) -> np.ndarray:
        """What a row, or each of several, adds to each concept's score."""
        if read.ndim == 2:
            return np.log(grown(read, y + 1)[:, y] + SCORE_FLOOR)
        return np.log(grown(read, int(y.max()) + 1)[np.arange(len(y)), :, y] + SCORE_FLOOR)

    def _scores(self, read: np.ndarray, y: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The concepts' scores before each row and after the last, (rows + 1, concepts)."""
        kept = self._kept ** np.arange(len(y) + 1)[:, None]
        terms = np.concatenate([start[None], self._fits(read[:, : len(start)], y)])
        return ((terms / kept).cumsum(0) * kept).astype(np.float32)

    def _doubts(self, read: np.ndarray, y: np.ndarray, start: float, last_label: int) -> np.ndarray:
        """The doubt before each row and after the last, (rows + 1,)."""
        doubts = np.full(len(y) + 1, NO_RUN)
        if start < NO_RUN:
            timeless = np.log(grown(read[:, TIMELESS], int(y.max()) + 1) + DOUBT_FLOOR)
            against = timeless.max(1) - timeless[np.arange(len(y)), y]
            doubts[0], doubts[1:] = start, np.where(y == last_label, against, NO_RUN)
        return np.maximum.accumulate(doubts)

    @property
    def _spread(self) -> int:
        return min(self.config.spread_rows or 0, MOST_SPREAD)

    @property
    def _next_stop(self) -> int:
        """The row count at the next refresh, or at the end of the lesson that is under way."""
        into_block = self.written % BLOCK_ROWS
        return (
            self.written - into_block + self._spread
            if len(self.pending) > into_block
            else next_refresh(self.written)
        )

    def _with(self, rows: tuple[LabelledRow, ...], scores: np.ndarray, doubt: float) -> Self:
        """The memory after rows that go no further than the next stop."""
        config, budget, learner, written, _, _, _, _, facts, pending, lesson = self
        (learned, last_label), pending = self._noted(rows), pending + rows if budget else ()
        written += len(rows)
        is_due, later = budget and written == self._next_stop, written % BLOCK_ROWS
        if len(pending) <= later:  # no block has ended
            later = 0
        elif (is_due := later == self._spread) or later >= IDLE_ROWS:
            lesson = lesson or self._lesson(pending[: len(pending) - later], written - later)
            lesson.work(to_the_end=False)
        new = tuple.__new__(
            type(self),
            (config, budget, learner, written, learned, scores, doubt, last_label, facts, pending, lesson),
        )
        return new._taught(later) if is_due else new

    def _lesson(self, rows: tuple[LabelledRow, ...], written: int) -> Lesson:
        return Lesson(partial(self.learner.lesson, rows, written, self.budget, self._settings))

    def _taught(self, later: int) -> Self:
        """With a learner that has all pending rows but the `later` last."""
        learner = (self.lesson or self._lesson(self.pending, self.written)).work(to_the_end=True)
        assert learner is not None
        facts = np.array(
            [np.log1p(len(learner.store.y) / BLOCK_ROWS) / 3, *learner.effort.report], np.float32
        )
        new = self._replace(learner=learner, facts=facts, pending=(), lesson=None)
        pending, scores, doubt = self.pending[len(self.pending) - later :], self.scores, self.doubt
        if self.written % BLOCK_ROWS == later and learner.weights.read_outs.size:  # the concepts are new
            with plain_arithmetic():
                read, y = learner.newest(learner.weights.read_outs)
                if later:
                    x, tokens, labels = stack(pending, 0)
                    read = np.concatenate([read, learner.read(x, tokens, pending, np.arange(later))])
                    y = np.concatenate([y, labels])
                scores, doubt = (
                    new._scores(read, y, empty(self.config.concepts))[-1],
                    new._doubts(read, y, 0, y[0])[-1],
                )
        return new._replace(pending=pending, scores=scores, doubt=doubt)

    def _noted(self, rows: tuple[LabelledRow, ...]) -> tuple[np.ndarray, int]:
        """`learned` and `last_label` after these rows."""
        learned = self.learned
        for _, _, label in rows:
            if label >= len(learned) or not learned[label]:
                learned = grown(learned, label + 1).copy()
                learned[label] = 1
        return learned, rows[-1][2]

    @property
    def _settings(self) -> LongMemoryConfig:
        return self.config

    @property
    def nbytes(self) -> int:
        return self.learner.nbytes + sum(
            200 + cells.nbytes + 40 * len(tokens) for cells, tokens, _ in self.pending
        )

    def relearned(self, old: "LongMemory", but_last: int) -> Self:
        """This empty memory after another's stored rows, whose cells have the precision of float32."""
        store = old.learner.store
        x, _, y = stack(old.pending, len(store.x))
        x = np.concatenate([grown(store.x.T + store.origin, x.shape[1], fill=np.nan), x])[:-but_last]
        y = np.concatenate([store.y, y])[:-but_last]
        return self.advance(x, None, y, len(old.learned))[0] if self.budget and len(y) else self

    def with_tallies_of(self, old: "LongMemory", classes: int) -> Self:
        """Stored rows have no tokens and may lack a class, so relearning them does not bring those back."""
        if not len(old.learner.store.y) or not len(self.learner.store.y):
            return self._replace(learned=np.ones(classes, np.float32))
        learner = copy.copy(self.learner)
        learner.tallies = copy.copy(old.learner.tallies)
        learner.tallies.widen(classes)
        return self._replace(learner=learner, learned=np.ones(classes, np.float32))

    def arrays(self) -> dict[str, np.ndarray]:
        """All that `restored` needs."""
        own = {
            name: np.asarray(getattr(self, name))
            for name in ("written", "learned", "scores", "doubt", "last_label", "facts")
        }
        x, tokens, y = stack(self.pending, 0)
        counts, flat = [len(row) for row in tokens], [token for row in tokens for token in row]
        pending = {"x": x, "y": y, "counts": np.array(counts, np.int64), "tokens": np.array(flat, np.int64)}
        return own | pending | self.learner.arrays()

    def restored(self, arrays: Mapping[str, np.ndarray]) -> Self:
        tokens = [row.tolist() for row in np.split(arrays["tokens"], arrays["counts"].cumsum())[:-1]]
        return self._replace(
            learner=self.learner.from_arrays(arrays),
            written=int(arrays["written"]),
            learned=arrays["learned"].copy(),
            scores=arrays["scores"].copy(),
            doubt=float(arrays["doubt"]),
            last_label=int(arrays["last_label"]),
            facts=arrays["facts"].copy(),
            pending=tuple(zip(arrays["x"].copy(), tokens, arrays["y"].tolist(), strict=True)),
        )


class NumberMemory(LongMemory):
    """What `LongMemory(config, budget, regresses=True)` makes. It has no classes to flag, and no runs."""

    __slots__ = ()

    @np.errstate(all="ignore")
    def _answers(self, read: np.ndarray, scores: np.ndarray, *_: Any) -> np.ndarray:  # type: ignore[override]
        """In float64: each expert's estimate, or NaN until it has a basis, and the facts."""
        recalled = np.full((len(read), len(EXPERTS) + len(FACTS)), np.nan)
        recalled[:, len(EXPERTS) :] = self.facts
        if read.size:
            recalled[:, 0], recalled[:, 1 : len(EXPERTS)] = read[:, 0, 0], read[:, -3:, 0]
            if scores.size:  # around one concept, since the weights' rounding must not meet an offset
                recalled[:, 0] += (softmax(scores) * (read[:, :-3, 0] - read[:, :1, 0])).sum(1)
        return recalled

    @np.errstate(all="ignore")
    def _fits(self, read: np.ndarray, y: Any) -> np.ndarray:
        if not read.size:
            return empty(*read.shape[:-1])
        errors = (read[..., 0].T - y).T / self.learner.usual_error  # type: ignore[attr-defined]
        return np.log(np.exp(np.fmin(errors * errors, 100) / -2) + SCORE_FLOOR, dtype=np.float32)

    def _learned(self, y: np.ndarray, classes: int) -> np.ndarray:
        return empty(len(y) + 1, 0)

    def _doubts(self, read: np.ndarray, y: np.ndarray, start: float, last_label: int) -> np.ndarray:
        return np.full(len(y) + 1, NO_RUN)

    def _noted(self, rows: tuple[LabelledRow, ...]) -> tuple[np.ndarray, int]:
        return self.learned, self.last_label

    @property
    def _settings(self) -> LongMemoryConfig:
        return self.config.for_numbers


def _part(tokens: Tokens, rows: slice) -> Tokens:
    return None if tokens is None else tokens[rows]
