"""The validation suite's streams with numeric targets."""

import numpy as np

ROWS = 12_000
Labelled = tuple[np.ndarray, np.ndarray]


def autoregressive(series: np.ndarray, memory: float | np.ndarray) -> np.ndarray:
    for row in range(1, len(series)):
        series[row] += memory * series[row - 1]
    return series


def _lingering(random: np.random.Generator, memory: float, *shape: int) -> np.ndarray:
    """Autoregressive noise of unit variance."""
    return autoregressive((1 - memory**2) ** 0.5 * random.normal(size=(ROWS, *shape)), memory)


def _field(random: np.random.Generator, x: np.ndarray, frequency: float) -> np.ndarray:
    """A smooth random function of unit variance."""
    phases = x @ random.normal(size=(x.shape[1], 64)) * frequency + random.uniform(0, 2 * np.pi, 64)
    return np.cos(phases).sum(1) / 32**0.5


def interactions() -> Labelled:
    """Smooth effects of one, two and three columns; half of the columns say nothing."""
    random = np.random.default_rng(31)
    x = random.normal(size=(ROWS, 12))
    y = sum(_field(random, x[:, columns], 0.8) for columns in ([0], [1, 2], [2, 3], [0, 4, 5]))
    return x, y + 0.35 * random.normal(size=ROWS)


def arm() -> Labelled:
    """How far the tip of an arm with five joints is from a point."""
    random = np.random.default_rng(32)
    x = random.uniform(-1.2, 1.2, (ROWS, 5))
    tip = (np.exp(1j * x.cumsum(1)) * [1, 0.8, 0.7, 0.5, 0.4]).sum(1)
    return x, np.abs(tip - (1.5 + 1j)) + 0.12 * random.normal(size=ROWS)


def survey() -> Labelled:
    """A spatial field, measured along a walk that sometimes jumps, with capped values."""
    random = np.random.default_rng(33)
    visit = np.cumsum(random.random(ROWS) < 0.004)
    place = random.normal(size=(visit[-1] + 1, 2))[visit] + 0.15 * _lingering(random, 0.98, 2)
    wealth = 0.6 * _field(random, place, 4) + 0.5 * _lingering(random, 0.7) + 0.5 * random.normal(size=ROWS)
    size, crowding = random.lognormal(size=ROWS), random.lognormal(0, 0.3, ROWS)
    x = np.c_[place, np.exp(0.4 * wealth), (500 * size).round(), (1500 * size * crowding).round()]
    level = 0.3 * (wealth + _field(random, place, 1) - 2 * np.log(crowding)) + 0.1 * _field(random, place, 12)
    return x, np.exp(level + 0.12 * _lingering(random, 0.6) + 0.12 * random.normal(size=ROWS)).clip(0, 2.5)


def _week() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    hour, day = np.arange(ROWS) % 24, np.arange(ROWS) // 24 % 7

    def peak(at: float, width: float) -> np.ndarray:
        return np.exp(-(((hour - at) / width) ** 2))

    return (
        hour,
        day,
        0.05 + np.where(day < 5, peak(7.5, 1.3) + peak(18, 2) + 0.3 * peak(13, 4), 0.8 * peak(14, 4.5)),
    )


