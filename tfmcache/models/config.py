"""What defines a model: stored in its checkpoint, and the top-level keys of a training config."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from tfmcache.models.long_memory.config import LongMemoryConfig
from tfmcache.models.masks import MASKS

# To add a family, subclass Model and name the class here.
FAMILIES = {
    "nanotabstream": "tfmcache.models.nanotabstream:NanoTabStream",
    "nanotabpfn": "tfmcache.models.nanotabpfn:NanoTabPFN",
    "nanotabicl": "tfmcache.models.nanotabicl:NanoTabICL",
}
REGRESSORS = {"nanotabstream": "tfmcache.models.nanotabstream.regressor:NanoTabStreamRegressor"}


@dataclass
class NanoTabPFNSize:
    layers: int = 3
    width: int = 96
    heads: int = 4
    hidden: int = 192
    classes: int = 10


@dataclass
class NanoTabICLSize:
    width: int = 96
    heads: int = 4
    column_blocks: int = 2
    row_blocks: int = 2
    context_blocks: int = 6
    summary_tokens: int = 4
    classes: int = 10
    inducing: int = 0  # above 0: the paper's pooled column stage, which cannot be cached


@dataclass
class NanoTabStreamConfig:
    """A checkpoint that lacks a key gets its default, so a default never changes: recipes set values."""

    regresses: ClassVar[bool] = False  # see NumberStages

    # Switches, by stage. What is off costs no operation and no state.
    changes: bool = True  # each cell's step since the last row, and its deviation from the recent mean
    last_labels: bool = True  # as experts, and as inputs of the temporal fit and the recent votes
    probe: bool = True  # a plain nearest-neighbour vote, and the traits that it gives each stored row
    drift_trust: bool = True  # tests each age segment for a change, and trusts its rows accordingly
    pair_evidence: bool = True  # scores each column given the most telling ones
    conditional_gains: bool = True  # looks those scores up for each row; needs pair_evidence
    break_ties: bool = False  # equally telling columns rank by their number, and not by rounding
    linear_fit: bool = True
    additive_fit: bool = True
    temporal_fit: bool = True
    kernel_fit: bool = False  # a regression on the closeness to a few stored rows
    robust_fits: bool = False  # the fits discount labels that look random, and learn their step lengths
    surprise: bool = True  # how overconfident the fits have been lately
    cell_refinement: bool = True  # cells see their row before they weigh the columns
    long_votes: bool = True
    key_bins: bool = True  # rank bins in the long keys: four fifths of their width
    bins_beside_memory: bool = True  # else only streams without a long memory, which learns rules, have them
    distance_kernel: bool = True  # each long head also weighs rows by a power of their distance
    recent_votes: bool = True
    sharp_votes: bool = True  # each head votes again with squared weights
    corrected_votes: bool = True  # each head corrects a fit by its local error
    recall: bool = False  # a long memory, whose answers are experts too
    recalled_votes: bool = False  # the heads compare rows by its answer, and correct it; needs recall
    hedge: bool = True  # leans on its linear expert while that pays over the whole window; needs recall
    class_shares: bool = True  # the classes' shares of the window, as an expert
    records: bool = True  # the experts' recent scores
    late_records: bool = False  # with late labels, score the answers that were given at the time
    product: bool = True  # a product of the experts beside their mixture
    class_readout: bool = True  # a last network that reads each class's answers

    cell_width: int = 32
    row_width: int = 96
    context_width: int = 32
    class_width: int = 32
    long_heads: int = 5
    recent_heads: int = 4
    bins: int = 8  # of a column's ranks
    binned_columns: int = 1000  # the first ones, whose bins are in the long keys
    top_columns: int = 12  # those that pair evidence conditions on, and that the fits use in full
    landmarks: int = 64  # the rows of the kernel fit
    solver_steps: int = 5
    longest_wait: int = 128  # rows between refreshes of a long ring while its fits hold; a multiple of 128
    lag_rows: int = 32
    probe_rows: int = 512
    recent_rows: int = 512
    horizons: list[int] = field(default_factory=lambda: [12, 64, 256])  # rows that a record averages over


class NumberStages(NanoTabStreamConfig):
    """The same settings, as a regressor hands them to its stages."""

    regresses = True


@dataclass
class ModelConfig:
    model: Literal[tuple(FAMILIES)] = "nanotabstream"  # type: ignore[valid-type]
    mask: Literal[tuple(MASKS)] = "sliding"  # type: ignore[valid-type]
    window: int = 2048  # rows a sliding model reads; for the other masks, the default budget
    recency_bias: bool = False  # a learned slope per head in the paper's families
    absence: bool = False  # the scaler reads the gaps of a sparse column as a value
    task: Literal["classification", "regression"] = "classification"
    long_memory: LongMemoryConfig = field(default_factory=LongMemoryConfig)  # see nanotabstream.recall
    nanotabstream: NanoTabStreamConfig = field(default_factory=NanoTabStreamConfig)
    nanotabpfn: NanoTabPFNSize = field(default_factory=NanoTabPFNSize)
    nanotabicl: NanoTabICLSize = field(default_factory=NanoTabICLSize)
