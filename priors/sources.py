"""The two causal directions: features decide the label, or the label decides the features."""

from typing import NamedTuple

import torch
from torch import Tensor, rand, randn

from priors.columns import discretise
from priors.draws import (
    blend,
    coin,
    column_relevance,
    feature_noise,
    gumbel,
    log_uniform,
    smooth_noise,
    standardise,
    take_rows,
)
from priors.drift import CONCEPTS
from priors.rules import RULES, random_network


class Plan(NamedTuple):
    """What was decided about each stream before its rows are drawn."""

    concepts: Tensor  # (streams, rows, CONCEPTS)
    moves: Tensor  # (streams, 1, 1)
    temporal: Tensor  # (streams, 1, 1): rows depend on their neighbours in time
    classes: Tensor  # (streams, 1)
    rarity: Tensor  # (streams, 1, class slots): added log odds


def _correlated_features(plan: Plan, columns: int) -> Tensor:
    streams, rows, _ = plan.concepts.shape
    latent = feature_noise(streams, rows, 6, plan.temporal) * log_uniform(0.1, 1, streams, 1, 6) ** 2
    cluster = (rand(streams, rows) * log_uniform(2, 16, streams, 1)).long()
    latent = latent + take_rows(randn(streams, 16, 6), cluster) * coin(0.25, streams, 1, 1)
    latent = standardise(latent @ randn(streams, 6, 6)) / 6**0.5
    curved, flat = random_network(latent, columns), latent @ randn(streams, 6, columns)
    shared = standardise(torch.where(coin(0.5, streams, 1, 1), curved, flat))
    strength = log_uniform(0.3, 10, streams, 1, 1) * log_uniform(0.3, 3, streams, 1, columns)
    own = feature_noise(streams, rows, columns, plan.temporal)
    return own + shared * strength * coin(0.55, streams, 1, 1)


def _relative_to_the_past(x: Tensor, temporal: Tensor) -> Tensor:
    """In some temporal streams the rule sees a change or a deviation from a moving average, not a level."""
    streams, rows, _ = x.shape
    row = torch.arange(rows)
    lagged = take_rows(x, (row - log_uniform(1, 3, streams, 1).long()).clamp_min(0))
    total, span = x.cumsum(1), log_uniform(3, 100, streams, 1).long()
    average = (total - take_rows(total, (row - span).clamp_min(0))) / span[..., None]
    strength = (rand(streams, 1, 1) * 2).clamp_max(1) * (temporal & coin(0.45, streams, 1, 1))
    return standardise(x - torch.where(coin(0.35, streams, 1, 1), lagged, average) * strength)


