"""One row of each stream against its cache, as pure functions that any runtime can trace.

What a row leaves in the rings is packed into one vector, in the order of `ring_slices`.
"""

import math

import torch
from torch import Tensor

from tfmcache.models import scaling
from tfmcache.models.base import Model
from tfmcache.models.memory import Memory
from tfmcache.models.state import Layout, State, join


def ring_slices(layout: Layout) -> dict[str, slice]:
    """The rings that are kept as predicted come last, so that they make one stretch."""
    slices, start = {}, 0
    for name, field in sorted(layout.items(), key=lambda item: item[1].as_predicted):
        if field.is_ring and name != "raw":  # raw rows are float64, and the caller has them
            slices[name] = slice(start, start := start + math.prod(field.lead) * field.width)
    return slices


def predict(
    model: Model, layout: Layout, state: State, x: Tensor, gap: Tensor, recalled: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Logits (streams, classes) for x (streams, columns).

    A model that binds labels late also gives the row's entries under each label, so that learning it is a
    copy: (streams, classes + 1, width), the last for a class that the stream has no room for yet.
    """
    memory = Memory(state, model.mask, None if recalled is None else recalled[:, None])
    logits = model(scaling.scale(x[:, None], state), None, gap[:, None, None], memory)[:, 0]
    if not model.binds_labels_late:
        return (logits,)
    streams, classes = int(logits.shape[0]), 1 if model.regresses else int(logits.shape[1])
    each_label = torch.eye(classes + 1, classes, dtype=logits.dtype, device=x.device).expand(streams, -1, -1)
    return logits, join(*(memory.entries[name](each_label).to(logits.dtype) for name in ring_slices(layout)))


def encode(model: Model, layout: Layout, state: State, x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """The entries (streams, width) of rows with one-hot labels (streams, classes)."""
    memory, labels = Memory(state, model.mask), labels[:, None]
    model(scaling.scale(x[:, None], state), labels, torch.zeros_like(labels[..., :1]), memory)
    return (torch.cat([memory.entries[name](labels).flatten(1) for name in ring_slices(layout)], -1),)
