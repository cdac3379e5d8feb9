"""Draws the batch of a training step, and runs a model on it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import priors
from priors.hardships import Hardships
from tfmcache.models import build_model, passes, scaling
from tfmcache.models.base import LONGEST_GAP, Model
from tfmcache.models.schedule import Queries, next_refresh
from tfmcache.models.state import State, empty_state
from tfmcache.training import long_streams
from tfmcache.training.config import CLASS_COUNTS, TrainConfig

SHORTEST_CONTEXT = 16
WHAT_IFS = 48

Key = tuple[Sequence[int], Sequence[str]]  # of a batch: its seed and its drift kinds


class Scaled(NamedTuple):
    """The causal scaler's work on a batch. Its many small steps are quicker on a CPU than on a GPU."""

    cells: Tensor
    late: Queries | None
    state: State


class Batch(NamedTuple):
    x: Tensor  # (streams, history + scored rows + gap or what-ifs, columns), float64
    y: Tensor
    classes: int  # 0 for a numeric target
    history: int
    gap: int
    what_ifs: int = 0  # last rows, which are asked about and never learned
    scaled: Scaled | None = None
    recalled: Tensor | None = None  # see long_streams.recall
    has_memory: bool = False  # else `recalled` only tells which classes were learned

    def rows_from(self, first: int) -> "Batch":
        recalled = None if self.recalled is None else self.recalled[:, first:]
        return self._replace(x=self.x[:, first:], y=self.y[:, first:], recalled=recalled)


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
    classes = int(random.choice(CLASS_COUNTS, p=np.divide(prior.class_shares, sum(prior.class_shares))))
    classes = 0 if model.regresses else min(classes, prior.max_classes, model.max_classes)
    queries = training_queries(config, model)
    is_late = not drifts and not queries and random.random() < prior.delay_share

    history = longest = config.history or 0
    gap = round(min(LONGEST_GAP, longest + config.rows) ** random.random()) if is_late else 0
    if not drifts and random.random() < prior.young_share:
        history = int((longest + 1) * random.random() ** 1.5)
    if history:  # a stream is always refreshed at a row count on the schedule
        history = next_refresh(history - 1)

    streams = max(1, round(config.batch * min(1, 24 / (columns + classes))))
    # Records that are kept as predicted take a gap's worth of rows to begin.
    rows = history + config.rows + gap * (2 if model.late_rings else 1)
    # Drift is spread over the full length even for a young stream, so that age says nothing about it.
    length, starts, budget, kinds = max(longest - history, 0) + rows, [0], 0, drifts or prior.drifts
    if model.recalls and not drifts and random.random() < prior.memory_share:
        budget = config.long_memory.budget
        if history >= longest:
            length = round(rows * max(prior.longest / rows, 1) ** random.random() ** 0.7)
            if "recurring" in kinds and random.random() < prior.returning_share:
                kinds = ["recurring"]
        streams, starts = long_streams.plan_stretches(streams, rows, length if history >= longest else rows)

    hardships = Hardships(prior.rare_share, prior.identifier_share, prior.in_turn_share, prior.turnover_share)
    what_ifs = 0
    if prior.sorted_share and not (drifts or queries or gap) and random.random() < prior.sorted_share:
        what_ifs, kinds, hardships = WHAT_IFS, ["stationary"], Hardships(in_turn=1)
        rows, starts = rows + what_ifs, starts[:1]
        length = starts[0] + rows
    x, y, *_ = priors.sample(
        streams,
        length,
        columns,
        classes,
        seed=int(random.integers(2**62)),
        drifts=kinds,
        temporal_share=0 if what_ifs else prior.temporal_share,
        hardships=hardships,
        device=next(model.parameters()).device,
    )
    order = np.arange(max(starts) + rows)
    if what_ifs:  # rows from all along the table move to its end
        moved = random.choice(length, what_ifs, replace=False)
        order = np.concatenate([np.delete(order, moved), moved])
    x, y = x[:, order].double(), y[:, order]

    def stretches(whole: Tensor) -> Tensor:
        return torch.cat([whole[:, start : start + rows] for start in starts])

    batch = Batch(stretches(x), stretches(y), classes, 0 if queries else history, gap, what_ifs)
    if model.recalls:
        # Rows that are asked about at once must not see each other's labels through the memory.
        late = config.rows if queries or config.validation == "split" else gap or what_ifs
        batch = batch._replace(
            recalled=stretches(long_streams.recall(model, budget, x, y, classes, late)),
            has_memory=model.has_memory(budget),
        )
    if queries and not drifts and random.random() < 0.5:  # a context of any length, as users give
        context = rows - queries
        return batch.rows_from(
            context - round(context * min(SHORTEST_CONTEXT / context, 1) ** random.random())
        )
    return batch


