"""One slice of a shard's work: streams take turns, share model steps, and are committed together."""

import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfmcache.errors import InputError
from tfmcache.limits import INTERVAL, MAX_COLUMNS
from tfmcache.models.schedule import REFRESH_PERIOD
from tfmcache.server.entries import Damage, Event, KeptRow
from tfmcache.server.messages import Delete, Inspect, Label, Learn, Operation, Predict, Refusal, Result
from tfmcache.server.profile import Coverage, Errors, Hits, Profile
from tfmcache.server.residents import Resident, Residents
from tfmcache.server.settings import SLICE_SECONDS
from tfmcache.server.store import logger
from tfmcache.serving.pool import RowsRefused
from tfmcache.streams.labels import read_target, refuse_fractions
from tfmcache.streams.values import RowEncoder

STEP_COLUMNS = 640  # in all the rows of one model step, which cannot be interrupted
NARROW = 10  # a row counts as at least this many columns
VALUE_COLUMNS = 10  # no value takes more, which spares most rows a trial of their width
LEVELS = [INTERVAL[0], 0.5, INTERVAL[1]]  # of a regression's quantiles, unless others are asked for

_FAILED = Refusal(500, "the operation failed; see the server's log").result
_START_REGRESSION = "start a stream with 'task': 'regression'"
_ROW_ID = re.compile(r"([0-9a-f]{16})-([1-9][0-9]*)")


@dataclass
class _Work:
    """A row for the model: an accepted operation, or with none, an entry of the log to replay."""

    resident: Resident
    event: Event
    operation: Any = None
    logged_bytes: int = 0  # of a replayed entry
    coverage: Coverage | None = None
    number: int = 0  # of the row that a label is for
    guesses: Any = None
    left_out: int = 0  # features that the stream has no room for

    @property
    def name(self) -> str:
        return self.resident.profile.name


