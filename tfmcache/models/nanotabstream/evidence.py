"""Counts of (rank bin, class) in the long ring, and the chi-squared statistics that the summary reads.

Numbers without a name only bring a feature near zero mean and unit spread, or guard a division.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.nanotabstream.layers import Axis, Named

CLASS_GROUPS = 8  # more classes are folded together, which bounds the tables
TILE_COLUMNS = 32  # counted in one call, so that wide rows stay in a CPU's cache
BIN_EDGE = 0.5137  # not one half, to keep common tied ranks away from a bin's edge
SEGMENT_ENDS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 1792)  # ages; the last is open
SEGMENTS = len(SEGMENT_ENDS) + 1
REFERENCE_AGES = (32, 128, 512)  # each older segment is compared with the rows up to these ages
GAIN_AGES = (64, 256)  # a column's gain is also measured on the rows up to these ages
CHANCE_SHARE = 0.85  # of the degrees of freedom: the floor on expected counts lowers chi-squared
GAIN_PRIOR_ROWS = 20  # shrinks the gain that few rows show
TIE_MARGIN = 1e-5  # between the gains of equal columns: far above their rounding error
SHARE_PRIOR_ROWS = 8  # shrinks a bin's class shares to the column's

COMPARISONS = ["newer_with_older", "newer", *(f"newest_{age}" for age in REFERENCE_AGES)]
CHANGE_FEATURES: dict[str, Axis] = {
    **dict.fromkeys(["pooled_z", "largest_z", "largest_effect", "class_z"], COMPARISONS),
    **dict.fromkeys(["own_signal", "size", "age"], 1),
}


def column_features(config: NanoTabStreamConfig) -> Axis:
    gains = 2 + len(GAIN_AGES)
    features = {"relative_relevance": 1, "relevance": 1, "gains": gains, "relative_gains": gains}
    return features | {"pair_gains": 4 * config.pair_evidence, "concentration": 1}


def bin_features(config: NanoTabStreamConfig) -> dict[str, Axis]:
    return {"own_effect": 1, "opens_up": config.pair_evidence, "share": 1}


def segments_up_to(age: int) -> int:
    return SEGMENT_ENDS.index(age) + 1


class Binned(NamedTuple):
    bin: Tensor  # (streams, rows, columns)
    present: Tensor  # (streams, rows, columns)
    group: Tensor  # (streams, rows): the folded class
    bins: int
    groups: int

    def tabulate(self, keys: Tensor, size: int, weights: Tensor) -> Tensor:
        """Weighted counts (streams, tables, size, columns, bins, groups) by keys (streams, rows, tables)."""
        streams, _, columns = self.bin.shape
        tables, cells, parts = keys.shape[-1], self.bins * self.groups, []
        for part in (slice(first, first + TILE_COLUMNS) for first in range(0, columns, TILE_COLUMNS)):
            bins = self.bin[..., part]
            stride = bins.shape[-1] * cells
            cell = bins * self.groups + self.group[..., None]
            cell += torch.arange(0, stride, cells, device=keys.device)
            weight = (self.present[..., part] * weights[..., None]).flatten(1)
            counts = weights.new_zeros(tables, streams, size * stride)
            for own, start in zip(counts, (keys * stride).split(1, -1), strict=True):
                own.scatter_add_(1, (start + cell).flatten(1), weight)
            parts.append(counts.view(tables, streams, size, -1, self.bins, self.groups).transpose(0, 1))
        return torch.cat(parts, 3)


def bin_rows(history: Named, labels: Tensor, bins: int) -> Binned:
    groups = min(labels.shape[-1], CLASS_GROUPS)
    group = labels.argmax(-1) % groups
    return Binned((history["position"] + BIN_EDGE).long(), history["present"], group, bins, groups)


def _excess(table: Tensor) -> tuple[Tensor, Tensor]:
    """Chi-squared above chance of tables (..., bins, groups), and their row counts."""
    per_bin, per_class = table.sum(-1, keepdim=True), table.sum(-2, keepdim=True)
    rows = per_bin.sum(-2, keepdim=True)
    expected = per_bin * per_class / (rows + 1e-6)
    chi_squared = ((table - expected).square() / (expected + 0.5)).sum((-1, -2))
    free_bins, free_classes = ((part.clamp_max(1).sum((-1, -2)) - 1).relu() for part in (per_bin, per_class))
    return chi_squared - CHANCE_SHARE * (free_bins * free_classes), rows[..., 0, 0]


def _log_gain(gain: Tensor) -> Tensor:
    return (gain + 1e-3).log() / 2 + 1.5


def _differences(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Two-sample chi-squared of the class shares within bins, as a z-score and as an effect size."""
    rows_first, rows_second = first.sum(-1, keepdim=True), second.sum(-1, keepdim=True)
    both, rows = first + second, rows_first + rows_second
    contrast = (first * rows_second - second * rows_first).square() / (both + 1e-6)
    chi_squared = (contrast / (rows_first * rows_second + 1e-6)).sum((-1, -2))
    freedom = ((both.sign().sum(-1, keepdim=True) - 1) * (rows_first * rows_second).sign()).sum((-1, -2))
    harmonic = (rows_first * rows_second / (rows + 1e-6)).sum((-1, -2))
    return (chi_squared - freedom) / (2 * freedom + 1).sqrt(), (chi_squared - freedom) / (harmonic + 8)


