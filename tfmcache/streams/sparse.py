"""Rows whose keys are an open vocabulary, such as bags of words. Such keys become tokens, not columns."""

import zlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tfmcache.limits import MAX_COLUMNS, TOKEN_SLOTS, WORD_SLOT
from tfmcache.streams.cells import Cell

FREE_COLUMNS = 64  # so few cost little, and let the network see how keys combine
CHANGES = 8  # of its value, in rows that all have it, which show a key to be a measurement

Streaks = dict[int, tuple[float, int]]  # by token: the last row's value, and how often it has changed


def key_token(key: Hashable) -> int:
    return zlib.crc32(str(key).encode(errors="surrogatepass")) * TOKEN_SLOTS + WORD_SLOT


def is_set(cell: Cell) -> bool:
    return type(cell) is float and abs(cell) > 0


def looks_sparse(new: Sequence[float], filled: int, width: int) -> bool:
    """From the numbers under a row's new keys, and how many of the stream's columns it fills.

    Words that are new occur once, so their counts or weights tie, which measurements do not.
    """
    if (needed := width + len(new)) <= FREE_COLUMNS:
        return False
    values = Counter(abs(cell) for cell in new if is_set(cell))
    tied = max(values.values(), default=0)
    are_counts = (tied > 1 or 1 in values) and 3 * tied >= values.total()
    if needed <= MAX_COLUMNS:
        return are_counts and 2 * filled < width
    is_thin = 4 * (filled + values.total()) < needed and bool(values or width)
    is_long_text = min(new) > 0 and len(values) > 1
    return is_thin or (are_counts and (2 * filled < width or is_long_text))


def extended(streaks: Streaks, cells: Mapping[Any, float]) -> Streaks:
    """After a row with these keys. The same row again changes nothing, so an interrupt cannot either."""
    result = {}
    for key, cell in cells.items():
        if is_set(cell):
            last, changes = streaks.get(token := key_token(key), (cell, 0))
            result[token] = cell, changes + (cell != last)
    return result
