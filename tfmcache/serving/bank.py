"""The caches of all streams that have one shape and ring size, side by side, so that they step as a batch."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from tfmcache.models import scaling
from tfmcache.models.long_memory.memory import LongMemory
from tfmcache.models.schedule import next_refresh
from tfmcache.models.state import State, empty_state
from tfmcache.serving import step
from tfmcache.serving.host import own_settings, untouched_like
from tfmcache.serving.lateness import Lateness, Outcome, row_key
from tfmcache.serving.onnx_runtime import OnnxRuntime
from tfmcache.serving.runtimes import CudaGraphRuntime, EagerRuntime, StepFunction
from tfmcache.serving.setup import Setup, Shape, pad_columns

CPU_REFRESH_STREAMS = 8  # refreshed in one call, which bounds the working memory
# Tracing each shape that a stream passes through would cost most of a second. So it is served eagerly at its
# start, and after a change of shape until it has stopped growing.
FIRST_EAGER_ROWS, SETTLING_ROWS = 32, 16

# A piece of learning that can be repeated after an interrupt. It returns the pieces that must follow it.
Chore = Callable[[], Sequence["Chore"] | None]


@dataclass(eq=False)
class Cache:
    """One stream's place in a bank, and what it keeps on the host."""

    memory: LongMemory
    columns: int = 0
    classes: int = 0
    written: int = 0
    traced_from: int = FIRST_EAGER_ROWS  # rows written
    lateness: Lateness = field(default_factory=Lateness)
    bank: "Bank | None" = None
    slot: int = 0
    # The last row predicted with no gap, and its entries under each label: learning it encodes nothing.
    encoded: tuple[tuple[bytes, Sequence[int]], np.ndarray] | None = None
    # And the last row that the long memory read.
    read: tuple[tuple[bytes, Sequence[int]], np.ndarray] | None = None

    def reading(self, x: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        key = x.tobytes(), tokens
        if self.read is None or self.read[0] != key:
            self.read = key, self.memory.read(x[None], [tokens])
        return self.read[1]


class Query(NamedTuple):
    cache: Cache
    x: np.ndarray
    row: Any  # as the caller gave it, which is how its label will find it
    gap: float | None  # None to work it out
    keep: bool = True  # False if no label will come
    tokens: Sequence[int] = ()


class Example(NamedTuple):
    cache: Cache
    x: np.ndarray
    row: Any
    y: Any  # a class number or a target
    tokens: Sequence[int] = ()


def _softmax(logits: list[float]) -> list[float]:
    """For one row, several times faster than NumPy's."""
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


class Bank:
    def __init__(self, setup: Setup, shape: Shape, written: int, fast: bool) -> None:
        self.setup, self.shape, self.layout = setup, shape, setup.layout(shape, written)
        self.rows = setup.ring_rows(written)
        self.is_full = self.rows == setup.ring_rows(setup.budget)
        fastest = CudaGraphRuntime if setup.device.type == "cuda" else OnnxRuntime
        self.runtime_type = fastest if fast else EagerRuntime
        # A row's entries end with its records, for the rings that are kept as predicted.
        parts = step.ring_slices(self.layout)
        self.late = {name: part for name, part in parts.items() if self.layout[name].as_predicted}
        self.width = max(part.stop for part in parts.values())
        self.records = slice(min((part.start for part in self.late.values()), default=self.width), None)
        # By slot. Weak, since with a cycle the collector would choose when a CUDA graph is destroyed.
        self.caches: list[weakref.ref[Cache]] = []
        with own_settings(setup.device):
            self.state = empty_state(self.layout, 1, setup.device)
        self.stream_bytes = sum(tensor.nbytes for tensor in self.state.values())
        self._runtime: EagerRuntime | None = None

    @property
    def runtime(self) -> EagerRuntime:
        if self._runtime is None:
            self._runtime = self.runtime_type(self.setup, self.shape, self.layout, self.state)
        return self._runtime

    def add(self, cache: Cache, state: State) -> None:
        slot = len(self.caches)
        if slot == min(map(len, self.state.values())):
            self._resize(2 * slot)
        self.store(slice(slot, slot + 1), state)
        self.caches.append(weakref.ref(cache))
        cache.bank, cache.slot, cache.encoded = self, slot, None

    def vacate(self, slot: int) -> None:
        """Close the hole that a cache has left. An interrupt here only wastes a slot."""
        last = self.caches[-1]()
        if last and last.bank is self and last.slot == len(self.caches) - 1:
            self.store(slice(slot, slot + 1), self.read(last.slot))
            self.caches[slot], last.slot = self.caches[-1], slot
        self.caches.pop()
        if 0 < len(self.caches) <= len(self.state["written"]) // 4:
            self._resize(2 * len(self.caches))

    def read(self, slot: int) -> State:
        """Views of one stream's state."""
        return {name: tensor[slot : slot + 1] for name, tensor in self.state.items()}

    def predict(self, queries: Sequence[Query]) -> list[list[float]]:
        """Probabilities of the classes so far, or the mean and quantiles. Unlearned columns are ignored."""
        x = pad_columns([query.x for query in queries], self.shape.columns)
        gaps = [query.cache.lateness.delay if query.gap is None else query.gap for query in queries]
        outputs, *entries = self._predict(queries, x, np.array(gaps, np.float32))
        answers = outputs.tolist()
        for index, query in enumerate(queries):
            cache, own = query.cache, entries[0][index] if entries else None
            if own is not None and gaps[index] == 0:
                cache.encoded = (x[index].tobytes(), query.tokens), own if len(x) == 1 else own.copy()
            self.note(query, None if own is None else own[: cache.classes + 1, self.records])
            if not self.setup.model.regresses:
                answers[index] = _softmax(answers[index])[: cache.classes]
        return answers

    def note(self, query: Query, records: np.ndarray | None) -> None:
        """Let a prediction wait for its label, with its records under each class so far and a new one."""
        if query.keep and (self.late or query.gap is None):
            kept = records.copy() if self.late and records is not None else None
            query.cache.lateness.note(row_key(query.row), query.cache.written, query.gap, kept)

    def match(self, example: Example, entry: np.ndarray) -> tuple[tuple[int, Outcome], bool]:
        """What `Lateness.settle` takes, and whether the entry got the records of the row's prediction."""
        lateness, written = example.cache.lateness, example.cache.written
        key = row_key(example.row) if lateness.waiting else 0
        own, outcome = lateness.match(key, written)
        if not (self.late and own and written):
            return (key, outcome), False
        entry[self.records] = 0 if own.records is None else self.setup.model.bind(own.records, example.y)
        return (key, outcome), True

    def learn(self, examples: Sequence[Example]) -> list[Chore]:
        """Encodes one row for each of these streams, and returns the chore that stores them."""
        caches, rows, _, labels, _ = zip(*examples, strict=True)
        x = pad_columns(rows, self.shape.columns)
        if self.setup.model.binds_labels_late:
            known = {
                i: c.encoded[1]
                for i, c in enumerate(caches)
                if c.encoded and c.encoded[0] == (x[i].tobytes(), examples[i].tokens)
            }
            if new := [i for i in range(len(caches)) if i not in known]:
                no_gap = np.zeros(len(new), np.float32)
                _, encoded = self._predict([examples[i] for i in new], x[new], no_gap)
                known.update(zip(new, encoded, strict=True))
            entries = np.array(
                [self.setup.model.bind(known[index], label) for index, label in enumerate(labels)]
            )
        else:
            one_hot = np.eye(self.shape.classes, dtype=np.float32)[list(labels)]
            (entries,) = self._run(step.encode, caches, x, one_hot)

        settled = []
        for index, example in enumerate(examples):
            cache, cells, memory = example.cache, x[index], example.cache.memory
            if self.setup.model.recalls:
                row = cells.copy(), example.tokens, example.y
                memory = memory.learn(row, cache.reading(cells, example.tokens))
            settled.append((memory, *self.match(example, entries[index])[0]))
        return [partial(self._commit, caches, [cache.written for cache in caches], x, entries, settled)]

    def _predict(self, items: Sequence[Query | Example], x: np.ndarray, gaps: np.ndarray) -> list[np.ndarray]:
        inputs = [x, gaps]
        if self.setup.model.recalls:
            recalled = [
                item.cache.memory.recall(item.cache.reading(cells, item.tokens), self.shape.classes)
                for item, cells in zip(items, x, strict=True)
            ]
            inputs.append(recalled[0] if len(items) == 1 else np.concatenate(recalled))
        return self._run(step.predict, [item.cache for item in items], *inputs)

    def _run(self, function: StepFunction, caches: Sequence[Cache], *arrays: np.ndarray) -> list[np.ndarray]:
        slots, runtime = [cache.slot for cache in caches], self.runtime
        eager_rows = min([cache.traced_from - cache.written for cache in caches])
        if eager_rows > 0 and isinstance(runtime, OnnxRuntime):
            return runtime.run_untraced(function, slots, arrays, is_last=eager_rows == 1)
        return runtime.run(function, slots, *arrays)

    def _commit(
        self,
        caches: Sequence[Cache],
        numbers: list[int],
        x: np.ndarray,
        entries: np.ndarray,
        settled: list[Any],
    ) -> list[Chore]:
        self.runtime.write([cache.slot for cache in caches], numbers, x, entries)
        due = []
        for cache, number, (memory, *outcome) in zip(caches, numbers, settled, strict=True):
            cache.written, cache.memory, cache.encoded, cache.read = number + 1, memory, None, None
            cache.lateness.settle(*outcome)
            if next_refresh(number) == number + 1:
                due.append(cache.slot)
        size = CPU_REFRESH_STREAMS if self.setup.device.type == "cpu" else 256
        return [partial(self._refresh, due[start : start + size]) for start in range(0, len(due), size)]

    def _refresh(self, slots: list[int]) -> list[Chore]:
        """The model's is a chore of its own, since it rewrites what tells whether it is needed."""
        with own_settings(self.setup.device):
            index, state = self._chosen(slots)
            scaler = scaling.refresh(state)
            stale = list(compress(slots, self.setup.model.is_stale(state | scaler).tolist()))
        return [partial(self.store, index, scaler), *[partial(self._summarise, stale)] * bool(stale)]

    def _summarise(self, slots: list[int]) -> list[Chore]:
        with own_settings(self.setup.device):
            index, state = self._chosen(slots)
            return [partial(self.store, index, self.setup.model.refresh(state))]

    def _chosen(self, slots: list[int]) -> tuple[slice | list[int], State]:
        """Neighbours are read in place."""
        together = slice(slots[0], slots[0] + len(slots))
        index = together if slots == list(range(together.start, together.stop)) else slots
        return index, {name: tensor[index] for name, tensor in self.state.items()}

    def store(self, slots: slice | list[int], values: State) -> None:
        with torch.inference_mode():
            for name, value in values.items():
                self.state[name][slots] = value.to(self.setup.device)

    def _resize(self, streams: int) -> None:
        self._runtime = None
        # One field at a time, and with the spare slots untouched, so that only the used ones cost memory.
        with torch.inference_mode():
            for name, tensor in self.state.items():
                resized = untouched_like(tensor, streams)
                resized[: len(self.caches)] = tensor[: len(self.caches)]
                self.state[name] = resized
