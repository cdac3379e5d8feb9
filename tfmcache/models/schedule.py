"""When a stream's statistics are refreshed, and where queries fall among its labelled rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

REFRESH_PERIOD = 128


def next_refresh(written: int) -> int:
    """After each of the first rows, then four times per doubling, then periodically."""
    period = min(REFRESH_PERIOD, 1 << max(written.bit_length() - 3, 0))
    return (written // period + 1) * period


def blocks(written: int, rows: int) -> Iterator[tuple[slice, bool]]:
    """Split the next rows at each refresh. Yields a block and whether a refresh follows it."""
    start = 0
    while start < rows:
        due = next_refresh(written + start) - written
        yield slice(start, min(due, rows)), due <= rows
        start = due


class Queries(NamedTuple):
    """Rows that are predicted before labels that precede them are known."""

    rows: Tensor  # (streams, queries, ...)
    position: Tensor  # (queries,), ascending: how many of the chunk's labelled rows each may read
    gap: Tensor  # (streams, queries, 1): rows between each and the newest of those
    # For rings that are kept as predicted: the one-hot labels to come (streams, queries, classes), and how
    # many rows the stream will have learned when each arrives (queries,), or -1 to keep nothing.
    labels: Tensor | None = None
    turn: Tensor | None = None
    recalled: Tensor | None = None  # (streams, queries, width): what the long memory gave each

    def within(self, block: slice) -> "Queries":
        """Those asked just before one of the block's rows is learned, with positions inside the block."""
        bounds = torch.tensor([block.start, block.stop], device=self.position.device)
        chosen = slice(*torch.searchsorted(self.position, bounds).tolist())
        rows, position, *rest = (
            part if part is None else part[chosen] if part.ndim == 1 else part[:, chosen] for part in self
        )
        return Queries(rows, position - block.start, *rest)  # type: ignore[arg-type, operator]
