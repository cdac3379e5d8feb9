"""The suite that designs and checkpoints are chosen on. Neither the prior nor an evaluation stream is in it.

The synthetic streams come from River's generators or from here; the real ones are bundled with River.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from tfmcache.evaluation.datasets.numeric import NUMERIC, autoregressive

Labelled = tuple[np.ndarray | pd.DataFrame, np.ndarray]  # numbers or raw values, and their labels
CONCEPT_ROWS = 3000
# The concept and the rows of each visit: absences run from 2,700 rows to 11,700.
VISITED = (0, 1, 0, 2, 3, 1, 2, 0, 3, 1)
VISIT_ROWS = (3900, 2700, 1800, 4600, 2200, 3400, 1500, 4100, 3300, 2500)
RETURNS = tuple(accumulate(VISIT_ROWS[:-1]))


def _arrays(rows: Iterable[tuple[dict[Any, Any], Any]]) -> Labelled:
    features, labels = zip(*rows, strict=True)
    return pd.DataFrame(features).to_numpy(np.float64), pd.factorize(np.array(labels))[0]


def _synthetic(generator: str, *concepts: dict[str, Any], **shared: Any) -> Callable[[], Labelled]:
    """One River generator with each concept's arguments in turn: abrupt drift between them."""

    def make() -> Labelled:
        from river.datasets import synth

        rows = CONCEPT_ROWS if concepts else 2 * CONCEPT_ROWS
        parts = [getattr(synth, generator)(**shared, **concept) for concept in concepts or [{}]]
        return _arrays(row for part in parts for row in part.take(rows))

    return make


def _bundled(name: str) -> Callable[[], Labelled]:
    def make() -> Labelled:
        from river import datasets

        return _arrays(getattr(datasets, name)())

    return make


def _autoregressive(random: np.random.Generator, rows: int, memory: np.ndarray) -> np.ndarray:
    return autoregressive(random.normal(size=(rows, len(memory))) * np.sqrt(1 - memory**2), memory)


def _load_alarm() -> Labelled:
    """Whether a skewed, seasonal load exceeds its own exponential average."""
    random = np.random.default_rng(11)
    hour = np.arange(5000) % 24
    latent = _autoregressive(random, 5000, np.array([0.995, 0.85, 0.9, 0.6]))
    load = np.exp(0.5 * latent[:, 0] + 0.3 * latent[:, 1] + 0.3 * np.sin(hour / 24 * 2 * np.pi))
    x = np.column_stack([hour, load, latent[:, 1] + latent[:, 2], latent[:, 2:]])
    return x, (load > pd.Series(load).ewm(span=70).mean().to_numpy()).astype(int)


def _sensors() -> Labelled:
    """A noisy, smooth rule over correlated sensors and a hidden cause that lingers."""
    random = np.random.default_rng(12)
    latent = _autoregressive(random, 6000, np.array([0.98, 0.7, 0.6, 0.5, 0.3, 0.6]))
    x = latent[:, :5] * [3, 1, 1, 0.5, 0.5] @ random.normal(size=(5, 9)) + random.normal(size=(6000, 9)) * 0.2
    score = latent[:, 1] - latent[:, 3] + 0.4 * latent[:, 0] * latent[:, 2] + 0.3 * latent[:, 4] ** 2
    return x, (score + 1.2 * latent[:, 5] > 0.9).astype(int)


def _objects() -> Labelled:
    """Thirty classes seen in short bursts, each burst under its own conditions."""
    random = np.random.default_rng(13)
    burst = np.repeat(np.arange(400), random.integers(4, 14, 400))
    y = random.integers(30, size=400)[burst]
    conditions = (random.normal(size=(400, 5)) @ random.normal(size=(5, 16)))[burst]
    x = random.normal(size=(30, 16))[y] + 0.5 * conditions + 0.4 * random.normal(size=(len(y), 16))
    return np.exp(x / 2), pd.factorize(y)[0]


