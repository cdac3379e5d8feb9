"""How the network reads the long memory, which is in tfmcache/models/long_memory."""

import torch
from torch import Tensor

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.long_memory.memory import EXPERTS, FACTS, recalled_parts
from tfmcache.models.memory import Memory
from tfmcache.models.nanotabstream.layers import Named, split

LEAST_ODDS = 1e-5  # of a class that was ever learned, before the gate
HELD_FLOOR = 0.01  # under the probability of the window's classes, so that the odds are bounded
GATE_RANGE = (-8, 8)
DISSENT_MARGIN, DISSENT_POWER = 1.0, 4  # nats beyond the doubt; how sharply dissent then takes over
DISSENT_FLOOR = 1e-9
HEDGE_SHARE, HEDGE_FLOOR = 0.6, 1e-5  # of the way to the linear expert's logits; under its probabilities
HEDGE_RATE, HEDGE_START = 0.7, -0.3  # log odds of hedging: per nat that it would have gained, and with none


def describe(recalled: Tensor | None) -> Named:
    """Its experts (streams, rows, EXPERTS, classes), three of them by name, the classes so far and FACTS."""
    if recalled is None:
        raise ValueError("this model has a long memory, so a pass needs its answers")
    classes = (int(recalled.shape[-1]) - len(FACTS) - 1) // (len(EXPERTS) + 1)
    parts = split(recalled, recalled_parts(classes))
    experts = parts.pop("experts")
    concept, timeless, linear, _ = experts.split([classes] * len(EXPERTS), -1)
    named = {"concept": concept, "timeless": timeless, "recalled_linear": linear}
    return parts | named | {"recalled": experts.unflatten(-1, (-1, classes))}


def restore_classes(logits: Tensor, is_held: Tensor, gate: Tensor, rows: Named) -> Tensor:
    """The window's experts know nothing of a class that has left it, so it gets the memory's odds, gated."""
    odds = rows["timeless"] / ((rows["timeless"] * is_held.float()).sum(-1, keepdim=True) + HELD_FLOOR)
    restored = (odds + LEAST_ODDS).log() + gate.clamp(*GATE_RANGE)
    return torch.where(
        is_held, logits.log_softmax(-1), torch.where(rows["learned"] > 0, restored, UNSEEN_LOGIT)
    )


def hedge(logits: Tensor, rows: Named, timely: Tensor | None, memory: Memory) -> Tensor:
    """The mixer's records hold two or three rows of a rare class, too few to choose an expert by.

    So this leans towards the linear expert, which rare classes favour, while that pays over the whole window.
    """
    linear, own = rows["recalled_linear"], logits.log_softmax(-1)
    reach = linear.sum(-1, keepdim=True) * HEDGE_SHARE  # zero while the expert is silent
    shift = torch.where(logits > UNSEEN_LOGIT, ((linear + HEDGE_FLOOR).log() - own) * reach, 0.0)
    gains = ((own + shift).softmax(-1) + HEDGE_FLOOR) / (own.exp() + HEDGE_FLOOR)
    past = memory.read("hedges", lambda labels: (labels * gains.detach().log()).sum(-1, keepdim=True))
    weight = (memory.seen("hedges") @ past * HEDGE_RATE + HEDGE_START).sigmoid()
    return logits + shift * (weight if timely is None else weight * timely)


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
