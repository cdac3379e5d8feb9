"""What a model's layers read: the rings of earlier rows, seen through a mask.

A model calls `read(name, entry)` for each of its rings, where `entry(labels)` gives what the rows in hand
will leave in that ring. The same forward pass then serves a query, a chunk and a whole training sequence.
"""

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn.functional import pad

from tfmcache.models.masks import Mask
from tfmcache.models.schedule import Queries
from tfmcache.models.state import State, append_rows

Entry = Callable[[Tensor], Tensor]  # one-hot labels (streams, rows, classes) -> (streams, ..., rows, width)

# Finite, so that a row with nothing to read falls on an empty slot and gets zeros.
EMPTY_SLOT_BIAS = -1e9
HIDDEN_BIAS = -1e20  # finite too, so that it can be multiplied by a weight that is being trained


class Memory:
    """For queries: each reads the rings as they stand. Entries are kept until their label is known."""

    def __init__(self, state: State, mask: Mask, recalled: Tensor | None = None) -> None:
        self.state, self.mask = state, mask
        self.recalled = recalled  # (streams, rows, width): what the long memory gives the rows in hand
        self.entries: dict[str, Entry] = {}
        self._views: dict[tuple[int, str], Tensor] = {}

    def write(self, name: str, entry: Entry) -> None:
        self.entries[name] = entry

    def read(self, name: str, entry: Entry) -> Tensor:
        """The keys or values to attend over, (streams, ..., keys, width)."""
        self.write(name, entry)
        return self.state[name]

    def seen(self, name: str) -> Tensor:
        """(streams, rows, keys): 1 for the keys that a row may read, and 0 for the others."""
        return self._view(name, "seen")

    def ages(self, name: str) -> Tensor:
        """(streams, rows, keys): 1 for the previous row, and 0 for whatever the mask hides."""
        return self._view(name, "ages")

    def bias(self, name: str) -> Tensor:
        """The mask as an additive attention bias, (streams, rows, keys)."""
        return self._view(name, "bias")

    def position(self) -> Tensor:
        """How many rows came before each row in hand, (streams, rows)."""
        return self.state["written"][:, None]

    def _view(self, name: str, kind: str) -> Tensor:
        size = self.state[name].shape[-2]  # never made an int, so that a traced graph serves every size
        if (key := (int(size), kind)) not in self._views:
            self._views[key] = self._look(size, kind)
        return self._views[key]

    def _look(self, size: int, kind: str) -> Tensor:
        mask, written = self.mask, self.state["written"]
        values = (mask.ages if kind == "ages" else mask.filled)(written, size)[:, None]
        shown = values * mask.visible(mask.ages(written, size)[:, None]).float() if mask.has_holes else values
        if kind != "bias":
            return shown
        bias = (1 - values) * EMPTY_SLOT_BIAS
        return bias + (values - shown) * HIDDEN_BIAS if mask.has_holes else bias

    def keep_answers(self, name: str, entry: Entry, asked: Queries) -> None:
        """Queue the queries' entries for an `as_predicted` ring, each at its row's turn to be learned.

        The queue is part of the state, and starts at the next row to be learned. A row that was never asked
        about has zeros.
        """
        if asked.labels is None or asked.turn is None:
            raise ValueError(f"the ring {name} is kept as predicted, so queries need their labels and turns")
        kept = (asked.turn >= 0).nonzero()[:, 0]
        if len(kept):
            places = asked.turn[kept] - self.state["written"][0]
            queue = self._queue(name, int(places.max()) + 1)
            entries = entry(asked.labels)[:, kept].to(queue.dtype)
            self.state[f"queued_{name}"] = queue.index_copy(1, places, entries)

    def _queue(self, name: str, rows: int) -> Tensor:
        queue = self.state.get(f"queued_{name}", self.state[name][:, :0])
        return pad(queue, (0, 0, 0, max(rows - queue.shape[1], 0)))


class ChunkMemory(Memory):
    """For labelled rows of streams that are equally far along: each also reads the chunk's other rows.

    The rings named in `late` take the entries that the rows got as queries.
    """

    def __init__(
        self,
        state: State,
        mask: Mask,
        labels: Tensor,
        late: Collection[str] = (),
        recalled: Tensor | None = None,
    ) -> None:
        super().__init__(state, mask, recalled)
        self.labels, self.late = labels, late
        self.rows, self.written = int(labels.shape[1]), int(state["written"][0])
        self.offsets = torch.arange(self.rows, device=labels.device)
        self.asked: Queries | None = None
        self.blanks = int(self.written < mask.nearest)  # an empty key, while a row may have nothing to read
        self._fresh: dict[str, Tensor] = {}
        self._joined: dict[str, Tensor] = {}

    def write(self, name: str, entry: Entry) -> None:
        # The labelled pass comes first; a later pass of queries reads the same entries.
        if name in self._fresh:
            return
        if self.asked and name in self.late:
            self.keep_answers(name, entry, self.asked)
            self._fresh[name] = self._queue(name, self.rows)[:, : self.rows]
        else:
            self._fresh[name] = entry(self.labels)

    def read(self, name: str, entry: Entry) -> Tensor:
        """In order of arrival."""
        self.write(name, entry)
        if name not in self._joined:
            ring, pinned = self.state[name], self.mask.pinned
            held, oldest = min(self.written, ring.shape[-2]), self.mask.slots(self.written, ring.shape[-2])
            spans = (held, held + self.blanks), (0, min(pinned, held)), (oldest, held), (pinned, oldest)
            parts = [ring[..., start:stop, :] for start, stop in spans]
            self._joined[name] = torch.cat([*parts, self._fresh[name].to(ring.dtype)], -2)
        return self._joined[name]

    def position(self) -> Tensor:
        return self.written + self.offsets[None]

    def move_to(self, asked: Queries) -> None:
        """Serve these queries next: each reads as many of the chunk's labelled rows as its position says."""
        self.asked, self.offsets, self.recalled = asked, asked.position, asked.recalled
        self._views.clear()
        for name in self.late:
            self._fresh.pop(name, None)
            self._joined.pop(name, None)

    def commit(self) -> None:
        """Move the chunk's entries into the rings."""
        for name in self.late:
            queue = self._queue(name, self.rows)
            self._fresh[name], self.state[f"queued_{name}"] = queue[:, : self.rows], queue[:, self.rows :]
        for name, entries in self._fresh.items():
            self.state[name] = append_rows(self.state[name], entries, self.written, self.mask)
        self.state["written"] = self.state["written"] + self.rows

    def _look(self, size: int, kind: str) -> Tensor:
        def of(ages: Tensor, oldest: int) -> Tensor:
            seen = (self.mask.visible(ages) & (ages.abs() <= oldest)).float()
            return {"seen": seen, "ages": ages.abs() * seen, "bias": (1 - seen) * HIDDEN_BIAS}[kind]

        # Keys are in order of arrival, so each row's mask is a stretch of the same line of ages.
        keys, device = self.blanks + min(self.written, size) + self.rows, self.labels.device
        line = of(torch.arange(keys, -self.rows, -1, device=device).float(), size - self.mask.pinned)
        values = line.unfold(0, keys, 1).index_select(0, self.rows - self.offsets)
        if pinned := min(self.mask.pinned, self.written + self.rows):
            pinned_ages = self.position().mT.clamp_max(size) - torch.arange(pinned, device=device)
            values[:, self.blanks : self.blanks + pinned] = of(pinned_ages.float(), size)
        if self.blanks:
            values[:, 0] = EMPTY_SLOT_BIAS * (kind == "bias")
        return values[None]
