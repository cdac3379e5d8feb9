"""Serve one checkpoint row by row with a full memory: from its cache, and by re-encoding the memory."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase

from tfmcache.cli import Parser
from tfmcache.errors import InputError
from tfmcache.evaluation.bench.measure import Bench, built_in_stream, file_stream, parse_budgets
from tfmcache.evaluation.bench.report import Report, draw_report, format_report, log_report
from tfmcache.evaluation.outputs import check_outputs, free_channel, writing_text
from tfmcache.serving.setup import check_count
from tfmcache.tracking import start_run


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(prog="tfmcache bench", description=__doc__)
    add = parser.add_argument
    add("--budgets", default="128..2000", help="a comma list or a range (default: 128..2000, five budgets)")
    add("--checkpoint", default="nanotabpfn", metavar="NAME_OR_PATH", help="the model (default: %(default)s)")
    add("--stream", metavar="FILE", help="a data file, label last (default: a built-in drifting stream)")
    add("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--rows", type=int, default=200, help="rows scored, each re-encoded per budget (default: 200)")
    add("--start", type=int, help="rows that come before the scored ones (default: the largest budget)")
    add("--laps", type=int, default=3, help="further turns of the full ring to time (default: 3)")
    add("--json", metavar="OUT.json", help="also write the results and the hardware; - for standard output")
    add("--plot", metavar="OUT.png", type=Path, default="runs/serve_bench.png", help="(default: %(default)s)")
    add("--wandb", metavar="PROJECT", nargs="?", const="tfmcache", help="log to wandb, as in a sweep")
    return parser.parse_args(arguments)


def prepare(options: argparse.Namespace) -> Bench:
    """Checks the options and loads their files, so that a mistake costs no measuring."""
    largest = max(parse_budgets(options.budgets))
    start = largest if options.start is None else check_count("--start", options.start, largest, 10**7)
    rows = check_count("--rows", options.rows, 1, 10**7)
    check_count("--laps", options.laps, 0)
    if options.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"--plot {options.plot} needs the suffix of a picture, such as .png, .svg or .pdf")
    check_outputs([options.json, options.plot], [options.stream, options.checkpoint], new_folders=True)
    stream = file_stream(options.stream, start + rows) if options.stream else built_in_stream(start + rows)
    return Bench(options.checkpoint, options.device, stream, start, rows)


def measure(options: argparse.Namespace, bench: Bench) -> Report:
    """Runs the benchmark, and writes and logs what the options ask for."""
    for path in filter(None, (options.json, options.plot)):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    report = bench.run(parse_budgets(options.budgets), options.laps)
    print(f"{format_report(report)}\nplot: {options.plot}", file=free_channel(options.json))
    if options.json:
        with writing_text(options.json) as file:
            json.dump(report, file, indent=2, allow_nan=False)
    draw_report(report).savefig(options.plot, dpi=110)
    project = options.wandb or ("tfmcache" if "WANDB_SWEEP_ID" in os.environ else None)
    if run := start_run(project, options.plot.parent, vars(options)):
        with run:
            log_report(run, report)
    return report


def main(arguments: Sequence[str]) -> None:
    options = parse_arguments(arguments)
    measure(options, prepare(options))
