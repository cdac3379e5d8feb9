"""How the network reads the long memory, which is in tfmcache/models/long_memory."""

import torch
from torch import Tensor

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.long_memory.memory import EXPERTS, FACTS, recalled_parts
from tfmcache.models.nanotabstream.layers import Named, split

LEAST_ODDS = 1e-5  # of a class that was ever learned, before the gate
HELD_FLOOR = 0.01  # under the probability of the window's classes, so that the odds are bounded
GATE_RANGE = (-8, 8)
DISSENT_MARGIN, DISSENT_POWER = 1.0, 4  # nats beyond the doubt; how sharply dissent then takes over
DISSENT_FLOOR = 1e-9


def describe(recalled: Tensor | None) -> Named:
    """Its experts (streams, rows, EXPERTS, classes), the first two by name, the classes so far and FACTS."""
    if recalled is None:
        raise ValueError("this model has a long memory, so a pass needs its answers")
    classes = (int(recalled.shape[-1]) - len(FACTS) - 1) // (len(EXPERTS) + 1)
    parts = split(recalled, recalled_parts(classes))
    experts = parts.pop("experts")
    concept, timeless, _ = experts.split([classes, classes, (len(EXPERTS) - 2) * classes], -1)
    return parts | {
        "recalled": experts.unflatten(-1, (-1, classes)),
        "concept": concept,
        "timeless": timeless,
    }


def restore_classes(logits: Tensor, is_held: Tensor, gate: Tensor, rows: Named) -> Tensor:
    """The window's experts know nothing of a class that has left it, so it gets the memory's odds, gated."""
    odds = rows["timeless"] / ((rows["timeless"] * is_held.float()).sum(-1, keepdim=True) + HELD_FLOOR)
    restored = (odds + LEAST_ODDS).log() + gate.clamp(*GATE_RANGE)
    return torch.where(
        is_held, logits.log_softmax(-1), torch.where(rows["learned"] > 0, restored, UNSEEN_LOGIT)
    )


def heed_dissent(logits: Tensor, rows: Named) -> Tensor:
    """In a long run of one label, no record tells reading a row from repeating the label.

    So the timeless expert overrules the others where it is surer than it has wrongly been in that run. A
    table that is sorted by class needs this.
    """
    probabilities = logits.softmax(-1)
    agreed = (probabilities * rows["timeless"]).sum(-1, keepdim=True) + DISSENT_FLOOR
    odds = rows["timeless"] / agreed * (-rows["doubt"] - DISSENT_MARGIN).exp()
    return torch.where(
        logits > UNSEEN_LOGIT, (probabilities + odds.clamp_max(100) ** DISSENT_POWER + 1e-30).log(), logits
    )
