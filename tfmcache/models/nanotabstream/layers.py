"""Layers whose inputs and outputs have names, so that weights carry over between sets of switches."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

# The features along an axis: a count, their names, or named groups of them. A switch is a count of 0 or 1.
Axis = int | Sequence[str] | Mapping[str, "Axis"]
Named = dict[str, Tensor]


def names(axis: Axis) -> list[str]:
    if isinstance(axis, Mapping):
        return [f"{group}/{name}" for group, members in axis.items() for name in names(members)]
    return list(map(str, range(axis) if isinstance(axis, int) else axis))


def widths(groups: Mapping[str, Axis]) -> dict[str, int]:
    """The groups that are not empty, with their sizes."""
    return {group: width for group, members in groups.items() if (width := len(names(members)))}


def repeated(count: int, axis: Axis) -> Axis:
    return dict.fromkeys(names(count), axis)


def split(tensor: Tensor, sizes: Mapping[str, int], dim: int = -1) -> Named:
    return dict(zip(sizes, tensor.split(list(sizes.values()), dim), strict=True))


class Dense(nn.Linear):
    """Takes a tensor, or its groups of inputs by name. Other names are left out."""

    def __init__(self, inputs: Axis, outputs: Axis, bias: bool = True) -> None:
        super().__init__(len(names(inputs)), len(names(outputs)), bias)
        self.axes = {"weight": (outputs, inputs), "bias": (outputs,)}
        self.groups = widths(inputs) if isinstance(inputs, Mapping) else {}

    def forward(self, x: Tensor | Named) -> Tensor:
        return super().forward(torch.cat([x[name] for name in self.groups], -1) if isinstance(x, dict) else x)


def mlp(inputs: Axis, hidden: int, outputs: Axis, gain: float = 1.0) -> nn.Sequential:
    """With a small gain, the untrained network leaves its stage's built-in behaviour alone."""
    last = Dense(hidden, outputs)
    nn.init.normal_(last.weight, std=gain / hidden**0.5)
    nn.init.zeros_(last.bias)
    first = Dense(inputs, hidden)
    nn.init.normal_(first.weight, std=first.in_features**-0.5)
    return nn.Sequential(first, nn.SiLU(), last)


@torch.no_grad()
def copy_by_name(source: nn.Module, target: nn.Module) -> None:
    """Outputs that both have keep their weights, and give new inputs none. The rest stays as initialised.

    Every module with parameters of its own names their axes in `axes`, outputs first.
    """

    def parameters(model: nn.Module) -> dict[str, tuple[Tensor, list[list[str]]]]:
        return {
            f"{path}.{name}": (parameter, [names(axis) for axis in vars(module)["axes"][name]])
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False)
        }

    sources, targets = parameters(source), parameters(target)
    for path in sources.keys() & targets.keys():
        (old, old_axes), (new, new_axes) = sources[path], targets[path]
        for dim, (had, wanted) in enumerate(zip(old_axes, new_axes, strict=True)):
            with_zeros = torch.cat([old, torch.zeros_like(old.narrow(dim, 0, 1))], dim)
            index = [had.index(name) if name in had else len(had) for name in wanted]
            old = with_zeros.index_select(dim, torch.tensor(index, device=old.device))
        kept = torch.tensor([name in old_axes[0] for name in new_axes[0]])
        new[kept] = old[kept].to(new)
