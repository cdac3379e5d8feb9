"""The periodic stage: reads the long ring and decides which rows are stale and which columns matter."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, softplus

from tfmcache.models.config import NanoTabStreamSize
from tfmcache.models.nanotabstream import evidence
from tfmcache.models.nanotabstream.evidence import CONDITIONS, SEGMENTS, Evidence
from tfmcache.models.nanotabstream.layers import BINS, mlp
from tfmcache.models.nanotabstream.regression import fit_softmax
from tfmcache.models.nanotabstream.rows import TRAITS, Rows
from tfmcache.models.state import Layout, State, table

REGRESSIONS = 3  # linear, additive in rank bins, and temporal
BELIEFS = 2  # profiles of trust over age that the votes may use
CONTEXT = 32


class History(NamedTuple):
    """The long ring, in slot order: (streams, slots, ...)."""

    ages: Tensor
    labels: Tensor
    traits: Tensor
    bins: Tensor
    linear: Tensor
    level: Tensor
    step: Tensor
    deviation: Tensor
    last_label: Tensor


def layout(columns: int, classes: int, cell_width: int) -> Layout:
    conditions = min(CONDITIONS, columns)
    return {
        "context": table(1, (CONTEXT,)),
        "known": table(1, (classes,)),
        "coefficients": table(classes, (1, *[columns] * 4, classes, columns * BINS), lead=(REGRESSIONS,)),
        "bin_table": table(BINS, (cell_width, 1, BINS), lead=(columns,)),
        "conditions": table(conditions, (columns,), lead=(1,)),
        "conditional_gain": table(conditions * BINS, (columns, columns)),
    }


def _features(rows: History | Rows, last_label: Tensor) -> dict[str, Tensor]:
    """The regressions' inputs, in the order of their coefficients."""
    return {
        "one": torch.ones_like(rows.level[..., :1]),
        "linear": rows.linear,
        "level": rows.level,
        "step": rows.step,
        "deviation": rows.deviation,
        "last_label": last_label,
        "bins": rows.bins.flatten(2),
    }


def regress(rows: History | Rows, last_label: Tensor, summary: State) -> Tensor:
    """Each regression's class probabilities, (streams, rows, REGRESSIONS, classes)."""
    features = torch.cat(list(_features(rows, last_label).values()), -1)
    logits = (features @ summary["coefficients"].flatten(1, 2).transpose(1, 2)).unflatten(
        -1, (REGRESSIONS, -1)
    )
    known = summary["known"][:, :, None]
    return (logits + (known - 1) * 1e4).softmax(-1) * known