def demand() -> Labelled:
    """Hourly counts that grow, with weekly and yearly seasons, weather and lingering noise."""
    random, (hour, day, profile) = np.random.default_rng(34), _week()
    warmth = -np.cos(np.arange(ROWS) / 1400) + 0.4 * _lingering(random, 0.98)
    rain = (_lingering(random, 0.9) - 1).clip(0)
    level = 0.5 * warmth - 0.2 * warmth**2 - rain + np.arange(ROWS) / 15_000 + 0.2 * _lingering(random, 0.85)
    x = np.c_[hour, day, np.arange(ROWS) // 730 % 12, warmth, rain, _lingering(random, 0.9, 3)]
    return x, random.poisson(150 * profile * np.exp(level)).astype(float)


def power() -> Labelled:
    """A weekly season with no calendar among the columns, and rows that are skipped or repeated."""
    random, (hour, _, profile) = np.random.default_rng(35), _week()
    warmth = 0.5 * np.sin((hour - 9) / 24 * 2 * np.pi) + _lingering(random, 0.99)
    y = 900 * profile**0.5 + 40 * warmth**2 + 50 * _lingering(random, 0.8) + 25 * random.normal(size=ROWS)
    rows = np.arange(ROWS).repeat(random.choice(3, ROWS, p=[0.06, 0.82, 0.12]))[:ROWS]
    return np.c_[warmth, _lingering(random, 0.8, 3).clip(0).round(1)][rows], y[rows]


def prices() -> Labelled:
    """Skewed prices in random order, by size, grade, place and an identifier of the district."""
    random = np.random.default_rng(36)
    district, quality = random.integers(90, size=ROWS), random.normal(size=ROWS)
    place = random.normal(size=(90, 2))[district] + 0.15 * random.normal(size=(ROWS, 2))
    traits = 0.7 * quality[:, None] + 0.7 * random.normal(size=(ROWS, 6))
    view = random.random(ROWS) < 0.02
    level = (
        0.2 * traits[:, 0]
        + 0.12 * traits[:, 1]
        + 0.06 * quality
        + 0.6 * view
        + 0.2 * _field(random, place, 1.5)
    )
    x = np.c_[
        (150 * np.exp(0.4 * traits[:, ::3])).round(),
        traits[:, [1, 2, 4]].round(),
        traits[:, 5],
        view,
        place,
        district,
    ]
    return x, 3e5 * np.exp(level + 0.12 * random.normal(size=90)[district] + 0.15 * random.normal(size=ROWS))


def sales() -> Labelled:
    """Small counts for hundreds of products, by discount and weekday."""
    random = np.random.default_rng(37)
    product, day = (400 * random.random(ROWS) ** 2).astype(int), np.arange(ROWS) // 60 % 7
    discount = random.random(ROWS) * (random.random(ROWS) < 0.3)
    rate = np.exp(1 + 0.7 * random.normal(size=400)[product] + discount + 0.3 * (day > 4))
    x = np.c_[random.permutation(400)[product], day, discount, random.normal(size=(ROWS, 2))]
    return x, random.poisson(rate).astype(float)


def plant() -> Labelled:
    """Nearly linear dynamics, read through correlated sensors, with a gain that depends on the state."""
    random = np.random.default_rng(38)
    state = np.c_[_lingering(random, 0.97, 4), _lingering(random, 0.7, 3)]
    x = state @ random.normal(size=(7, 16)) + 0.03 * random.normal(size=(ROWS, 16))
    push = (
        state[:, 4] * (1 + 0.3 * np.tanh(state[:, 0]))
        + 0.3 * np.abs(state[:, 5])
        + 0.4 * random.normal(size=ROWS)
    )
    y = (
        autoregressive(0.3 * push, 0.8)
        + state[:, 1] * np.exp(0.25 * state[:, 2])
        + 0.15 * random.normal(size=ROWS)
    )
    return x, 1e-3 * y


def tariffs() -> Labelled:
    """Three rules with steps take turns, over a level that rises and jumps."""
    random = np.random.default_rng(39)
    x = np.c_[random.random((ROWS, 4)), random.integers(5, size=(ROWS, 2))]
    steps = np.c_[x[:, :4] > random.uniform(0.3, 0.7, 4), x[:, 4:] % 2]
    rules = [
        _field(random, steps[:, columns], 2) + x[:, columns[0]]
        for columns in ([0, 1, 4], [1, 2, 5], [3, 0, 5])
    ]
    row = np.arange(ROWS)
    return x, np.choose(row // 1300 % 3, rules) + row / 8000 + 2 * (row > 3300) + 0.3 * random.normal(
        size=ROWS
    )


NUMERIC = {
    f"val_{make.__name__}": make
    for make in (interactions, arm, survey, demand, power, prices, sales, plant, tariffs)
}
