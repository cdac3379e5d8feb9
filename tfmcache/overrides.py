"""`key=value` arguments over a dataclass, with a suggestion for a mistyped key or value."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tfmcache.errors import InputError, unknown

Config = TypeVar("Config")

PACKAGE = Path(__file__).parent
# Inside the package when installed from a wheel, and beside it in a checkout.
RECIPES = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"


def split_override(argument: str) -> tuple[str, str]:
    key, equals, value = argument.lstrip("-").partition("=")
    if not (key and equals):
        raise InputError(f"expected key=value, got '{argument}'")
    return key, value


def find_recipe(name: str) -> Path:
    """A file, or else a shipped recipe: `default`, `default.yaml` and `configs/default.yaml` are the same."""
    if (path := Path(name).expanduser()).is_file():
        return path
    shipped = {path.relative_to(RECIPES).with_suffix("").as_posix(): path for path in RECIPES.rglob("*.yaml")}
    if recipe := shipped.get(Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")):
        return recipe
    raise unknown("recipe", name, sorted(name for name in shipped if "/" not in name))


def _conform(kind: Any, value: Any, key: str = "") -> Any:
    """Check names and choices, and let one value stand for a list."""
    if isinstance(kind, UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise unknown(key, value, get_args(kind))
    if get_origin(kind) is list and isinstance(value, str | int | float) and not str(value).startswith("${"):
        return [value]
    if not isinstance(value, dict):
        return value
    prefix = key and f"{key}."
    if is_dataclass(kind):
        kinds = {field.name: field.type for field in fields(kind)}
    else:
        kinds = dict.fromkeys(value, get_args(kind)[1] if get_origin(kind) is dict else Any)
    for name in value:
        if name not in kinds:
            raise unknown("key", f"{prefix}{name}", (prefix + known for known in kinds))
    return {name: _conform(kinds[name], item, f"{prefix}{name}") for name, item in value.items()}


def parse_overrides(schema: type[Config], arguments: Sequence[str], **defaults: Any) -> Config:
    """Later layers win: `defaults`, then each `config=RECIPE`, then the other arguments."""
    pairs = list(map(split_override, arguments))
    # wandb sweeps spell null as None.
    dotlist = [f"{key}={'null' if value == 'None' else value}" for key, value in pairs if key != "config"]
    try:
        recipes = [OmegaConf.load(find_recipe(value)) for key, value in pairs if key == "config"]
        layers = map(OmegaConf.to_container, [*recipes, OmegaConf.from_dotlist(dotlist)])
        merged = OmegaConf.merge(schema, defaults, *(_conform(schema, layer) for layer in layers))
        return cast(Config, OmegaConf.to_object(merged))
    except (OmegaConfBaseException, yaml.YAMLError, UnicodeError, TypeError) as error:
        where = getattr(error, "full_key", None) or "config"
        raise InputError(f"{where}: {str(error).splitlines()[0]}") from None
