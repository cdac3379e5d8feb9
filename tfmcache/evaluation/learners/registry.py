"""Learners by name, or by import path."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfmcache.errors import InputError
from tfmcache.evaluation.learners.protocol import Learner, Replayer, Task


@dataclass(frozen=True)
class Recipe:
    """A constructor's import path, and the options that it gets after the task."""

    path: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def constructor(self) -> Callable[..., Learner | Replayer]:
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import the learner {self.path}: {error}") from error

    def takes(self, option: str) -> bool:
        return option in self.options or option in inspect.signature(self.constructor).parameters

    def with_options(self, **options: Any) -> "Recipe":
        try:
            inspect.signature(self.constructor).bind(None, **self.options | options)
        except TypeError as error:
            raise InputError(f"the learner {self.path} cannot take a task and {options}: {error}") from error
        return Recipe(self.path, self.options | options)

    def build(self, task: Task) -> Learner | Replayer:
        try:
            learner = self.constructor(task, **self.options)
        except TypeError as error:  # an option that the constructor handed on to its library
            raise InputError(f"cannot build {self.path} with {self.options}: {error}") from error
        if not isinstance(learner, Learner | Replayer):
            raise InputError(f"{self.path} must subclass {__package__}.Learner")
        return learner


def _builtin(path: str, **options: Any) -> Recipe:
    return Recipe(f"{__package__}.{path}", options)


IN_CONTEXT = "tfmcache.serving.reencode:InContextClassifier"

LEARNERS = {
    "tfmcache": _builtin("cached:Replayed", checkpoint=None),
    "tfmcache_rows": _builtin("cached:Rows", checkpoint=None),
    "tfmcache_dicts": _builtin("cached:Classifier", checkpoint=None),
    "untrained": _builtin("cached:Replayed", checkpoint="untrained"),
    "finetuned": _builtin("cached:FineTuned", checkpoint=None),
    "no_change": _builtin("simple:NoChange"),
    "majority": _builtin("simple:Majority"),
    "cosine_vote": _builtin("simple:CosineVote"),
    "hat": _builtin("libraries:CapyMOA", model="HoeffdingAdaptiveTree"),
    "arf": _builtin("libraries:CapyMOA", model="AdaptiveRandomForestClassifier"),
    "srp": _builtin("libraries:CapyMOA", model="StreamingRandomPatches"),
    "leveraging_bagging": _builtin("libraries:CapyMOA", model="LeveragingBagging"),
    "sam_knn": _builtin("libraries:CapyMOA", model="SAMkNN"),
    "river_arf": _builtin("libraries:RiverForest"),
    "asml": _builtin("libraries:AutoML", model="AutoStreamClassifier"),
    "evoautoml": _builtin("libraries:AutoML", model="EvolutionaryBaggingClassifier"),
    "oaml": _builtin("libraries:AutoML", model="OAMLClassifier"),
    "reencode": _builtin("reencoding:Reencoding", estimator=IN_CONTEXT, checkpoint=None),
    "selector": _builtin("reencoding:Selector", estimator=IN_CONTEXT, checkpoint=None),
    "extra_trees": _builtin(
        "reencoding:Reencoding", estimator="sklearn.ensemble:ExtraTreesClassifier", refresh=50, random_state=0
    ),
    "tabicl": _builtin("reencoding:Reencoding", estimator="tabicl:TabICLClassifier"),
    "tabpfn": _builtin("reencoding:Reencoding", estimator="tabpfn:TabPFNClassifier"),
    "tabfm": _builtin("reencoding:Reencoding", estimator=f"{__package__}.reencoding:tabfm_classifier"),
}


def find_recipe(name: str) -> Recipe:
    """A built-in learner, or `package.module:Class`."""
    if name not in LEARNERS and ":" not in name:
        raise InputError(f"unknown learner {name!r}; give module:Class or one of {', '.join(LEARNERS)}")
    return LEARNERS.get(name, Recipe(name))
