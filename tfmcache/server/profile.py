"""All that is known of a stream without loading its cache: its counters and its recent scores."""

import math
from dataclasses import dataclass, field
from operator import add
from typing import Any, NamedTuple

from tfmcache.limits import SMALLEST_PROBABILITY

# The recent rows are the last few blocks, of which the newest is still filling.
BLOCK_ROWS, BLOCKS = 250, 4


class Hits(NamedTuple):
    """Of a prediction whose label has come, or summed over several."""

    scored_rows: int = 0
    correct_rows: int = 0
    no_change_correct_rows: int = 0
    majority_correct_rows: int = 0
    log_loss: float = 0.0


class Errors(NamedTuple):
    """The same for a number."""

    forecast_rows: int = 0
    covered_rows: int = 0
    width: float = 0.0
    mae: float = 0.0
    last_target_mae: float = 0.0
    running_mean_mae: float = 0.0


class Coverage(NamedTuple):
    """Of a row's features, or summed over several rows."""

    checked_rows: int = 0
    features: int = 0
    unknown_features: int = 0
    missing_features: int = 0


@dataclass
class Profile:
    name: str
    uid: int  # random, so that a deleted stream's row ids mean nothing to its successor
    task: str = "classification"
    logged: int = 0  # entries ever put in its log: kept predictions and labels
    predicted: int = 0  # rows given an id; they are numbered from 1
    forgotten: int = 0  # the rows up to this number can take no label
    newest_labelled: int = 0
    learned: int = 0
    keyed: int = 0  # rows learned under a caller's key
    waiting: int = 0
    expired: int = 0
    columns: int = 0
    classes: list[Any] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    last_class: int = -1
    last_target: float = 0.0
    mean_target: float = 0.0
    hits: list[list[float]] = field(default_factory=list)  # blocks of summed Hits or Errors
    coverage: list[list[float]] = field(default_factory=list)  # blocks of summed Coverage

    @property
    def gap(self) -> int:
        return self.predicted - self.newest_labelled

    @property
    def regresses(self) -> bool:
        return self.task == "regression"

    def guesses(self, given: list[float]) -> list[Any]:
        """Probabilities, or a mean and its interval, with the baselines' answers. They wait with the row."""
        if self.regresses:
            return [given, self.last_target, self.mean_target]
        return [given, self.last_class, self.class_counts.index(max(self.class_counts))]

    def count_label(self, label: Any) -> None:
        self.learned += 1
        if self.regresses:
            self.last_target = label
            self.mean_target += label / self.learned - self.mean_target / self.learned
            return
        if label not in self.classes:
            self.classes.append(label)
            self.class_counts.append(0)
        self.last_class = self.classes.index(label)
        self.class_counts[self.last_class] += 1

    def score(self, given: list[float], newest: float, usual: float) -> Hits | Errors:
        """Guesses, against the label that was just counted."""
        if self.regresses:
            (mean, low, high), y = given, self.last_target
            return Errors(1, low <= y <= high, high - low, abs(mean - y), abs(newest - y), abs(usual - y))
        code = self.last_class
        loss = -math.log(max(given[code] if code < len(given) else 0, SMALLEST_PROBABILITY))
        return Hits(1, given.index(max(given)) == code, newest == code, usual == code, loss)

    def add(self, counts: Hits | Errors | Coverage) -> None:
        blocks = self.coverage if type(counts) is Coverage else self.hits
        if not blocks or blocks[-1][0] == BLOCK_ROWS:
            blocks[:] = [*blocks[1 - BLOCKS :], [0] * len(counts)]
        blocks[-1] = list(map(add, blocks[-1], counts))

    def describe(self) -> dict[str, Any]:
        scored, *sums = (Errors if self.regresses else Hits)(*map(sum, zip(*self.hits, strict=True)))
        rows, *features = Coverage(*map(sum, zip(*self.coverage, strict=True)))
        names = (
            ("coverage", *Errors._fields[2:])
            if self.regresses
            else ("accuracy", "no_change", "majority", "log_loss")
        )
        scores = {name: total / scored if scored else None for name, total in zip(names, sums, strict=True)}
        counts = zip(("features", "unknown", "missing"), features, strict=True)
        shown = ("name", "task", "predicted", "learned", "waiting", "expired", "gap", "columns", "classes")
        recent = {"scored": scored, **scores, "rows": rows, **dict(counts)}
        return {name: getattr(self, name) for name in shown} | {"recent": recent}
