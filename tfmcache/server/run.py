"""Opens the port and the shards, then serves until it is stopped."""

import socket
from dataclasses import replace

import uvicorn

from tfmcache.errors import InputError
from tfmcache.server.app import create_app
from tfmcache.server.dispatcher import Dispatcher, local_shards
from tfmcache.server.guard import is_loopback
from tfmcache.server.settings import Settings


def serve(settings: Settings, host: str, port: int, token: str | None, ray_address: str | None) -> None:
    if not token and not is_loopback(host):
        raise InputError(f"other machines could reach {host!r}: set TFMCACHE_TOKEN to a secret first")
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, got {port}")
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        settings = replace(settings, data=settings.data.expanduser().resolve())
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds users' rows
        if ray_address is None:
            shards = local_shards(settings)
        else:
            from tfmcache.server.actors import ray_shards

            shards = ray_shards(settings, ray_address)
        app = create_app(Dispatcher(shards), token)
        # Idle connections outlast the usual client's and proxy's, so that none is closed under a request.
        config = uvicorn.Config(
            app, log_level="warning", ws="none", proxy_headers=False, timeout_keep_alive=75
        )
        print(f"Serving {settings.data} at http://{shown}:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(config).run([listener])