def features_cause_scores(plan: Plan, columns: int, rule: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features, a noisy score for each class, which columns are nominal, and the size of the noise."""
    streams, rows, _ = plan.concepts.shape
    outputs = int(plan.classes.max())
    x, nominal = discretise(_correlated_features(plan, columns))
    causes = _relative_to_the_past(standardise(x), plan.temporal)
    blur = log_uniform(0.02, 0.3, streams, 1, 1) * coin(0.3, streams, 1, 1) * ~nominal
    causes = causes + randn(streams, rows, columns) * blur

    per_concept = standardise(RULES[rule](causes.repeat_interleave(CONCEPTS, 0), outputs))
    per_concept = per_concept.unflatten(0, (streams, CONCEPTS))
    severity = torch.where(coin(0.6, streams, 1, 1), 1.0, rand(streams, 1, 1))
    drifted = (per_concept * plan.concepts.mT[..., None]).sum(1)
    score = standardise(per_concept[:, 0].lerp(drifted, severity))
    noise = log_uniform(0.03, 1.2, streams, 1, 1) * coin(0.6, streams, 1, 1)
    hidden_cause = smooth_noise(streams, rows, outputs, log_uniform(2, 500, streams, 1, 1))
    hidden_strength = log_uniform(0.1, 1.5, streams, 1, 1) * (plan.temporal & coin(0.7, streams, 1, 1))
    if (is_rare := plan.rarity[..., 1:2] < 0).any():  # rare events are seldom certain
        noise = noise + log_uniform(0.3, 2, streams, 1, 1) * is_rare
    score = score + randn(streams, rows, outputs) * noise + hidden_cause * hidden_strength
    return x, score, nominal, noise


def features_cause_label(plan: Plan, columns: int, rule: str) -> tuple[Tensor, Tensor, Tensor]:
    x, score, nominal, noise = features_cause_scores(plan, columns, rule)
    streams, rows, outputs = score.shape
    slot, classes = torch.arange(outputs), plan.classes
    imbalance = randn(streams, 1, outputs) * rand(streams, 1, 1) * 0.6
    imbalance = imbalance + 0.7 * (1 + noise.square()).sqrt() * plan.rarity[..., :outputs]
    best = (score + imbalance - 1e4 * (slot >= classes[..., None])).argmax(-1)
    cuts = score[..., 0].gather(1, torch.randint(rows, (streams, outputs))) * 0.7
    cuts = cuts + 1e4 * (slot >= classes - 1)
    ordinal = (score[..., :1] > cuts[:, None]).sum(-1)
    return x, torch.where(coin(0.25, streams, 1), ordinal, best), nominal


def _label_sequence(plan: Plan) -> tuple[Tensor, Tensor]:
    """Independent draws, runs, or a repeating pattern with skips; also the row where each run began."""
    streams, rows, _ = plan.concepts.shape
    outputs, row = int(plan.classes.max()), torch.arange(rows)
    popularity = smooth_noise(streams, rows, outputs, log_uniform(20, 1000, streams, 1, 1))
    popularity = popularity * log_uniform(0.2, 3, streams, 1, 1) * (plan.temporal & coin(0.4, streams, 1, 1))
    popularity = popularity + randn(streams, 1, outputs) * rand(streams, 1, 1) + plan.rarity[..., :outputs]
    unused = torch.arange(outputs) >= plan.classes[..., None]
    independent = (popularity - 1e4 * unused + gumbel(streams, rows, outputs)).argmax(-1)

    kind = torch.where(plan.temporal[..., 0], rand(streams, 1), 1.0)
    starts_run = (rand(streams, rows) < 1 / log_uniform(1.5, 100, streams, 1)) | (kind > 0.7) | (kind < 0.2)
    run_start = (row * starts_run).cummax(1).values
    skips = rand(streams, rows) < log_uniform(0.003, 0.4, streams, 1) * coin(0.7, streams, 1)
    position = (1 + skips * torch.randint(-1, 3, (streams, rows))).cumsum(1)
    period = torch.where(coin(0.6, streams, 1), plan.classes, torch.randint(2, 25, (streams, 1)))
    cyclic = position % period % plan.classes
    return torch.where(kind < 0.2, cyclic, independent.gather(1, run_start)), run_start


def _cluster_centres(plan: Plan, cluster: Tensor, modes: int, width: int) -> Tensor:
    streams, rows = cluster.shape
    classes = int(plan.classes.max())
    class_share = rand(streams, 1, 1) ** 2 * coin(0.5, streams, 1, 1)

    def draw() -> Tensor:
        of_class = randn(streams, classes, width).repeat_interleave(modes, 1)
        return take_rows(blend(randn(streams, classes * modes, width), of_class, class_share), cluster)

    centres = torch.stack([draw() for _ in range(CONCEPTS)], -1)
    drifted = (centres * plan.concepts[:, :, None]).sum(-1)
    clock = torch.arange(rows)[:, None] / rows * log_uniform(0.3, 12, streams, 1, 1)
    wander = (clock * draw() + 3 * draw()).sin() * log_uniform(0.3, 1.5, streams, 1, 1) * plan.moves
    return centres[..., 0].lerp(drifted, rand(streams, 1, 1) ** 0.5) + wander


def label_causes_features(plan: Plan, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    streams, rows, _ = plan.concepts.shape
    classes, modes, width = int(plan.classes.max()), 16, min(columns, 24)
    y, run_start = _label_sequence(plan)
    mode = (rand(streams, rows) ** log_uniform(1, 2, streams, 1) * log_uniform(1, modes, streams, 1)).long()
    cluster = y * modes + torch.where(coin(0.6, streams, 1), mode.gather(1, run_start), mode)

    log_spread = take_rows(randn(streams, classes * modes, 1), cluster) * rand(streams, 1, 1)
    log_spread = log_spread + take_rows(randn(streams, classes, width), y) * rand(streams, 1, 1) ** 3 * 0.5
    spread = torch.exp(log_spread + randn(streams, rows, 1) * rand(streams, 1, 1) * coin(0.5, streams, 1, 1))
    wobbles = plan.temporal & coin(0.6, streams, 1, 1)
    separation = column_relevance(streams, width) * log_uniform(1.2, 14, streams, 1, 1)
    separation = torch.where(plan.rarity[..., 1:2] < 0, separation * 0.5, separation)
    x = _cluster_centres(plan, cluster, modes, width) * separation
    x = x + feature_noise(streams, rows, width, wobbles) * spread
    nuisance = feature_noise(streams, rows, 3, wobbles) @ randn(streams, 3, width)
    x = x + nuisance * log_uniform(0.2, 4, streams, 1, 1) * coin(0.35, streams, 1, 1)

    latent = standardise(x) / width**0.5
    curved, flat = random_network(latent, columns, 32), latent @ randn(streams, width, columns)
    mixed = standardise(torch.where(coin(0.5, streams, 1, 1), curved, flat))
    mixed = mixed + randn(streams, rows, columns) * log_uniform(0.01, 0.7, streams, 1, 1) * spread[..., :1]
    direct = torch.cat([x, mixed[..., width:]], -1)
    x, nominal = discretise(torch.where(coin(0.55, streams, 1, 1), direct, mixed))
    return x, y, nominal
