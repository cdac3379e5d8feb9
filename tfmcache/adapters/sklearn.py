"""A scikit-learn classifier and regressor with `partial_fit`."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tfmcache.classifier import StreamClassifier
from tfmcache.errors import InputError
from tfmcache.estimator import STREAM
from tfmcache.limits import MAX_CLASSES
from tfmcache.models.checkpoint import Source
from tfmcache.regressor import StreamRegressor
from tfmcache.serving.pool import check_levels
from tfmcache.streams.labels import read_target

RAW_VALUES = {"dtype": None, "ensure_all_finite": False}  # text, dates and missing values are welcome


class _Adapter(BaseEstimator):
    """Rows are learned in their order, as a stream. The arguments are StreamClassifier's."""

    def __init__(
        self,
        checkpoint: Source = None,
        budget: int | None = None,
        delay: int | None = None,
        device: str | None = None,
    ) -> None:
        self.checkpoint, self.budget, self.delay, self.device = checkpoint, budget, delay, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        return self._learn(X, y, restart=True)

    def _answers(self, X: Any) -> list[Any]:
        check_is_fitted(self, "model_")
        rows = _as_dicts(validate_data(self, _keep_types(X), reset=False, **RAW_VALUES))
        gap = self.model_.delay if self.delay is None else self.delay
        return self.model_._pool.predict_many(STREAM, rows, gap)

    def _labels(self, y: np.ndarray, classes: Any) -> tuple[list[Any], dict[str, Any]]:
        """What the stream learns, and any fitted attributes."""
        raise NotImplementedError

    def _learn(self, X: Any, y: Any, restart: bool, classes: Any = None) -> Self:
        estimator = StreamRegressor if isinstance(self, RegressorMixin) else StreamClassifier
        model = estimator(**self.get_params()) if restart else self.model_
        for name in ("checkpoint", "budget", "device"):
            if getattr(self, name) != getattr(model, name):
                raise InputError(f"the {name} has changed since the first call; `fit` starts a new stream")
        checked = clone(self) if restart else self  # a refused `fit` leaves the fitted model whole
        X, y = validate_data(checked, _keep_types(X), y, reset=restart, **RAW_VALUES)
        labels, fitted = self._labels(y, classes)
        if restart:
            kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
            self.__dict__ = kept | vars(checked) | fitted | {"model_": model}
        self.model_._pool.learn_many(STREAM, _as_dicts(X), labels)
        return self


class SklearnClassifier(ClassifierMixin, _Adapter):
    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        is_first = not hasattr(self, "model_")
        if is_first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit")
        if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}")
        return self._learn(X, y, is_first, classes if is_first else self.classes_)

    def predict_proba(self, X: Any) -> np.ndarray:
        answers = self._answers(X)
        return np.array([[answer.get(code, 0.0) for code in range(len(self.classes_))] for answer in answers])

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _labels(self, y: np.ndarray, classes: Any) -> tuple[list[Any], dict[str, Any]]:
        check_classification_targets(y)
        classes = np.unique(y if classes is None else classes)
        if len(classes) > MAX_CLASSES:
            raise InputError(f"{len(classes)} classes are more than the limit of {MAX_CLASSES}")
        if len(undeclared := np.setdiff1d(y, classes)):
            raise InputError(f"y has labels that are not in classes: {undeclared.tolist()}")
        return np.searchsorted(classes, y).tolist(), {"classes_": classes}


class SklearnRegressor(RegressorMixin, _Adapter):
    def partial_fit(self, X: Any, y: Any) -> Self:
        return self._learn(X, y, restart=not hasattr(self, "model_"))

    def predict(self, X: Any) -> np.ndarray:
        return np.array([forecast.mean for forecast in self._answers(X)])

    def predict_quantiles(self, X: Any, levels: Iterable[float]) -> np.ndarray:
        """(rows, levels)."""
        checked = check_levels(levels)
        return np.array([forecast.quantiles(checked) for forecast in self._answers(X)])

    def _labels(self, y: np.ndarray, classes: Any) -> tuple[list[Any], dict[str, Any]]:
        return list(map(read_target, y.tolist())), {}


def _keep_types(X: Any) -> Any:
    """NumPy would turn the numbers of mixed rows into text, and cannot join dates with numbers."""
    if isinstance(X, list):
        return np.array(X, dtype=object)
    return X.astype(object) if hasattr(X, "columns") and hasattr(X, "astype") else X


def _as_dicts(X: np.ndarray) -> list[dict[int, Any]]:
    return [dict(enumerate(row)) for row in (X.tolist() if X.dtype.kind in "fiub" else X)]
