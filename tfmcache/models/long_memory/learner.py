"""What a long memory has consolidated: its stored rows, its tallies and its fast weights."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tfmcache.models.long_memory.arrays import grown, softmax
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.effort import Effort
from tfmcache.models.long_memory.fast_weights import Batch, FastWeights
from tfmcache.models.long_memory.indicators import Indicators
from tfmcache.models.long_memory.links import Classes, Link
from tfmcache.models.long_memory.store import Store
from tfmcache.models.long_memory.tallies import Tallies, Tokens
from tfmcache.models.schedule import REFRESH_PERIOD

BLOCK_ROWS = REFRESH_PERIOD  # share a code, and end on a refresh
REVIEW_ROWS = 8192  # between reviews of the indicators, once the stream is that long
REVIEW_SAMPLE = 4096
LOGIT_UNIT = 1 / 8  # of the stored tallies
RARE_SHARE = 0.05  # of an even split; a rarer class is drawn more often than it occurs
ADDED_ARRAYS = {"weights.velocity"}  # that older snapshots lack

LabelledRow = tuple[np.ndarray, Sequence[int], Any]  # cells, tokens, and a class's number or a target


class Learner:
    link: Link = Classes()

    def __init__(self) -> None:
        self.store, self.tallies = Store(), Tallies()
        self.indicators, self.weights, self.effort = Indicators(), FastWeights(), Effort()

    def read(
        self, x: np.ndarray, tokens: Tokens, since: Sequence[LabelledRow], after: np.ndarray
    ) -> np.ndarray:
        """Probabilities (rows, concepts + 3, classes), or only the tallies' before the first full block.

        Each row follows as many of the rows `since` the last refresh as `after` says.
        """
        logits = self.tallies.read(x, tokens)[:, None]
        if self.weights.read_outs.size:
            fitted = self.weights.logits(self.indicators(self.store.shift(x)), self.weights.read_outs)
            logits = _joined(fitted, logits)
        return softmax(logits)

    def hits(self, read: np.ndarray, y: np.ndarray) -> np.ndarray:
        """How likely each read-out made each row's target, up to 1: (rows, read-outs)."""
        return grown(read, int(y.max()) + 1)[np.arange(len(y)), :, y]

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
        if written % BLOCK_ROWS == 0:
            new.weights = copy.deepcopy(self.weights)  # the only part whose arrays change in place
        new._learn(x, tokens, y, written, budget, config)
        return new

    def newest(self, read_outs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `read` gives for the newest block, with these read-outs, and the block's labels."""
        inputs, added, y = self._stored(np.arange(-BLOCK_ROWS, 0))
        return softmax(_joined(self.weights.logits(inputs, read_outs), added[:, None])), y

    def _learn(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        written: int,
        budget: int,
        config: LongMemoryConfig,
    ) -> None:
        tallied = self.tallies.learn(x, tokens, y, config)
        units = np.rint((tallied - tallied.mean(1, keepdims=True)) / LOGIT_UNIT).clip(-127, 127)
        self.store.add(x, y, units, budget, config.store_megabytes)
        if self._trains(written):
            self._review(written, config)
            self.weights.make_room(len(self.indicators.column), tallied.shape[1], config)
            self._train(written, config)

    def _trains(self, written: int) -> bool:
        return written % BLOCK_ROWS == 0 and len(self.store.y) >= BLOCK_ROWS

    def _review(self, written: int, config: LongMemoryConfig) -> None:
        x = self.store.x
        if written % REVIEW_ROWS == 0 or written.bit_count() == 1 or len(x) > self.indicators.reviewed:
            self._review_inputs(x[:, :: -(x.shape[1] // REVIEW_SAMPLE + 1)], config)

    def _review_inputs(self, sample: np.ndarray, config: LongMemoryConfig) -> None:
        self.indicators.review(sample, config.inputs)

    def _train(self, written: int, config: LongMemoryConfig) -> None:
        weights, blocks = self.weights, -(-len(self.store.y) // BLOCK_ROWS)
        weights.add_block(*self._stored(np.arange(-BLOCK_ROWS, 0)), blocks, self.link)
        answers, _ = self.newest(weights.read_outs_for(weights.concepts(1)))
        steps, decay = self._judge(answers[:, :-1], config)
        steps = min(steps, self._most_steps(config))
        weights.train(self._batches(steps, written, config), decay, config, self.link)

    def _judge(self, answers: np.ndarray, config: LongMemoryConfig) -> tuple[int, float]:
        return self.effort.judge(answers, self.store, config)

    def _most_steps(self, config: LongMemoryConfig) -> int:
        return config.least_steps + len(self.store.y) // config.batch

    def _blocks(self, rows: np.ndarray) -> np.ndarray:
        return (rows + -len(self.store.y) % BLOCK_ROWS) // BLOCK_ROWS

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These rows' inputs, the logits that the tallies add, and their labels."""
        added = self.store.tallied[rows] * np.float32(LOGIT_UNIT) + self.tallies.log_shares
        return self.indicators(self.store.x.take(rows, 1)), added, self.store.y[rows].astype(np.int64)

    def _batches(self, steps: int, seed: int, config: LongMemoryConfig) -> Iterator[Batch]:
        count, classes = self.store.tallied.shape
        counts = np.bincount(self.store.y, minlength=classes)
        boost = np.sqrt(RARE_SHARE * count / classes / counts.clip(1)).clip(1)
        for rows in self.store.draw(steps, seed, config, boost):
            inputs, added, y = self._stored(rows)
            yield inputs, added + np.log(boost, dtype=np.float32), self._blocks(rows), y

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
            for name in vars(part):
                if (key := f"{owner}.{name}") in arrays or key not in ADDED_ARRAYS:
                    setattr(part, name, arrays[key].copy())
        return learner


def _joined(fitted: np.ndarray, tallied: np.ndarray) -> np.ndarray:
    """Each read-out adds to the tallies' logits, which come last."""
    return np.concatenate([grown(fitted, tallied.shape[-1]) + tallied, tallied], 1)
