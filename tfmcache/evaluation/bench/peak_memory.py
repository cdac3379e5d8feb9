"""The one definition of peak memory, for every benchmark and device."""

import gc
import os
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch.autograd.profiler import profile
from torch.autograd.profiler_util import MEMORY_EVENT_NAME

DEFINITION = (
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
