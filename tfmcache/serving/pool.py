"""Many named streams of raw rows and labels, stepped in batches over one copy of the weights."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfmcache import tensorfile
from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source
from tfmcache.serving.bank import Cache
from tfmcache.serving.setup import Setup
from tfmcache.serving.stream import CachePool
from tfmcache.streams.labels import LabelCodes
from tfmcache.streams.values import RowEncoder

SNAPSHOT_VERSION = 1

Row = Mapping[Any, Any]


@dataclass
class Stream:
    encoder: RowEncoder = field(default_factory=RowEncoder)
    labels: LabelCodes = field(default_factory=LabelCodes)
    cache: Cache = field(default_factory=Cache)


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

    def __init__(
        self,
        checkpoint: Source = None,
        budget: int | None = None,
        device: str | None = None,
        fast: bool = True,
    ) -> None:
        self.setup = Setup.load(checkpoint, budget, device)
        self.caches = CachePool(self.setup, fast)
        self.streams: dict[Hashable, Stream] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self.streams

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.streams)

    def __len__(self) -> int:
        return len(self.streams)

    def __getitem__(self, name: Hashable) -> Stream:
        if name not in self.streams:
            raise InputError(f"no open stream is named {name!r}")
        return self.streams[name]

    def open(self, name: Hashable, snapshot: bytes | tensorfile.Contents | None = None) -> None:
        """Start a stream, or resume one from what `snapshot` returned."""
        if name in self.streams:
            raise InputError(f"the stream {name!r} is already open")
        if isinstance(snapshot, bytes):
            snapshot = read_snapshot(snapshot)
        self.streams[name] = Stream() if snapshot is None else self._resume(*snapshot)

    def close(self, name: Hashable) -> None:
        self.caches.release(self[name].cache)
        del self.streams[name]

    def predict(
        self, names: Sequence[Hashable], rows: Sequence[Row], gaps: Sequence[int] | None = None
    ) -> list[dict[Any, float]]:
        """Probabilities by label, empty before a stream's first label. Changes no later result.

        A gap counts the rows between a query and its stream's newest label.
        """
        gaps = [0] * len(names) if gaps is None else gaps
        if not len(names) == len(rows) == len(gaps) or min(gaps, default=0) < 0:
            raise InputError("expected one row, and one gap of 0 or more, for each name")
        streams = [self[name] for name in names]
        encoded = [stream.encoder.encode(row) for stream, row in zip(streams, rows, strict=True)]
        answers = self.caches.predict([stream.cache for stream in streams], encoded, gaps)
        return [
            dict(zip(s.labels.labels, p.tolist(), strict=True)) for s, p in zip(streams, answers, strict=True)
        ]

    def learn(self, names: Sequence[Hashable], rows: Sequence[Row], labels: Sequence[Hashable]) -> None:
        """A name may repeat: its rows are learned in order. A bad row changes nothing: see RowsRefused."""
        if not len(names) == len(rows) == len(labels):
            raise InputError("expected one row and one label for each name")
        streams = [self[name] for name in names]
        rounds: list[list[tuple[Cache, np.ndarray, int]]] = []
        turns: dict[Cache, int] = {}
        errors = {}
        for index, (stream, row, label) in enumerate(zip(streams, rows, labels, strict=True)):
            try:
                if (code := stream.labels.peek(label)) == len(stream.labels):
                    self.setup.shape(0, code + 1)  # refuses a class that the checkpoint has no room for
                encoded = stream.encoder.learn(row)
            except InputError as error:
                errors[index] = error
                continue
            turn = turns[stream.cache] = turns.get(stream.cache, -1) + 1
            if turn == len(rounds):
                rounds.append([])
            rounds[turn].append((stream.cache, encoded, stream.labels.code(label)))
        for batch in rounds:
            self.caches.learn(*zip(*batch, strict=True))
        if errors:
            raise RowsRefused(errors)

    def snapshot(self, name: Hashable, **extra: Any) -> bytes:
        """The stream as a safetensors file, with any extra JSON values in its header."""
        tensors, header = self.contents(name)
        return tensorfile.pack("snapshot", SNAPSHOT_VERSION, tensors, extra | header)

    def contents(self, name: Hashable) -> tensorfile.Contents:
        """All that `open` needs to resume the stream. The tensors are views of the live cache."""
        stream, checkpoint = self[name], self.setup.checkpoint
        cache = stream.cache
        header = {
            "checkpoint": {"name": checkpoint.name, "fingerprint": checkpoint.fingerprint},
            "budget": self.setup.capacity,
            "encoder": stream.encoder.state(),
            "labels": stream.labels.state(),
        }
        return tensorfile.Contents(cache.bank.read(cache.slot) if cache.bank else {}, header)

    def _resume(self, tensors: dict[str, Any], header: dict[str, Any]) -> Stream:
        saved, loaded = header["checkpoint"], self.setup.checkpoint
        if saved["fingerprint"] != loaded.fingerprint:
            raise InputError(
                f"the snapshot belongs to the checkpoint {saved['name']} ({saved['fingerprint'][:12]}), "
                f"not to {loaded.name} ({loaded.fingerprint[:12]})"
            )
        if header["budget"] != self.setup.capacity:
            raise InputError(f"the snapshot has a budget of {header['budget']}, not {self.setup.capacity}")
        stream = Stream(RowEncoder.from_state(header["encoder"]), LabelCodes.from_state(header["labels"]))
        if tensors:
            stream.cache = Cache(stream.encoder.width, len(stream.labels), int(tensors["written"]))
            self.caches.place(stream.cache, tensors)
        return stream
