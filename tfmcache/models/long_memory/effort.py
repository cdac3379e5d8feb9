"""How hard the fast weights train, judged by how they did on rows that they had not yet seen."""

import numpy as np

from tfmcache.models.long_memory.arrays import empty
from tfmcache.models.long_memory.config import LongMemoryConfig

HORIZON = 16  # blocks
FULL_GAIN = 0.1  # the share of the linear path's loss that the network must save to earn all its steps
FLOOR = 1e-3  # under a probability
TOLERANCE = 0.06  # overconfidence, as a share of the loss, that raises no decay
START_DECAY, DECAY_RATE = 0.1, 0.5
LARGEST_SURPRISE = 0.5  # so that the block in which a drift falls counts like any other bad one


class Effort:
    def __init__(self) -> None:
        self.losses = empty(3)  # of each read-out, per block; the linear path is last
        self.decay = np.array(START_DECAY)

    @property
    def report(self) -> list[float]:
        """The two deep read-outs' gains and the decay, each near unit spread."""
        gains = np.tanh(np.log((self.losses[-1] + FLOOR) / (self.losses[:-1] + FLOOR)) / FULL_GAIN / 2)
        return [*gains, np.log(self.decay / START_DECAY) / 2]

    def judge(self, answers: np.ndarray, y: np.ndarray, config: LongMemoryConfig) -> tuple[int, float]:
        """Steps and weight decay, from a new block's answers (rows, read-outs, classes)."""
        surprises = np.log((1 + FLOOR) / (answers + FLOOR))
        losses = surprises[np.arange(len(y)), :, y].sum(0) + FLOOR
        self.losses = self.losses + (losses - self.losses) / (HORIZON if self.losses.any() else 1)
        overconfidence = (losses[0] - (answers * surprises)[:, 0].sum()) / self.losses[0] - TOLERANCE
        change = np.exp(DECAY_RATE * overconfidence.clip(-LARGEST_SURPRISE, LARGEST_SURPRISE))
        self.decay = np.clip(self.decay * change, config.least_decay, config.most_decay)
        gain = np.clip((1 - self.losses[0] / self.losses[-1]) / FULL_GAIN, 0, 1)
        return round(config.least_steps + (config.most_steps - config.least_steps) * gain), float(self.decay)
