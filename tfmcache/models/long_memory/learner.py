"""What a long memory has consolidated: its stored rows, its tallies and its fast weights."""

import copy
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np

from tfmcache.models.long_memory.arrays import grown, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.effort import Effort
from tfmcache.models.long_memory.fast_weights import Batch, FastWeights
from tfmcache.models.long_memory.indicators import Indicators
from tfmcache.models.long_memory.store import LOGIT_UNIT, Store
from tfmcache.models.long_memory.tallies import Tallies, Tokens
from tfmcache.models.schedule import REFRESH_PERIOD

BLOCK_ROWS = REFRESH_PERIOD  # share a code, and end on a refresh
REVIEW_ROWS = 8192  # between reviews of the indicators, once the stream is that long
REVIEW_SAMPLE = 4096


class Learner:
    def __init__(self) -> None:
        self.store, self.tallies = Store(), Tallies()
        self.indicators, self.weights, self.effort = Indicators(), FastWeights(), Effort()

    def read(self, x: np.ndarray, tokens: Tokens) -> np.ndarray:
        """Probabilities (rows, concepts + 3, classes), or only the tallies' before the first full block."""
        logits = self.tallies.read(x, tokens)[:, None]
        if self.weights.read_outs.size:
            fitted = self.weights.logits(self.indicators(self.store.shift(x)), self.weights.read_outs)
            logits = _joined(fitted, logits)
        return softmax(logits)

    def taught(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        written: int,
        budget: int,
        config: LongMemoryConfig,
    ) -> Self:
        """A copy that has also learned these rows, the newest of `written`."""
        new = copy.copy(self)
        new.__dict__ = {name: copy.copy(part) for name, part in vars(self).items()}
        new.store.add(x, y, new.tallies.learn(x, tokens, y, config), budget, config.store_megabytes)
        if written % BLOCK_ROWS == 0 and len(new.store.y) >= BLOCK_ROWS:
            new.weights = copy.deepcopy(self.weights)  # the only part whose arrays change in place
            new._train(written, config)
        return new

    def newest(self, read_outs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `read` gives for the newest block, with these read-outs, and the block's labels."""
        inputs, added, y = self._stored(np.arange(-BLOCK_ROWS, 0))
        return softmax(_joined(self.weights.logits(inputs, read_outs), added[:, None])), y

    def _train(self, written: int, config: LongMemoryConfig) -> None:
        store, weights = self.store, self.weights
        has_new_column = len(store.x) > self.indicators.reviewed
        if written % REVIEW_ROWS == 0 or written.bit_count() == 1 or has_new_column:
            self.indicators.review(store.x[:, :: -(len(store.y) // REVIEW_SAMPLE + 1)], config.inputs)
        weights.make_room(len(self.indicators.column), store.tallied.shape[1], config)
        weights.add_block(*self._stored(np.arange(-BLOCK_ROWS, 0)), blocks=-(-len(store.y) // BLOCK_ROWS))
        answers, _ = self.newest(weights.read_outs_for(weights.concepts(1)))
        steps, decay = self.effort.judge(answers[:, :-1], store, config)
        steps = min(steps, config.least_steps + len(store.y) // config.batch)
        weights.train(self._batches(steps, written, config), decay, config)

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These rows' inputs, the logits that the tallies add, and their labels."""
        added = self.store.tallied[rows] * np.float32(LOGIT_UNIT) + self.tallies.log_shares
        return self.indicators(self.store.x.take(rows, 1)), added, self.store.y[rows].astype(np.int64)

    def _batches(self, steps: int, seed: int, config: LongMemoryConfig) -> Iterator[Batch]:
        drawn, odds = self.store.draw(steps, seed, config)
        for rows in drawn:
            inputs, added, y = self._stored(rows)
            yield inputs, added + odds, (rows + -len(self.store.y) % BLOCK_ROWS) // BLOCK_ROWS, y

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes for part in vars(self).values() for array in vars(part).values()])

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{owner}.{name}": np.asarray(array)
            for owner, part in vars(self).items()
            for name, array in vars(part).items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        learner = cls()
        for owner, part in vars(learner).items():
            part.__dict__ = {name: arrays[f"{owner}.{name}"].copy() for name in vars(part)}
        return learner


def _joined(fitted: np.ndarray, tallied: np.ndarray) -> np.ndarray:
    """Each read-out adds to the tallies' logits, which come last."""
    return np.concatenate([grown(fitted, tallied.shape[-1]) + tallied, tallied], 1)
