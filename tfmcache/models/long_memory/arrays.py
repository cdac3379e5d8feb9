"""The few NumPy helpers that the parts of the long memory share."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from tfmcache.models.denormals import flush_denormals


@cache
def _blas(process: int) -> tuple[AbstractContextManager[bool], ThreadpoolController]:
    """Its thread count is global, so one thread changes it at a time. A forked child gets a fresh lock."""
    # Reentrant, since an interrupt can leave it held while the row is learned again.
    return threading.RLock(), ThreadpoolController().select(user_api="blas")


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Inside, NumPy rounds alike whatever the host program has set."""
    lock, blas = _blas(os.getpid())
    with lock, blas.limit(limits=1), flush_denormals(), np.errstate(all="ignore"):
        yield


def softmax(logits: np.ndarray) -> np.ndarray:
    if logits.size < 64:
        weights = np.exp(logits - np.maximum.reduce(logits, -1, keepdims=True))
    else:  # NumPy finds a maximum many times faster along the first axis than along a short last one
        weights = np.exp(logits - np.maximum.reduce(logits.T.copy()).T[..., None])
    return weights / np.add.reduce(weights, -1, keepdims=True)


def grown(array: np.ndarray, size: int, axis: int = -1, fill: float = 0) -> np.ndarray:
    """The array with at least `size` entries along an axis."""
    if array.shape[axis] >= size:
        return array
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([array, np.full(shape, fill, array.dtype)], axis)


def empty(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.zeros(shape, dtype)
