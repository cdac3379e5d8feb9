"""Causal tabular foundation models for data streams, served from a ring-buffer cache."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmcache.classifier import StreamClassifier
    from tfmcache.regressor import StreamRegressor
    from tfmcache.serving.pool import StreamPool

# ONNX Runtime uploads telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = ["StreamClassifier", "StreamPool", "StreamRegressor"]
_MODULES = {"StreamClassifier": "classifier", "StreamPool": "serving.pool", "StreamRegressor": "regressor"}


def __getattr__(name: str) -> Any:
    # On demand, so that training needs no River and `tfmcache --help` no torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'tfmcache' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"tfmcache.{_MODULES[name]}"), name)
    except AttributeError as error:  # Python would take it for a missing name, and drop the cause
        raise ImportError(f"cannot import {name}: {error}") from error
