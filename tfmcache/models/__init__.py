"""The model families, which are listed in config.py."""

from pkgutil import resolve_name

from tfmcache.models.base import Model
from tfmcache.models.config import FAMILIES, ModelConfig


def build_model(config: ModelConfig) -> Model:
    return resolve_name(FAMILIES[config.model])(config)
