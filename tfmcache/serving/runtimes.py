"""Runs the step on chosen streams of a batched state: eagerly (the reference), or as captured CUDA graphs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tfmcache.models.state import State
from tfmcache.serving import step
from tfmcache.serving.setup import Setup, Shape

StepFunction = Callable[..., tuple[Tensor, ...]]  # step.predict or step.encode


class EagerRuntime:
    """Takes and returns host arrays; `slots` lists positions on the state's streams axis."""

    def __init__(self, setup: Setup, shape: Shape, state: State) -> None:
        self.setup, self.shape, self.state = setup, shape, state
        self.layout = setup.layout(shape)
        self.rings = step.ring_slices(self.layout)

    def run(
        self, function: StepFunction, slots: list[int], x: np.ndarray, extra: np.ndarray
    ) -> list[np.ndarray]:
        outputs = self._call(function.__name__, partial(self._step, function), np.array(slots), x, extra)
        return [output.cpu().numpy() for output in outputs]

    def write(self, slots: list[int], x: np.ndarray, entries: np.ndarray) -> None:
        """Append one row to each of these streams."""
        self._call("write", self._write, np.array(slots), x, entries)

    def _call(self, name: str, function: StepFunction, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        return function(*(torch.from_numpy(array).to(self.setup.device) for array in arrays))

    def _step(self, function: StepFunction, slots: Tensor, x: Tensor, extra: Tensor) -> tuple[Tensor, ...]:
        alone = len(self.state["written"]) == len(slots) == 1
        state = self.state if alone else {name: tensor[slots] for name, tensor in self.state.items()}
        return function(self.setup.model, self.layout, state, x, extra)

    def _write(self, slots: Tensor, x: Tensor, entries: Tensor) -> tuple[Tensor, ...]:
        written = self.state["written"][slots]
        parts = {"raw": x} | {name: entries[:, part] for name, part in self.rings.items()}
        for name, values in parts.items():
            ring = self.state[name].movedim(-2, 1)  # (streams, rows, *lead, width)
            ring[slots, written % ring.shape[1]] = values.unflatten(1, ring.shape[2:])
        self.state["written"][slots] = written + 1
        return ()


class CudaGraphRuntime(EagerRuntime):
    """Captures each function once per power-of-two batch size, and replays it with one launch."""

    def __init__(self, setup: Setup, shape: Shape, state: State) -> None:
        super().__init__(setup, shape, state)
        self.graphs: dict[tuple[str, int], tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}

    def _call(self, name: str, function: StepFunction, *arrays: np.ndarray) -> tuple[Tensor, ...]:
        count = len(arrays[0])
        size = 1 << (count - 1).bit_length()
        # Padding repeats the last stream, so that a write stores the same values twice.
        padded = [torch.from_numpy(array[np.minimum(np.arange(size), count - 1)]) for array in arrays]
        with torch.cuda.device(self.setup.device):
            if (name, size) not in self.graphs:
                inputs, graph = [tensor.to(self.setup.device) for tensor in padded], torch.cuda.CUDAGraph()
                outputs = function(*inputs)  # the real call, which also warms up; a capture runs nothing
                with torch.cuda.graph(graph):
                    self.graphs[name, size] = graph, inputs, function(*inputs)
            else:
                graph, inputs, outputs = self.graphs[name, size]
                for target, source in zip(inputs, padded, strict=True):
                    target.copy_(source, non_blocking=True)
                graph.replay()
        return tuple(output[:count] for output in outputs)
