"""Many named streams of raw rows and labels, stepped in batches over one copy of the weights."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from tfmcache.errors import InputError
from tfmcache.models import targets, tensorfile
from tfmcache.models.checkpoint import Source
from tfmcache.models.masks import ring_slots
from tfmcache.models.state import State
from tfmcache.serving import chunks
from tfmcache.serving.bank import Cache, Chore, Example, Query
from tfmcache.serving.setup import Setup, check_gap
from tfmcache.serving.stream import Banks, by_bank, from_arrays, read_lateness, read_memory, to_arrays
from tfmcache.streams.labels import LabelCodes, read_target, refuse_fractions
from tfmcache.streams.values import RowEncoder

SNAPSHOT_VERSION = 2  # format 1 also stored the rings' empty slots, and no waiting predictions
ROWS_AT_ONCE = 8192  # in `learn_many`, which bounds its memory and what an interrupt undoes

Features = Mapping[Any, Any]


@dataclass(frozen=True)
class Forecast:
    """What a regression stream expects of a row's target."""

    values: list[float]  # the mean, then the quantiles at `targets.LEVELS`

    @property
    def mean(self) -> float:
        return self.values[0]

    def quantiles(self, levels: Iterable[float]) -> list[float]:
        """One for each level, in their order."""
        return targets.quantiles(np.array([self.values]), check_levels(levels))[0].tolist()


def check_levels(levels: Any) -> list[float]:
    given: list[Any] = list(levels) if np.iterable(levels) else [None]
    if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in given):
        raise InputError(f"expected a list of levels between 0 and 1, such as [0.05, 0.95], got {levels!r}")
    return list(map(float, given))


def task_of(header: Mapping[str, Any]) -> str:
    return header.get("task", "classification")  # older snapshots have no other


@dataclass
class PooledStream:
    encoder: RowEncoder
    labels: LabelCodes  # empty in a regression stream
    cache: Cache

    def tokens(self, row: Features) -> Sequence[int]:
        return self.encoder.tokens(row) if self.cache.memory.budget else ()

    def own_copy(self, row: Any) -> dict[Any, Any]:
        if type(row) is not dict:
            if not hasattr(row, "items") or len(features := dict(row.items())) != len(row):
                raise InputError(
                    f"a row must map each feature's name to one value, got a {type(row).__name__}"
                )
            row = features
        return self.encoder.thinned(row)

    def query(self, row: Features, gap: float | None, keep: bool = True) -> Query:
        row = self.own_copy(row)
        return Query(self.cache, self.encoder.encode(row), row, gap, keep, self.tokens(row))


class RowsRefused(InputError):
    """Some rows of a batch could not be learned. All the others were."""

    def __init__(self, errors: dict[int, InputError]) -> None:
        super().__init__(errors)
        self.errors = errors  # by position in the batch

    def __str__(self) -> str:
        return str(next(iter(self.errors.values())))


def read_snapshot(content: bytes, source: str = "the snapshot") -> tensorfile.Contents:
    return tensorfile.unpack("snapshot", SNAPSHOT_VERSION, content, source)


