"""Masks on the datapoint axis: which keys a row may read, from their age (negative for later rows)."""

from torch import Tensor


def earlier_rows(ages: Tensor, capacity: int) -> Tensor:
    return (ages > 0) & (ages <= capacity)


def other_rows(ages: Tensor, capacity: int) -> Tensor:
    return (ages != 0) & (ages.abs() <= capacity)


# Causal and sliding differ only in capacity: all rows of a training sequence, or the window.
MASKS = {"bidirectional": other_rows, "causal": earlier_rows, "sliding": earlier_rows}
