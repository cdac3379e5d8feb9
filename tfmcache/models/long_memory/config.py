"""What defines a long memory. It has no pretrained weights, so these values are all there is to it."""

from dataclasses import dataclass, replace


@dataclass
class LongMemoryConfig:
    budget: int = 65_536  # rows stored, unless a stream asks otherwise
    store_megabytes: float = 16.0  # wide rows fill the store before the budget does
    tally_megabytes: float = 4.0
    tally_horizon: int = 65_536  # rows over which a tally fades to 1/e
    inputs: int = 1024  # indicators that the columns share, at least two each; drift may double them
    width: int = 128
    code_width: int = 8
    concepts: int = 6  # codes that a row can choose from between two consolidations
    concept_horizon: int = 32  # rows whose labels make that choice
    batch: int = 256
    least_steps: int = 2  # per block, while the network is no better than its linear path
    most_steps: int = 16
    rate: float = 8e-3
    linear_rate: float = 2e-2
    code_rate: float = 3e-2
    least_decay: float = 0.02  # weight decay rises while the network is overconfident on new rows
    most_decay: float = 1.0
    sparsity: float = 0.04  # an L1 penalty: rules tend to read few columns
    code_smoothness: float = 0.3  # the cost of a jump between the codes of neighbouring blocks
    recent_share: float = 0.3  # of a batch, drawn from the newest rows
    fresh_share: float | None = None  # extra draws of the last two blocks, per usual draw
    tolerance: float = 0.06  # overconfidence, as a share of the loss, that raises no decay
    solves_rare: bool = False  # while a class is rare, the linear path is solved under a prior
    spread_rows: int | None = (
        None  # that share the work of a block's update, which answers after them; under 32
    )
    momentum: float | None = None
    input_sparsity: float | None = None  # per unit of decay: a penalty on the norm of each input's weights
    # A numeric target needs many small steps to be precise, so it has these in the place of the above.
    number_width: int = 64
    number_batch: int = 128
    number_steps: int = 64
    number_old_share: float = 0.3  # of those steps, once the stream is long and while it does not drift
    number_decay: float = 1.0

    @property
    def for_numbers(self) -> "LongMemoryConfig":
        return replace(
            self,
            width=self.number_width,
            batch=self.number_batch,
            least_steps=self.number_steps // 4,
            most_steps=self.number_steps,
            most_decay=self.number_decay,
            rate=7e-3,
            momentum=0.9,
            sparsity=0.0,
            input_sparsity=0.2,
            code_smoothness=0.05,
        )