class Turns:
    def __init__(self, residents: Residents, suspects: set[str]) -> None:
        """`suspects` were in a step that failed, and next step alone so that only the culprit fails."""
        self.residents, self.suspects = residents, suspects
        self.store, self.settings, self.entries = residents.store, residents.settings, residents.store.entries
        self.results: dict[str, list[Result]] = {}
        self.changed: dict[str, Profile] = {}
        self.created: set[str] = set()
        self.stopped: set[str] = set()  # they get no further turn in this slice
        self.scores: list[tuple[str, Hits | Errors | Coverage]] = []

    def run(self, queues: Mapping[str, Sequence[Operation]]) -> dict[str, list[Result]]:
        """The results of the first operations of each stream that had a turn."""
        deadline, order = time.monotonic() + SLICE_SECONDS, deque(queues)
        step: dict[str, _Work] = {}
        columns = 0
        while order:
            name = order[0]
            if name in step or columns >= STEP_COLUMNS or (step and name in self.suspects):
                self._step(list(step.values()))
                step, columns = {}, 0
            if self.results and (time.monotonic() > deadline or self.residents.overfull):
                break
            done = self.results.setdefault(order.popleft(), [])
            if len(done) == len(queues[name]) or name in self.stopped:
                continue
            order.append(name)
            if work := self._take(queues[name][len(done)]):
                step[name] = work
                columns += self._cost(work)
        self._step(list(step.values()))
        self._commit()
        return self.results

    def _cost(self, work: _Work) -> int:
        """In columns. A refresh costs as much as a whole step, and streams in lockstep all have one due."""
        written = work.resident.stream.cache.written + 1
        if work.name in self.suspects or (work.event.label is not None and written % REFRESH_PERIOD == 0):
            return STEP_COLUMNS
        return max(NARROW, work.resident.profile.columns, len(work.event.features))

    def counted(self) -> dict[str, float]:
        sums: dict[str, float] = {}
        for kind in (Hits, Errors, Coverage):
            columns = zip(*(counts for _, counts in self.scores if type(counts) is kind), strict=True)
            sums |= zip(kind._fields, map(sum, columns), strict=False)
        return sums

    def _commit(self) -> None:
        for profile in self.store.commit(list(self.changed.values())):
            self.residents.drop(profile.name)  # its cache is ahead of the disk
            self.results[profile.name] = [self._failure(profile.name)] * len(self.results[profile.name])
            self.scores = [score for score in self.scores if score[0] != profile.name]
        for name in self.stopped | (self.created - self.changed.keys()):  # those had their first row refused
            self.residents.drop(name)

    def _failure(self, name: str) -> Result:
        if cause := self.store.damaged.get(name):
            detail = f"the stream {name!r} is damaged: {cause}. Restore a backup, or delete the stream"
            return Refusal(500, detail).result
        return Refusal(503, f"the store cannot be written: {self.store.write_error}").result

    def _take(self, operation: Operation) -> _Work | None:
        """The work for the model. Where none is needed, the operation is answered here."""
        name = operation.stream
        try:
            accepted = self._accept(operation)
        except Refusal as refusal:
            accepted = refusal.result
        except Damage as damage:
            self.store.mark_damaged(name, damage)
            self.residents.drop(name)
            accepted = self._failure(name)
        except Exception:
            logger.exception("An operation on %r failed", name)
            self.stopped.add(name)
            accepted = _FAILED
        if isinstance(accepted, _Work):
            return accepted
        self.results[name].append(accepted)
        return None

    def _accept(self, operation: Operation) -> _Work | Result:
        name = operation.stream
        if name in self.store.damaged:
            raise Damage
        if resident := self.residents.streams.get(name):
            profile = resident.profile
        elif name in self.store:
            profile = self.store.find(name)
        elif isinstance(operation, Predict) and not operation.keep:
            _check_task(profile := Profile(name, 0, operation.task or Profile.task), operation)
            return _prediction(profile, operation, None, operation.gap or 0)[0]
        elif isinstance(operation, Predict | Learn):
            profile = self._create(name)
            profile.task = operation.task or profile.task
        else:
            raise Refusal(404, f"no stream is named {name!r}")

        assert not isinstance(operation, Delete)
        if isinstance(operation, Inspect):
            return {"status": 200, **profile.describe(), "in_memory": resident is not None}
        if not isinstance(operation, Label):
            _check_task(profile, operation)
        label = None if isinstance(operation, Predict) else _read_label(profile, operation.label)
        if isinstance(operation, Label):
            number, row = self._find_row(profile, operation.id)
            if row.features is None and row.label != label:
                raise Refusal(409, f"the row {operation.id} was already learned with the label {row.label!r}")
            if row.features is None:
                return _receipt(profile, applied=False)
        elif isinstance(operation, Learn) and self._is_repeat(profile, operation):
            return _receipt(profile, applied=False)

        resident = self.residents.use(profile)
        if resident.applied < profile.logged:
            event, size = self.residents.next_logged(resident)
            return _Work(resident, event, logged_bytes=size)
        if isinstance(operation, Label):
            assert row.features is not None
            event = Event(row.features, label)
            return _Work(resident, event, operation, number=number, guesses=row.guesses)
        encoder, features = resident.stream.encoder, operation.features
        if isinstance(operation, Learn):
            event = Event(features, label)
        else:
            event = Event(features, gap=profile.gap if operation.gap is None else operation.gap)
            if not operation.keep:
                return _Work(resident, event, operation)
        unknown, missing = encoder.count_unusable(features)
        if isinstance(operation, Predict):
            if unknown and (refusal := _too_wide(encoder, features)):  # now, and not when its label comes
                raise Refusal(422, refusal)
            self._expire_rows(profile)
        coverage = Coverage(1, len(features), unknown, missing) if profile.learned else None
        return _Work(resident, event, operation, coverage=coverage)

    def _create(self, name: str) -> Profile:
        if len(self.store) + len(self.created) >= self.settings.max_streams:
            limit = f"{self.settings.max_streams:,}"
            raise Refusal(507, f"the limit of {limit} streams is reached (--max-streams)")
        self.created.add(name)
        return self.store.create(name)

    def _find_row(self, profile: Profile, row_id: str) -> tuple[int, KeptRow]:
        parts = _ROW_ID.fullmatch(row_id)
        if not parts or int(parts[1], 16) != profile.uid or (number := int(parts[2])) > profile.predicted:
            raise Refusal(404, f"the stream {profile.name!r} gave no row the id {row_id!r}")
        if number <= profile.forgotten:
            raise Refusal(
                410,
                f"the row {row_id} has expired: a stream keeps its newest {self.settings.max_waiting:,}"
                " rows (--max-waiting). If it had no label yet, send its features and label to /learn",
            )
        return number, KeptRow(*self.entries.get("rows", profile.uid, number))

    def _expire_rows(self, profile: Profile) -> None:
        """Make room for one more. After --max-waiting was lowered, the excess goes a hundred at a time."""
        for _ in range(min(100, profile.predicted + 1 - self.settings.max_waiting - profile.forgotten)):
            waited = KeptRow(*self.entries.get("rows", profile.uid, profile.forgotten + 1)).label is None
            profile.forgotten += 1
            profile.waiting, profile.expired = profile.waiting - waited, profile.expired + waited
            self.entries.remove("rows", profile.uid, profile.forgotten)
            self.changed[profile.name] = profile

    def _key_entry(self, uid: int, operation: Learn) -> tuple[int, int]:
        content = sorted(operation.features.items()), operation.label
        return self.entries.fingerprint(uid, operation.key), self.entries.fingerprint(uid, content)

    def _is_repeat(self, profile: Profile, operation: Learn) -> bool:
        if operation.key is None:
            return False
        key, content = self._key_entry(profile.uid, operation)
        if not self.entries.has("keys", profile.uid, key):
            oldest = profile.keyed + 1 - self.settings.max_waiting
            if self.entries.has("key_order", profile.uid, oldest):
                self.entries.remove("keys", profile.uid, self.entries.get("key_order", profile.uid, oldest))
                self.entries.remove("key_order", profile.uid, oldest)
            return False
        if self.entries.get("keys", profile.uid, key) != content:
            raise Refusal(409, f"the key {operation.key!r} was already used for another row or label")
        return True

    def _step(self, step: list[_Work]) -> None:
        groups: dict[tuple[bool, str], list[_Work]] = {}
        for work in step:
            groups.setdefault((work.event.label is None, work.resident.profile.task), []).append(work)
        for (asks, _), group in groups.items():
            self._guarded(self._predict if asks else self._learn, group)

    def _guarded(self, run: Callable[[list[_Work]], None], step: list[_Work]) -> None:
        """After an error the caches cannot be trusted: they are dropped, and rebuilt at their next turn."""
        names = {work.name for work in step}
        try:
            run(step)
            self.suspects -= names
        except Exception:
            logger.exception("A model step failed for %s", sorted(names))
            self.stopped |= names
            self.suspects |= names
            if len(step) == 1:
                self.results[step[0].name].append(_FAILED)

    def _predict(self, step: list[_Work]) -> None:
        names, events = [work.name for work in step], [work.event for work in step]
        keep = [work.operation is None or work.operation.keep for work in step]
        answers = step[0].resident.pool.predict(
            names, [e.features for e in events], [e.gap for e in events], keep
        )
        for work, answer in zip(step, answers, strict=True):
            if work.operation is None:
                self.residents.account(work.resident, work.event, work.logged_bytes)
            else:
                result, given = _prediction(work.resident.profile, work.operation, answer, work.event.gap)
                if work.operation.keep:
                    result["id"] = self._keep(work, given)
                self.results[work.name].append(result)

    def _keep(self, work: _Work, given: list[float]) -> str:
        profile = work.resident.profile
        profile.predicted, profile.waiting = profile.predicted + 1, profile.waiting + 1
        row = KeptRow(work.event.features, guesses=profile.guesses(given) if given else None)
        self.entries.put("rows", profile.uid, profile.predicted, row)
        self._log(work)
        return f"{profile.uid:016x}-{profile.predicted}"

    def _learn(self, step: list[_Work]) -> None:
        errors: dict[int, InputError] = {}
        try:
            events = [work.event for work in step]
            step[0].resident.pool.learn(
                [w.name for w in step], [e.features for e in events], [e.label for e in events]
            )
        except RowsRefused as refused:
            errors = refused.errors
        for position, work in enumerate(step):
            error = errors.get(position)
            if work.operation is None and error:
                self.store.mark_damaged(work.name, f"a logged row is refused ({error})")
            elif work.operation is None:
                self.residents.account(work.resident, work.event, work.logged_bytes)
            elif error is None:
                self.results[work.name].append(self._count_label(work))
            elif work.number and (narrower := _without_excess(work.resident.stream.encoder, work)):
                self._learn([narrower])
            else:
                self.results[work.name].append(Refusal(422, str(error)).result)

    def _count_label(self, work: _Work) -> Result:
        profile, label = work.resident.profile, work.event.label
        profile.columns = work.resident.stream.encoder.width
        profile.count_label(label)
        if work.number:
            profile.newest_labelled = max(profile.newest_labelled, work.number)
            profile.waiting -= 1
            self.entries.put("rows", profile.uid, work.number, KeptRow(None, label))
            if work.guesses:
                self._score(profile, profile.score(*work.guesses))
        else:
            profile.newest_labelled = profile.predicted  # a row that brings its label is the newest of all
            if work.operation.key is not None:
                profile.keyed += 1
                key, content = self._key_entry(profile.uid, work.operation)
                self.entries.put("keys", profile.uid, key, content)
                self.entries.put("key_order", profile.uid, profile.keyed, key)
        self._log(work)
        return _receipt(profile, applied=True) | ({"left_out": work.left_out} if work.left_out else {})

    def _log(self, work: _Work) -> None:
        profile = self.changed[work.name] = work.resident.profile
        profile.logged += 1
        size = self.entries.put("log", profile.uid, profile.logged, work.event)
        self.residents.account(work.resident, work.event, size)
        if work.coverage:
            self._score(profile, work.coverage)

    def _score(self, profile: Profile, counts: Hits | Errors | Coverage) -> None:
        profile.add(counts)
        self.scores.append((profile.name, counts))


