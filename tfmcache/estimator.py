"""What StreamClassifier and StreamRegressor share: a pool with one stream, and its saving and loading."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.models import scaling
from tfmcache.models.checkpoint import UNTRAINED
from tfmcache.models.tensorfile import Contents
from tfmcache.serving.pool import StreamPool, read_snapshot, task_of
from tfmcache.serving.setup import DEFAULT_CHECKPOINTS, Setup, check_count, find_checkpoint, usable_device
from tfmcache.serving.stream import from_arrays

if TYPE_CHECKING:
    import pandas as pd

STREAM = 0  # the name of the pool's only stream


class StreamEstimator:
    _task: str

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        budget: int | None = None,
        delay: int | None = None,
        device: str | None = None,
    ) -> None:
        self.checkpoint, self.budget, self.device = checkpoint, budget, device
        self.delay = None if delay is None else check_count("the delay", delay, 0)
        self._pool = StreamPool(self._source(checkpoint), budget, device)
        self._pool.setup.require_task(self._task, type(self).__name__)
        self._pool.open(STREAM)

    @classmethod
    def _source(cls, checkpoint: str | Path | None) -> str | Path:
        shipped = DEFAULT_CHECKPOINTS[cls._task]
        if checkpoint == UNTRAINED and shipped != "default":
            return f"{UNTRAINED}:{shipped}"
        return shipped if checkpoint is None else checkpoint

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self._pool.learn([STREAM], [x], [y])

    def learn_many(self, X: "pd.DataFrame", y: "pd.Series") -> None:
        """Learn the rows in order."""
        labels: Any = y
        if getattr(y, "ndim", 1) == 2 and y.shape[1] == 1:
            labels = y.iloc[:, 0] if hasattr(y, "iloc") else y[:, 0]
        self._pool.learn_many(STREAM, _as_dicts(X), labels)

    def _answer(self, x: dict[Any, Any], gap: int | None, unknown: dict[str, Any]) -> Any:
        if unknown:
            raise InputError(f"unknown argument {next(iter(unknown))!r}: a prediction takes only x and gap")
        return self._pool.predict([STREAM], [x], [self.delay if gap is None else gap])[0]

    def _answers(self, X: "pd.DataFrame") -> list[Any]:
        return self._pool.predict_many(STREAM, _as_dicts(X), self.delay)

    def save(self, path: str | Path) -> None:
        """Write the stream's state, for its owner's eyes if the file is new. The weights are only named."""
        write_atomically(Path(path), self._pool.snapshot(STREAM, delay=self.delay), private=True)

    @classmethod
    def load(
        cls,
        path: str | Path,
        checkpoint: str | Path | None = None,
        device: str | None = None,
        relearn: bool = False,
        budget: int | None = None,
    ) -> Self:
        """Resume a saved stream. Name the checkpoint only if its file has moved.

        With `relearn`, the stored rows are learned anew by `checkpoint` (the shipped model by default), and
        `budget` may change. It stays if it was small, and otherwise becomes that checkpoint's default.
        """
        snapshot = read_snapshot(Path(path).read_bytes(), str(path))
        header = snapshot.header
        if task_of(header) != cls._task:
            other = "StreamRegressor" if cls._task == "classification" else "StreamClassifier"
            raise InputError(f"{path} holds a {task_of(header)} stream: open it with {other}.load")
        if not relearn:
            checkpoint = find_checkpoint(**header["checkpoint"]) if checkpoint is None else checkpoint
            setup = Setup.load(cls._source(checkpoint), None, device)
            setup.require_task(cls._task, cls.__name__)
            setup.require(**header["checkpoint"])
            budget = header["budget"] if budget is None else budget
        elif budget is None and header["budget"] < scaling.WINDOW:
            budget = min(header["budget"], Setup.load(cls._source(checkpoint), None, device).budget)
        delay = header.get("delay")
        if relearn and not delay and "size" not in header:  # format 1, whose default was 0
            delay = None
        model = cls(checkpoint, budget, delay, device)
        model._pool.close(STREAM)
        model._pool.open(STREAM, snapshot, relearn)
        return model

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = state | {"device": usable_device(state["device"])}
        if isinstance(state["_pool"], tuple):  # format 1, which took any budget and used at most the window
            _, arrays, text = state["_pool"]
            header = json.loads(text)
            pool = StreamPool(find_checkpoint(**header["checkpoint"]), header["budget"], state["device"])
            pool.open(STREAM, Contents(from_arrays(arrays), header))
            state |= {"_pool": pool, "budget": state["budget"] and header["budget"]}
        self.__dict__ = state


def _as_dicts(X: "pd.DataFrame") -> list[dict[Any, Any]]:
    import pandas as pd

    if not isinstance(X, pd.DataFrame):
        raise InputError(f"expected a pandas frame, got a {type(X).__name__}")
    if not X.columns.is_unique:
        raise InputError(f"two columns are named {X.columns[X.columns.duplicated()][0]!r}")
    return X.to_dict("records")
