"""The suite that designs and checkpoints are chosen on. Neither the prior nor an evaluation stream is in it.

The synthetic streams come from River's generators or from here; the real ones are bundled with River.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

Arrays = tuple[np.ndarray, np.ndarray]
CONCEPT_ROWS = 3000


def _arrays(rows: Iterable[tuple[dict[Any, Any], Any]]) -> Arrays:
    features, labels = zip(*rows, strict=True)
    return pd.DataFrame(features).to_numpy(np.float64), pd.factorize(np.array(labels))[0]


def _synthetic(generator: str, *concepts: dict[str, Any], **shared: Any) -> Callable[[], Arrays]:
    """One River generator with each concept's arguments in turn: abrupt drift between them."""

    def make() -> Arrays:
        from river.datasets import synth

        rows = CONCEPT_ROWS if concepts else 2 * CONCEPT_ROWS
        parts = [getattr(synth, generator)(**shared, **concept) for concept in concepts or [{}]]
        return _arrays(row for part in parts for row in part.take(rows))

    return make


def _bundled(name: str) -> Callable[[], Arrays]:
    def make() -> Arrays:
        from river import datasets

        return _arrays(getattr(datasets, name)())

    return make


def _autoregressive(random: np.random.Generator, rows: int, memory: np.ndarray) -> np.ndarray:
    series = random.normal(size=(rows, len(memory))) * np.sqrt(1 - memory**2)
    for row in range(1, rows):
        series[row] += memory * series[row - 1]
    return series


def _load_alarm() -> Arrays:
    """Whether a skewed, seasonal load exceeds its own exponential average."""
    random = np.random.default_rng(11)
    hour = np.arange(5000) % 24
    latent = _autoregressive(random, 5000, np.array([0.995, 0.85, 0.9, 0.6]))
    load = np.exp(0.5 * latent[:, 0] + 0.3 * latent[:, 1] + 0.3 * np.sin(hour / 24 * 2 * np.pi))
    x = np.column_stack([hour, load, latent[:, 1] + latent[:, 2], latent[:, 2:]])
    return x, (load > pd.Series(load).ewm(span=70).mean().to_numpy()).astype(int)


def _sensors() -> Arrays:
    """A noisy, smooth rule over correlated sensors and a hidden cause that lingers."""
    random = np.random.default_rng(12)
    latent = _autoregressive(random, 6000, np.array([0.98, 0.7, 0.6, 0.5, 0.3, 0.6]))
    x = latent[:, :5] * [3, 1, 1, 0.5, 0.5] @ random.normal(size=(5, 9)) + random.normal(size=(6000, 9)) * 0.2
    score = latent[:, 1] - latent[:, 3] + 0.4 * latent[:, 0] * latent[:, 2] + 0.3 * latent[:, 4] ** 2
    return x, (score + 1.2 * latent[:, 5] > 0.9).astype(int)


def _objects() -> Arrays:
    """Thirty classes seen in short bursts, each burst under its own conditions."""
    random = np.random.default_rng(13)
    burst = np.repeat(np.arange(400), random.integers(4, 14, 400))
    y = random.integers(30, size=400)[burst]
    conditions = (random.normal(size=(400, 5)) @ random.normal(size=(5, 16)))[burst]
    x = random.normal(size=(30, 16))[y] + 0.5 * conditions + 0.4 * random.normal(size=(len(y), 16))
    return np.exp(x / 2), pd.factorize(y)[0]


def _spectra() -> Arrays:
    """A hundred columns that mostly follow one heavy-tailed nuisance."""
    random = np.random.default_rng(14)
    y = random.integers(7, size=2000)
    latent = random.normal(size=(7, 12))[y] + random.normal(size=(2000, 12)) * 0.9
    shape = 3 + latent @ random.normal(size=(12, 100)) * 0.15 + random.normal(size=(2000, 100)) * 0.1
    return shape * random.lognormal(size=(2000, 1)), pd.factorize(y)[0]


def _variants(key: str, *values: Any, seed_key: str = "seed") -> list[dict[str, Any]]:
    return [{key: value, seed_key: 100 + index} for index, value in enumerate(values)]


SUITE: dict[str, Callable[[], Arrays]] = {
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
}
