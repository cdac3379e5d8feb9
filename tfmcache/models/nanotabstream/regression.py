"""Regressions as layers: a few unrolled, preconditioned steps, which several fits take together.

Labels are (streams, classes, rows), weights (streams, fits, rows) and answers (streams, fits, classes, rows).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.products import product

MAX_LOGIT_CHANGE = 3.0  # root mean square per step: Newton steps overshoot while probabilities are small
CURVATURE = 0.1  # a typical p(1 - p), so that one preconditioner serves every class and step
RIDGE_PENALTY = 0.2  # of the softmax's, since a number tells more than a class


class Design:
    """Each fit's features (streams, width, rows), which start with a row of ones, and their penalties.

    The fits' coefficients lie side by side, (streams, classes, widths), so that one operation steps them all.
    """

    def __init__(self, features: Sequence[Tensor], penalty: Tensor) -> None:
        self.features, self.penalty = features, penalty[:, None]
        self.widths = [own.shape[1] for own in features]
        self.members = torch.block_diag(*map(penalty.new_ones, self.widths))  # (fits, widths)

    def answers(self, coefficients: Tensor) -> Tensor:
        return torch.stack(list(map(torch.bmm, coefficients.split(self.widths, 2), self.features)), 1)

    def descent(self, errors: Tensor, coefficients: Tensor, inverses: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The steepest direction, and the preconditioned one."""
        slopes = map(torch.bmm, errors.unbind(1), (own.mT for own in self.features))
        steepest = torch.cat(list(slopes), 2) - self.penalty * coefficients
        return steepest, torch.cat(list(map(torch.bmm, steepest.split(self.widths, 2), inverses)), 2)

    @torch.no_grad()
    def inverses(self, weights: Tensor, jitter: float) -> list[Tensor]:
        """The relative jitter keeps a matrix positive definite in float32 when columns are copies."""
        found = []
        for own, weight, penalty in zip(
            self.features, weights.split(1, 1), self.penalty[:, 0].split(self.widths, 1), strict=True
        ):
            hessian = product(own * weight, own.mT)
            hessian.diagonal(dim1=1, dim2=2).add_(penalty).mul_(1 + jitter)
            found.append(torch.cholesky_inverse(torch.linalg.cholesky_ex(hessian).L))
        return found

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        """(streams, fits)."""
        return (first * second).sum(1) @ self.members.T

    def scaled(self, coefficients: Tensor, factors: Tensor) -> Tensor:
        return coefficients * (factors @ self.members)[:, None]


def fit_ridge(design: Design, labels: Tensor, weights: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """As `fit_softmax`, for the squared error. Newton's later steps take out the jitter and the rounding."""
    design = Design(design.features, design.penalty[:, 0] * RIDGE_PENALTY)
    inverses, answers = design.inverses(weights, 1e-4), labels.new_zeros(())
    coefficients = labels.new_zeros(*labels.shape[:2], sum(design.widths))
    for _ in range(steps):
        errors = (labels[:, None] - answers) * weights[:, :, None]
        coefficients = coefficients + design.descent(errors, coefficients, inverses)[1]
        answers = design.answers(coefficients)
    return coefficients, answers


def _class_counts(labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted counts and smoothed shares (streams, fits, classes, 1). A class with no row has neither."""
    counts = weights @ labels.mT
    smoothed = (counts + 1) * labels.amax(-1)[:, None]
    return counts[..., None], (smoothed / smoothed.sum(-1, keepdim=True))[..., None]


def fit_softmax(
    design: Design, labels: Tensor, weights: Tensor, strides: Tensor, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Coefficients that lower the weighted, penalised log-loss, and their answers.

    It takes a step of conjugate gradients for each of the strides (steps, fits), which scale it. With `noise`
    (streams, fits), the odds that a label was drawn at random, a row counts by the chance that its was not.
    """
    inverses = design.inverses(CURVATURE * weights, 1e-3)
    counts, shares = _class_counts(labels, weights)
    is_absent = shares == 0
    intercepts = ((counts + 1) / (counts.sum(2, True) + 1)).log() * ~is_absent
    labels, weights = labels[:, None], weights[:, :, None]
    coefficients = intercepts[..., 0].mT @ (design.members.cumsum(1) == 1).float().mul(design.members)
    logits = intercepts + is_absent * UNSEEN_LOGIT
    chance = None if noise is None else noise[..., None, None] * (shares * labels).sum(2, True) + 1e-9
    direction = previous = torch.zeros_like(coefficients)
    previous_slope, counted = weights.new_tensor(torch.inf), weights
    for stride in strides:
        probabilities = logits.softmax(2)
        if chance is not None:
            hits = (probabilities * labels).sum(2, True)
            counted = weights * (hits / (hits + chance))
        descent, preconditioned = design.descent((labels - probabilities) * counted, coefficients, inverses)
        with torch.no_grad():
            momentum = (design.dot(preconditioned, descent - previous) / previous_slope).clamp(0, 1)
            previous, previous_slope = descent, design.dot(preconditioned, descent) + 1e-3
        direction = preconditioned + design.scaled(direction, momentum)
        change = design.answers(direction)
        with torch.no_grad():
            centred = (change - (probabilities * change).sum(2, True)).square() * counted
            curvature = (centred * probabilities).sum((2, 3)) + design.dot(
                design.penalty * direction, direction
            )
            mean_square = ((centred * labels).sum((2, 3)) + 1e-9) / (counted.sum((2, 3)) + 1e-6)
            length = (design.dot(descent, direction) / (curvature + 1e-6)).relu()
            length = length.minimum(MAX_LOGIT_CHANGE * mean_square.rsqrt())
        length = length * stride
        coefficients = coefficients + design.scaled(direction, length)
        logits = torch.addcmul(logits, change, length[..., None, None])
    return coefficients, logits.softmax(2)


def calibration(answers: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A scale and a floor (streams, fits, classes, 1) that blend the answers with the classes' shares.

    A fit that discounts random labels draws a sharp border, and leaves those labels out of its answers.
    """
    _, shares = _class_counts(labels, weights)
    claimed = (answers - shares) * weights[:, :, None]
    met, made = ((claimed * (part - shares)).sum((2, 3), True) + 1e-3 for part in (labels[:, None], answers))
    kept = (met / made).clamp(0, 1)
    return kept * shares.sign(), (1 - kept) * shares
