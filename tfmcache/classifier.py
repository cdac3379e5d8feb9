"""StreamClassifier: one cached stream behind River's interface."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from river import base

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.serving.pool import SNAPSHOT_VERSION, StreamPool, read_snapshot
from tfmcache.serving.setup import check_count
from tfmcache.tensorfile import Contents

if TYPE_CHECKING:
    import pandas as pd

STREAM = 0  # the name of the pool's only stream


class StreamClassifier(base.Classifier):
    """A pretrained tabular model that learns a stream in its cache, with no gradient steps.

    Parameters
    ----------
    checkpoint
        A shipped checkpoint's name or a file's path. By default, the shipped model.
    budget
        How many rows the cache holds. By default, and at most, the model's window.
    delay
        How many other rows are predicted before a row's label arrives.
    device
        "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.

    Examples
    --------
    >>> model = StreamClassifier()
    >>> for hour in range(200):
    ...     model.learn_one({"hour": hour % 24}, "day" if 6 <= hour % 24 < 20 else "night")
    >>> model.predict_one({"hour": 8})
    'day'
    """

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        budget: int | None = None,
        delay: int = 0,
        device: str | None = None,
    ) -> None:
        self.checkpoint, self.budget, self.device = checkpoint, budget, device
        self.delay = check_count("the delay", delay, 0)
        self._pool = StreamPool(checkpoint, budget, device)
        self._pool.open(STREAM)

    @property
    def _multiclass(self) -> bool:
        return True

    def learn_one(self, x: dict[Any, Any], y: Any) -> None:
        self._pool.learn([STREAM], [x], [y])

    def predict_proba_one(self, x: dict[Any, Any], **_: Any) -> dict[Any, float]:
        """Probabilities of every label learned so far: empty before the first."""
        return self._pool.predict([STREAM], [x], [self.delay])[0]

    def learn_many(self, X: "pd.DataFrame", y: "pd.Series") -> None:
        """Learn the rows in order."""
        self._pool.learn([STREAM] * len(X), X.to_dict("records"), list(y))

    def predict_proba_many(self, X: "pd.DataFrame") -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame([self.predict_proba_one(x) for x in X.to_dict("records")], index=X.index)

    def predict_many(self, X: "pd.DataFrame") -> "pd.Series":
        import pandas as pd

        return pd.Series([self.predict_one(x) for x in X.to_dict("records")], index=X.index)

    def save(self, path: str | Path) -> None:
        """Write the stream's state. The weights are named in it, not copied."""
        write_atomically(Path(path), self._pool.snapshot(STREAM, delay=self.delay))

    @classmethod
    def load(cls, path: str | Path, checkpoint: str | Path | None = None, device: str | None = None) -> Self:
        """Resume a saved stream. Name the checkpoint only if its file has moved."""
        snapshot = read_snapshot(Path(path).read_bytes(), str(path))
        header = snapshot.header
        model = cls(
            checkpoint or header["checkpoint"]["name"], header["budget"], header.get("delay", 0), device
        )
        model._pool.close(STREAM)
        model._pool.open(STREAM, snapshot)
        return model

    def __getstate__(self) -> dict[str, Any]:
        # Plain arrays and text: equal states give equal pickles, which River checks, and need no GPU.
        tensors, header = self._pool.contents(STREAM)
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        return self.__dict__ | {"_pool": (SNAPSHOT_VERSION, arrays, json.dumps(header))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, arrays, header = state["_pool"]
        if version != SNAPSHOT_VERSION:
            raise InputError(f"the pickle has format {version}, but this tfmcache reads {SNAPSHOT_VERSION}")
        contents = Contents({name: torch.tensor(array) for name, array in arrays.items()}, json.loads(header))
        self.__dict__ = state | {"device": state["device"] if torch.cuda.is_available() else "cpu"}
        self._pool = StreamPool(contents.header["checkpoint"]["name"], self.budget, self.device)
        self._pool.open(STREAM, contents)
