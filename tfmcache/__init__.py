"""Causal tabular foundation models for data streams, served from a ring-buffer cache."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tfmcache.classifier import StreamClassifier
    from tfmcache.serving.pool import StreamPool

__all__ = ["StreamClassifier", "StreamPool"]
_MODULES = {"StreamClassifier": "tfmcache.classifier", "StreamPool": "tfmcache.serving.pool"}


def __getattr__(name: str) -> Any:
    # On demand, so that training needs no River and `tfmcache --help` no torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'tfmcache' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
