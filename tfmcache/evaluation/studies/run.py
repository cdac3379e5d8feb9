"""Turn a study into cells, run them, and measure them."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets import Stream, load_stream
from tfmcache.evaluation.grid import Cell, Measurement, Result, product, run_grid
from tfmcache.evaluation.learners.registry import Recipe, find_recipe
from tfmcache.evaluation.prequential import prequential, task_of
from tfmcache.evaluation.studies.boundary import probe, probe_points
from tfmcache.evaluation.studies.config import Study
from tfmcache.evaluation.studies.measures import MEASURES, Pass


def weights_digest(checkpoint: str | None) -> str:
    from tfmcache.models.checkpoint import load_checkpoint

    return load_checkpoint(checkpoint).fingerprint


class StreamGrid:
    """A study's cells. Each is one pass of one learner over one stream."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.recipes = {name: self._recipe(name) for name in study.learners}
        for option in study.vary:
            if not any(recipe.takes(option) for recipe in self.recipes.values()):
                raise InputError(f"none of {', '.join(study.learners)} takes the option {option!r}")
        self.streams = {name: load_stream(name, study.data, study.limit) for name in study.streams}

    def table(self) -> pd.DataFrame:
        folder = Path(self.study.out, "cells")
        return run_grid(self.cells(), self.run, folder, self.measure, self.identity, self.should_run)

    def cells(self) -> list[Cell]:
        study = self.study
        axes = {name: getattr(study, name) for name in ("delay", "queries", "shuffle", "nominal", "seed")}
        return [
            {"learner": name, "stream": stream} | cell
            for stream in study.streams
            for name, recipe in self.recipes.items()
            for cell in product(
                **axes, **{key: values for key, values in study.vary.items() if recipe.takes(key)}
            )
        ]

    def identity(self, cell: Cell) -> dict[str, Any]:
        """Contents stand for names: a changed file runs again, and a moved one does not."""
        recipe = asdict(self._varied(cell))
        if "checkpoint" in recipe["options"]:
            recipe["options"]["checkpoint"] = weights_digest(recipe["options"]["checkpoint"])
        settings = {name: cell[name] for name in ("delay", "queries", "shuffle", "nominal", "seed")}
        return (
            settings | recipe | {"stream": self.streams[cell["stream"]].digest, "probes": self.study.probes}
        )

    def should_run(self, cell: Cell, kept: bool) -> bool:
        allowed = self.study.only is None or cell["learner"] in self.study.only
        return cell["learner"] in self.study.redo or (allowed and not kept)

    def run(self, cell: Cell) -> Result:
        stream = self._stream(cell)
        learner = self._varied(cell).build(task_of(stream, cell["delay"], cell["seed"]))
        if self.study.probes:
            return probe(learner, stream, self.study.probes)
        return prequential(learner, stream, cell["delay"], cell["queries"])

    def measure(self, cell: Cell, result: Result) -> Iterable[Measurement]:
        study = self.study
        if study.probes:
            return probe_points(result)
        drifts = self.streams[cell["stream"]].drifts
        run = Pass(result, drifts, cell["delay"], cell["queries"], study.warmup, study.timing_warmup)
        return (measurement for name in study.measures for measurement in MEASURES[name](run))

    def _recipe(self, name: str) -> Recipe:
        recipe, options = find_recipe(name), self.study.options.get(name, {})
        if recipe.takes("checkpoint") and self.study.checkpoint and not recipe.options.get("checkpoint"):
            options = {"checkpoint": self.study.checkpoint} | options
        return recipe.with_options(**options)

    def _varied(self, cell: Cell) -> Recipe:
        options = {option: cell[option] for option in self.study.vary if option in cell}
        return self.recipes[cell["learner"]].with_options(**options)

    def _stream(self, cell: Cell) -> Stream:
        stream = self.streams[cell["stream"]]
        stream = stream if cell["nominal"] else replace(stream, nominal={})
        return stream.shuffled(cell["shuffle"], cell["seed"]) if cell["shuffle"] else stream
