"""Streams by name: read from a folder the user names, generated, or fetched by CapyMOA."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets.stream import Stream
from tfmcache.evaluation.datasets.validation import RETURNS, SUITE, Labelled
from tfmcache.streams.files import load_arrays

SUFFIXES = (".csv.gz", ".csv", ".arff")
USP = "the USP data stream repository (https://sites.google.com/view/uspdsrepository)"


@dataclass(frozen=True)
class Source:
    """How to make a stream or else where to get its file, and what a file does not record."""

    make: Callable[[int | None], Labelled] | None = None  # takes the most rows wanted
    origin: str = ""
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

    try:
        stream = datasets.Electricity()
    except OSError as error:
        raise InputError(
            f"CapyMOA could not download electricity ({error}); name a folder that holds it with data=FOLDER"
        ) from error
    return _drain(stream, len(stream), limit)


def _sine(limit: int | None) -> Labelled:
    """Two columns decide the class by a sine wave, three are noise; each drift moves the wave."""
    generator = np.random.default_rng(0)
    x = generator.uniform(-1, 1, (4000, 5))
    phase = np.repeat([0.0, 0.5, 1.0, 1.5], 1000) * np.pi
    y = x[:, 1] > 0.6 * np.sin(np.pi * x[:, 0] + phase)
    return x[:limit], y[:limit]


SOURCES = {
    # The paper's nine streams.
    "electricity": Source(_electricity, nominal=(1,)),
    "noaa": Source(origin=USP),
    "meter": Source(origin=USP),
    "rialto": Source(origin=USP),
    "posture": Source(origin=USP),
    "agr_a": Source(_agr_a, nominal=(3, 4, 5), drifts=(7500, 15_000, 22_500)),
    "sea_g": Source(_sea_g),
    "rbf_m": Source(_rbf_m),
    "tree_r": Source(_tree_r, nominal=(0, 1, 2, 3, 4), drifts=tuple(range(5000, 60_000, 5000))),
    # For breadth.
    "posture_part": Source(origin="UCI's Localization Data for Person Activity (one person, shuffled)"),
    "covtype_part": Source(origin="UCI's Covertype (the first 60,000 rows)"),
    "keystroke": Source(origin=USP),
    "outdoor": Source(origin=USP),
    "digits_shuffled": Source(origin="scikit-learn's load_digits (shuffled)"),
    "gas_shuffled": Source(origin="UCI's Gas Sensor Array Drift (3,000 shuffled rows)"),
    "sine": Source(_sine, drifts=(1000, 2000, 3000)),
    **{name: Source(lambda _, make=make: make()) for name, make in SUITE.items()},  # type: ignore[misc]
    "val_returning": Source(lambda _: SUITE["val_returning"](), drifts=RETURNS),
}


def _values_of(x: np.ndarray, column: int, name: str) -> int:
    codes = x[:, column : column + 1]
    if not codes.size or not np.isin(codes, np.arange(256)).all():
        raise InputError(
            f"column {column} of {name} should hold nominal codes; give another stream another name"
        )
    return int(codes.max()) + 1


def load_stream(name: str, folder: str | Path | None = None, limit: int | None = None) -> Stream:
    """The first `limit` rows of a stream. A file in `folder` comes before a generator or a download."""
    if folder is not None and not Path(folder).is_dir():
        raise InputError(f"the stream folder {folder} does not exist")
    source = SOURCES.get(name, Source())
    files = [] if folder is None else [Path(folder, name + suffix) for suffix in SUFFIXES]
    if path := next(filter(Path.is_file, files), None):
        raw, y = load_arrays(path, limit=limit)
    elif source.make:
        raw, y = source.make(limit)
    else:
        hint = f"get it from {source.origin}" if source.origin else f"known streams: {', '.join(SOURCES)}"
        raise InputError(
            f"no stream {name!r}: name a folder with data=FOLDER that holds {name}.csv, .csv.gz or .arff, "
            f"label last; {hint}"
        )
    if (y < 0).any():
        raise InputError(f"row {np.argmax(y < 0) + 1} of {name} has no label; a study needs every label")
    table = pd.DataFrame(raw).add_prefix("x") if isinstance(raw, np.ndarray) else raw
    stream = Stream.encode(name, table[:limit], y[:limit])
    nominal = {column: _values_of(stream.x, column, name) for column in source.nominal}
    return replace(stream, nominal=nominal, drifts=tuple(row for row in source.drifts if row < len(stream.y)))
