"""Training sequences for a model with a long memory: stretches of long streams, with what it recalls there.

The memory has no pretrained weights, so its answers are computed while a batch is drawn. It costs more than
the network, so one long stream gives several of a batch's sequences.
"""

import numpy as np
import torch
from torch import Tensor

from tfmcache.models.base import Model
from tfmcache.models.schedule import REFRESH_PERIOD

ROWS_PER_SEQUENCE = 1000  # that the memory learns, on average


def recall(model: Model, budget: int, x: Tensor, y: Tensor, classes: int, gap: int = 0) -> Tensor:
    """(streams, rows, 1 or 2, width): for each row as it is learned and, with a gap, as it was asked."""
    answers = []
    for rows, labels in zip(x.cpu().numpy(), y.cpu().numpy(), strict=True):
        queries = (rows, None, (np.arange(len(rows)) - gap).clip(0)) if gap else None
        _, learned, asked = model.long_memory(budget).advance(
            rows, None, labels, model.class_slots(classes), queries
        )
        answers.append(np.stack([learned, asked], 1) if gap else learned[:, None])
    return torch.from_numpy(np.stack(answers)).to(x.device)


def plan_stretches(sequences: int, rows: int, length: int) -> tuple[int, list[int]]:
    """How many streams of this length to draw, and where in each a sequence of `rows` starts."""
    streams = int(np.clip(round(sequences * ROWS_PER_SEQUENCE / length), 1, sequences))
    places = (length - rows) // REFRESH_PERIOD + 1
    each = min(sequences // streams, -(-places // 2))
    # Evenly spaced back from the end, and on refreshes, which the memory and the network then share.
    return streams, [(places - 1 - n * places // each) * REFRESH_PERIOD for n in range(each)]
