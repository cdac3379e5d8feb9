"""One row of each stream against its cache, as pure functions that any runtime can trace.

What a row leaves in the rings is packed into one vector, in the order of `ring_slices`.
"""

import math

import torch
from torch import Tensor

from tfmcache.models import passes, scaling
from tfmcache.models.base import Model
from tfmcache.models.memory import Memory, join
from tfmcache.models.state import Layout, State


def ring_slices(layout: Layout) -> dict[str, slice]:
    slices, start = {}, 0
    for name, field in layout.items():
        if field.is_ring and name != "raw":  # raw rows are float64, and the caller has them
            slices[name] = slice(start, start := start + math.prod(field.lead) * field.width)
    return slices


def predict(model: Model, layout: Layout, state: State, x: Tensor, gap: Tensor) -> tuple[Tensor, ...]:
    """Logits (streams, classes) for x (streams, columns).

    A model that binds labels late also gives the row's entries under each label, (streams, classes, width),
    so that learning it is a copy.
    """
    logits, memory = passes.query(model, state, x[:, None], gap[:, None, None])
    if not model.binds_labels_late:
        return (logits[:, 0],)
    each_label = torch.eye(int(logits.shape[-1]), device=x.device).expand(int(x.shape[0]), -1, -1)
    return logits[:, 0], join(*(memory.entries[name](each_label) for name in ring_slices(layout)))


def encode(model: Model, layout: Layout, state: State, x: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """The entries (streams, width) of rows with one-hot labels (streams, classes)."""
    memory, labels = Memory(state), labels[:, None]
    model(scaling.scale(x[:, None], state), labels, torch.zeros_like(labels[..., :1]), memory)
    return (torch.cat([memory.entries[name](labels).flatten(1) for name in ring_slices(layout)], -1),)
