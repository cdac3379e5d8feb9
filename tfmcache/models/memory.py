"""What a model's layers read: the rings of earlier rows, seen through a mask.

A model calls `read(name, entry)` for each of its rings, where `entry(labels)` gives what the rows in hand
will leave in that ring. The same forward pass then serves a query, a chunk and a whole training sequence.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tfmcache.models.masks import MASKS
from tfmcache.models.state import State, append_rows, slot_ages
from tfmcache.models.state import join as join

Entry = Callable[[Tensor], Tensor]  # one-hot labels (streams, rows, classes) -> (streams, ..., rows, width)

# Finite, so that a row with nothing to read falls on an empty slot and gets zeros.
EMPTY_SLOT_BIAS = -1e9
HIDDEN_BIAS = -1e20  # finite too, so that it can be multiplied by a weight that is being trained


class Memory:
    """For queries: each reads the rings as they stand. Entries are kept until their label is known."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.entries: dict[str, Entry] = {}
        self._views: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, name: str, entry: Entry) -> None:
        self.entries[name] = entry

    def read(self, name: str, entry: Entry) -> Tensor:
        """The keys or values to attend over, (streams, ..., keys, width)."""
        self.write(name, entry)
        return self.state[name]

    def ages(self, name: str) -> Tensor:
        """(streams, rows, keys): 1 for the previous row, and 0 for whatever the mask hides."""
        return self._view(name)[0]

    def bias(self, name: str) -> Tensor:
        """The mask as an additive attention bias, (streams, rows, keys)."""
        return self._view(name)[1]

    def position(self) -> Tensor:
        """How many rows came before each row in hand, (streams, rows)."""
        return self.state["written"][:, None]

    def _view(self, name: str) -> tuple[Tensor, Tensor]:
        capacity = int(self.state[name].shape[-2])
        if capacity not in self._views:
            self._views[capacity] = self._mask(capacity)
        return self._views[capacity]

    def _mask(self, capacity: int) -> tuple[Tensor, Tensor]:
        ages = slot_ages(self.state["written"], capacity)[:, None]
        return ages, (ages == 0).float() * EMPTY_SLOT_BIAS


class ChunkMemory(Memory):
    """For labelled rows of streams that are equally far along: each also reads the chunk's other rows."""

    def __init__(self, state: State, labels: Tensor, mask: str = "sliding") -> None:
        super().__init__(state)
        self.labels, self.visible = labels, MASKS[mask]
        self.written = int(state["written"][0])
        self.offsets = torch.arange(labels.shape[1], device=labels.device)
        self._fresh: dict[str, Tensor] = {}
        self._joined: dict[str, Tensor] = {}

    def write(self, name: str, entry: Entry) -> None:
        # The labelled pass comes first; a later pass of queries reads the same entries.
        if name not in self._fresh:
            self._fresh[name] = entry(self.labels)

    def read(self, name: str, entry: Entry) -> Tensor:
        self.write(name, entry)
        if name not in self._joined:
            ring = self.state[name][..., : max(self.written, 1), :]
            oldest = self.written % ring.shape[-2]
            parts = [ring[..., oldest:, :], ring[..., :oldest, :], self._fresh[name].to(ring.dtype)]
            self._joined[name] = torch.cat(parts, -2)
        return self._joined[name]

    def position(self) -> Tensor:
        return self.written + self.offsets[None]

    def move_to(self, offsets: Tensor) -> None:
        """Serve queries next: each reads that many of the chunk's labelled rows."""
        self.offsets = offsets
        self._views.clear()

    def commit(self) -> None:
        """Move the chunk's entries into the rings."""
        for name, entries in self._fresh.items():
            self.state[name] = append_rows(self.state[name], entries, self.written)
        self.state["written"] = self.state["written"] + self.labels.shape[1]

    def _mask(self, capacity: int) -> tuple[Tensor, Tensor]:
        # Keys are in order of arrival, so each row's mask is a stretch of the same line of ages.
        rows, in_ring = int(self.labels.shape[1]), min(max(self.written, 1), capacity)
        line = torch.arange(in_ring + rows, -rows, -1, device=self.labels.device).float()
        visible = self.visible(line, capacity)
        ages, bias = (
            values.unfold(0, in_ring + rows, 1).index_select(0, rows - self.offsets)
            for values in (line.abs() * visible, ~visible * HIDDEN_BIAS)
        )
        if self.written == 0:
            ages[:, 0], bias[:, 0] = 0, EMPTY_SLOT_BIAS
        return ages[None], bias[None]
