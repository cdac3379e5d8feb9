"""Whether a refresh is worth its cost: most change little, since a concept tends to last."""

import torch
from torch import Tensor

from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.models.state import Layout, State

HELD_WAITS = 4  # a shorter ring would lose too much of what it was fitted on
COMPARED_ROWS = 256
ALARM = 1.0  # standard errors


def is_stale(state: State, fields: Layout, ages: Tensor, longest_wait: int) -> Tensor:
    """(streams,), from the long ring's ages (streams, slots).

    The corrected fit must do as well on the newest rows as on the last that it was fitted on.
    """
    written, values = state["written"], fields["long_values"].split(state["long_values"].detach())
    is_due = (written % longest_wait == 0) | (written.clamp_max(ages.shape[1]) < HELD_WAITS * longest_wait)
    fitted_ages = ages - (written - state["refreshed_at"][:, 0, 0])[:, None]
    spans = [(ages, REFRESH_PERIOD), (fitted_ages, COMPARED_ROWS)]
    groups = torch.stack([(age > 0) & (age <= oldest) for age, oldest in spans], 1).float()
    errors = (values["labels"] - values["fit"]).square().sum(-1, keepdim=True)
    rows = groups.sum(-1).clamp_min(1)
    mean, square = (groups @ torch.cat([errors, errors * errors], -1) / rows[..., None]).unbind(-1)
    standard_error = (((square - mean * mean).relu() / rows).sum(1) + 1e-6).sqrt()
    has_new_class = (values["labels"].amax(1) > state["known"][:, 0]).any(1)
    has_new_column = ((state["inverse_scale"][:, 0] > 0) & ~state["bin_table"].flatten(2).any(2)).any(1)
    return is_due | has_new_class | has_new_column | (mean[:, 0] - mean[:, 1] > ALARM * standard_error)
