"""The Lightning module: one step of pretraining, and validation on each drift kind."""

import time
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.optim import Optimizer

from priors.drift import DRIFTS
from tfmcache.errors import InputError
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.training import batches, optimizers
from tfmcache.training.config import TrainConfig

TRAINING, VALIDATION = 0, 1  # seeds start with one of these, so the two never share a stream


class Pretraining(lightning.LightningModule):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self.config = config
        torch.manual_seed(config.seed)
        self.model = build_model(config)
        self.earlier_training: dict[str, Any] | None = None
        if config.init:
            start = load_checkpoint(config.init)
            self.earlier_training = start.training
            try:
                self.model.load_state_dict(start.model.state_dict())
            except RuntimeError:
                raise InputError(f"init={config.init} is of another family or size than this run") from None
        self.totals = {"seconds": 0.0, "streams": 0.0, "rows": 0.0}  # of training alone; kept across resumes

    @property
    def progress(self) -> float:
        by_time = self.totals["seconds"] / 60 / (self.config.minutes or torch.inf)
        return max(by_time, self.global_step / (self.config.steps or torch.inf))

    def configure_optimizers(self) -> Optimizer:
        return optimizers.build_optimizer(self.config, self.model)

    def on_train_batch_start(self, *_: Any) -> None:
        self.step_started = time.perf_counter()
        optimizers.prepare_step(self.trainer.optimizers[0], self.config, self.global_step, self.progress)

    def training_step(self, *_: Any) -> Tensor:
        # Seeded by step and rank: a resumed run continues with new data, and no two ranks share any.
        seed = (TRAINING, self.config.seed, self.global_rank, self.global_step)
        with torch.autocast(self.device.type, enabled=False):
            batch = batches.draw_batch(self.config, self.model, seed)
        queries = 0 if self.model.cacheable else self.config.rows // 4
        logits, y = batches.predict_batch(self.model, batch, queries)
        self.totals["streams"] += len(y) * self.trainer.world_size
        self.totals["rows"] += y.numel() * self.trainer.world_size
        return batches.loss_and_accuracy(logits, y)[0]

    def on_before_optimizer_step(self, _: Optimizer) -> None:
        for parameter in self.parameters():  # one degenerate stream must not end a long run
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        self.totals["seconds"] += time.perf_counter() - self.step_started

    @torch.no_grad()
    def validate_on_prior(self) -> dict[str, float]:
        """Scores on fixed streams of each drift kind, trained on or not."""
        config = self.config
        split = config.validation == "split" or not self.model.cacheable
        queries = min(batches.SPLIT_QUERIES, config.rows // 4) if split else 0
        losses, scores = [], {}
        for kind, drift in enumerate(DRIFTS):
            accuracies: list[float] = []
            while len(accuracies) < config.validation_streams:
                batch = batches.draw_batch(config, self.model, (VALIDATION, kind, len(accuracies)), [drift])
                loss, accuracy = batches.loss_and_accuracy(*batches.predict_batch(self.model, batch, queries))
                losses += [loss.item()] * len(batch.y)
                accuracies += [accuracy.item()] * len(batch.y)
            scores[f"val/accuracy_{drift}"] = sum(accuracies) / len(accuracies)
        return {
            "val/loss": sum(losses) / len(losses),
            "val/accuracy": sum(scores.values()) / len(scores),
        } | scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["totals"] = self.totals

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.totals = checkpoint["totals"]