def _spectra() -> Labelled:
    """A hundred columns that mostly follow one heavy-tailed nuisance."""
    random = np.random.default_rng(14)
    y = random.integers(7, size=2000)
    latent = random.normal(size=(7, 12))[y] + random.normal(size=(2000, 12)) * 0.9
    shape = 3 + latent @ random.normal(size=(12, 100)) * 0.15 + random.normal(size=(2000, 100)) * 0.1
    return shape * random.lognormal(size=(2000, 1)), pd.factorize(y)[0]


def _named(prefix: str, codes: np.ndarray) -> np.ndarray:
    return np.char.add(prefix, codes.astype(str))


def _zipf(random: np.random.Generator, values: int, size: Any, power: float = 1.0) -> np.ndarray:
    weights = random.permutation(np.arange(1, values + 1) ** -power)  # so that a code says nothing
    return random.choice(values, size, p=weights / weights.sum())


def _coin(random: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return (logits > random.logistic(size=len(logits))).astype(int)


def _mixed(
    random: np.random.Generator, rows: int, numbers: int, *sizes: int
) -> tuple[np.ndarray, pd.DataFrame]:
    """Uniform numbers, then a category of each size: once as codes, and once with the categories in text."""
    codes = random.integers(sizes, size=(rows, len(sizes)))
    x = random.random((rows, numbers))
    categories = pd.DataFrame(_named("v", codes)).add_prefix("category")
    return np.column_stack([x, codes]), pd.DataFrame(x).add_prefix("number").join(categories)


def _tree(random: np.random.Generator, x: np.ndarray, numbers: int, depth: int) -> np.ndarray:
    """Each row's leaf value, from -1 to 1. A node cuts a number, or halves a category's values."""
    if not depth or len(x) < 2:
        return np.full(len(x), random.uniform(-1, 1))
    values = x[:, (column := random.integers(x.shape[1]))]
    if column < numbers:
        left = values < np.quantile(values, random.uniform(0.25, 0.75))
    else:
        left = np.isin(values, random.permutation(np.unique(values))[::2])
    leaves = np.empty(len(x))
    for side in (left, ~left):
        leaves[side] = _tree(random, x[side], numbers, depth - 1)
    return leaves


def _returning() -> Labelled:
    """Four deep trees that come back at irregular intervals, on inputs that never repeat."""
    random, concept = np.random.default_rng(15), np.repeat(VISITED, VISIT_ROWS)
    x, raw = _mixed(random, len(concept), 5, 3, 4, 5, 6)
    leaves = np.array([_tree(random, x, 5, depth) for depth in (6, 7, 7, 8)])
    return raw, (leaves[concept, np.arange(len(x))] > 0).astype(int)


def _census() -> Labelled:
    """No drift, and many small effects, so that more rows keep helping. Some values are skewed or missing."""
    random = np.random.default_rng(16)
    x, raw = _mixed(random, 30_000, 6, 2, 5, 8, 14, 30)
    y = _coin(random, 1.4 * np.sum([_tree(random, x, 6, depth) for depth in (1, 2, 3, 4) * 6], 0))
    raw["number0"] = np.expm1(6 * raw.number0).round()
    raw["number1"] = raw.number1.mask(random.random(len(x)) < 0.1)
    return raw, y


def _lattice() -> Labelled:
    """A hundred classes that two columns spell out."""
    y = np.random.default_rng(17).integers(100, size=2000)
    return np.column_stack([y % 10, y // 10]), y


def _species() -> Labelled:
    """A hundred overlapping classes; the rarest are away for a thousand rows or more."""
    random = np.random.default_rng(18)
    y = _zipf(random, 100, 8000, power=1.2)
    return random.normal(size=(100, 12))[y] + 0.8 * random.normal(size=(len(y), 12)), y


def _rare(seed: int, depth: int) -> Labelled:
    """One row in a hundred is positive, by effects of single columns (depth 1) or of their combinations."""
    random = np.random.default_rng(seed)
    x, raw = _mixed(random, 20_000, 5, 2, 3, 6, 10)
    score = sum(_tree(random, x, 5, depth) for _ in range(12 // depth))
    risk = 2 * score / np.std(score) + random.logistic(size=len(x))
    return raw, (risk > np.quantile(risk, 0.99)).astype(int)


def _ratings() -> Labelled:
    """Thousands of users and items, each with a leaning of its own."""
    random = np.random.default_rng(21)
    x, raw = _mixed(random, 30_000, 2, 4)
    user, item = _zipf(random, 5000, len(x), 0.7), _zipf(random, 2000, len(x), 0.9)
    leaning = random.normal(size=5000)[user] + random.normal(size=2000)[item]
    return raw.assign(user=_named("u", user), item=_named("i", item)), _coin(random, leaning + x[:, 0] - 0.5)


def _devices() -> Labelled:
    """Devices join over time and mostly report their own one of five states; a session id says nothing."""
    random, row = np.random.default_rng(22), np.arange(20_000)
    device = (row // 8 - random.zipf(1.15, len(row))) % 4000
    y = np.where(
        random.random(len(row)) < 0.7,
        random.integers(5, size=4000)[device],
        random.integers(5, size=len(row)),
    )
    raw = {
        "device": _named("d", device),
        "session": _named("s", row),
        "level": y + 3 * random.normal(size=len(y)),
    }
    return pd.DataFrame(raw), y


def _messages() -> Labelled:
    """Free text, in which three topics favour different words of a vocabulary of 4,000."""
    random = np.random.default_rng(23)
    y = random.choice(3, 5000, p=[0.6, 0.3, 0.1])
    weights = np.exp(0.8 * random.normal(size=(3, 4000))) / np.arange(5, 4005)
    words = np.array([random.choice(4000, (len(y), 24), p=topic / topic.sum()) for topic in weights])
    chosen = zip(_named("w", words[y, np.arange(len(y))]), random.integers(3, 25, len(y)), strict=True)
    return pd.DataFrame({"text": [" ".join(text[:length]) for text, length in chosen]}), y


def _variants(key: str, *values: Any, seed_key: str = "seed") -> list[dict[str, Any]]:
    return [{key: value, seed_key: 100 + index} for index, value in enumerate(values)]


SHORT: dict[str, Callable[[], Labelled]] = {
    "val_tree": _synthetic(
        "RandomTree",
        *_variants("seed_tree", 41, 42, 43, seed_key="seed_sample"),
        n_num_features=4,
        n_cat_features=4,
        n_categories_per_feature=4,
        max_tree_depth=6,
        first_leaf_level=3,
    ),
    "val_loans": _synthetic("Agrawal", *_variants("classification_function", 2, 4, 7), perturbation=0.08),
    "val_clusters": _synthetic(
        "RandomRBFDrift",
        seed_model=41,
        seed_sample=42,
        n_classes=4,
        n_features=7,
        n_centroids=40,
        n_drift_centroids=40,
        change_speed=2e-4,
    ),
    "val_hyperplane": _synthetic("Hyperplane", seed=41, n_features=8, n_drift_features=4, mag_change=0.002),
    "val_led": _synthetic("LED", seed=41, noise_percentage=0.1, irrelevant_features=True),
    "val_sine": _synthetic("Sine", *_variants("classification_function", 0, 2, 3), has_noise=True),
    "val_waveform": _synthetic("Waveform", seed=41, has_noise=True),
    "val_load": _load_alarm,
    "val_sensors": _sensors,
    "val_objects": _objects,
    "val_spectra": _spectra,
    "val_phishing": _bundled("Phishing"),
    "val_segments": _bundled("ImageSegments"),
    "val_bananas": _bundled("Bananas"),
    "val_lattice": _lattice,
    "val_species": _species,
    "val_messages": _messages,
}
LONG: dict[str, Callable[[], Labelled]] = {
    "val_returning": _returning,
    "val_census": _census,
    "val_rare": partial(_rare, 19, depth=1),
    "val_rare_pockets": partial(_rare, 20, depth=3),
    "val_ratings": _ratings,
    "val_devices": _devices,
}
SUITE = SHORT | LONG | NUMERIC
GROUPS: dict[str, Iterable[str]] = {"val_short": SHORT, "val_long": LONG, "val_numeric": NUMERIC}
