"""Stage 3: weighs the experts' answers by their recent record, then reads out each class alike."""

import torch
from torch import Tensor, nn

from tfmcache.models.memory import Memory
from tfmcache.models.nanotabstream.layers import mlp
from tfmcache.models.nanotabstream.records import HORIZONS, read_record


class Mixer(nn.Module):
    def __init__(self, experts: int, extras: int, width: int) -> None:
        super().__init__()
        self.experts = experts
        self.trust = nn.Parameter(torch.tensor([[1.0, 6.0, 12.0]]))
        self.embed = mlp(len(HORIZONS) * (2 * experts + 1) + experts + extras + width, width, width)
        self.gates = nn.Linear(width, 2 * experts + len(HORIZONS) + 32)
        self.embed_class = nn.Linear(2 * experts + 1, 32)
        self.read_class = mlp(32, 32, 1, gain=0.05)
        with torch.no_grad():
            self.gates.weight.mul_(0.1)
            self.gates.bias.zero_()

    def forward(
        self, answers: Tensor, row: Tensor, extras: Tensor, kernels: Tensor, memory: Memory
    ) -> Tensor:
        """answers is (streams, rows, classes, experts); returns logits (streams, rows, classes)."""
        log_answers = (answers + 0.01).log()
        certainty = answers.square().sum(2)

        def scores(labels: Tensor) -> Tensor:
            """Log and Brier scores, mostly relative to the average expert."""
            hit = (labels[:, :, None] @ answers).squeeze(2)
            both = torch.stack([(hit + 0.03).log(), 2 * hit - certainty], 2)
            return (both - 0.9 * both.mean(-1, keepdim=True)).flatten(2)

        records = read_record("records", scores, kernels, row.shape[1], memory)
        hidden = self.embed(torch.cat([records.flatten(2) * 3, certainty * 2 - 1, extras, row], -1))
        preference, power, trust, shift = self.gates(hidden).split(
            [*[self.experts] * 2, len(HORIZONS), 32], -1
        )
        merit = (self.trust * trust.clamp_max(3).exp())[:, :, None] @ records[..., 1 : 1 + self.experts]
        weights = (preference[:, :, None] + merit).softmax(-1)
        log_mixture = (answers @ weights.transpose(-1, -2) + 1e-3).log()

        classes = self.embed_class(torch.cat([log_answers / 2 + 1, answers * 2 - 1, log_mixture / 2 + 1], -1))
        product = log_answers @ power[..., None] / self.experts**0.5
        return (log_mixture + product + self.read_class(classes + shift[:, :, None]))[..., 0]
