"""StreamClassifier: one cached stream of classes behind River's interface."""

from typing import TYPE_CHECKING, Any

from river import base

from tfmcache.estimator import StreamEstimator

if TYPE_CHECKING:
    import pandas as pd


class StreamClassifier(StreamEstimator, base.Classifier):
    """A pretrained tabular model that learns a stream in its cache and its long memory.

    Parameters
    ----------
    checkpoint
        A shipped checkpoint's name or a file's path. By default, the shipped model.
    budget
        How many rows are stored, 65,536 by default. At or below the window there is no long memory.
    delay
        How many other rows are predicted before a row's label arrives. By default it is worked out.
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

    _task = "classification"

    @property
    def _multiclass(self) -> bool:
        return True

    def predict_proba_one(
        self, x: dict[Any, Any], gap: int | None = None, **unknown: Any
    ) -> dict[Any, float]:
        """Probabilities of every label learned so far: empty before the first. `gap` is this row's delay."""
        return self._answer(x, gap, unknown)

    def predict_proba_many(self, X: "pd.DataFrame") -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._answers(X), index=X.index)

    def predict_many(self, X: "pd.DataFrame") -> "pd.Series":
        import pandas as pd

        return pd.Series([max(p, key=p.__getitem__, default=None) for p in self._answers(X)], index=X.index)
