"""Stage 2: attention over earlier rows' labels, with a metric that the network picks for each query."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tfmcache.models.config import NanoTabStreamSize
from tfmcache.models.memory import Entry, Memory, join
from tfmcache.models.nanotabstream.layers import BINS, mlp
from tfmcache.models.nanotabstream.records import HORIZONS
from tfmcache.models.nanotabstream.rows import TRAITS, Rows
from tfmcache.models.nanotabstream.summary import BELIEFS, CONTEXT, REGRESSIONS
from tfmcache.models.nanotabstream.tally import attend
from tfmcache.models.state import Field, Layout

RECENT_ROWS = 512
CLOCK_ROWS = 1024  # the unit of age in the long ring's keys

# Where untrained heads start, repeated if there are more heads. `focus` is how strongly a head prefers
# relevant columns; the rest are log weights of the terms of its metric.
LONG_START = {
    "focus": [0.3, 1.0, 2.5, 1.0, 1.5],
    "level": [-1.0, 2.0, 2.5, -1.0, 0.5],
    "same_bin": [-2.0, 0.0, 0.0, -2.0, 1.8],
    "like_bin": [-2.0, -1.0, 0.0, -2.0, 0.0],
    "clock": [-0.5, 0.5, -1.0, -1.0, -1.0],
    "linear_fit": [-1.0, -1.0, -1.0, 4.0, -1.0],
    "additive_fit": [-1.0, 1.0, 1.0, -1.0, -1.0],
    "power": [1.4, -1.0, -2.0, -2.0, -2.0],
}
RECENT_START = {
    "focus": [1.5, 0.5, 1.5, 1.0],
    "level": [1.8, 1.5, -1.0, -2.0],
    "step": [-2.0, -2.0, -0.5, -3.0],
    "deviation": [-2.0, -2.0, 0.5, -3.0],
    "age": [0.0, 0.7, -1.5, -1.5],
    "last_label": [-2.0, -2.0, 0.5, 1.7],
    "label_before": [-2.0, -2.0, -2.0, 1.0],
    "temporal_fit": [-1.0, -1.0, 2.0, -1.0],
}


class Votes(NamedTuple):
    shares: Tensor  # (streams, rows, 3 * heads, classes): soft, sharp, and a regression plus its local error
    concentration: Tensor  # (streams, rows, heads, 1)


def layout(columns: int, classes: int, capacity: int) -> Layout:
    recent = min(RECENT_ROWS, capacity)
    return {
        # A refresh rewrites the leading parts: the clock, the beliefs and the regressions' fits.
        "long_keys": Field(
            capacity, (1, BELIEFS, classes, classes, TRAITS, columns, columns, columns * BINS)
        ),
        "long_values": Field(capacity, (classes, classes)),
        "recent_keys": Field(recent, (classes, classes, classes, *[columns] * 6)),
        "recent_values": Field(recent, (classes, classes)),
    }


def root(probabilities: Tensor) -> Tensor:
    """Unit vectors, whose dot products compare two predictions; zero, with a finite slope, at zero."""
    return (probabilities + 1e-4).sqrt() - 1e-2


def _coordinates(rows: Rows) -> Tensor:
    return torch.cat([rows.level, rows.step, rows.deviation], -1)


def entries(rows: Rows, fits: Tensor, clock: Tensor) -> dict[str, Entry]:
    """What a row leaves in each ring. With x and x² in the keys, a dot product is a weighted distance."""
    roots, coordinates = root(fits), _coordinates(rows)
    # Less one, so that a missing cell (all zeros) lies at a typical distance.
    squares = coordinates * coordinates - torch.cat([rows.present] * 3, -1)
    clock = clock.expand(*fits.shape[:2])[..., None]
    leading = [clock, *[torch.zeros_like(clock)] * BELIEFS, roots[:, :, :2].flatten(2)]
    cells = [rows.level, squares[..., : rows.level.shape[-1]], rows.bins.flatten(2)]
    recent = [roots[:, :, 2], rows.last_labels[:, :, :2].flatten(2), coordinates, squares]
    return {
        "long_keys": lambda labels: join(torch.cat(leading, -1), rows.traits(labels), torch.cat(cells, -1)),
        "long_values": lambda labels: join(labels, fits[:, :, 1]),
        "recent_keys": lambda _: torch.cat(recent, -1),
        "recent_values": lambda labels: join(labels, fits[:, :, 2]),
    }


class Metric(nn.Module):
    """For each head: three weights per column, weights for the other terms, and some signed ones."""

    def __init__(
        self, start: dict[str, list[float]], heads: int, signed: int, size: NanoTabStreamSize
    ) -> None:
        super().__init__()
        table = torch.tensor(list(start.values()))
        table = table[:, torch.arange(heads) % table.shape[1]].T  # (heads, terms)
        self.heads, self.splits = heads, [3, len(start) - 4, signed]
        self.per_column = nn.Linear(size.cell_width + 1, heads * 3, bias=False)
        self.per_row = nn.Linear(size.row_width, heads * sum(self.splits))
        with torch.no_grad():
            self.per_column.weight.mul_(0.1)[:, -1] = table[:, 0].repeat_interleave(3)
            self.per_row.weight.mul_(0.1)
            self.per_row.bias.copy_(pad(table[:, 1:], (0, signed)).flatten())

    def forward(self, cells: Tensor, row: Tensor, present: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(streams, rows, heads, 3, columns), then twice (streams, rows, heads, terms)."""
        present = present[:, :, None]
        shares = (self.per_column(cells).transpose(-1, -2) + (present - 1) * 1e4).softmax(-1) * present
        terms = self.per_row(row).unflatten(-1, (self.heads, -1))
        sharpness, positive, _ = terms.clamp(-12, 6).exp().split(self.splits, -1)
        signed = terms[..., sum(self.splits[:2]) :]
        return shares.unflatten(2, (self.heads, 3)) * sharpness[..., None], positive, signed


