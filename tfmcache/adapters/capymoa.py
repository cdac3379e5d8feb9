"""A CapyMOA classifier and regressor. Importing this starts Java."""

from typing import Any

import numpy as np
from capymoa.base import Classifier, Regressor

from tfmcache.classifier import StreamClassifier
from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source
from tfmcache.regressor import StreamRegressor


class _Learner:
    """For CapyMOA's prequential evaluations. Nothing is random, so any seed gives the same."""

    def __init__(
        self,
        schema: Any,
        random_seed: int = 1,
        checkpoint: Source = None,
        budget: int | None = None,
        delay: int | None = None,
        device: str | None = None,
    ) -> None:
        if schema.is_regression() != isinstance(self, Regressor):
            kind, fitting = ("number", "Regressor") if schema.is_regression() else ("class", "Classifier")
            raise InputError(f"the schema's target is a {kind}, so it needs CapyMOA{fitting}")
        super().__init__(schema, random_seed)  # type: ignore[call-arg]
        estimator = StreamRegressor if schema.is_regression() else StreamClassifier
        self.model: Any = estimator(checkpoint, budget, delay, device)

    def __str__(self) -> str:
        return "tfmcache"


class CapyMOAClassifier(_Learner, Classifier):
    __init__ = _Learner.__init__  # CapyMOA records the arguments only of a class's own

    def train(self, instance: Any) -> None:
        if instance.y_index >= 0:  # -1 is a missing label
            self.model.learn_one(_features(instance), int(instance.y_index))

    def predict_proba(self, instance: Any) -> np.ndarray | None:
        """One probability for each class of the schema, or None before the first label."""
        answer = self.model.predict_proba_one(_features(instance))
        classes = range(self.schema.get_num_classes())
        return np.array([answer.get(code, 0.0) for code in classes]) if answer else None


class CapyMOARegressor(_Learner, Regressor):
    __init__ = _Learner.__init__

    def train(self, instance: Any) -> None:
        if not np.isnan(instance.y_value):  # NaN is a missing target
            self.model.learn_one(_features(instance), instance.y_value)

    def predict(self, instance: Any) -> float:
        return self.model.predict_one(_features(instance))


def _features(instance: Any) -> dict[int, float]:
    return dict(enumerate(instance.x.tolist()))
