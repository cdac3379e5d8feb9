"""95% intervals from rows that were right or wrong, taken as independent."""

import math

import numpy as np

Z = 1.96


def accuracy_interval(right: np.ndarray) -> tuple[float, float]:
    """Wilson's, which stays inside 0 to 1."""
    hits, rows = int(right.sum()), len(right)
    centre, margin = hits + Z**2 / 2, Z * math.sqrt(hits * (rows - hits) / rows + Z**2 / 4)
    return (centre - margin) / (rows + Z**2), (centre + margin) / (rows + Z**2)


def difference_interval(right: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """Of one accuracy minus another on the same rows: Agresti and Min's, which has width even with no gap."""
    wins, losses, rows = int((right > other).sum()), int((right < other).sum()), len(right) + 2
    margin = Z * math.sqrt(wins + losses + 1 - (wins - losses) ** 2 / rows)
    return (wins - losses - margin) / rows, (wins - losses + margin) / rows
