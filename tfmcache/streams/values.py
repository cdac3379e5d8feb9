"""Rows of named raw values to rows of float64, with NaN for what is missing."""

import math
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from operator import itemgetter
from typing import Any, Self

import numpy as np

from tfmcache.errors import InputError
from tfmcache.limits import MAX_COLUMNS
from tfmcache.streams import sparse
from tfmcache.streams.cells import Cell, Moment, read_value
from tfmcache.streams.tagged import from_json, to_json
from tfmcache.streams.tokens import value_tokens

MAX_CATEGORIES = 256  # Remembered per feature. Later ones are hashed, which takes no memory.
HASHED_CODES = 768
_CALENDAR_COLUMNS = 3
_PLAIN_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32})

Column = np.ndarray | Sequence[Any]  # A numeric array, or raw values.


@dataclass
class _Feature:
    """Where one feature's values go. The first kind of value it holds takes its `home` column."""

    home: int
    number: int | None = None
    category: int | None = None
    calendar: int | None = None  # the first of three columns
    codes: dict[str, int] = field(default_factory=dict)

    def has_room_for(self, cell: Cell) -> bool:
        if isinstance(cell, float):
            return self.number is not None or cell != cell
        return (self.category if isinstance(cell, str) else self.calendar) is not None

    def make_room_for(self, cell: Cell, width: int) -> int:
        """Append columns after `width` if needed, and return the new width."""
        kind = "category" if isinstance(cell, str) else "number"
        if cell == cell and getattr(self, kind) is None:
            # Numbers and category codes never share a column: code 3 is not the number 3.
            taken = self.home in (self.number, self.category)
            setattr(self, kind, width if taken else self.home)
            width += taken
        if isinstance(cell, Moment) and self.calendar is None:
            self.calendar, width = width, width + _CALENDAR_COLUMNS
        return width

    def write(self, cell: Cell, row: Any, learn: bool) -> None:
        """Put the cell into `row`; a kind of value that has no column yet is left out."""
        if isinstance(cell, str):
            column, other, value = self.category, self.number, float(self._code(cell, learn))
        elif isinstance(cell, float):
            column, other, value = self.number, self.category, cell
        else:
            column, other, value = self.number, self.category, cell.seconds
            if self.calendar is not None:
                row[self.calendar : self.calendar + _CALENDAR_COLUMNS] = cell.calendar
        if column is not None or other is None:
            row[self.home if column is None else column] = value

    def _code(self, category: str, learn: bool) -> int:
        if (code := self.codes.get(category)) is not None:
            return code
        code = len(self.codes)
        if code == MAX_CATEGORIES:
            return code + zlib.crc32(category.encode(errors="surrogatepass")) % HASHED_CODES
        if learn:
            self.codes[category] = code
        return code