class StreamPool:
    """Each stream gets what it would get alone. Use a pool from one thread at a time."""

    refuses_fractions = True  # off to learn again what an older release accepted

    def __init__(
        self,
        checkpoint: Source = None,
        budget: int | None = None,
        device: str | None = None,
        fast: bool = True,
    ) -> None:
        self.setup = Setup.load(checkpoint, budget, device)
        self.banks = Banks(self.setup, fast)
        self.streams: dict[Hashable, PooledStream] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self.streams

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.streams)

    def __len__(self) -> int:
        return len(self.streams)

    def __getitem__(self, name: Hashable) -> PooledStream:
        if self.banks.chores:
            self.banks.finish()
        if name not in self.streams:
            raise InputError(f"no open stream is named {name!r}")
        return self.streams[name]

    def open(
        self, name: Hashable, snapshot: bytes | tensorfile.Contents | None = None, relearn: bool = False
    ) -> None:
        """Start a stream, or resume one from what `snapshot` returned.

        With `relearn`, the snapshot may be of any checkpoint and budget: its stored rows are learned anew.
        """
        if name in self.streams:
            raise InputError(f"the stream {name!r} is already open")
        if isinstance(snapshot, bytes | bytearray | memoryview):
            snapshot = read_snapshot(bytes(snapshot))
        if snapshot is None and not relearn:
            cache = self.banks.new_cache()
            self.streams[name] = PooledStream(RowEncoder(cache.memory.budget > 0), LabelCodes(), cache)
            return
        if not isinstance(snapshot, tensorfile.Contents):
            raise InputError(f"expected the bytes of a snapshot, got a {type(snapshot).__name__}")
        tensors, header = snapshot
        self.setup.require_task(task_of(header), "the snapshot")
        encoder, labels = RowEncoder.from_state(header["encoder"]), LabelCodes.from_state(header["labels"])
        columns, classes = header.get("size", (encoder.width, len(labels)))
        if relearn:
            cache = self._relearn(tensors, header, columns, classes)
        else:
            self.setup.require(**header["checkpoint"])
            if header["budget"] != self.setup.budget:
                raise InputError(
                    f"the snapshot has a budget of {header['budget']}, not {self.setup.budget}; "
                    "relearn=True changes it"
                )
            cache = self.banks.resume(tensors, columns, classes)
        self.streams[name] = PooledStream(encoder, labels, cache)

    def close(self, name: Hashable) -> None:
        cache = self[name].cache
        del self.streams[name]
        self.banks.release(cache)

    def nbytes(self, name: Hashable) -> int:
        """About the memory that the stream takes now."""
        cache = self[name].cache
        return (cache.bank.stream_bytes if cache.bank else 0) + cache.lateness.nbytes + cache.memory.nbytes

    def predict(
        self,
        names: Sequence[Hashable],
        rows: Sequence[Features],
        gaps: Sequence[int | None] | None = None,
        keep: Sequence[bool] | None = None,
    ) -> list[Any]:
        """Probabilities by label, or a Forecast for a regression. Before the first label, {} or None.

        A gap counts the rows between a query and its stream's newest label. By default it is worked out.
        A prediction waits for its label, unless `keep` is false for it.
        """
        count = _count("name", names)
        gaps, keep = [None] * count if gaps is None else gaps, [True] * count if keep is None else keep
        if not count == _count("row", rows) == _count("gap", gaps) == _count("flag", keep):
            raise InputError("expected one row, and one of any gaps or flags, for each name")
        streams = [self[name] for name in names]
        queries = [
            stream.query(row, check_gap(gap), kept)
            for stream, row, gap, kept in zip(streams, rows, gaps, keep, strict=True)
        ]
        answers: list[list[float]] = [[]] * len(queries)
        for bank, members in by_bank(queries):
            for index, answer in zip(members, bank.predict([queries[i] for i in members]), strict=True):
                answers[index] = answer
        for query in queries:
            if not query.cache.bank:
                self.banks.note_unanswered(query)
        return list(map(self._presented, streams, answers))

    def _presented(self, stream: PooledStream, answer: list[float]) -> Any:
        if self.setup.model.regresses:
            return Forecast(answer) if answer else None
        return dict(zip(stream.labels.labels, answer, strict=False))

    def learn(self, names: Sequence[Hashable], rows: Sequence[Features], labels: Sequence[Hashable]) -> None:
        """A name may repeat: its rows are learned in order. A bad row changes nothing: see RowsRefused."""
        if not _count("name", names) == _count("row", rows) == _count("label", labels):
            raise InputError("expected one row and one label for each name")
        rounds: list[list[tuple[int, PooledStream, Features, Hashable]]] = []
        turns: dict[Hashable, int] = {}
        errors: dict[int, InputError] = {}
        for index, (name, row, label) in enumerate(zip(names, rows, labels, strict=True)):
            stream, turn = self[name], turns.get(name, 0)
            if turn == len(rounds):
                rounds.append([])
            rounds[turn].append((index, stream, row, label))
            turns[name] = turn + 1
        for batch in rounds:
            self.banks.run(partial(self._learn_round, batch, errors))
        if errors:
            raise RowsRefused(dict(sorted(errors.items())))

    def _learn_round(
        self, batch: list[tuple[int, PooledStream, Features, Hashable]], errors: dict[int, InputError]
    ) -> list[Chore]:
        examples = []
        for index, stream, row, label in batch:
            try:
                examples.append(self._example(stream, row, label))
            except InputError as error:
                errors[index] = error
        return self.banks.learn(examples)

    def _example(self, stream: PooledStream, row: Features, label: Hashable) -> Example:
        """The stream's encoder and labels take the row in, unless it is refused."""
        row = stream.own_copy(row)
        regresses = self.setup.model.regresses
        y = read_target(label) if regresses else stream.labels.peek(label)
        if is_new := not regresses and y == len(stream.labels):
            self.setup.shape(0, len(stream.labels) + 1)  # refuses a class that the checkpoint has no room for
            if self.refuses_fractions:
                refuse_fractions(stream.labels.labels, label)
        example = Example(stream.cache, stream.encoder.learn(row), row, y, stream.tokens(row))
        if is_new:  # in a copy, which an interrupt cannot leave half changed
            labels = LabelCodes()
            for known in (*stream.labels.labels, label):
                labels.code(known)
            stream.labels = labels
        return example

    def predict_many(self, name: Hashable, rows: Sequence[Features], gap: int | None = None) -> list[Any]:
        """`predict` for many rows of one stream: faster, and the same up to rounding."""
        stream, checked = self[name], check_gap(gap)
        if _count("row", rows) < chunks.FEWEST_ROWS or not stream.cache.bank:
            return [self.predict([name], [row], [gap])[0] for row in rows]
        queries = [stream.query(row, checked) for row in rows]
        return [self._presented(stream, answer) for answer in chunks.predict(stream.cache.bank, queries)]

    def learn_many(self, name: Hashable, rows: Sequence[Features], labels: Sequence[Hashable]) -> None:
        """`learn` for many rows of one stream: faster, and the same up to rounding."""
        if _count("row", rows) < chunks.FEWEST_ROWS or len(rows) != _count("label", labels):
            return self.learn([name] * len(rows), rows, labels)
        errors, pairs = {}, enumerate(zip(rows, labels, strict=True))
        while part := list(islice(pairs, ROWS_AT_ONCE)):
            draft, examples = replace(self[name], encoder=deepcopy(self[name].encoder)), []
            for index, (row, label) in part:
                try:
                    examples.append(self._example(draft, row, label))
                except InputError as error:
                    errors[index] = error
                except Exception:  # of a value's own, which costs the earlier rows nothing
                    self._adopt(name, draft, examples)
                    raise
            self._adopt(name, draft, examples)
        if errors:
            raise RowsRefused(errors)

    def _adopt(self, name: Hashable, draft: PooledStream, examples: list[Example]) -> None:
        """An interrupt takes effect before all of the examples or after them."""
        if examples:
            store, stream = chunks.learn(self.banks, examples), self[name]
            self.banks.run(lambda: [store, lambda: vars(stream).update(vars(draft))])

    def snapshot(self, name: Hashable, **extra: Any) -> bytes:
        """The stream as a safetensors file, with any extra JSON values in its header."""
        tensors, header = self.contents(name)
        if taken := extra.keys() & {*header, *tensorfile.STAMP}:
            raise InputError(f"a snapshot's header already has {', '.join(sorted(taken))}")
        return tensorfile.pack("snapshot", SNAPSHOT_VERSION, tensors, extra | header)

    def contents(self, name: Hashable) -> tensorfile.Contents:
        """All that `open` needs to resume the stream. The tensors are views of the live cache."""
        stream, checkpoint = self[name], self.setup.checkpoint
        header = {
            "checkpoint": {"name": checkpoint.name, "fingerprint": checkpoint.fingerprint},
            "task": self.setup.model.config.task,
            "budget": self.setup.budget,
            "size": [stream.cache.columns, stream.cache.classes],
            "pinned": self.setup.model.mask.pinned,
            "encoder": stream.encoder.state(),
            "labels": stream.labels.state(),
        }
        return tensorfile.Contents(self.banks.tensors(stream.cache), header)

    def _relearn(self, tensors: State, header: dict[str, Any], columns: int, classes: int) -> Cache:
        self.setup.shape(columns, classes)  # refuses a stream that the checkpoint has no room for
        cache, written = self.banks.new_cache(), int(tensors.get("written", 0))
        try:
            if written:
                self.banks.finish()
                self.banks.grow(cache, columns, classes)
                rows, labels = stored_rows(tensors, header, columns, classes)
                old = read_memory(cache.memory, tensors)
                cache.memory = cache.memory.relearned(old, but_last=len(labels))
                examples = [Example(cache, x, x, y) for x, y in zip(rows, labels.tolist(), strict=True)]
                self.banks.run(chunks.learn(self.banks, examples))
                cache.memory = cache.memory.with_tallies_of(old, classes)
        except BaseException:
            self.banks.finish()
            self.banks.release(cache)
            raise
        cache.lateness = read_lateness(tensors).moved(written - cache.written)
        return cache

    def __getstate__(self) -> tuple[Any, ...]:
        contents = ((name, *self.contents(name)) for name in self)
        streams = [(name, to_arrays(tensors), json.dumps(header)) for name, tensors, header in contents]
        return SNAPSHOT_VERSION, self.setup, self.banks.fast, streams

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        tensorfile.check_version("snapshot", SNAPSHOT_VERSION, state[0], "the pickle")
        _, self.setup, fast, streams = state
        self.banks, self.streams = Banks(self.setup, fast), {}
        for name, arrays, header in streams:
            self.open(name, tensorfile.Contents(from_arrays(arrays), json.loads(header)))


def stored_rows(tensors: State, header: dict[str, Any], columns: int, classes: int) -> tuple[np.ndarray, ...]:
    """A snapshot's raw rows and their class numbers or targets, oldest first. This needs no weights."""
    written, pinned = int(tensors["written"]), header.get("pinned", 0)
    raw = tensors["raw"][0].cpu().numpy()
    ring = next(tensors[name] for name in ("targets", "labels", "long_values") if name in tensors)
    labels = ring[0, :, :classes].cpu().numpy()
    held = written if written <= len(labels) else len(labels) - pinned
    numbers = np.arange(written - min(held, len(raw)), written)
    slots = ring_slots(numbers, len(labels), pinned) if written > len(labels) else numbers
    y = labels[slots, 0] if task_of(header) == "regression" else labels[slots].argmax(1)
    return raw[numbers % len(raw), :columns], y


def _count(kind: str, items: Any) -> int:
    """Text and mappings have a length too, but would be read as their letters or keys."""
    if type(items) is not list and (
        isinstance(items, str | bytes | Mapping | set)
        or not hasattr(items, "__len__")
        or getattr(items, "ndim", 1) != 1
    ):
        raise InputError(f"expected a list with a {kind} for each row, got a {type(items).__name__}")
    return len(items)
