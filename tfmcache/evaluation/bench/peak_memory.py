"""Peak memory of the two serving paths: weights, state and working tensors, in MB of 2**20 bytes."""

import gc
import os
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import torch
from torch.autograd.profiler import profile
from torch.autograd.profiler_util import MEMORY_EVENT_NAME

from tfmcache.models.base import Model
from tfmcache.models.schedule import next_refresh
from tfmcache.serving.stream import CachedStream

METHODS = {
    "cpu": "the tensors' peak, weights and state included; for the cache on the eager path (fast=False), "
    "since torch does not see ONNX Runtime's allocations",
    "cuda": "the allocator's high-water mark, weights, state and graph capture included",
}


def peak_mb(work: Callable[[], object], model: Model, device: torch.device) -> float:
    """`work` has to allocate its own state, since a CPU's earlier allocations are not seen."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
    with profile(profile_memory=True) as profiler:
        work()
    # The raw events, since the parsed ones sum up each operator and so hide its temporaries.
    events = [event for event in profiler.kineto_results.events() if event.name() == MEMORY_EVENT_NAME]  # type: ignore[union-attr]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    return (weights + max(accumulate(changes, initial=0))) / 2**20


def cached_replica(stream: CachedStream, x: np.ndarray, y: int) -> Callable[[], None]:
    """Work for `peak_mb`: a copy of the stream serves the row before a refresh, its costliest.

    The stream learns (x, y) until that row is due. The copy waits on the host, so that on a GPU the
    original can be dropped before the measurement.
    """
    while next_refresh(stream.cache.written) > stream.cache.written + 1:
        stream.learn(x, y)
    setup, _, *state = stream.__getstate__()

    def serve() -> None:
        replica = object.__new__(CachedStream)
        replica.__setstate__((setup, setup.device.type == "cuda", *state))
        replica.predict(x, 0)
        replica.learn(x, y)

    return serve
