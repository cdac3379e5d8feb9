"""Draws the batch of a training step, and runs a model on it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, Dataset

import priors
from tfmcache.models import build_model, passes, scaling
from tfmcache.models.base import LONGEST_GAP, UNSEEN_LOGIT, Model
from tfmcache.models.schedule import Queries, next_refresh
from tfmcache.models.state import State, empty_state
from tfmcache.training.config import TrainConfig

SHORTEST_CONTEXT = 16


class Scaled(NamedTuple):
    """The causal scaler's work on a batch. Its many small steps are quicker on a CPU than on a GPU."""

    cells: Tensor
    late: Queries | None
    state: State


class Batch(NamedTuple):
    x: Tensor  # (streams, history + scored rows + gap, columns), float64
    y: Tensor
    classes: int
    history: int
    gap: int
    scaled: Scaled | None = None


def training_queries(config: TrainConfig, model: Model) -> int:
    """How many last rows are asked about at once; 0 for test-then-train."""
    return config.queries or (0 if model.cacheable else config.rows // 4)


def draw_batch(config: TrainConfig, model: Model, seed: Sequence[int], drifts: Sequence[str] = ()) -> Batch:
    """The seed decides everything. Naming drift kinds asks for a validation batch: full history, no delay."""
    random, prior = np.random.default_rng(seed), config.prior
    if random.random() < 0.14:  # wide
        columns = round(prior.max_columns ** random.uniform(0.6, 1))
    else:
        columns = min(max(round(random.lognormal(math.log(8), 0.65)), 1), prior.max_columns)
    classes = int(random.choice([2, 4, 8, 16, 32, 64, 100], p=[0.52, 0.17, 0.16, 0.09, 0.03, 0.02, 0.01]))
    classes = min(classes, prior.max_classes, model.max_classes)
    queries = training_queries(config, model)
    is_late = not drifts and not queries and random.random() < prior.delay_share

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
    first = 0
    if queries and not drifts and random.random() < 0.5:  # a context of any length, as users give
        context = rows - queries
        first = context - round(context * min(SHORTEST_CONTEXT / context, 1) ** random.random())
    return Batch(x[:, first:rows].double(), y[:, first:rows], classes, 0 if queries else history, gap)


def _empty_state(model: Model, batch: Batch) -> State:
    streams, rows, columns = batch.x.shape
    capacity = min(model.config.window, rows) if model.config.mask == "sliding" else rows
    return empty_state(
        model.layout(columns, model.class_slots(batch.classes), capacity), streams, batch.x.device
    )


def scale_batch(model: Model, batch: Batch, queries: int = 0) -> Batch:
    """Does ahead of time what `predict_batch` would, as far as no weights are needed."""
    if batch.scaled or not model.cacheable:
        return batch
    x, _, _, history, gap, _ = batch
    learned, late = x.shape[1] - gap - queries, None
    if gap:
        gaps = torch.full((len(x), learned - history, 1), float(gap), device=x.device)
        late = Queries(x[:, history + gap :], torch.arange(history, learned, device=x.device), gaps)
    capacity = min(model.config.window, x.shape[1]) if model.config.mask == "sliding" else x.shape[1]
    state = empty_state(scaling.layout(x.shape[2], capacity), len(x), x.device)
    return batch._replace(scaled=Scaled(*scaling.scale_and_learn(x[:, :learned], state, late), state))


def predict_batch(model: Model, batch: Batch, queries: int = 0) -> tuple[Tensor, Tensor]:
    """Logits and true labels: test-then-train after the history, or for the last `queries` rows at once."""
    x, y, classes, history, gap, scaled = scale_batch(model, batch, queries)
    labels = one_hot(y[:, : y.shape[1] - gap - queries], model.class_slots(classes)).float()
    state = _empty_state(model, batch)
    if scaled is None:
        passes.encode_context(model, state, x[:, :-queries], labels)
    else:
        cells, late, scaler = scaled
        state |= scaler
        if not queries:
            if history:
                passes.skim(model, state, cells[:, :history], labels[:, :history])
            late = late and late.within(slice(history, cells.shape[1]))
            return passes.advance(model, state, cells[:, history:], labels[:, history:], late), y[
                :, history + gap :
            ]
        # Asking nothing on the way spares a two-pass family its second pass.
        nothing = None if model.binds_labels_late else Queries(cells[:, :0], y[0, :0], labels[:, :0])
        passes.advance(model, state, cells, labels, nothing)
    gaps = torch.arange(queries, device=x.device).float()[None, :, None].expand(len(x), -1, -1)
    return passes.query(model, state, x[:, -queries:], gaps)[0], y[:, -queries:]


def loss_and_accuracy(logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Of each stream. A class that the model has never seen is an error, but gives no loss to learn from."""
    answerable = logits.gather(-1, y[..., None])[..., 0] > UNSEEN_LOGIT / 2
    losses = cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="none").view_as(y)
    return (losses * answerable).mean(1), ((logits.argmax(-1) == y) & answerable).float().mean(1)


class Batches(Dataset[Batch]):
    """Scaled batches on the CPU, by seed and drift kinds."""

    def __init__(self, config: TrainConfig, queries: int) -> None:
        self.config, self.queries = config, queries
        self.model = build_model(config)  # for its limits; a worker must not touch the one on the GPU

    def __getitem__(self, key: tuple[Sequence[int], Sequence[str]]) -> Batch:
        return scale_batch(self.model, draw_batch(self.config, self.model, *key), self.queries)

    def load(self, keys: Iterable[tuple[Sequence[int], Sequence[str]]]) -> DataLoader[Batch]:
        return DataLoader(self, batch_size=None, sampler=keys, num_workers=self.config.workers or 0)
