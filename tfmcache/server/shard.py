"""Carries out operations on a share of the streams: batched in the pool, and committed together."""

import re
import secrets
import sqlite3
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tfmcache.errors import InputError
from tfmcache.server.messages import Delete, Inspect, Label, Learn, Operation, Predict, Refusal, Result
from tfmcache.server.residents import Residents, cache_bytes
from tfmcache.server.settings import Settings
from tfmcache.server.store import Record, Store
from tfmcache.serving.pool import RowsRefused, StreamPool

_ROW_ID = re.compile(r"([0-9a-f]{16})-([1-9][0-9]*)")


@dataclass
class _Work:
    """An accepted operation that needs the model."""

    index: int
    operation: Any
    record: Record
    features: dict[str, Any]
    number: int | None = None  # of the row that a label is for


class Shard:
    """Use a shard from the thread that made it."""

    def __init__(self, settings: Settings, index: int = 0) -> None:
        self.settings = settings
        self.pool = StreamPool(settings.checkpoint, settings.budget, settings.device)
        made_with = {
            "checkpoint": f"<fingerprint {self.pool.setup.checkpoint.fingerprint[:16]}>",
            "budget": str(self.pool.setup.capacity),
            "shards": str(settings.shards),
        }
        self.store = Store(settings.data / f"shard-{index}.sqlite", made_with)
        self.residents = Residents(self.pool, self.store, settings)
        self.count = self.store.count()

    def run(self, operations: Sequence[Operation]) -> list[Result]:
        """Each stream's operations take effect in order, and all are on disk before any is answered."""
        self.results: dict[int, Result] = {}
        self.records: dict[str, Record | None] = {}
        self.changed: dict[str, Record] = {}
        count = self.count
        try:
            with self.store.transaction():
                for turn in _turns(operations):
                    self._run_turn(turn)
                self._write_records()
                self.residents.evict()
                self.residents.save_due(len(operations))
        except BaseException as error:
            # The caches are now ahead of the disk, so they are rebuilt from it.
            self.count = count
            for key in list(self.residents.streams):
                self.residents.drop(key)
            if isinstance(error, sqlite3.Error):
                raise Refusal(503, f"the store failed: {error}") from error
            raise
        return [self.results[index] for index in range(len(operations))]

    def page(self, after: str, limit: int) -> list[Result]:
        return [self._describe(record) for record in self.store.page(after, limit)]

    def usage(self) -> dict[str, int]:
        return {
            "streams": self.count,
            "resident_streams": len(self.residents.streams),
            "resident_bytes": self.residents.size,
        }

    def close(self) -> None:
        """Snapshots spare the next start a replay of the logs."""
        for key in self.residents.streams:
            with self.store.transaction():
                self.residents.save(key)
        self.store.db.close()

    def _run_turn(self, turn: list[tuple[int, Operation]]) -> None:
        """One operation for each stream, in steps small enough to stay near the memory limit."""
        step: list[_Work] = []
        size = 0
        for index, operation in turn:
            try:
                accepted = self._accept(index, operation)
            except Refusal as refusal:
                accepted = refusal.result
            if not isinstance(accepted, _Work):
                self.results[index] = accepted
                continue
            step.append(accepted)
            columns = max(accepted.record.columns, len(accepted.features))
            size += cache_bytes(self.pool.setup, columns, len(accepted.record.classes))
            if size > self.residents.max_size // 2:
                self._step(step)
                step, size = [], 0
        self._step(step)

    def _accept(self, index: int, operation: Operation) -> _Work | Result:
        """The work for the model, or the result if none is needed."""
        name = operation.stream
        if name not in self.records:
            self.records[name] = self.store.find(name)
        record = self.records[name]
        if isinstance(operation, Predict) and not operation.keep and record is None:
            return _prediction(None, {}, operation.gap or 0)
        if isinstance(operation, Predict | Learn):
            work = _Work(index, operation, record or self._create(name), operation.features)
        elif record is None:
            raise Refusal(404, f"no stream is named {name!r}")
        elif isinstance(operation, Inspect):
            return {"status": 200, **self._describe(record)}
        elif isinstance(operation, Delete):
            self._delete(record)
            return {"status": 200, "deleted": name}
        else:
            number, features, label = self._find_row(record, operation)
            if features is None and label == operation.label:
                return {"status": 200, "applied": False, "learned": record.learned}
            if features is None:
                raise Refusal(409, f"the row {operation.id} was already learned with the label {label!r}")
            work = _Work(index, operation, record, features, number)
        self.residents.use(work.record)
        return work

    def _find_row(self, record: Record, operation: Label) -> tuple[int, Any, Any]:
        parts = _ROW_ID.fullmatch(operation.id)
        if not parts or int(parts[1], 16) != record.key or int(parts[2]) > record.predicted:
            raise Refusal(404, f"the stream {record.name!r} gave no row the id {operation.id!r}")
        if (row := self.store.find_row(record.key, int(parts[2]))) is None:
            raise Refusal(
                410,
                f"the row {operation.id} has expired: a stream keeps its newest {self.settings.max_waiting:,}"
                " rows (--max-waiting). If it had no label yet, send its features and label to /learn",
            )
        return int(parts[2]), *row

    def _step(self, step: list[_Work]) -> None:
        self._predict([work for work in step if work.operation.op == "predict"])
        self._learn([work for work in step if work.operation.op != "predict"])
        self.residents.evict()

    def _predict(self, step: list[_Work]) -> None:
        gaps = [work.record.gap if work.operation.gap is None else work.operation.gap for work in step]
        answers = self.pool.predict([w.record.key for w in step], [w.features for w in step], gaps)
        for work, answer, gap in zip(step, answers, gaps, strict=True):
            row_id = self._keep(work.record, work.features) if work.operation.keep else None
            self.results[work.index] = _prediction(row_id, answer, gap)

    def _keep(self, record: Record, features: dict[str, Any]) -> str:
        self.changed[record.name] = record
        record.predicted, record.waiting = record.predicted + 1, record.waiting + 1
        self.store.add_row(record.key, record.predicted, features)
        if record.predicted > self.settings.max_waiting:
            expired = self.store.expire_rows(record.key, record.predicted - self.settings.max_waiting)
            record.waiting, record.expired = record.waiting - expired, record.expired + expired
        return f"{record.key:016x}-{record.predicted}"

    def _learn(self, step: list[_Work]) -> None:
        errors: dict[int, InputError] = {}
        try:
            self.pool.learn(
                [w.record.key for w in step], [w.features for w in step], [w.operation.label for w in step]
            )
        except RowsRefused as refused:
            errors = refused.errors
        for position, work in enumerate(step):
            if position in errors:
                self.results[work.index] = Refusal(422, str(errors[position])).result
            else:
                self._log(work)
                self.results[work.index] = {"status": 200, "applied": True, "learned": work.record.learned}

    def _log(self, work: _Work) -> None:
        record, stream = work.record, self.pool[work.record.key]
        self.changed[record.name] = record
        record.learned += 1
        record.columns, record.classes = stream.encoder.width, list(stream.labels.labels)
        if work.number is None:
            record.newest_labelled = record.predicted  # a row that brings its label is the newest of all
            self.store.log_row(record, work.features, work.operation.label)
        else:
            record.newest_labelled = max(record.newest_labelled, work.number)
            record.waiting -= 1
            self.store.log_label(record, work.number, work.operation.label)
        self.residents.use(record, learned=1)

    def _create(self, name: str) -> Record:
        if self.count >= self.settings.max_streams:
            raise Refusal(
                507, f"the limit of {self.settings.max_streams:,} streams is reached (--max-streams)"
            )
        self.count += 1
        record = self.records[name] = Record(name, key=secrets.randbits(63))
        return record

    def _delete(self, record: Record) -> None:
        self.count -= 1
        self.records[record.name] = None
        self.changed.pop(record.name, None)
        self.residents.drop(record.key)
        self.store.delete(record)

    def _write_records(self) -> None:
        for record in self.changed.values():
            self.store.put(record)
        for unused in [r for r in self.records.values() if r and not r.predicted and not r.learned]:
            self._delete(unused)  # its first row was refused

    def _describe(self, record: Record) -> Result:
        shown = ("name", "predicted", "learned", "waiting", "expired", "gap", "columns", "classes")
        in_memory = record.key in self.residents.streams
        return {name: getattr(record, name) for name in shown} | {"in_memory": in_memory}


def _turns(operations: Sequence[Operation]) -> list[list[tuple[int, Operation]]]:
    """Every stream's first operation, then every stream's second, and so on."""
    turns: list[list[tuple[int, Operation]]] = []
    taken: Counter[str] = Counter()
    for index, operation in enumerate(operations):
        if taken[operation.stream] == len(turns):
            turns.append([])
        turns[taken[operation.stream]].append((index, operation))
        taken[operation.stream] += 1
    return turns


def _prediction(row_id: str | None, answer: dict[Any, float], gap: int) -> Result:
    # Two lists, because the keys of a JSON object would turn the label 1 into "1".
    return {
        "status": 200,
        "id": row_id,
        "prediction": max(answer, key=answer.__getitem__, default=None),
        "classes": list(answer),
        "probabilities": list(answer.values()),
        "gap": gap,
    }
