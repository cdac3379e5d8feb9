"""Stage 3 for a numeric target: weighs the experts by their recent errors, and adds quantiles.

Errors are in units of the frame's noise, and deviations in units of the row's expected error.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Entry
from tfmcache.models.nanotabstream import records
from tfmcache.models.nanotabstream.layers import Axis, Dense, Named, column, mlp, repeated, split, widths
from tfmcache.models.nanotabstream.numbers import Framed
from tfmcache.models.state import Field, Layout, State, table
from tfmcache.models.targets import LEVELS, log_odds

CALIBRATION_ROWS = 1024  # whose errors give the stacking weights and the quantiles
LARGEST_ERROR, LARGEST_SQUARED = 30, 6  # in the records, so that one wild row does not decide them
LARGEST_DEVIATION = 4
START_TRUST = (1.0, 4.0, 10.0)  # in the record at each horizon: a longer one is less noisy
DRIFT_HORIZONS = (1, 6, 32)  # over which the mixture's own errors may persist
STACKING_PENALTY = 500.0
PRIOR_ERRORS = 16  # of a logistic distribution, which the quantiles start from
USUAL_QUANTILES = tuple((log_odds(LEVELS) / 1.4).tolist())  # in units of its mean absolute error


class Forecaster(nn.Module):
    def __init__(
        self, config: NanoTabStreamConfig, experts: dict[str, Axis], inputs: dict[str, Axis]
    ) -> None:
        super().__init__()
        self.config, self.experts = config, widths(experts)
        self.count, horizons = sum(self.experts.values()), len(config.horizons)
        scores = repeated(horizons, ["absolute", "squared"])
        self.axes = {"trust": (1, scores)}
        trust = (START_TRUST + START_TRUST[-1:] * horizons)[:horizons]
        self.trust = nn.Parameter(torch.tensor(trust).repeat_interleave(2)[None])
        own: dict[str, Axis] = {"behind": repeated(2 * horizons, experts), "deviations": experts}
        own |= {"best": scores, "fullness": horizons, "signal": 2}
        self.embed = mlp(own | inputs, config.row_width, config.row_width)
        gates: dict[str, Axis] = {"preference": experts, "trust": scores, "doubt": 1, "shift": 1, "spread": 1}
        self.gates, self.gate_widths = Dense(config.row_width, gates), widths(gates)
        with torch.no_grad():
            self.gates.weight.mul_(0.1)
            self.gates.bias.zero_()

    def layout(self, rows: int) -> Layout:
        def ring(size: int, parts: dict[str, int]) -> Field:
            parts = {"one": 1, "labels": 1} | parts
            return Field(min(size, rows), parts, dtype=torch.float64, as_predicted=self.config.late_records)

        recent, directions = max(self.config.horizons), self.count + len(DRIFT_HORIZONS)
        return {
            "answers": ring(recent, {"answers": self.count}),
            "mixtures": ring(max(self.config.lag_rows, *DRIFT_HORIZONS), {"mixture": 1, "spread": 1}),
            "forecasts": ring(
                CALIBRATION_ROWS, {"mixture": 1, "spread": 1, "stacked": 1, "directions": directions}
            ),
            "stacking": table(directions, {"weight": 1}),
            "quantiles": table(1, {"above_usual": len(LEVELS)}),
        }

    def forward(self, answers: Tensor, inputs: Named, framed: Framed) -> Tensor:
        """(streams, rows, 1 + LEVELS) in the target's units, from standardised (streams, rows, experts)."""
        memory, frame, fields, rows = framed.memory, framed.frame, framed.fields, answers.shape[1]
        origin, noise = frame["centre"] + framed.excess, (frame["noise"] / frame["scale"]).float()

        def entry(name: str, own: Named) -> Entry:
            own = {part: value.detach() for part, value in own.items()}
            counts = (frame["high"] > frame["low"]).double()  # a frame with no spread gives errors no unit
            return lambda labels: (
                fields[name].join(own | {"one": torch.ones_like(labels), "labels": labels}) * counts
            )

        def past(name: str, own: Named) -> Named:
            return fields[name].split(memory.read(name, entry(name, own)))

        # Each expert's recent error, and how far it is behind the best, (streams, rows, scores, experts).
        held = past("answers", {"answers": origin + answers.double() * frame["scale"]})
        errors = ((held["labels"] - held["answers"]) * (1 / frame["noise"])).float().abs()
        scores = torch.cat([errors.clamp_max(LARGEST_ERROR), errors.clamp_max(LARGEST_SQUARED).square()], -1)
        kernels = records.age_kernels(memory, "answers", self.config.horizons).flatten(1, 2)
        count = kernels @ held["one"].float()
        usual = (1 - count).relu()  # stands in for a record that is empty
        logs = ((kernels @ scores + usual) / (count + usual) + 1e-12).log()
        logs = logs.reshape(len(logs), -1, len(self.config.horizons), 2, self.count)
        logs = (logs * column(logs.device, 1, 0.5)).flatten(2, 3).expand(-1, rows, -1, -1)
        best = logs.amin(-1, keepdim=True)
        behind, best = logs - best, best[..., 0]

        # A first mixture, by the records alone, shows which experts stray on this row.
        first = ((-self.trust @ behind)[:, :, 0].softmax(-1) * answers).sum(-1, keepdim=True)
        usual_error = best[..., -2:-1]
        unit = usual_error.exp() * noise
        deviations = (answers - first) / unit
        squashed = deviations / (1 + deviations.abs() / LARGEST_DEVIATION)
        fullness = (count / (count + records.PRIOR_ROWS)).reshape(len(count), -1, len(self.config.horizons))
        own = {
            "behind": (behind / (behind + 0.2)).flatten(2) * 2 - 1,
            "deviations": squashed,
            "best": (best - usual_error).clamp(-3, 3) * 2,
            "fullness": fullness.expand(-1, rows, -1),
            "signal": torch.cat([(unit + 0.01).log() + 1, (first / 2).tanh() * 2], -1),
        }
        if "misses" in inputs:
            own["misses"] = (inputs["misses"] / unit + 0.1).log().clamp_max(4)
        gates = split(self.gates(self.embed(inputs | own)), self.gate_widths)
        trust = self.trust * gates["trust"][:, :, None].clamp_max(3).exp()
        merit = gates["preference"] - (trust @ behind)[:, :, 0]
        merit = merit - (1 + deviations.abs() / LARGEST_DEVIATION).log() * gates["doubt"].clamp_max(3).exp()
        mixed = (merit.softmax(-1) * answers).sum(-1, keepdim=True) + gates["shift"] * unit / 4
        spread = unit * gates["spread"].clamp(-5, 5).exp()

        # A ridge regression at each refresh finds the mixture's error in these directions.
        raw = {
            "mixture": origin + mixed.double() * frame["scale"],
            "spread": spread.double() * frame["scale"],
        }
        kernels = records.age_kernels(memory, "mixtures", list(DRIFT_HORIZONS)).flatten(1, 2)
        drifts = kernels @ _errors(past("mixtures", raw)).clamp(-LARGEST_DEVIATION, LARGEST_DEVIATION)
        drifts = (drifts / (kernels.sum(-1, keepdim=True) + 0.25)).reshape(
            len(drifts), -1, len(DRIFT_HORIZONS)
        )
        strays = ((answers - mixed) / spread).clamp(-LARGEST_DEVIATION, LARGEST_DEVIATION)
        directions = torch.cat([strays, drifts.expand(-1, rows, -1)], -1)
        stacked = directions @ memory.state["stacking"]
        raw |= {"stacked": stacked.double(), "directions": directions.double()}
        memory.write("forecasts", entry("forecasts", raw))

        usual = column(answers.device, *USUAL_QUANTILES)[:, 0] + memory.state["quantiles"]
        offsets = stacked + pad(usual, (1, 0))
        forecast = raw["mixture"] + raw["spread"] * offsets.double()
        # A count or a price that has not been negative is not forecast to be.
        is_positive = frame["least"].minimum(framed.lowest) >= 0
        return torch.where(is_positive, forecast.clamp_min(0), forecast)

    def refresh(self, state: State, field: Field) -> State:
        held = field.split(state["forecasts"].detach())
        errors, directions, is_held = _errors(held), held["directions"].float(), held["one"] > 0
        gram = directions.mT @ directions + STACKING_PENALTY * torch.eye(directions.shape[-1]).to(directions)
        moments = directions.mT @ errors.clamp(-LARGEST_SQUARED, LARGEST_SQUARED)
        stacking = torch.cholesky_solve(moments, torch.linalg.cholesky_ex(gram).L)

        # The ranks of a split conformal interval, among the errors of the answers that were given.
        ordered = (errors - held["stacked"].float()).masked_fill(~is_held, torch.inf).mT.sort().values
        count = is_held.sum(1, keepdim=True)
        ranks = (column(count.device, *LEVELS).mT * (count + 1) - 1).minimum(count - 1).clamp_min(0)
        below, above = (
            ordered.gather(-1, rank.long()).nan_to_num(posinf=0) for rank in (ranks, ranks.ceil())
        )
        above_usual = below.lerp(above, ranks.frac()) - column(count.device, *USUAL_QUANTILES).mT
        return {"stacking": stacking, "quantiles": above_usual * count / (count + PRIOR_ERRORS)}


def _errors(held: Named) -> Tensor:
    """The mixture's, in units of its spread, (streams, keys, 1); zero for a row that got no answer."""
    errors = ((held["labels"] - held["mixture"]) / (held["spread"] + (1 - held["one"]))).float()
    return errors.clamp(-LARGEST_ERROR, LARGEST_ERROR)
