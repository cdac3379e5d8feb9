"""The Lightning module: the batches and one step of pretraining."""

import itertools
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from tfmcache.errors import InputError
from tfmcache.limits import MAX_BUDGET
from tfmcache.models import build_model
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.overrides import unknown
from tfmcache.training import batches, optimizers
from tfmcache.training.config import TrainConfig
from tfmcache.training.gradients import StaleGradients, Step, take_step
from tfmcache.training.validation import TRAINING


class Pretraining(lightning.LightningModule):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self.config = config
        torch.manual_seed(config.seed)
        self.model = build_model(config)
        if (length := (config.history or 0) + config.rows) <= self.model.mask.reach <= MAX_BUDGET:
            raise InputError(
                f"streams of {length} rows never outgrow a window of {config.window}: raise rows"
            )
        self.workers: StaleGradients | None = None
        self.first_step = 0
        self.earlier_training: dict[str, Any] | None = None
        if config.init:
            start = load_checkpoint(config.init)
            self.earlier_training = start.training
            try:
                self.model.start_from(start.model)
            except RuntimeError:
                raise InputError(f"init={config.init} is of another family or size than this run") from None
        modules = dict(self.model.named_children())
        for name in config.frozen:
            if name not in modules:
                raise unknown("module", name, modules)
            modules[name].requires_grad_(False)
        self.totals = {"seconds": 0.0, "streams": 0.0, "rows": 0.0}  # of training alone; kept across resumes

    def progress(self, step: int) -> float:
        by_time = self.totals["seconds"] / 60 / (self.config.minutes or torch.inf)
        return max(by_time, step / (self.config.steps or torch.inf))

    def configure_optimizers(self) -> Optimizer:
        return optimizers.build_optimizer(self.config, self.model)

    def on_train_batch_start(self, *_: Any) -> None:
        optimizers.prepare_step(
            self.trainer.optimizers[0], self.config, self.global_step, self.progress(self.global_step)
        )

    def train_dataloader(self) -> DataLoader[Any]:
        # Seeded by step and rank: a resumed run continues with new data, and no two ranks share any.
        seeds = (
            (TRAINING, self.config.seed, self.global_rank, step) for step in itertools.count(self.first_step)
        )
        source = batches.Batches(self.config, batches.training_queries(self.config, self.model))
        if self.config.stale_gradients:
            self.workers = StaleGradients(source, self.model, self.device)
        return (self.workers or source).load((seed, ()) for seed in seeds)

    def training_step(self, batch: batches.Batch | Step, *_: Any) -> Tensor:
        step = batch if isinstance(batch, Step) else take_step(self.config, self.model, batch)
        self.totals["streams"] += step.streams * self.trainer.world_size
        self.totals["rows"] += step.rows * self.trainer.world_size
        if self.workers is None or step.gradient is None:
            return step.loss
        self.workers.publish(self.model)
        slope = (parameters_to_vector(self.model.parameters()) * step.gradient).sum()
        return step.loss + (slope - slope.detach())  # the worker's loss, with the worker's gradient

    def on_before_optimizer_step(self, _: Optimizer) -> None:
        for parameter in self.parameters():  # one degenerate stream must not end a long run
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["totals"] = self.totals

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.totals, self.first_step = checkpoint["totals"], checkpoint["global_step"]
