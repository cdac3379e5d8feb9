"""The softmax or ridge regressions: fitted to the long ring at each refresh, and applied to each row."""

import torch
from torch import Tensor, nn

from tfmcache.models.base import UNSEEN_LOGIT
from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.nanotabstream import landmarks
from tfmcache.models.nanotabstream.layers import Dense, Named, split
from tfmcache.models.nanotabstream.regression import Design, calibration, fit_ridge, fit_softmax
from tfmcache.models.nanotabstream.rows import coordinates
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
# Few coefficients can afford to discount many rows, and to draw a sharp border. These are logarithms.
START_NOISE, ROBUST_TERMS = {"linear_fit": -0.5}, {"linear_fit": {"linear": -2.0}}
CALIBRATION = ["fit_scale", "fit_floor"]


def terms(config: NanoTabStreamConfig) -> dict[str, dict[str, float]]:
    """TERMS, less what is switched off."""
    known = ["linear", "bins", *coordinates(config)]
    return {
        fit: {part: start for part, start in parts.items() if part in known}
        for fit, parts in (TERMS | ROBUST_TERMS if config.robust_fits else TERMS).items()
        if getattr(config, fit)
    }


def _lags(config: NanoTabStreamConfig) -> list[str]:
    """The earlier labels that the temporal fit reads."""
    return ["last_label", "label_before"][: 1 + config.regresses] * (
        config.temporal_fit and config.last_labels
    )


def is_robust(config: NanoTabStreamConfig) -> bool:
    return config.robust_fits and not config.regresses and bool(terms(config))


def layout(config: NanoTabStreamConfig, columns: int, classes: int) -> Layout:
    if not (fits := terms(config)):
        return {}
    parts = {"one": 1} | dict.fromkeys(["linear", "level", "step", "deviation"], columns)
    parts |= {"last_label": classes, "label_before": classes, "bins": columns * config.bins}
    parts["closeness"] = config.landmarks
    used = {"one"}.union(*fits.values(), _lags(config), ["closeness"] * config.kernel_fit)
    fields = {} if config.regresses else {"known": table(1, {"classes": classes})}
    fields["coefficients"] = table(classes, {n: parts[n] for n in parts if n in used}, (len(fits),))
    return fields | dict.fromkeys(
        CALIBRATION * is_robust(config), table(len(fits), {"classes": classes}, (1,))
    )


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
    answers = torch.where(known > 0, logits, UNSEEN_LOGIT).softmax(-1)
    return answers * state["fit_scale"] + state["fit_floor"] if is_robust(config) else answers * known


class Solver(nn.Module):
    """What a robust fit learns: the odds of a random label, from the stream's context, and its strides."""

    def __init__(self, config: NanoTabStreamConfig) -> None:
        super().__init__()
        fits = list(terms(config))
        self.axes = {"log_strides": (config.solver_steps, fits)}
        self.log_strides = nn.Parameter(torch.zeros(config.solver_steps, len(fits)))
        self.log_noise = Dense(config.context_width, fits)
        with torch.no_grad():
            self.log_noise.weight.mul_(0.1)
            self.log_noise.bias.copy_(torch.tensor([START_NOISE.get(fit, -2.5) for fit in fits]))

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        return self.log_strides.clamp(-1, 1).exp(), self.log_noise(context[:, 0]).clamp(-8, 1).exp()


def _design(
    config: NanoTabStreamConfig, history: Named, top: Tensor, penalty: Tensor, field: Field
) -> tuple[Design, Tensor]:
    """Also each feature's place (streams, widths) among all fits' coefficients."""
    streams, slots, columns = history["level"].shape
    stream = torch.arange(streams, device=top.device)[:, None]
    every_column = torch.arange(columns, device=top.device).expand(streams, -1)
    places = split(torch.arange(field.width, device=top.device), field.widths)

    def term(part: str, taken: Tensor, penalty: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features (streams, width, slots), their places in one fit, and their penalties."""
        penalty = penalty.gather(1, taken)
        if part != "bins":
            return history[part].mT[stream, taken], places[part][taken], penalty
        place = places[part].view(columns, -1)[taken].flatten(1)
        return history["top_bins"].mT, place, penalty.repeat_interleave(config.bins, 1)

    def whole(part: str, features: Tensor, penalty: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        return features, places[part].expand(streams, -1), features.new_ones(features.shape[:2]) * penalty

    penalties, fits = iter(penalty.unbind(-1)), list[tuple[Tensor, ...]]()
    intercept = whole("one", penalty.new_ones(streams, 1, slots), INTERCEPT_PENALTY)
    for name, parts in terms(config).items():
        chosen = [intercept]
        for part in parts:
            chosen.append(term(part, every_column if (name, part) in EVERY_COLUMN else top, next(penalties)))
        if name == "temporal_fit":
            chosen += [whole(lag, history[lag].mT, 1.0) for lag in _lags(config)]
        if name == "kernel_fit":
            chosen.append(whole("closeness", history["closeness"].mT, history["landmark_penalty"]))
        features, place, own_penalty = (torch.cat(pieces, 1) for pieces in zip(*chosen, strict=True))
        fits.append((features, place + len(fits) * field.width, own_penalty))
    each, every_place, every_penalty = zip(*fits, strict=True)
    return Design(each, torch.cat(every_penalty, 1)), torch.cat(every_place, 1)


def fit(
    config: NanoTabStreamConfig,
    history: Named,
    top: Tensor,
    weights: Tensor,
    penalty: Tensor,
    field: Field,
    learned: tuple[Tensor, Tensor] | None,
) -> tuple[State, Named]:
    """The fits' tables, and each one's answers for the rows of the ring (streams, slots, classes).

    top is (streams, top columns), weights (streams, fits, slots) and penalty (streams, columns, terms).
    `learned` is what the Solver gives.
    """
    design, places = _design(config, history, top, penalty, field)
    labels, tables = history["labels"].mT.contiguous(), {}  # (streams, classes, slots)
    (streams, classes, _), fits = labels.shape, weights.shape[1]
    if config.regresses:
        found, answers = fit_ridge(design, labels, weights, config.solver_steps)
    else:
        strides, noise = learned or (labels.new_ones(config.solver_steps), None)
        found, answers = fit_softmax(design, labels, weights, strides, noise)
    if learned:
        scale, floor = calibration(answers, labels, weights)
        answers = torch.addcmul(floor, answers, scale)
        tables = {"fit_scale": scale[:, None, ..., 0], "fit_floor": floor[:, None, ..., 0]}
    everywhere = found.new_zeros(streams, classes, fits * field.width)
    everywhere = everywhere.scatter(2, places[:, None].expand_as(found), found)
    answers = answers * history["ages"].sign()[:, None, None]
    tables["coefficients"] = everywhere.unflatten(2, (fits, -1)).transpose(1, 2)
    return tables, dict(zip(terms(config), answers.mT.unbind(1), strict=True))
