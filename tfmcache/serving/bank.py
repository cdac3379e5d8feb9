"""The caches of all streams that have one shape, side by side, so that any of them step as a batch."""

from dataclasses import dataclass

import numpy as np
import torch

from tfmcache.denormals import flush_denormals
from tfmcache.models import scaling
from tfmcache.models.schedule import next_refresh
from tfmcache.models.state import State, empty_state
from tfmcache.serving import step
from tfmcache.serving.runtimes import CudaGraphRuntime, EagerRuntime
from tfmcache.serving.setup import Setup, Shape

CPU_REFRESH_STREAMS = 8  # refreshed in one call, which bounds the working memory


@dataclass(eq=False)
class Cache:
    """One stream's place in a bank."""

    columns: int = 0
    classes: int = 0
    written: int = 0
    bank: "Bank | None" = None
    slot: int = 0
    # The last row predicted with no gap, and its entries under each label: learning it encodes nothing.
    encoded: tuple[bytes, np.ndarray] | None = None


class Bank:
    def __init__(self, setup: Setup, shape: Shape, fast: bool) -> None:
        self.setup, self.shape = setup, shape
        self.runtime_type = EagerRuntime
        if fast and setup.device.type == "cuda":
            self.runtime_type = CudaGraphRuntime
        elif fast:
            from tfmcache.serving.onnx_runtime import OnnxRuntime  # GPU machines need no ONNX Runtime

            self.runtime_type = OnnxRuntime
        self.caches: list[Cache] = []  # by slot, with no holes
        self.state: State = {}
        self._resize(1)

    def add(self, cache: Cache, state: State) -> None:
        if len(self.caches) == len(self.state["written"]):
            self._resize(2 * len(self.caches))
        cache.bank, cache.slot, cache.encoded = self, len(self.caches), None
        self.caches.append(cache)
        self._store(slice(cache.slot, cache.slot + 1), state)

    def remove(self, slot: int) -> None:
        last = self.caches.pop()
        if slot < len(self.caches):
            self._store(slice(slot, slot + 1), self.read(last.slot))
            self.caches[slot], last.slot = last, slot
        if 0 < len(self.caches) <= len(self.state["written"]) // 4:
            self._resize(2 * len(self.caches))

    def read(self, slot: int) -> State:
        """Views of one stream's state."""
        return {name: tensor[slot : slot + 1] for name, tensor in self.state.items()}

    def predict(self, caches: list[Cache], x: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        """Logits (streams, classes) for x (streams, columns)."""
        logits, *entries = self.runtime.run(step.predict, [cache.slot for cache in caches], x, gaps)
        for index, cache in enumerate(caches if entries else ()):
            if gaps[index] == 0:
                cache.encoded = x[index].tobytes(), entries[0][index].copy()
        return logits

    def learn(self, caches: list[Cache], x: np.ndarray, y: list[int]) -> None:
        slots = [cache.slot for cache in caches]
        if self.setup.model.binds_labels_late:
            new = [
                i for i, cache in enumerate(caches) if not cache.encoded or cache.encoded[0] != x[i].tobytes()
            ]
            if new:
                self.predict([caches[i] for i in new], x[new], np.zeros(len(new), np.float32))
            entries = np.array([c.encoded[1][label] for c, label in zip(caches, y, strict=True) if c.encoded])
        else:
            (entries,) = self.runtime.run(
                step.encode, slots, x, np.eye(self.shape.classes, dtype=np.float32)[y]
            )
        self.runtime.write(slots, x, entries)

        due = []
        for cache in caches:
            if next_refresh(cache.written) == cache.written + 1:
                due.append(cache.slot)
            cache.written, cache.encoded = cache.written + 1, None
        if due:
            self._refresh(due)

    def _refresh(self, slots: list[int]) -> None:
        size = CPU_REFRESH_STREAMS if self.setup.device.type == "cpu" else 256
        with flush_denormals(), torch.inference_mode():
            for start in range(0, len(slots), size):
                part = slots[start : start + size]
                chosen = slice(part[0], part[0] + 1) if len(part) == 1 else part
                state = {name: tensor[chosen] for name, tensor in self.state.items()}
                self._store(chosen, scaling.refresh(state) | self.setup.model.refresh(state))

    def _store(self, slots: slice | list[int], values: State) -> None:
        for name, value in values.items():
            self.state[name][slots] = value.to(self.setup.device)

    def _resize(self, streams: int) -> None:
        used = {name: tensor[: len(self.caches)] for name, tensor in self.state.items()}
        with torch.inference_mode(False):  # or later writes outside the caller's inference mode would fail
            self.state = empty_state(self.setup.layout(self.shape), streams, self.setup.device)
        self._store(slice(0, len(self.caches)), used)
        self.runtime = self.runtime_type(self.setup, self.shape, self.state)
