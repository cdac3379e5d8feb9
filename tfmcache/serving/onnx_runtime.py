"""The CPU's fast path: ONNX Runtime reads the rings where they lie, and NumPy writes to them."""

from typing import Any

import numpy as np

from tfmcache.denormals import flush_denormals
from tfmcache.models.state import Layout, State
from tfmcache.serving.runtimes import EagerRuntime, StepFunction
from tfmcache.serving.setup import Setup, Shape

TILE = 8  # streams per call: enough to share the cost of small operations, few enough to stay in cache

# A new stream gains classes and columns quickly, and tracing each passing shape would cost a second.
EAGER_ROWS = 32


class OnnxRuntime(EagerRuntime):
    def __init__(self, setup: Setup, shape: Shape, layout: Layout, state: State) -> None:
        super().__init__(setup, shape, layout, state)
        self.arrays = {name: tensor.numpy() for name, tensor in state.items()}  # the same memory
        self.by_row = [(np.moveaxis(self.arrays[name], -2, 1), part) for name, part in self.rings.items()]
        self.sessions: dict[tuple[StepFunction, int], tuple[Any, list[str]]] = {}

    def run(self, function: StepFunction, slots: list[int], *arrays: np.ndarray) -> list[np.ndarray]:
        written = self.arrays["written"]
        if max(written[slot] for slot in slots) < EAGER_ROWS:
            return super().run(function, slots, *arrays)
        results, start = [], 0
        while start < len(slots):
            tile = slice(start, start := start + (TILE if len(slots) - start >= TILE else 1))
            own = slots[tile]
            session, names = self.sessions.get((function, len(own))) or self._load(function, len(own), arrays)
            if session is None:
                return super().run(function, slots, *arrays)
            # Neighbouring streams are read in place; scattered ones have to be copied together.
            chosen = slice(own[0], own[-1] + 1) if own == list(range(own[0], own[0] + len(own))) else own
            # An input that is no part of the state is named by its position among the arrays.
            inputs = {
                n: self.arrays[n][chosen] if n in self.arrays else arrays[int(n[3:])][tile] for n in names
            }
            with flush_denormals():
                results.append(session.run(None, inputs))
        if len(results) == 1:
            return results[0]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _load(self, function: StepFunction, streams: int, arrays: tuple[np.ndarray, ...]) -> tuple[Any, list]:
        from tfmcache.serving.export import load_session  # not before the first prediction

        inputs = tuple(((streams, *array.shape[1:]), array.dtype.name) for array in arrays)
        is_full = self.layout == self.setup.layout(self.shape)
        session = load_session(self.setup, self.shape, function, inputs, is_full)
        self.name = "onnxruntime" if session else "torch"
        self.sessions[function, streams] = (
            session,
            [entry.name for entry in session.get_inputs()] if session else [],
        )
        return self.sessions[function, streams]

    def write(self, slots: list[int], numbers: list[int], x: np.ndarray, entries: np.ndarray) -> None:
        # Plain integers index several times faster than arrays do.
        chosen, number = (slots[0], numbers[0]) if len(slots) == 1 else (np.array(slots), np.array(numbers))
        raw, place = self.arrays["raw"], self.setup.model.mask.slots
        raw[chosen, number % raw.shape[1]] = x
        for ring, part in self.by_row:
            ring[chosen, place(number, ring.shape[1])] = entries[:, part].reshape(-1, *ring.shape[2:])
        self.arrays["written"][chosen] = number + 1
