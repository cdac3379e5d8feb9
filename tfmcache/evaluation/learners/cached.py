"""The package's own model, through each of its serving paths. Torch is imported only when one is built."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream
from tfmcache.evaluation.learners import Learner, Replayer, Task
from tfmcache.evaluation.learners.libraries import Dicts
from tfmcache.evaluation.learners.simple import CosineVote
from tfmcache.evaluation.metrics import with_interval
from tfmcache.limits import INTERVAL

REPLAY_ROWS = 2048  # a chunk, whose rows share its time


class Rows(Learner):
    """The cache, one row of numbers at a time."""

    def __init__(
        self, task: Task, checkpoint: str | None = None, budget: int | None = None, device: str | None = None
    ) -> None:
        from tfmcache.serving.stream import CachedStream

        self.stream, self.delay = CachedStream(checkpoint, budget=budget, device=device), task.delay or None

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.stream.predict(x, gap=self.delay)

    def learn(self, x: np.ndarray, y: int) -> None:
        self.stream.learn(x, y)


class Classifier(Dicts):
    """`StreamClassifier` or `StreamRegressor` end to end, from dicts of raw values."""

    reads_raw_values = True

    def __init__(
        self, task: Task, checkpoint: str | None = None, budget: int | None = None, device: str | None = None
    ) -> None:
        from tfmcache import StreamClassifier, StreamRegressor

        kind = StreamClassifier if task.classes else StreamRegressor
        super().__init__(task, kind(checkpoint, budget, task.delay or None, device))

    def predict(self, x: Any) -> np.ndarray:
        if self.classes:
            return super().predict(x)
        forecast = self.model.forecast_one(x)
        return np.array([forecast.mean, *forecast.quantiles(INTERVAL)])


class Replayed(Replayer):
    """The same answers as `Rows`, from a parallel pass over each chunk."""

    def __init__(
        self, task: Task, checkpoint: str | None = None, budget: int | None = None, device: str | None = None
    ) -> None:
        from tfmcache.serving.replay import Replay

        self.model = Replay(checkpoint, budget=budget, delay=task.delay, device=device)
        self.model.setup.require_task("classification" if task.classes else "regression", "this stream")

    def replay(self, stream: Stream) -> Iterator[np.ndarray]:
        for start in range(0, len(stream.y), REPLAY_ROWS):
            rows = slice(start, start + REPLAY_ROWS)
            answers = self.model.feed(stream.x[rows], stream.y[rows], stream.tokens and stream.tokens[rows])
            yield with_interval(answers) if stream.regresses else answers


@dataclass
class FineTuned(Replayer):
    """Gives no answer on the first `prefix` rows, fine-tunes on them, then serves the tuned weights."""

    task: Task
    checkpoint: str | None = None
    budget: int | None = None
    device: str | None = None  # of the replay; tuning runs on the CPU
    prefix: int = 5000
    steps: int = 100

    def replay(self, stream: Stream) -> Iterator[np.ndarray]:
        from tfmcache.training.finetune import finetune

        known = slice(max(self.prefix - self.task.delay, 0))  # the prefix's later labels have not arrived
        with tempfile.TemporaryDirectory() as folder:
            path = finetune(
                self.checkpoint, stream.x[known], stream.y[known], self.steps, Path(folder, "tuned")
            )
            tuned = Replayed(self.task, str(path), self.budget, self.device)
        for start, answers in zip(count(0, REPLAY_ROWS), tuned.replay(stream)):
            answers[: max(self.prefix - start, 0)] = 0  # the weights have seen these labels
            yield answers


class RepresentationVote(Learner):
    """The cosine vote, on what the module `layer` of a frozen, cached model makes of each row."""

    def __init__(
        self, task: Task, checkpoint: str | None = None, layer: str = "row_norm", **options: Any
    ) -> None:
        from tfmcache.models.checkpoint import load_checkpoint
        from tfmcache.serving.stream import CachedStream

        modules = dict(load_checkpoint(checkpoint).model.named_modules())
        if layer not in modules:
            raise InputError(f"the model has no module {layer!r}; give a nanoTabICL checkpoint or a layer")
        # Eager, since a hook sees nothing of an exported graph.
        self.layer, self.stream = modules[layer], CachedStream(checkpoint, device="cpu", fast=False)
        self.vote = CosineVote(task, **options)
        self.asked: dict[bytes, np.ndarray] = {}  # the representations of rows whose labels are to come

    def predict(self, x: np.ndarray) -> np.ndarray:
        seen: list[Any] = []
        with self.layer.register_forward_hook(lambda _module, _inputs, output: seen.append(output)):
            self.stream.predict(x)
        if not seen:  # the model does not run before the first label
            return np.zeros(0)
        self.asked[x.tobytes()] = representation = seen[0][0, 0].flatten().double().numpy()
        return self.vote.predict(representation)

    def learn(self, x: np.ndarray, y: int) -> None:
        if x.tobytes() not in self.asked:
            self.predict(x)
        if (representation := self.asked.pop(x.tobytes(), None)) is not None:
            self.vote.learn(representation, y)
        self.stream.learn(x, y)
