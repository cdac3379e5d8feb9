"""Reads a wandb sweep file, and expands it into the command lines that an agent would run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tfmcache.errors import InputError
from tfmcache.evaluation.grid import Cell, product

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
MACROS = {"${args}": "--", "${args_no_hyphens}": ""}  # and what each puts before key=value


@dataclass(frozen=True)
class Sweep:
    program: str
    arguments: list[str]  # what follows the program in the file's command
    parameters: dict[str, list[Any]]

    def cells(self) -> list[Cell]:
        return product(**self.parameters)

    def command_line(self, cell: Cell) -> list[str]:
        """Values are spelled by `str`, as an agent does: None, True, False."""
        line = []
        for argument in self.arguments:
            if argument in MACROS:
                line += [f"{MACROS[argument]}{key}={cell[key]}" for key in self.parameters]
            else:
                line.append(argument)
        return line


def _parse_yaml(text: str, where: object) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML: {' '.join(str(error).split())}") from None


def _values(name: str, parameter: Any) -> list[Any]:
    match parameter:
        case {"value": value}:
            return [value]
        case {"values": [_, *_] as values}:
            return list(values)
    raise InputError(f"the parameter {name} needs a value or a list of values to run locally")


def load_sweep(path: Path, overrides: Sequence[str] = ()) -> Sweep:
    """An override `key=value` fixes a parameter, and `key=[a,b]` makes it an axis."""
    match _parse_yaml(path.read_text(encoding="utf-8"), path):
        case {"program": str(program), "method": "grid", "parameters": dict(parameters)} as content:
            command = [str(part) for part in content.get("command", DEFAULT_COMMAND)]
        case _:
            raise InputError(f"{path} needs a program, parameters and 'method: grid' to run locally")
    if "${program}" not in command:
        raise InputError(f"the command in {path} has no ${{program}}")
    arguments = command[command.index("${program}") + 1 :]
    macros = {argument for argument in arguments if "${" in argument}
    if not macros or macros - MACROS.keys():
        raise InputError(f"the command in {path} must pass its parameters by {' or '.join(MACROS)} alone")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"expected key=value, got '{override}'")
        parameters[key] = {"values": _parse_yaml(text, override)} if text.startswith("[") else {"value": text}
    return Sweep(program, arguments, {name: _values(name, given) for name, given in parameters.items()})
