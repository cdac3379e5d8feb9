"""Cached streams over arrays: rows are float64 with NaN for what is missing, and labels are 0, 1, 2, ..."""

from collections.abc import Iterator, Sequence

import numpy as np

from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source
from tfmcache.models.state import State, empty_state, grow_state
from tfmcache.serving.bank import Bank, Cache
from tfmcache.serving.setup import Setup, Shape, check_count


def softmax(logits: np.ndarray) -> np.ndarray:
    """In float64, so that each row sums to 1 as closely as River asks."""
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


class CachePool:
    """Steps any set of caches in batches. A cache changes banks when its stream outgrows its shape."""

    def __init__(self, setup: Setup, fast: bool = True) -> None:
        self.setup, self.fast = setup, fast
        self.banks: dict[Shape, Bank] = {}

    def predict(
        self, caches: Sequence[Cache], rows: Sequence[np.ndarray], gaps: Sequence[int]
    ) -> list[np.ndarray]:
        """For each row, probabilities of its stream's classes so far. Columns not yet learned are ignored."""
        answers = [np.zeros(0)] * len(caches)
        for bank, members, x in self._batches(caches, rows):
            chosen_gaps = np.array([gaps[index] for index in members], np.float32)
            probabilities = softmax(bank.predict([caches[index] for index in members], x, chosen_gaps))
            for index, answer in zip(members, probabilities, strict=True):
                answers[index] = answer[: caches[index].classes]
        return answers

    def learn(self, caches: Sequence[Cache], rows: Sequence[np.ndarray], labels: Sequence[int]) -> None:
        """One row for each cache; no cache may appear twice."""
        for cache, row, label in zip(caches, rows, labels, strict=True):
            if len(row) > cache.columns or label >= cache.classes:
                self._grow(cache, max(len(row), cache.columns), max(label + 1, cache.classes))
        for bank, members, x in self._batches(caches, rows):
            bank.learn([caches[index] for index in members], x, [labels[index] for index in members])

    def place(self, cache: Cache, state: State) -> None:
        shape = self.setup.shape(cache.columns, cache.classes)
        if shape not in self.banks:
            self.banks[shape] = Bank(self.setup, shape, self.fast)
        self.banks[shape].add(cache, state)

    def release(self, cache: Cache) -> None:
        if bank := cache.bank:
            bank.remove(cache.slot)
            cache.bank = None
            if not bank.caches:
                del self.banks[bank.shape]

    def _grow(self, cache: Cache, columns: int, classes: int) -> None:
        shape, bank = self.setup.shape(columns, classes), cache.bank
        cache.columns, cache.classes = columns, classes
        if bank is None:
            self.place(cache, empty_state(self.setup.layout(shape), 1, self.setup.device))
        elif bank.shape != shape:
            state = grow_state(bank.read(cache.slot), self.setup.layout(bank.shape), self.setup.layout(shape))
            self.release(cache)
            self.place(cache, state)

    @staticmethod
    def _batches(
        caches: Sequence[Cache], rows: Sequence[np.ndarray]
    ) -> Iterator[tuple[Bank, list[int], np.ndarray]]:
        groups: dict[Bank, list[int]] = {}
        for index, cache in enumerate(caches):
            if cache.bank:
                groups.setdefault(cache.bank, []).append(index)
        for bank, members in groups.items():
            members.sort(key=lambda index: caches[index].slot)
            x = np.full((len(members), bank.shape.columns), np.nan)
            for target, index in zip(x, members, strict=True):
                row = rows[index][: len(target)]
                target[: len(row)] = row
            yield bank, members, x


class CachedStream:
    """One stream, row by row. `fast=False` runs eager torch, the reference."""

    def __init__(
        self,
        checkpoint: Source = None,
        budget: int | None = None,
        device: str | None = None,
        fast: bool = True,
    ) -> None:
        self.pool, self.cache = CachePool(Setup.load(checkpoint, budget, device), fast), Cache()

    def predict(self, x: np.ndarray, gap: int = 0) -> np.ndarray:
        """`gap` counts the rows between this one and the newest that was learned."""
        if gap < 0:
            raise InputError(f"the gap cannot be negative, got {gap}")
        return self.pool.predict([self.cache], [x], [gap])[0]

    def learn(self, x: np.ndarray, y: int) -> None:
        self.pool.learn([self.cache], [x], [check_count("a class number", y, 0)])
