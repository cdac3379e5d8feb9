"""Adapters over the stream learners of CapyMOA, River and SAMLB."""

import inspect
import pkgutil
from collections import deque
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from tfmcache.evaluation.learners import Learner, Task, one_hot
from tfmcache.evaluation.learners.simple import Majority


def _moa_schema(task: Task) -> Any:
    """MOA's trees split a nominal column by value and a numeric one by threshold."""
    from capymoa.stream import Schema

    sizes = {f"x{column}": size for column, size in task.nominal.items()} | {"class": task.classes}
    categories = {name: [str(value) for value in range(size)] for name, size in sizes.items() if size}
    return Schema.from_custom(
        [*(f"x{column}" for column in range(task.columns)), "class"], "class", categories
    )


class CapyMOA(Learner):
    """The class `model` of `capymoa.classifier`. Importing it starts Java."""

    def __init__(self, task: Task, model: str, **options: Any) -> None:
        from capymoa import classifier
        from capymoa.core import Instance, LabeledInstance

        self.schema = _moa_schema(task)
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


class Regressor(Learner):
    """A regressor of CapyMOA or River by its import path. `last_target` gives it that as one more column."""

    def __init__(self, task: Task, model: str, last_target: bool = False, **options: Any) -> None:
        build = _moa_regressor if model.startswith("capymoa") else _river_regressor
        task = replace(task, columns=task.columns + last_target)
        self.ask, self.teach = build(task, pkgutil.resolve_name(model), **options)
        self.targets: deque[float] = deque(maxlen=(task.delay + 1) * last_target)

    def predict(self, x: np.ndarray) -> np.ndarray:
        if self.targets.maxlen and not self.targets:
            return np.zeros(0)
        return np.array([self.ask(np.append(x, self.targets[-1]) if self.targets else x)], float)

    def learn(self, x: np.ndarray, y: float) -> None:
        """With the target that was the newest when this row was asked about."""
        self.teach(np.append(x, self.targets[0] if self.targets else y) if self.targets.maxlen else x, y)
        self.targets.append(y)


def _moa_regressor(task: Task, kind: Any, **options: Any) -> tuple[Any, Any]:
    from capymoa.core import Instance, RegressionInstance

    model = kind(schema=(schema := _moa_schema(task)), random_seed=task.seed, **options)
    return (
        lambda x: model.predict(Instance.from_array(schema, x)),
        lambda x, y: model.train(RegressionInstance.from_array(schema, x, y)),
    )


def _river_regressor(task: Task, kind: Any, **options: Any) -> tuple[Any, Any]:
    """On standardised columns and targets, without which River's linear models and leaves diverge."""
    from river.preprocessing import StandardScaler, TargetStandardScaler

    seed = {"seed": task.seed} if "seed" in inspect.signature(kind).parameters else {}
    model = StandardScaler() | TargetStandardScaler(kind(**seed | options))

    def present(x: np.ndarray) -> dict[int, float]:
        return {column: value for column, value in enumerate(x.tolist()) if value == value}

    return lambda x: model.predict_one(present(x)), lambda x, y: model.learn_one(present(x), y)
