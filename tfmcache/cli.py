"""The `tfmcache` command. Each subcommand imports its libraries only when it runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from tfmcache.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tfmcache", description="Tabular foundation models for data streams."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_evaluate(commands)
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
    add("--device", help="cpu, cuda, cuda:1, ...")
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


if __name__ == "__main__":
    sys.exit(main())
