"""The `tfmcache` command. Each subcommand imports its libraries only when it runs."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tfmcache.errors import InputError
from tfmcache.server.settings import Settings


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tfmcache", description="Tabular foundation models for data streams."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_evaluate(commands)
    _add_serve(commands)
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except (InputError, OSError) as error:
        cause = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        print("tfmcache: error:", *str(cause).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tfmcache: interrupted", file=sys.stderr)
        return 130
    return 0


def _add_evaluate(commands: Any) -> None:
    about = "Score the model on a file: predict each row, then learn its label."
    parser = commands.add_parser("evaluate", help=about, description=about)
    parser.set_defaults(run=_evaluate)
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV, TSV, ARFF or Parquet, perhaps compressed; - for standard input")
    add("--target", metavar="NAME", help="the label column (default: the last)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the shipped one)")
    add("--budget", metavar="B", type=int, help="rows in the cache (default: the model's window)")
    add(
        "--delay", metavar="D", type=int, default=0, help="rows predicted before a label arrives (default: 0)"
    )
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--predictions", metavar="OUT.csv", help="write every row's prediction")
    add("--plot", metavar="OUT.png", help="draw accuracy along the stream")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--encoding", default="utf-8-sig", help="of a text file, such as cp1252 (default: UTF-8)")
    add = parser.add_argument_group("CSV and TSV", "Worked out from the file unless given.").add_argument
    add("--separator", metavar="CHARACTER", help="one character, or 'tab'")
    add("--header", metavar="LINE", type=int, help="the line with the column names; 0 for none")
    add("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    add("--date-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    add(
        "--text",
        metavar="NAME",
        action="append",
        default=[],
        help="read this column as categories; repeatable",
    )


def _evaluate(args: argparse.Namespace) -> None:
    from tfmcache.evaluation.evaluate import evaluate, format_scores
    from tfmcache.streams.table import ReadOptions

    options = ReadOptions(
        target=args.target,
        separator="\t" if args.separator in ("tab", "\\t") else args.separator,
        header=args.header,
        decimal=args.decimal,
        date_format=args.date_format,
        text=args.text,
        encoding=args.encoding,
    )
    scores = evaluate(
        args.file,
        options,
        checkpoint=args.checkpoint,
        budget=args.budget,
        delay=args.delay,
        device=args.device,
        predictions=args.predictions,
        plot=args.plot,
    )
    print(json.dumps(scores, indent=2, allow_nan=False) if args.json else format_scores(scores))


def _add_serve(commands: Any) -> None:
    about = "Serve many named streams over HTTP."
    epilog = "If TFMCACHE_TOKEN is set, requests must bear it. Any address but loopback needs it."
    parser = commands.add_parser("serve", help=about, description=about, epilog=epilog)
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("--data", metavar="FOLDER", type=Path, default=Settings.data, help="the store (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the shipped one)")
    add("--budget", metavar="B", type=int, help="rows in each cache (default: the model's window)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--ray", metavar="ADDRESS", help="run the shards as actors on this Ray cluster")
    for name, meaning in {
        "shards": "parts that the streams are split into, fixed for a folder",
        "max_streams": "streams in a shard",
        "max_waiting": "how many of a stream's newest rows can take a label",
        "memory_mb": "caches that a shard keeps in memory",
        "idle_seconds": "until an unused stream leaves memory",
        "snapshot_every": "rows learned between a stream's snapshots",
    }.items():
        flag, default = "--" + name.replace("_", "-"), getattr(Settings, name)
        add(flag, metavar="N", type=int, default=default, help=f"{meaning} (default: {default:,})")


def _serve(args: argparse.Namespace) -> None:
    settings = Settings(**{field.name: getattr(args, field.name) for field in fields(Settings)})
    try:
        from tfmcache.server.run import serve

        serve(settings, args.host, args.port, os.environ.get("TFMCACHE_TOKEN"), args.ray)
    except ModuleNotFoundError as error:
        extra = "serve" if args.ray is None else "ray"
        raise InputError(f"{error}: install tfmcache[{extra}]") from None


if __name__ == "__main__":
    sys.exit(main())
