"""The softmax or ridge regressions: fitted to the long ring at each refresh, and applied to each row."""

import torch
from torch import Tensor

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.nanotabstream import landmarks
from tfmcache.models.nanotabstream.layers import Named, column, split
from tfmcache.models.nanotabstream.regression import fit_ridge, fit_softmax
from tfmcache.models.nanotabstream.rows import coordinates, soft_bins
from tfmcache.models.state import Field, Layout, State, table

# Each fit's inputs from the columns, with the log penalty that each starts from.
TERMS = {
    "linear_fit": {"linear": 0.0},
    "additive_fit": {"level": 0.0, "bins": 0.5},
    "temporal_fit": {"level": 0.5, "step": 1.0, "deviation": 1.0},
    "kernel_fit": {"level": 0.5},  # and the landmarks
}
# These take every column. The other terms take the top columns only, which bounds the solver's work.
EVERY_COLUMN = {("linear_fit", "linear"), ("additive_fit", "level"), ("kernel_fit", "level")}
INTERCEPT_PENALTY = 0.01  # just enough to keep the solver's matrix invertible


def terms(config: NanoTabStreamConfig) -> dict[str, dict[str, float]]:
    """TERMS, less what is switched off."""
    known = ["linear", "bins", *coordinates(config)]
    return {
        fit: {part: start for part, start in parts.items() if part in known}
        for fit, parts in TERMS.items()
        if getattr(config, fit)
    }


def _lags(config: NanoTabStreamConfig) -> list[str]:
    """The earlier labels that the temporal fit reads."""
    return ["last_label", "label_before"][: 1 + config.regresses] * (
        config.temporal_fit and config.last_labels
    )


def layout(config: NanoTabStreamConfig, columns: int, classes: int) -> Layout:
    if not (fits := terms(config)):
        return {}
    parts = {"one": 1} | dict.fromkeys(["linear", "level", "step", "deviation"], columns)
    parts |= {"last_label": classes, "label_before": classes, "bins": columns * config.bins}
    parts["closeness"] = config.landmarks
    used = {"one"}.union(*fits.values(), _lags(config), ["closeness"] * config.kernel_fit)
    coefficients = table(classes, {name: parts[name] for name in parts if name in used}, (len(fits),))
    return ({} if config.regresses else {"known": table(1, {"classes": classes})}) | {
        "coefficients": coefficients
    }


def predict(config: NanoTabStreamConfig, rows: Named, fields: Layout, state: State) -> Tensor:
    """Each fit's answer, (streams, rows, fits, classes)."""
    inputs = rows | {"one": torch.ones_like(rows["level"][..., :1]), "bins": rows["bins"].flatten(2)}
    if config.kernel_fit:
        inputs["closeness"] = landmarks.closeness(inputs, fields["landmarks"], state["landmarks"])
    field = fields["coefficients"]
    logits = field.join(inputs) @ state["coefficients"].flatten(1, 2).transpose(1, 2)
    logits = logits.unflatten(-1, (*field.lead, -1))
    if config.regresses:
        return logits
    known = state["known"][:, :, None]
    return (logits + (1 - known) * UNSEEN_LOGIT).softmax(-1) * known


def fit(
    config: NanoTabStreamConfig, history: Named, top: Tensor, weights: Tensor, penalty: Tensor, field: Field
) -> tuple[Tensor, Named]:
    """The coefficients, and each fit's answers for the rows of the ring (streams, slots, classes).

    top is (streams, top columns), weights (streams, fits, slots) and penalty (streams, columns, terms).
    """
    streams, _, columns = history["level"].shape
    labels, device = history["labels"].mT.contiguous(), weights.device  # (streams, classes, slots)
    stream, classes = torch.arange(streams, device=device)[:, None], labels.shape[1]
    places = split(torch.arange(field.width, device=device), field.widths)
    every_column = torch.arange(columns, device=device).expand(streams, -1)

    def term(part: str, taken: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features (streams, width, slots), their places among the coefficients, and their penalties."""
        if part != "bins":
            return history[part].mT[stream, taken], places[part][taken], penalty.gather(1, taken)
        position, present = (history[name].mT[stream, taken, None] for name in ("position", "present"))
        bins = soft_bins(position, present, column(device, *range(config.bins)))
        place = places[part].view(columns, -1)[taken].flatten(1)
        return bins.flatten(1, 2), place, penalty.gather(1, taken).repeat_interleave(config.bins, 1)

    def whole(part: str, features: Tensor, penalty: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        return features, places[part].expand(streams, -1), weights.new_ones(features.shape[:2]) * penalty

    penalties, coefficients, answers = iter(penalty.unbind(-1)), [], {}
    solve = fit_ridge if config.regresses else fit_softmax
    for (name, parts), own_weights in zip(terms(config).items(), weights.split(1, 1), strict=True):
        chosen = [whole("one", torch.ones_like(own_weights), INTERCEPT_PENALTY)]
        for part in parts:
            chosen.append(term(part, every_column if (name, part) in EVERY_COLUMN else top, next(penalties)))
        if name == "temporal_fit":
            chosen += [whole(lag, history[lag].mT, 1.0) for lag in _lags(config)]
        if name == "kernel_fit":
            chosen.append(whole("closeness", history["closeness"].mT, history["landmark_penalty"]))
        features, place, own_penalty = (torch.cat(pieces, 1) for pieces in zip(*chosen, strict=True))
        found, answer = solve(features, labels, own_weights, own_penalty[:, None], config.solver_steps)
        everywhere = weights.new_zeros(streams, classes, field.width)
        coefficients.append(everywhere.scatter(2, place[:, None].expand(-1, classes, -1), found))
        answers[name] = answer.mT * history["ages"].sign()[..., None]
    return torch.stack(coefficients, 1), answers
