"""How the fast weights' outputs meet a target: as the logits of classes, or as a number near unit spread."""

import numpy as np

from tfmcache.models.long_memory.arrays import softmax

FLOOR = 1e-3  # under a probability, or a squared error
OUTLIER = 4  # in spreads; an error pulls hardest at this size


class Classes:
    timeless_weight = 0.25  # in the loss
    averages_steps = False  # or blocks, for the weights that answer

    def errors(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The loss's gradient at the outputs (read-outs, rows, classes), for labels (rows,)."""
        errors = softmax(outputs)
        errors[:, np.arange(len(y)), y] -= 1
        return errors

    def fit(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The log-likelihood of all rows under each code, from outputs (rows, classes, codes)."""
        weights = np.exp(outputs - outputs.max(1, keepdims=True))
        return np.log(weights[np.arange(len(y)), y] / weights.sum(1) + FLOOR).sum(0)


class Numbers:
    """There is one output where `Classes` has one a class. A target of NaN teaches nothing."""

    timeless_weight = 1.0
    averages_steps = True

    def errors(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each read-out has targets of its own: y is (read-outs, rows)."""
        errors = outputs - y[..., None]
        errors[np.isnan(errors)] = 0
        return errors / (1 + np.square(errors / OUTLIER))

    def fit(self, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Under Student's t with 3 degrees of freedom, and the spread of the best code."""
        squares = np.nan_to_num(np.square(outputs[:, 0] - y[:, None]))
        return -2 * np.log1p(squares / (squares.mean(0).min() + FLOOR)).sum(0)


Link = Classes | Numbers
