"""Causal feature scaling: robust z-scores and ranks, from statistics of earlier rows only."""

import numpy as np
import torch
from torch import Tensor

from tfmcache.models.schedule import Queries, blocks
from tfmcache.models.state import Field, Layout, State, append_rows, table

WINDOW = 2048
INTERVALS = 16  # between the quantiles that ranks are interpolated from
Z_LIMIT = 8.0
TILE_COLUMNS = 64  # refreshed in one call, so that wide rows stay in a CPU's cache
# Being absent is a value of its own in a column with this few values, or this seldom present.
FEW_VALUES, SELDOM = 8, 0.25


def layout(columns: int, rows: int, absence: bool = False) -> Layout:
    stand_in = Field(1, (columns,), dtype=torch.float64, fill=torch.nan, is_ring=False)
    return ({"stand_in": stand_in} if absence else {}) | {
        "raw": Field(min(WINDOW, rows), (columns,), dtype=torch.float64, fill=torch.nan),
        "centre": table(1, (columns,), dtype=torch.float64),
        "inverse_scale": table(1, (columns,), dtype=torch.float64),  # 0 until a column has had a value
        "interval_middle": table(INTERVALS, (columns,), lead=(1,)),
        "interval_slope": table(INTERVALS, (columns,), lead=(1,)),
    }


def scale(x: Tensor, state: State) -> Tensor:
    """float64 (streams, rows, columns) -> cells (streams, rows, 3, columns): z-score, rank - 1/2, present."""
    if "stand_in" in state:
        x = torch.where(x.abs() < torch.inf, x, state["stand_in"])
    present = (x.abs() < torch.inf) & (state["inverse_scale"] > 0)
    z = ((x - state["centre"]) * state["inverse_scale"]).float()
    z = torch.where(present, z, 0.0).clamp(-Z_LIMIT, Z_LIMIT)[:, :, None]
    passed = ((z - state["interval_middle"]) * state["interval_slope"]).clamp(-0.5, 0.5)
    flag = present.float()[:, :, None]
    return torch.cat([z, passed.mean(2, keepdim=True) * flag, flag], 2)


def _sort(x: Tensor) -> Tensor:
    # On a CPU, NumPy's vectorised sort measured 30 times faster than torch's.
    return torch.from_numpy(np.sort(x.numpy())) if x.is_cpu else x.sort().values


def _stand_in(raw: Tensor, ordered: Tensor, ages: Tensor) -> Tensor:
    """A value just below the others for each column (streams, columns, 1) whose gaps tell; else NaN."""
    count = (ordered < torch.inf).sum(-1, keepdim=True)
    span = (ages * (raw < torch.inf)).amax(-1, keepdim=True)  # rows before a column began are no gaps
    distinct = (ordered[..., 1:] > ordered[..., :-1]).sum(-1, keepdim=True)
    tells = (count < span) & ((distinct <= FEW_VALUES) | (count < SELDOM * span))
    lowest, middle = ordered[..., :1], ordered.gather(-1, count // 2 * (count > 1))
    below = torch.where(middle > lowest, middle - lowest, lowest.abs().clamp_min(1))
    return torch.where(tells, lowest - below, torch.nan)


def refresh(state: State) -> State:
    tiles = [_refresh(state | {"raw": raw}) for raw in state["raw"].split(TILE_COLUMNS, -1)]
    return {name: torch.cat([tile[name] for tile in tiles], -1) for name in tiles[0]}


def _refresh(state: State) -> State:
    used, tables = int(state["written"].max()), {}
    raw = state["raw"][:, :used].mT.nan_to_num(torch.inf, torch.inf, torch.inf).contiguous()
    ordered = _sort(raw)  # (streams, columns, rows)
    if "stand_in" in state:
        tables["stand_in"] = torch.full_like(state["raw"][:, :1], torch.nan)
        if ((ordered[..., 0] < torch.inf) & (ordered[..., -1] == torch.inf)).any():  # a column has gaps
            written, slots = state["written"][:, None, None], torch.arange(raw.shape[-1], device=raw.device)
            ages = ((written - 1 - slots) % state["raw"].shape[1] + 1) * (slots < written)
            stand_in = _stand_in(raw, ordered, ages)
            tables["stand_in"] = stand_in.mT
            ordered = _sort(torch.where((raw == torch.inf) & (ages > 0) & stand_in.isfinite(), stand_in, raw))
    present = ordered < torch.inf
    count = present.sum(-1, keepdim=True)
    fractions = torch.linspace(0, 1, INTERVALS + 1, device=raw.device)
    quantiles = ordered.gather(-1, (fractions * (count - 1).clamp_min(0)).round().long())
    median = quantiles[..., INTERVALS // 2, None].nan_to_num(posinf=0)

    # Deviations are capped relative to a typical non-zero one, so that no wild value sets the scale.
    deviation = torch.where(present, ordered - median, 0)
    zeros = deviation.shape[-1] - deviation.count_nonzero(-1)[..., None]
    typical = _sort(deviation.abs()).gather(-1, (zeros + deviation.shape[-1] - 1) // 2).nan_to_num(0)
    typical = typical.clamp_min(1e-290)  # in a constant column, any change is a large one
    capped = (deviation / typical).clamp(-6, 6)
    mean = capped.sum(-1, keepdim=True) / count.clamp_min(1)
    variance = capped.square().sum(-1, keepdim=True) / count.clamp_min(1) - mean.square()
    centre = median + mean * typical
    inverse_scale = (count > 0) / (typical * variance.clamp_min(1e-4).sqrt())

    knots = ((quantiles - centre) * inverse_scale).float().nan_to_num(0).clamp(-Z_LIMIT, Z_LIMIT).mT[:, None]
    return tables | {
        "centre": centre.mT,
        "inverse_scale": inverse_scale.mT,
        "interval_middle": (knots[:, :, 1:] + knots[:, :, :-1]) / 2,
        # A value tied with several quantiles passes half of each empty interval: it gets its mid-rank.
        "interval_slope": 1 / (knots.diff(dim=2) + 1e-2),
    }


def scale_and_learn(x: Tensor, state: State, queries: Queries | None = None) -> tuple[Tensor, Queries | None]:
    """Scale consecutive rows, and the queries among them, each by the statistics of its time.

    Updates the scaler's part of the state, and leaves the row count to the caller.
    """
    first = int(state["written"][0])
    cells, query_cells = [], []
    for block, is_due in blocks(first, x.shape[1]):
        cells.append(scale(x[:, block], state))
        if queries is not None:
            query_cells.append(scale(queries.within(block).rows, state))
        state["raw"] = append_rows(state["raw"], x[:, block], first + block.start)
        if is_due:
            state |= refresh(state | {"written": state["written"] + block.stop})
    return torch.cat(cells, 1), queries and queries._replace(rows=torch.cat(query_cells, 1))
