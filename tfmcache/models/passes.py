"""The passes over many rows that training, replay and re-encoding share."""

import torch
from torch import Tensor

from tfmcache.models import scaling
from tfmcache.models.base import Model
from tfmcache.models.memory import ChunkMemory, Memory
from tfmcache.models.schedule import Queries, blocks
from tfmcache.models.state import State, append_rows

# Rows a pass. Short passes skip what the mask hides, but a GPU spends its time on launching them.
SKIM_ROWS = {"cpu": 128, "cuda": 1024}


def _part(recalled: Tensor | None, rows: slice) -> Tensor | None:
    return None if recalled is None else recalled[:, rows]


def advance(
    model: Model,
    state: State,
    cells: Tensor,
    labels: Tensor,
    queries: Queries | None = None,
    recalled: Tensor | None = None,
) -> Tensor:
    """Test-then-train on scaled rows: logits for each row from those before it, or else for the queries."""
    no_gap = torch.zeros(len(cells), 1, 1, device=cells.device)
    rows, logits = cells.shape[1], [cells.new_zeros(0)]
    parts = blocks(int(state["written"][0]), rows) if model.refreshes else [(slice(0, rows), False)]
    late = [] if queries is None else model.late_rings
    for block, is_due in parts:
        memory = ChunkMemory(state, model.mask, labels[:, block], late, _part(recalled, block))
        answer = model(cells[:, block], labels[:, block], no_gap, memory)
        if queries is None:
            logits.append(answer if model.binds_labels_late else model(cells[:, block], None, no_gap, memory))
        elif len((asked := queries.within(block)).position):
            memory.move_to(asked)
            logits.append(model(asked.rows, None, asked.gap, memory))
        memory.commit()
        if is_due and model.is_stale(state).float().mean() >= 0.5:  # a training batch follows its majority
            state |= model.refresh(state)
    return torch.cat(logits, 1)


def skim(model: Model, state: State, cells: Tensor, labels: Tensor, recalled: Tensor | None = None) -> None:
    """Learn scaled rows without predicting them: the cheap start of a long training sequence."""
    rows = SKIM_ROWS[cells.device.type]
    no_gap = torch.zeros(len(cells), 1, 1, device=cells.device)
    for start in range(0, cells.shape[1], rows):
        block = slice(start, start + rows)
        memory = ChunkMemory(state, model.mask, labels[:, block], recalled=_part(recalled, block))
        model.skim(cells[:, block], labels[:, block], no_gap, memory)
        memory.commit()
    state |= model.refresh(state)


def encode_context(
    model: Model, state: State, x: Tensor, labels: Tensor, recalled: Tensor | None = None
) -> None:
    """Encode raw rows into an empty state, under any mask."""
    if model.mask.cacheable:
        advance(model, state, scaling.scale_and_learn(x, state)[0], labels, recalled=recalled)
        return
    state["raw"] = append_rows(state["raw"], x, 0)
    state |= scaling.refresh(state | {"written": state["written"] + x.shape[1]})
    memory = ChunkMemory(state, model.mask, labels, recalled=recalled)
    model(scaling.scale(x, state), labels, torch.zeros(len(x), 1, 1, device=x.device), memory)
    memory.commit()
    state |= model.refresh(state)


def query(
    model: Model, state: State, x: Tensor, gap: Tensor, recalled: Tensor | None = None
) -> tuple[Tensor, Memory]:
    """Logits for raw rows that all read the state as it stands, and the memory that holds their entries."""
    memory = Memory(state, model.mask, recalled)
    return model(scaling.scale(x, state), None, gap, memory), memory
