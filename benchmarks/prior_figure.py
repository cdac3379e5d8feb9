"""Draws docs/figures/prior.png: one two-column stream of each drift kind, and some temporal streams."""

from pathlib import Path

import matplotlib.pyplot as plt

import priors
from priors.drift import DRIFTS

ROWS, PANELS = 2400, 4


def main() -> None:
    figure, axes = plt.subplots(len(DRIFTS), PANELS + 1, figsize=(11, 8), width_ratios=[1] * PANELS + [2.5])
    for seed, (drift, panels) in enumerate(zip(DRIFTS, axes, strict=True)):
        x, y, *_ = priors.sample(64, ROWS, 2, 4, seed=seed, drifts=[drift], temporal_share=0)
        # Continuous columns and even classes are the ones that a scatter plot can show.
        shown = max(
            range(64), key=lambda s: len(x[s].unique()) * y[s].bincount(minlength=3).topk(3).values[2]
        )
        ranks = x[shown].argsort(0).argsort(0)
        for part, (axis, points, labels) in enumerate(
            zip(panels, ranks.chunk(PANELS), y[shown].chunk(PANELS), strict=False)
        ):
            axis.scatter(*points.T, c=labels, s=4, cmap="tab10", vmin=0, vmax=9)
            axis.set(xticks=[], yticks=[], title=f"quarter {part + 1}" if seed == 0 else "")
        panels[0].set_ylabel(drift)

        x, y, *_ = priors.sample(1, ROWS, 2, 4, seed=seed, drifts=[drift], temporal_share=1)
        panels[-1].scatter(range(300), x[0, :300, 0], c=y[0, :300], s=6, cmap="tab10", vmin=0, vmax=9)
        panels[-1].set(yticks=[], title="a temporal stream: one column by row" if seed == 0 else "")
    figure.tight_layout()
    figure.savefig(Path(__file__).parents[1] / "docs" / "figures" / "prior.png", dpi=80)


if __name__ == "__main__":
    main()
