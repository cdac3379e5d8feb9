"""Stage 3: weighs the experts' answers by their recent record, then reads out each class alike."""

import torch
from torch import Tensor, nn

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.memory import Memory
from tfmcache.models.nanotabstream import records
from tfmcache.models.nanotabstream.layers import Axis, Dense, Named, mlp, split, widths

START_TRUST = (1.0, 6.0, 12.0)  # in the record at each horizon: a longer one is less noisy
MAX_LOG_TRUST = 3  # a row may raise it twentyfold
SHARED_SCORE = 0.9  # of the experts' mean score is taken off each; the rest tells how hard the rows are
# Added to a probability before its logarithm, so that a confident miss does not outweigh everything else.
SCORE_FLOOR, ANSWER_FLOOR, MIXTURE_FLOOR = 0.03, 0.01, 1e-3
RECALLED_FLOOR = 3e-4  # the long memory has seen enough rows to rank small probabilities
SCALING = {
    "records": (3, 0),
    "certainty": (2, -1),
    "concentration": (0.5, 1.5),
    "answers": (2, -1),
    "logs": (0.5, 1),
    "mixture": (0.5, 1),
}


class Mixer(nn.Module):
    def __init__(
        self, config: NanoTabStreamConfig, experts: dict[str, Axis], inputs: dict[str, Axis]
    ) -> None:
        super().__init__()
        self.config, self.experts = config, widths(experts)
        self.scores: Axis = {"log": experts, "brier": experts}
        horizons = len(config.horizons) * config.records
        if config.records:
            self.axes = {"trust": (1, horizons)}
            self.trust = nn.Parameter(torch.tensor([(START_TRUST + START_TRUST[-1:] * horizons)[:horizons]]))
        own = {"records": records.axis(config, self.scores) if config.records else 0, "certainty": experts}
        self.embed = mlp(own | inputs, config.row_width, config.row_width, scaling=SCALING)
        gates: dict[str, Axis] = {"preference": experts, "power": experts if config.product else 0}
        gates |= {
            "trust": horizons,
            "shift": config.class_width * config.class_readout,
            "restore": config.recall,
        }
        self.gates, self.gate_widths = Dense(config.row_width, gates), widths(gates)
        if config.class_readout:
            features: Axis = {"logs": experts, "answers": experts, "mixture": 1}
            self.embed_class = Dense(features, config.class_width, scaling=SCALING)
            self.read_class = mlp(config.class_width, config.class_width, 1, gain=0.05)
        floors = [
            [RECALLED_FLOOR if group == "recalled" else ANSWER_FLOOR] * n for group, n in self.experts.items()
        ]
        self.floors = nn.Buffer(
            torch.tensor([floor for group in floors for floor in group]), persistent=False
        )
        with torch.no_grad():
            self.gates.weight.mul_(0.1)
            self.gates.bias.zero_()

    def forward(
        self, groups: Named, inputs: Named, kernels: Tensor | None, timely: Tensor | None, memory: Memory
    ) -> tuple[Tensor, Named]:
        """Logits (streams, rows, classes) and gates, from answers (streams, rows, experts, classes)."""
        config, experts = self.config, sum(self.experts.values())
        answers = torch.cat([groups[name] for name in self.experts], 2).transpose(-1, -2)
        certainty = answers.square().sum(2)  # (streams, rows, experts)

        def scores(labels: Tensor) -> Tensor:
            hit = labels[:, :, None] @ answers
            both = torch.cat([(hit + SCORE_FLOOR).log(), 2 * hit - certainty[:, :, None]], 2)
            return (both - SHARED_SCORE * both.mean(-1, keepdim=True)).flatten(2)

        inputs = inputs | {"certainty": certainty}
        if config.records and kernels is not None:
            record = records.read_record("records", scores, kernels, answers.shape[1], memory, timely)
            inputs["records"] = record.flatten(2)
        gates = split(
            self.gates(self.embed(inputs))[:, :, None], self.gate_widths
        )  # (streams, rows, 1, width)

        merit = gates["preference"]
        if config.records:
            log_scores = record[..., 1 : 1 + experts]  # (streams, rows, horizons, experts)
            merit = merit + (self.trust * gates["trust"].clamp_max(MAX_LOG_TRUST).exp()) @ log_scores
        logits = mixture = (answers @ merit.softmax(-1).transpose(-1, -2) + MIXTURE_FLOOR).log()

        if config.product or config.class_readout:
            logs = (answers + self.floors).log()  # (streams, rows, classes, experts)
        if config.product:
            logits = logits + logs @ gates["power"].transpose(-1, -2) / experts**0.5
        if config.class_readout:
            features = {"logs": logs, "answers": answers, "mixture": mixture}
            logits = logits + self.read_class(self.embed_class(features) + gates["shift"])
        return logits[..., 0], gates