def _too_wide(encoder: RowEncoder, features: dict[str, Any]) -> str | None:
    """Why the stream could not learn these features, if so."""
    if encoder.width + VALUE_COLUMNS * len(features) <= MAX_COLUMNS:
        return None
    try:
        RowEncoder.from_state(encoder.state()).learn(features)
    except InputError as error:
        return str(error)
    return None


def _without_excess(encoder: RowEncoder, work: _Work) -> _Work | None:
    """A row that got an id can take its label, even if others have since used up the columns it needed."""
    features = work.event.features
    if not _too_wide(encoder, features):
        return None
    known = {name: value for name, value in features.items() if not encoder.count_unusable({name: value})[0]}
    numbers = {name: value for name, value in known.items() if not isinstance(value, str)}
    kept = next(choice for choice in (known, numbers, {}) if not _too_wide(encoder, choice))
    return replace(work, event=work.event._replace(features=kept), left_out=len(features) - len(kept))


def _receipt(profile: Profile, applied: bool) -> Result:
    return {"status": 200, "applied": applied, "learned": profile.learned}


def _check_task(profile: Profile, operation: Predict | Learn) -> None:
    if operation.task not in (None, profile.task):
        raise Refusal(409, f"the task of {profile.name!r} is {profile.task}; use another name, or delete it")
    if isinstance(operation, Predict) and operation.levels is not None and not profile.regresses:
        raise Refusal(422, f"only a regression stream has levels; {_START_REGRESSION}")


