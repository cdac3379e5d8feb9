"""Score the model on a file: predict each row, then learn its label."""

import json
import sys
from collections.abc import Sequence

from tfmcache.cli import Parser


def _parser() -> Parser:
    parser = Parser(prog="tfmcache evaluate", description=__doc__)
    add = parser.add_argument
    add("file", metavar="FILE", help="CSV, TSV, ARFF, JSON Lines, libsvm or Parquet; - for standard input")
    add("--target", metavar="NAME", help="the label column (default: the last)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the shipped one)")
    add("--budget", metavar="B", type=int, help="rows remembered (default: the model's own)")
    add(
        "--delay", metavar="D", type=int, default=0, help="rows predicted before a label arrives (default: 0)"
    )
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--predictions", metavar="OUT.csv", help="write every row's prediction; - for standard output")
    add("--probabilities", metavar="OUT.csv", help="write every class's probability; - for standard output")
    add("--plot", metavar="OUT.png", help="draw accuracy along the stream; also .svg, .pdf, .jpg")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--text", metavar="NAME", action="append", default=[], help="read a column as categories; repeatable")
    add("--encoding", default="utf-8-sig", help="of a text file, such as cp1252 (default: UTF-8)")
    add = parser.add_argument_group("CSV and TSV", "Worked out from the file unless given.").add_argument
    add("--separator", metavar="CHARACTER", help="one character, or 'tab'")
    add("--header", metavar="LINE", type=int, help="the line with the column names; 0 for none")
    add("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    add("--date-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    return parser


def main(arguments: Sequence[str]) -> None:
    args = _parser().parse_args(arguments)
    from tfmcache.evaluation.evaluate import evaluate, format_scores
    from tfmcache.evaluation.outputs import is_standard_output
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
        probabilities=args.probabilities,
        plot=args.plot,
    )
    report = json.dumps(scores, indent=2, allow_nan=False) if args.json else format_scores(scores)
    taken = any(path and is_standard_output(path) for path in (args.predictions, args.probabilities))
    print(report, file=sys.stderr if taken else sys.stdout)
