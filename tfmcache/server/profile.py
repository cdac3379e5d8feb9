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


class Coverage(NamedTuple):
    """Of a row's features, or summed over several rows."""

    checked_rows: int = 0
    features: int = 0
    unknown_features: int = 0
    missing_features: int = 0


class Guesses(NamedTuple):
    """What was answered for a row, by class number. It waits beside the row until the label comes."""

    probabilities: list[float]
    no_change: int
    majority: int

    def score(self, code: int) -> Hits:
        given = self.probabilities
        loss = -math.log(max(given[code] if code < len(given) else 0, SMALLEST_PROBABILITY))
        return Hits(1, given.index(max(given)) == code, self.no_change == code, self.majority == code, loss)


@dataclass
class Profile:
    name: str
    uid: int  # random, so that a deleted stream's row ids mean nothing to its successor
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
    hits: list[list[float]] = field(default_factory=list)  # blocks of summed Hits
    coverage: list[list[float]] = field(default_factory=list)  # blocks of summed Coverage

    @property
    def gap(self) -> int:
        return self.predicted - self.newest_labelled

    def guesses(self, probabilities: list[float]) -> Guesses | None:
        if not probabilities:
            return None
        return Guesses(probabilities, self.last_class, self.class_counts.index(max(self.class_counts)))

    def count_label(self, code: int) -> None:
        self.class_counts += [0] * (len(self.classes) - len(self.class_counts))
        self.class_counts[code] += 1
        self.learned, self.last_class = self.learned + 1, code

    def add(self, counts: Hits | Coverage) -> None:
        blocks = self.hits if isinstance(counts, Hits) else self.coverage
        if not blocks or blocks[-1][0] == BLOCK_ROWS:
            blocks[:] = [*blocks[1 - BLOCKS :], [0] * len(counts)]
        blocks[-1] = list(map(add, blocks[-1], counts))

    def describe(self) -> dict[str, Any]:
        scored, *sums = Hits(*map(sum, zip(*self.hits, strict=True)))
        rows, *features = Coverage(*map(sum, zip(*self.coverage, strict=True)))
        means = [total / scored if scored else None for total in sums]
        scores = zip(("accuracy", "no_change", "majority", "log_loss"), means, strict=True)
        counts = zip(("features", "unknown", "missing"), features, strict=True)
        shown = ("name", "predicted", "learned", "waiting", "expired", "gap", "columns", "classes")
        recent = {"scored": scored, **dict(scores), "rows": rows, **dict(counts)}
        return {name: getattr(self, name) for name in shown} | {"recent": recent}
