"""`python train.py key=value ...`: pretrain a model, or resume the run that is in its folder."""

import csv
import hashlib
import json
import logging
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import OmegaConf
from torch.nn.attention import SDPBackend, sdpa_kernel

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.models.checkpoint import load_checkpoint
from tfmcache.models.denormals import flush_denormals
from tfmcache.tracking import start_run
from tfmcache.training.config import TrainConfig, load_config, run_identity
from tfmcache.training.module import Pretraining
from tfmcache.training.progress import METRICS_FILE, MODEL_FILE, Progress

RESUME_FILE = "resume.ckpt"
IS_FIRST_RANK = rank_zero_only.rank == 0  # type: ignore[attr-defined]  # DDP reruns the command for the others
# Not cuDNN's kernels, which are planned anew for each of a run's many shapes.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
NOISE = (
    "LeafSpec|ended mid-epoch|before the epoch ended|exists and is not empty|many workers|already in progress"
    "|persistent_workers"
)


def run_name(config: TrainConfig) -> str:
    digest = hashlib.sha256(json.dumps(run_identity(config)).encode()).hexdigest()
    return f"{config.model}-{config.mask}-{config.window}-{digest[:8]}"


def _claim_folder(config: TrainConfig, out: Path) -> None:
    """A folder may hold this run, or a shorter one to extend; never another."""
    record, identity = out / "config.json", run_identity(config)
    if (out / MODEL_FILE).exists():
        # A key that is newer than the run had its default then.
        recorded = json.loads(record.read_text()) if record.exists() else {"model": None}
        earlier: Any = OmegaConf.to_container(OmegaConf.merge(asdict(TrainConfig()), recorded))
        earlier["init"] = earlier.get("init_fingerprint", earlier["init"] and identity["init"])
        if changed := [
            key for key in identity if earlier[key] != identity[key] and key not in ("steps", "minutes")
        ]:
            raise InputError(f"{out} holds a run with another {changed[0]}: choose a new out=")
        reached = load_checkpoint(out / MODEL_FILE).training["metrics"]
        for bound, used in (("steps", reached["step"]), ("minutes", reached["minutes"])):
            if identity[bound] not in (None, earlier[bound]) and used > identity[bound]:
                raise InputError(f"{out} holds a run of {used:g} {bound}, more than asked: choose a new out=")
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(
        record, json.dumps(asdict(config) | {"init_fingerprint": identity["init"]}, indent=2).encode()
    )


def _open_loggers(out: Path, run: Any, step: int) -> list[Logger]:
    """Each gets the run's metrics up to this step, since a CSV logger starts its file anew."""
    lines = (out / METRICS_FILE).read_text().splitlines() if step and (out / METRICS_FILE).exists() else []
    earlier = [
        {name: json.loads(cell.replace("nan", "NaN")) for name, cell in row.items() if cell}
        for row in csv.DictReader(lines)
    ]
    loggers: list[Logger] = [
        CSVLogger(out, name="", version=""),
        *([WandbLogger(experiment=run)] if run else []),
    ]
    for logger in loggers:
        for metrics in earlier:
            if metrics["step"] <= step:
                logger.log_metrics(metrics, metrics["step"])
        logger.save()
    return loggers


def train(arguments: Sequence[str]) -> Path:
    """Returns the checkpoint's path."""
    config = load_config(arguments)
    module = Pretraining(config)
    out = Path(config.out or f"runs/{run_name(config)}").expanduser()
    resume, run = out / RESUME_FILE, None
    if IS_FIRST_RANK:
        _claim_folder(config, out)
        run = start_run(config.wandb_project, out, asdict(config))
    if resume.exists():
        module.on_load_checkpoint(torch.load(resume, "cpu", weights_only=True))
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with warnings.catch_warnings(), flush_denormals(), sdpa_kernel(ATTENTION_KERNELS), run or nullcontext():
        warnings.filterwarnings("ignore", message=f"(?s).*({NOISE})")
        loggers = _open_loggers(out, run, module.first_step)
        if module.progress(module.first_step) >= 1:
            return out / MODEL_FILE
        trainer = lightning.Trainer(
            accelerator=config.device,
            devices=config.devices,
            strategy="ddp_find_unused_parameters_true" if config.devices > 1 else "auto",
            precision="bf16-mixed" if config.device == "cuda" else "32-true",
            max_epochs=-1,  # Progress ends the run
            gradient_clip_val=config.gradient_clip,
            use_distributed_sampler=False,
            logger=loggers,
            callbacks=[
                Progress(out, shlex.join(["python", "train.py", *arguments])),
                ModelCheckpoint(
                    out, resume.stem, every_n_train_steps=config.save_every, enable_version_counter=False
                ),
                TQDMProgressBar(),
            ],
            enable_model_summary=False,
        )
        trainer.fit(module, ckpt_path=resume if resume.exists() else None, weights_only=True)
        trainer.save_checkpoint(resume)
    return out / MODEL_FILE


def _next_commands(checkpoint: Path) -> str:
    path = shlex.quote(str(checkpoint))
    if not load_checkpoint(checkpoint).model.cacheable:
        return f"score it:     python study.py validation learners=reencode streams=sine checkpoint={path}"
    bench = "python serve_bench.py" if Path(sys.argv[0]).name == "train.py" else "tfmcache bench"
    return (
        f"score it:     tfmcache evaluate FILE --checkpoint {path}\n"
        f"benchmark it: {bench} --budgets 128..2000 --checkpoint {path}"
    )


def main(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(f"{__doc__}\nconfig=NAME_OR_FILE reads a recipe first. Keys, with their defaults here:\n")
        print(OmegaConf.to_yaml(asdict(load_config([]))))
        return
    checkpoint = train(arguments)
    if IS_FIRST_RANK:
        print(f"checkpoint:   {checkpoint}\n{_next_commands(checkpoint)}")
