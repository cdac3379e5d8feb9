"""Keeps the host program's settings away from a stream, and tunes what the process shares."""

import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from tfmcache.models.denormals import flush_denormals

# Tracing, capturing and the settings below are global to the process: one thread does them at a time.
exclusive = threading.RLock()
_overridden = False

_GLOBAL_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], None], Any]] = [
    (torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
]


def _foreign_settings() -> Iterator[tuple[Callable[[Any], None], Any, Any]]:
    for read, write, ours in _GLOBAL_SETTINGS:
        with suppress(RuntimeError):  # torch names no precision once it is set for single backends
            if (theirs := read()) != ours:
                yield write, ours, theirs


@contextmanager
def own_settings(device: torch.device, one_thread: bool = True) -> Iterator[None]:
    """Inside, torch infers in plain float32 and NumPy lets numbers underflow.

    On operations this small more threads gain little, and on a busy machine they spin waiting for each other.
    """
    global _overridden
    _reuse_freed_memory()
    with ExitStack() as stack:
        if one_thread and (threads := torch.get_num_threads()) > 1:  # each calling thread has its own count
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        if any(_foreign_settings()) or _overridden:
            stack.enter_context(exclusive)
            stack.callback(globals().update, _overridden=_overridden)
            _overridden = True
            for write, ours, theirs in _foreign_settings():
                stack.callback(write, theirs)
                write(ours)
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        with flush_denormals(), torch.inference_mode(), np.errstate(all="ignore"):
            yield


@cache
def _reuse_freed_memory() -> None:
    """Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages.

    Those faults took up to a third of a chunk's time.
    """
    np.empty(30 << 20, np.uint8)


def untouched_like(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """An empty tensor with another first axis. A CPU's takes memory as it is written, and gives it all back.

    From the heap, a growing pool left a fifth of its size behind in freed blocks.
    """
    if not tensor.is_cpu or not tensor.numel():
        return tensor.new_empty(length, *tensor.shape[1:])
    pages = mmap.mmap(
        -1, length * tensor[0].nbytes, access=mmap.ACCESS_COPY
    )  # not shared with a forked child
    return torch.frombuffer(pages, dtype=tensor.dtype).view(length, *tensor.shape[1:])


def _after_fork() -> None:
    """A child has none of its parent's threads: OpenMP would wait for them, and one may hold the lock."""
    global exclusive
    exclusive = threading.RLock()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork)
