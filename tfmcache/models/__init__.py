"""The model families, which are listed in config.py."""

from pkgutil import resolve_name

from tfmcache.errors import InputError
from tfmcache.models.base import Model
from tfmcache.models.config import FAMILIES, REGRESSORS, ModelConfig


def build_model(config: ModelConfig) -> Model:
    families = REGRESSORS if config.task == "regression" else FAMILIES
    if config.model not in families:
        raise InputError(f"{config.model} does no {config.task}: use model={' or '.join(families)}")
    return resolve_name(families[config.model])(config)
