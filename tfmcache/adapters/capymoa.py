"""A CapyMOA classifier. Importing this starts Java."""

from typing import Any

import numpy as np
from capymoa.base import Classifier

from tfmcache.classifier import StreamClassifier
from tfmcache.errors import InputError
from tfmcache.models.checkpoint import Source


class CapyMOAClassifier(Classifier):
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
        if schema.is_regression():
            raise InputError("the schema's target is a number, and a classifier needs classes")
        super().__init__(schema, random_seed)
        self.model = StreamClassifier(checkpoint, budget, delay, device)

    def __str__(self) -> str:
        return "tfmcache"

    def train(self, instance: Any) -> None:
        if instance.y_index >= 0:  # -1 is a missing label
            self.model.learn_one(dict(enumerate(instance.x.tolist())), int(instance.y_index))

    def predict_proba(self, instance: Any) -> np.ndarray | None:
        """One probability for each class of the schema, or None before the first label."""
        answer = self.model.predict_proba_one(dict(enumerate(instance.x.tolist())))
        return (
            np.array([answer.get(code, 0.0) for code in range(self.schema.get_num_classes())])
            if answer
            else None
        )
