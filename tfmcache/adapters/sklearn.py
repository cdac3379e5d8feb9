"""A scikit-learn classifier with `partial_fit`."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from tfmcache.classifier import StreamClassifier
from tfmcache.errors import InputError
from tfmcache.estimator import STREAM
from tfmcache.limits import MAX_CLASSES
from tfmcache.models.checkpoint import Source

RAW_VALUES = {"dtype": None, "ensure_all_finite": False}  # text, dates and missing values are welcome


class SklearnClassifier(ClassifierMixin, BaseEstimator):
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
        return self._learn(X, y, None, restart=True)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        is_first = not hasattr(self, "model_")
        if is_first and classes is None:
            raise InputError("classes must be passed on the first call to partial_fit")
        if not is_first and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise InputError(f"classes={classes!r} is not the same as on the first call: {self.classes_!r}")
        return self._learn(X, y, classes if is_first else self.classes_, restart=is_first)

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        rows = _as_dicts(validate_data(self, _keep_types(X), reset=False, **RAW_VALUES))
        answers = self.model_._pool.predict_many(
            STREAM, rows, self.model_.delay if self.delay is None else self.delay
        )
        return np.array([[answer.get(code, 0.0) for code in range(len(self.classes_))] for answer in answers])

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _learn(self, X: Any, y: Any, classes: Any, restart: bool) -> Self:
        model = StreamClassifier(**self.get_params()) if restart else self.model_
        for name in ("checkpoint", "budget", "device"):
            if getattr(self, name) != getattr(model, name):
                raise InputError(f"the {name} has changed since the first call; `fit` starts a new stream")
        checked = clone(self) if restart else self  # a refused `fit` leaves the fitted model whole
        X, y = validate_data(checked, _keep_types(X), y, reset=restart, **RAW_VALUES)
        check_classification_targets(y)
        classes = np.unique(y if classes is None else classes)
        if len(classes) > MAX_CLASSES:
            raise InputError(f"{len(classes)} classes are more than the limit of {MAX_CLASSES}")
        if len(undeclared := np.setdiff1d(y, classes)):
            raise InputError(f"y has labels that are not in classes: {undeclared.tolist()}")
        if restart:
            kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
            self.__dict__ = kept | vars(checked) | {"classes_": classes, "model_": model}
        self.model_._pool.learn_many(STREAM, _as_dicts(X), np.searchsorted(classes, y).tolist())
        return self


def _keep_types(X: Any) -> Any:
    """NumPy would turn the numbers of mixed rows into text, and cannot join dates with numbers."""
    if isinstance(X, list):
        return np.array(X, dtype=object)
    return X.astype(object) if hasattr(X, "columns") and hasattr(X, "astype") else X


def _as_dicts(X: np.ndarray) -> list[dict[int, Any]]:
    return [dict(enumerate(row)) for row in (X.tolist() if X.dtype.kind in "fiub" else X)]
