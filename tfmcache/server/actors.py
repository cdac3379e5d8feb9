"""Shards as Ray actors. Ray places and restarts them, and a restarted one reopens its store."""

import math
import secrets
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from tfmcache.atomic import write_atomically
from tfmcache.errors import InputError
from tfmcache.server.dispatcher import ShardCall
from tfmcache.server.messages import Refusal
from tfmcache.server.settings import Settings
from tfmcache.server.shard import Shard

PLACEMENT_SECONDS = 120


class ShardActor:
    def __init__(self, settings: Settings, index: int, identity: bytes) -> None:
        self.settings, self.index, self.identity = settings, index, identity

    @cached_property
    def shard(self) -> Shard:
        """Opened on use: an error in the constructor would end the actor for good."""
        marker = self.settings.data / "identity"
        # On a node with a folder of its own, the shard would start again empty and nobody would notice.
        if not marker.exists() or marker.read_bytes() != self.identity:
            raise InputError(f"every Ray node must see the server's own folder at {self.settings.data}")
        return Shard(self.settings, self.index)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.shard, method)(*args)


def gpu_share(settings: Settings) -> float:
    """What each actor asks for. Ray would wait for ever for GPUs that it does not have."""
    if settings.device in (None, "cpu"):
        return 0
    if settings.device != "cuda":
        raise InputError(f"with --ray, --device is cpu or cuda, not {settings.device}: Ray picks the GPUs")
    if not (gpus := int(ray.available_resources().get("GPU", 0))):
        raise InputError("--device cuda needs a free GPU, and the Ray cluster has none")
    return 10_000 // math.ceil(settings.shards / gpus) / 10_000  # Ray counts in ten-thousandths


def ray_shards(settings: Settings, address: str) -> list[ShardCall]:
    if address in ("", "local"):  # Ray would start a cluster, open to the network and with no token
        raise InputError("--ray takes the address of a running cluster, or auto")
    ray.init(address)
    marker = settings.data / "identity"
    if not marker.exists():
        write_atomically(marker, secrets.token_hex().encode(), private=True)
    for option in ("checkpoint", "regressor"):
        if (path := Path(getattr(settings, option) or "")).is_file():
            settings = replace(settings, **dict[str, Any]({option: str(path.resolve())}))
    # Calls are not retried: one that died after its commit would learn a row twice.
    actor_type = ray.remote(ShardActor).options(
        max_restarts=-1,
        max_task_retries=0,
        num_cpus=0,  # or more shards than free CPUs would wait for ever
        num_gpus=gpu_share(settings),
        scheduling_strategy="SPREAD",
    )
    settings = replace(settings, device=settings.device or "cpu")
    actors: list[Any] = [actor_type.remote(settings, i, marker.read_bytes()) for i in range(settings.shards)]
    try:
        ray.get([actor.__ray_ready__.remote() for actor in actors], timeout=PLACEMENT_SECONDS)
        ray.get([actor.call.remote("run", {}) for actor in actors])  # an upgrade may take long
    except GetTimeoutError:
        raise InputError(
            f"Ray did not start {settings.shards} actors in {PLACEMENT_SECONDS} seconds"
        ) from None
    except RayTaskError as error:
        raise error.cause from None
    return [partial(_call, actor) for actor in actors]


async def _call(actor: Any, method: str, *args: Any) -> Any:
    try:
        return await actor.call.remote(method, *args)
    except RayActorError:
        raise Refusal(503, "a shard is restarting; send this again shortly") from None
    except RayTaskError as error:
        if isinstance(error.cause, InputError):
            raise Refusal(503, f"a shard cannot start: {error.cause}") from None
        raise error.cause from error
