"""Fine-tunes a checkpoint on the start of a real stream."""

import copy
from pathlib import Path

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source, load_checkpoint, save_checkpoint
from tfmcache.models.denormals import flush_denormals
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.training.batches import Batch, predict_batch
from tfmcache.training.long_streams import recall
from tfmcache.training.losses import loss_and_score

SCORED_ROWS = 256


def finetune(
    checkpoint: Source, x: np.ndarray, y: np.ndarray, steps: int, out: Path, lr: float = 3e-4
) -> Path:
    """Each step scores a random stretch of (x, y), after as much of its past as the window holds."""
    start = load_checkpoint(checkpoint)
    if start.model.regresses:
        raise InputError(f"fine-tuning is for classifiers, and {start.name} is a regressor")
    classes = int(y.max(initial=0)) + 1
    if len(y) < 16 or y.min() < 0 or classes > start.model.max_classes:
        raise InputError(
            f"fine-tuning needs 16 or more rows, all labelled 0 to {start.model.max_classes - 1}"
        )
    model = copy.deepcopy(start.model).requires_grad_(True)
    optimizer, random = torch.optim.AdamW(model.parameters(), lr), np.random.default_rng(0)
    scored = min(SCORED_ROWS, len(y))
    stream, labels = torch.tensor(x[None]).double(), torch.tensor(y[None])
    recalled = (
        recall(model, model.config.long_memory.budget, stream, labels, classes) if model.recalls else None
    )
    with flush_denormals():
        for _ in range(steps):
            first = int(random.integers(len(y) - scored + 1))
            history = min(first, model.config.window) // REFRESH_PERIOD * REFRESH_PERIOD
            rows = slice(first - history, first + scored)
            part = None if recalled is None else recalled[:, rows]
            batch = Batch(
                stream[:, rows],
                labels[:, rows],
                classes,
                history,
                0,
                recalled=part,
                has_memory=model.has_memory(model.config.long_memory.budget),
            )
            optimizer.zero_grad()
            losses, _ = loss_and_score(*predict_batch(model, batch, 0 if model.cacheable else scored // 4))
            losses.mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    save_checkpoint(
        model, Path(out), {"finetuned": {"steps": steps, "rows": len(y)}, "started_from": start.training}
    )
    return Path(out)
