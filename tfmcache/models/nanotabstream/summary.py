"""The periodic stage: reads the long ring and decides which rows are stale and which columns matter.

It reads the ring's rows as `history`, in slot order (streams, slots, ...): their ages, labels, traits and
last label, and for each cell what `rows.describe` found, with its bins as one position.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad, softplus

from tfmcache.models.config import NanoTabStreamConfig
from tfmcache.models.nanotabstream import evidence, fits, landmarks
from tfmcache.models.nanotabstream.evidence import COMPARISONS, SEGMENTS
from tfmcache.models.nanotabstream.layers import Axis, Named, mlp, names, widths
from tfmcache.models.nanotabstream.rows import TRAITS, top_bins
from tfmcache.models.state import Layout, State, table

BELIEFS = 2  # profiles of trust over age that the votes may use; the evidence uses the first
SEGMENT_WIDTH, HIDDEN = 32, 48  # these networks run once per refresh on a few tokens: their size costs little
TRAIT_AGE = 128  # the context compares the traits of the rows up to this age with those of all
LEAST_LOG_TRUST = -15  # as good as none, but far from underflow
LOG_PENALTY_RANGE = (-4, 9)  # from a free coefficient to one held at zero


def layout(config: NanoTabStreamConfig, columns: int, classes: int) -> Layout:
    contrast = config.bins * (config.long_votes and config.key_bins)
    bin_table = widths({"cell": config.cell_width, "relevance": 1, "contrast": contrast})
    fields = {"context": table(1, {"context": config.context_width})} | fits.layout(config, columns, classes)
    fields["bin_table"] = table(config.bins, bin_table, lead=(columns,))
    top, has_gains = min(config.top_columns, columns), config.pair_evidence and config.conditional_gains
    if has_gains or config.kernel_fit:
        fields["conditions"] = table(top, {"is_top": columns}, lead=(1,))
    if config.kernel_fit:
        fields["landmarks"] = landmarks.field(config, columns)
    if has_gains:
        fields["conditional_gain"] = table(top * config.bins, {"gain": columns, "square": columns})
    return fields


class Summary(nn.Module):
    def __init__(self, config: NanoTabStreamConfig) -> None:
        super().__init__()
        self.config, terms = config, fits.terms(config)
        traits: dict[str, Axis] = {"traits": TRAITS * config.probe, "repeats": config.last_labels}
        profiles: Axis = {"beliefs": BELIEFS, "fits": list(terms)}
        penalties: Axis = {fit: list(parts) for fit, parts in terms.items()}
        column = {"column": config.cell_width, "context": config.context_width}
        self.axes = {"change_sensitivity": (profiles,), "log_penalty": (penalties,)}
        self.traits = widths(traits)

        if config.drift_trust:
            self.embed_segment = mlp(evidence.CHANGE_FEATURES | {"traits": traits}, HIDDEN, SEGMENT_WIDTH)
            segment = {"own": SEGMENT_WIDTH, "newer": SEGMENT_WIDTH, "drift": 2 * SEGMENT_WIDTH}
            self.judge_segment = mlp(segment, HIDDEN, {"drop": profiles, "offset": profiles}, gain=0.1)
            self.change_sensitivity = nn.Parameter(torch.ones(len(names(profiles))))
        self.embed_column = mlp(evidence.column_features(config), HIDDEN, config.cell_width)
        overview: dict[str, Axis] = {"drift": 2 * SEGMENT_WIDTH * config.drift_trust}
        overview |= {"columns": config.cell_width, "new_traits": traits, "all_traits": traits, "scales": 4}
        self.embed_context = mlp(overview, 2 * config.context_width, config.context_width)
        self.embed_bin = mlp({"column": column} | evidence.bin_features(config), HIDDEN, config.cell_width)
        if terms:
            self.penalise = mlp(column, SEGMENT_WIDTH, penalties, gain=0.1)
            starts = [start for parts in terms.values() for start in parts.values()]
            self.log_penalty = nn.Parameter(torch.tensor(starts))
        if config.kernel_fit:
            self.landmarks = landmarks.Landmarks(config)
        self.solver = fits.Solver(config) if fits.is_robust(config) else None

    def forward(self, history: Named, fields: Layout) -> tuple[State, Named]:
        """The summary's tables, and for each slot its log trust ("beliefs") and each fit's probabilities."""
        config, labels = self.config, history.get("group", history["labels"])  # numbers count by their group

        # Count the rows by age segment.
        filled = history["ages"].sign()  # (streams, slots)
        segment = torch.bucketize(history["ages"], torch.tensor(evidence.SEGMENT_ENDS, device=filled.device))
        membership = one_hot(segment, SEGMENTS) * filled[..., None]  # (streams, slots, SEGMENTS)
        sizes = membership.sum(1)
        binned = evidence.bin_rows(history, labels, config.bins)
        by_segment = binned.tabulate(segment[..., None], SEGMENTS, filled)[:, 0]
        if config.last_labels:
            repeats = (labels * history.get("last_group", history["last_label"])).sum(-1, keepdim=True)
            history = history | {"repeats": repeats * 2 - 1}
        traits = membership.mT @ torch.cat([labels[..., :0], *(history[name] for name in self.traits)], -1)

        # Decide how far to trust each segment.
        overview: Named = {}
        if config.drift_trust:
            log_trust, overview["drift"] = self._judge(evidence.change_features(by_segment), traits, sizes)
        else:
            log_trust = sizes.new_zeros(*sizes.shape, BELIEFS + len(fits.terms(config)))
        beliefs, fit_trust = (membership @ log_trust).tensor_split(
            [BELIEFS], -1
        )  # (streams, slots, profiles)
        trust = log_trust[..., 0].detach().exp()
        rows = (trust * sizes).sum(1, keepdim=True)
        trust = trust * rows / (trust.square() * sizes).sum(1, keepdim=True)  # counts become effective counts

        # Describe each column, then the stream, then each bin.
        found = evidence.column_evidence(config, binned, by_segment, trust, trust.gather(1, segment) * filled)
        present, relevance = found["present"], found["relative_relevance"]
        columns = self.embed_column(found) * present  # (streams, columns, cell_width)
        width, known = present.sum(1).clamp_min(1), labels.amax(1, keepdim=True)
        class_shares = labels.sum(1) / sizes.sum(1, keepdim=True)
        scales = [rows / 256, width / 8, known.sum(-1), class_shares.square().sum(-1, keepdim=True)]
        overview |= {"columns": columns.sum(1) / width, "scales": torch.cat(scales, -1).log()}
        for name, count in (("new_traits", evidence.segments_up_to(TRAIT_AGE)), ("all_traits", SEGMENTS)):
            overview[name] = traits[:, :count].sum(1) / sizes[:, :count].sum(1, keepdim=True)
        context = self.embed_context(overview)[:, None]  # (streams, 1, context_width)
        columns = torch.cat([columns, context.expand(-1, columns.shape[1], -1)], -1)

        def per_bin(values: Tensor) -> Tensor:
            return values[:, :, None].expand(-1, -1, config.bins, -1)

        cells = self.embed_bin(found | {"column": per_bin(columns)})  # (streams, columns, bins, cell_width)
        bin_table = fields["bin_table"].join(found | {"cell": cells, "relevance": per_bin(relevance)})
        tables, slots = (
            {"context": context, "bin_table": bin_table * present[..., None]},
            {"beliefs": beliefs},
        )
        if "conditions" in fields:
            tables["conditions"] = one_hot(found["top"], columns.shape[1]).float()[:, None]
        if "conditional_gain" in fields:
            tables["conditional_gain"] = found["conditional_gain"].flatten(3).flatten(1, 2)

        # Fit the regressions, with a weight for each row and a penalty for each column.
        history = history | {"top_bins": top_bins(history, found["top"], config.bins)}
        if config.kernel_fit:
            tables["landmarks"], closeness, penalty = self.landmarks(
                history, found, cells, context, fields["landmarks"]
            )
            history = history | {"closeness": closeness, "landmark_penalty": penalty}
        if "coefficients" in fields:
            penalty = (self.penalise(columns) + self.log_penalty - relevance).clamp(*LOG_PENALTY_RANGE).exp()
            weights = (fit_trust.exp() * filled[..., None]).mT
            learned = self.solver(context) if self.solver else None
            fitted = fits.fit(
                config, history, found["top"], weights, penalty, fields["coefficients"], learned
            )
            tables |= fitted[0] | ({"known": known} if "known" in fields else {})
            slots |= fitted[1]
        return tables, slots

    def _judge(self, changes: Named, traits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Log trust (streams, SEGMENTS, profiles): it falls at each change, and may return with a concept."""
        used = sizes.sign()[..., None]
        tokens = self.embed_segment(changes | {"traits": traits / (sizes[..., None] + 4)}) * used
        drift = torch.cat([tokens.sum(1) / used.sum(1), tokens.relu().amax(1)], -1)
        inputs = {"own": tokens, "newer": pad(tokens, (0, 0, 1, -1))}
        drop, offset = self.judge_segment(inputs | {"drift": drift[:, None].expand(-1, SEGMENTS, -1)}).chunk(
            2, -1
        )
        # Untrained, trust starts to fall where one column's z-score against the newer rows passes about ten.
        change = changes["largest_z"][..., COMPARISONS.index("newer"), None] * self.change_sensitivity
        log_trust = offset - softplus(2 * (drop + change) - 5).cumsum(1) - 1e4 * (1 - used)
        return (log_trust - log_trust.amax(1, keepdim=True)).clamp_min(LEAST_LOG_TRUST), drift
