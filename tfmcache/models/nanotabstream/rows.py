"""Stage 1: what is known of a row without any parameter, from itself and the rows just before it.

Tensors are (streams, rows, columns) unless a shape is given. A missing cell is all zeros.

    present
    linear       the z-score with softened tails
    level        between z-score and rank: the coordinate that distances use
    bins         (streams, rows, columns, bins): soft membership of rank bins
    step         the change since the previous row
    deviation    from the recent mean
    last_labels  (streams, rows, 3, classes): the last, the one before, and the recent mean
    neighbours   (streams, rows, 2, classes): a soft and a sharp vote of the nearest rows
    isolation    (streams, rows, 1): log distance to those rows
"""

import torch
from torch import Tensor

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Memory
from tfmcache.models.nanotabstream.layers import Named, column, widths
from tfmcache.models.nanotabstream.tally import tally
from tfmcache.models.state import Field, Layout, join

SOFT_LIMIT = 5  # of a z-score, so that an outlier does not decide a distance
LINEAR_SHARE, RANK_SHARE = 0.5, 1.7  # each half of a unit spread, since a rank's is 0.29
PROBE_POWER = 3  # of the squared distance: steep enough that the nearest few rows decide
DISTANCE_FLOOR = 0.05  # far above the rounding error of a squared distance from dot products
VARIANCE_FLOOR = 0.01  # so that a column at rest does not turn its noise into steps

LAG_AGES = {"last": (1, 1), "before": (2, 2), "recent": (1, torch.inf)}
LAST, BEFORE, RECENT = range(len(LAG_AGES))
NEIGHBOURS = ["soft", "sharp"]
TRAITS = ["isolation", "squared_isolation", "soft_agreement", "sharp_agreement"]


def coordinates(config: NanoTabStreamConfig) -> list[str]:
    return ["level", "step", "deviation"] if config.changes else ["level"]


def layout(config: NanoTabStreamConfig, columns: int, classes: int, rows: int) -> Layout:
    fields = {}
    moments = dict.fromkeys(["linear", "squares", "present"], columns * config.changes)
    if lags := widths(moments | {"labels": classes * config.last_labels}):
        fields["lags"] = Field(min(config.lag_rows, rows), lags)
    if config.probe:
        fields["probe_keys"] = Field(min(config.probe_rows, rows), {"norm": 1, "level": columns})
        fields["probe_values"] = Field(min(config.probe_rows, rows), {"labels": classes})
    return fields


def describe(config: NanoTabStreamConfig, cells: Tensor, fields: Layout, memory: Memory) -> Named:
    z, rank, present = (cells[:, :, part] for part in range(3))
    linear = SOFT_LIMIT * (z / SOFT_LIMIT).tanh()
    level = LINEAR_SHARE * linear + RANK_SHARE * rank
    middles = torch.arange(config.bins, device=z.device).float()
    bins = soft_bins(bin_position(rank, config.bins)[..., None], present[..., None], middles)
    rows = {"present": present, "linear": linear, "level": level, "bins": bins}
    rows["level_squares"] = squares(level, present)
    if "lags" in fields:
        rows |= _look_back(linear, present, fields["lags"], memory)
    if config.probe:
        rows |= _probe(level, fields["probe_keys"], memory)
    return rows


def squares(values: Tensor, present: Tensor) -> Tensor:
    """Less one, so that a missing cell lies at a typical distance."""
    return values * values - present


def rank_of(level: Tensor, linear: Tensor) -> Tensor:
    return (level - LINEAR_SHARE * linear) / RANK_SHARE


def bin_position(rank: Tensor, bins: int) -> Tensor:
    """From 0 to bins - 1; a whole number is the middle of a bin."""
    return (rank * bins + (bins - 1) / 2).clamp(0, bins - 1)


def soft_bins(position: Tensor, present: Tensor, middles: Tensor) -> Tensor:
    return (present - (position - middles).abs()).relu()


def top_bins(rows: Named, top: Tensor, bins: int) -> Tensor:
    """Of the columns that top (streams, top columns) names, (streams, rows, top columns * bins)."""
    stream = torch.arange(len(top), device=top.device)[:, None]
    position, present = (rows[name].mT[stream, top, None] for name in ("position", "present"))
    return soft_bins(position, present, column(top.device, *range(bins))).flatten(1, 2).mT  # rows vectorise


def traits(rows: Named, labels: Tensor) -> Tensor:
    """How typical a row was of its class when it arrived, (streams, rows, TRAITS)."""
    agreement = (rows["neighbours"] * labels[:, :, None]).sum(-1) - 0.5
    return join(rows["isolation"], rows["isolation"].square() / 4, agreement)


def _look_back(linear: Tensor, present: Tensor, field: Field, memory: Memory) -> Named:
    own = {"linear": linear, "present": present}
    if has_changes := "squares" in field.widths:
        own["squares"] = linear * linear
    past = memory.read("lags", lambda labels: field.join(own | {"labels": labels}))
    ages = memory.ages("lags")[:, :, None]
    newest, oldest = (column(ages.device, *span) for span in zip(*LAG_AGES.values(), strict=True))
    kernels = ((ages >= newest) & (ages <= oldest)).float()  # (streams, rows, lags, keys)
    sums = field.split((kernels.flatten(1, 2) @ past).unflatten(1, (-1, len(LAG_AGES))))

    found = {}
    if has_changes:
        # Against each lag at once, in units of the recent spread. There is no step from a missing value.
        count = sums["present"].clamp_min(1)
        mean = sums["linear"] / count
        variance = (sums["squares"] / count - mean * mean)[:, :, RECENT]
        unit = present / (variance.relu() + VARIANCE_FLOOR).sqrt() / 2
        changes = 2 * ((linear[:, :, None] - mean) * unit[:, :, None]).tanh()
        found["step"] = changes[:, :, LAST] * sums["present"][:, :, LAST]
        found["deviation"] = changes[:, :, RECENT]
    if "labels" in sums:
        shares = sums["labels"] / sums["labels"].sum(-1, keepdim=True).clamp_min(1)
        found["last_labels"] = shares.expand(-1, linear.shape[1], -1, -1)  # queries may share one past
        found["last_label"], found["label_before"], _ = found["last_labels"].unbind(2)
    return found


def _probe(level: Tensor, field: Field, memory: Memory) -> Named:
    """Attention by a power of the plain distance, which needs no bandwidth."""
    norm = (level * level).sum(-1, keepdim=True)
    keys = memory.read("probe_keys", lambda _: field.join({"norm": norm, "level": level}))
    values = memory.read("probe_values", lambda labels: labels)
    queries = field.join({"norm": torch.ones_like(norm), "level": -2 * level})
    # Rounding error grows with the norm, so the floor does too. (streams, rows, keys)
    log_distance = (queries @ keys.transpose(-1, -2) + (norm * 1.01 + DISTANCE_FLOOR)).log()
    weights = torch.add(memory.bias("probe_keys"), log_distance, alpha=-PROBE_POWER).softmax(-1)
    soft, sharp = tally(weights, values, sharp=True)
    return {
        "neighbours": torch.stack([soft, sharp / (sharp.sum(-1, keepdim=True) + 1e-9)], 2),
        "isolation": (weights * log_distance).sum(-1, keepdim=True) - 1,
    }
