"""Cached streams over arrays: rows are float64 with NaN for what is missing, and classes are 0, 1, 2, ..."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source
from tfmcache.models.long_memory.memory import LongMemory
from tfmcache.models.state import State, empty_state, grow_state
from tfmcache.serving.bank import SETTLING_ROWS, Bank, Cache, Chore, Example, Query
from tfmcache.serving.host import own_settings
from tfmcache.serving.lateness import Lateness, row_key
from tfmcache.serving.runtimes import EagerRuntime
from tfmcache.serving.setup import Setup, Shape, check_count, check_gap, check_numbers
from tfmcache.streams.labels import read_target

Item = TypeVar("Item", Query, Example)
LATENESS, MEMORY = "lateness.", "memory."  # start the names of their arrays among a stream's tensors


def by_bank(items: Sequence[Item]) -> list[tuple[Bank, list[int]]]:
    """The positions of each bank's items, in the order of their slots."""
    groups: dict[Bank, list[int]] = {}
    for index, item in enumerate(items):
        if item.cache.bank:
            groups.setdefault(item.cache.bank, []).append(index)
    for members in groups.values() if len(items) > 1 else ():
        members.sort(key=lambda index: items[index].cache.slot)
    return list(groups.items())


class Banks:
    """Keeps each cache in the bank of its size, and sees learning through."""

    def __init__(self, setup: Setup, fast: bool = True) -> None:
        self.setup, self.fast = setup, fast
        self.banks: dict[tuple[Shape, int], Bank] = {}
        self.chores: list[Chore] = []  # what an interrupt has left undone
        self.first: Chore | None = None

    def run(self, chore: Chore) -> None:
        """Do a chore and all that follows it. An interrupt takes effect once they are done."""
        self.finish()
        try:
            self.chores, self.first = [chore], chore
            self._work()
        except BaseException:
            with suppress(Exception):
                self.finish()
            raise
        finally:
            self.first = None  # it refers back to this object

    def finish(self) -> None:
        """Complete a row whose learning was interrupted twice. To be called before a cache is used."""
        try:
            self._work()
        except BaseException as error:
            # A chore that fails by itself must not block the streams for good. The first has stored nothing.
            if isinstance(error, Exception) or self.chores[:1] == [self.first]:
                del self.chores[:1]
            raise

    def _work(self) -> None:
        while self.chores:
            self.chores = [*(self.chores[0]() or ()), *self.chores[1:]]

    def note_unanswered(self, query: Query) -> None:
        """A row that is asked about before the first label also shows how late labels are."""
        if query.keep and (query.gap is None or self.setup.model.late_rings):
            query.cache.lateness.note(row_key(query.row), 0, query.gap, None)

    def learn(self, examples: Sequence[Example]) -> list[Chore]:
        """A chore: one row for each cache, and no cache twice."""
        for cache, x, _, y, _ in examples:
            bank, classes = cache.bank, self.setup.classes_for(y)
            is_cramped = not bank or (not bank.is_full and cache.written + 1 >= bank.rows)
            if is_cramped or len(x) > cache.columns or classes > cache.classes:
                self.grow(cache, max(len(x), cache.columns), max(classes, cache.classes))
        return [partial(bank.learn, [examples[i] for i in members]) for bank, members in by_bank(examples)]

    def grow(self, cache: Cache, columns: int, classes: int) -> None:
        """Make room for these columns and classes, and for one more row."""
        shape, written, old = self.setup.shape(columns, classes), cache.written + 1, cache.bank
        if (old and old.shape != shape) or (written <= cache.traced_from and columns > cache.columns):
            cache.traced_from = max(cache.traced_from, written + SETTLING_ROWS)
        if not old or (old.shape, old.rows) != (shape, self.setup.ring_rows(written)):
            layout = self.setup.layout(shape, written)
            with own_settings(self.setup.device):
                state = (
                    grow_state(old.read(cache.slot), old.layout, layout) if old else empty_state(layout, 1)
                )
            self._move(cache, self._bank(shape, written), state)
        cache.columns, cache.classes = columns, classes

    def overwrite(self, cache: Cache, new: Cache, state: State) -> None:
        """A chore: the cache takes this state, and what the other keeps on the host."""
        bank = self._bank(self.setup.shape(new.columns, new.classes), new.written)
        if cache.bank is bank:
            bank.store(slice(cache.slot, cache.slot + 1), state)
        else:
            self._move(cache, bank, state)
        cache.__dict__ = vars(new) | {"bank": bank, "slot": cache.slot, "encoded": None, "read": None}

    def new_cache(self) -> Cache:
        return Cache(self.setup.model.long_memory(self.setup.budget))

    def release(self, cache: Cache) -> None:
        self._move(cache, None, {})

    def _bank(self, shape: Shape, written: int) -> Bank:
        if (key := (shape, self.setup.ring_rows(written))) not in self.banks:
            self.banks[key] = Bank(self.setup, shape, written, self.fast)
        return self.banks[key]

    def _move(self, cache: Cache, bank: Bank | None, state: State) -> None:
        old, slot = cache.bank, cache.slot
        if bank:
            bank.add(cache, state)
        else:
            cache.bank = None
        if old:
            old.vacate(slot)
            if not old.caches:
                del self.banks[old.shape, old.rows]

    def tensors(self, cache: Cache) -> State:
        """What `resume` takes: views of the rows held, and none of the rings' empty slots."""
        self.finish()
        state = host_tensors(LATENESS, cache.lateness.arrays())
        if cache.memory.written:
            state |= host_tensors(MEMORY, cache.memory.arrays())
        if cache.bank:
            state |= cache.bank.read(cache.slot) | host_tensors(
                "", {"traced_from": np.array(cache.traced_from)}
            )
            rings = (name for name, field in cache.bank.layout.items() if field.is_ring)
            state |= {name: state[name][..., : cache.written, :] for name in rings}
        return state

    def resume(self, tensors: State, columns: int, classes: int) -> Cache:
        """A cache with a copy of this state, whose rings may have any number of empty slots."""
        self.finish()
        cache = Cache(read_memory(self.new_cache().memory, tensors), lateness=read_lateness(tensors))
        if "written" in tensors:
            cache.columns, cache.classes, cache.written = columns, classes, int(tensors["written"])
            cache.traced_from = int(tensors.get("traced_from", cache.traced_from))
            shape = self.setup.shape(columns, classes)
            layout = self.setup.layout(shape, cache.written)
            for name, field in layout.items():
                found = tuple(tensors[name].shape) if name in tensors else (0, 0)
                rows = min(field.rows, cache.written) if field.is_ring else field.rows
                if (*found[:-2], found[-1]) != (1, *field.lead, field.width) or found[-2] < rows:
                    raise InputError(f"the snapshot is damaged: its {name} does not fit its header")
            with own_settings(self.setup.device):
                state = grow_state({name: tensors[name] for name in ("written", *layout)}, layout, layout)
            self._move(cache, self._bank(shape, cache.written), state)
        return cache


