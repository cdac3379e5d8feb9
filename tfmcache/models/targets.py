"""What a regressor answers: the mean, then a quantile at each of LEVELS."""

from collections.abc import Sequence

import numpy as np

_LOWER = (0.005, 0.01, 0.025, 0.05, 0.1, 0.175, 0.25, 0.375)
LEVELS = (*_LOWER, 0.5, *(1 - level for level in reversed(_LOWER)))


def log_odds(levels: Sequence[float]) -> np.ndarray:
    return np.log(np.divide(levels, np.subtract(1, levels)))


def quantiles(answers: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """(..., 1 + LEVELS) -> (..., levels). Linear in the log odds, so the tails are exponential."""
    known, asked = log_odds(LEVELS), log_odds(levels)
    below = (known.searchsorted(asked, "right") - 1).clip(0, len(LEVELS) - 2)
    low, high = answers[..., 1 + below], answers[..., 2 + below]
    return low + (high - low) * ((asked - known[below]) / (known[below + 1] - known[below]))
