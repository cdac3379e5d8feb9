"""What all streams of one checkpoint, budget and device share, and the checks on what callers pass."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.limits import MAX_BUDGET, MAX_COLUMNS
from tfmcache.models.base import Model
from tfmcache.models.checkpoint import UNTRAINED, Checkpoint, Source, load_checkpoint, shipped_folder
from tfmcache.models.state import Layout
from tfmcache.serving.host import own_settings

FIRST_RING_ROWS = 16
DEFAULT_CHECKPOINTS = {"classification": "default", "regression": "regressor"}
CPU = torch.device("cpu")


class Shape(NamedTuple):
    """The padded size that a stream is served at."""

    columns: int
    classes: int


def check_count(name: str, value: Any, low: int, high: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"from {low} to {high:,}" if high < 2**62 else f"of at least {low}"
        raise InputError(f"{name} must be a whole number {bounds}, got {value!r}")
    return int(value)


def check_gap(gap: Any) -> float | None:
    if (
        gap is not None
        and not (type(gap) is int and 0 <= gap <= 2**62)
        and (isinstance(gap, bool) or not isinstance(gap, Real) or not 0 <= float(gap) <= 2**62)
    ):
        raise InputError(f"a gap must be a number of rows, 0 or more, got {gap!r}")
    return None if gap is None else float(gap)


def check_numbers(x: Any, axes: int) -> np.ndarray:
    if type(x) is np.ndarray and x.dtype == np.float64 and x.ndim == axes:
        return x
    with suppress(TypeError, ValueError):
        if not np.iscomplexobj(x) and (numbers := np.ma.asarray(x, np.float64).filled(np.nan)).ndim == axes:
            return numbers
    raise InputError(f"expected x as numbers of shape {'(rows, columns)' if axes == 2 else '(columns,)'}")


def pick_device(name: str | None) -> torch.device:
    """A GPU if there is one, unless a device is named."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name) in ("cpu", "cpu:0"):
        return CPU
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", str(name))):
        raise InputError(f"unknown device {name!r}: use cpu, cuda or cuda:N")
    if int(match[1] or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} is not available: torch sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", int(match[1] or 0))


def pad_columns(rows: np.ndarray | Sequence[np.ndarray], columns: int) -> np.ndarray:
    """A new float64 array (rows, columns): longer rows are cut, and shorter ones end in missing values."""
    if len(rows) == 1 and len(rows[0]) == columns:
        return np.array(rows)
    padded = np.full((len(rows), columns), np.nan)
    for target, cells in [(padded, rows)] if isinstance(rows, np.ndarray) else zip(padded, rows, strict=True):
        target[..., : cells.shape[-1]] = cells[..., :columns]
    return padded


def softmax(logits: np.ndarray) -> np.ndarray:
    """In float64, so that each row sums to 1 as closely as River asks."""
    with np.errstate(all="ignore"):
        weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
        return weights / weights.sum(-1, keepdims=True)


def open_checkpoint(source: Source, device: torch.device = CPU) -> Checkpoint:
    with own_settings(device), CPU:
        return load_checkpoint(source, device)


def find_checkpoint(name: str, fingerprint: str) -> str:
    """Today's name of the checkpoint that a stream was saved with: a shipped one may have been renamed."""
    shipped = sorted(path.stem for path in shipped_folder().glob("*.safetensors"))
    untrained = name.startswith(UNTRAINED)
    for candidate in [name, *(f"{UNTRAINED}:{stem}" if untrained else stem for stem in shipped)]:
        with suppress(InputError):
            if open_checkpoint(candidate).fingerprint.startswith(fingerprint):
                return candidate
    return name


