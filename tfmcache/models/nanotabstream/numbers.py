"""How a numeric target passes through the classifier's stages: as a soft label of two classes.

A standardised target t is the pair (1/2 - t, 1/2 + t), so votes, means and corrections need no change. The
rings hold targets raw, in float64, and each read standardises them by the frame of the last refresh.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tfmcache.models.long_memory.memory import EXPERTS, FACTS
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream.layers import Named, column
from tfmcache.models.state import Field, Layout, State, table

# The raw values that are kept beside each ring, and take the place of its parts of the same names.
BESIDE = {
    "long_values": ("targets", ["labels", "concept", "last_label", "label_before"]),
    "recent_values": ("recent_targets", ["labels", "concept"]),
    "probe_values": ("probe_targets", ["labels"]),
    "lags": ("lag_targets", ["labels", "concept", "timeless"]),
}
FRAME = ["centre", "scale", "low", "high", "noise", "least"]
GROUPS = 4  # quantile ranges of the target, which stand for classes where the summary counts
# A target is capped this many ranges, plus this many typical deviations, beyond the lasting extremes.
RANGES, DEVIATIONS = 2, 6
FEWEST_ROWS = 6  # among which a value can be told to be absurd
LARGEST = 1e300  # so that a frame and its answers stay finite
LEAST_NOISE = 1e-4  # of the scale


def layout(fields: Layout) -> Layout:
    rings = {
        name: Field(fields[ring].rows, dict.fromkeys(parts, 1), dtype=torch.float64)
        for ring, (name, parts) in BESIDE.items()
        if ring in fields
    }
    return rings | {
        "last_targets": Field(fields["lags"].rows, {"labels": 1}, dtype=torch.float64),
        "frame": table(1, dict.fromkeys(FRAME, 1), dtype=torch.float64),
    }


def number(pairs: Tensor) -> Tensor:
    return (pairs[..., 1] - pairs[..., 0]) / 2


def as_key(pairs: Tensor) -> Tensor:
    """Unit vectors, whose dot products compare two numbers."""
    angle = (number(pairs)[..., None] / 2).tanh() * (math.pi / 2)
    return torch.cat([angle.cos(), angle.sin()], -1)


def _in_frame(raw: Tensor, frame: Named) -> Tensor:
    return ((raw.maximum(frame["low"]).minimum(frame["high"]) - frame["centre"]) / frame["scale"]).float()


def as_pairs(raw: Tensor, frame: Named) -> Tensor:
    """(streams, rows, values) -> (streams, rows, values, 2)."""
    return _in_frame(raw, frame)[..., None] * column(raw.device, -1, 1)[:, 0] + 0.5


@cache
def _placements(device: torch.device, parts: tuple[str, ...], beside: tuple[str, ...]) -> list[Tensor]:
    """Matrices that keep a ring's own pairs and place the targets' pairs and misses; then the halves."""

    def place(name: str, pair: tuple[float, float]) -> np.ndarray:
        return np.ravel([pair if part == name else (0, 0) for part in parts])

    halves, miss = sum(place(name, (0.5, 0.5)) for name in beside), place("miss", (1, 1))
    signs = [(name == "labels") - (name == "concept") for name in beside]
    kept, pairs = np.diag(1 - 2 * halves - miss), [place(name, (-1, 1)) for name in beside]
    with torch.inference_mode(False):
        arrays = kept, np.array(pairs), np.outer(signs, miss), halves
        return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]


def _standardised(ring: Tensor, names: list[str], frame: Named) -> Named:
    parts = dict(zip(names, as_pairs(ring, frame).flatten(2).split(2, -1), strict=True))
    return parts | ({"miss": (parts["labels"] - parts["concept"]).abs()} if "concept" in parts else {})


def _median(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return first.minimum(second).maximum(first.maximum(second).minimum(third))


def read_frame(state: State) -> Named:
    """Each is (streams, 1, 1). Before the first refresh everything is zero, and so is every target."""
    frame = dict(zip(FRAME, state["frame"].split(1, -1), strict=True))
    return frame | {name: frame[name] + (frame[name] == 0).double() for name in ("scale", "noise")}


class Framed(Memory):
    """The memory as the shared stages see it. They write no labels, since raw targets are kept beside."""

    def __init__(self, memory: Memory, fields: Layout, rows: int) -> None:
        super().__init__(memory.state, memory.mask)
        self.memory, self.fields, self.frame = memory, fields, read_frame(memory.state)
        self._view, self.position = memory._view, memory.position  # type: ignore[method-assign]

        # The last three targets, (streams, rows, 1) each. A young stream repeats its first.
        ring, ages = (
            memory.read("last_targets", lambda labels: labels),
            memory.ages("last_targets")[:, :, None],
        )
        oldest = ages.amax(-1, keepdim=True)
        kernels = (ages == column(ages.device, 1, 2, 3).minimum(oldest.clamp_min(1))).double()
        last, before, third = (kernels.flatten(1, 2) @ ring).reshape(len(ring), -1, 3).split(1, -1)
        self.is_first = (oldest[..., 0] == 0).double()
        self.lowest = last.minimum(before)
        # A level that has left the frame lasts, unlike one absurd value. It is added to every answer.
        level = _median(last, before, third).clamp(-LARGEST, LARGEST)
        self.excess = level - level.maximum(self.frame["low"]).minimum(self.frame["high"])

        estimates, self.facts = last.expand(-1, rows, len(EXPERTS)), None
        if memory.recalled is not None:
            recalled, facts = memory.recalled.split([len(EXPERTS), len(FACTS)], -1)
            estimates, self.facts = torch.where(recalled.isnan(), estimates, recalled), facts.float()
        self.raw = dict(zip(EXPERTS, estimates.split(1, -1), strict=True))
        self.raw |= {"last_label": last.expand(-1, rows, -1), "label_before": before.expand(-1, rows, -1)}
        self.estimates = as_pairs(torch.cat([estimates, level.expand(-1, rows, -1)], -1), self.frame)

    def write(self, name: str, entry: Entry) -> None:
        self.memory.write(name, self._without_labels(entry))
        if name in BESIDE:
            self.memory.write(BESIDE[name][0], self._beside(name))

    def read(self, name: str, entry: Entry) -> Tensor:
        ring, field = self.memory.read(name, self._without_labels(entry)), self.fields[name]
        if name not in BESIDE:
            return ring
        if set(field.widths.values()) != {2}:
            return field.join(field.split(ring) | self.targets(name))
        # The same by products: a CPU splits and joins thousands of rows this narrow five times slower.
        beside, parts = BESIDE[name]
        kept, pairs, misses, halves = _placements(ring.device, tuple(field.widths), tuple(parts))
        t = _in_frame(self.memory.read(beside, self._beside(name)), self.frame)
        values = ring @ kept + halves.addmm(t.flatten(0, 1), pairs).view_as(ring)
        return values + (t @ misses).abs() if "miss" in field.widths else values

    def targets(self, ring: str) -> Named:
        """The values beside a ring, (streams, keys, 2) each."""
        name, parts = BESIDE[ring]
        return _standardised(self.memory.read(name, self._beside(ring)), parts, self.frame)

    def _beside(self, ring: str) -> Entry:
        def entry(labels: Tensor) -> Tensor:
            own = labels * self.is_first  # nothing came before the first row, so it stands in itself
            return torch.cat([labels, *(self.raw[part] + own for part in BESIDE[ring][1][1:])], -1)

        return entry

    @staticmethod
    def _without_labels(entry: Entry) -> Entry:
        return lambda labels: entry(torch.zeros_like(labels, dtype=torch.float32).expand(-1, -1, 2))


def find_frame(targets: Tensor, numbers: Tensor, filled: Tensor) -> tuple[Tensor, Named]:
    """The frame of the window, and its rows' pairs and groups in that frame.

    targets is (streams, slots, parts); the rows' numbers and whether they are filled are (streams, slots).
    """
    y, concept, last, before = targets.clamp(-LARGEST, LARGEST).unbind(-1)
    count = filled.sum(1, keepdim=True)

    def ranked(values: Tensor, among: Tensor, places: Tensor) -> Tensor:
        return values.masked_fill(~among, torch.inf).sort().values.gather(1, places.clamp_min(0))

    def mean(values: Tensor) -> Tensor:
        return values.masked_fill(~filled, 0).div(count).sum(1, keepdim=True)

    cuts = ranked(y, filled, (count - 1) * torch.arange(1, GROUPS, device=y.device) // GROUPS)
    centre = cuts[:, GROUPS // 2 - 1, None]

    # The extremes of a running median ignore lone absurd values, and a few more are skipped.
    lasting, skipped = torch.where(numbers < 2, centre, _median(y, last, before)), (count // 8).clamp_max(2)
    lasting = torch.where(count < FEWEST_ROWS, y, lasting)
    low, high = ranked(lasting, filled, torch.cat([skipped, count - 1 - skipped], 1)).split(1, 1)
    deviation = (y - centre).abs()
    differs = filled & (deviation > 0)
    many = differs.sum(1, keepdim=True)
    typical = torch.where(many > 2, ranked(deviation, differs, (many - 3) // 2), 0)
    margin = RANGES * (high - low) + DEVIATIONS * typical
    frame = {"centre": centre, "low": low - margin, "high": high + margin}

    y, concept, last = (values.clamp(frame["low"], frame["high"]) for values in (y, concept, last))
    unit = margin + centre.abs() * 1e-12 + 1e-290  # so that squares neither overflow nor vanish
    frame["scale"] = unit * (mean(((y - centre) / unit).square()) + 1e-6).sqrt()
    noise = mean((y - concept).abs()).minimum(mean((y - last).abs()))
    frame["noise"] = noise.maximum(frame["scale"] * LEAST_NOISE)
    frame["least"] = y.masked_fill(~filled, torch.inf).amin(1, keepdim=True)

    frame = {name: frame[name][..., None] for name in FRAME}
    rows = _standardised(targets, BESIDE["long_values"][1], frame)
    for name, values in (("group", y), ("last_group", last)):
        rows[name] = one_hot((values[..., None] > cuts[:, None]).sum(-1), GROUPS).float()
    return torch.cat(list(frame.values()), -1), {
        name: part * filled[..., None] for name, part in rows.items()
    }
