"""Scores a logged stream with no loop over rows: chunks pass through the same cache in parallel."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tfmcache.denormals import flush_denormals
from tfmcache.errors import InputError
from tfmcache.models import passes, scaling
from tfmcache.models.checkpoint import Source
from tfmcache.models.schedule import REFRESH_PERIOD, Queries
from tfmcache.models.state import empty_state, grow_state
from tfmcache.serving.setup import Setup, check_count, pad_columns
from tfmcache.serving.stream import softmax


class Replay:
    """Test-then-train: a row's label is learned after `delay` further rows have been predicted."""

    def __init__(
        self, checkpoint: Source = None, budget: int | None = None, delay: int = 0, device: str | None = None
    ) -> None:
        self.delay = check_count("the delay", delay, 0)
        self.setup = Setup.load(checkpoint, budget, device)
        self.columns = self.classes = 0
        self.shape = self.setup.shape(0, 0)
        self.state = empty_state(self.setup.layout(self.shape), 1, self.setup.device)
        # Once it has freed a block this large, glibc reuses smaller ones instead of faulting in new pages
        # for every chunk, which took over a third of a replay's time.
        np.empty(30 << 20, np.uint8)
        self.rows = 0
        self.newest_learned = -1  # a row number
        # Labelled rows that wait for their turn: their numbers, features and labels.
        self.waiting: tuple[np.ndarray, ...] = np.zeros(0, np.int64), np.zeros((0, 0)), np.zeros(0, np.int64)

    def feed(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Probabilities (rows, classes so far), all zero until a label is known. y is -1 for no label."""
        if x.ndim != 2 or y.shape != x.shape[:1]:
            raise InputError(f"expected x (rows, columns) and y (rows,), got {x.shape} and {y.shape}")
        self._grow(max(self.columns, x.shape[1]), max(self.classes, int(y.max(initial=-1)) + 1))
        probabilities, start = np.zeros((len(y), self.classes)), 0
        with flush_denormals(), torch.inference_mode():
            while start < len(y):
                # Ending where a refresh is due keeps every pass at its full size.
                size = REFRESH_PERIOD - int(self.state["written"]) % REFRESH_PERIOD
                piece = slice(start, start + size)
                probabilities[piece] = self._pass(pad_columns(x[piece], self.shape.columns), y[piece])
                start += size
        return probabilities

    def _grow(self, columns: int, classes: int) -> None:
        shape = self.setup.shape(columns, classes)
        if shape != self.shape:
            self.state = grow_state(self.state, self.setup.layout(self.shape), self.setup.layout(shape))
        self.columns, self.classes, self.shape = columns, classes, shape
        numbers, x, y = self.waiting
        self.waiting = numbers, pad_columns(x, shape.columns), y

    def _pass(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        numbers = np.arange(self.rows, self.rows + len(y))
        self.rows += len(y)
        fresh = (part[y >= 0] for part in (numbers, x, y))
        queue = [np.concatenate(pair) for pair in zip(self.waiting, fresh, strict=True)]
        ready = int(np.searchsorted(queue[0], self.rows - self.delay))
        learned, learned_x, learned_y = (part[:ready] for part in queue)
        self.waiting = queue[0][ready:], queue[1][ready:], queue[2][ready:]

        position = np.searchsorted(learned, numbers - self.delay)
        newest = np.concatenate([[self.newest_learned], learned])
        self.newest_learned, gaps = newest[-1], (numbers - newest[position] - 1).astype(np.float32)
        asked = Queries(self._tensor(x), self._tensor(position)[0], self._tensor(gaps)[..., None])

        model, logits = self.setup.model, []
        if ready:
            # In step, each query is the row learned next.
            in_step = self.delay == 0 and ready == len(y) and not gaps.any()
            cells, queries = scaling.scale_and_learn(
                self._tensor(learned_x), self.state, None if in_step else asked
            )
            labels = one_hot(self._tensor(learned_y).long(), self.shape.classes).float()
            logits.append(passes.advance(model, self.state, cells, labels, queries))
        if len((after := asked.within(slice(ready, ready + 1))).position):
            logits.append(passes.query(model, self.state, after.rows, after.gap)[0])
        probabilities = softmax(torch.cat(logits, 1)[0].cpu().numpy())
        return probabilities[:, : self.classes] * (newest[position] >= 0)[:, None]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array)[None].to(self.setup.device)
