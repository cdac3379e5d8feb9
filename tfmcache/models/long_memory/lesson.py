"""An update of the long memory, done a piece at a time so that no one row waits for all of it."""

from collections.abc import Callable, Iterator
from typing import Any

from tfmcache.models.long_memory.arrays import plain_arithmetic
from tfmcache.models.long_memory.learner import Learner


class Lesson:
    """Its result is the same whenever the pieces are done, so its progress need not be saved."""

    def __init__(self, start: Callable[[], Iterator[Learner | None]]) -> None:
        self.start = start
        self.pieces: Iterator[Learner | None] | None = None
        self.taught: Learner | None = None

    def work(self, to_the_end: bool) -> Learner | None:
        if self.taught is None:
            with plain_arithmetic():
                # Taken out meanwhile, so that after an interrupt it starts again.
                pieces, self.pieces = self.pieces or self.start(), None
                self.taught = next(filter(None, pieces)) if to_the_end else next(pieces)
                self.pieces = pieces
        return self.taught

    def __reduce__(self) -> tuple[Any, ...]:
        return Lesson, (self.start,)
