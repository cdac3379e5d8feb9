"""Stage 2: attention over earlier rows' labels, with a metric that the network picks for each query.

Keys and queries have the same named parts. With x and x² in the keys, a dot product is a weighted distance.
"""

import torch
from torch import Tensor, nn

from tfmcache.limits import MAX_COLUMNS
from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream import fits, numbers
from tfmcache.models.nanotabstream.layers import Axis, Dense, Named, mlp, names, repeated, split, widths
from tfmcache.models.nanotabstream.rows import (
    DISTANCE_FLOOR,
    NEIGHBOURS,
    TRAITS,
    coordinates,
    squares,
    traits,
)
from tfmcache.models.nanotabstream.summary import BELIEFS
from tfmcache.models.nanotabstream.tally import attend
from tfmcache.models.state import Field, Layout

CLOCK_ROWS = 1024  # the unit of age in the long ring's keys
LOG_WEIGHT_RANGE = (-12, 6)  # of a metric's terms: above it, rounding would decide the vote
LEAST_POWER = 0.01  # the mask's bias is multiplied by a power, and must still hide its rows
SCALING = {"conditional": (0.5, 2), "certainty": (2, -1)}

# A ring's heads compare rows by these.
KEY_FITS = {"long": ["linear_fit", "additive_fit", "kernel_fit"], "recent": ["temporal_fit"]}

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
    "kernel_fit": [-1.0, -1.0, -1.0, 1.0, -1.0],
    "concept": [-1.0, 1.0, -1.0, -1.0, 1.0],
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
    "concept": [-1.0, -1.0, -1.0, -1.0],
}


def _key_fits(config: NanoTabStreamConfig, ring: str) -> list[str]:
    return [fit for fit in KEY_FITS[ring] if fit in fits.terms(config)] + ["concept"] * _recalls(config)


def _recalls(config: NanoTabStreamConfig) -> bool:
    return config.recall and config.recalled_votes


def corrected_fit(config: NanoTabStreamConfig, ring: str) -> str:
    return "temporal_fit" if ring == "recent" else "kernel_fit" if config.kernel_fit else "additive_fit"


def _corrects(config: NanoTabStreamConfig, ring: str) -> bool:
    return config.corrected_votes and corrected_fit(config, ring) in fits.terms(config)


def _bases(config: NanoTabStreamConfig, ring: str) -> dict[str, str]:
    """The kinds of vote that correct an answer by its local error, and that answer's part of the values."""
    is_on = {
        ("corrected", "fit"): _corrects(config, ring),
        ("recalled", "concept"): _recalls(config) and (ring == "recent" or config.regresses),
        ("stepped", "last_label"): config.regresses and ring == "long",
    }
    return dict(pair for pair in is_on if is_on[pair])


def _values(config: NanoTabStreamConfig, ring: str, classes: int) -> dict[str, int]:
    bases = list(_bases(config, ring).values()) * (config.long_votes or ring == "recent")
    return dict.fromkeys(["labels", *bases, *["miss"] * (config.regresses and "concept" in bases)], classes)


def experts(config: NanoTabStreamConfig) -> dict[str, Axis]:
    heads = {
        "long": config.long_heads * config.long_votes,
        "recent": config.recent_heads * config.recent_votes,
    }
    return {
        f"{ring}_{kind}": count * is_on
        for ring, count in heads.items()
        for kind, is_on in (
            {"soft": True, "sharp": config.sharp_votes}
            | {kind: kind in _bases(config, ring) for kind in ("corrected", "recalled", "stepped")}
        ).items()
    }


def _binned(config: NanoTabStreamConfig, columns: int) -> int:
    """With no limit, the padding beyond the last possible column has bins too."""
    return min(columns, config.binned_columns) if config.binned_columns < MAX_COLUMNS else columns


def layout(config: NanoTabStreamConfig, columns: int, classes: int, rows: int) -> Layout:
    """The summary reads the long ring too, so that one stays even if no head votes over it."""
    long = {"traits": len(TRAITS) * config.probe, "level": columns, "level_squares": columns}
    if config.long_votes:
        refreshed = {"clock": 1, "beliefs": BELIEFS * config.drift_trust}
        refreshed |= dict.fromkeys(_key_fits(config, "long"), classes)
        long = refreshed | long | {"bins": _binned(config, columns) * config.bins * config.key_bins}
    fields = {
        "long_keys": Field(rows, widths(long)),
        "long_values": Field(rows, _values(config, "long", classes)),
    }
    if config.recent_votes:
        keys = dict.fromkeys(_key_fits(config, "recent"), classes)
        keys |= dict.fromkeys(["last_label", "label_before"] * config.last_labels, classes)
        keys |= {name + power: columns for power in ("", "_squares") for name in coordinates(config)}
        recent, values = min(config.recent_rows, rows), _values(config, "recent", classes)
        fields |= {"recent_keys": Field(recent, keys), "recent_values": Field(recent, values)}
    return fields


