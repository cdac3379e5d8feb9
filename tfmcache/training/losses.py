"""The loss and the score of each stream of a batch."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.targets import LEVELS
from tfmcache.training.batches import Batch

LEAST_ERROR = 0.1  # of the target's spread: gains below it hardly move R²
LARGEST_ERROR = 4  # of the target's spread, beyond which the squared error grows no steeper
QUANTILE_WEIGHT = 0.5


def rarity_weights(batch: Batch) -> Tensor:
    """A stream's loss shrinks with the entropy of its labels, which would leave rare classes untrained."""
    if not batch.classes:
        return batch.x.new_ones(len(batch.x), dtype=torch.float32)
    shares = one_hot(batch.y, batch.classes).float().mean(1)
    return 0.5 / (torch.special.entr(shares).sum(1) + 0.02)


def loss_and_score(answers: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The score is the accuracy, or R². An unseen class is an error, but gives no loss to learn from."""
    if y.is_floating_point():
        return _of_numbers(answers, y)
    answerable = answers.gather(-1, y[..., None])[..., 0] > UNSEEN_LOGIT / 2
    losses = cross_entropy(answers.flatten(0, 1), y.flatten(), reduction="none").view_as(y)
    return (losses * answerable).mean(1), ((answers.argmax(-1) == y) & answerable).float().mean(1)


def _of_numbers(answers: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Logarithms of the squared error and of the quantiles' pinball loss, so any scale counts alike."""
    low, high = y.quantile(y.new_tensor([0.01, 0.99]), 1, keepdim=True)
    usual = y.clamp(2 * low - high, 2 * high - low)
    spread = usual.std(1, keepdim=True) + 1e-9 * usual.abs().mean(1, keepdim=True) + 1e-30
    errors = ((y[..., None] - answers) / spread[..., None]).float().clamp(-1e4, 1e4) * (usual == y)[..., None]
    capped = errors[..., 0].clamp(-LARGEST_ERROR, LARGEST_ERROR)
    squared = (capped * (2 * errors[..., 0] - capped)).mean(1)
    pinball = (errors[..., 1:] * (errors.new_tensor(LEVELS) - (errors[..., 1:] < 0).float())).mean((1, 2))
    loss = (squared + LEAST_ERROR**2).log() / 2 + QUANTILE_WEIGHT * (pinball + LEAST_ERROR / 5).log()
    return loss, (1 - squared).clamp_min(0)
