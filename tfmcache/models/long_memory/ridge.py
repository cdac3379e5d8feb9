"""A linear fit that shrinks each slope by its own evidence (MacKay's automatic relevance determination)."""

import numpy as np

ROUNDS = 3
MOST_COLUMNS = 256  # that get a slope: those that follow the target best
START_PRIOR, LEAST_PRIOR = 0.1, 3e-4  # the share of the target's variance that one column may explain
LEAST_PENALTY, TINY = 1e-6, 1e-12


def ridge(x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Each target's bias and slopes (targets, 1 + columns), and the spread that they leave of the first.

    x (columns, rows) and the targets (targets, rows) are near unit spread. The first sets the penalties.
    """
    (columns, rows), middles, means = x.shape, x.mean(1, np.float64), targets.mean(1)
    x, targets = x - middles[:, None], targets - means[:, None]
    slopes, kept = np.zeros((len(targets), columns)), np.arange(columns)
    if columns > MOST_COLUMNS:
        kept = np.argsort(-np.abs(x @ targets[0]) / (np.linalg.norm(x, axis=1) + TINY))[:MOST_COLUMNS]
        x, columns = x[kept], MOST_COLUMNS
    gram, moments, variance = x @ x.T, targets @ x.T, targets[0].var() + TINY
    sizes = np.maximum(gram.diagonal() / rows, min(variance, 1))
    priors, left = START_PRIOR * variance / sizes, variance
    for _ in range(ROUNDS):
        inverse = np.linalg.inv(gram + np.diag(left / priors + LEAST_PENALTY * sizes))
        slopes[:, kept], determined = moments @ inverse, (1 - inverse.diagonal() * left / priors).clip(1e-3)
        priors = np.square(slopes[0, kept]) / determined + LEAST_PRIOR * variance / sizes
        # New rows leave more than the fitted ones do.
        left = (targets[0] - slopes[0, kept] @ x).var() * (
            1 + 2 * columns / rows
        ) + variance * columns / rows**2
    return np.c_[means - slopes @ middles, slopes], left**0.5