def as_key(config: NanoTabStreamConfig, answers: Tensor) -> Tensor:
    """Unit vectors, whose dot products compare two answers; zero, with a finite slope, at zero."""
    return numbers.as_key(answers) if config.regresses else (answers + 1e-4).sqrt() - 1e-2


def _key_bins(config: NanoTabStreamConfig, bins: Tensor) -> Tensor:
    """(..., columns, bins) -> (..., width in the long keys)."""
    binned = _binned(config, columns := int(bins.shape[-2]))
    return (bins if binned == columns else bins[..., :binned, :]).flatten(-2)


def key_parts(config: NanoTabStreamConfig, rows: Named, memory: Memory) -> Named:
    """The parts of a row's keys that do not depend on its label, each (streams, rows, width)."""
    parts = rows | {"bins": _key_bins(config, rows["bins"])}
    for name in coordinates(config)[1:] * config.recent_votes:
        parts[f"{name}_squares"] = squares(rows[name], rows["present"])
    if "fits" in rows:
        parts |= zip(fits.terms(config), as_key(config, rows["fits"]).unbind(2), strict=True)
    if _recalls(config):
        parts["concept"] = as_key(config, rows["concept"])
    if config.regresses:
        parts |= {name: as_key(config, rows[name]) for name in ("last_label", "label_before")}
    if config.long_votes:
        clock = (memory.position() - memory.state["refreshed_at"][:, 0]).float() / CLOCK_ROWS
        parts["clock"] = clock.expand(*rows["level"].shape[:2])[..., None]
        parts["beliefs"] = clock.new_zeros(*rows["level"].shape[:2], BELIEFS)  # a new row is fully trusted
    return parts


def entries(config: NanoTabStreamConfig, rows: Named, parts: Named, fields: Layout) -> dict[str, Entry]:
    """What a row leaves in each ring."""

    def long_keys(labels: Tensor) -> Tensor:
        return fields["long_keys"].join(parts | {"traits": traits(rows, labels)} if config.probe else parts)

    def values(ring: str) -> Entry:
        field = fields[f"{ring}_values"]
        fit = {"fit": _corrected_answer(config, rows, ring)} if "fit" in field.widths else {}
        return lambda labels: field.join(rows | fit | {"labels": labels, "miss": labels})

    found: dict[str, Entry] = {"long_keys": long_keys, "long_values": values("long")}
    if config.recent_votes:
        found |= {
            "recent_keys": lambda _: fields["recent_keys"].join(parts),
            "recent_values": values("recent"),
        }
    return found


def _corrected_answer(config: NanoTabStreamConfig, rows: Named, ring: str) -> Tensor:
    return rows["fits"][:, :, list(fits.terms(config)).index(corrected_fit(config, ring))]


class Metric(nn.Module):
    """For each head, the weight of each term: one per column, a single positive one, or signed ones."""

    def __init__(
        self,
        config: NanoTabStreamConfig,
        start: dict[str, list[float]],
        heads: int,
        per_column: list[str],
        positive: list[str],
        signed: dict[str, Axis],
    ) -> None:
        super().__init__()
        self.heads, self.column_terms, self.signed = heads, per_column, widths(signed)
        self.positive = {"columns": len(per_column)} | dict.fromkeys(positive, 1)
        terms = [*per_column, *positive, *names(signed)]
        cell = {"cell": config.cell_width, "relevance": 1}
        self.per_column = Dense(cell, repeated(heads, per_column), bias=False)
        self.per_row = Dense(config.row_width, repeated(heads, terms))

        def starts(terms: list[str]) -> Tensor:
            rows = [start.get(term, [0.0]) for term in terms]
            return torch.tensor([row[head % len(row)] for head in range(heads) for row in rows])

        with torch.no_grad():
            self.per_column.weight.mul_(0.1)[:, -1] = starts(["focus"] * len(per_column))
            self.per_row.weight.mul_(0.1)
            self.per_row.bias.copy_(starts(terms))

    def forward(self, cells: Tensor, row: Tensor, present: Tensor) -> Named:
        """Each is (streams, rows, heads, width), where a term per column is as wide as the row."""
        present = present[:, :, None]
        shares = (self.per_column(cells).transpose(-1, -2) + (present - 1) * 1e4).softmax(-1) * present
        terms = {"logs": self.per_row(row).unflatten(-1, (self.heads, -1))}
        if self.signed:
            terms = split(terms["logs"], {"logs": sum(self.positive.values())} | self.signed)
        terms |= split(terms["logs"].clamp(*LOG_WEIGHT_RANGE).exp(), self.positive)
        columns = shares.unflatten(2, (self.heads, -1)) * terms["columns"][..., None]
        return terms | split(columns.flatten(3), dict.fromkeys(self.column_terms, int(present.shape[-1])))


