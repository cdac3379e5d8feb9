"""Learners by name, or by import path."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tfmcache.errors import InputError, unknown
from tfmcache.evaluation.learners import Learner, Replayer, Task
from tfmcache.streams.table import TASKS


@dataclass(frozen=True)
class LearnerSpec:
    """A constructor's import path, and the options that it gets after the task."""

    path: str
    options: dict[str, Any] = field(default_factory=dict)
    title: str = ""  # its name in tables and figures
    tasks: Sequence[str] = TASKS

    @property
    def constructor(self) -> Callable[..., Learner | Replayer]:
        try:
            return pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"cannot import the learner {self.path}: {error}") from error

    def takes(self, option: str) -> bool:
        return option in self.options or option in inspect.signature(self.constructor).parameters

    @property
    def wants_checkpoint(self) -> bool:
        return self.takes("checkpoint") and not self.options.get("checkpoint")

    def with_options(self, **options: Any) -> "LearnerSpec":
        try:
            inspect.signature(self.constructor).bind(None, **self.options | options)
        except TypeError as error:
            raise InputError(f"the learner {self.path} cannot take a task and {options}: {error}") from error
        return replace(self, options=self.options | options)

    def for_task(self, regresses: bool) -> "LearnerSpec":
        """With the shipped regressor in the place of the default classifier, if the target is a number."""
        if TASKS[regresses] not in self.tasks:
            raise InputError(f"the learner {self.title} does no {TASKS[regresses]}; see task=")
        twin = REGRESSORS.get(self.options.get("checkpoint", "")) if regresses else None
        return self.with_options(checkpoint=twin) if twin else self

    def build(self, task: Task) -> Learner | Replayer:
        try:
            learner = self.constructor(task, **self.for_task(not task.classes).options)
        except TypeError as error:  # an option that the constructor handed on to its library
            raise InputError(f"cannot build {self.path} with {self.options}: {error}") from error
        if not isinstance(learner, Learner | Replayer):
            raise InputError(f"{self.path} must subclass {__package__}.Learner")
        return learner


def _builtin(title: str, path: str, tasks: Sequence[str] = TASKS[:1], **options: Any) -> LearnerSpec:
    return LearnerSpec(f"{__package__}.{path}", options, title, tasks)


def _regressor(title: str, model: str, **options: Any) -> LearnerSpec:
    return _builtin(title, "libraries:Regressor", TASKS[1:], model=model, **options)


def _reencoding(title: str, estimator: str, wrapper: str = "Reencoding", **options: Any) -> LearnerSpec:
    return _builtin(title, f"reencoding:{wrapper}", estimator=estimator, **options)


IN_CONTEXT = "tfmcache.serving.reencode:InContextClassifier"
OURS: dict[str, Any] = {"checkpoint": None, "device": None, "skim": True}
REGRESSORS = {None: "regressor", "untrained": "untrained:regressor"}
HERE = f"{__package__}.reencoding"

LEARNERS = {
    "tfmcache": _builtin("tfmcache over a file", "cached:Replayed", TASKS, checkpoint=None),
    "tfmcache_rows": _builtin("tfmcache on arrays", "cached:Rows", checkpoint=None),
    "tfmcache_dicts": _builtin("tfmcache row by row", "cached:Classifier", TASKS, checkpoint=None),
    "untrained": _builtin("untrained tfmcache", "cached:Replayed", TASKS, checkpoint="untrained"),
    "finetuned": _builtin("fine-tuned tfmcache", "cached:FineTuned", checkpoint=None),
    "no_change": _builtin("No-Change", "simple:NoChange", TASKS),
    "majority": _builtin("Majority", "simple:Majority"),
    "cosine_vote": _builtin("cosine vote", "simple:CosineVote"),
    "representation_vote": _builtin(
        "representation vote", "cached:RepresentationVote", checkpoint="nanotabicl"
    ),
    "hat": _builtin("HAT", "libraries:CapyMOA", model="HoeffdingAdaptiveTree"),
    "arf": _builtin("CapyMOA's forest (ARF)", "libraries:CapyMOA", model="AdaptiveRandomForestClassifier"),
    "srp": _builtin("CapyMOA's patches (SRP)", "libraries:CapyMOA", model="StreamingRandomPatches"),
    "leveraging_bagging": _builtin("Leveraging Bagging", "libraries:CapyMOA", model="LeveragingBagging"),
    "sam_knn": _builtin("SAM-kNN", "libraries:CapyMOA", model="SAMkNN"),
    "river_arf": _builtin("River's forest (ARF)", "libraries:RiverForest"),
    "logistic": _builtin("logistic regression", "libraries:Logistic"),
    "naive_bayes": _builtin("naive Bayes", "libraries:NaiveBayes"),
    "asml": _builtin("ASML", "libraries:AutoML", model="AutoStreamClassifier"),
    "evoautoml": _builtin("EvoAutoML", "libraries:AutoML", model="EvolutionaryBaggingClassifier"),
    "oaml": _builtin("OAML", "libraries:AutoML", model="OAMLClassifier"),
    "arf_regressor": _regressor("CapyMOA's forest (ARF)", "capymoa.regressor:AdaptiveRandomForestRegressor"),
    # SOKNL tunes its k on the target of the row that it is asked about, and breaks down without it.
    "soknl": _regressor(
        "CapyMOA's SOKNL", "capymoa.regressor:SOKNL", disable_self_optimising=True, k_value=100
    ),
    "sgbr": _regressor("CapyMOA's boosting", "capymoa.regressor:StreamingGradientBoostedRegression"),
    "fimtdd": _regressor("CapyMOA's FIMT-DD", "capymoa.regressor:FIMTDD"),
    "knn": _regressor("CapyMOA's kNN", "capymoa.regressor:KNNRegressor"),
    "river_arf_regressor": _regressor("River's forest (ARF)", "river.forest:ARFRegressor"),
    "river_tree": _regressor("River's adaptive tree", "river.tree:HoeffdingAdaptiveTreeRegressor"),
    "river_rules": _regressor("River's AMRules", "river.rules:AMRules"),
    "river_linear": _regressor(
        "River's Bayesian linear model", "river.linear_model:BayesianLinearRegression"
    ),
    "reencode": _reencoding("re-encoding", IN_CONTEXT, **OURS),
    "selector": _reencoding("selector", IN_CONTEXT, "Selector", **OURS),
    "size_vote": _reencoding("vote of all sizes", IN_CONTEXT, "SizeVote", **OURS),
    "extra_trees": _reencoding(
        "extra trees", "sklearn.ensemble:ExtraTreesClassifier", refresh=50, random_state=0
    ),
    "tabicl": _reencoding("TabICL", "tabicl:TabICLClassifier", device=None),
    "tabpfn": _reencoding("TabPFN", "tabpfn:TabPFNClassifier", device="auto"),
    "tabfm": _reencoding("TabFM", f"{HERE}:tabfm_classifier", device=None),
    "dr_tabpfn": _reencoding("DR-TabPFN", f"{HERE}:drift_resilient_tabpfn", "DriftResilient", device=None),
}


def find_learner(name: str, options: Mapping[str, Any] | None = None) -> LearnerSpec:
    """A built-in learner or `package.module:Class`. With the option `learner`, a variant of that one."""
    options = dict(options or {})
    name = options.pop("learner", name)
    if name not in LEARNERS and ":" not in name:
        raise unknown("learner", name, [*LEARNERS, "module:Class"])
    return LEARNERS.get(name, LearnerSpec(name)).with_options(**options)
