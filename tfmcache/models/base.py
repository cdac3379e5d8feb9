"""What every model family provides."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from tfmcache.limits import MAX_CLASSES
from tfmcache.models import scaling
from tfmcache.models.attention import DatapointAttention
from tfmcache.models.config import ModelConfig
from tfmcache.models.long_memory.memory import LongMemory
from tfmcache.models.masks import MASKS
from tfmcache.models.memory import Memory
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.models.state import Field, Layout, State

UNSEEN_LOGIT = -1e4  # for classes that no readable row has
LONGEST_GAP = 1000  # rows between a query and the newest label, in training


class Model(nn.Module):
    max_classes = MAX_CLASSES
    # True if the target is a number. `forward` then gives what `targets` describes, in the place of logits.
    regresses = False
    # True if a row's own label only enters its ring entries, so that one pass both predicts and learns.
    binds_labels_late = False
    # True if `refresh` does something, so that a chunk has to end where a refresh is due.
    refreshes = False
    # True if `forward` reads a long memory's answers from `memory.recalled`.
    recalls = False
    # After `skim` and a refresh, this many rows make the state what it would have been without skimming.
    settling_rows = 0
    # At multiples of this many rows, every stream is stale.
    longest_wait = REFRESH_PERIOD

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.mask = config, MASKS[config.mask](config.window)
        self._layouts: dict[tuple[int, int, int, bool], Layout] = {}

    @property
    def cacheable(self) -> bool:
        return self.mask.cacheable

    @cached_property
    def late_rings(self) -> list[str]:
        """The rings whose entries come from a late row's prediction."""
        layout = self.layout(1, self.class_slots(1), self.mask.fewest_rows)
        return [name for name, field in layout.items() if field.as_predicted]

    def ring_rows(self, budget: int) -> int:
        """The size of the longest rings. What a budget has beyond the window goes to the long memory."""
        return self.mask.rows_held(min(budget, self.mask.default_budget) if self.recalls else budget)

    def has_memory(self, budget: int) -> bool:
        return self.recalls and budget > self.mask.default_budget

    def long_memory(self, budget: int) -> LongMemory:
        """An empty one. It stores nothing if the rings hold the whole budget."""
        return LongMemory(self.config.long_memory, budget * self.has_memory(budget), regresses=self.regresses)

    def labels(self, y: Tensor, slots: int) -> Tensor:
        """(..., slots), as the passes take them: one-hot, or a regressor's raw targets."""
        return y.double()[..., None] if self.regresses else one_hot(y, slots).float()

    def bind(self, entries: np.ndarray, y: float) -> np.ndarray:
        """A row's entry, from those that `step.predict` gave. A regressor's differ only in its target."""
        if self.regresses:
            return np.where(entries[0] == entries[1], entries[1], y)
        return entries[min(int(y), len(entries) - 1)]

    def start_from(self, source: "Model") -> None:
        """Take the weights of another model, for `init=`."""
        self.load_state_dict(source.state_dict())

    def column_slots(self, columns: int) -> int:
        """The width to serve a stream with this many columns at; the rest is missing."""
        return max(1, columns)

    def class_slots(self, classes: int) -> int:
        """The width of the one-hot labels and of the logits for a stream with this many classes."""
        return self.max_classes

    def layout(self, columns: int, classes: int, rows: int) -> Layout:
        """The state of a stream whose longest rings hold this many rows. Families add their rings to this."""
        return scaling.layout(columns, rows, self.config.absence)

    def beside_memory(self, layout: Layout) -> Layout:
        """The layout, less what a long memory makes needless."""
        return layout

    def kept_layout(self, columns: int, classes: int, rows: int, has_memory: bool = False) -> Layout:
        """`layout`, made once for each size, since every pass asks for it. Callers must not change it."""
        if (key := (columns, classes, rows, has_memory)) not in self._layouts:
            layout = self.layout(columns, classes, rows)
            self._layouts[key] = self.beside_memory(layout) if has_memory else layout
        return self._layouts[key]

    def forward(self, cells: Tensor, labels: Tensor | None, gap: Tensor, memory: Memory) -> Tensor:
        """Logits (streams, rows, classes).

        cells is (streams, rows, 3, columns); labels is one-hot, or None for queries; gap (streams, 1, 1)
        counts the unlabelled rows between a query and the newest row it can read.
        """
        raise NotImplementedError

    def skim(self, cells: Tensor, labels: Tensor, gap: Tensor, memory: Memory) -> None:
        """Fill the rings with rows whose predictions are not needed, as cheaply as the family allows."""
        self(cells, labels, gap, memory)

    def is_stale(self, state: State) -> Tensor:
        """Which streams need the refresh that is due, (streams,)."""
        return torch.ones_like(state["written"], dtype=torch.bool)

    def refresh(self, state: State) -> State:
        """Recompute the fields that summarise the rings."""
        return {}


class TwoPassModel(Model):
    """A family whose labels enter with the features: a row passes once as a query and once labelled."""

    def tracks(self, attention: DatapointAttention, columns: int) -> int:
        """How many tokens of a row this layer attends down."""
        raise NotImplementedError

    def classify(self, z: Tensor, labels: Tensor | None, memory: Memory) -> Tensor:
        """Logits from z-scores (streams, rows, columns), which are 0 where missing."""
        raise NotImplementedError

    def layout(self, columns: int, classes: int, rows: int) -> Layout:
        layout = super().layout(columns, classes, rows) | {"labels": Field(rows, (classes,))}
        for layer in self.modules():
            if isinstance(layer, DatapointAttention):
                layout |= layer.layout(self.tracks(layer, columns), rows)
        return layout

    def forward(self, cells: Tensor, labels: Tensor | None, gap: Tensor, memory: Memory) -> Tensor:
        earlier_labels = memory.read("labels", lambda labels: labels)
        seen = memory.seen("labels") @ earlier_labels > 0
        return torch.where(seen, self.classify(cells[:, :, 0], labels, memory).float(), UNSEEN_LOGIT)
