"""The CPU's fast path: ONNX Runtime reads the rings where they lie, and NumPy writes to them."""

import numpy as np

from tfmcache.denormals import flush_denormals
from tfmcache.models.state import State
from tfmcache.serving.runtimes import EagerRuntime, StepFunction
from tfmcache.serving.setup import Setup, Shape

TILE = 8  # streams per call: enough to share the cost of small operations, few enough to stay in cache

# A new stream gains classes and columns quickly, and tracing each passing shape would cost a second.
EAGER_ROWS = 32


class OnnxRuntime(EagerRuntime):
    def __init__(self, setup: Setup, shape: Shape, state: State) -> None:
        super().__init__(setup, shape, state)
        self.arrays = {name: tensor.numpy() for name, tensor in state.items()}  # the same memory
        self.by_row = {name: np.moveaxis(self.arrays[name], -2, 1) for name in ("raw", *self.rings)}
        self.sessions: dict[tuple[StepFunction, int], tuple] = {}

    def run(
        self, function: StepFunction, slots: list[int], x: np.ndarray, extra: np.ndarray
    ) -> list[np.ndarray]:
        if max(self.arrays["written"][slot] for slot in slots) < EAGER_ROWS:
            return super().run(function, slots, x, extra)
        results, start = [], 0
        with flush_denormals():
            while start < len(slots):
                tile = slice(start, start := start + (TILE if len(slots) - start >= TILE else 1))
                results.append(self._run_tile(function, slots[tile], x[tile], extra[tile]))
        if len(results) == 1:
            return results[0]
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]

    def _run_tile(self, function: StepFunction, slots: list[int], x: np.ndarray, extra: np.ndarray) -> list:
        if (function, len(slots)) not in self.sessions:
            from tfmcache.serving.export import load_session  # not before the first prediction

            session = load_session(self.setup, self.shape, function, len(slots))
            self.sessions[function, len(slots)] = session, [entry.name for entry in session.get_inputs()]
        session, names = self.sessions[function, len(slots)]
        # Neighbouring streams are read in place; scattered ones have to be copied together.
        adjacent = slots == list(range(slots[0], slots[0] + len(slots)))
        chosen = slice(slots[0], slots[-1] + 1) if adjacent else slots
        given = {"x": x, "extra": extra}
        return session.run(None, {n: given[n] if n in given else self.arrays[n][chosen] for n in names})

    def write(self, slots: list[int], x: np.ndarray, entries: np.ndarray) -> None:
        # Plain integers index several times faster than arrays do.
        chosen = slots[0] if len(slots) == 1 else np.array(slots)
        written = self.arrays["written"][chosen]
        for name, ring in self.by_row.items():
            values = x if name == "raw" else entries[:, self.rings[name]]
            ring[chosen, written % ring.shape[1]] = values.reshape(-1, *ring.shape[2:])
        self.arrays["written"][chosen] = written + 1
