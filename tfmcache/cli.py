"""The `tfmcache` command, and what all commands share. Each imports its libraries only when it runs."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from tfmcache.errors import InputError

COMMANDS = {  # each module has main(arguments)
    "evaluate": ("tfmcache.evaluation.evaluate", "score the model on a file"),
    "serve": ("tfmcache.server.command", "serve many named streams over HTTP"),
    "train": ("tfmcache.training.run", "pretrain a model"),
    "bench": ("tfmcache.evaluation.bench.command", "time the cache against re-encoding"),
}
SERVER_MODULES = ("cryptography", "fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn")
REQUIREMENTS = {  # what installs each optional module
    **dict.fromkeys(SERVER_MODULES, "tfmcache[serve]"),
    "ray": "tfmcache[ray]",
    "capymoa": "tfmcache[capymoa]",
    "samlb": "tfmcache[automl]",
    "psutil": "tfmcache[study]",
    "wandb_workspaces": "tfmcache[dashboard]",
    "tabicl": "tabicl",
    "tabpfn": "tabpfn",
    "tabpfn.best_models": "automl/Drift-Resilient_TabPFN from GitHub",
    "tabfm": "tabfm[pytorch]",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def run_command(command: Callable[[Sequence[str]], object], arguments: Sequence[str] | None = None) -> int:
    """The exit status. What the user can correct is shown as one line, without a traceback."""
    try:
        command(sys.argv[1:] if arguments is None else arguments)
        return 0
    except KeyboardInterrupt:
        print("tfmcache: interrupted", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        if error.name not in REQUIREMENTS:
            raise
        cause = f"this needs {error.name}: install {REQUIREMENTS[error.name]}"
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except InputError as error:
        cause = str(error)
    print("tfmcache: error:", *cause.splitlines(), file=sys.stderr)
    return 1


def _dispatch(arguments: Sequence[str]) -> None:
    parser = Parser(prog="tfmcache", description="Tabular foundation models for data streams.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, (_, about) in COMMANDS.items():
        commands.add_parser(name, help=about)
    chosen = arguments[0] if arguments and arguments[0] in COMMANDS else parser.parse_args(arguments).command
    importlib.import_module(COMMANDS[chosen][0]).main(arguments[1:])


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_dispatch, arguments)


if __name__ == "__main__":
    sys.exit(main())
