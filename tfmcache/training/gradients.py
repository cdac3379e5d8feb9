"""A step's loss, and workers that each find a whole step's gradient.

nanoTabStream's step is thousands of small operations, so one process keeps neither a GPU nor many cores busy.
"""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, Dataset

from tfmcache.models.base import Model
from tfmcache.models.denormals import flush_denormals
from tfmcache.training import batches
from tfmcache.training.config import TrainConfig
from tfmcache.training.losses import loss_and_score, rarity_weights


class Step(NamedTuple):
    loss: Tensor
    streams: int
    rows: int
    gradient: Tensor | None = None  # of all weights in one vector, if a worker found it


def take_step(config: TrainConfig, model: Model, batch: batches.Batch) -> Step:
    logits, y = batches.predict_batch(model, batch, batches.training_queries(config, model))
    weights = rarity_weights(batch).clamp(1, config.rare_weight)
    return Step((loss_and_score(logits, y)[0] * weights).mean(), len(y), y.numel())


class StaleGradients(Dataset[Step]):
    """A worker reads the weights once it has drawn its batch. They are a few steps old when it is done."""

    def __init__(self, source: batches.Batches, model: Model, device: torch.device) -> None:
        self.source, self.device = source, device
        self.weights = parameters_to_vector(model.parameters()).detach().cpu().share_memory_()
        self.model: Model | None = None

    def publish(self, model: Model) -> None:
        self.weights.copy_(parameters_to_vector(model.parameters()).detach())

    def __getitem__(self, key: batches.Key) -> Step:
        with flush_denormals():
            batch = move_data_to_device(self.source[key], self.device)
            model = self.model = self.model or copy.deepcopy(self.source.model).to(self.device)
            vector_to_parameters(self.weights.to(self.device, copy=True), model.parameters())
            step = take_step(self.source.config, model, batch)
            gradients = torch.autograd.grad(step.loss, list(model.parameters()), materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in gradients]).nan_to_num(0, 0, 0)
        return step._replace(loss=step.loss.detach().cpu(), gradient=gradient.cpu())

    def load(self, keys: Iterable[batches.Key]) -> DataLoader[Step]:
        return DataLoader(
            self,
            batch_size=None,
            sampler=keys,
            num_workers=self.source.config.workers or 0,
            multiprocessing_context="spawn",  # a forked process cannot use CUDA
            prefetch_factor=1,
            in_order=False,
        )
