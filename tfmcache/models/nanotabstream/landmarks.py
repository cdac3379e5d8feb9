"""The kernel fit's inputs: a row's closeness to a few stored rows, each with a metric of its own.

As in the votes, a dot product with a row's level, its square and its bins is a weighted distance.
"""

import torch
from torch import Tensor, nn

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.nanotabstream.layers import Axis, Dense, Named, mlp
from tfmcache.models.nanotabstream.rows import TRAITS, soft_bins
from tfmcache.models.products import product
from tfmcache.models.state import Field, table

OLDEST = 1024  # of the landmarks' ages, which are closer together among the newest rows
START = {"level": 0.3, "same_bin": -1.0, "like_bin": 0.5, "penalty": -2.3}  # as logarithms
TERMS = ["level", "same_bin", "like_bin"]
LOG_RANGE = (-8, 4)


def field(config: NanoTabStreamConfig, columns: int) -> Field:
    top_bins = min(config.top_columns, columns) * config.bins
    return table(
        config.landmarks, {"one": 1, "level": columns, "level_squares": columns, "top_bins": top_bins}
    )


def closeness(rows: Named, field: Field, landmarks: Tensor) -> Tensor:
    """(streams, rows, landmarks), from 0 to 1."""
    return (field.join(rows) @ landmarks.transpose(1, 2)).exp()


class Landmarks(nn.Module):
    def __init__(self, config: NanoTabStreamConfig) -> None:
        super().__init__()
        self.config, width = config, config.cell_width
        self.own = nn.Parameter(torch.randn(config.landmarks, 1, width) * 0.3)  # so that their metrics differ
        self.focus = nn.Parameter(
            torch.tensor([0.5, 1.0, 1.5, 2.5]).repeat(config.landmarks)[: config.landmarks]
        )
        self.embed_gain = Dense(2, width)
        self.per_column = Dense({"cell": width, "gain": 1}, TERMS)
        inputs: dict[str, Axis] = {"cells": width, "context": config.context_width}
        self.per_landmark = mlp(inputs | {"traits": TRAITS * config.probe}, width, list(START), gain=0.1)
        with torch.no_grad():
            self.per_column.weight.mul_(0.1)[:, -1] = 0.4
            self.per_landmark.get_parameter("2.bias").copy_(torch.tensor(list(START.values())))

    def forward(
        self, history: Named, found: Named, tokens: Tensor, context: Tensor, field: Field
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Their table, the closeness of the ring's rows, and their penalties (streams, landmarks).

        `found` is the columns' evidence, and tokens is (streams, columns, bins, cell_width).
        """
        ages, top, count = history["ages"], found["top"], self.config.landmarks
        held, index = (ages > 0).sum(1, keepdim=True), torch.arange(count, device=ages.device)
        ranks = index + (held.clamp_max(OLDEST) - count).clamp_min(0) * index * index // count**2
        numbered = torch.arange(ages.shape[1], device=ages.device).expand_as(ages)
        by_age = ranks.new_zeros(len(ages), ages.shape[1] + 1).scatter(1, ages.long(), numbered)
        slots = by_age.gather(1, (ranks + 1).minimum(held))
        stream = torch.arange(len(ages), device=ages.device)[:, None]
        parts = "level", "position", "present", "top_bins", "traits"
        own: Named = {name: history[name][stream, slots] for name in parts if name in history}

        # A token for each of a landmark's cells, (streams, landmarks, columns, cell_width).
        present, bins = own["present"][..., None], own["top_bins"].unflatten(2, (-1, self.config.bins))
        middles = torch.arange(self.config.bins, device=ages.device).float()
        every_bin = soft_bins(own["position"][..., None], present, middles)
        cells = (every_bin.transpose(1, 2) @ tokens).transpose(1, 2)
        gains = present.new_zeros(*present.shape[:3], 2)
        if "conditional_gain" in found:
            gains = (
                (bins.flatten(2) @ found["conditional_gain"].flatten(3).flatten(1, 2))
                .unflatten(2, (2, -1))
                .mT
            )
        gains = (gains + 1e-3).log() / 2 + 2
        cells = (cells + self.embed_gain(gains) + self.own).relu() * present

        inputs = {
            "cells": cells.sum(2) / present.sum(2).clamp_min(1),
            "context": context.expand(-1, count, -1),
        }
        sizes, penalty = self.per_landmark(own | inputs).clamp(*LOG_RANGE).exp().split([len(TERMS), 1], -1)
        logits = self.per_column({"cell": cells, "gain": gains[..., :1] * 2})
        logits = logits + self.focus[:, None, None] * found["relevance"][:, None] + (present - 1) * 1e4
        level, same, like = (logits.softmax(2) * present * sizes[:, :, None]).unbind(-1)

        same, like = (weight.take_along_dim(top[:, None], 2)[..., None] for weight in (same, like))
        contrast = (
            bins.transpose(1, 2) @ found["contrast"].take_along_dim(top[..., None, None], 1)
        ).transpose(1, 2)
        offset = (level * (own["level"].square() + 1)).sum(-1, keepdim=True) + same.sum(2)
        terms = {"one": -offset, "level": 2 * level * own["level"], "level_squares": -level}
        landmarks = field.join(terms | {"top_bins": (same * bins - like * contrast).flatten(2)})
        rows = history | {"one": torch.ones_like(ages)[..., None]}
        by_row = torch.cat([rows[name].mT for name in field.widths], 1)  # as the fit takes them
        return landmarks, product(landmarks, by_row).exp().mT, penalty[..., 0]
