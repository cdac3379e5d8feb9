"""The way TFMs are usually served: the whole memory is encoded again for every call. Any mask will do."""

from typing import Self

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.limits import MAX_BUDGET
from tfmcache.models import passes, scaling
from tfmcache.models.checkpoint import Source
from tfmcache.models.state import append_rows, empty_state
from tfmcache.serving.host import own_settings
from tfmcache.serving.setup import (
    check_numbers,
    fit_shape,
    open_checkpoint,
    pad_columns,
    pick_device,
    softmax,
)


class InContextClassifier:
    """In scikit-learn's style: `fit` encodes rows in their order, and `predict_proba` asks what follows.

    By default it passes through every refresh as the cache did, and so gives the cache's answers. `skim` is
    the cheapest sound way: it scales all rows alike, encodes each once, predicts none and refreshes once.
    """

    def __init__(self, checkpoint: Source = None, device: str | None = None, skim: bool = False) -> None:
        self.device, self.skim = pick_device(device), skim
        self.model = open_checkpoint(checkpoint, self.device).model
        if self.model.regresses:
            raise InputError(f"{checkpoint} is for regression, and only classifiers can re-encode")

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        x = check_numbers(x, 2)
        if np.shape(y) != (len(x),) or not len(x):
            raise InputError(
                f"expected one label for each of one or more rows, got {np.shape(y)} for {x.shape}"
            )
        self.classes_, codes = np.unique(y, return_inverse=True)
        self.columns, self.shape = x.shape[1], fit_shape(self.model, x.shape[1], len(self.classes_))
        layout = self.model.kept_layout(
            *self.shape, self.model.ring_rows(len(y)), self.model.has_memory(len(y))
        )
        self.memory, recalled = self.model.long_memory(min(len(y), MAX_BUDGET)), None
        with own_settings(self.device, one_thread=False):
            if self.model.recalls:
                self.memory, answers, _ = self.memory.advance(x, None, codes, self.shape.classes)
                recalled = torch.from_numpy(answers)[None].to(self.device)
            self.state = empty_state(layout, 1, self.device)
            labels = self.model.labels(torch.from_numpy(codes)[None], self.shape.classes).to(self.device)
            if self.skim and self.model.cacheable:  # any other model takes its context in one pass anyway
                self._skim(self._rows(x), labels, recalled)
            else:
                passes.encode_context(self.model, self.state, self._rows(x), labels, recalled)
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        if (x := check_numbers(x, 2)).shape[1] != self.columns:
            raise InputError(f"expected the {self.columns} columns that were fitted, got {x.shape[1]}")
        with own_settings(self.device, one_thread=False):
            no_gap = torch.zeros(1, 1, 1, device=self.device)
            recalled = torch.from_numpy(self.memory.recall(self.memory.read(x, None), self.shape.classes))
            parts = zip(
                self._rows(x).split(256, 1), recalled[None].to(self.device).split(256, 1), strict=True
            )
            logits = [passes.query(self.model, self.state, rows, no_gap, own)[0] for rows, own in parts]
        return softmax(torch.cat(logits, 1)[0, :, : len(self.classes_)].cpu().numpy())

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(x).argmax(1)]

    def _skim(self, x: torch.Tensor, labels: torch.Tensor, recalled: torch.Tensor | None) -> None:
        state = self.state
        state["raw"] = append_rows(state["raw"], x, 0)
        state |= scaling.refresh(state | {"written": state["written"] + x.shape[1]})
        passes.skim(self.model, state, scaling.scale(x, state), labels, recalled)

    def _rows(self, x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(pad_columns(x, self.shape.columns))[None].to(self.device)
