"""What the prequential loop asks of a learner. The built-in ones are listed in registry.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfmcache.evaluation.datasets import Stream


@dataclass(frozen=True)
class Task:
    """What a learner is told before the first row. Its constructor takes this, then its own options."""

    columns: int
    classes: int  # 0 if the target is a number
    nominal: dict[int, int] = field(default_factory=dict)  # column -> its number of values
    delay: int = 0  # rows between a query and the newest label
    seed: int = 1


class Learner(ABC):
    """Answers one row at a time. Classes are 0, 1, ... in the order of their first appearance."""

    reads_raw_values = False  # if true, a row comes as a dict of its raw values

    @abstractmethod
    def predict(self, x: Any) -> np.ndarray:
        """Class probabilities for one row (columns,), or a value and perhaps the ends of its 90% interval.

        Trailing zeros may be left off the probabilities. An empty array is no answer.
        """

    @abstractmethod
    def learn(self, x: Any, y: Any) -> None:
        """Take one labelled row."""

    def predict_many(self, x: Any) -> Sequence[np.ndarray]:
        """Answer several rows (queries, columns); override it where one call is cheaper than many."""
        return [self.predict(row) for row in x]


class Replayer(ABC):
    """Gives a learner's test-then-train answers, at the task's delay, for a chunk of rows at once."""

    @abstractmethod
    def replay(self, stream: Stream) -> Iterator[np.ndarray]:
        """Answers (rows, classes so far or 3) for one chunk after another."""


def one_hot(label: int | None) -> np.ndarray:
    """The answer of a learner that names a class but gives no probabilities."""
    return np.zeros(0) if label is None else (np.arange(label + 1) == label).astype(float)
