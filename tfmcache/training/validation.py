"""Scores a model on fixed streams of each drift kind, whether or not it trains on that kind."""

import math
import zlib
from dataclasses import replace

import pandas as pd
import torch
from lightning.pytorch.utilities import move_data_to_device

from priors.drift import DRIFTS
from tfmcache.models.base import Model
from tfmcache.training.batches import Batches, predict_batch
from tfmcache.training.config import TrainConfig
from tfmcache.training.losses import loss_and_score

TRAINING, VALIDATION = 0, 1  # seeds start with one of these, so the two never share a stream
SPLIT_QUERIES = 32  # rows that a context is asked about
STREAMS_PER_DRAW = 8  # they share their numbers of columns and classes


@torch.no_grad()
def score_streams(config: TrainConfig, model: Model) -> pd.DataFrame:
    """A row for each protocol and stream. Runs with the same prior and length get the same streams."""
    is_split = config.validation == "split" or not model.cacheable
    queries = min(SPLIT_QUERIES, config.rows // 4) if is_split else 0
    first_rows = {"val_split" if is_split else "val": 0}
    if not model.cacheable:
        first_rows |= {f"val_last{context}": -context - queries for context in config.short_contexts}

    draws = math.ceil(config.validation_streams / STREAMS_PER_DRAW)
    # Seeded by name, so that a new kind leaves the others' streams as they are.
    keys = [((VALIDATION, zlib.crc32(kind.encode()), n), [kind]) for kind in DRIFTS for n in range(draws)]
    source = Batches(replace(config, batch=min(STREAMS_PER_DRAW, config.validation_streams)), queries)
    scores = []
    for ((*_, draw), [kind]), drawn in zip(keys, source.load(keys), strict=True):
        batch = move_data_to_device(drawn, next(model.parameters()).device)
        for protocol, first in first_rows.items():
            part = batch.rows_from(first)
            pairs = torch.stack(loss_and_score(*predict_batch(model, part, queries)), 1).tolist()
            scores += [(protocol, kind, draw * STREAMS_PER_DRAW + n, *pair) for n, pair in enumerate(pairs)]
    return pd.DataFrame(
        scores, columns=["protocol", "drift", "stream", "loss", "r2" if model.regresses else "accuracy"]
    )


def summarise(scores: pd.DataFrame) -> dict[str, float]:
    metrics: dict[str, float] = {}
    score = scores.columns[-1]
    for protocol, streams in scores.groupby("protocol"):
        kinds = streams.groupby("drift")[["loss", score]].mean()
        metrics |= {f"{protocol}/{name}": float(value) for name, value in kinds.mean().items()}
        metrics |= {f"{protocol}/{score}_{kind}": float(value) for kind, value in kinds[score].items()}
    return metrics
