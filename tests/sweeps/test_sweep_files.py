from pathlib import Path

import pytest
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args, load_sweep_config

from tfmcache.errors import InputError
from tfmcache.evaluation.bench.command import parse_arguments
from tfmcache.evaluation.sweeps.run import load_sweep
from tfmcache.evaluation.sweeps.trial import Trial
from tfmcache.models import build_model
from tfmcache.training.config import load_config

FILES = sorted((Path(__file__).parents[2] / "configs" / "sweeps").glob("*.yaml"))
WANDB_KEYS = {"description", "project", "program", "method", "metric", "command", "parameters"}


def agents_arguments(path, cell):
    """What wandb's agent passes after the program, by its own functions."""
    macros = create_sweep_command_args({"args": {key: {"value": value} for key, value in cell.items()}})
    command = load_sweep_config(path)["command"]
    after = command[command.index("${program}") + 1 :]
    return [word for part in after for word in (macros[part[2:-1]] if part.startswith("${") else [part])]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_local_command_lines_are_the_agents_and_the_program_takes_them(path):
    sweep = load_sweep(path)
    assert load_sweep_config(path).keys() <= WANDB_KEYS
    cells = sweep.cells
    assert [sweep.command_line(cell) for cell in cells] == [agents_arguments(path, cell) for cell in cells]
    for cell in (cells[0], cells[-1]):
        line = sweep.command_line(cell)
        if sweep.program == "serve_bench.py":
            assert parse_arguments(line).budgets == str(cell["budgets"])
            continue
        if sweep.program == "train.py":
            settings = vars(load_config(line))
        else:
            trial = Trial([*line, "stream=sine"])
            settings = vars(trial.training.config) | vars(trial.config) | {"stream": cell["stream"]}
        plain = {key: value for key, value in cell.items() if key != "config" and "." not in key}
        assert {key: settings[key] for key in plain} == plain  # null and booleans among them


def test_an_override_fixes_a_parameter_or_makes_an_axis():
    sweep = load_sweep(Path("configs/sweeps/optimizer.yaml"), ["optimizer=muon", "lr=[0.1,0.2]"])
    assert [(cell["optimizer"], cell["seed"], cell["lr"]) for cell in sweep.cells] == [
        ("muon", seed, lr) for lr in (0.1, 0.2) for seed in (0, 1)
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{program: train.py, method: bayes, parameters: {}}", "method: grid"),
        ("{program: train.py, method: grid, parameters: {lr: {min: 0, max: 1}}}", "lr needs a value"),
        ("{program: train.py, method: grid, parameters: {}, command: [python]}", "must have"),
        ("{program: a, method: grid, parameters: {}, command: ['${program}', '${args_json}']}", "must have"),
        ("{program: [", "is not YAML"),
    ],
)
def test_a_file_that_cannot_run_locally_is_refused(text, message, tmp_path):
    (tmp_path / "sweep.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(
    ("arguments", "quoted"),
    [
        ("model=nanotabpfn nanotabpfn.classes=2", 356_066),
        ("config=configs/nanotabpfn.yaml nanotabpfn.classes=2", 1_292_482),
        ("config=configs/nanotabicl.yaml nanotabicl.inducing=64", 8_118_874),
    ],
)
def test_the_recipes_have_the_papers_sizes(arguments, quoted):
    model = build_model(load_config(arguments.split()))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(quoted, abs=500)
