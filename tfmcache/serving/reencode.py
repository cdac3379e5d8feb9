"""The way TFMs are usually served: the whole memory is encoded again for every call. Any mask will do."""

from typing import Self

import numpy as np
import torch
from torch.nn.functional import one_hot

from tfmcache.denormals import flush_denormals
from tfmcache.errors import InputError
from tfmcache.models import passes
from tfmcache.models.checkpoint import Source, load_checkpoint
from tfmcache.models.state import empty_state
from tfmcache.serving.setup import fit_shape, pad_columns, pick_device
from tfmcache.serving.stream import softmax


class InContextClassifier:
    """In scikit-learn's style: `fit` encodes rows in their order, and `predict_proba` asks what follows."""

    def __init__(self, checkpoint: Source = None, device: str | None = None) -> None:
        self.device = pick_device(device)
        self.model = load_checkpoint(checkpoint, self.device).model

    def fit(self, x: np.ndarray, y: np.ndarray) -> Self:
        if len(x) != len(y) or not len(y):
            raise InputError(f"expected as many labels as rows, and at least one; got {len(y)} and {len(x)}")
        self.classes_, codes = np.unique(y, return_inverse=True)
        self.shape = fit_shape(self.model, np.shape(x)[1], len(self.classes_))
        config = self.model.config
        capacity = min(len(y), config.window) if config.mask == "sliding" else len(y)
        self.state = empty_state(self.model.layout(*self.shape, capacity), 1, self.device)
        labels = one_hot(torch.from_numpy(codes)[None], self.shape.classes).float().to(self.device)
        with flush_denormals(), torch.inference_mode():
            passes.encode_context(self.model, self.state, self._rows(x), labels)
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        with flush_denormals(), torch.inference_mode():
            no_gap = torch.zeros(1, 1, 1, device=self.device)
            logits = [
                passes.query(self.model, self.state, part, no_gap)[0] for part in self._rows(x).split(256, 1)
            ]
        return softmax(torch.cat(logits, 1)[0, :, : len(self.classes_)].cpu().numpy())

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[self.predict_proba(x).argmax(1)]

    def _rows(self, x: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(pad_columns(np.asarray(x), self.shape.columns))[None].to(self.device)