class RowEncoder:
    """Gives each feature its columns, which only ever append, and each category a small code.

    >>> encoder = RowEncoder()
    >>> encoder.learn({"size": 2.5, "colour": "red"}).tolist()
    [0.0, 2.5]
    >>> encoder.encode({"colour": "blue", "unknown": 7}).tolist()
    [1.0, nan]
    """

    may_be_sparse = False  # only where a long memory reads the tokens
    _streaks: sparse.Streaks | None = None  # of the keys without a column, once the rows are sparse

    def __init__(self, may_be_sparse: bool = False) -> None:
        self.width, self.may_be_sparse = 0, may_be_sparse
        self._features: dict[Hashable, _Feature] = {}
        self._pick_numbers: Callable[[Any], tuple] | None = None
        self._categories: list[tuple[Hashable, int]] = []  # features that have held one, with its column

    def encode(self, x: Mapping[Any, Any]) -> np.ndarray:
        """The row for a prediction, (width,). Changes nothing, and ignores features never learned."""
        if (row := self._plain_row(x)) is not None:
            return row
        return self._row({key: read_value(v) for key, v in x.items() if key in self._features}, learn=False)

    def learn(self, x: Mapping[Any, Any]) -> np.ndarray:
        """The row, (width,), after taking in its new features and categories. An error changes nothing."""
        if len(x) == self.width and not self._streaks and (row := self._plain_row(x)) is not None:
            return row
        cells, streaks = self._with_columns({key: read_value(value) for key, value in x.items()})
        _check_width(len(cells))
        self._make_room(cells)
        self._streaks = streaks
        return self._row(cells, learn=True)

    def thinned(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """A copy of the row, without the zeros that a one-hot encoder lists and that have no column."""
        if self._streaks is None:
            return x.copy()
        return {k: v for k, v in x.items() if type(v) not in _PLAIN_TYPES or v or k in self._features}

    def learn_columns(self, columns: Mapping[Any, Column], labelled: np.ndarray) -> Iterator[np.ndarray]:
        """What `learn` gives for the labelled rows and `encode` for the rest, a column at a time.

        Yields consecutive blocks (rows, width); a new block starts wherever a column is taken into use.
        """
        cells = {key: _read_column(column) for key, column in columns.items()}
        start = 0
        for stop in [*self._rows_needing_room(cells, labelled), len(labelled)]:
            if stop > start:
                yield self._block({key: c[start:stop] for key, c in cells.items()}, labelled[start:stop])
            if stop < len(labelled):
                self._make_room({key: column[stop] for key, column in cells.items()})
            start = stop

    def tokens(self, x: Mapping[Any, Any]) -> list[int]:
        """The row's categories, words and sparse keys, for the long memory's tallies. Changes nothing."""
        tokens = [token for key, column in self._categories for token in value_tokens(x.get(key), column)]
        if self._streaks is not None:
            tokens += sorted(sparse.key_token(key) for key, value in x.items() if _is_set_number(value))
        return tokens

    def column_tokens(self, columns: Mapping[Any, Column], rows: int) -> list[list[int]]:
        """`tokens` for each row of columns that have been learned."""
        tokens: list[list[int]] = [[] for _ in range(rows)]
        for key, column in self._categories:
            found: dict[str, tuple[int, ...]] = {}
            for row, value in zip(tokens, columns.get(key, ()), strict=False):
                if type(value) is not str:
                    row += value_tokens(value, column)
                else:
                    row += found.get(value) or found.setdefault(value, value_tokens(value, column))
        return tokens

    def count_unusable(self, x: Mapping[Any, Any]) -> tuple[int, int]:
        """How many of the row's features were never learned, and how many learned ones have no value."""
        cells = [read_value(value) for key, value in x.items() if key in self._features]
        if self._streaks is not None:  # numbers are tallied, and to be absent is a value
            return sum(key not in self._features and not isinstance(x[key], Real) for key in x), 0
        return len(x) - len(cells), len(self._features) - sum(cell == cell for cell in cells)

    def state(self) -> dict[str, Any]:
        features = [[to_json(key), asdict(feature)] for key, feature in self._features.items()]
        streaks = None if self._streaks is None else sorted([t, *s] for t, s in self._streaks.items())
        sparsity = {"may_be_sparse": self.may_be_sparse, "streaks": streaks}
        return {"width": self.width, "features": features} | sparsity

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        encoder = cls(state.get("may_be_sparse", False))
        if (streaks := state.get("streaks")) is not None:
            encoder._streaks = {token: (value, changes) for token, value, changes in streaks}
        features = {
            from_json(key): _Feature(**saved | {"codes": dict(saved["codes"])})
            for key, saved in state["features"]
        }
        encoder._adopt(features, state["width"])
        return encoder

    def _plain_row(self, x: Mapping[Any, Any]) -> np.ndarray | None:
        """The common case at C speed: every column is a number, present and finite."""
        if self._pick_numbers is None or type(x) is not dict:  # A defaultdict would invent values.
            return None
        try:
            values = self._pick_numbers(x)
            if _PLAIN_TYPES.issuperset(map(type, values)) and math.isfinite(math.fsum(values)):
                return np.array(values, np.float64)
        except (KeyError, OverflowError, ValueError):
            pass
        return None

    def _with_columns(self, cells: dict[Any, Cell]) -> tuple[dict[Any, Cell], sparse.Streaks | None]:
        """The cells that have a column or are to get one, and the streaks after this row."""
        known = self._features
        new = {key: cell for key, cell in cells.items() if key not in known and type(cell) is float}
        if self._streaks is None:
            if not (new and self.may_be_sparse):
                return cells, None
            filled = sum(cell == cell and cell != 0 for key, cell in cells.items() if key in known)
            if not sparse.looks_sparse(list(new.values()), filled, self.width):
                return cells, None
        streaks = sparse.extended(self._streaks or {}, new)
        kept = {key: cell for key, cell in cells.items() if key not in new}
        if due := {token for token, (_, changes) in streaks.items() if changes >= sparse.CHANGES}:
            keys = sorted((key for key in new if sparse.key_token(key) in due), key=_natural_order)
            kept |= {key: new[key] for key in keys[: MAX_COLUMNS - self.width]}
        return kept, streaks

    def _row(self, cells: Mapping[Any, Cell], learn: bool) -> np.ndarray:
        row = [math.nan] * self.width
        for key, cell in cells.items():
            self._features[key].write(cell, row, learn)
        return np.array(row, np.float64)

    def _block(self, columns: Mapping[Any, Column], labelled: np.ndarray) -> np.ndarray:
        block = np.full((len(labelled), self.width), np.nan)
        rows: list[np.ndarray] = []
        for key, cells in columns.items():
            if (feature := self._features.get(key)) is None:
                continue
            if not isinstance(cells, np.ndarray):
                rows = rows or list(block)
                for cell, row, learn in zip(cells, rows, labelled.tolist(), strict=True):
                    feature.write(cell, row, learn)
            elif feature.number is not None or feature.category is None:
                block[:, feature.home if feature.number is None else feature.number] = cells
        return block

    def _rows_needing_room(self, columns: Mapping[Any, Column], labelled: np.ndarray) -> list[int]:
        """The labelled rows that bring a new feature, or a feature's first value of some kind."""
        rows, found = np.flatnonzero(labelled), set()
        backwards = rows[::-1].tolist()
        for key, cells in columns.items():
            if (feature := self._features.get(key)) is None:
                feature = _Feature(home=0)
                found.update(backwards[-1:])
            if not isinstance(cells, np.ndarray):
                first_of_kind = {type(cells[i]): i for i in backwards if cells[i] == cells[i]}
                found.update(i for i in first_of_kind.values() if not feature.has_room_for(cells[i]))
            elif feature.number is None:
                found.update(rows[~np.isnan(cells[rows])][:1].tolist())
        return sorted(found)

    def _make_room(self, cells: Mapping[Any, Cell]) -> None:
        known = self._features
        needy = [key for key, cell in cells.items() if key not in known or not known[key].has_room_for(cell)]
        width, changed = self.width, {}
        for key in sorted(needy, key=_natural_order):
            if key in known:
                changed[key] = replace(known[key])
            else:
                changed[key], width = _Feature(home=width), width + 1
            width = changed[key].make_room_for(cells[key], width)
        if changed:
            _check_width(width)
            self._adopt(known | changed, width)

    def _adopt(self, features: dict[Hashable, _Feature], width: int) -> None:
        plain = width > 1 and [feature.number for feature in features.values()] == list(range(width))
        categories = [(key, f.category) for key, f in features.items() if f.category is not None]
        pick = itemgetter(*features) if plain else None
        # At once, so that an interrupt leaves all or nothing.
        vars(self).update(_features=features, width=width, _pick_numbers=pick, _categories=categories)


def _read_column(column: Column) -> np.ndarray | list[Cell]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "fiub":
        return np.where(np.isfinite(column), column.astype(np.float64), np.nan)
    return list(map(read_value, column))


def _is_set_number(value: Any) -> bool:
    """A prediction ignores a feature that was never learned, whatever it holds."""
    if type(value) is float:
        return 0 < abs(value) < math.inf
    return isinstance(value, Hashable) and sparse.is_set(read_value(value))


def _check_width(width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"the features need {width:,} columns, and a stream holds at most {MAX_COLUMNS:,}")


def _natural_order(key: Hashable) -> tuple[list[Any], str]:
    """Orders keys of any mix of types, with x2 before x10."""
    parts = re.split(r"([0-9]+)", str(key).casefold())
    return [(len(part), part) if i % 2 else part for i, part in enumerate(parts)], repr(key)
