"""nanoTabStream, the default family. It has no fixed number of columns or classes.

To add a group of experts or an input, name it in `__init__` and give its tensor that name in `forward`.
"""

import torch
from torch import Tensor

from tfmcache.errors import InputError
from tfmcache.limits import MAX_COLUMNS
from tfmcache.models.base import LONGEST_GAP, UNSEEN_LOGIT, Model
from tfmcache.models.config import ModelConfig, NumberStages
from tfmcache.models.long_memory.memory import EXPERTS, FACTS
from tfmcache.models.memory import Entry, Memory
from tfmcache.models.nanotabstream import fits, recall, records, staleness, summary, votes
from tfmcache.models.nanotabstream import rows as row_stage
from tfmcache.models.nanotabstream.layers import Axis, Named, copy_by_name, widths
from tfmcache.models.nanotabstream.mixer import Mixer
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.models.state import Field, Layout, State, table


class NanoTabStream(Model):
    binds_labels_late = True
    refreshes = True
    reframed: tuple[str, ...] = ()  # parts of `history` that a refresh also rewrites in the keys

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        stages = config.nanotabstream
        self.stages = stages = NumberStages(**vars(stages)) if self.regresses else stages
        self.recalls = stages.recall
        # Of every column, at any width: otherwise a refresh finds them anew, so that padding changes nothing.
        has_every_bin = stages.binned_columns >= MAX_COLUMNS and stages.bins_beside_memory
        self.keys_hold_bins = stages.long_votes and stages.key_bins and has_every_bin
        # The surprises, then the records that read them, then the hedge's record of the mixer.
        hedged = self.mask.default_budget * (stages.recall and stages.hedge)
        self.settling_rows = 2 * max(stages.horizons, default=0) + hedged
        self.fits = list(fits.terms(stages))
        self.is_surprised = stages.surprise and bool(self.fits)
        experts: dict[str, Axis] = {
            **votes.experts(stages),
            "fits": self.fits,
            "neighbours": row_stage.NEIGHBOURS * stages.probe,
            "last_labels": list(row_stage.LAG_AGES) * stages.last_labels,
            "class_shares": stages.class_shares,
            "recalled": EXPERTS * stages.recall,
        }
        if not widths(experts) or min(stages.horizons, default=0) < 1:
            raise InputError("nanotabstream needs at least one expert, and horizons of at least one row")
        # Inputs (streams, rows, width): of the row's token, which picks the metrics, and of the mixer.
        situation: dict[str, Axis] = {
            "surprise": records.axis(stages, self.fits) if self.is_surprised else 0,
            "lateness": 2,
            "facts": FACTS * stages.recall,
        }
        mixer_inputs: dict[str, Axis] = {
            "concentration": {ring: experts[f"{ring}_sharp"] for ring in ("long", "recent")},
            "lateness": 2,
            "row": stages.row_width,
            "facts": FACTS * stages.recall,
        }
        self.values_per_class = votes.layout(stages, 1, 1, 1)["long_values"].width
        if stages.longest_wait % REFRESH_PERIOD:
            raise InputError(f"nanotabstream.longest_wait must be a multiple of {REFRESH_PERIOD}")
        if experts["long_corrected"] and not self.regresses:  # else no stored answers show a drift
            self.longest_wait = stages.longest_wait
        self.summary = summary.Summary(stages)
        self.heads = votes.VoteHeads(stages, situation)
        self._read_out(experts, mixer_inputs)

    def _read_out(self, experts: dict[str, Axis], inputs: dict[str, Axis]) -> None:
        self.mixer = Mixer(self.stages, experts, inputs)

    def start_from(self, source: Model) -> None:
        """Take the weights of every part that both have, whatever the switches and sizes."""
        if isinstance(source, NanoTabStream):
            copy_by_name(source, self)
        else:
            super().start_from(source)

    def column_slots(self, columns: int) -> int:
        step = 1 << max(columns.bit_length() - 4, 0)  # at most an eighth is padding, which changes nothing
        return max(1, -(-columns // step) * step)

    def class_slots(self, classes: int) -> int:
        return max(2, 1 << (classes - 1).bit_length())

    def layout(self, columns: int, classes: int, rows: int) -> Layout:
        stages, fields = self.stages, self._shared_layout(columns, classes, rows)
        if self.is_surprised:
            fields["surprises"] = records.field(stages, self.fits, rows)
        if stages.records:
            fields["records"] = records.field(stages, self.mixer.scores, rows)
            if stages.late_records:
                fields["given_records"] = records.field(stages, self.mixer.scores, rows, as_predicted=True)
        if stages.recall and stages.hedge:
            fields["hedges"] = Field(rows, {"gain": 1}, as_predicted=stages.late_records)
        return fields

    def beside_memory(self, layout: Layout) -> Layout:
        unused = {} if self.stages.bins_beside_memory else {"long_keys": "bins", "bin_table": "contrast"}
        return layout | {name: layout[name].without(part) for name, part in unused.items()}

    def _shared_layout(self, columns: int, classes: int, rows: int) -> Layout:
        """What both tasks have."""
        stages = self.stages
        fields = (
            super().layout(columns, classes, rows)
            | row_stage.layout(stages, columns, classes, rows)
            | summary.layout(stages, columns, classes)
            | votes.layout(stages, columns, classes, rows)
        )
        # What `refresh` needs of each row and does not find in the long ring.
        history = {"linear": columns * (stages.linear_fit or not self.keys_hold_bins)}
        history |= dict.fromkeys(["step", "deviation"], columns * (stages.temporal_fit and stages.changes))
        if parts := widths(history | {"last_label": classes * stages.last_labels}):
            fields["history"] = Field(rows, parts)
        if stages.long_votes:
            fields["refreshed_at"] = table(1, {"row": 1}, dtype=torch.long)
        return fields

    def forward(self, cells: Tensor, labels: Tensor | None, gap: Tensor, memory: Memory) -> Tensor:
        stages = self.stages
        # The metrics are differences of large dot products, which half precision would erase.
        with torch.autocast(cells.device.type, enabled=False):
            rows, inputs, kernels, counts = self._consult(cells, gap, self._fields(memory.state), memory)

            # 4. Mix the answers into logits (streams, rows, classes).
            timely = records.timeliness(gap) if stages.late_records else None
            logits, gates = self.mixer(rows, inputs, kernels, timely, memory)
            logits = torch.where(is_held := counts > 0, logits, UNSEEN_LOGIT)
            if not stages.recall:
                return logits

            # 5. Let the long memory speak for what the window cannot.
            logits = recall.restore_classes(logits, is_held, gates["restore"][:, :, 0], rows)
            if stages.hedge:
                logits = recall.hedge(logits, rows, timely, memory)
            return recall.heed_dissent(logits, rows)

    def _consult(
        self, cells: Tensor, gap: Tensor, fields: Layout, memory: Memory
    ) -> tuple[Named, Named, Tensor | None, Tensor]:
        """The experts' answers, the read-out's other inputs, the records' kernels and the labels' sums."""
        stages, count = self.stages, cells.shape[1]
        # 1. Describe each row, with the answers of the last refresh's regressions and of the long memory.
        rows, parts, entries = self._describe(cells, fields, memory)  # mostly (streams, rows, columns)
        rings = {name: memory.read(name, entry) for name, entry in entries.items()}

        # 2. How late the labels are, and how the regressions have fared since that refresh.
        lateness = torch.cat([gap.clamp_max(1), (gap.clamp_max(LONGEST_GAP) + 1).log() / 3], -1)
        inputs, kernels = {"lateness": lateness.expand(-1, count, -1)}, None
        if scored := [name for name in ("surprises", "records") if name in fields]:
            kernels = records.age_kernels(memory, scored[0], stages.horizons)
            if self.is_surprised:
                surprise = records.read_record("surprises", _overconfidence(rows), kernels, count, memory)
                inputs["surprise"] = surprise.flatten(2)

        # 3. Vote over earlier labels. Each group of answers is (streams, rows, experts, classes).
        inputs["row"], answers = self.heads(rows, parts, inputs, rings, fields, memory)
        if sharp := [vote for name, vote in answers.items() if name.endswith("concentration")]:
            inputs["concentration"] = (torch.cat(sharp, 2).flatten(2) + 1e-4).log()
        totals = memory.seen("long_values") @ rings["long_values"]
        counts = fields["long_values"].split(totals)["labels"]
        if stages.class_shares:
            shares = counts / counts.sum(-1, keepdim=True).clamp_min(1)
            answers["class_shares"] = shares.expand(-1, count, -1)[:, :, None]
        return rows | answers, rows | inputs, kernels, counts

    def skim(self, cells: Tensor, labels: Tensor, gap: Tensor, memory: Memory) -> None:
        """Leaves no record of the experts; the next refresh supplies the regressions' fits."""
        fitted = labels.new_zeros(*labels.shape[:2], len(self.fits), labels.shape[-1])
        with torch.autocast(cells.device.type, enabled=False):
            self._describe(cells, self._fields(memory.state), memory, fitted)

    def is_stale(self, state: State) -> Tensor:
        if self.longest_wait == REFRESH_PERIOD:
            return super().is_stale(state)
        ages = self.mask.ages(state["written"], state["long_values"].shape[1])
        return staleness.is_stale(state, self._fields(state), ages, self.longest_wait)

    def refresh(self, state: State) -> State:
        """Summarise the long ring, and rewrite what depends on that in the keys and values."""
        fields, written = self._fields(state), state["written"]
        history, tables = self._history(state, fields)
        with torch.autocast(written.device.type, enabled=False):
            summarised, slots = self.summary(history, fields)  # slots: (streams, slots, width)
        tables, slots = tables | summarised, slots | {name: history[name] for name in self.reframed}

        def rewrite(ring: str, slots: Named) -> State:
            compared = [name for name in (*votes.KEY_FITS[ring], *self.reframed) if name in slots]
            keys = slots | {name: votes.as_key(self.stages, slots[name]) for name in compared}
            values = {"fit": slots[fit]} if (fit := votes.corrected_fit(self.stages, ring)) in slots else {}
            new = {f"{ring}_keys": keys, f"{ring}_values": values}
            return {name: _rewritten(state[name], fields[name], parts) for name, parts in new.items()}

        if self.stages.long_votes:
            tables |= rewrite("long", slots | {"clock": -history["ages"][..., None] / votes.CLOCK_ROWS})
            tables["refreshed_at"] = written[:, None, None].clone()
        names = [name for name in ("temporal_fit", *self.reframed) if name in slots]
        if self.stages.recent_votes and names:
            used = history["ages"].shape[1]
            numbers = self.mask.numbers(written, fields["recent_keys"].rows)[:, :used, None]
            same_row = self.mask.slots(numbers, fields["long_keys"].rows).clamp_max(used - 1)
            is_filled = numbers < written[:, None, None]
            tables |= rewrite("recent", {n: slots[n].take_along_dim(same_row, 1) * is_filled for n in names})
        return tables

    def _fields(self, state: State) -> Layout:
        """The layout that this state has."""
        columns, (_, rows, width) = int(state["centre"].shape[-1]), map(int, state["long_values"].shape)
        size = columns, width // self.values_per_class, rows
        is_lean = int(state["long_keys"].shape[-1]) < self.kept_layout(*size)["long_keys"].width
        return self.kept_layout(*size, has_memory=is_lean)

    def _describe(
        self, cells: Tensor, fields: Layout, memory: Memory, fitted: Tensor | None = None
    ) -> tuple[Named, Named, dict[str, Entry]]:
        """The rows, the parts of their keys, and their entries in the votes' rings, which this writes."""
        rows = row_stage.describe(self.stages, cells, fields, memory)
        if "conditions" in fields:
            rows["top_bins"] = (memory.state["conditions"] @ rows["bins"]).flatten(2)
        if self.recalls:
            rows |= self._recalled(memory)
        if self.fits:
            rows["fits"] = fits.predict(self.stages, rows, fields, memory.state) if fitted is None else fitted
        parts = votes.key_parts(self.stages, rows, memory)
        if "history" in fields:
            memory.write("history", lambda _: fields["history"].join(parts))
        entries = votes.entries(self.stages, rows, parts, fields)
        for name, entry in entries.items():
            memory.write(name, entry)
        return rows, parts, entries

    def _recalled(self, memory: Memory) -> Named:
        return recall.describe(memory.recalled)

    def _history(self, state: State, fields: Layout) -> tuple[Named, State]:
        """What the summary reads, and any tables that come of gathering it."""
        rows, bins = fields["long_keys"].rows, self.stages.bins
        used = min(int(state["written"].max()), rows)
        history = {"ages": self.mask.ages(state["written"], rows)[:, :used].contiguous()}
        for name in ("long_keys", "long_values", "history"):
            if name in fields:
                history |= fields[name].split(state[name][:, :used].detach())
        level = history["level"]
        history["present"] = (level * level - history["level_squares"]).round()
        if self.keys_hold_bins:
            middles = torch.arange(bins, device=level.device).float()
            return history | {"position": history["bins"].unflatten(-1, (-1, bins)) @ middles}, {}
        position = row_stage.bin_position(row_stage.rank_of(level, history["linear"]), bins)
        return history | {"position": position * history["present"]}, {}


def _overconfidence(rows: Named) -> Entry:
    """Of each fit, near unit spread: the first sign of a drift since the last refresh."""
    return lambda labels: (rows["fits"] * (rows["fits"] - labels[:, :, None])).sum(-1) * 6


def _rewritten(ring: Tensor, field: Field, parts: Named) -> Tensor:
    """The ring with new values in some parts of its first slots. Serving saves the copy."""
    ring, start = ring if torch.is_inference_mode_enabled() else ring.detach().clone(), 0
    for name, width in field.widths.items():
        if name in parts:
            ring[:, : parts[name].shape[1], start : start + width] = parts[name]
        start += width
    return ring
