"""`python train.py key=value ...`: pretrain a model, or resume the run that is in its folder."""

import hashlib
import itertools
import json
import logging
import shlex
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
from omegaconf import OmegaConf

from tfmcache.atomic import write_atomically
from tfmcache.denormals import flush_denormals
from tfmcache.errors import InputError
from tfmcache.training.config import TrainConfig, load_config
from tfmcache.training.module import Pretraining
from tfmcache.training.progress import MODEL_FILE, RESUME_FILE, Progress

# A run may be resumed with other values of these.
FREE_KEYS = {"steps", "minutes", "out", "device", "devices", "validate_every", "save_every", "wandb_project"}


def _identity(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in FREE_KEYS}


def _claim_folder(config: TrainConfig) -> Path:
    """The run's folder; never one that holds another run's model."""
    identity = _identity(asdict(config))
    suffix = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:6]
    out = Path(config.out or f"runs/{config.model}-{config.mask}-{config.window}-{suffix}").expanduser()
    record = out / "config.json"
    if (out / MODEL_FILE).exists():
        earlier = json.loads(record.read_text()) if record.exists() else {}
        if changed := [key for key, value in identity.items() if earlier.get(key, ...) != value]:
            raise InputError(f"{out} holds a run with another {changed[0]}: choose a new out=")
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(record, json.dumps(asdict(config), indent=2).encode())
    return out


def train(arguments: Sequence[str]) -> Path:
    """Returns the checkpoint's path."""
    config = load_config(arguments)
    module = Pretraining(config)
    out = _claim_folder(config)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", message=".*(LeafSpec|ended mid-epoch|before the epoch ended)")
    trainer = lightning.Trainer(
        accelerator=config.device,
        devices=config.devices,
        strategy="ddp_find_unused_parameters_true" if config.devices > 1 else "auto",
        precision="bf16-mixed" if config.device == "cuda" else "32-true",
        max_epochs=-1,  # Progress ends the run
        gradient_clip_val=1.0,
        callbacks=[Progress(out, shlex.join(["python", "train.py", *arguments]))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    resume = out / RESUME_FILE
    with flush_denormals():
        # Batches are drawn on the device inside each step, so the loader only counts.
        trainer.fit(
            module, itertools.count(), ckpt_path=resume if resume.exists() else None, weights_only=True
        )
    if trainer.is_global_zero:
        print(f"checkpoint: {out / MODEL_FILE}")
    return out / MODEL_FILE


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(f"{__doc__}\nconfig=FILE reads a recipe first. Keys, with their defaults here:\n")
        print(OmegaConf.to_yaml(asdict(load_config([]))))
    else:
        train(arguments)
