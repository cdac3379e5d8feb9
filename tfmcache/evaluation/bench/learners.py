"""The ways to serve a row, as learners whose memory is already full."""

from collections.abc import Callable

import numpy as np

from tfmcache.evaluation.bench.peak_memory import graph_pools_mb, size_mb, working_mb
from tfmcache.evaluation.learners import Learner
from tfmcache.models.checkpoint import Source
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay


class Reencoded(Learner):
    """Encodes the rows x, y anew for each query, and slides them on with each label."""

    runtime = "torch"

    def __init__(self, checkpoint: Source, device: str, x: np.ndarray, y: np.ndarray) -> None:
        self.classifier, self.x, self.y = InContextClassifier(checkpoint, device, skim=True), x, y

    def predict(self, x: np.ndarray) -> np.ndarray:
        answer = np.zeros(self.y.max() + 1)
        answer[self.classifier.classes_] = self.classifier.fit(self.x, self.y).predict_proba(x[None])[0]
        return answer

    def learn(self, x: np.ndarray, y: int) -> None:
        self.x, self.y = np.vstack([self.x[1:], x]), np.append(self.y[1:], y)

    def peak_mb(self, work: Callable[[], object]) -> float | None:
        del self.classifier.state  # each fit makes its own, which counts as working tensors
        weights = size_mb(self.classifier.model.state_dict().values())
        return weights + working_mb(work, self.classifier.device)


class Cached(Learner):
    """Goes on, row by row, from where a replay stands."""

    def __init__(self, replay: Replay, fast: bool) -> None:
        self.stream, setup = replay.live(fast), replay.setup
        state = setup.state_bytes(replay.columns, replay.classes) / 2**20
        self.held_mb = size_mb(setup.model.state_dict().values()) + state

    @property
    def runtime(self) -> str:
        return self.stream.runtime

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.stream.predict(x)

    def learn(self, x: np.ndarray, y: int) -> None:
        self.stream.learn(x, y)

    def peak_mb(self, work: Callable[[], object]) -> float | None:
        if self.runtime == "onnxruntime":
            return None
        peak = self.held_mb + working_mb(work, self.stream.setup.device)
        return peak + (graph_pools_mb() if self.runtime == "cuda graphs" else 0)
