"""What a study's YAML file and the command line may set."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, cast, get_origin

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from tfmcache.errors import InputError
from tfmcache.evaluation.datasets.validation import GROUPS
from tfmcache.evaluation.metrics import WARMUP_ROWS
from tfmcache.evaluation.reports import check_reports
from tfmcache.evaluation.studies.measures import MEASURES


@dataclass
class Study:
    # The grid is the product of these axes and those of `vary`.
    learners: list[str] = field(default_factory=list)
    streams: list[str] = field(default_factory=list)
    delay: list[int] = field(default_factory=lambda: [0])
    queries: list[int] = field(default_factory=lambda: [1])  # rows predicted per call
    shuffle: list[int] = field(default_factory=lambda: [0])  # permute rows inside blocks of this size
    nominal: list[bool] = field(default_factory=lambda: [True])  # false: codes are passed as numbers
    seed: list[int] = field(default_factory=lambda: [1])
    vary: dict[str, list[Any]] = field(default_factory=dict)  # options, for the learners that take them

    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # learner -> option -> value
    checkpoint: str | None = None  # for the learners that take one
    data: str | None = None  # the folder of stream files
    limit: int | None = None  # rows per stream
    probes: list[int] = field(default_factory=list)  # map the decision boundary after these rows; no scores

    measures: list[str] = field(default_factory=lambda: ["scores", "timing"])
    warmup: int = WARMUP_ROWS  # rows left out of the scores, plus the delay
    timing_warmup: int = 100  # rows left out of the times
    reports: dict[str, dict[str, Any]] | None = None

    out: str = "runs"  # holds the finished cells, which all studies share, and a folder per study
    only: list[str] | None = None  # run cells of these learners alone; the others show what is kept
    redo: list[str] = field(default_factory=list)  # run these learners even where a cell is kept
    docs: str | None = None  # also copy tables to DOCS/results and figures to DOCS/figures

    def __post_init__(self) -> None:
        if not (self.learners and self.streams):
            raise InputError("a study needs learners and streams")
        self.streams = [name for given in self.streams for name in GROUPS.get(given, [given])]
        counts = {name: getattr(self, name) for name in ("delay", "queries", "shuffle", "seed", "probes")}
        counts |= {name: [getattr(self, name)] for name in ("limit", "warmup", "timing_warmup")}
        counts |= {name: self.vary.get(name, []) for name in ("budget", "refresh")}
        for name, values in counts.items():
            least = int(name in ("queries", "limit", "probes", "budget", "refresh"))
            if any(value is not None and (not isinstance(value, int) or value < least) for value in values):
                raise InputError(f"{name} takes whole numbers of {least} or more, not {values}")
        if unknown := set(self.measures) - MEASURES.keys():
            raise InputError(f"unknown measure {min(unknown)!r}; choose from {', '.join(MEASURES)}")
        if unknown := {*self.redo, *(self.only or [])} - set(self.learners):
            raise InputError(
                f"{min(unknown)!r} is not among this study's learners: {', '.join(self.learners)}"
            )
        if self.probes and (set(self.delay) != {0} or set(self.queries) != {1}):
            raise InputError("probes need delay=0 and queries=1")
        check_reports(self.reports or {})


def _listed(settings: DictConfig) -> DictConfig:
    """Let `delay=100` stand for `delay=[100]`."""
    lists = {"only"} | {entry.name for entry in fields(Study) if get_origin(entry.type) is list}
    if isinstance(varied := settings.get("vary"), DictConfig):
        lists |= {f"vary.{option!s}" for option in varied}
    for name in lists:
        if isinstance(value := OmegaConf.select(settings, name), str | int | float):
            OmegaConf.update(settings, name, [value], merge=False)
    return settings


def load_study(path: Path, overrides: list[str]) -> Study:
    """The YAML file at `path`, then `key=value` overrides."""
    if bare := [override for override in overrides if "=" not in override]:
        raise InputError(f"expected key=value, got {bare[0]!r}")
    try:
        layers = (OmegaConf.load(path), OmegaConf.from_dotlist(overrides))
        merged = OmegaConf.merge(Study, *(_listed(cast(DictConfig, layer)) for layer in layers))
        return cast(Study, OmegaConf.to_object(merged))
    except (OmegaConfBaseException, YAMLError) as error:
        key = getattr(error, "full_key", None) or path
        raise InputError(f"{key}: {str(error).splitlines()[0]}") from error