def change_features(by_segment: Tensor) -> Named:
    """How each age segment differs from newer rows, from (streams, SEGMENTS, columns, bins, groups)."""
    through = by_segment.cumsum(1)
    newer, older = through - by_segment, through[:, -1:] - through + by_segment
    segment = torch.arange(SEGMENTS, device=through.device)
    counts = map(segments_up_to, REFERENCE_AGES)
    newest = [through[:, count - 1, None] * (segment >= count)[:, None, None, None] for count in counts]
    first = torch.stack([newer, newer, *newest], 2)  # (streams, SEGMENTS, COMPARISONS, columns, bins, groups)
    second = torch.stack([older, by_segment, *[by_segment] * len(newest)], 2)

    z, effect = _differences(first, second)
    class_z, _ = _differences(first.sum(-2, keepdim=True), second.sum(-2, keepdim=True))
    columns = through[:, -1].sum((-1, -2)).sign().sum(-1).clamp_min(1)[:, None, None]
    excess, rows = _excess(by_segment)
    size = rows.amax(-1, keepdim=True)
    features = {
        "pooled_z": z.sum(-1) / columns.sqrt(),
        "largest_z": z.relu().amax(-1),
        "largest_effect": effect.relu().amax(-1) * 8,
        "class_z": class_z.sum(-1) / columns,
        "own_signal": (excess / (rows + GAIN_PRIOR_ROWS)).relu().amax(-1, keepdim=True) * 4,
        "size": size / 64,
    }
    used, age = size > 0, segment[:, None] / SEGMENTS * 4 - 2
    return {name: x.abs().log1p().copysign(x) * used for name, x in features.items()} | {"age": age * used}


def column_evidence(
    config: NanoTabStreamConfig, binned: Binned, by_segment: Tensor, trust: Tensor, slot_trust: Tensor
) -> Named:
    """Which columns tell the class, alone or given another, in the rows that are still believed.

    `column_features` are (streams, columns, width) and `bin_features` (streams, columns, bins, 1). Also:

        present           (streams, columns, 1)
        top               (streams, top columns): the numbers of the most telling ones
        contrast          (streams, columns, bins, bins): how differently two bins are labelled
        conditional_gain  (streams, top columns, bins, 2, columns): a column's gain given a top one's bin
    """
    table = (by_segment * trust[:, :, None, None, None]).sum(1)  # (streams, columns, bins, groups)
    newest = [by_segment[:, : segments_up_to(age)].sum(1) for age in GAIN_AGES]
    excess, rows = _excess(torch.stack([table, *newest, by_segment.sum(1)], 2))
    gains = (excess.relu() + 2) / (rows + GAIN_PRIOR_ROWS) * (rows > 0)
    present, gain = rows[..., -1:].sign(), gains[..., :1]
    ranked = gain[..., 0]
    if config.break_ties:
        ranked = ranked * (1 - TIE_MARGIN * torch.arange(ranked.shape[1], device=ranked.device))
    top = ranked.sort(descending=True, stable=True).indices[:, : config.top_columns]

    per_bin = table.sum(-1, keepdim=True)
    total = per_bin.sum(-2, keepdim=True) + 1e-6
    prior, bin_share = table.sum(-2, keepdim=True) / total, per_bin / total
    shares = (table + SHARE_PRIOR_ROWS * prior) / (per_bin + SHARE_PRIOR_ROWS)
    found = {
        "present": present,
        "top": top,
        "relevance": _log_gain(gain),
        "gains": _log_gain(gains),
        "concentration": bin_share.square().sum(-2) * 4,
        "own_effect": _log_gain((shares - prior).square().sum(-1, keepdim=True)),
        "share": bin_share * 4,
    }
    if config.pair_evidence:
        alone = (excess / (rows + GAIN_PRIOR_ROWS))[..., 0].relu()
        found |= _pair_evidence(config, binned, slot_trust, top, present.mT, gain, alone[:, None])
    if (config.long_votes and config.key_bins) or config.kernel_fit:
        contrast = (shares[:, :, :, None] - shares[:, :, None]).square().sum(-1)
        found["contrast"] = contrast / (contrast.amax((-1, -2), keepdim=True) + 0.02)
    for name in ("relevance", "gains"):
        found[f"relative_{name}"] = found[name] - found[name].amax(1, keepdim=True)
    return found


def _pair_evidence(
    config: NanoTabStreamConfig,
    binned: Binned,
    weights: Tensor,
    top: Tensor,
    present: Tensor,
    gain: Tensor,
    alone: Tensor,
) -> Named:
    """Tests every column within each bin of each top column. present and alone are (streams, 1, columns)."""
    keys = binned.bin.gather(2, top[:, None].expand(-1, weights.shape[1], -1))
    excess, rows = _excess(binned.tabulate(keys, binned.bins, weights))  # (streams, top, bins, columns)
    is_top = one_hot(top, present.shape[-1]) * present  # (streams, top, columns)
    valid = (is_top.sum(-1, keepdim=True) - is_top) * present  # two different columns
    given = excess.sum(2) / (rows.sum(2) + GAIN_PRIOR_ROWS) * valid
    interaction = (given - alone).relu() * valid
    by_bin = (excess / (rows + 2 * GAIN_PRIOR_ROWS)).relu() * valid[:, :, None]

    as_tested, as_top = interaction.amax(1), (is_top * interaction.amax(-1, keepdim=True)).sum(1)
    found = {
        "relevance": _log_gain(gain + as_tested.maximum(as_top)[..., None] / 2),
        "pair_gains": _log_gain(
            torch.stack([given.relu().amax(1), as_tested, interaction.sum(1), as_top], -1)
        ),
        "opens_up": _log_gain(is_top.mT @ (by_bin - alone[:, :, None]).relu().amax(-1))[..., None],
    }
    if config.conditional_gains:
        importance = (is_top * found["relevance"].exp().mT).sum(-1)
        importance = (importance / (importance.sum(-1, keepdim=True) + 1e-6))[:, :, None, None, None]
        found["conditional_gain"] = torch.stack([by_bin, by_bin.square() * 10], 3) * importance
    return found