def _read_label(profile: Profile, label: Any) -> Any:
    try:
        if profile.regresses:
            return read_target(label)
        if label not in profile.classes:
            refuse_fractions(profile.classes, label)
        return label
    except InputError as error:
        continuous = f"the labels look continuous; send classes as text, or for numbers {_START_REGRESSION}"
        raise Refusal(422, str(error) if profile.regresses else continuous) from None


def _prediction(profile: Profile, asked: Predict, answer: Any, gap: int) -> tuple[Result, list[float]]:
    """The result, and the numbers by which it will be scored."""
    result: Result = {"status": 200, "id": None, "prediction": None}
    if profile.regresses:
        levels, given, quantiles = LEVELS if asked.levels is None else asked.levels, [], []
        if answer is not None:
            low, high, *quantiles = answer.quantiles([*INTERVAL, *levels])
            result["prediction"], given = answer.mean, [answer.mean, low, high]
        return result | {"levels": levels, "quantiles": quantiles, "gap": gap}, given
    # Two lists, because the keys of a JSON object would turn the label 1 into "1".
    classes, given = (list(answer), list(answer.values())) if answer else ([], [])
    result["prediction"] = classes[given.index(max(given))] if given else None
    return result | {"classes": classes, "probabilities": given, "gap": gap}, given
