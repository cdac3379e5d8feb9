"""nanoTabStream for a numeric target: the same stages, with other ring values and another read-out."""

import torch
from torch import Tensor

from tfmcache.errors import InputError
from tfmcache.models.config import ModelConfig
from tfmcache.models.memory import Memory
from tfmcache.models.nanotabstream import NanoTabStream, numbers, records
from tfmcache.models.nanotabstream.forecast import CALIBRATION_ROWS, Forecaster
from tfmcache.models.nanotabstream.layers import Axis, Named
from tfmcache.models.nanotabstream.numbers import Framed
from tfmcache.models.state import Layout, State

CORRECTED, ERROR_HORIZONS = ["concept", "timeless"], [1, 8]  # estimates that get their recent error added


class NanoTabStreamRegressor(NanoTabStream):
    regresses = True
    reframed = ("concept", "last_label", "label_before")

    def __init__(self, config: ModelConfig) -> None:
        stages = config.nanotabstream
        if stages.surprise or not (stages.last_labels and stages.records):
            raise InputError("a regressor needs nanotabstream.last_labels and records, and surprise=false")
        super().__init__(config)
        # The records, then the errors that give the stacking weights, then those that give the quantiles.
        self.settling_rows = 2 * (max(stages.horizons) + CALIBRATION_ROWS)

    def _read_out(self, experts: dict[str, Axis], inputs: dict[str, Axis]) -> None:
        own: dict[str, Axis] = {"level": 1, "corrected": len(ERROR_HORIZONS) * len(CORRECTED) * self.recalls}
        misses = {ring: experts[f"{ring}_recalled"] for ring in ("long", "recent")}
        self.forecaster = Forecaster(self.stages, experts | own, inputs | {"misses": misses})

    def class_slots(self, classes: int) -> int:
        return 1

    def layout(self, columns: int, classes: int, rows: int) -> Layout:
        fields = self._shared_layout(columns, 2, rows)
        return fields | numbers.layout(fields) | self.forecaster.layout(rows)

    def forward(self, cells: Tensor, labels: Tensor | None, gap: Tensor, memory: Memory) -> Tensor:
        fields = self._fields(memory.state)
        with torch.autocast(cells.device.type, enabled=False):
            framed = Framed(memory, fields, cells.shape[1])
            answers, inputs, _, _ = self._consult(cells, gap, fields, framed)
            answers["level"] = framed.estimates[:, :, -1:]
            if self.recalls:
                answers["corrected"] = _corrected(framed)
            if misses := [vote for name, vote in answers.items() if name.endswith("_miss")]:
                inputs["misses"] = torch.cat(misses, 2)[..., 0]
            pairs = torch.cat([answers[name] for name in self.forecaster.experts], 2)
            return self.forecaster(numbers.number(pairs), inputs, framed)

    def skim(self, cells: Tensor, labels: Tensor, gap: Tensor, memory: Memory) -> None:
        framed = Framed(memory, self._fields(memory.state), cells.shape[1])
        super().skim(cells, labels.new_zeros(*labels.shape[:2], 2, dtype=torch.float32), gap, framed)

    def refresh(self, state: State) -> State:
        with torch.autocast(state["written"].device.type, enabled=False):
            forecasts = self.forecaster.refresh(state, self._fields(state)["forecasts"])
        return super().refresh(state) | forecasts

    def _history(self, state: State, fields: Layout) -> tuple[Named, State]:
        history, _ = super()._history(state, fields)
        used = history["ages"].shape[1]
        order = self.mask.numbers(state["written"], fields["targets"].rows)[:, :used]
        frame, rows = numbers.find_frame(state["targets"][:, :used], order, history["ages"] > 0)
        return history | rows, {"frame": frame}

    def _recalled(self, memory: Memory) -> Named:
        assert isinstance(memory, Framed) and memory.facts is not None
        recalled = memory.estimates[:, :, :-1]
        return {"recalled": recalled, "concept": recalled[:, :, 0], "facts": memory.facts}


def _corrected(framed: Framed) -> Tensor:
    past = framed.targets("lags")
    errors = torch.cat([past["labels"] - past[name] for name in CORRECTED], -1)
    kernels = records.age_kernels(framed, "lags", ERROR_HORIZONS).flatten(1, 2)
    means = kernels @ errors / (kernels.sum(-1, keepdim=True) + 0.1)
    means = means.reshape(len(means), -1, len(ERROR_HORIZONS), len(CORRECTED), 2)
    return (framed.estimates[:, :, None, : len(CORRECTED)] + means).flatten(2, 3)
