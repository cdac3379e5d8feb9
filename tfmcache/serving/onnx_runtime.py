"""The CPU's fast path: ONNX Runtime reads the rings where they lie, and NumPy writes to them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfmcache.models.denormals import flush_denormals
from tfmcache.models.masks import ring_slots
from tfmcache.models.state import Layout, State
from tfmcache.serving.runtimes import EagerRuntime, StepFunction
from tfmcache.serving.setup import Setup, Shape

TILE = 8  # streams per call: enough to share the cost of small operations, few enough to stay in cache
WORTH_A_TILE = 4  # of its streams; fewer go one by one, since copying their rings together costs as much


def _tiles(slots: list[int], size: int) -> Iterator[tuple[range, dict[int, int]]]:
    """The neighbouring slots that each call reads in place, and which of the items each of them serves."""
    start = 0
    while start < len(slots):
        tile, stop = range(first := min(slots[start], size - TILE), first + TILE), start + 1
        while stop < len(slots) and slots[stop - 1] < slots[stop] < tile.stop:
            stop += 1
        if stop - start < WORTH_A_TILE or first < 0:
            tile, stop = range(slots[start], slots[start] + 1), start + 1
        yield tile, {slots[item] - tile.start: item for item in range(start, stop)}
        start = stop


def _inputs(streams: int, arrays: tuple[np.ndarray, ...]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return tuple(((streams, *array.shape[1:]), array.dtype.name) for array in arrays)


class OnnxRuntime(EagerRuntime):
    def __init__(self, setup: Setup, shape: Shape, layout: Layout, state: State) -> None:
        super().__init__(setup, shape, layout, state)
        self.arrays = {name: tensor.numpy() for name, tensor in state.items()}  # the same memory
        self.by_row = [(np.moveaxis(self.arrays[name], -2, 1), part) for name, part in self.rings.items()]
        self.sessions: dict[tuple[StepFunction, int], tuple[Any, dict[str, list[int]]]] = {}
        # For a bank of one stream: a session whose inputs and outputs are bound once, to these buffers.
        self.bound: dict[StepFunction, tuple[Any, Any, list[np.ndarray], list[np.ndarray]]] = {}

    def run(self, function: StepFunction, slots: list[int], *arrays: np.ndarray) -> list[np.ndarray]:
        if function in self.bound and len(slots) == 1:
            session, binding, inputs, outputs = self.bound[function]
            for target, source in zip(inputs, arrays, strict=True):
                target[...] = source
            with flush_denormals():
                session.run_with_iobinding(binding)
            return [output.copy() for output in outputs]

        results = []
        for tile, items in _tiles(slots, len(self.arrays["written"])):
            key, own = (function, len(tile)), slice(tile.start, tile.stop)
            session, shapes = self.sessions.get(key) or self._load(*key, arrays)
            if session is None:
                return super().run(function, slots, *arrays)
            chosen = [items.get(place, 0) for place in range(len(tile))]  # a spare stream takes any row
            given = {f"arg{index}": array[chosen] for index, array in enumerate(arrays)}
            feed = {
                n: (given[n] if n in given else self.arrays[n][own]).reshape(to) for n, to in shapes.items()
            }
            with flush_denormals():
                results.append([output[list(items)] for output in session.run(None, feed)])
        if len(self.arrays["written"]) == len(slots) == 1:
            self._bind(function, given, results[0])
        return [np.concatenate(part) for part in zip(*results, strict=True)]

    def run_untraced(
        self, function: StepFunction, slots: list[int], arrays: tuple[np.ndarray, ...], is_last: bool
    ) -> list[np.ndarray]:
        if is_last:
            from tfmcache.serving.export import prepare

            prepare(self.setup, self.shape, function, _inputs(1, arrays))
        return super().run(function, slots, *arrays)

    def _load(self, function: StepFunction, streams: int, arrays: tuple[np.ndarray, ...]) -> tuple[Any, dict]:
        from tfmcache.serving.export import load_session  # not before the first prediction

        is_full = self.layout == self.setup.layout(self.shape)
        session = load_session(self.setup, self.shape, function, _inputs(streams, arrays), is_full)
        self.name = "onnxruntime" if session else "torch"
        entries = session.get_inputs() if session else []
        shapes = {entry.name: [n if isinstance(n, int) else -1 for n in entry.shape] for entry in entries}
        self.sessions[function, streams] = session, shapes
        return session, shapes

    def _bind(self, function: StepFunction, given: dict[str, np.ndarray], results: list[np.ndarray]) -> None:
        session, shapes = self.sessions[function, 1]
        inputs, outputs = {name: array.copy() for name, array in given.items()}, [a.copy() for a in results]
        binding, buffers = session.io_binding(), self.arrays | inputs
        for name, shape in shapes.items():
            array = buffers[name].reshape(shape)
            binding.bind_input(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        for entry, array in zip(session.get_outputs(), outputs, strict=True):
            binding.bind_output(entry.name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self.bound[function] = session, binding, list(inputs.values()), outputs

    def write(self, slots: list[int], numbers: list[int], x: np.ndarray, entries: np.ndarray) -> None:
        # Plain integers index several times faster than arrays do.
        chosen, number = (slots[0], numbers[0]) if len(slots) == 1 else (np.array(slots), np.array(numbers))
        raw, pinned = self.arrays["raw"], self.setup.model.mask.pinned
        raw[chosen, number % raw.shape[1]] = x
        for ring, part in self.by_row:
            values = entries[:, part] if ring.ndim == 3 else entries[:, part].reshape(-1, *ring.shape[2:])
            ring[chosen, ring_slots(number, ring.shape[1], pinned)] = values
        self.arrays["written"][chosen] = number + 1
