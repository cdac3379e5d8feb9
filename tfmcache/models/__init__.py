"""The model families. To add one, subclass Model and list it here and in ModelConfig.model."""

from tfmcache.models.base import Model
from tfmcache.models.config import ModelConfig
from tfmcache.models.nanotabicl import NanoTabICL
from tfmcache.models.nanotabpfn import NanoTabPFN
from tfmcache.models.nanotabstream import NanoTabStream

FAMILIES: dict[str, type[Model]] = {
    "nanotabstream": NanoTabStream,
    "nanotabpfn": NanoTabPFN,
    "nanotabicl": NanoTabICL,
}


def build_model(config: ModelConfig) -> Model:
    return FAMILIES[config.model](config)
