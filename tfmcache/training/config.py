"""Every key that `train.py` takes. The model's own keys are in tfmcache/models/config.py."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal

import torch

from priors.drift import DRIFTS
from tfmcache.errors import InputError, unknown
from tfmcache.limits import MAX_BUDGET, MAX_CLASSES, MAX_COLUMNS
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.config import FAMILIES, ModelConfig
from tfmcache.overrides import parse_overrides

CLASS_COUNTS = [2, 4, 8, 16, 32, 64, 100]


@dataclass
class PriorConfig:
    drifts: list[str] = field(default_factory=lambda: list(DRIFTS))
    temporal_share: float = 0.35  # of streams whose rows depend on their neighbours in time
    max_columns: int = 128
    max_classes: int = MAX_CLASSES  # or the family's own limit, if that is lower
    delay_share: float = 0.15  # of batches whose labels arrive late
    young_share: float = 0.3  # of batches with less than the full history
    # Of batches with up to each of CLASS_COUNTS.
    class_shares: list[float] = field(default_factory=lambda: [0.52, 0.17, 0.16, 0.09, 0.03, 0.02, 0.01])
    # Shares of streams; see priors/hardships.py.
    rare_share: float = 0.0
    identifier_share: float = 0.0
    in_turn_share: float = 0.0
    turnover_share: float = 0.0
    sorted_share: float = 0.0  # of batches: tables sorted by class, then asked about rows of any class
    # For a model with a long memory.
    memory_share: float = 0.7  # of batches, in which it is on
    longest: int = 24_000  # rows in a stream
    returning_share: float = 0.2  # of the long batches, which hold recurring concepts only


@dataclass
class TrainConfig(ModelConfig):
    """Keys left at 0 get a default that suits the device and the family: see `resolve`."""

    model: Literal[tuple(FAMILIES)] = "nanotabpfn"  # type: ignore[valid-type]
    window: int = 256  # nanoTabStream's default is that of ModelConfig
    steps: int | None = None  # training stops at whichever bound comes first
    minutes: float | None = None  # 10 if there is no bound at all
    out: str | None = None  # a folder under runs/, named after the config
    init: str | None = None  # a checkpoint to start from
    frozen: list[str] = field(default_factory=list)  # top-level modules that keep the weights they start with
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int = 1
    workers: int | None = None  # processes that draw batches, for each device; none on a CPU
    stale_gradients: bool = False  # the workers also find the gradients: faster, but not repeatable
    optimizer: Literal["schedulefree", "adamw", "muon"] = "schedulefree"
    lr: float = 0.0
    weight_decay: float = 0.01
    gradient_clip: float = 1.0  # the largest norm of a step's gradient
    rare_weight: float = 1.0  # the most that a stream counts for in the loss if one class fills it
    warmup_steps: int = 50
    batch: int = 0  # streams per step and device, at ten columns; fewer when they are wider
    rows: int = 0  # scored rows per stream
    history: int | None = None  # at most this many rows fill the cache before the scored ones
    queries: int = 0  # score only this many last rows, asked at once, as a bidirectional model must
    prior: PriorConfig = field(default_factory=PriorConfig)
    validate_every: int = 500  # steps
    validation_streams: int = 64  # per drift kind; 0 skips validation
    validation: Literal["prequential", "split"] = "prequential"  # split: one context, then its queries
    short_contexts: list[int] = field(default_factory=list)  # an uncached model is also scored on these
    save_every: int = 50  # steps
    wandb_project: str | None = "tfmcache"  # null logs to the CSV file alone


SHARES = {item.name for item in fields(PriorConfig) if item.name.endswith("_share")}
MAY_BE_ZERO = {"seed", "weight_decay", "warmup_steps", "history", "inducing", *SHARES}
MAY_BE_ZERO |= {"workers", "queries", "validation_streams"}
NO_EFFECT = {"out", "device", "workers", "validate_every", "save_every", "wandb_project"}  # on a run's result
UPPER_LIMITS: dict[str, float] = dict.fromkeys(SHARES, 1) | {
    "max_columns": MAX_COLUMNS,
    "max_classes": MAX_CLASSES,
}
UPPER_LIMITS |= {"budget": MAX_BUDGET, "recent_share": 0.99}


def _check_ranges(config: Any) -> None:
    for name, value in ((item.name, getattr(config, item.name)) for item in fields(config)):
        if is_dataclass(value):
            _check_ranges(value)
        elif type(value) in (int, float):
            if not (value > 0 or (value == 0 and name in MAY_BE_ZERO)):
                raise InputError(
                    f"{name} must be {'0 or more' if name in MAY_BE_ZERO else 'above 0'}, got {value}"
                )
            if value > UPPER_LIMITS.get(name, 1e12):
                raise InputError(f"{name} must be at most {UPPER_LIMITS.get(name, 1e12)}, got {value}")


def resolve(config: TrainConfig) -> TrainConfig:
    """Fill in the defaults that depend on the device and the family, and check the values."""
    if config.device == "auto":
        config.device = "cuda" if torch.cuda.is_available() else "cpu"
    if config.device == "cuda" and torch.cuda.device_count() < config.devices:
        raise InputError(f"{config.devices} GPU(s) asked for, but torch sees {torch.cuda.device_count()}")
    on_gpu, is_ours = config.device == "cuda", config.model == "nanotabstream"
    if config.steps is None and config.minutes is None:
        config.minutes = 10.0
    config.lr = config.lr or (5e-3 if is_ours else 1e-3)
    config.batch = config.batch or (64 if on_gpu and is_ours else 16 if on_gpu else 4 if is_ours else 2)
    # Twice the window trains the steady state; our family reaches it through `history` instead.
    config.rows = config.rows or (384 if is_ours else max(2 * config.window, 16))
    if config.workers is None:
        config.workers = min(8, (os.cpu_count() or 1) // config.devices - 1) if on_gpu else 0
    if config.history is None:
        config.history = config.window + 128 if is_ours else 0

    _check_ranges(config)
    if config.rows < 16 or config.prior.max_classes < 2 or not config.prior.drifts:
        raise InputError("training needs at least 16 rows, 2 classes and one drift kind")
    if len(shares := config.prior.class_shares) != len(CLASS_COUNTS) or min(shares) < 0 or not sum(shares):
        raise InputError(f"prior.class_shares needs a share for each of {CLASS_COUNTS} classes")
    if config.stale_gradients and not config.workers:
        raise InputError("stale_gradients needs workers, such as one for each core")
    if config.queries >= config.rows or min(config.short_contexts, default=1) < 1:
        raise InputError("queries must be fewer than rows, and short_contexts above 0")
    for size in (config.nanotabpfn, config.nanotabicl):
        if size.width % (2 * size.heads):
            raise InputError(f"width {size.width} must be an even multiple of the {size.heads} heads")
    for name in config.prior.drifts:
        if name not in DRIFTS:
            raise unknown("drift kind", name, DRIFTS)
    return config


def load_config(arguments: Sequence[str]) -> TrainConfig:
    config = parse_overrides(TrainConfig, arguments)
    if config.init:  # so that nothing of that model is dropped unless a key asks for it
        config = parse_overrides(TrainConfig, arguments, **asdict(load_checkpoint(config.init).model.config))
    elif config.model == "nanotabstream":
        config = parse_overrides(TrainConfig, arguments, window=ModelConfig.window)
    return resolve(config)


def run_identity(config: TrainConfig) -> dict[str, Any]:
    """All that a run's weights and scores depend on. A checkpoint to start from counts by its content."""
    values = {key: value for key, value in asdict(config).items() if key not in NO_EFFECT}
    return values | {"init": config.init and load_checkpoint(config.init).fingerprint}
