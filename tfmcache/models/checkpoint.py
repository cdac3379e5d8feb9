"""Checkpoint files: weights, the model's config and how it was trained, in one safetensors file."""

from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.models import build_model, tensorfile
from tfmcache.models.base import Model
from tfmcache.models.config import ModelConfig

FORMAT_VERSION = 2  # format 1 has fewer keys in its config, and their defaults give its meaning
UNTRAINED = "untrained"  # the default's architecture with its initial weights; untrained:NAME is another's

Source = str | Path | None  # a shipped checkpoint's name, a path, or None for the default


@dataclass(frozen=True, eq=False)
class Checkpoint:
    model: Model
    name: str
    fingerprint: str  # of the weights and config
    training: dict[str, Any]


def shipped_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "checkpoints" if (package / "checkpoints").is_dir() else package.parent / "checkpoints"


def _config_values(config: ModelConfig) -> dict[str, Any]:
    """A training config has more keys than a model needs."""
    values = asdict(config)
    return {field.name: values[field.name] for field in fields(ModelConfig)}


def save_checkpoint(model: Model, path: Path, training: dict[str, Any]) -> None:
    header = {"config": _config_values(model.config), "training": training}
    write_atomically(path, tensorfile.pack("checkpoint", FORMAT_VERSION, model.state_dict(), header))


def load_checkpoint(source: Source = None, device: torch.device | str = "cpu") -> Checkpoint:
    """Frozen weights for serving. Everyone who asks for the same file shares one copy."""
    name = "default" if source is None else str(source)
    shipped = {path.stem: path for path in shipped_folder().glob("*.safetensors")}
    named = shipped | {f"{UNTRAINED}:{stem}": path for stem, path in shipped.items()}
    path = named.get(f"{UNTRAINED}:default" if name == UNTRAINED else name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(
            f"no checkpoint file {name}; the shipped names are: {', '.join([*shipped, UNTRAINED])}"
        )
    stat = path.stat()
    version = (stat.st_ino, stat.st_mtime_ns, stat.st_size)
    is_named = name in named or name == UNTRAINED
    return _load(path.resolve(), version, name if is_named else str(path.resolve()), torch.device(device))


@lru_cache(maxsize=8)
def _load(path: Path, version: tuple[int, ...], name: str, device: torch.device) -> Checkpoint:
    weights, header = tensorfile.unpack("checkpoint", FORMAT_VERSION, path.read_bytes(), str(path))
    defaults, is_trained = ModelConfig(), name.partition(":")[0] != UNTRAINED
    try:
        values = {
            key: type(getattr(defaults, key))(**value) if is_dataclass(getattr(defaults, key)) else value
            for key, value in header["config"].items()
        }
    except (AttributeError, TypeError) as error:
        raise InputError(f"{path} has a setting that this tfmcache lacks ({error}): upgrade it") from None
    # Outside inference mode, so that the weights can be copied for fine-tuning whoever loads them first.
    with torch.random.fork_rng([]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        model = build_model(ModelConfig(**values))
        if is_trained:
            model.load_state_dict(weights)
        fingerprint = tensorfile.digest(model.state_dict(), header["config"])
        model = model.to(device).eval().requires_grad_(False)
    return Checkpoint(model, name, fingerprint, header["training"] if is_trained else {})
