"""The callback that validates a run, writes its checkpoint and ends it."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
import torch

from tfmcache.atomic import write_atomically
from tfmcache.models.checkpoint import save_checkpoint
from tfmcache.tracking import describe_hardware
from tfmcache.training.module import Pretraining
from tfmcache.training.optimizers import averaged_weights
from tfmcache.training.validation import score_streams, summarise

MODEL_FILE, METRICS_FILE, VALIDATION_FILE = "model.safetensors", "metrics.csv", "validation.csv"


class Progress(lightning.Callback):
    def __init__(self, out: Path, command: str) -> None:
        self.out, self.command = out, command
        self.losses: list[torch.Tensor] = []

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self.step_started = time.perf_counter()

    def on_train_batch_end(self, trainer: lightning.Trainer, module: Any, outputs: Any, *_: Any) -> None:
        config, step = module.config, trainer.global_step
        module.totals["seconds"] += time.perf_counter() - self.step_started
        self.losses.append(outputs["loss"])
        # The first rank's clock decides for all.
        finished = trainer.should_stop = trainer.strategy.broadcast(module.progress(step) >= 1)
        validate = finished or step % config.validate_every == 0
        if validate or step % config.save_every == 0:
            with averaged_weights(trainer.optimizers[0]):  # on every rank, so that their roundings agree
                if trainer.is_global_zero:
                    self._report(trainer, module, validate and config.validation_streams > 0)
            self.losses.clear()
        self.step_started = time.perf_counter()

    def _report(self, trainer: lightning.Trainer, module: Pretraining, validate: bool) -> None:
        totals = module.totals
        metrics = {
            "step": trainer.global_step,
            "minutes": totals["seconds"] / 60,
            "streams": int(totals["streams"]),
            "train/loss": torch.stack(self.losses).mean().item(),
            "train/rows_per_second": totals["rows"] / totals["seconds"],
        }
        if validate:
            scores = score_streams(module.config, module.model)
            write_atomically(self.out / VALIDATION_FILE, scores.round(5).to_csv(index=False).encode())
            metrics |= summarise(scores)
        training = {
            "command": self.command,
            "config": asdict(module.config),
            "hardware": describe_hardware(module.device) | {"devices": trainer.world_size},
            "metrics": metrics,
            "started_from": module.earlier_training,
        }
        save_checkpoint(module.model, self.out / MODEL_FILE, training)
        done = min(module.progress(trainer.global_step), 1)
        trainer.progress_bar_metrics.update(loss=metrics["train/loss"], percent_done=100 * done)
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)
            logger.save()
