"""Masks on the datapoint axis. To add one, subclass Mask and list it in MASKS: the tests find it there."""

from typing import Any

import torch
from torch import Tensor

from tfmcache.limits import MAX_BUDGET


def ring_slots(numbers: Any, size: int, pinned: int) -> Any:
    if not pinned:
        return numbers % size
    return numbers - (numbers >= size) * ((numbers - pinned) // (size - pinned) * (size - pinned))


class Mask:
    """What a row sees. How many rows a cache holds, and whether one is exact, follow from `visible`."""

    pinned = 0  # a stream's first rows, which never leave a ring, and stop ageing once it is full

    def visible(self, ages: Tensor) -> Tensor:
        """Which keys a row may read, each from its own age: 1 is the previous row, and -1 the next."""
        raise NotImplementedError

    def __init__(self, window: int) -> None:
        self.window = window
        ages = torch.arange(-MAX_BUDGET, 2 * MAX_BUDGET, dtype=torch.float32, device="cpu")
        visible = self.visible(ages)
        seen = ages[visible & (ages > 0)]
        if not len(seen):
            raise ValueError(f"the mask {type(self).__name__} shows no earlier row")
        self.nearest, self.reach = int(seen[0]), int(seen[-1])
        self.has_holes = len(seen) < self.reach
        self.fewest_rows = self.pinned + self.nearest  # in a ring
        self.default_budget = self.reach if self.reach <= MAX_BUDGET else window

        some = torch.arange(2 * window + 1, 0, -3, device="cpu").clamp_max(MAX_BUDGET) + MAX_BUDGET
        self.obstacle = None  # why a cache cannot honour it
        if visible[ages <= 0].any():
            self.obstacle = "lets a row read itself or later rows"
        elif not torch.equal(self.visible(ages[some][None, None]), visible[some][None, None]):
            self.obstacle = "depends on more than each key's age"
        elif self.rows_held(self.reach) < self.reach:
            self.obstacle = "shows rows that its cache does not hold"

    @property
    def cacheable(self) -> bool:
        return self.obstacle is None

    def rows_held(self, rows: int) -> int:
        """The size of the rings for a budget, or for a sequence, of this many rows."""
        return max(self.fewest_rows, min(rows, self.reach))

    def slots(self, numbers: Any, size: int) -> Any:
        """Where a ring of this size keeps the rows of these numbers: an integer, an array or a tensor."""
        return ring_slots(numbers, size, self.pinned)

    def filled(self, written: Tensor, size: int) -> Tensor:
        """1 for each slot that holds a row and 0 for the others, (streams, size)."""
        return (written.float()[:, None] - torch.arange(size, device=written.device).float()).clamp(0, 1)

    def ages(self, written: Tensor, size: int) -> Tensor:
        """The age of the row in each slot, (streams, size): 1 is the newest, and 0 an empty slot."""
        # In integers, so row ten billion is as exact as row ten.
        slots, newest = torch.arange(size, device=written.device), written[:, None]
        ages = ((newest - (slots + 1)) % (size - self.pinned)).float() + 1
        if self.pinned:
            ages = torch.where(slots < self.pinned, (newest.clamp_max(size) - slots).float(), ages)
        return ages * self.filled(written, size)

    def numbers(self, written: Tensor, size: int) -> Tensor:
        """The number of the row in each slot, (streams, size); `written` for an empty slot."""
        slots, ages = torch.arange(size, device=written.device), self.ages(written, size).long()
        return torch.where((slots < self.pinned) & (ages > 0), slots, written[:, None] - ages)


class Bidirectional(Mask):
    """A row reads every other row."""

    def visible(self, ages: Tensor) -> Tensor:
        return ages != 0


class Causal(Mask):
    """A row reads all earlier rows: when served, as many as the budget holds."""

    def visible(self, ages: Tensor) -> Tensor:
        return ages > 0


class Sliding(Mask):
    """A row reads the last `window` rows."""

    def visible(self, ages: Tensor) -> Tensor:
        return (ages > 0) & (ages <= self.window)


class Sinks(Mask):
    """A row reads the stream's first rows and the last `window`, as in StreamingLLM."""

    pinned = 4

    def visible(self, ages: Tensor) -> Tensor:
        return (ages > 0) & (ages <= self.window + self.pinned)


MASKS: dict[str, type[Mask]] = {
    "bidirectional": Bidirectional,
    "causal": Causal,
    "sliding": Sliding,
    "sinks": Sinks,
}
