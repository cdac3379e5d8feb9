"""Baselines without a model."""

from typing import Any

import numpy as np

from tfmcache.evaluation.learners import Learner, Task, one_hot


class NoChange(Learner):
    """Repeats the newest label."""

    def __init__(self, task: Task) -> None:
        self.answer, self.classes = np.zeros(0), task.classes

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.answer

    def learn(self, x: np.ndarray, y: Any) -> None:
        self.answer = one_hot(y) if self.classes else np.array([y])


class Majority(Learner):
    """Answers with the class frequencies so far."""

    def __init__(self, task: Task) -> None:
        self.counts = np.zeros(task.classes)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.counts / max(self.counts.sum(), 1)

    def learn(self, x: np.ndarray, y: int) -> None:
        self.counts[y] += 1


class CosineVote(Learner):
    """The newest `budget` rows vote, with weight exp(cosine / temperature) halved every `half_life` rows.

    The drift gate switches to `drift_half_life` while the error over about 30 rows lies more than
    `gate` above the error over about 500.
    """

    ERROR_SPANS = np.array([30, 500])

    def __init__(
        self,
        task: Task,
        budget: int = 1000,
        temperature: float = 0.1,
        half_life: float = 500,
        drift_half_life: float = 50,
        gate: float = 0.15,
    ) -> None:
        self.x = np.zeros((budget, 0))  # the first row decides the width
        self.y = np.zeros(budget, dtype=int)
        self.mean, self.variance = np.zeros(1), np.zeros(1)
        self.errors = np.zeros(2)
        self.seen = 0
        self.temperature, self.gate = temperature, gate
        self.half_life, self.drift_half_life = half_life, drift_half_life

    @property
    def drifting(self) -> bool:
        return bool(self.errors[0] > self.errors[1] + self.gate)

    def predict(self, x: np.ndarray) -> np.ndarray:
        held = min(self.seen, len(self.y))
        if not held:
            return np.zeros(0)
        scale = np.sqrt(np.where(self.variance > 0, self.variance, np.inf))  # a constant column says nothing
        rows, query = (self.x[:held] - self.mean) / scale, (self._filled(x) - self.mean) / scale
        cosine = rows @ query / (np.linalg.norm(rows, axis=1) * np.linalg.norm(query) + 1e-12)
        age = (self.seen - 1 - np.arange(held)) % len(self.y)
        half_life = self.drift_half_life if self.drifting else self.half_life
        logits = cosine / self.temperature - np.log(2) * age / half_life
        votes = np.bincount(self.y[:held], np.exp(logits - logits.max()))
        return votes / votes.sum()

    def learn(self, x: np.ndarray, y: int) -> None:
        if self.seen:
            wrong = self.predict(x).argmax() != y
            self.errors += (wrong - self.errors) / np.minimum(self.seen, self.ERROR_SPANS)
        else:
            self.x = np.zeros((len(self.y), len(x)))
        x, slot = self._filled(x), self.seen % len(self.y)
        self.x[slot], self.y[slot] = x, y
        self.seen += 1
        rate, deviation = 1 / min(self.seen, len(self.y)), x - self.mean
        self.mean = self.mean + rate * deviation
        self.variance = (1 - rate) * (self.variance + rate * deviation**2)

    def _filled(self, x: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(x), x, self.mean)
