"""The package's own model, through each of its serving paths. Torch is imported only when one is built."""

import tempfile
from pathlib import Path

import numpy as np

from tfmcache.evaluation.learners.libraries import Dicts
from tfmcache.evaluation.learners.protocol import Learner, Replayer, Task


class Rows(Learner):
    """The cache, one row of numbers at a time."""

    def __init__(
        self, task: Task, checkpoint: str | None = None, budget: int | None = None, device: str | None = None
    ) -> None:
        from tfmcache.serving.stream import CachedStream

        self.stream, self.delay = CachedStream(checkpoint, budget=budget, device=device), task.delay

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.stream.predict(x, gap=self.delay)

    def learn(self, x: np.ndarray, y: int) -> None:
        self.stream.learn(x, y)


class Classifier(Dicts):
    """`StreamClassifier` end to end, through dicts."""

    def __init__(self, task: Task, checkpoint: str | None = None, budget: int | None = None) -> None:
        from tfmcache import StreamClassifier

        super().__init__(task, StreamClassifier(checkpoint=checkpoint, budget=budget, delay=task.delay))


class Replayed(Replayer):
    """The same answers as `Rows`, from a parallel pass over each chunk."""

    def __init__(
        self, task: Task, checkpoint: str | None = None, budget: int | None = None, device: str | None = None
    ) -> None:
        from tfmcache.serving.replay import Replay

        self.replay = Replay(checkpoint, budget=budget, delay=task.delay, device=device)

    def feed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.replay.feed(x, y)


class FineTuned(Replayer):
    """Gives no answer on the first `prefix` rows, fine-tunes on them, then serves the tuned weights."""

    def __init__(
        self,
        task: Task,
        checkpoint: str | None = None,
        budget: int | None = None,
        prefix: int = 5000,
        steps: int = 100,
    ) -> None:
        self.task, self.checkpoint, self.budget = task, checkpoint, budget
        self.prefix, self.steps = prefix, steps
        self.x, self.y = np.zeros((0, task.columns)), np.zeros(0, dtype=np.int64)
        self.tuned: Replayed | None = None

    def feed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.tuned:
            return self.tuned.feed(x, y)
        self.x, self.y = np.concatenate([self.x, x]), np.concatenate([self.y, y])
        if len(self.y) <= self.prefix:
            return np.zeros((len(y), 0))
        self.tuned = self._tune()
        answers = self.tuned.feed(self.x, self.y)
        answers[: self.prefix] = 0  # the weights have seen these labels
        return answers[-len(y) :]

    def _tune(self) -> Replayed:
        from tfmcache.training.finetune import finetune

        known = self.prefix - self.task.delay  # the later labels of the prefix have not arrived yet
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "tuned.safetensors")
            path = finetune(self.checkpoint, self.x[:known], self.y[:known], self.steps, out)
            return Replayed(self.task, str(path), self.budget)
