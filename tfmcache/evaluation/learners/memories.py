"""Which labelled rows a re-encoding learner keeps as its context."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np


class HeldRow(NamedTuple):
    x: np.ndarray
    y: int
    uncertainty: float = 1.0  # entropy of the answer it was given, over log(classes)
    time: int = 0  # how many rows were learned before it


class Fifo:
    """The newest `budget` rows."""

    def __init__(self, budget: int) -> None:
        self.short: deque[HeldRow] = deque(maxlen=budget)

    def add(self, row: HeldRow) -> None:
        self.short.append(row)

    def rows(self) -> list[HeldRow]:
        """Oldest first, since a causal model reads its context in order."""
        return list(self.short)


class DualFifo(Fifo):
    """A short FIFO that overflows into a long store, which drops the oldest row of its largest class."""

    def __init__(self, budget: int, long_share: float = 0.25) -> None:
        self.long_size = int(budget * long_share)
        self.long: list[HeldRow] = []
        super().__init__(budget - self.long_size)

    def add(self, row: HeldRow) -> None:
        if len(self.short) == self.short.maxlen and self.admits(self.short[0]):
            self.long.append(self.short[0])
        self.short.append(row)
        if len(self.long) > self.long_size:
            [(largest, _)] = Counter(kept.y for kept in self.long).most_common(1)
            del self.long[self.victim([slot for slot, kept in enumerate(self.long) if kept.y == largest])]

    def admits(self, row: HeldRow) -> bool:
        return True

    def victim(self, slots: list[int]) -> int:
        """Which of the long store's rows of the largest class to drop."""
        return slots[0]

    def rows(self) -> list[HeldRow]:
        return [*self.long, *self.short]


class Cure(DualFifo):
    """A full long store admits only uncertain rows, and drops one of its two most redundant ones."""

    def __init__(self, budget: int, long_share: float = 0.25, threshold: float = 0.3) -> None:
        super().__init__(budget, long_share)
        self.threshold = threshold

    def admits(self, row: HeldRow) -> bool:
        return len(self.long) < self.long_size or row.uncertainty >= self.threshold

    def victim(self, slots: list[int]) -> int:
        from scipy.spatial.distance import cdist
        from sklearn.preprocessing import scale

        rows = self.rows()
        z = np.nan_to_num(scale(np.array([row.x for row in rows])))  # the long store comes first
        distances = cdist(z[slots], z[slots])
        np.fill_diagonal(distances, np.inf)
        pair = [slots[index] for index in np.unravel_index(distances.argmin(), distances.shape)]
        recent = [slot for slot in range(len(self.long), len(rows)) if rows[slot].y == rows[pair[0]].y]
        if not recent:  # no centroid to compare with
            return min(pair)
        return pair[np.linalg.norm(z[pair] - z[recent].mean(0), axis=1).argmax()]


MEMORIES = {"fifo": Fifo, "dual_fifo": DualFifo, "cure": Cure}
