"""Attention weights underflow all the time, and many processors are very slow on denormal numbers."""

import sys

import torch


class flush_denormals:
    """Inside, this thread rounds denormals to zero."""

    def __enter__(self) -> None:
        self.was_flushing = sys.float_info.min / 2 == 0
        torch.set_flush_denormal(True)

    def __exit__(self, *_: object) -> None:
        torch.set_flush_denormal(self.was_flushing)
