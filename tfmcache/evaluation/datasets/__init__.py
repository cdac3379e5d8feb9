"""Whole streams in memory, by name."""

from tfmcache.evaluation.datasets.named import load_stream
from tfmcache.evaluation.datasets.stream import Stream

__all__ = ["Stream", "load_stream"]
