"""Regressions as layers: a few unrolled, preconditioned steps."""

import torch
from torch import Tensor

from tfmcache.models.base import UNSEEN_LOGIT

MAX_LOGIT_CHANGE = 3.0  # root mean square per step: Newton steps overshoot while probabilities are small
CURVATURE = 0.1  # a typical p(1 - p), so that one preconditioner serves every class and step
RIDGE_PENALTY = 0.2  # of the softmax's, since a number tells more than a class


def _preconditioner(features: Tensor, weights: Tensor, penalty: Tensor, jitter: float) -> Tensor:
    """The relative jitter keeps the matrix positive definite in float32 when columns are copies."""
    with torch.no_grad():
        hessian = (features * weights) @ features.mT + penalty[:, 0].diag_embed()
        hessian.diagonal(dim1=1, dim2=2).mul_(1 + jitter)
        return torch.cholesky_inverse(torch.linalg.cholesky_ex(hessian).L)


def fit_ridge(
    features: Tensor, labels: Tensor, weights: Tensor, penalty: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """As `fit_softmax`, for the squared error. Newton's later steps take out the jitter and the rounding."""
    penalty = penalty * RIDGE_PENALTY
    preconditioner = _preconditioner(features, weights, penalty, 1e-4)
    coefficients, answers = labels.new_zeros(*labels.shape[:2], features.shape[1]), torch.zeros_like(labels)
    for _ in range(steps):
        descent = ((labels - answers) * weights) @ features.mT - penalty * coefficients
        coefficients = coefficients + descent @ preconditioner
        answers = coefficients @ features
    return coefficients, answers


def fit_softmax(
    features: Tensor, labels: Tensor, weights: Tensor, penalty: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """Coefficients (streams, classes, width) that lower the weighted, penalised log-loss, and their answers.

    features is (streams, width, rows) and starts with a row of ones; labels is (streams, classes, rows);
    weights is (streams, 1, rows) and penalty (streams, 1, width). Gradients flow to the last two.
    """
    counts = (labels * weights).sum(-1, keepdim=True)
    absent = (labels.sum(-1, keepdim=True) == 0) * UNSEEN_LOGIT
    preconditioner = _preconditioner(features, CURVATURE * weights, penalty, 1e-3)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).sum((1, 2), keepdim=True)

    intercept = ((counts + 1) / (counts.sum(1, keepdim=True) + 1)).log() * (absent == 0)
    coefficients = torch.nn.functional.pad(intercept, (0, features.shape[1] - 1))
    logits = (intercept + absent).expand_as(labels)
    total_weight = counts.sum(1, keepdim=True) + 1e-6
    direction = previous = torch.zeros_like(coefficients)
    previous_slope = torch.full_like(total_weight, torch.inf)
    for _ in range(steps):  # of conjugate gradients
        probabilities = logits.softmax(1)
        descent = ((labels - probabilities) * weights) @ features.mT - penalty * coefficients
        preconditioned = descent @ preconditioner
        with torch.no_grad():
            momentum = (dot(preconditioned, descent - previous) / previous_slope).clamp(0, 1)
            previous, previous_slope = descent, dot(preconditioned, descent) + 1e-3
        direction = preconditioned + momentum * direction
        change = direction @ features
        with torch.no_grad():
            centred = (change - (probabilities * change).sum(1, keepdim=True)).square() * weights
            curvature = dot(centred, probabilities) + dot(penalty * direction, direction)
            limit = MAX_LOGIT_CHANGE * (total_weight / (dot(centred, labels) + 1e-9)).sqrt()
            length = (dot(descent, direction) / (curvature + 1e-6)).relu().minimum(limit)
        coefficients, logits = coefficients + length * direction, logits + length * change
    return coefficients, logits.softmax(1)