class VoteHeads(nn.Module):
    def __init__(self, config: NanoTabStreamConfig, situation: dict[str, Axis]) -> None:
        """`situation` names the inputs that describe a row as a whole."""
        super().__init__()
        self.config, width = config, config.cell_width
        cell: Axis = {
            "conditional": 2 * (config.pair_evidence and config.conditional_gains),
            "own": [*coordinates(config), "present"],
        }
        self.embed_cell = Dense(cell, width, scaling=SCALING)
        certainty: Axis = {"fits": list(fits.terms(config)), "neighbours": NEIGHBOURS * config.probe}
        inputs: dict[str, Axis] = {"cell_mean": width, "cell_peak": width, "context": config.context_width}
        inputs |= {"certainty": certainty, "isolation": config.probe}
        self.embed_row = mlp(inputs | situation, config.row_width, config.row_width, scaling=SCALING)
        self.refines = config.cell_refinement and (config.long_votes or config.recent_votes)
        if self.refines:
            self.row_to_cell = Dense(config.row_width, width)
            self.refine_cell = mlp(width, 2 * width, width)
        if config.long_votes:
            if config.distance_kernel:
                self.distance = Dense({"cell": width, "relevance": 1}, 1)
                nn.init.zeros_(self.distance.weight)
            columns = ["level", *["same_bin", "like_bin"] * config.key_bins]
            positive = ["clock", *_key_fits(config, "long"), *["power"] * config.distance_kernel]
            signed: dict[str, Axis] = {
                "beliefs": BELIEFS * config.drift_trust,
                "traits": TRAITS * config.probe,
            }
            self.long = Metric(config, LONG_START, config.long_heads, columns, positive, signed)
        if config.recent_votes:
            positive = [
                "age",
                *["last_label", "label_before"] * config.last_labels,
                *_key_fits(config, "recent"),
            ]
            self.recent = Metric(config, RECENT_START, config.recent_heads, coordinates(config), positive, {})

    def forward(
        self, rows: Named, parts: Named, situation: Named, rings: Named, fields: Layout, memory: Memory
    ) -> tuple[Tensor, Named]:
        """The row's token (streams, rows, row_width), and the votes (streams, rows, heads, classes)."""
        config, state, present = self.config, memory.state, rows["present"][..., None]

        # A token for each cell, (streams, rows, columns, cell_width): its bins' tokens and its own sizes.
        by_column = rows["bins"].transpose(1, 2) @ state["bin_table"]
        looked_up = fields["bin_table"].split(by_column.transpose(1, 2))
        own = [torch.cat([rows[name] for name in (*coordinates(config), "present")], -1).abs()]
        if "conditional_gain" in fields:
            conditional = rows["top_bins"] @ state["conditional_gain"]
            own.insert(0, (conditional + 1e-3).log())
        features = torch.cat(own, -1).unflatten(-1, (self.embed_cell.in_features, -1))
        cells = looked_up["cell"] + self.embed_cell(features.transpose(-1, -2))

        # A token for the row, which the cells then see.
        active = cells.relu() * present
        inputs = {"cell_mean": active.sum(2) / present.sum(2).clamp_min(1), "cell_peak": active.amax(2)}
        inputs["context"] = state["context"].expand(-1, cells.shape[1], -1)
        if answers := [rows[name] for name in ("fits", "neighbours") if name in rows]:
            given = torch.cat(answers, 2)
            inputs["certainty"] = numbers.number(given).tanh() if config.regresses else given.square().sum(-1)
        row = self.embed_row(rows | situation | inputs)
        if self.refines:
            cells = self.refine_cell(cells + self.row_to_cell(row)[:, :, None])
        cells = torch.cat([cells, looked_up["relevance"]], -1)

        # Each head's metric becomes a query, (streams, rows, heads, key width).
        votes: Named = {}
        if config.long_votes:
            terms = self.long(cells, row, rows["present"])
            queries = _queries(terms, parts, ["level"], _key_fits(config, "long"))
            if config.drift_trust:
                queries["beliefs"] = terms["beliefs"] + 1 / BELIEFS
            if "bins" in fields["long_keys"].widths:
                same = terms["same_bin"][..., None] * rows["bins"][:, :, None]
                unlike = terms["like_bin"][..., None] * looked_up["contrast"][:, :, None]
                queries["bins"] = _key_bins(config, same - unlike)
            sums = self._read_long(queries, cells, rows, rings, fields["long_keys"], memory)
            votes |= self._votes("long", sums, rows, fields)
        if config.recent_votes:
            terms = self.recent(cells, row, rows["present"])
            matched = [*_key_fits(config, "recent"), *["last_label", "label_before"] * config.last_labels]
            query = fields["recent_keys"].join(_queries(terms, parts, coordinates(config), matched))
            nearness = (memory.bias("recent_keys") - (memory.ages("recent_keys") + 1).log())[:, :, None]
            ring, power = (rings["recent_keys"], rings["recent_values"]), terms["age"] + LEAST_POWER
            sums = attend(query, *ring, config.sharp_votes, torch.addcmul, power, nearness)
            votes |= self._votes("recent", sums, rows, fields)
        return row, votes

    def _read_long(
        self, queries: Named, cells: Tensor, rows: Named, rings: Named, field: Field, memory: Memory
    ) -> Tensor:
        query, bias = field.join(queries), memory.bias("long_keys")[:, :, None]
        ring = rings["long_keys"], rings["long_values"], self.config.sharp_votes
        if not self.config.distance_kernel:
            return attend(query, *ring, torch.add, bias)
        # One more query measures a squared distance, of which every head takes its own power: a kernel
        # with heavy tails and no bandwidth. Its floor grows with the norm, as its rounding error does.
        level = rows["level"][:, :, None]
        weight = 2 * self.distance(cells).transpose(2, 3).sigmoid() * rows["present"][:, :, None]
        offset = (weight * (1.005 * (level * level) + 1)).sum(-1, keepdim=True) + DISTANCE_FLOOR
        zeros = {name: level.new_zeros(*level.shape[:3], width) for name, width in field.widths.items()}
        measure = field.join(zeros | {"level": weight * (-2 * level), "level_squares": weight})
        power = queries["power"] + LEAST_POWER
        return attend(torch.cat([query, measure], 2), *ring, _add_power, offset, power, bias)

    def _votes(self, ring: str, sums: Tensor, rows: Named, fields: Layout) -> Named:
        """sums is (streams, rows, votes, width): the values by each head's weights, then by their squares."""
        heads = int(sums.shape[2]) // (1 + self.config.sharp_votes)
        soft, *sharp = (fields[f"{ring}_values"].split(part) for part in sums.split(heads, 2))
        votes = {"soft": soft["labels"]}
        if sharp:
            votes["concentration"] = sharp[0]["labels"].sum(-1, keepdim=True) + 1e-9
            votes["sharp"] = sharp[0]["labels"] / votes["concentration"]
        for kind, part in _bases(self.config, ring).items():
            own = _corrected_answer(self.config, rows, ring) if part == "fit" else rows[part]
            corrected = own[:, :, None] + soft["labels"] - soft[part]
            votes[kind] = corrected if self.config.regresses else corrected.clamp(0, 1)
        if "miss" in soft:
            votes["miss"] = soft["miss"]
        return {f"{ring}_{kind}": vote for kind, vote in votes.items()}


def _queries(terms: Named, own: Named, distances: list[str], matched: list[str]) -> Named:
    """Weighted squared distances in some parts of the keys, and weighted dot products in others."""
    queries = terms | {name: terms[name] * own[name][:, :, None] for name in matched}
    for name in distances:
        queries |= {name: 2 * terms[name] * own[name][:, :, None], f"{name}_squares": -terms[name]}
    return queries


def _add_power(products: Tensor, offset: Tensor, power: Tensor, bias: Tensor) -> Tensor:
    logits, distance = products.split([int(power.shape[-2]), 1], -2)
    return torch.addcmul(logits, power, bias - (distance + offset).log())
