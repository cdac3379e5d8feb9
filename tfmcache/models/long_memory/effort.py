"""How hard the fast weights train, judged by how they did on rows that they had not yet seen.

Steps are the long memory's main cost. They are earned by beating the linear path, and by beating the simplest
things that a window can do. The network's own answers would tell more, but differ in their last bits between
paths.
"""

import numpy as np

from tfmcache.models.long_memory.arrays import empty
from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.long_memory.links import FLOOR
from tfmcache.models.long_memory.store import Store

HORIZON = 16  # blocks
FULL_GAIN = 0.1  # the share of a rival's loss, or errors, that must be saved to earn every step
NEIGHBOUR_ROWS = 1024
START_DECAY, DECAY_RATE = 0.1, 0.5
LARGEST_SURPRISE = 0.5  # so that the block in which a drift falls counts like any other bad one


class Effort:
    def __init__(self) -> None:
        self.losses = empty(3)  # of each read-out, per block; the linear path is last
        self.errors = empty(3)  # of the first read-out, the last label and the nearest row
        self.decay = np.array(START_DECAY)

    @property
    def report(self) -> list[float]:
        """The two deep read-outs' gains, the first one's lead, and the decay, each near unit spread."""
        gains = np.log((self.losses[-1] + FLOOR) / (self.losses[:-1] + FLOOR)) / FULL_GAIN / 2
        lead = np.log((self.errors[1:].min() + 1) / (self.errors[0] + 1))
        return [*np.tanh([*gains, lead]), np.log(self.decay / START_DECAY) / 2]

    def judge(self, answers: np.ndarray, store: Store, config: LongMemoryConfig) -> tuple[int, float]:
        """Steps and weight decay, from the answers (rows, read-outs, classes) for the store's newest rows."""
        rows = len(answers)
        y, surprises = store.y[-rows:], np.log((1 + FLOOR) / (answers + FLOOR))
        losses = surprises[np.arange(rows), :, y].sum(0) + FLOOR
        guesses = np.array([answers[:, 0].argmax(1), *_simple_guesses(store, rows)])
        steps = self._steps(losses, (guesses != y).sum(1, np.float32), config)
        overconfidence = (losses[0] - (answers * surprises)[:, 0].sum()) / self.losses[0] - config.tolerance
        change = np.exp(DECAY_RATE * overconfidence.clip(-LARGEST_SURPRISE, LARGEST_SURPRISE))
        self.decay = np.clip(self.decay * change, config.least_decay, config.most_decay)
        return steps, float(self.decay)

    def _steps(self, losses: np.ndarray, errors: np.ndarray, config: LongMemoryConfig) -> int:
        rate = 1 / HORIZON if self.losses.any() else 1
        self.losses = self.losses + rate * (losses - self.losses)
        self.errors = self.errors + rate * (errors - self.errors)
        # A network that only draws level with the window's simplest guess is still catching up.
        behind = self.errors[0] / (self.errors[1:].min() + 1) - 2 * FULL_GAIN
        earned = np.clip((1 - max(self.losses[0] / self.losses[-1], behind)) / FULL_GAIN, 0, 1)
        return round(config.least_steps + (config.most_steps - config.least_steps) * earned)


class NumberEffort(Effort):
    LARGEST_ERROR = 10  # in units
    DECAY_ROWS = (512, 8192)  # between these, the decay falls as the rows grow
    SURPRISE, FADING = 1.2, 0.5  # a loss that many times the usual one shows a drift; per block

    def __init__(self) -> None:
        super().__init__()
        self.surprise = np.zeros(())  # from 0 to 1

    def judge_in_units(
        self, answers: np.ndarray, store: Store, unit: float, config: LongMemoryConfig
    ) -> tuple[int, float]:
        """As `judge`, for estimates (rows, read-outs), by their squared errors."""
        guesses = np.concatenate([answers.T, _simple_guesses(store, len(answers))])
        squares = np.square((guesses - store.y[-len(answers) :]) / (unit or 1))
        losses = np.fmin(squares, self.LARGEST_ERROR**2).sum(1, np.float32) + FLOOR
        surprise = np.clip(losses[0] / (self.losses[0] or np.inf) - self.SURPRISE, 0, 1)
        self.surprise = np.array(max(float(surprise), self.FADING * float(self.surprise)))
        self.decay = np.array(
            config.most_decay * self.DECAY_ROWS[0] / np.clip(len(store.y), *self.DECAY_ROWS)
        )
        return self._steps(losses[:3], losses[[0, 3, 4]], config), float(self.decay)


def _simple_guesses(store: Store, rows: int) -> list[np.ndarray]:
    """For each of the newest rows, the last label, and that of the nearest row before them all."""
    return [np.roll(store.y[-rows - 1 :], 1)[-rows:], _nearest_labels(store, rows)]


def _nearest_labels(store: Store, rows: int) -> np.ndarray:
    newest = np.arange(max(len(store.y) - NEIGHBOUR_ROWS - rows, 0), len(store.y))
    x, y = store.cells(newest), store.y[newest]
    x[~np.isfinite(x)] = 0
    if len(y) == rows:
        return np.zeros(rows, y.dtype)
    x /= np.abs(x).mean(1, keepdims=True) + np.float32(1e-30)
    earlier = x[:, :-rows]
    return y[(x[:, -rows:].T @ earlier - np.square(earlier).sum(0) / 2).argmax(1)]
