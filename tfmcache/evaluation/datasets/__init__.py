"""Streams by name: read from a folder the user names, generated, or fetched by CapyMOA or River."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets.validation import RETURNS, SUITE, Labelled
from tfmcache.streams.files import is_labelled, joined, load_table
from tfmcache.streams.values import RowEncoder

SUFFIXES = (".csv.gz", ".csv", ".arff")
REGRESSION = ("bike", "california_housing", "elevators", "fried", "kings_county", "metrotraffic")
USP = "the USP data stream repository (https://sites.google.com/view/uspdsrepository)"


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows in arrival order. Classes are numbered in the order of their first appearance."""

    name: str
    x: np.ndarray  # (rows, columns) float64
    y: np.ndarray  # (rows,) int64 classes, or float64 targets
    nominal: dict[int, int] = field(default_factory=dict)  # column -> its number of values
    drifts: tuple[int, ...] = ()  # the first row of each new concept, where that is known
    raw: pd.DataFrame | None = None  # the values that x was encoded from
    arrivals: np.ndarray | None = None  # (rows,) the row just before which each label comes, if not the next
    tokens: list[list[int]] | None = None  # each row's categories and words

    @classmethod
    def encode(cls, name: str, raw: pd.DataFrame, labels: Any) -> "Stream":
        """The one way from raw values to the model's rows. Only earlier rows decide a row's codes."""
        encoder, columns = RowEncoder(), {key: raw[key].to_numpy() for key in raw}
        x = joined(encoder.learn_columns(columns, np.ones(len(raw), bool)))
        return cls(name, x, _coded(labels), raw=raw, tokens=encoder.column_tokens(columns, len(raw)))

    @property
    def regresses(self) -> bool:
        return self.y.dtype.kind == "f"

    def rows(self) -> Iterator[tuple[dict[Any, Any], Any]]:
        """Raw values by name, with the label, as River's datasets give them."""
        raw = pd.DataFrame(self.x).add_prefix("x") if self.raw is None else self.raw
        return zip(raw.to_dict("records"), self.y.tolist(), strict=True)

    @cached_property
    def digest(self) -> str:
        raw = None if self.raw is None else pd.util.hash_pandas_object(self.raw, index=False).to_numpy()
        arrays = [part.tobytes() for part in (self.x, self.y, raw, self.arrivals) if part is not None]
        return hashlib.sha256(b"".join(arrays) + repr(self.nominal).encode()).hexdigest()

    def shuffled(self, block: int, seed: int) -> "Stream":
        """Permute the rows inside each block, which removes short-range order and keeps drift."""
        rows = len(self.y)
        order = np.lexsort((np.random.default_rng(seed).random(rows), np.arange(rows) // block))
        raw = None if self.raw is None else self.raw.iloc[order]
        tokens = self.tokens and [self.tokens[row] for row in order]
        return replace(self, x=self.x[order], y=_coded(self.y[order]), raw=raw, tokens=tokens)


def _coded(labels: Any) -> np.ndarray:
    y = np.asarray(labels)
    return y if y.dtype.kind == "f" else pd.factorize(y)[0]


@dataclass(frozen=True)
class Origin:
    """How to make a stream or else where to get its file, and what a file does not record."""

    make: Callable[[int | None], Labelled] | None = None  # takes the most rows wanted
    publisher: str = ""
    nominal: tuple[int, ...] = ()
    drifts: tuple[int, ...] = ()


def _drain(stream: Any, rows: int, limit: int | None) -> Labelled:
    instances = list(islice(stream, min(rows, limit or rows)))
    return np.array([row.x for row in instances]), np.array([row.y_index for row in instances])


def _agr_a(limit: int | None) -> Labelled:
    from capymoa.stream import drift, generator

    parts = []
    for number, function in enumerate((1, 4, 7, 10)):
        concept = generator.AgrawalGenerator(instance_random_seed=0, classification_function=function)
        parts += [drift.AbruptDrift(position=7500 * number), concept] if number else [concept]
    return _drain(drift.DriftStream(stream=parts), 30_000, limit)


def _sea_g(limit: int | None) -> Labelled:
    from capymoa.stream import drift, generator

    before, after = (generator.SEA(instance_random_seed=0, function=function) for function in (1, 3))
    stream = drift.DriftStream(stream=[before, drift.GradualDrift(position=50_000, width=10_000), after])
    return _drain(stream, 100_000, limit)


def _rbf_m(limit: int | None) -> Labelled:
    from capymoa.stream import generator

    stream = generator.RandomRBFGeneratorDrift(
        model_random_seed=0,
        instance_random_seed=0,
        number_of_classes=5,
        number_of_drifting_centroids=50,
        magnitude_of_change=1e-4,
    )
    return _drain(stream, 100_000, limit)


def _tree_r(limit: int | None) -> Labelled:
    from capymoa.stream import drift, generator

    stream = drift.RecurrentConceptDriftStream(
        [generator.RandomTreeGenerator(instance_random_seed=0, tree_random_seed=seed) for seed in (1, 2, 3)],
        max_recurrences_per_concept=4,
        transition_type_template=drift.AbruptDrift(position=5000),
    )
    return _drain(stream, 60_000, limit)


def _electricity(limit: int | None) -> Labelled:
    from capymoa import datasets

    return _drain(datasets.Electricity(), 45_312, limit)


def _sms_spam(limit: int | None) -> Labelled:
    from river import datasets

    features, labels = zip(*datasets.SMSSpam(), strict=True)
    return pd.DataFrame(features), np.array(labels)


def _sine(limit: int | None) -> Labelled:
    """Two columns decide the class by a sine wave, three are noise; each drift moves the wave."""
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (4000, 5))
    phase = np.repeat([0.0, 0.5, 1.0, 1.5], 1000) * np.pi
    y = x[:, 1] > 0.6 * np.sin(np.pi * x[:, 0] + phase)
    return x[:limit], y[:limit]


ORIGINS = {
    # The paper's nine streams.
    "electricity": Origin(_electricity, nominal=(1,)),
    "noaa": Origin(publisher=USP),
    "meter": Origin(publisher=USP),
    "rialto": Origin(publisher=USP),
    "posture": Origin(publisher=USP),
    "agr_a": Origin(_agr_a, nominal=(3, 4, 5), drifts=(7500, 15_000, 22_500)),
    "sea_g": Origin(_sea_g),
    "rbf_m": Origin(_rbf_m),
    "tree_r": Origin(_tree_r, nominal=(0, 1, 2, 3, 4), drifts=tuple(range(5000, 60_000, 5000))),
    # For breadth.
    "posture_part": Origin(publisher="UCI's Localization Data for Person Activity (one person, shuffled)"),
    "covtype_part": Origin(publisher="UCI's Covertype (the first 60,000 rows)"),
    "keystroke": Origin(publisher=USP),
    "outdoor": Origin(publisher=USP),
    "digits_shuffled": Origin(publisher="scikit-learn's load_digits (shuffled)"),
    "gas_shuffled": Origin(publisher="UCI's Gas Sensor Array Drift (3,000 shuffled rows)"),
    "sine": Origin(_sine, drifts=(1000, 2000, 3000)),
    # For a long memory.
    "tree_new": Origin(
        publisher="random trees like tree_r's, with irregular visits", nominal=(0, 1, 2, 3, 4)
    ),
    "adult": Origin(publisher="UCI's Adult (shuffled)"),
    "crash": Origin(publisher="nassCDS in R's DAAG (shuffled, with deaths thinned)"),
    "insteval": Origin(publisher="InstEval in R's lme4 (shuffled)"),
    "flights": Origin(publisher="R's nycflights13"),
    "sms_spam": Origin(_sms_spam),
    **dict.fromkeys(REGRESSION, Origin(publisher="SAMLB's regression data (the first 12,000 rows)")),
    **{name: Origin(lambda _, make=make: make()) for name, make in SUITE.items()},  # type: ignore[misc]
    "val_returning": Origin(lambda _: SUITE["val_returning"](), drifts=RETURNS),
}


def _values_of(x: np.ndarray, column: int, name: str) -> int:
    codes = x[:, column : column + 1]
    if not codes.size or not np.isin(codes, np.arange(256)).all():
        raise InputError(
            f"column {column} of {name} should hold nominal codes; give another stream another name"
        )
    return int(codes.max()) + 1


def _find(name: str, folder: str | Path | None) -> Path | None:
    paths = [Path(folder, name + end) for end in SUFFIXES] if folder else []
    return next(filter(Path.is_file, paths), None)


def _arrivals(name: str, folder: str | Path | None, rows: int) -> np.ndarray:
    if not (path := _find(f"{name}_label_arrives", folder)):
        raise InputError(f"arrivals need data=FOLDER with {name}_label_arrives.csv or .csv.gz")
    try:
        before_row = pd.read_csv(path, usecols=["before_row"], dtype=np.int64, nrows=rows).to_numpy()[:, 0]
    except ValueError as error:
        raise InputError(f"{path} needs a column before_row of whole numbers: {error}") from None
    if len(before_row) < rows or (before_row <= np.arange(rows)).any():
        raise InputError(f"{path} must name a later row for each of the {rows:,} rows, counted from 0")
    return before_row


def _labelled(name: str, folder: str | Path | None, limit: int | None, task: str | None) -> Labelled:
    origin = ORIGINS.get(name, Origin())
    if path := _find(name, folder):
        columns, y = load_table(path, limit=limit, task=task)
        if not (known := is_labelled(y)).all():
            raise InputError(f"row {known.argmin() + 1} of {name} has no label; a study needs every label")
        # As objects, so that pandas converts no value.
        raw = {key: pd.Series(cells, dtype=getattr(cells, "dtype", object)) for key, cells in columns.items()}
        return pd.DataFrame(raw), y
    hint = f"get it from {origin.publisher}" if origin.publisher else f"known streams: {', '.join(ORIGINS)}"
    try:
        if origin.make:
            return origin.make(limit)
    except OSError as error:
        hint = f"it could not be downloaded ({error})"
    except ModuleNotFoundError as error:
        hint = f"or install {error.name}, which makes it"
    raise InputError(
        f"no stream {name!r}: name a folder with data=FOLDER that holds {name}.csv, .csv.gz or .arff, "
        f"label last; {hint}"
    )


def load_stream(
    name: str,
    folder: str | Path | None = None,
    limit: int | None = None,
    arrivals: bool = False,
    task: str | None = None,
) -> Stream:
    """The first `limit` rows of a stream. A file in `folder` comes before a generator or a download."""
    if folder is not None and not Path(folder).is_dir():
        raise InputError(f"the stream folder {folder} does not exist")
    origin = ORIGINS.get(name, Origin())
    raw, y = _labelled(name, folder, limit, task)
    table = pd.DataFrame(raw).add_prefix("x") if isinstance(raw, np.ndarray) else raw
    stream = Stream.encode(name, table[:limit], y[:limit])
    return replace(
        stream,
        nominal={column: _values_of(stream.x, column, name) for column in origin.nominal},
        drifts=tuple(row for row in origin.drifts if row < len(stream.y)),
        arrivals=_arrivals(name, folder, len(stream.y)) if arrivals else None,
    )
