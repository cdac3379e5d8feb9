"""Draws the batch of a training step, and runs a model on it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

import priors
from tfmcache.models import passes, scaling
from tfmcache.models.base import LONGEST_GAP, UNSEEN_LOGIT, Model
from tfmcache.models.schedule import Queries, next_refresh
from tfmcache.models.state import empty_state
from tfmcache.training.config import TrainConfig

SPLIT_QUERIES = 32  # rows that a context is asked about, in validation by split


class Batch(NamedTuple):
    x: Tensor  # (streams, history + scored rows + gap, columns), float64
    y: Tensor
    classes: int
    history: int
    gap: int


def draw_batch(config: TrainConfig, model: Model, seed: Sequence[int], drifts: Sequence[str] = ()) -> Batch:
    """The seed decides everything. Naming drift kinds asks for a validation batch: full history, no delay."""
    random, prior = np.random.default_rng(seed), config.prior
    if random.random() < 0.14:  # wide
        columns = round(prior.max_columns ** random.uniform(0.6, 1))
    else:
        columns = min(max(round(random.lognormal(math.log(8), 0.65)), 1), prior.max_columns)
    classes = int(random.choice([2, 4, 8, 16, 32, 64, 100], p=[0.52, 0.17, 0.16, 0.09, 0.03, 0.02, 0.01]))
    classes = min(classes, prior.max_classes, model.max_classes)
    is_late = not drifts and model.cacheable and random.random() < prior.delay_share

    history = longest = config.history or 0
    gap = round(min(LONGEST_GAP, longest + config.rows) ** random.random()) if is_late else 0
    if not drifts and random.random() < 0.3:  # a young stream
        history = int((longest + 1) * random.random() ** 1.5)
    if history:  # a stream is always refreshed at a row count on the schedule
        history = next_refresh(history - 1)

    streams = max(1, round(config.batch * min(1, 24 / (columns + classes))))
    # Drift is spread over the full length even for a young stream, so that age says nothing about it.
    x, y, *_ = priors.sample(
        streams,
        max(longest, history) + config.rows + gap,
        columns,
        classes,
        seed=int(random.integers(2**62)),
        drifts=drifts or prior.drifts,
        temporal_share=prior.temporal_share,
        device=next(model.parameters()).device,
    )
    rows = history + config.rows + gap
    return Batch(x[:, :rows].double(), y[:, :rows], classes, history, gap)


def predict_batch(model: Model, batch: Batch, queries: int = 0) -> tuple[Tensor, Tensor]:
    """Logits and true labels: test-then-train after the history, or for the last `queries` rows at once."""
    x, y, classes, history, gap = batch
    streams, rows, columns = x.shape
    slots = model.class_slots(classes)
    labels = one_hot(y, slots).float()
    capacity = min(model.config.window, rows) if model.config.mask == "sliding" else rows
    state = empty_state(model.layout(columns, slots, capacity), streams, x.device)
    if queries:
        passes.encode_context(model, state, x[:, :-queries], labels[:, :-queries])
        gaps = torch.arange(queries, device=x.device).float()[None, :, None].expand(streams, -1, -1)
        return passes.query(model, state, x[:, -queries:], gaps)[0], y[:, -queries:]

    learned, late = rows - gap, None
    if gap:
        gaps = torch.full((streams, learned - history, 1), float(gap), device=x.device)
        late = Queries(x[:, history + gap :], torch.arange(history, learned, device=x.device), gaps)
    cells, late = scaling.scale_and_learn(x[:, :learned], state, late)
    if history:
        passes.skim(model, state, cells[:, :history], labels[:, :history])
    scored = slice(history, learned)
    logits = passes.advance(model, state, cells[:, scored], labels[:, scored], late and late.within(scored))
    return logits, y[:, history + gap :]


def loss_and_accuracy(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A class that the model has never seen counts as an error, but gives no loss to learn from."""
    answerable = logits.gather(-1, y[..., None])[..., 0] > UNSEEN_LOGIT / 2
    losses = cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none").view_as(y)
    return (losses * answerable).mean(), ((logits.argmax(-1) == y) & answerable).float().mean()