def host_tensors(prefix: str, arrays: dict[str, np.ndarray]) -> State:
    return {prefix + name: torch.from_numpy(array) for name, array in arrays.items()}


def _host_arrays(prefix: str, tensors: State) -> dict[str, np.ndarray]:
    return {n.removeprefix(prefix): t.numpy() for n, t in tensors.items() if n.startswith(prefix)}


def read_lateness(tensors: State) -> Lateness:
    return Lateness.from_arrays(**arrays) if (arrays := _host_arrays(LATENESS, tensors)) else Lateness()


def read_memory(empty: LongMemory, tensors: State) -> LongMemory:
    return empty.restored(arrays) if (arrays := _host_arrays(MEMORY, tensors)) else empty


def to_arrays(tensors: State) -> dict[str, np.ndarray]:
    """For pickles: equal states give equal bytes, which River checks, and they open without a GPU."""
    return {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}


def from_arrays(arrays: dict[str, np.ndarray]) -> State:
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


class CachedStream:
    """One stream, row by row. `fast=False` runs eager torch, the reference."""

    def __init__(
        self,
        checkpoint: Source = None,
        budget: int | None = None,
        device: str | None = None,
        fast: bool = True,
    ) -> None:
        self.banks = Banks(Setup.load(checkpoint, budget, device), fast)
        self.cache = self.banks.new_cache()

    @property
    def setup(self) -> Setup:
        return self.banks.setup

    @property
    def runtime(self) -> str:
        """What served the last rows: "torch", "onnxruntime" or "cuda graphs"."""
        return self.cache.bank.runtime.name if self.cache.bank else EagerRuntime.name

    def predict(self, x: np.ndarray, gap: int | None = None) -> np.ndarray:
        """`gap` counts the rows between this one and the newest learned. By default it is worked out."""
        self.banks.finish()
        query = Query(self.cache, x := check_numbers(x, 1), x, check_gap(gap))
        if self.cache.bank:
            return np.array(self.cache.bank.predict([query])[0])
        self.banks.note_unanswered(query)
        return np.zeros(0)

    def learn(self, x: np.ndarray, y: float) -> None:
        x = check_numbers(x, 1).copy()
        y = read_target(y) if self.setup.model.regresses else check_count("a class number", y, 0)
        if (classes := self.setup.classes_for(y)) > self.cache.classes or len(x) > self.cache.columns:
            self.setup.shape(len(x), classes)  # refuses what the checkpoint has no room for
        self.banks.run(partial(self.banks.learn, [Example(self.cache, x, x, y)]))

    def __getstate__(self) -> tuple[Any, ...]:
        arrays = to_arrays(self.banks.tensors(self.cache))
        return self.setup, self.banks.fast, arrays, self.cache.columns, self.cache.classes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        setup, fast, arrays, columns, classes = state
        self.banks = Banks(setup, fast)
        self.cache = self.banks.resume(from_arrays(arrays), columns, classes)
