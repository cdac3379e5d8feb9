"""A stream's state: rings of its last rows, and tables that summarise them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from tfmcache.models.masks import Mask

State = dict[str, Tensor]  # every tensor starts with a streams axis; "written" counts the rows learned
Parts = dict[str, int] | tuple[int, ...]  # widths, which may grow with the columns or classes


@dataclass(frozen=True)
class Field:
    """A tensor (streams, *lead, rows, width). The mask says in which slot a ring keeps a row."""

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

    def without(self, part: str) -> "Field":
        return replace(self, parts={name: width for name, width in self.widths.items() if name != part})

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """Views of the parts, by name."""
        return dict(zip(self.widths, tensor.split(list(self.widths.values()), -1), strict=True))

    def join(self, parts: Mapping[str, Tensor]) -> Tensor:
        """This field's parts in its order. Other names are left out."""
        return join(*(parts[name] for name in self.widths))


def join(*parts: Tensor) -> Tensor:
    """Concatenate parts of an entry. Serving binds one row to every label at once, so rows broadcast."""
    rows = max(int(part.shape[1]) for part in parts)
    pieces: list[Tensor] = []
    for is_whole, run in groupby(parts, lambda part: int(part.shape[1]) == rows):
        alike = list(run)
        pieces += alike if is_whole else [torch.cat(alike, -1).expand(-1, rows, -1)]
    return torch.cat(pieces, -1)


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
    """The same streams with room for more columns (missing so far), classes (unseen so far) or rows.

    A ring may change its size only while it has not wrapped.
    """
    written = state["written"]
    grown = state | empty_state(new, len(written), written.device) | {"written": written}
    for name in old:
        targets = new[name].split(grown[name])
        for part, source in old[name].split(state[name][..., : new[name].rows, :]).items():
            targets[part][tuple(map(slice, source.shape))] = source
    return grown


def append_rows(ring: Tensor, entries: Tensor, written: int, mask: Mask | None = None) -> Tensor:
    """The ring with its oldest rows replaced by entries (streams, ..., rows, width)."""
    size, count, pinned = ring.shape[-2], entries.shape[-2], mask.pinned if mask else 0
    numbers = torch.arange(written, written + count, device=ring.device)
    if count > size - pinned:
        kept = (numbers < pinned) | (numbers >= written + count - size + pinned)
        numbers, entries = numbers[kept], entries[..., kept, :]
    return ring.index_copy(-2, mask.slots(numbers, size) if mask else numbers % size, entries.to(ring.dtype))
