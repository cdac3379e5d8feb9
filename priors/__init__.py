"""A prior over drifting streams, drawn in batches on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, rand, randn

from priors.columns import distort
from priors.draws import coin, log_uniform, standardise, take_rows
from priors.drift import DRIFTS
from priors.hardships import Hardships, add_identifiers, rarity, replace_classes, take_turns
from priors.numbers import shape_target
from priors.sources import Plan, features_cause_label, features_cause_scores, label_causes_features

# "clusters" draws features from the label; the others are rules from features to the label.
FAMILIES = {
    "linear": 0.12,
    "network": 0.15,
    "tree": 0.22,
    "oblique": 0.13,
    "prototypes": 0.05,
    "clusters": 0.33,
}
NUMBER_FAMILIES = dict(zip(FAMILIES, (0.16, 0.22, 0.1, 0.1, 0.07, 0.07), strict=True)) | {"waves": 0.28}
LEVELS_OF_CLUSTERS = 8  # classes, each of which stands for a number
NO_HARDSHIPS = Hardships()


class Streams(NamedTuple):
    x: Tensor  # (streams, rows, columns), NaN where missing
    y: Tensor  # (streams, rows)
    drift: Tensor  # (streams,), an index into DRIFTS
    family: Tensor  # (streams,), an index into FAMILIES, or NUMBER_FAMILIES


def _labels(plan: Plan, columns: int, family: str) -> tuple[Tensor, Tensor, Tensor]:
    is_caused = family != "clusters"
    return features_cause_label(plan, columns, family) if is_caused else label_causes_features(plan, columns)


def _scores(plan: Plan, columns: int, family: str) -> tuple[Tensor, Tensor, Tensor]:
    """Two for each row, (streams, rows, 2)."""
    if family != "clusters":
        return features_cause_scores(plan._replace(classes=torch.tensor(2)), columns, family)[:3]
    x, y, nominal = label_causes_features(plan, columns)
    return x, standardise(take_rows(randn(len(y), LEVELS_OF_CLUSTERS, 2), y)), nominal


def sample(
    streams: int,
    rows: int,
    columns: int,
    classes: int = 2,
    *,
    seed: int,
    drifts: Sequence[str] = tuple(DRIFTS),
    temporal_share: float = 0.35,
    hardships: Hardships = NO_HARDSHIPS,
    device: torch.device | str = "cpu",
) -> Streams:
    """Draw streams with more than half of `classes` classes each, or with a numeric target for `classes=0`.

    The global random state is left alone.
    """
    device, is_numeric = torch.device(device), not classes
    classes, families = classes or LEVELS_OF_CLUSTERS, NUMBER_FAMILIES if is_numeric else FAMILIES
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(seed)
        drift_shares = [kind.share * (name in drifts) for name, kind in DRIFTS.items()]
        drift = torch.tensor(drift_shares).multinomial(streams, replacement=True)
        family = torch.tensor(list(families.values())).multinomial(streams, replacement=True)
        schedules = torch.stack([kind.schedule(streams, rows) for kind in DRIFTS.values()])
        temporal = coin(temporal_share, streams, 1, 1)
        used_classes = torch.randint(classes // 2 + 1, classes + 1, (streams, 1))
        plan = Plan(
            concepts=schedules[drift, torch.arange(streams)],
            moves=torch.tensor([kind.moves for kind in DRIFTS.values()])[drift, None, None],
            temporal=temporal,
            classes=used_classes,
            rarity=rarity(used_classes, classes, hardships.rare),
        )

        x = torch.empty(streams, rows, columns)
        y = torch.empty(streams, rows, 2) if is_numeric else torch.empty(streams, rows, dtype=torch.long)
        for index, name in enumerate(families):
            if (chosen := family == index).any():
                part = Plan(*(field[chosen] for field in plan))
                clean, y[chosen], nominal = (_scores if is_numeric else _labels)(part, columns, name)
                x[chosen] = distort(clean, nominal)
        if is_numeric:
            return Streams(*shape_target(x, y, temporal, hardships.identifiers), drift, family)

        mislabelled = rand(streams, rows) < log_uniform(0.005, 0.25, streams, 1) * coin(0.3, streams, 1)
        mislabelled &= plan.rarity[..., 1] == 0  # noise would swamp a rare class
        y = torch.where(mislabelled, (rand(streams, rows) * plan.classes).long(), y)
        if hardships.turnover:
            y = replace_classes(y, plan.concepts, plan.classes, hardships.turnover)
        if hardships.identifiers:
            x = add_identifiers(x, y, classes, hardships.identifiers)
        if hardships.in_turn:
            is_stationary = (plan.concepts[..., 0] == 1).all(1, keepdim=True)
            x, y = take_turns(x, y, classes, is_stationary & coin(hardships.in_turn, streams, 1))
        return Streams(x, rand(streams, classes).argsort(1).gather(1, y), drift, family)
