"""The optimisers. Schedule-free AdamW needs no horizon; the other two decay with the run's progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.optim import Optimizer

from tfmcache.training.config import TrainConfig


class MuonWithAdamW(Optimizer):
    """torch's Muon for the matrices and AdamW for the rest, as the one optimiser that Lightning steps."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, weight_decay: float) -> None:
        matrices = [p for p in parameters if p.ndim == 2 and min(p.shape) >= 8]
        rest = [p for p in parameters if not any(p is matrix for matrix in matrices)]
        self.parts = [
            torch.optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, lr, betas=(0.9, 0.99), weight_decay=0),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        # Loading a state replaces the groups and the state, so the parts are pointed at them each time.
        for part, group in zip(self.parts, self.param_groups, strict=True):
            part.param_groups, part.state = [group], self.state
            part.step()
        return loss


def build_optimizer(config: TrainConfig, model: nn.Module) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if config.optimizer == "muon":
        return MuonWithAdamW(parameters, config.lr, config.weight_decay)
    groups: list[Any] = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, config.lr, betas=(0.9, 0.99))
    return AdamWScheduleFree(groups, config.lr, betas=(0.9, 0.99), warmup_steps=config.warmup_steps)


def prepare_step(optimizer: Optimizer, config: TrainConfig, step: int, progress: float) -> None:
    if isinstance(optimizer, AdamWScheduleFree):
        optimizer.train()
        return
    warmup = min(1, (step + 1) / max(config.warmup_steps, 1))
    for group in optimizer.param_groups:
        group["lr"] = config.lr * warmup * min(1, max(1 - progress, 0) / 0.7 + 0.01)


@contextmanager
def averaged_weights(optimizer: Optimizer) -> Iterator[None]:
    """Inside, the model holds the weights to validate and ship."""
    if not isinstance(optimizer, AdamWScheduleFree):
        yield
        return
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
