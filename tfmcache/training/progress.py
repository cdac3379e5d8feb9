"""The callback that reports on a run, saves it and ends it."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import lightning
from tqdm import tqdm

from priors.drift import DRIFTS
from tfmcache.hardware import describe_hardware
from tfmcache.models.checkpoint import save_checkpoint
from tfmcache.tracking import start_run
from tfmcache.training.module import Pretraining
from tfmcache.training.optimizers import averaged_weights

MODEL_FILE, RESUME_FILE, METRICS_FILE = "model.safetensors", "resume.ckpt", "metrics.csv"
METRICS = ["step", "minutes", "streams", "train/loss", "train/rows_per_second", "val/loss", "val/accuracy"]
METRICS += [f"val/accuracy_{drift}" for drift in DRIFTS]


class Progress(lightning.Callback):
    def __init__(self, out: Path, command: str) -> None:
        self.out, self.command = out, command
        self.losses: list[float] = []
        self.run: Any = None

    @contextmanager
    def _metrics_file(self, mode: str) -> Iterator[csv.DictWriter]:
        with (self.out / METRICS_FILE).open(mode, newline="") as file:
            yield csv.DictWriter(file, METRICS)

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.bar = tqdm(
            total=100, bar_format="{l_bar}{bar}| {elapsed}{postfix}", disable=not trainer.is_global_zero
        )
        if trainer.is_global_zero:
            self.run = start_run(module.config.wandb_project, self.out, asdict(module.config))
            if trainer.global_step == 0:
                with self._metrics_file("w") as writer:
                    writer.writeheader()
        trainer.should_stop = trainer.strategy.broadcast(module.progress >= 1)

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        config, step = module.config, trainer.global_step
        self.losses.append(outputs["loss"].item())
        self.bar.set_postfix(step=step, loss=f"{sum(self.losses) / len(self.losses):.3f}", refresh=False)
        self.bar.update(min(100 * module.progress, 100) - self.bar.n)
        # The first rank's clock decides for all.
        finished = trainer.should_stop = trainer.strategy.broadcast(module.progress >= 1)
        validate = finished or step % config.validate_every == 0
        if validate or step % config.save_every == 0:
            with averaged_weights(trainer.optimizers[0]):  # on every rank, so that their roundings agree
                if trainer.is_global_zero:
                    self._report(cast(Pretraining, module), module.validate_on_prior() if validate else {})
            trainer.save_checkpoint(self.out / RESUME_FILE)
            self.losses.clear()

    def _report(self, module: Pretraining, validation: dict[str, float]) -> None:
        totals = module.totals
        metrics = {
            "step": module.global_step,
            "minutes": totals["seconds"] / 60,
            "streams": int(totals["streams"]),
            "train/loss": sum(self.losses) / len(self.losses),
            "train/rows_per_second": totals["rows"] / totals["seconds"],
        } | validation
        training = {
            "command": self.command,
            "config": asdict(module.config),
            "hardware": describe_hardware(module.device) | {"devices": module.trainer.world_size},
            "metrics": metrics,
            "started_from": module.earlier_training,
        }
        save_checkpoint(module.model, self.out / MODEL_FILE, training)
        with self._metrics_file("a") as writer:
            writer.writerow(metrics)
        if self.run:
            self.run.log(metrics, step=module.global_step)

    def on_train_end(self, trainer: lightning.Trainer, module: Any) -> None:
        self.bar.close()
        if self.run:
            self.run.finish()
