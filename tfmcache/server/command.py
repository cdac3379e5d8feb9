"""Serve many named streams over HTTP."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from tfmcache.cli import Parser
from tfmcache.server.settings import Settings


def _parser() -> Parser:
    epilog = "Requests bear a token: TFMCACHE_TOKEN if it is set, or else the one in FOLDER/token."
    parser = Parser(prog="tfmcache serve", description=__doc__, epilog=epilog)
    add = parser.add_argument
    add("--data", metavar="FOLDER", type=Path, default=Settings.data, help="the store (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the folder's, or the shipped one)")
    add("--budget", metavar="B", type=int, help="rows remembered (default: the folder's, or the model's)")
    add(
        "--upgrade",
        action="store_true",
        help="move the folder to --checkpoint and --budget, or their defaults",
    )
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


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    from tfmcache.server.run import serve  # so that --help needs no extra

    serve(settings, args.host, args.port, args.no_token, args.ray)