@dataclass(frozen=True)
class Setup:
    checkpoint: Checkpoint
    budget: int
    device: torch.device

    @classmethod
    def load(cls, source: Source, budget: int | None, device: str | None) -> Self:
        chosen = pick_device(device)
        checkpoint = open_checkpoint(source, chosen)
        model, mask = checkpoint.model, checkpoint.model.mask
        obstacle = mask.obstacle and f"has the mask {model.config.mask}, which {mask.obstacle}"
        if not model.cacheable:
            reason = obstacle or "pools rows in inducing vectors"
            raise InputError(f"{checkpoint.name} {reason}, so it cannot be cached: it can only re-encode")
        rings = [
            f.rows for f in model.layout(*fit_shape(model, 0, 0), mask.fewest_rows).values() if f.is_ring
        ]
        if min(rings) < mask.fewest_rows:
            raise InputError(f"{checkpoint.name} cannot be cached: a ring is too short for its mask")
        usual = model.config.long_memory.budget if model.recalls else mask.default_budget
        budget = check_count(
            f"the budget of {checkpoint.name}",
            usual if budget is None else budget,
            mask.fewest_rows,
            MAX_BUDGET if model.recalls else mask.rows_held(MAX_BUDGET),
        )
        return cls(checkpoint, budget, chosen)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the weights, and opens with or without a GPU."""
        return _reload, (self.checkpoint.name, self.checkpoint.fingerprint, self.budget, str(self.device))

    @cached_property
    def model(self) -> Model:
        return self.checkpoint.model

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        """On the device, as a batch of one stream."""
        return torch.from_numpy(array)[None].to(self.device)

    def labels(self, y: np.ndarray, slots: int) -> torch.Tensor:
        """Class numbers or targets, as the passes take them."""
        return self.model.labels(self.tensor(y), slots)

    def classes_for(self, y: float) -> int:
        """How many a stream has at least once it has learned this. A numeric target counts as one."""
        return 1 if self.model.regresses else int(y) + 1

    def answers(self, outputs: torch.Tensor, classes: int) -> np.ndarray:
        """For one stream: probabilities (rows, classes), or the mean and quantiles of each row."""
        rows = outputs[0].cpu().numpy()
        return rows if self.model.regresses else softmax(rows)[:, :classes]

    def shape(self, columns: int, classes: int) -> Shape:
        return fit_shape(self.model, columns, classes)

    def ring_rows(self, written: int) -> int:
        """Rings double before they fill, so none wraps until it has its full size."""
        return self.model.ring_rows(min(self.budget, max(FIRST_RING_ROWS, 1 << written.bit_length())))

    def layout(self, shape: Shape, written: int = MAX_BUDGET) -> Layout:
        """The state of a stream that has learned this many rows."""
        return self.model.kept_layout(*shape, self.ring_rows(written), self.model.has_memory(self.budget))

    def state_bytes(self, columns: int, classes: int, written: int = MAX_BUDGET) -> int:
        fields = self.layout(self.shape(columns, classes), written).values()
        return sum(
            math.prod(field.lead) * field.rows * field.width * field.dtype.itemsize for field in fields
        )

    def require_task(self, task: str, needed_by: str) -> None:
        if task != self.model.config.task:
            raise InputError(
                f"{needed_by} is for {task}, and the checkpoint {self.checkpoint.name} is for "
                f"{self.model.config.task}; use one for {task}, such as {DEFAULT_CHECKPOINTS[task]!r}"
            )

    def require(self, name: str, fingerprint: str) -> None:
        """Refuse a stream that was saved with other weights."""
        if fingerprint != self.checkpoint.fingerprint:
            raise InputError(
                f"the snapshot belongs to the checkpoint {find_checkpoint(name, fingerprint)} "
                f"({fingerprint[:12]}), not to "
                f"{self.checkpoint.name} ({self.checkpoint.fingerprint[:12]}); relearn=True moves it"
            )


def usable_device(device: str | None) -> str | None:
    """Where to resume what was pickled on this device."""
    with suppress(InputError):
        pick_device(device)
        return device
    return str(pick_device(None))


def _reload(name: str, fingerprint: str, budget: int, device: str) -> Setup:
    setup = Setup.load(find_checkpoint(name, fingerprint), budget, usable_device(device))
    setup.require(name, fingerprint)
    return setup


def fit_shape(model: Model, columns: int, classes: int) -> Shape:
    if columns > MAX_COLUMNS:
        raise InputError(f"{columns:,} columns are more than the limit of {MAX_COLUMNS:,}")
    if classes > model.max_classes:
        raise InputError(f"this {model.config.model} checkpoint holds at most {model.max_classes} classes")
    return Shape(model.column_slots(columns), model.class_slots(classes))
