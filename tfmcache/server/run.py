"""Opens the port and the shards, then serves until it is stopped."""

import os
import socket
import sys

import uvicorn

from tfmcache.errors import InputError
from tfmcache.server.app import create_app
from tfmcache.server.dispatcher import Dispatcher, local_shards
from tfmcache.server.folder import prepare_folder
from tfmcache.server.guard import clean_token, folder_token, is_loopback
from tfmcache.server.settings import DRAIN_SECONDS, Settings


def serve(settings: Settings, host: str, port: int, no_token: bool, ray_address: str | None) -> None:
    token = clean_token(os.environ.get("TFMCACHE_TOKEN", ""), "TFMCACHE_TOKEN")
    if no_token and token:
        raise InputError("TFMCACHE_TOKEN is set, and --no-token would ignore it: drop one of them")
    if no_token and not is_loopback(host):
        raise InputError(f"other machines could reach {host!r}, so --no-token is refused")
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, got {port}")
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        # Connections inherit it. Without it, asyncio's own loop holds each answer back for 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        settings = prepare_folder(settings)
        if ray_address is None:
            shards = local_shards(settings)
        else:
            from tfmcache.server.actors import ray_shards

            shards = ray_shards(settings, ray_address)
        if not token and not no_token:
            token = folder_token(settings.data / "token")
            print(
                f"Requests need 'Authorization: Bearer TOKEN', from {settings.data / 'token'}",
                file=sys.stderr,
            )
        app = create_app(Dispatcher(shards), token)
        # Idle connections outlast the usual client's and proxy's, so that none is closed under a request.
        config = uvicorn.Config(
            app,
            log_level="warning",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            lifespan="on",
            access_log=False,
        )
        print(f"Serving {settings.data} at http://{shown}:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(config).run([listener])
