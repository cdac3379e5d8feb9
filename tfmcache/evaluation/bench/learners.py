"""The ways to serve a row, as learners whose memory is already full, and the peak memory of each."""

import gc
import os
from collections.abc import Callable, Iterable
from itertools import accumulate

import numpy as np
import torch
from torch.autograd.profiler import profile
from torch.autograd.profiler_util import MEMORY_EVENT_NAME

from tfmcache.evaluation.learners import Learner
from tfmcache.models.checkpoint import Source
from tfmcache.serving.reencode import InContextClassifier
from tfmcache.serving.replay import Replay

PEAK_MEMORY = (
    "the weights, the state and the most working tensors alive at once while the costliest row is served, in "
    "MB of 2**20 bytes. CUDA graphs add their pools in full, with any cuBLAS workspace captured there; the "
    "CUDA context and eager cuBLAS's workspace are left out. So is a long memory, which is not in "
    "tensors. ONNX Runtime has no figure, since torch does not see what it allocates"
)


def size_mb(tensors: Iterable[torch.Tensor]) -> float:
    return sum(tensor.nbytes for tensor in tensors) / 2**20


def working_mb(work: Callable[[], object], device: torch.device) -> float:
    """The peak above what is held beforehand. Warm `work` up, or cuBLAS's workspace would count."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with profile(profile_memory=True) as profiler:
        work()
    # The raw events, since the parsed ones sum up each operator and so hide its temporaries.
    events = [event for event in profiler.kineto_results.events() if event.name() == MEMORY_EVENT_NAME]  # type: ignore[union-attr]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0)) / 2**20


def graph_pools_mb() -> float:
    """What all live CUDA graphs keep for their replays, which the allocator's counters take for free."""
    gc.collect()
    torch.cuda.empty_cache()  # returns the pools of dead graphs
    pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    return sum(segment["total_size"] for segment in pools) / 2**20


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
