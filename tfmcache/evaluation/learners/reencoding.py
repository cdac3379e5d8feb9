"""Stream learners that refit a scikit-learn-style classifier on a memory of rows."""

import pkgutil
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfmcache.errors import unknown
from tfmcache.evaluation.learners import Learner, Task


class HeldRow(NamedTuple):
    x: np.ndarray
    y: int
    uncertainty: float = 1.0  # entropy of the answer it was given, over log(classes)
    time: int = 0  # how many rows were learned before it


class DualFifo:
    """A short FIFO that overflows into a long store, which drops the oldest row of its largest class."""

    def __init__(self, budget: int, long_share: float = 0.25) -> None:
        self.long_size = int(budget * long_share)
        self.long: list[HeldRow] = []
        self.short: deque[HeldRow] = deque(maxlen=budget - self.long_size)

    def add(self, row: HeldRow) -> None:
        if len(self.short) == self.short.maxlen and self.admits(self.short[0]):
            self.long.append(self.short[0])
        self.short.append(row)
        if len(self.long) > self.long_size:
            [(largest, _)] = Counter(kept.y for kept in self.long).most_common(1)
            del self.long[self.victim([slot for slot, kept in enumerate(self.long) if kept.y == largest])]

    def admits(self, row: HeldRow) -> bool:
        return True

    def victim(self, slots: list[int]) -> int:
        """Which of the long store's rows of the largest class to drop."""
        return slots[0]

    def rows(self) -> list[HeldRow]:
        """Oldest first, since a causal model reads its context in order."""
        return [*self.long, *self.short]


class Cure(DualFifo):
    """A full long store admits only uncertain rows, and drops one of its two most redundant ones."""

    def __init__(self, budget: int, long_share: float = 0.25, threshold: float = 0.3) -> None:
        super().__init__(budget, long_share)
        self.threshold = threshold

    def admits(self, row: HeldRow) -> bool:
        return len(self.long) < self.long_size or row.uncertainty >= self.threshold

    def victim(self, slots: list[int]) -> int:
        from scipy.spatial.distance import cdist
        from sklearn.preprocessing import scale

        rows = self.rows()
        z = np.nan_to_num(scale(np.array([row.x for row in rows])))  # the long store comes first
        distances = cdist(z[slots], z[slots])
        np.fill_diagonal(distances, np.inf)
        pair = [slots[index] for index in np.unravel_index(distances.argmin(), distances.shape)]
        recent = [slot for slot in range(len(self.long), len(rows)) if rows[slot].y == rows[pair[0]].y]
        if not recent:  # no centroid to compare with
            return min(pair)
        return pair[np.linalg.norm(z[pair] - z[recent].mean(0), axis=1).argmax()]


MEMORIES: dict[str, Any] = {"fifo": partial(DualFifo, long_share=0), "dual_fifo": DualFifo, "cure": Cure}


