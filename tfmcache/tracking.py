"""Starts a wandb run: online for a user who is logged in, otherwise offline, and never with a prompt."""

import importlib.util
import os
from pathlib import Path
from typing import Any


def start_run(project: str | None, folder: Path, config: dict[str, Any]) -> Any:
    """The run, or None if it is switched off or wandb is not installed."""
    if project is None or importlib.util.find_spec("wandb") is None:
        return None
    import wandb
    from requests.utils import get_netrc_auth  # where `wandb login` keeps its key

    settings = wandb.setup().settings
    logged_in = settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    mode: Any = "offline" if settings.mode == "online" and not logged_in else settings.mode
    project = os.environ.get("WANDB_PROJECT", project)
    return wandb.init(project=project, dir=folder, config=config, mode=mode, reinit="create_new")
