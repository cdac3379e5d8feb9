"""Score the model on a file: predict each row, then learn its label."""

import json
from collections.abc import Sequence
from dataclasses import fields

from tfmcache.cli import Parser


def _separator(text: str) -> str:
    return "\t" if text in ("tab", "\\t") else text


def _parser() -> Parser:
    parser = Parser(prog="tfmcache evaluate", description=__doc__)
    add = parser.add_argument
    add("path", metavar="FILE", help="CSV, TSV, ARFF, JSON Lines, libsvm or Parquet; - for standard input")
    add("--target", metavar="NAME", help="the label column (default: the last)")
    add("--checkpoint", metavar="NAME_OR_PATH", help="the model (default: the shipped one)")
    add("--budget", metavar="B", type=int, help="rows remembered (default: the model's own)")
    add("--delay", metavar="D", type=int, default=0, help="rows until a label arrives (default: 0)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--predictions", metavar="OUT.csv", help="write every row's prediction; - for standard output")
    add("--probabilities", metavar="OUT.csv", help="write every class's probability; - for standard output")
    add("--plot", metavar="OUT.png", help="draw accuracy along the stream; also .svg, .pdf, .jpg")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--text", metavar="NAME", action="append", default=[], help="read a column as categories; repeatable")
    add("--encoding", default="utf-8-sig", help="of a text file, such as cp1252 (default: UTF-8)")
    add = parser.add_argument_group("CSV and TSV", "Worked out from the file unless given.").add_argument
    add("--separator", metavar="CHARACTER", type=_separator, help="one character, or 'tab'")
    add("--header", metavar="LINE", type=int, help="the line with the column names; 0 for none")
    add("--decimal", metavar="MARK", choices=[".", ","], help="a point or a comma")
    add("--date-format", metavar="FORMAT", help="as for strptime, such as %%d/%%m/%%Y")
    return parser


def main(arguments: Sequence[str]) -> None:
    given = vars(_parser().parse_args(arguments))
    from tfmcache.evaluation.evaluate import evaluate
    from tfmcache.evaluation.outputs import format_scores, free_channel
    from tfmcache.streams.table import ReadOptions

    options = ReadOptions(**{field.name: given.pop(field.name) for field in fields(ReadOptions)})
    as_json = given.pop("json")
    scores = evaluate(options=options, **given)
    report = json.dumps(scores, indent=2, allow_nan=False) if as_json else format_scores(scores)
    print(report, file=free_channel(given["predictions"], given["probabilities"]))