class VoteHeads(nn.Module):
    def __init__(self, size: NanoTabStreamSize) -> None:
        super().__init__()
        self.width = size.cell_width
        self.embed_cell = nn.Linear(6, size.cell_width)
        situation = len(HORIZONS) * (1 + REGRESSIONS) + 2
        inputs = 2 * size.cell_width + CONTEXT + REGRESSIONS + 3 + situation
        self.embed_row = mlp(inputs, size.row_width, size.row_width)
        self.row_to_cell = nn.Linear(size.row_width, size.cell_width)
        self.refine_cell = mlp(size.cell_width, 2 * size.cell_width, size.cell_width)
        self.distance = nn.Linear(size.cell_width + 1, 1)
        nn.init.zeros_(self.distance.weight)
        self.long = Metric(LONG_START, size.long_heads, BELIEFS + TRAITS, size)
        self.recent = Metric(RECENT_START, size.recent_heads, 0, size)

    def forward(
        self, rows: Rows, fits: Tensor, situation: Tensor, rings: dict[str, Tensor], memory: Memory
    ) -> tuple[Tensor, Votes, Votes]:
        """The row's token (streams, rows, row_width), and the votes of the long and the recent ring."""
        state = memory.state
        looked_up = (rows.bins.transpose(1, 2) @ state["bin_table"]).transpose(1, 2)
        cells, relevance, contrast = looked_up.split([self.width, 1, BINS], -1)
        conditional = (state["conditions"] @ rows.bins).flatten(2) @ state["conditional_gain"]
        conditional = (conditional.unflatten(-1, (2, -1)) + 1e-3).log() / 2 + 2
        own = torch.stack([rows.level.abs(), rows.step.abs(), rows.deviation.abs(), rows.present], 2)
        cells = cells + self.embed_cell(torch.cat([conditional, own], 2).transpose(-1, -2))

        present = rows.present[..., None]
        active = cells.relu() * present
        pooled = [active.sum(2) / present.sum(2).clamp_min(1), active.amax(2)]
        certainty = torch.cat([fits, rows.neighbours], 2).square().sum(-1) * 2 - 1
        context = state["context"].expand(-1, fits.shape[1], -1)
        row = self.embed_row(torch.cat([*pooled, context, certainty, rows.isolation, situation], -1))
        cells = torch.cat([self.refine_cell(cells + self.row_to_cell(row)[:, :, None]), relevance], -1)
        roots = root(fits)[:, :, None]
        long = self._read_long(cells, row, rows, roots, contrast, rings, memory)
        recent = self._read_recent(cells, row, rows, roots, rings, memory)
        return row, _votes(long, fits[:, :, 1:2]), _votes(recent, fits[:, :, 2:])

    def _read_long(
        self,
        cells: Tensor,
        row: Tensor,
        rows: Rows,
        roots: Tensor,
        contrast: Tensor,
        rings: dict[str, Tensor],
        memory: Memory,
    ) -> Tensor:
        columns, terms, signed = self.long(cells, row, rows.present)
        level, same_bin, like_bin = columns.unbind(3)
        clock, fit_terms, power = terms.split([1, 2, 1], -1)
        beliefs, traits = signed.split([BELIEFS, TRAITS], -1)
        bins = same_bin[..., None] * rows.bins[:, :, None] - like_bin[..., None] * contrast[:, :, None]
        leading = [
            clock,
            beliefs + 1 / BELIEFS,
            (fit_terms[..., None] * roots[:, :, :, :2]).flatten(3),
            traits,
        ]
        own_level = rows.level[:, :, None]
        queries = torch.cat([*leading, 2 * level * own_level, -level, bins.flatten(3)], -1)

        # One more query measures a squared distance, of which every head takes its own power: a kernel
        # with heavy tails and no bandwidth. Its floor is far above the rounding error.
        weight = (2 * self.distance(cells).sigmoid() * rows.present[..., None]).transpose(2, 3)
        offset = (weight * (1.005 * own_level * own_level + 1)).sum(-1, keepdim=True) + 0.05
        before = sum(int(part.shape[-1]) for part in leading)
        measure = pad(torch.cat([-2 * weight * own_level, weight], -1), (before, int(bins.shape[3]) * BINS))
        bias = memory.bias("long_keys")[:, :, None]
        keys, values = rings["long_keys"], rings["long_values"]
        return attend(torch.cat([queries, measure], 2), keys, values, _add_power, offset, power + 0.01, bias)

    def _read_recent(
        self, cells: Tensor, row: Tensor, rows: Rows, roots: Tensor, rings: dict[str, Tensor], memory: Memory
    ) -> Tensor:
        columns, terms, _ = self.recent(cells, row, rows.present)
        age, label_terms, fit_term = terms.split([1, 2, 1], -1)
        labels = (label_terms[..., None] * rows.last_labels[:, :, None, :2]).flatten(3)
        distance = [2 * columns.flatten(3) * _coordinates(rows)[:, :, None], -columns.flatten(3)]
        queries = torch.cat([fit_term * roots[:, :, :, 2], labels, *distance], -1)
        nearness = (memory.bias("recent_keys") - (memory.ages("recent_keys") + 1).log())[:, :, None]
        return attend(
            queries, rings["recent_keys"], rings["recent_values"], torch.addcmul, age + 0.01, nearness
        )


def _add_power(products: Tensor, offset: Tensor, power: Tensor, bias: Tensor) -> Tensor:
    logits, distance = products.split([int(power.shape[-2]), 1], -2)
    return torch.addcmul(logits, power, bias - (distance + offset).log())


def _votes(sums: Tensor, fit: Tensor) -> Votes:
    """sums is (streams, rows, heads, 2, 2 * classes): labels and fits, by weights and by squared weights."""
    soft, fitted, sharp, _ = sums.flatten(3).split([fit.shape[-1]] * 4, -1)
    concentration = sharp.sum(-1, keepdim=True) + 1e-9
    return Votes(
        torch.cat([soft, sharp / concentration, (fit + soft - fitted).clamp(0, 1)], 2), concentration
    )
