"""Small pieces that the stages of nanoTabStream share."""

from torch import Tensor, nn

BINS = 8  # of a column's ranks


def mlp(inputs: int, hidden: int, outputs: int, gain: float = 1.0) -> nn.Sequential:
    """With a small gain, the untrained network leaves its stage's built-in behaviour alone."""
    last = nn.Linear(hidden, outputs)
    nn.init.normal_(last.weight, std=gain / hidden**0.5)
    nn.init.zeros_(last.bias)
    first = nn.Linear(inputs, hidden)
    nn.init.normal_(first.weight, std=inputs**-0.5)
    return nn.Sequential(first, nn.SiLU(), last)


def signed_log(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()
