"""The passes over many rows that training, replay and re-encoding share."""

import torch
from torch import Tensor

from tfmcache.models import scaling
from tfmcache.models.base import Model
from tfmcache.models.memory import ChunkMemory, Memory
from tfmcache.models.state import State, append_rows

SKIM_ROWS = 128


def advance(
    model: Model, state: State, cells: Tensor, labels: Tensor, queries: Tensor | None = None, gap: int = 0
) -> Tensor:
    """Test-then-train on scaled rows: logits for each row from the rows before it.

    With queries, the logits are theirs instead: query i reads what row i reads, and lies `gap` rows later.
    """
    no_gap = torch.zeros(len(cells), 1, 1, device=cells.device)
    first = int(state["written"][0])
    start, logits = 0, []
    while start < cells.shape[1]:
        stop = scaling.next_refresh(first + start) - first if model.refreshes else cells.shape[1]
        block = slice(start, stop)
        memory = ChunkMemory(state, labels[:, block], model.config.mask)
        answer = model(cells[:, block], labels[:, block], no_gap, memory)
        if queries is not None or not model.binds_labels_late:
            answer = model((cells if queries is None else queries)[:, block], None, no_gap + gap, memory)
        logits.append(answer)
        memory.commit()
        if stop <= cells.shape[1]:
            state |= model.refresh(state)
        start = stop
    return torch.cat(logits, 1)


def skim(model: Model, state: State, cells: Tensor, labels: Tensor) -> None:
    """Learn scaled rows without predicting them: the cheap start of a long training sequence."""
    no_gap = torch.zeros(len(cells), 1, 1, device=cells.device)
    for start in range(0, cells.shape[1], SKIM_ROWS):
        block = slice(start, start + SKIM_ROWS)
        memory = ChunkMemory(state, labels[:, block], model.config.mask)
        model.skim(cells[:, block], labels[:, block], no_gap, memory)
        memory.commit()
    state |= model.refresh(state)


def encode_context(model: Model, state: State, x: Tensor, labels: Tensor) -> None:
    """Encode raw rows into an empty state, under any mask."""
    if model.config.mask != "bidirectional":
        advance(model, state, scaling.scale_and_learn(x, state)[0], labels)
        return
    state["raw"] = append_rows(state["raw"], x, 0)
    state |= scaling.refresh(state | {"written": state["written"] + x.shape[1]})
    memory = ChunkMemory(state, labels, model.config.mask)
    model(scaling.scale(x, state), labels, torch.zeros(len(x), 1, 1, device=x.device), memory)
    memory.commit()
    state |= model.refresh(state)


def query(model: Model, state: State, x: Tensor, gap: Tensor) -> tuple[Tensor, Memory]:
    """Logits for raw rows that all read the state as it stands, and the memory that holds their entries."""
    memory = Memory(state)
    return model(scaling.scale(x, state), None, gap, memory), memory