class Reencoding(Learner):
    """Fits `estimator(**options)` on its memory, anew once `refresh` labels have come since the last fit."""

    def __init__(
        self,
        task: Task,
        estimator: str,
        memory: str = "fifo",
        budget: int = 1000,
        refresh: int = 1,
        memory_options: dict[str, float] | None = None,
        **options: Any,
    ) -> None:
        if memory not in MEMORIES:
            raise unknown("memory", memory, MEMORIES)
        self.estimator = pkgutil.resolve_name(estimator)(**options)
        self.memory = MEMORIES[memory](budget, **(memory_options or {}))
        self.classes, self.delay, self.refresh = task.classes, task.delay, refresh
        self.fitted_classes = np.zeros(0, dtype=int)
        self.learned = self.labels_since_fit = 0
        self.answers: dict[bytes, np.ndarray] = {}  # given to the rows whose labels are still to come

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.predict_many(x[None])[0]

    def predict_many(self, x: np.ndarray) -> Sequence[np.ndarray]:
        # Few classifiers fit a single class, so until two are held every label refreshes the answer.
        if self.labels_since_fit >= (self.refresh if len(self.fitted_classes) > 1 else 1):
            self._fit()
        probabilities = np.zeros((len(x), self.classes))
        if len(self.fitted_classes) > 1:
            times = self.learned + self.delay + np.arange(len(x))
            answers = self.estimator.predict_proba(x, **self.time_arguments(times))
            probabilities[:, np.asarray(self.estimator.classes_, int)] = answers
        else:
            probabilities[:, self.fitted_classes] = 1
        self.answers.update(zip((row.tobytes() for row in x), probabilities, strict=True))
        return list(probabilities)

    def learn(self, x: np.ndarray, y: int) -> None:
        answer = self.answers.pop(x.tobytes(), np.zeros(0))
        answer = answer[answer > 0]
        uncertainty = -(answer @ np.log(answer)) / np.log(max(self.classes, 2)) if len(answer) else 1.0
        self.memory.add(HeldRow(x, y, uncertainty, self.learned))
        self.learned += 1
        self.labels_since_fit += 1

    def time_arguments(self, times: np.ndarray) -> dict[str, Any]:
        """How to tell the estimator the rows' numbers in the stream."""
        return {}

    def _fit(self) -> None:
        x, y, _, times = map(np.array, zip(*self.memory.rows(), strict=True))
        self.fitted_classes, self.labels_since_fit = np.unique(y), 0
        if len(self.fitted_classes) > 1:
            self.estimator.fit(x, y, **self.time_arguments(times))


class DriftResilient(Reencoding):
    """For Drift-Resilient TabPFN, which takes each row's time."""

    def time_arguments(self, times: np.ndarray) -> dict[str, Any]:
        import torch

        return {"additional_x": {"dist_shift_domain": torch.tensor(times, dtype=torch.float32)}}


class Selector(Learner):
    """One re-encoding learner per budget; the one that did best on the last `record` labels answers."""

    def __init__(
        self, task: Task, budgets: Sequence[int] = (100, 250, 500, 1000), record: int = 50, **options: Any
    ) -> None:
        # Largest first, so that a tie goes to the most rows.
        self.members = [Reencoding(task, budget=size, **options) for size in sorted(budgets, reverse=True)]
        self.hits: list[deque[bool]] = [deque(maxlen=record) for _ in budgets]

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.predict_many(x[None])[0]

    def predict_many(self, x: np.ndarray) -> Sequence[np.ndarray]:
        return list(self.combine(np.array([member.predict_many(x) for member in self.members])))

    def combine(self, answers: np.ndarray) -> np.ndarray:
        """(members, queries, classes) -> (queries, classes)"""
        return answers[np.argmax([sum(hits) for hits in self.hits])]

    def learn(self, x: np.ndarray, y: int) -> None:
        for member, hits in zip(self.members, self.hits, strict=True):
            if (answer := member.answers.get(x.tobytes())) is not None:
                hits.append(bool(answer.argmax() == y))
            member.learn(x, y)


class SizeVote(Selector):
    """Each size has one vote, and the mean probability breaks a tie."""

    def combine(self, answers: np.ndarray) -> np.ndarray:
        votes = np.eye(answers.shape[2])[answers.argmax(2)] * answers.any(2, keepdims=True)
        return (votes.sum(0) + answers.mean(0)) / (len(answers) + 1)


def tabfm_classifier(device: str | None = None, **options: Any) -> Any:
    """TabFM's classifier takes a loaded network, which stays on the CPU unless it is told a device."""
    from tabfm import TabFMClassifier, tabfm_v1_0_0_pytorch

    from tfmcache.serving.setup import pick_device

    return TabFMClassifier(model=tabfm_v1_0_0_pytorch.load(device=str(pick_device(device))), **options)


def drift_resilient_tabpfn(device: str | None = None, model_type: str = "best_dist") -> Any:
    """The authors' first checkpoint, with the settings of their demo."""
    from tabpfn.best_models import get_best_tabpfn

    model = get_best_tabpfn("dist_shift_multiclass", model_type, device=device or "auto")
    model.show_progress = False
    return model
