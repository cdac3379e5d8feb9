"""Scores a logged stream with no loop over rows: chunks pass through the same cache in parallel."""

from typing import Any

import numpy as np
import torch

from tfmcache.errors import InputError
from tfmcache.models import passes, scaling
from tfmcache.models.checkpoint import Source
from tfmcache.models.long_memory.tallies import Tokens
from tfmcache.models.schedule import REFRESH_PERIOD, Queries
from tfmcache.models.state import empty_state, grow_state
from tfmcache.models.targets import LEVELS
from tfmcache.serving import host
from tfmcache.serving.setup import Setup, check_count, check_numbers, pad_columns
from tfmcache.serving.stream import MEMORY, CachedStream, from_arrays, host_tensors, to_arrays


class Replay:
    """Test-then-train: a row's label is learned after `delay` further rows have been predicted."""

    def __init__(
        self, checkpoint: Source = None, budget: int | None = None, delay: int = 0, device: str | None = None
    ) -> None:
        self.delay = check_count("the delay", delay, 0)
        self.setup = Setup.load(checkpoint, budget, device)
        self.columns = self.classes = self.rows = 0
        self.layout = self.setup.layout(self.setup.shape(0, 0), 0)
        self.state = empty_state(self.layout, 1, self.setup.device)
        self.newest_learned = -1  # a row number
        # Labelled rows that wait for their turn: their numbers, features, labels and tokens.
        self.waiting = [np.zeros(0, np.int64), np.zeros((0, 0)), np.zeros(0, np.int64), np.zeros(0, object)]
        self.memory = self.setup.model.long_memory(self.setup.budget)

    def feed(self, x: np.ndarray, y: np.ndarray, tokens: Tokens = None) -> np.ndarray:
        """Probabilities (rows, classes so far), all zero until a label is known. y is -1 for no label.

        For a regressor, NaN is no target, and a row's answer is its mean and then its quantiles at LEVELS.
        `tokens` are each row's from `RowEncoder`; without them, the long memory tallies whole numbers.
        A call that fails or is interrupted changes nothing.
        """
        x, y = check_numbers(x, 2), np.asarray(y)
        if y.shape != x.shape[:1]:
            raise InputError(f"expected x (rows, columns) and y (rows,), got {x.shape} and {y.shape}")
        if self.setup.model.regresses:
            if y.dtype.kind not in "biuf" or np.isinf(y := y.astype(np.float64)).any():
                raise InputError("targets must be finite numbers, or NaN for none")
        elif y.dtype.kind not in "biuf" or not ((y >= -1) & (y < 2**31) & (y == np.floor(y * 1.0))).all():
            raise InputError("labels must be the class numbers 0, 1, 2, ..., or -1 for none")
        else:
            y = y.astype(np.int64)
        if tokens is not None and len(tokens) != len(y):
            raise InputError(f"expected tokens for each of the {len(y)} rows, got {len(tokens)}")
        each = np.fromiter([()] * len(y) if tokens is None else tokens, object, len(y))
        # No pass writes into a tensor, so a shallow copy can go ahead alone.
        work = object.__new__(type(self))
        work.__dict__ = self.__dict__ | {"state": dict(self.state)}
        with host.own_settings(self.setup.device):
            answers = work._feed(x, y, each)
        self.__dict__ = work.__dict__
        return answers

    def live(self, fast: bool = True) -> CachedStream:
        """A stream that goes on row by row from a copy of what has been learned."""
        stream, memory = object.__new__(CachedStream), host_tensors(MEMORY, self.memory.arrays())
        arrays = to_arrays(self.state | memory) if self.newest_learned >= 0 else {}
        stream.__setstate__((self.setup, fast, arrays, self.columns, self.classes))
        return stream

    def _feed(self, x: np.ndarray, y: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        self.columns = max(self.columns, x.shape[1])
        self.classes = max(self.classes, self.setup.classes_for(y.max(initial=-1)))
        self.shape = self.setup.shape(self.columns, self.classes)
        numbers, waiting_x, *rest = self.waiting
        self.waiting = [numbers, pad_columns(waiting_x, self.shape.columns), *rest]
        self._grow(0)
        width = 1 + len(LEVELS) if self.setup.model.regresses else self.classes
        answers, start = np.zeros((len(y), width)), 0
        while start < len(y):
            # Ending where a refresh is due keeps every pass at its full size.
            size = REFRESH_PERIOD - int(self.state["written"]) % REFRESH_PERIOD
            piece = slice(start, start := start + size)
            answers[piece] = self._pass(pad_columns(x[piece], self.shape.columns), y[piece], tokens[piece])
        return answers

    def _grow(self, rows: int) -> None:
        layout = self.setup.layout(self.shape, int(self.state["written"]) + rows)
        if layout != self.layout:
            self.state, self.layout = grow_state(self.state, self.layout, layout), layout

    def _pass(self, x: np.ndarray, y: np.ndarray, tokens: Any) -> np.ndarray:
        model, slots = self.setup.model, self.shape.classes
        numbers, is_labelled = np.arange(self.rows, self.rows + len(y)), y == y if model.regresses else y >= 0
        turn = int(self.state["written"]) + len(self.waiting[0]) + is_labelled.cumsum() - 1
        self.rows += len(y)
        fresh = (part[is_labelled] for part in (numbers, x, y, tokens))
        queue = [np.concatenate(pair) for pair in zip(self.waiting, fresh, strict=True)]
        ready = int(np.searchsorted(queue[0], self.rows - self.delay))
        learned, learned_x, learned_y, learned_tokens = (part[:ready] for part in queue)
        self.waiting = [part[ready:] for part in queue]

        position = np.searchsorted(learned, numbers - self.delay)
        newest = np.concatenate([[self.newest_learned], learned])
        self.newest_learned, gaps = newest[-1], (numbers - newest[position] - 1).astype(np.float32)
        is_answered = newest[position] >= 0
        turn[~is_labelled | (~is_answered & (turn > 0))] = -1  # with no answer there is nothing to record
        asked = Queries(
            self.setup.tensor(x),
            self.setup.tensor(position)[0],
            self.setup.tensor(gaps)[..., None],
            self.setup.labels(np.where(is_labelled, y, 0), slots),
            self.setup.tensor(turn)[0],
        )

        outputs, recalled = [], None
        in_step = self.delay == 0 and ready == len(y) and not gaps.any()  # each query is the row learned next
        if model.recalls:
            apart = None if in_step else (x, tokens, position)
            self.memory, own, late = self.memory.advance(
                learned_x, list(learned_tokens), learned_y, slots, apart
            )
            recalled = self.setup.tensor(own)
            asked = asked._replace(recalled=recalled if in_step else self.setup.tensor(late))
        if ready:
            self._grow(ready)
            cells, queries = scaling.scale_and_learn(
                self.setup.tensor(learned_x), self.state, None if in_step else asked
            )
            labels = self.setup.labels(learned_y, slots)
            outputs.append(passes.advance(model, self.state, cells, labels, queries, recalled))
        if len((after := asked.within(slice(ready, ready + 1))).position):
            answers, memory = passes.query(model, self.state, after.rows, after.gap, after.recalled)
            outputs.append(answers)
            for name in model.late_rings:
                memory.keep_answers(name, memory.entries[name], after)
        answered = self.setup.answers(torch.cat(outputs, 1), self.classes)
        return np.where(is_answered[:, None], answered, np.nan if model.regresses else 0)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"state": to_arrays(self.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = from_arrays(state["state"])
        self.__dict__ = state | {"state": {name: t.to(state["setup"].device) for name, t in tensors.items()}}
