"""A stream's state: preallocated tensors whose size does not depend on the stream's length."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

State = dict[str, Tensor]  # every tensor starts with a streams axis; "written" counts the rows learned
Parts = dict[str, int] | tuple[int, ...]  # widths, which may grow with the columns or classes


@dataclass(frozen=True)
class Field:
    """A tensor (streams, *lead, rows, width). In a ring, row number n lives in slot n % rows."""

    rows: int
    parts: Parts
    lead: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    fill: float = 0.0
    is_ring: bool = True
    # A late row's entry comes from the answer that it got when it was predicted, not from its second pass.
    as_predicted: bool = False

    @property
    def widths(self) -> dict[str, int]:
        return self.parts if isinstance(self.parts, dict) else {str(i): n for i, n in enumerate(self.parts)}

    @property
    def width(self) -> int:
        return sum(self.widths.values())

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """Views of the parts, by name."""
        return dict(zip(self.widths, tensor.split(list(self.widths.values()), -1), strict=True))

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        """This field's parts in its order. Other names are left out."""
        return join(*(parts[name] for name in self.widths))


def join(*parts: Tensor) -> Tensor:
    """Concatenate parts of an entry. Serving binds one row to every label at once, so rows broadcast."""
    rows = max(int(part.shape[1]) for part in parts)
    return torch.cat([part if part.shape[1] == rows else part.expand(-1, rows, -1) for part in parts], -1)


def table(rows: int, parts: Parts, lead: tuple[int, ...] = (), dtype: torch.dtype = torch.float32) -> Field:
    """A field that a refresh replaces whole."""
    return Field(rows, parts, lead, dtype, is_ring=False)


Layout = dict[str, Field]


def empty_state(layout: Layout, streams: int, device: torch.device | str = "cpu") -> State:
    state = {"written": torch.zeros(streams, dtype=torch.long, device=device)}
    for name, field in layout.items():
        shape = (streams, *field.lead, field.rows, field.width)
        state[name] = torch.full(shape, field.fill, dtype=field.dtype, device=device)
    return state


def grow_state(state: State, old: Layout, new: Layout) -> State:
    """The same streams with room for more columns (missing so far) or classes (unseen so far)."""
    written = state["written"]
    grown = empty_state(new, len(written), written.device) | {"written": written}
    for name in old:
        targets = new[name].split(grown[name])
        for part, source in old[name].split(state[name]).items():
            targets[part][tuple(map(slice, source.shape))] = source
    return grown


def append_rows(ring: Tensor, entries: Tensor, written: int) -> Tensor:
    """The ring with its oldest rows replaced by entries (streams, ..., rows, width)."""
    capacity, count = ring.shape[-2], entries.shape[-2]
    kept = min(count, capacity)
    slots = torch.arange(written + count - kept, written + count, device=ring.device) % capacity
    return ring.index_copy(-2, slots, entries[..., count - kept :, :].to(ring.dtype))


def slot_ages(written: Tensor, capacity: int) -> Tensor:
    """How many rows ago each slot was written (streams, capacity): 1 is the newest, 0 an empty slot."""
    # The modulo is taken in integers, so row ten million is as exact as row ten.
    ages = (written % capacity).float()[:, None] - torch.arange(capacity, device=written.device).float()
    wrapped = (written >= capacity).float()[:, None]
    return torch.where(ages > 0, ages, (ages + capacity) * wrapped)
