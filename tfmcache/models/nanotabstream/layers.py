"""Layers whose inputs and outputs have names, so that weights carry over between sets of switches."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

# The features along an axis: a count, their names, or named groups of them. A switch is a count of 0 or 1.
Axis = int | Sequence[str] | Mapping[str, "Axis"]
Named = dict[str, Tensor]
Scaling = Mapping[str, tuple[float, float]]  # a factor and an offset that bring a group near unit spread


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


@cache
def column(device: torch.device, *values: float) -> Tensor:
    """(values, 1), made once: a captured CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor([[value] for value in values], dtype=torch.float32, device=device)


class Dense(nn.Linear):
    """Takes a tensor, or its groups of inputs by name. Other names are left out."""

    def __init__(
        self, inputs: Axis, outputs: Axis, bias: bool = True, scaling: Scaling | None = None
    ) -> None:
        super().__init__(len(names(inputs)), len(names(outputs)), bias)
        self.axes = {"weight": (outputs, inputs), "bias": (outputs,)}
        self.groups = widths(inputs) if isinstance(inputs, Mapping) else {}
        self.scaling: Tensor | None
        pairs = scaling and [scaling.get(name, (1, 0)) for name, n in self.groups.items() for _ in range(n)]
        self.register_buffer("scaling", torch.tensor(pairs).float().T if pairs else None, persistent=False)

    def join(self, x: Tensor | Named) -> Tensor:
        return torch.cat([x[name] for name in self.groups], -1) if isinstance(x, dict) else x

    def forward(self, x: Tensor | Named) -> Tensor:
        if self.scaling is None:
            return super().forward(self.join(x))
        factor, offset = self.scaling  # applied to the weights, which a traced graph does only once
        return linear(self.join(x), self.weight * factor, self.bias + (self.weight * offset).sum(-1))


class Network(nn.Sequential):
    """Starts with a Dense. Runs on a matrix: a traced graph would otherwise reshape around every layer."""

    def forward(self, x: Tensor | Named) -> Tensor:
        x = cast(Dense, self[0]).join(x)
        return super().forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def mlp(
    inputs: Axis, hidden: int, outputs: Axis, gain: float = 1.0, scaling: Scaling | None = None
) -> Network:
    """With a small gain, the untrained network leaves its stage's built-in behaviour alone."""
    last = Dense(hidden, outputs)
    nn.init.normal_(last.weight, std=gain / hidden**0.5)
    nn.init.zeros_(last.bias)
    first = Dense(inputs, hidden, scaling=scaling)
    nn.init.normal_(first.weight, std=first.in_features**-0.5)
    return Network(first, nn.SiLU(), last)


@torch.no_grad()
def copy_by_name(source: nn.Module, target: nn.Module) -> None:
    """Outputs that both have keep their weights, and give new inputs none. The rest stays as initialised.

    A module may name the axes of its own parameters in `axes`, outputs first. Others count by position.
    """

    def parameters(model: nn.Module) -> dict[str, tuple[Tensor, list[list[str]]]]:
        found = {}
        for path, module in model.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                weights = torch.atleast_1d(parameter)
                axes = vars(module).get("axes", {}).get(name, weights.shape)
                found[f"{path}.{name}"] = weights, [names(axis) for axis in axes]
        return found

    sources, targets = parameters(source), parameters(target)
    for path in sources.keys() & targets.keys():
        (old, old_axes), (new, new_axes) = sources[path], targets[path]
        for dim, (had, wanted) in enumerate(zip(old_axes, new_axes, strict=True)):
            with_zeros = torch.cat([old, torch.zeros_like(old.narrow(dim, 0, 1))], dim)
            index = [had.index(name) if name in had else len(had) for name in wanted]
            old = with_zeros.index_select(dim, torch.tensor(index, device=old.device))
        kept = torch.tensor([name in old_axes[0] for name in new_axes[0]])
        new[kept] = old[kept].to(new)
