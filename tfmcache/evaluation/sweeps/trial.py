"""A sweep program: train a model, or reuse it, then score it on one stream.

python -m tfmcache.evaluation.sweeps.trial stream=noaa data=FOLDER [budgets=128..1000] [training keys]
"""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from filelock import FileLock

from tfmcache.errors import InputError
from tfmcache.evaluation.bench.measure import Bench, parse_budgets
from tfmcache.evaluation.bench.report import log_report
from tfmcache.evaluation.datasets import load_stream
from tfmcache.evaluation.grid import cell_path
from tfmcache.evaluation.metrics import WARMUP_ROWS, Scorecard
from tfmcache.models import build_model
from tfmcache.overrides import parse_overrides
from tfmcache.serving.replay import Replay
from tfmcache.tracking import start_run
from tfmcache.training.config import TrainConfig, resolve
from tfmcache.training.run import train

TRANSFER_SCORES = ("accuracy", "kappa_t", "no_change", "majority")


@dataclass
class TrialConfig(TrainConfig):
    stream: str = "noaa"
    data: str | None = None  # the folder of stream files
    limit: int = 3000  # rows read
    budgets: str | None = None  # benchmark cached against re-encoded at these, instead of one cached pass
    scored: int = 100  # the last rows read, which that benchmark scores


TRAINING_KEYS = {field.name for field in fields(TrainConfig)}
TRIAL_KEYS = {field.name for field in fields(TrialConfig)} - TRAINING_KEYS


def model_identity(config: TrainConfig) -> dict[str, Any]:
    """All that the weights depend on, so that sweeps share the models they have in common."""
    return {
        key: value for key, value in asdict(config).items() if key in TRAINING_KEYS - {"out", "wandb_project"}
    }


def train_once(arguments: Sequence[str], config: TrainConfig, out: Path) -> Path:
    """Trains in a folder of the model's own under `out`, or resumes there. Agents take turns."""
    folder = cell_path(out / "models", model_identity(config)).with_suffix("")
    with FileLock(folder.with_suffix(".lock")):
        return train([*arguments, f"out={folder}"])


class Trial:
    def __init__(self, arguments: Sequence[str]) -> None:
        """Checks all that can be checked before training."""
        self.config = config = parse_overrides(TrialConfig, arguments)
        resolve(config)
        self.training = [item for item in arguments if item.lstrip("-").partition("=")[0] not in TRIAL_KEYS]
        self.stream = load_stream(config.stream, config.data, config.limit)
        self.budgets = parse_budgets(config.budgets) if config.budgets else []
        model = build_model(config)
        if not model.cacheable:
            raise InputError(
                "a trial serves from the cache: use mask=causal or mask=sliding, without inducing"
            )
        if self.stream.y.max() >= model.max_classes:
            raise InputError(f"{config.stream} has more than this model's {model.max_classes} classes")
        if len(self.stream.y) < (needed := max(self.budgets, default=WARMUP_ROWS) + config.scored):
            raise InputError(
                f"this trial needs {needed:,} rows of {config.stream}, got {len(self.stream.y):,}"
            )

    def run(self, out: Path) -> dict[str, Any]:
        """The benchmark's report, or else the scores of one cached pass."""
        config, stream = self.config, self.stream
        # An agent allows its command one wandb run, and that is the trial's.
        checkpoint = train_once([*self.training, "wandb_project=null"], config, out)
        if self.budgets:
            bench = Bench(checkpoint, config.device, stream, len(stream.y) - config.scored, config.scored)
            result = bench.run(self.budgets)
        else:
            scorecard = Scorecard()
            scorecard.update(stream.y, Replay(checkpoint, device=config.device).feed(stream.x, stream.y))
            result = {f"transfer/{name}": scorecard.summary()[name] for name in TRANSFER_SCORES}
        if run := start_run(config.wandb_project, checkpoint.parent, asdict(config)):
            with run:
                log_report(run, result) if self.budgets else run.log(result)
        return result


if __name__ == "__main__":
    try:
        trial = Trial(sys.argv[1:])
        print(trial.run(Path(trial.config.out or "runs")))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