class Summary(nn.Module):
    def __init__(self, size: NanoTabStreamSize) -> None:
        super().__init__()
        self.solver_steps = size.solver_steps
        profiles = BELIEFS + REGRESSIONS
        self.embed_segment = mlp(evidence.CHANGE_FEATURES + TRAITS + 1, 48, 32)
        self.judge_segment = mlp(4 * 32, 48, 2 * profiles, gain=0.1)
        self.change_sensitivity = nn.Parameter(torch.ones(profiles))
        self.embed_column = mlp(evidence.COLUMN_FEATURES, 48, size.cell_width)
        self.embed_context = mlp(2 * 32 + size.cell_width + 2 * (TRAITS + 1) + 4, 64, CONTEXT)
        self.embed_bin = mlp(size.cell_width + CONTEXT + 3, 48, size.cell_width)
        self.penalise = mlp(size.cell_width + CONTEXT, 32, 6, gain=0.1)
        self.log_penalty = nn.Parameter(torch.tensor([0.0, 0.0, 0.5, 0.5, 1.0, 1.0]))

    def forward(self, history: History) -> tuple[State, Tensor]:
        """The summary's fields, and the log trust in each slot (streams, slots, BELIEFS)."""
        filled = (history.ages > 0).float()
        ends = torch.tensor(evidence.SEGMENT_ENDS, device=filled.device)
        segment = torch.bucketize(history.ages, ends)
        membership = one_hot(segment, SEGMENTS) * filled[..., None]  # (streams, slots, SEGMENTS)
        sizes = membership.sum(1)
        binned = evidence.bin_rows(history.bins, history.labels)
        by_segment = binned.tabulate(segment[..., None], SEGMENTS, filled)[:, 0]
        repeats = (history.labels * history.last_label).sum(-1, keepdim=True)
        trait_sums = membership.mT @ torch.cat([history.traits, repeats * 2 - 1], -1)

        log_trust, drift = self._judge(evidence.change_features(by_segment), trait_sums, sizes)
        trust = log_trust[..., 0].detach().exp()
        rows = (trust * sizes).sum(1, keepdim=True)
        trust = trust * rows / (trust.square() * sizes).sum(1, keepdim=True)  # counts become effective counts
        found = evidence.column_evidence(binned, by_segment, trust, (membership @ trust[..., None])[..., 0])

        known = history.labels.amax(1, keepdim=True)
        class_shares = history.labels.sum(1) / sizes.sum(1, keepdim=True)
        columns = self.embed_column(found.features) * found.present[..., None]
        width = found.present.sum(1, keepdim=True).clamp_min(1)
        scales = [rows / 256, width / 8, known.sum(-1), class_shares.square().sum(-1, keepdim=True)]
        trait_means = [trait_sums[:, :n].sum(1) / sizes[:, :n].sum(1, keepdim=True) for n in (4, SEGMENTS)]
        overview = [drift, columns.sum(1) / width, *trait_means, torch.cat(scales, -1).log()]
        context = self.embed_context(torch.cat(overview, -1))[:, None]

        columns = torch.cat([columns, context.expand(-1, columns.shape[1], -1)], -1)
        cells = self.embed_bin(
            torch.cat([columns[:, :, None].expand(-1, -1, BINS, -1), found.bin_features], -1)
        )
        relevance = found.features[..., :1]
        log_penalty = (self.penalise(columns) + self.log_penalty - relevance).clamp(-4, 9)
        slot_trust = membership @ log_trust
        weights = (slot_trust[..., BELIEFS:].exp() * filled[..., None]).mT
        bin_table = torch.cat([cells, relevance[:, :, None].expand(-1, -1, BINS, -1), found.bin_contrast], -1)
        return {
            "context": context,
            "known": known,
            "coefficients": self._fit(history, found, weights, log_penalty.exp()),
            "bin_table": bin_table * found.present[..., None, None],
            "conditions": one_hot(found.conditions, columns.shape[1]).float()[:, None],
            "conditional_gain": found.conditional_gain.flatten(3).flatten(1, 2),
        }, slot_trust[..., :BELIEFS]

    def _judge(self, changes: Tensor, trait_sums: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Log trust (streams, SEGMENTS, profiles): it falls at each change, and may return with a concept."""
        used = sizes.sign()[..., None]
        tokens = self.embed_segment(torch.cat([changes, trait_sums / (sizes[..., None] + 4)], -1)) * used
        pooled = torch.cat([tokens.sum(1) / used.sum(1), tokens.relu().amax(1)], -1)
        newer = pad(tokens, (0, 0, 1, -1))
        inputs = torch.cat([tokens, newer, pooled[:, None].expand(-1, SEGMENTS, -1)], -1)
        drop, offset = self.judge_segment(inputs).chunk(2, -1)
        change = changes[..., 6:7] * self.change_sensitivity  # the column that differs most from newer rows
        log_trust = offset - softplus(2 * (drop + change) - 5).cumsum(1) - 1e4 * (1 - used)
        return (log_trust - log_trust.amax(1, keepdim=True)).clamp_min(-15), pooled

    def _fit(self, history: History, found: Evidence, weights: Tensor, penalty: Tensor) -> Tensor:
        """Coefficients over the features of `regress`. Bins and changes are used for the top columns only."""
        streams, _, columns = history.level.shape
        classes, device = history.labels.shape[-1], weights.device
        parts = _features(history, history.last_label)
        *offsets, width = accumulate((part.shape[-1] for part in parts.values()), initial=0)
        starts = dict(zip(parts, offsets, strict=True))

        def first(count: int) -> Tensor:
            return torch.arange(count, device=device).expand(streams, -1)

        top = found.conditions
        top_penalty = penalty.gather(1, top[..., None].expand(-1, -1, penalty.shape[-1]))
        top_bins = (top[..., None] * BINS + torch.arange(BINS, device=device)).flatten(1)
        # Each term is (a part's name, the features taken from it, their penalties).
        intercept = ("one", first(1), weights.new_full((streams, 1), 0.01))
        linear = [("linear", first(columns), penalty[..., 0])]
        additive = [
            ("level", first(columns), penalty[..., 1]),
            ("bins", top_bins, top_penalty[..., 2].repeat_interleave(BINS, 1)),
        ]
        temporal = [
            ("level", top, top_penalty[..., 3]),
            ("step", top, top_penalty[..., 4]),
            ("deviation", top, top_penalty[..., 5]),
            ("last_label", first(classes), weights.new_ones(streams, classes)),
        ]

        stream = torch.arange(streams, device=device)[:, None]
        labels, fitted = history.labels.mT.contiguous(), []
        for model, terms in enumerate((linear, additive, temporal)):
            terms = [intercept, *terms]
            chosen = torch.cat([parts[part].mT[stream, taken] for part, taken, _ in terms], 1)
            used = torch.cat([starts[part] + taken for part, taken, _ in terms], 1)
            penalties = torch.cat([term[2] for term in terms], 1)[:, None]
            found_now = fit_softmax(chosen, labels, weights[:, model, None], penalties, self.solver_steps)
            everywhere = weights.new_zeros(streams, classes, width)
            fitted.append(everywhere.scatter(2, used[:, None].expand(-1, classes, -1), found_now))
        return torch.stack(fitted, 1)
