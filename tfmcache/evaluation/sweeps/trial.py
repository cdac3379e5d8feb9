"""A sweep program: train a model, or reuse it, then score it on one stream.

python -m tfmcache.evaluation.sweeps.trial stream=noaa data=FOLDER [budgets=128..1000] [training keys]
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tfmcache.cli import run_command
from tfmcache.errors import InputError
from tfmcache.evaluation.bench.measure import Bench, parse_budgets
from tfmcache.evaluation.bench.report import log_report
from tfmcache.evaluation.datasets import load_stream
from tfmcache.evaluation.learners.cached import Replayed
from tfmcache.evaluation.metrics import WARMUP_ROWS, score
from tfmcache.evaluation.prequential import prequential, task_of
from tfmcache.evaluation.runner import Training
from tfmcache.models import build_model
from tfmcache.overrides import parse_overrides, split_override
from tfmcache.tracking import start_run
from tfmcache.training.config import load_config

TRANSFER_SCORES = ("accuracy", "kappa_t", "no_change", "majority")


@dataclass
class TrialConfig:
    stream: str = "noaa"
    data: str | None = None  # the folder of stream files
    limit: int = 3000  # rows read
    budgets: str | None = None  # benchmark cached against re-encoded at these, instead of one cached pass
    scored: int = 100  # the last rows read, which that benchmark scores


class Trial:
    def __init__(self, arguments: Sequence[str], out: Path | None = None) -> None:
        """Checks all that can be checked before training."""
        keys = {field.name for field in fields(TrialConfig)}
        own = [argument for argument in arguments if split_override(argument)[0] in keys]
        self.config = config = parse_overrides(TrialConfig, own)
        others = [argument for argument in arguments if argument not in own]
        self.given = load_config(others)
        # An agent allows its command one wandb run, and that is the trial's.
        self.training = Training([*others, "wandb_project=null"], out or Path(self.given.out or "runs"))
        self.stream = load_stream(config.stream, config.data, config.limit)
        self.budgets = parse_budgets(config.budgets) if config.budgets else []
        model, rows = build_model(self.given), len(self.stream.y)
        if not model.cacheable:
            raise InputError("a trial serves from the cache: use a causal or sliding mask, without inducing")
        if self.stream.y.max() >= model.max_classes:
            raise InputError(f"{config.stream} has more than this model's {model.max_classes} classes")
        if rows < (needed := max(self.budgets, default=WARMUP_ROWS) + config.scored):
            raise InputError(f"this trial needs {needed:,} rows of {config.stream}, got {rows:,}")

    def run(self) -> dict[str, Any]:
        """The benchmark's report, or else the scores of one cached pass. Either is logged."""
        config, stream, device = self.config, self.stream, self.given.device
        checkpoint = self.training.checkpoint()
        if self.budgets:
            bench = Bench(checkpoint, device, stream, len(stream.y) - config.scored, config.scored)
            result = bench.run(self.budgets)
        else:
            trace = prequential(Replayed(task_of(stream), str(checkpoint), device=device), stream)
            found = score(stream.y, trace["probabilities"])
            result = {f"transfer/{name}": found[name] for name in TRANSFER_SCORES}
        settings = asdict(self.given) | asdict(config)
        if run := start_run(self.given.wandb_project, checkpoint.parent, settings):
            with run:
                log_report(run, result) if self.budgets else run.log(result)
        return result


if __name__ == "__main__":
    sys.exit(run_command(lambda arguments: print(Trial(arguments).run())))
