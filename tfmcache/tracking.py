"""What is recorded of a run: its hardware, and its log in wandb."""

import importlib.util
import os
import platform
from pathlib import Path
from typing import Any

import torch


def describe_hardware(device: torch.device) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")  # on Linux, `platform` knows only the architecture
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
    }


def start_run(project: str | None, folder: Path, config: dict[str, Any]) -> Any:
    """Online for a user who is logged in, else offline, and never with a prompt. None without wandb."""
    if project is None or importlib.util.find_spec("wandb") is None:
        return None
    import wandb
    from requests.utils import get_netrc_auth  # where `wandb login` keeps its key

    settings = wandb.setup().settings
    logged_in = settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    mode: Any = "offline" if settings.mode == "online" and not logged_in else settings.mode
    project = os.environ.get("WANDB_PROJECT", project)
    return wandb.init(project=project, dir=folder, config=config, mode=mode, reinit="create_new")