def scale_batch(model: Model, batch: Batch, queries: int = 0) -> Batch:
    """Does ahead of time what `predict_batch` would, as far as no weights are needed."""
    if batch.scaled or not model.cacheable:
        return batch
    x, y, classes, history, gap, what_ifs, _, recalled, _ = batch
    streams, rows, columns = x.shape
    learned, late = rows - gap - what_ifs - queries, None
    if gap:
        asked, position = slice(history + gap, rows), torch.arange(history, learned, device=x.device)
        late = Queries(
            x[:, asked],
            position,
            torch.full((streams, len(position), 1), float(gap), device=x.device),
            model.labels(y[:, asked], model.class_slots(classes)),
            position + gap,
            None if recalled is None else recalled[:, asked, 1],
        )
    state = empty_state(
        scaling.layout(columns, model.ring_rows(rows), model.config.absence), streams, x.device
    )
    return batch._replace(scaled=Scaled(*scaling.scale_and_learn(x[:, :learned], state, late), state))


def predict_batch(model: Model, batch: Batch, queries: int = 0) -> tuple[Tensor, Tensor]:
    """Logits and true labels: test-then-train after the history, or for the last `queries` rows at once."""
    x, y, classes, history, gap, what_ifs, scaled, answers, has_memory = scale_batch(model, batch, queries)
    streams, rows, columns = x.shape
    slots, learned = model.class_slots(classes), rows - gap - what_ifs - queries
    labels = model.labels(y[:, :learned], slots)
    state = empty_state(
        model.kept_layout(columns, slots, model.ring_rows(rows), has_memory), streams, x.device
    )

    def recalled(start: int, stop: int) -> Tensor | None:
        return None if answers is None else answers[:, start:stop, 0]

    def ask(gaps: Tensor) -> Tensor:
        unseen = None if answers is None else answers[:, learned:, -1]
        return passes.query(
            model, state, x[:, learned:], gaps[None, :, None].expand(streams, -1, -1), unseen
        )[0]

    if scaled is None:
        passes.encode_context(model, state, x[:, :learned], labels, recalled(0, learned))
    else:
        cells, late, scaler = scaled
        state |= scaler
        if not queries:
            if history:
                passes.skim(model, state, cells[:, :history], labels[:, :history], recalled(0, history))
            late = late and late.within(slice(history, learned))
            scored = cells[:, history:], labels[:, history:], late, recalled(history, learned)
            logits = passes.advance(model, state, *scored)
            if what_ifs:
                logits = torch.cat([logits, ask(logits.new_zeros(what_ifs).float())], 1)
            return logits, y[:, history + gap :]
        # Asking nothing on the way spares a two-pass family its second pass.
        nothing = None if model.binds_labels_late else Queries(cells[:, :0], y[0, :0], cells[:, :0, 0, :1])
        passes.advance(model, state, cells, labels, nothing, recalled(0, learned))
    return ask(torch.arange(queries, device=x.device).float()), y[:, learned:]


class Batches(Dataset[Batch]):
    """Scaled batches on the CPU, by seed and drift kinds."""

    def __init__(self, config: TrainConfig, queries: int) -> None:
        self.config, self.queries = config, queries
        self.model = build_model(config)  # for its limits; a worker must not touch the one on the GPU

    def __getitem__(self, key: Key) -> Batch:
        return scale_batch(self.model, draw_batch(self.config, self.model, *key), self.queries)

    def load(self, keys: Iterable[Key]) -> DataLoader[Batch]:
        return DataLoader(self, batch_size=None, sampler=keys, num_workers=self.config.workers or 0)
