"""The server's options and its fixed limits."""

from dataclasses import dataclass
from pathlib import Path

from tfmcache.errors import InputError

MAX_BODY_BYTES = 16 * 2**20
MAX_BATCH = 1000  # operations in one request
MAX_QUEUED = 100_000  # operations ahead of a new request
MAX_NAME_LENGTH = 200  # of a stream or a caller's key
MAX_TEXT_LENGTH = 1000  # of a label or a feature's name

SLICE_SECONDS = 0.05  # after this long, a shard commits what it has done and takes up newer requests
DRAIN_SECONDS = 5  # at a stop, for the requests under way
CLOSE_SECONDS = 10  # and then for snapshots


@dataclass(frozen=True)
class Settings:
    data: Path = Path("tfmcache-data")
    checkpoint: str | None = None
    regressor: str | None = None
    budget: int | None = None
    device: str | None = None
    upgrade: bool = False
    salvage: bool = False
    shards: int = 1
    # These three hold for each shard.
    max_streams: int = 100_000
    memory_mb: int = 2048
    idle_seconds: int = 600
    # These two hold for each stream.
    max_waiting: int = 1_000_000
    snapshot_every: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is int and value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be at least 1, got {value}")

    def shard_path(self, index: int) -> Path:
        return self.data / f"shard-{index}.sqlite"
