"""nanoTabStream, the default family. It has no fixed number of columns or classes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tfmcache.models.base import LONGEST_GAP, UNSEEN_LOGIT, Model
from tfmcache.models.config import ModelConfig
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream import records, summary, votes
from tfmcache.models.nanotabstream import rows as row_stage
from tfmcache.models.nanotabstream.layers import BINS
from tfmcache.models.nanotabstream.mixer import Mixer
from tfmcache.models.nanotabstream.rows import Rows
from tfmcache.models.nanotabstream.summary import REGRESSIONS, History
from tfmcache.models.state import Field, Layout, State, slot_ages, table


class NanoTabStream(Model):
    binds_labels_late = True
    refreshes = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size = config.nanotabstream
        heads = size.long_heads + size.recent_heads
        self.summary = summary.Summary(size)
        self.heads = votes.VoteHeads(size)
        # Besides the heads: two votes of the nearest rows, three from the last labels, and the class shares.
        self.mixer = Mixer(3 * heads + REGRESSIONS + 6, heads + 2, size.row_width)

    def column_slots(self, columns: int) -> int:
        step = 1 << max(columns.bit_length() - 4, 0)  # at most an eighth is padding, which changes nothing
        return max(1, -(-columns // step) * step)

    def class_slots(self, classes: int) -> int:
        return max(2, 1 << (classes - 1).bit_length())

    def layout(self, columns: int, classes: int, capacity: int) -> Layout:
        return (
            super().layout(columns, classes, capacity)
            | row_stage.layout(columns, classes, capacity)
            | summary.layout(columns, classes, self.config.nanotabstream.cell_width)
            | votes.layout(columns, classes, capacity)
            | {"surprises": records.field(REGRESSIONS, capacity)}
            | {"records": records.field(2 * self.mixer.experts, capacity)}
            | {"history": Field(capacity, (columns, columns, columns, classes))}  # read only by `refresh`
            | {"refreshed_at": table(1, (1,), dtype=torch.long)}
        )

    def forward(self, cells: Tensor, labels: Tensor | None, gap: Tensor, memory: Memory) -> Tensor:
        # The metrics are differences of large dot products, which half precision would erase.
        with torch.autocast(cells.device.type, enabled=False):
            rows = row_stage.describe(cells, memory)
            fits = summary.regress(rows, rows.last_labels[:, :, 0], memory.state)
            rings = {
                name: memory.read(name, entry) for name, entry in self._entries(rows, fits, memory).items()
            }
            lateness = torch.cat([gap.clamp_max(1), (gap.clamp_max(LONGEST_GAP) + 1).log() / 3], -1)
            lateness = lateness.expand(-1, cells.shape[1], -1)
            kernels = records.age_kernels(memory.ages("records"))

            def overconfidence(labels: Tensor) -> Tensor:
                """The first sign of a drift since the last refresh."""
                return (fits * (fits - labels[:, :, None])).sum(-1) * 6

            surprise = records.read_record("surprises", overconfidence, kernels, cells.shape[1], memory)
            situation = torch.cat([surprise.flatten(2), lateness], -1)
            row, long, recent = self.heads(rows, fits, situation, rings, memory)

            counts = (memory.ages("long_values").sign() @ rings["long_values"])[..., : fits.shape[-1]]
            shares = (counts / counts.sum(-1, keepdim=True).clamp_min(1)).expand(-1, cells.shape[1], -1)
            answers = [
                long.shares,
                recent.shares,
                fits,
                rows.neighbours,
                rows.last_labels,
                shares[:, :, None],
            ]
            concentration = torch.cat([long.concentration, recent.concentration], 2)[..., 0]
            extras = torch.cat([(concentration + 1e-4).log() / 2 + 1.5, lateness], -1)
            logits = self.mixer(torch.cat(answers, 2).transpose(-1, -2), row, extras, kernels, memory)
            return torch.where(counts > 0, logits, UNSEEN_LOGIT)

    def skim(self, cells: Tensor, labels: Tensor, gap: Tensor, memory: Memory) -> None:
        """Leaves no record of the experts; the next refresh supplies the regressions' fits."""
        with torch.autocast(cells.device.type, enabled=False):
            rows = row_stage.describe(cells, memory)
            fits = labels.new_zeros(*labels.shape[:2], REGRESSIONS, labels.shape[-1])
            for name, entry in self._entries(rows, fits, memory).items():
                memory.write(name, entry)

    def _entries(self, rows: Rows, fits: Tensor, memory: Memory) -> dict[str, Entry]:
        changes = [rows.linear, rows.step, rows.deviation, rows.last_labels[:, :, 0]]
        memory.write("history", lambda _: torch.cat(changes, -1))
        clock = (memory.position() - memory.state["refreshed_at"][:, 0]).float() / votes.CLOCK_ROWS
        return votes.entries(rows, fits, clock)

    def refresh(self, state: State) -> State:
        written, capacity = state["written"], state["long_keys"].shape[1]
        columns, classes = state["centre"].shape[-1], state["known"].shape[-1]
        layout, used = self.layout(columns, classes, capacity), min(int(written.max()), capacity)

        def parts(name: str) -> tuple[Tensor, ...]:
            return state[name][:, :used].detach().split(layout[name].parts, -1)

        *_, traits, level, _, bins = parts("long_keys")
        linear, *changes = parts("history")
        ages, labels = slot_ages(written, capacity)[:, :used].contiguous(), parts("long_values")[0]
        history = History(ages, labels, traits, bins.unflatten(-1, (-1, BINS)), linear, level, *changes)
        with torch.autocast(written.device.type, enabled=False):
            fields, beliefs = self.summary(history)
            fits = summary.regress(history, history.last_label, fields) * ages.sign()[..., None, None]

        recent_ages = slot_ages(written, state["recent_keys"].shape[1])[:, :used].long()
        same_row = ((written[:, None] - recent_ages) % capacity).clamp_max(used - 1)
        recent_fits = fits[:, :, 2].gather(1, same_row[..., None].expand(-1, -1, classes))
        recent_fits = recent_fits * recent_ages.sign()[..., None]
        clock = -ages[..., None] / votes.CLOCK_ROWS

        def rewritten(name: str, start: int, *values: Tensor) -> Tensor:
            ring, value = state[name].detach(), torch.cat(values, -1)
            value = pad(value, (0, 0, 0, ring.shape[1] - value.shape[1]))
            return torch.cat([ring[..., :start], value, ring[..., start + value.shape[-1] :]], -1)

        return fields | {
            "long_keys": rewritten("long_keys", 0, clock, beliefs, votes.root(fits[:, :, :2]).flatten(2)),
            "long_values": rewritten("long_values", classes, fits[:, :, 1]),
            "recent_keys": rewritten("recent_keys", 0, votes.root(recent_fits)),
            "recent_values": rewritten("recent_values", classes, recent_fits),
            "refreshed_at": written[:, None, None].clone(),
        }
