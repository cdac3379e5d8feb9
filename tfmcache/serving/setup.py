"""What all streams of one checkpoint, budget and device share, and the checks on what callers pass."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.limits import MAX_BUDGET, MAX_COLUMNS
from tfmcache.models.base import Model
from tfmcache.models.checkpoint import Checkpoint, Source, load_checkpoint
from tfmcache.models.state import Layout


class Shape(NamedTuple):
    """The padded size that a stream is served at."""

    columns: int
    classes: int


def check_count(name: str, value: Any, low: int, high: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"from {low} to {high:,}" if high < 2**62 else f"of at least {low}"
        raise InputError(f"{name} must be a whole number {bounds}, got {value!r}")
    return int(value)


def pick_device(name: str | None) -> torch.device:
    """A GPU if there is one, unless a device is named."""
    kind, _, index = str(name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} is not available: torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", int(index or 0))


def pad_columns(x: np.ndarray, columns: int) -> np.ndarray:
    """float64 (rows, columns), missing where x has no column."""
    padded = np.full((len(x), columns), np.nan)
    padded[:, : x.shape[1]] = x
    return padded


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    capacity: int  # rows in the cache
    device: torch.device

    @classmethod
    def load(cls, source: Source, budget: int | None, device: str | None) -> "Setup":
        chosen = pick_device(device)
        checkpoint = load_checkpoint(source, chosen)
        config = checkpoint.model.config
        if not checkpoint.model.cacheable:
            reason = (
                "is bidirectional" if config.mask == "bidirectional" else "pools rows in inducing vectors"
            )
            raise InputError(f"{checkpoint.name} {reason}, so it cannot be cached: it can only re-encode")
        capacity = config.window if budget is None else check_count("the budget", budget, 1)
        if config.mask == "sliding":
            capacity = min(capacity, config.window)
        return cls(checkpoint, check_count("the budget", capacity, 1, MAX_BUDGET), chosen)

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    def shape(self, columns: int, classes: int) -> Shape:
        return fit_shape(self.model, columns, classes)

    def layout(self, shape: Shape) -> Layout:
        return self.model.layout(*shape, self.capacity)


def fit_shape(model: Model, columns: int, classes: int) -> Shape:
    if columns > MAX_COLUMNS:
        raise InputError(f"{columns:,} columns are more than the limit of {MAX_COLUMNS:,}")
    if classes > model.max_classes:
        raise InputError(f"this {model.config.model} checkpoint holds at most {model.max_classes} classes")
    return Shape(model.column_slots(columns), model.class_slots(classes))
