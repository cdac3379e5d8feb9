"""Adapters over the stream learners of CapyMOA, River and SAMLB."""

from numbers import Real
from typing import Any

import numpy as np

from tfmcache.evaluation.learners import Learner, Task, one_hot
from tfmcache.evaluation.learners.simple import Majority


class CapyMOA(Learner):
    """The class `model` of `capymoa.classifier`. Importing it starts Java."""

    def __init__(self, task: Task, model: str, **options: Any) -> None:
        from capymoa import classifier
        from capymoa.core import Instance, LabeledInstance
        from capymoa.stream import Schema

        # MOA's trees split a nominal column by value and a numeric one by threshold.
        sizes = {f"x{column}": size for column, size in task.nominal.items()} | {"class": task.classes}
        self.schema = Schema.from_custom(
            features=[*(f"x{column}" for column in range(task.columns)), "class"],
            target="class",
            categories={name: [str(value) for value in range(size)] for name, size in sizes.items()},
        )
        self.model = getattr(classifier, model)(schema=self.schema, random_seed=task.seed, **options)
        self.query, self.example = Instance.from_array, LabeledInstance.from_array
        # The votes of ARF and SRP overflow on about one row in a hundred, and CapyMOA then gives no answer.
        # Its own evaluator scores that as class 0; the class frequencies keep the log-loss fair as well.
        self.majority = Majority(task)

    def predict(self, x: np.ndarray) -> np.ndarray:
        probabilities = self.model.predict_proba(self.query(self.schema, x))
        return self.majority.predict(x) if probabilities is None else probabilities

    def learn(self, x: np.ndarray, y: int) -> None:
        self.model.train(self.example(self.schema, x, y))
        self.majority.learn(x, y)


class Dicts(Learner):
    """Any model with River's `predict_proba_one` and `learn_one`."""

    def __init__(self, task: Task, model: Any) -> None:
        self.model = model
        self.names = [f"x{column}" for column in range(task.columns)]
        self.classes = task.classes

    def features(self, x: Any) -> dict[str, Any]:
        return x if isinstance(x, dict) else dict(zip(self.names, x.tolist(), strict=True))

    def predict(self, x: np.ndarray) -> np.ndarray:
        answer = self.model.predict_proba_one(self.features(x))
        return np.array([answer.get(label, 0.0) for label in range(self.classes)])

    def learn(self, x: np.ndarray, y: int) -> None:
        self.model.learn_one(self.features(x), y)


class RiverForest(Dicts):
    """River's adaptive random forest, which has ten trees by default."""

    def __init__(self, task: Task, **options: Any) -> None:
        from river.forest import ARFClassifier

        # Codes stay numbers: declaring a column nominal makes this forest ten times slower.
        super().__init__(task, ARFClassifier(seed=task.seed, **options))


class Logistic(Dicts):
    """River's logistic regression with AdaGrad, on standardised numbers and one-hot categories."""

    reads_raw_values = True

    def __init__(self, task: Task, lr: float = 0.1) -> None:
        from river import compose, linear_model, multiclass, optim, preprocessing

        def one_hot_text(x: dict[str, Any]) -> dict[str, float]:
            return {f"{name}={value}": 1.0 for name, value in x.items() if isinstance(value, str)}

        def present_numbers(x: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in x.items() if isinstance(value, Real) and value == value}

        model: Any = linear_model.LogisticRegression(optim.AdaGrad(lr))
        numbers = compose.FuncTransformer(present_numbers) | preprocessing.StandardScaler()
        super().__init__(
            task,
            (numbers + one_hot_text) | (multiclass.OneVsRestClassifier(model) if task.classes > 2 else model),
        )


class NaiveBayes(Dicts):
    """The class `kind` of `river.naive_bayes`, on the words of all text values."""

    reads_raw_values = True

    def __init__(
        self, task: Task, kind: str = "MultinomialNB", alpha: float = 1.0, tfidf: bool = False
    ) -> None:
        from river import feature_extraction, naive_bayes

        words = feature_extraction.TFIDF() if tfidf else feature_extraction.BagOfWords()
        super().__init__(task, words | getattr(naive_bayes, kind)(alpha=alpha))

    def features(self, x: Any) -> Any:
        return " ".join(value for value in super().features(x).values() if isinstance(value, str))


class AutoML(Dicts):
    """The class `model` of `samlb.framework.classification`, whose shared interface names a class only."""

    def __init__(self, task: Task, model: str, **options: Any) -> None:
        from samlb.framework import classification

        super().__init__(task, getattr(classification, model)(seed=task.seed, **options))

    def predict(self, x: np.ndarray) -> np.ndarray:
        return one_hot(self.model.predict_one(self.features(x)))
