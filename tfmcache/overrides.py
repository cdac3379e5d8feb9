"""`key=value` arguments over a dataclass, with a suggestion for a mistyped key or value."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tfmcache.errors import InputError

Config = TypeVar("Config")


def unknown(kind: str, given: object, known: Iterable[str]) -> InputError:
    known = list(known)
    close = difflib.get_close_matches(str(given).lower(), known, n=1, cutoff=0.5)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(known)}"
    return InputError(f"unknown {kind} '{given}': {hint}")


def _check_names(schema: Any, values: dict[Any, Any], prefix: str = "") -> None:
    types = {field.name: field.type for field in fields(schema)}
    for key, value in values.items():
        if key not in types:
            raise unknown("key", f"{prefix}{key}", (prefix + name for name in types))
        if get_origin(types[key]) is Literal and value not in get_args(types[key]):
            raise unknown(key, value, get_args(types[key]))
        if is_dataclass(types[key]) and isinstance(value, dict):
            _check_names(types[key], value, f"{prefix}{key}.")


def parse_overrides(schema: type[Config], arguments: Sequence[str]) -> Config:
    """`config=FILE` names a YAML recipe, which the other arguments override."""
    recipes, dotlist = [], []
    for argument in arguments:
        key, equals, value = argument.lstrip("-").partition("=")
        if not equals:
            raise InputError(f"expected key=value, got '{argument}'")
        if key == "config":
            recipes.append(Path(value))
        else:  # wandb sweeps spell null as None
            dotlist.append(f"{key}={'null' if value == 'None' else value}")
    try:
        given = OmegaConf.merge(*map(OmegaConf.load, recipes), OmegaConf.from_dotlist(dotlist))
        _check_names(schema, cast(dict[Any, Any], OmegaConf.to_container(given)))
        return cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), given)))
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        where = getattr(error, "full_key", None) or "config"
        raise InputError(f"{where}: {str(error).splitlines()[0]}") from None
