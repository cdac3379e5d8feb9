"""Counts of (rank bin, class) in the long ring, and the chi-squared statistics that the summary reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfmcache.models.nanotabstream.layers import BINS, signed_log

CLASS_GROUPS = 8  # more classes are folded together, which bounds the tables
SEGMENT_ENDS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 1792)  # ages; the last is open
SEGMENTS = len(SEGMENT_ENDS) + 1
CHANGE_FEATURES = 23
COLUMN_FEATURES = 15
CONDITIONS = 12  # the most telling columns, given which every other column is tested


class Binned(NamedTuple):
    bin: Tensor  # (streams, rows, columns)
    present: Tensor  # (streams, rows, columns)
    group: Tensor  # (streams, rows): the folded class
    groups: int

    def tabulate(self, keys: Tensor, size: int, weights: Tensor) -> Tensor:
        """Weighted counts (streams, tables, size, columns, BINS, groups) by keys (streams, rows, tables)."""
        streams, _, columns = self.bin.shape
        tables, stride = keys.shape[-1], columns * BINS * self.groups
        column_bin = torch.arange(columns, device=keys.device) * BINS + self.bin
        cell = column_bin * self.groups + self.group[..., None]
        index = (keys.mT.contiguous() * stride)[..., None] + cell[:, None]  # so that it flattens with no copy
        weight = (self.present * weights[..., None]).flatten(1)[:, None].expand(-1, tables, -1)
        counts = weights.new_zeros(streams, tables, size * stride).scatter_add_(2, index.flatten(2), weight)
        return counts.view(streams, tables, size, columns, BINS, self.groups)


def bin_rows(bins: Tensor, labels: Tensor) -> Binned:
    # The odd offset keeps common tied ranks, such as one half, away from a bin's edge.
    position = bins @ torch.arange(BINS, device=bins.device).float() + 0.5137
    groups = min(labels.shape[-1], CLASS_GROUPS)
    return Binned(position.long(), (bins @ bins.new_ones(BINS)).round(), labels.argmax(-1) % groups, groups)


def _excess(table: Tensor) -> tuple[Tensor, Tensor]:
    """Chi-squared above chance of tables (..., BINS, groups), and their row counts."""
    per_bin, per_class = table.sum(-1, keepdim=True), table.sum(-2, keepdim=True)
    rows = per_bin.sum(-2, keepdim=True)
    expected = per_bin * per_class / (rows + 1e-6)
    chi_squared = ((table - expected).square() / (expected + 0.5)).sum((-1, -2))
    free_bins, free_classes = ((part.clamp_max(1).sum((-1, -2)) - 1).relu() for part in (per_bin, per_class))
    return chi_squared - 0.85 * (free_bins * free_classes), rows[..., 0, 0]


def _gain(excess: Tensor, rows: Tensor) -> Tensor:
    return (excess.relu() + 2) / (rows + 20) * (rows > 0)


def _log_gain(gain: Tensor) -> Tensor:
    return (gain + 1e-3).log() / 2 + 1.5


def change_features(by_segment: Tensor) -> Tensor:
    """How each age segment differs from newer rows, from (streams, SEGMENTS, columns, BINS, groups)."""
    through = by_segment.cumsum(1)
    newer, older = through - by_segment, through[:, -1:] - through + by_segment
    segment = torch.arange(SEGMENTS, device=through.device)
    newest = [through[:, last, None] * (segment > last)[:, None, None, None] for last in (1, 3, 7)]
    first = torch.stack([newer, newer, *newest], 2)  # (streams, SEGMENTS, 5, columns, BINS, groups)
    second = torch.stack([older, by_segment], 2)[:, :, [0, 1, 1, 1, 1]]

    def differences(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Two-sample chi-squared of the class shares within bins, as a z-score and as an effect size."""
        rows_first, rows_second = first.sum(-1, keepdim=True), second.sum(-1, keepdim=True)
        both, rows = first + second, rows_first + rows_second
        contrast = (first * rows_second - second * rows_first).square() / (both + 1e-6)
        chi_squared = (contrast / (rows_first * rows_second + 1e-6)).sum((-1, -2))
        freedom = ((both.sign().sum(-1, keepdim=True) - 1) * (rows_first * rows_second).sign()).sum((-1, -2))
        harmonic = (rows_first * rows_second / (rows + 1e-6)).sum((-1, -2))
        return (chi_squared - freedom) / (2 * freedom + 1).sqrt(), (chi_squared - freedom) / (harmonic + 8)

    z, effect = differences(first, second)
    prior_z, _ = differences(first.sum(-2, keepdim=True), second.sum(-2, keepdim=True))
    columns = through[:, -1].sum((-1, -2)).sign().sum(-1).clamp_min(1)[:, None, None]
    statistics = [z.sum(-1) / columns.sqrt(), z.relu().amax(-1), effect.relu().amax(-1) * 8]
    excess, rows = _excess(by_segment)
    size = rows.amax(-1, keepdim=True)
    age = (segment / SEGMENTS * 4 - 2).expand(len(z), -1)[..., None]
    own_signal = (excess / (rows + 20)).relu().amax(-1, keepdim=True) * 4
    features = torch.cat([*statistics, prior_z.sum(-1) / columns, own_signal, size / 64], -1)
    return torch.cat([signed_log(features), age], -1) * (size > 0)


