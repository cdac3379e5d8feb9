"""A whole stream in memory: its raw values, and the numbers that the encoder makes of them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tfmcache.streams.files import joined
from tfmcache.streams.values import RowEncoder


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows in arrival order. Classes are numbered in the order of their first appearance."""

    name: str
    x: np.ndarray  # (rows, columns) float64
    y: np.ndarray  # (rows,) int64
    nominal: dict[int, int] = field(default_factory=dict)  # column -> its number of values
    drifts: tuple[int, ...] = ()  # the first row of each new concept, where that is known
    raw: pd.DataFrame | None = None  # the values that x was encoded from
    arrivals: np.ndarray | None = None  # (rows,) the row just before which each label comes, if not the next
    tokens: list[list[int]] | None = None  # each row's categories and words

    @classmethod
    def encode(cls, name: str, raw: pd.DataFrame, labels: Any) -> "Stream":
        """The one way from raw values to the model's rows. Only earlier rows decide a row's codes."""
        encoder, columns = RowEncoder(), {key: raw[key].to_numpy() for key in raw}
        x = joined(encoder.learn_columns(columns, np.ones(len(raw), bool)))
        y = pd.factorize(np.asarray(labels))[0]
        return cls(name, x, y, raw=raw, tokens=encoder.column_tokens(columns, len(raw)))

    def rows(self) -> Iterator[tuple[dict[Any, Any], int]]:
        """Raw values by name, with the label, as River's datasets give them."""
        raw = pd.DataFrame(self.x).add_prefix("x") if self.raw is None else self.raw
        return zip(raw.to_dict("records"), self.y.tolist(), strict=True)

    @cached_property
    def digest(self) -> str:
        raw = None if self.raw is None else pd.util.hash_pandas_object(self.raw, index=False).to_numpy()
        arrays = [part.tobytes() for part in (self.x, self.y, raw, self.arrivals) if part is not None]
        return hashlib.sha256(b"".join(arrays) + repr(self.nominal).encode()).hexdigest()

    def shuffled(self, block: int, seed: int) -> "Stream":
        """Permute the rows inside each block, which removes short-range order and keeps drift."""
        rows = len(self.y)
        order = np.lexsort((np.random.default_rng(seed).random(rows), np.arange(rows) // block))
        raw = None if self.raw is None else self.raw.iloc[order]
        tokens = self.tokens and [self.tokens[row] for row in order]
        return replace(self, x=self.x[order], y=pd.factorize(self.y[order])[0], raw=raw, tokens=tokens)
