"""The learner for a numeric target. Its linear path is solved, since steps settle correlated columns slowly.

The same network answers twice: with the earlier targets and the cells' changes for `concept`, and without
them for `timeless`, which therefore holds when labels come late.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tfmcache.models.long_memory.arrays import empty
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.effort import NumberEffort
from tfmcache.models.long_memory.fast_weights import Batch
from tfmcache.models.long_memory.indicators import UNORDERED_VALUES
from tfmcache.models.long_memory.learner import BLOCK_ROWS, LabelledRow, Learner
from tfmcache.models.long_memory.links import Numbers
from tfmcache.models.long_memory.ramps import Ramps
from tfmcache.models.long_memory.ridge import ridge
from tfmcache.models.long_memory.scales import Scales
from tfmcache.models.long_memory.store import RECENT_ROWS, Store
from tfmcache.models.long_memory.tallies import MeanTallies, Tokens

# The columns are the earlier targets, the last one's change, the tallies' answer, the cells, and then the
# cells' changes in reverse, which negative numbers find however many cells there are.
LAGS = np.arange(1, 7)
TALLIED = len(LAGS) + 1
CHANGED_COLUMNS, CHANGE_SCALE = 64, 0.3
SAMPLE_ROWS, GOLDEN = 1024, 2654435769  # multiples of the latter spread evenly over 32 bits
PASS_ROWS = 250  # whose inputs fit in the processor's cache
YOUNG_ROWS = 1280  # beyond, steps buy little unless there is a drift
FRESH, SURPRISED_FRESH = 0.1, 2.0  # extra draws of the newest rows, per usual draw
CHUNK_STEPS = 8  # whose inputs are kept and used twice


class Design:
    """How the columns enter the network and the linear path."""

    def __init__(self) -> None:
        self.order = empty(0, dtype=np.int64)  # of the indicators and ramps: the oldest first
        self.gains = empty(2, 0)  # of each input, for `concept` and for `timeless`
        # For those two, for `linear` alone, and for each column after a bias.
        self.slopes = empty(3, 0, dtype=np.float64)
        self.units = np.ones(2, np.float32)  # of the network's outputs: the spread that a line leaves


class NumberLearner(Learner):
    link = Numbers()
    effort: NumberEffort

    def __init__(self) -> None:
        super().__init__()
        self.store, self.tallies = Store(np.float64, np.float32), MeanTallies()
        self.effort = NumberEffort()
        self.scales, self.ramps, self.design = Scales(), Ramps(), Design()

    def read(
        self, x: np.ndarray, tokens: Tokens, since: Sequence[LabelledRow], after: np.ndarray | None
    ) -> np.ndarray:
        """Estimates (rows, concepts + 3, 1), with one concept before the first full block."""
        store, cells = self.store, self.store.shift(x)
        if after is None:  # only the newest matter, and all rows share them
            since = since[-LAGS[-1] :]
            after = np.array([len(since)] * len(x))
        earlier = np.array([*store.y[-LAGS[-1] :].tolist(), *(y for _, _, y in since)])
        earlier = earlier.take(after - (LAGS + len(since) - len(earlier))[:, None], mode="clip")
        before = [store.shift(since[n - 1][0][None]) if n else store.x[:, -1:] for n in after.tolist()]
        previous, tallied = np.concatenate(before, 1), self.tallies.read(x, tokens)
        scaled = self.scales.cells(self._columns(cells, previous, earlier, tallied))
        return self._estimates(cells, scaled, tallied, self.weights.read_outs)

    @property
    def usual_error(self) -> float:
        return self.scales.frame[1] * (float(self.effort.losses[0]) / BLOCK_ROWS) ** 0.5

    def newest(self, read_outs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.arange(len(self.store.y))[-BLOCK_ROWS:]
        cells, scaled, _ = self._scaled(rows)
        return self._estimates(cells, scaled, self.store.tallied[rows], read_outs), self.store.y[rows]

    def _estimates(
        self, cells: np.ndarray, scaled: np.ndarray, tallied: np.ndarray, read_outs: np.ndarray
    ) -> np.ndarray:
        lines = self._lines(scaled).T
        concept, timeless = lines[:, :1], lines[:, 1:2]
        if read_outs.size:
            deep = self.weights.outputs(self._both(cells, scaled), read_outs).reshape(2, len(lines), -1)
            deep *= self.design.units[:, None, None]
            concept, timeless = concept + deep[0, :, :-1], timeless + deep[1, :, -1:]
        return self.scales.unscaled(np.concatenate([concept, timeless, lines[:, 2:], tallied], 1))[..., None]

    def _columns(
        self, cells: np.ndarray, previous: np.ndarray, earlier: np.ndarray, tallied: np.ndarray
    ) -> np.ndarray:
        earlier, changes = self.scales.target(earlier), cells[:CHANGED_COLUMNS] - previous[:CHANGED_COLUMNS]
        return np.concatenate([earlier, earlier[:1] - earlier[1:2], tallied.T, cells, changes[::-1]])

    def _stored_columns(self, rows: np.ndarray) -> np.ndarray:
        store = self.store
        previous, earlier = (
            store.cells(np.maximum(rows - 1, 0)),
            store.y.take(rows - LAGS[:, None], mode="clip"),
        )
        return self._columns(store.cells(rows), previous, earlier, store.tallied[rows])

    def _scaled(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """These stored rows' cells, scaled columns and scaled targets."""
        scaled = self.scales.cells(self._stored_columns(rows))
        return self.store.cells(rows), scaled, self.scales.target(self.store.y[rows])

    def _lines(self, scaled: np.ndarray) -> np.ndarray:
        return self.design.slopes[:, :1] + self.design.slopes[:, 1:] @ scaled

    def _inputs(self, cells: np.ndarray, scaled: np.ndarray) -> np.ndarray:
        """(inputs, rows), before their gains. One is constant, and so tells the two views of a row apart."""
        parts = [np.ones((1, cells.shape[1]), np.float32), self.indicators(cells).T, self.ramps(scaled)]
        return np.concatenate(parts).take(self.design.order, 0)

    def _both(self, cells: np.ndarray, scaled: np.ndarray) -> np.ndarray:
        """(2 * rows, inputs): the rows as `concept` sees them, then as `timeless` does."""
        both = self._inputs(cells, scaled)[:, None] * self.design.gains.T[..., None]
        return both.reshape(len(both), -1).T

    def _learn(
        self,
        x: np.ndarray,
        tokens: Tokens,
        y: np.ndarray,
        written: int,
        budget: int,
        config: LongMemoryConfig,
    ) -> Iterator[None]:
        store, scales = self.store, self.scales
        y = y.astype(np.float64)
        tallied = self.tallies.learn(x, tokens, np.nan_to_num(scales.target(y)), config)
        store.add(x, y, tallied, budget, config.store_megabytes)
        yield
        # Few rows enter or leave this sample at a time, so the scales and ramps move slowly.
        rows = np.arange(len(store.y))
        lots = (rows + written - len(rows)).astype(np.uint32) * np.uint32(GOLDEN) / 2**32
        sample = rows[(lots * len(rows) < SAMPLE_ROWS) | (rows >= len(rows) - BLOCK_ROWS)]
        scales.follow_target(store.y, sample)
        scales.follow_cells(columns := self._stored_columns(sample))
        if trains := self._trains(written):
            self._review(written, config)
            self.weights.make_room(len(self.design.order), 1, config)
        self.ramps.follow(scales.cells(columns))
        yield
        self._solve(rows[-RECENT_ROWS:], written)
        if trains:
            yield from self._train(written, config)

    def _review_inputs(self, sample: np.ndarray, config: LongMemoryConfig) -> None:
        design, indicators, ramps = self.design, self.indicators, self.ramps
        before, cells = len(indicators.column), TALLIED + 1 + np.arange(len(sample))
        indicators.review(sample, config.inputs // 2, thresholds=0)
        has_many = (np.diff(np.sort(sample)) > 0).sum(1) >= UNORDERED_VALUES
        own, changes = np.arange(TALLIED + 1), -1 - np.arange(min(len(sample), CHANGED_COLUMNS))
        ramps.add(  # of the earlier targets, only the last two and their difference get ramps
            np.r_[own, cells, changes],
            np.r_[0, 1, TALLIED - 1, TALLIED, cells[has_many]],
            config.inputs // 2 // max(len(sample), 1),
        )
        is_past = (ramps.column < TALLIED).astype(np.float32)
        gains = [np.where(ramps.column < 0, CHANGE_SCALE, 1), 1 - is_past]
        gains = np.c_[[CHANGE_SCALE, 0], np.ones((2, len(indicators.column))), gains].astype(np.float32)
        order = design.order + (design.order > before) * (len(indicators.column) - before)
        design.order = np.append(order, np.setdiff1d(np.arange(gains.shape[1]), order))
        design.gains = gains[:, design.order]

    def _solve(self, rows: np.ndarray, written: int) -> None:
        """Ridge fits on these rows: of the target, and of what each read-out of the network leaves of it."""
        cells, scaled, y = self._scaled(rows)
        design, weights, known = self.design, self.weights, ~np.isnan(y)
        deep = empty(2, len(rows))
        if weights.steps:
            blocks = (len(self.store.y) - 2 - (written - 1) % BLOCK_ROWS - rows) // BLOCK_ROWS
            for part in (slice(start, start + PASS_ROWS) for start in range(0, len(rows), PASS_ROWS)):
                deep[:, part] = weights.own_outputs(self._both(cells[:, part], scaled[:, part]), blocks[part])
        slopes, units = np.zeros((3, 1 + len(scaled))), np.zeros(2)
        for which, used in enumerate([np.arange(len(scaled)), np.arange(TALLIED, TALLIED + 1 + len(cells))]):
            (line, net), units[which] = ridge(scaled[used][:, known], np.stack([y, deep[which]])[:, known])
            slopes[which, np.append(0, used + 1)] = line - units[which] * net
            if not which:
                slopes[2] = line
        design.slopes, design.units = slopes, units.astype(np.float32)

    def _residuals(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rows' inputs, and the network's targets (2, rows) for `concept` and `timeless`."""
        cells, scaled, y = self._scaled(rows)
        residuals = (y - self._lines(scaled)[:2]) / self.design.units[:, None]
        return self._inputs(cells, scaled), residuals.astype(np.float32)

    def _stored(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs, residuals = self._residuals(rows % len(self.store.y))
        return inputs.T * self.design.gains[0], empty(len(rows), 1), residuals[0]

    def _judge(self, answers: np.ndarray, config: LongMemoryConfig) -> tuple[int, float]:
        return self.effort.judge_in_units(answers[..., 0], self.store, self.scales.frame[1], config)

    def _most_steps(self, config: LongMemoryConfig) -> int:
        rows = len(self.store.y)
        share = max(YOUNG_ROWS / rows, config.number_old_share, float(self.effort.surprise))
        return min(config.least_steps + rows // 4, round(config.most_steps * share))

    def _batches(self, steps: int, seed: int, config: LongMemoryConfig) -> Iterator[Batch]:
        """In a batch, rows take turns at teaching the two read-outs."""
        drawn, added = (
            self.store.draw(
                -(-steps // 2), seed, config, fresh=FRESH + SURPRISED_FRESH * float(self.effort.surprise)
            ),
            empty(config.batch, 1),
        )
        turns = (np.arange(config.batch) + np.arange(2)[:, None]) % 2
        gains = np.ascontiguousarray(self.design.gains[turns].swapaxes(1, 2))  # (turns, inputs, rows)
        for start in range(0, len(drawn), CHUNK_STEPS):
            chunk = [
                (self._blocks(rows), *self._residuals(rows)) for rows in drawn[start : start + CHUNK_STEPS]
            ]
            for turn, gain in zip(turns, gains, strict=True):
                is_taught = turn == np.arange(3)[:, None]  # never the linear path, which is solved
                for blocks, inputs, residuals in chunk:
                    yield (inputs * gain).T, added, blocks, np.where(is_taught, residuals[[0, 1, 0]], np.nan)
