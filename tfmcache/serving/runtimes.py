"""Runs the step on chosen streams of a batched state: eagerly (the reference), or as captured CUDA graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from tfmcache.models.state import Layout, State
from tfmcache.serving import host, step
from tfmcache.serving.setup import Setup, Shape

StepFunction = Callable[..., tuple[Tensor, ...]]  # step.predict or step.encode


class EagerRuntime:
    """Takes and returns host arrays; `slots` lists positions on the state's streams axis."""

    name = "torch"

    def __init__(self, setup: Setup, shape: Shape, layout: Layout, state: State) -> None:
        self.setup, self.shape, self.layout, self.state = setup, shape, layout, state
        self.rings = step.ring_slices(layout)

    def run(self, function: StepFunction, slots: list[int], *arrays: np.ndarray) -> list[np.ndarray]:
        return self._call(function.__name__, partial(self._step, function), np.array(slots), *arrays)

    def write(self, slots: list[int], numbers: list[int], x: np.ndarray, entries: np.ndarray) -> None:
        """Make these the streams' newest rows, under these row numbers. Doing it twice changes nothing."""
        self._call("write", self._write, np.array(slots), np.array(numbers), x, entries)

    def _call(self, name: str, function: StepFunction, *arrays: np.ndarray) -> list[np.ndarray]:
        with host.own_settings(self.setup.device):
            outputs = function(*(torch.from_numpy(array).to(self.setup.device) for array in arrays))
            return [output.cpu().numpy() for output in outputs]

    def _step(self, function: StepFunction, slots: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        alone = len(self.state["written"]) == len(slots) == 1
        state = self.state if alone else {name: tensor[slots] for name, tensor in self.state.items()}
        return function(self.setup.model, self.layout, state, *inputs)

    def _write(self, slots: Tensor, numbers: Tensor, x: Tensor, entries: Tensor) -> tuple[Tensor, ...]:
        self.state["raw"][slots, numbers % self.layout["raw"].rows] = x
        places = {self.layout[name].rows for name in self.rings}
        place = {rows: self.setup.model.mask.slots(numbers, rows) for rows in places}
        for name, part in self.rings.items():
            ring = self.state[name].movedim(-2, 1)  # (streams, rows, *lead, width)
            ring[slots, place[ring.shape[1]]] = entries[:, part].unflatten(1, ring.shape[2:]).to(ring.dtype)
        self.state["written"][slots] = numbers + 1
        return ()


class CudaGraphRuntime(EagerRuntime):
    """Captures each function once per power-of-two batch size, and replays it with one launch."""

    name = "cuda graphs"

    def __init__(self, setup: Setup, shape: Shape, layout: Layout, state: State) -> None:
        super().__init__(setup, shape, layout, state)
        self.graphs: dict[tuple[str, int], tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}

    def _call(self, name: str, function: StepFunction, *arrays: np.ndarray) -> list[np.ndarray]:
        device, count = self.setup.device, len(arrays[0])
        size = 1 << (count - 1).bit_length()
        if size > count:  # padding repeats the last stream, so that a write stores the same values twice
            arrays = tuple(array[np.minimum(np.arange(size), count - 1)] for array in arrays)
        with torch.cuda.device(device), torch.inference_mode():
            if (name, size) in self.graphs:
                graph, inputs, outputs = self.graphs[name, size]
                for target, source in zip(inputs, arrays, strict=True):
                    target.copy_(torch.from_numpy(source), non_blocking=True)
                graph.replay()
            else:
                inputs = [torch.from_numpy(array).to(device) for array in arrays]
                with host.own_settings(device):
                    outputs = function(*inputs)  # the real call, which also warms up; a capture runs nothing
                    with _capturing(device) as graph:
                        captured = function(*inputs)
                self.graphs[name, size] = graph, inputs, captured
            return [output[:count].cpu().numpy() for output in outputs]


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _capturing(device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
    """Destroying a graph breaks a capture in progress, and frees its stream's cuBLAS workspace.

    So the collector waits, and workspaces are dropped around a capture, as inductor does: each graph then has
    one in its own memory pool.
    """
    with host.exclusive:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        try:
            gc.disable()
            torch._C._cuda_clearCublasWorkspaces()
            with torch.cuda.graph(graph, stream=_capture_stream(device), capture_error_mode="thread_local"):
                yield graph
        finally:
            if was_collecting:
                gc.enable()
            torch._C._cuda_clearCublasWorkspaces()
