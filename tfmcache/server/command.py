"""Serve many named streams over HTTP."""

import gc
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from tfmcache.cli import Parser
from tfmcache.errors import InputError
from tfmcache.server.settings import DRAIN_SECONDS, Settings


def _parser() -> Parser:
    epilog = "Requests bear a token: TFMCACHE_TOKEN if it is set, or else the one in FOLDER/token."
    parser = Parser(prog="tfmcache serve", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--data", metavar="FOLDER", type=Path, default=Settings.data, help="the store (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="classifier (default: the folder's, or the shipped one)")
    add("--regressor", metavar="NAME_OR_PATH", help="the same for regression streams")
    add("--budget", metavar="B", type=int, help="rows remembered (default: the folder's, or the model's)")
    add("--upgrade", action="store_true", help="move the folder to the given or default models and budget")
    add("--salvage", action="store_true", help="rebuild damaged shard files from what can be read of them")
    add("--no-token", action="store_true", help="let in every user of this machine; only on loopback")
    add("--snapshot-every", metavar="N", type=int, help="learned rows (default: more as a cache grows)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--ray", metavar="ADDRESS", help="run the shards as actors on this Ray cluster")
    for name, meaning in {
        "shards": "parts that the streams are split into, fixed for a folder",
        "max_streams": "streams in a shard",
        "max_waiting": "how many of a stream's newest rows can take a label",
        "memory_mb": "caches that a shard keeps in memory",
        "idle_seconds": "until an unused stream leaves memory",
    }.items():
        flag, default = "--" + name.replace("_", "-"), getattr(Settings, name)
        add(flag, metavar="N", type=int, default=default, help=f"{meaning} (default: {default:,})")
    return parser


def serve(settings: Settings, host: str, port: int, no_token: bool, ray_address: str | None) -> None:
    import uvicorn  # Here, so that --help needs no extra.

    from tfmcache.server.app import create_app
    from tfmcache.server.dispatcher import Dispatcher, local_shards
    from tfmcache.server.folder import prepare_folder
    from tfmcache.server.guard import clean_token, folder_token, is_loopback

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
            server_header=False,
        )
        gc.freeze()  # or each full collection would walk through all of torch, while requests wait
        print(f"Serving {settings.data} at http://{shown}:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(config).run([listener])


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    serve(settings, args.host, args.port, args.no_token, args.ray)
