"""What a long memory has consolidated: its stored rows, its tallies and its fast weights."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from tfmcache.models.long_memory import rare
from tfmcache.models.long_memory.arrays import grown, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.effort import Effort
from tfmcache.models.long_memory.fast_weights import AVERAGE, LEARNER, Batch, FastWeights
from tfmcache.models.long_memory.indicators import Indicators
from tfmcache.models.long_memory.links import Classes, Link
from tfmcache.models.long_memory.reader import Reader
from tfmcache.models.long_memory.store import Store
from tfmcache.models.long_memory.tallies import Tallies, Tokens
from tfmcache.models.schedule import REFRESH_PERIOD

BLOCK_ROWS = REFRESH_PERIOD  # share a code, and end on a refresh
REVIEW_ROWS = 8192  # between reviews of the indicators, once the stream is that long
REVIEW_SAMPLE = 4096
LOGIT_UNIT = 1 / 8  # of the stored tallies
RARE_SHARE = 0.05  # of an even split; a rarer class is drawn more often than it occurs
STEP_PIECES = 8  # that a block's steps are done in, at most
ADDED_ARRAYS = {"weights.velocity"}  # that older snapshots lack

LabelledRow = tuple[np.ndarray, Sequence[int], Any]  # cells, tokens, and a class's number or a target


class Learner:
    link: Link = Classes()

    def __init__(self) -> None:
        self.store, self.tallies = Store(), Tallies()
        self.indicators, self.weights, self.effort = Indicators(), FastWeights(), Effort()

    def read(
        self, x: np.ndarray, tokens: Tokens, since: Sequence[LabelledRow], after: np.ndarray | None
    ) -> np.ndarray:
        """Probabilities (rows, concepts + 3, classes), or only the tallies' before the first full block.

        Each row follows as many of the rows `since` the last refresh as `after` says, or else all of them.
        """
        if not self.weights.read_outs.size:
            return softmax(self.tallies.read(x, tokens) + self.tallies.log_shares)[:, None]
        logits = self.reader(x)
        if len(self.tallies.slots):
            logits += self.tallies.read(x, tokens)[:, None]
        return softmax(logits)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.store.origin, self.indicators, self.weights, self.tallies.log_shares)

    def lesson(
        self, rows: Sequence[LabelledRow], written: int, budget: int, config: LongMemoryConfig
    ) -> Iterator[Self | None]:
        """None after each piece of work, then a copy that has learned these rows, up to `written`."""
        new = copy.copy(self)
        new.__dict__ = {name: copy.copy(part) for name, part in vars(new).items()}
        yield from new._learn(*stack(rows, len(self.store.x)), written, budget, config)
        yield new

    def __getstate__(self) -> dict[str, Any]:
        """Its parts, without the reader that is made from them."""
        return {name: part for name, part in vars(self).items() if name != "reader"}

    def newest(self, read_outs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `read` gives for the newest block, with these read-outs, and the block's labels."""
        inputs, added, y = self._stored(np.arange(-BLOCK_ROWS, 0))
        fitted = grown(self.weights.logits(inputs, read_outs), added.shape[-1])
        return softmax(np.concatenate([fitted + added[:, None], added[:, None]], 1)), y

    def _learn(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        written: int,
        budget: int,
        config: LongMemoryConfig,
    ) -> Iterator[None]:
        known = None
        if self.weights.steps and len(self.tallies.slots) and self._rarest(config):
            # Else a measurement in whole numbers, such as an age, would get a noisy weight for each value.
            known = self.weights.logits(self.indicators(self.store.shift(x)), self.weights.read_outs)[:, -1]
        tallied = self.tallies.learn(x, tokens, y, config, known)
        units = np.rint((tallied - tallied.mean(1, keepdims=True)) / LOGIT_UNIT).clip(-127, 127)
        self.store.add(x, y, units, budget, config.store_megabytes)
        if self._trains(written):
            yield
            self._review(written, config)
            self.weights.make_room(len(self.indicators.column), tallied.shape[1], config)
            if rarest := self._rarest(config):
                config = rare.settings(config, rarest)
                if rare.is_due(written // BLOCK_ROWS, rarest):
                    yield
                    self._solve_rare(written)
            yield from self._train(written, config)

    def _rarest(self, config: LongMemoryConfig) -> int:
        return (
            rare.rarest(self.store.y, self.store.tallied.shape[1], len(self.indicators.column))
            if config.solves_rare
            else 0
        )

    def _solve_rare(self, seed: int) -> None:
        (rows, counts), linear = rare.draw_by_class(self.store.y, seed), self.weights.linear.copy()
        inputs, _, y = self._stored(rows)
        linear[[LEARNER, AVERAGE]] = rare.solved(
            linear[AVERAGE], self.indicators, counts, inputs, self.tallies.log_shares, y
        )
        self.weights.linear = linear

    def _trains(self, written: int) -> bool:
        return written % BLOCK_ROWS == 0 and len(self.store.y) >= BLOCK_ROWS

    def _review(self, written: int, config: LongMemoryConfig) -> None:
        x = self.store.x
        if written % REVIEW_ROWS == 0 or written.bit_count() == 1 or len(x) > self.indicators.reviewed:
            self._review_inputs(x[:, :: -(x.shape[1] // REVIEW_SAMPLE + 1)], config)

    def _review_inputs(self, sample: np.ndarray, config: LongMemoryConfig) -> None:
        self.indicators.review(sample, config.inputs)

    def _train(self, written: int, config: LongMemoryConfig) -> Iterator[None]:
        yield
        weights, blocks = self.weights, -(-len(self.store.y) // BLOCK_ROWS)
        weights.add_block(*self._stored(np.arange(-BLOCK_ROWS, 0)), blocks, self.link)
        answers, _ = self.newest(weights.read_outs_for(weights.concepts(1)))
        steps, decay = self._judge(answers[:, :-1], config)
        steps = min(steps, self._most_steps(config))
        yield
        for step, _ in enumerate(
            weights.train(self._batches(steps, written, config), decay, config, self.link)
        ):
            if step % -(-steps // STEP_PIECES) == 0:
                yield

    def _judge(self, answers: np.ndarray, config: LongMemoryConfig) -> tuple[int, float]:
        return self.effort.judge(answers, self.store, config)

    def _most_steps(self, config: LongMemoryConfig) -> int:
        return config.least_steps + len(self.store.y) // config.batch

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        return (rows + -len(self.store.y) % BLOCK_ROWS) // BLOCK_ROWS

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These rows' inputs, the logits that the tallies add, and their labels."""
        added = self.store.tallied[rows] * np.float32(LOGIT_UNIT) + self.tallies.log_shares
        return self.indicators(self.store.cells(rows)), added, self.store.y[rows].astype(np.int64)

    def _batches(self, steps: int, seed: int, config: LongMemoryConfig) -> Iterator[Batch]:
        count, classes = self.store.tallied.shape
        counts = np.bincount(self.store.y, minlength=classes)
        boost = np.sqrt(RARE_SHARE * count / classes / counts.clip(1)).clip(1)
        for rows in self.store.draw(steps, seed, config, boost, config.fresh_share or 0):
            inputs, added, y = self._stored(rows)
            yield inputs, added + np.log(boost, dtype=np.float32), self._blocks(rows), y

    @property
    def nbytes(self) -> int:
        """With the store's spare rows, and a reader."""
        made = self.weights.first[AVERAGE].nbytes + self.store.spare_bytes
        parts = self.__getstate__().values()
        return made + sum([array.nbytes for part in parts for array in part.__getstate__().values()])

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{owner}.{name}": np.asarray(array)
            for owner, part in self.__getstate__().items()
            for name, array in part.__getstate__().items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        learner = cls()
        for owner, part in vars(learner).items():
            for name in vars(part):
                if (key := f"{owner}.{name}") in arrays or key not in ADDED_ARRAYS:
                    setattr(part, name, arrays[key].copy())
        return learner


def stack(rows: Sequence[LabelledRow], columns: int) -> tuple[np.ndarray, list[Sequence[int]], np.ndarray]:
    """Beyond `columns`, x ends at the last column that has a value, since callers pad rows differently."""
    width = max([columns, *(len(row[0]) for row in rows)])
    x = np.array(
        [cells if len(cells) == width else grown(cells, width, fill=np.nan) for cells, _, _ in rows],
        np.float64,
    )
    x = x.reshape(len(rows), width)
    x[np.isinf(x)] = np.nan
    width = max(columns, np.flatnonzero(~np.isnan(x).all(0)).max(initial=-1) + 1)
    labels = np.array([label for _, _, label in rows], None if rows else np.int64)
    return np.ascontiguousarray(x[:, :width]), [tokens for _, tokens, _ in rows], labels
