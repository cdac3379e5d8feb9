"""The rows that the long memory learns from, oldest first."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty, grown
from tfmcache.models.long_memory.config import LongMemoryConfig

ORIGIN_ROWS = 128  # whose medians are the origin, so that no wild first value sets it
SPARE_SHARE = 1 / 16
RECENT_ROWS, FRESH_ROWS = 2048, 256


class Shelf:
    """Rows (rows, columns) with room for more, so that adding a block seldom copies the others.

    Stores share it. Only one whose rows end at `filled` may add to it, so none sees its rows change.
    """

    def __init__(self, rows: np.ndarray, spare: int) -> None:
        self.rows, self.filled = np.empty((len(rows) + spare, rows.shape[1]), rows.dtype), len(rows)
        self.rows[: len(rows)] = rows


class Store:
    shelf: tuple[Shelf, int] | None = None  # where x lies, and where it ends there

    def __init__(self, target: type = np.uint8, tallied: type = np.int8) -> None:
        self.origin = empty(0, dtype=np.float64)  # per column, so that float32 resolves a timestamp
        self.x = empty(0, 0, dtype=np.float64)  # (columns, rows); float32 once the origin is settled
        self.y = empty(0, dtype=target)
        # What the tallies said when each row arrived. Later they hold its label, and would give it away.
        self.tallied = empty(0, 0, dtype=tallied)  # (rows, classes)

    def __getstate__(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if name != "shelf"}

    def __copy__(self) -> "Store":
        twin = Store()
        twin.__dict__ = dict(vars(self))
        return twin

    @property
    def spare_bytes(self) -> int:
        return self.shelf[0].rows.nbytes - self.x.nbytes if self.shelf else 0

    def cells(self, rows: np.ndarray) -> np.ndarray:
        """(columns, rows), laid out alike however x is."""
        return np.ascontiguousarray(self.x.T[rows].T)

    def shift(self, x: np.ndarray) -> np.ndarray:
        """Raw rows (rows, any width) as they are stored, (columns, rows)."""
        x = grown(x[:, : len(self.origin)], len(self.origin), fill=np.nan)
        return (x - self.origin).astype(self.x.dtype).T

    def add(self, x: np.ndarray, y: np.ndarray, tallied: np.ndarray, budget: int, megabytes: float) -> None:
        if (is_young := self.x.dtype == np.float64) and len(self.y) + len(y) >= ORIGIN_ROWS:
            earlier, is_young = grown(self.x, x.shape[1], 0, np.nan).T, False
            self.origin, self.x, x = self.origin[:0], empty(0, 0), np.concatenate([earlier, x])
        self.origin = np.zeros(x.shape[1]) if is_young else grown(self.origin, x.shape[1], fill=np.nan).copy()
        for column in np.flatnonzero(np.isnan(self.origin) & ~np.isnan(x).all(0)):
            self.origin[column] = np.nanquantile(x[:, column], 0.5, method="lower")
        columns, classes = len(self.origin), tallied.shape[1]
        room = min(
            budget, int(megabytes * 1e6) // (4 * columns + classes * self.tallied.itemsize + self.y.itemsize)
        )
        kept = slice(max(len(self.y) + len(y) - room, 0), None)
        self.y = np.concatenate([self.y[kept], y.astype(self.y.dtype)])
        self._shelve(self.shift(x).T)
        self.tallied = np.concatenate(
            [grown(self.tallied, classes)[kept], tallied.astype(self.tallied.dtype)]
        )

    def _shelve(self, rows: np.ndarray) -> None:
        """Afterwards x has as many rows as y."""
        shelf, end = self.shelf or (None, 0)
        if (
            not shelf
            or shelf.filled != end
            or shelf.rows[end : end + len(rows)].shape != rows.shape
            or shelf.rows.dtype != rows.dtype
        ):
            shelf = Shelf(
                grown(self.x, rows.shape[1], 0, np.nan).T, len(rows) + int(len(self.y) * SPARE_SHARE)
            )
            end = shelf.filled
        shelf.filled = end + len(rows)
        shelf.rows[end : shelf.filled] = rows
        self.x, self.shelf = shelf.rows[shelf.filled - len(self.y) : shelf.filled].T, (shelf, shelf.filled)

    def draw(
        self,
        steps: int,
        seed: int,
        config: LongMemoryConfig,
        boost: np.ndarray | None = None,
        fresh: float = 0,
    ) -> np.ndarray:
        """Row numbers (steps, batch), each batch ascending.

        `boost` multiplies each class's chance, and `fresh` adds draws of the newest rows, per usual draw.
        """
        rows = len(self.y)
        weights = np.ones(rows) if boost is None else boost[self.y]
        weights[-RECENT_ROWS:] *= 1 + config.recent_share / (1 - config.recent_share) * max(
            rows / RECENT_ROWS, 1
        )
        if fresh:
            weights[-FRESH_ROWS:] += weights.sum() * fresh / FRESH_ROWS
        totals, count = weights.cumsum(), steps * config.batch
        marks = (np.arange(count) + np.random.default_rng(seed).random(count)) * (totals[-1] / count)
        drawn = totals.searchsorted(marks).clip(0, rows - 1).reshape(config.batch, steps)
        return np.random.default_rng(seed).permuted(drawn, axis=1).T
