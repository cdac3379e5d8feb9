"""The tables of docs/compact-models.md, from the runs of `sweep.py masks` and `sweep.py windows`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from priors.drift import DRIFTS
from tfmcache.cli import Parser, run_command
from tfmcache.errors import InputError
from tfmcache.evaluation.tables import markdown
from tfmcache.training.progress import VALIDATION_FILE

REFERENCE = "bidirectional"


def read_runs(folder: Path) -> pd.DataFrame:
    """Each stream's accuracy for each family, variant and seed."""
    runs = []
    for path in sorted(folder.glob(f"*/{VALIDATION_FILE}")):
        config = json.loads(path.with_name("config.json").read_text())
        if not config["short_contexts"]:  # another sweep's
            continue
        scores = pd.read_csv(path)
        mask = config["mask"].replace("sliding", f"sliding {config['window']}")
        mask += ", recency bias" * config["recency_bias"]
        control = scores["protocol"].str.replace("val_split", "").str.replace("val_last", ", last ")
        runs.append(scores.assign(family=config["model"], variant=mask + control, seed=config["seed"]))
    if not runs:
        raise InputError(f"{folder} holds no run of the mask study")
    table = pd.concat(runs)
    if table.duplicated(["family", "variant", "seed", "drift", "stream"]).any():
        raise InputError(f"{folder} holds two runs of one cell: give each study its own --out")
    return table


def paired(differences: pd.Series) -> dict[str, str]:
    """In points, with a 95% interval over streams. The mean weighs the drift kinds equally."""
    kinds = (100 * differences).groupby("drift").agg(["mean", "sem"]).reindex(list(DRIFTS))
    kinds.loc["mean"] = kinds["mean"].mean(), (kinds["sem"] ** 2).sum() ** 0.5 / len(kinds)
    return {str(kind): f"{mean:+.1f} ± {1.96 * error:.1f}" for kind, (mean, error) in kinds.iterrows()}


def report(runs: pd.DataFrame) -> str:
    streams = runs.pivot_table("accuracy", ["drift", "stream"], "variant")  # the mean of the seeds
    by_seed = runs.pivot_table("accuracy", "seed", "variant")
    rows = {}
    for name in sorted(streams, key=lambda name: (name.rstrip("0123456789"), len(name), name)):
        if name == REFERENCE:
            means = streams[name].groupby("drift").mean().reindex(list(DRIFTS))
            rows[name] = {kind: f"{value:.3f}" for kind, value in [*means.items(), ("mean", means.mean())]}
        else:
            rows[name] = paired(streams[name] - streams[REFERENCE])
        rows[name]["mean by seed"] = ", ".join(f"{value:.3f}" for value in by_seed[name])
    controlled = {name: name.replace("sliding", f"{REFERENCE}, last") for name in rows if "sliding" in name}
    pairs = [(name, control) for name, control in controlled.items() if control in rows]
    pairs += [(name, name.partition(",")[0]) for name in rows if "recency" in name]
    gains = {f"{name} against {other}": paired(streams[name] - streams[other]) for name, other in pairs}
    return "\n".join(markdown(pd.DataFrame(table).T) for table in (rows, gains))


def main(arguments: Sequence[str]) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="holds a folder for each run, as OUT/models of a sweep does"
    )
    for family, runs in read_runs(parser.parse_args(arguments).folder).groupby("family"):
        print(f"## {family}\n\n{report(runs)}")


if __name__ == "__main__":
    sys.exit(run_command(main))