class Evidence(NamedTuple):
    features: Tensor  # (streams, columns, COLUMN_FEATURES); the first is the log relevance
    present: Tensor  # (streams, columns)
    bin_features: Tensor  # (streams, columns, BINS, 3)
    bin_contrast: Tensor  # (streams, columns, BINS, BINS): how differently two bins are labelled
    conditions: Tensor  # (streams, CONDITIONS): column numbers
    conditional_gain: Tensor  # (streams, CONDITIONS, BINS, 2, columns): a column's gain given another's bin


def column_evidence(binned: Binned, by_segment: Tensor, segment_weights: Tensor, weights: Tensor) -> Evidence:
    """Which columns tell the class, alone or given another, in the rows that are still believed."""
    table = (by_segment * segment_weights[:, :, None, None, None]).sum(1)
    horizons = torch.stack([table, by_segment[:, :3].sum(1), by_segment[:, :6].sum(1), by_segment.sum(1)], 2)
    excess, rows = _excess(horizons)
    gains = _gain(excess, rows)  # (streams, columns, 4)
    present = rows[..., -1].sign()

    conditions = gains[..., 0].sort(descending=True, stable=True).indices[:, :CONDITIONS]
    keys = binned.bin.gather(2, conditions[:, None].expand(-1, weights.shape[1], -1))
    pairs = binned.tabulate(keys, BINS, weights)
    pair_excess, pair_rows = _excess(pairs)  # (streams, conditions, BINS, columns)
    is_condition = torch.nn.functional.one_hot(conditions, present.shape[1]) * present[:, None]
    valid = (is_condition.sum(-1, keepdim=True) - is_condition) * present[:, None]  # two different columns
    marginal = (excess / (rows + 20))[..., 0].relu()[:, None]
    given = pair_excess.sum(2) / (pair_rows.sum(2) + 20) * valid  # (streams, conditions, columns)
    interaction = (given - marginal).relu() * valid
    by_bin = (pair_excess / (pair_rows + 40)).relu() * valid[:, :, None]

    as_condition = (is_condition * interaction.amax(-1, keepdim=True)).sum(1)
    pair_gains = torch.stack(
        [given.relu().amax(1), interaction.amax(1), interaction.sum(1), as_condition], -1
    )
    relevance = _log_gain(gains[..., :1] + pair_gains[..., 1:2].maximum(pair_gains[..., 3:]) / 2)
    log_gains = _log_gain(gains)

    def relative(log_gain: Tensor) -> Tensor:
        return log_gain - log_gain.amax(1, keepdim=True)

    per_bin = table.sum(-1, keepdim=True)
    prior = table.sum(-2, keepdim=True) / (per_bin.sum(-2, keepdim=True) + 1e-6)
    shares = (table + 8 * prior) / (per_bin + 8)
    bin_share = per_bin / (per_bin.sum(-2, keepdim=True) + 1e-6)
    concentration = bin_share.square().sum(-2) * 4
    features = [relative(relevance), relevance, log_gains, relative(log_gains), _log_gain(pair_gains)]

    contrast = (shares[:, :, :, None] - shares[:, :, None]).square().sum(-1)
    own_effect = (shares - prior).square().sum(-1)
    opens_up = is_condition.mT @ (by_bin - marginal[:, :, None]).relu().amax(-1)
    importance = (is_condition * (relevance[..., 0].exp() * present)[:, None]).sum(-1)
    importance = importance / (importance.sum(-1, keepdim=True) + 1e-6)
    return Evidence(
        torch.cat([*features, concentration], -1),
        present,
        torch.stack([_log_gain(own_effect), _log_gain(opens_up), bin_share[..., 0] * 4], -1),
        contrast / (contrast.amax((-1, -2), keepdim=True) + 0.02),
        conditions,
        torch.stack([by_bin, by_bin.square() * 10], 3) * importance[:, :, None, None, None],
    )
