"""Rule families: each maps standardised features to random class scores (streams, rows, outputs)."""

import torch
from torch import Tensor, rand, randn

from priors.draws import coin, column_relevance, gumbel, log_uniform, standardise, take_rows


def _activate(x: Tensor) -> Tensor:
    choice = torch.randint(5, (len(x), 1, 1))
    result = x.tanh()
    for index, candidate in enumerate((x.relu(), x.sin(), x.abs(), (4 * x).tanh())):
        result = torch.where(choice == index, candidate, result)
    return result


def random_network(x: Tensor, outputs: int, width: int = 16) -> Tensor:
    streams, _, inputs = x.shape
    gain = log_uniform(0.5, 3, streams, 1, 1)
    hidden = _activate(x @ (randn(streams, inputs, width) * gain) + randn(streams, 1, width))
    mixing = randn(streams, width, width) / width**0.5 * log_uniform(0.7, 2, streams, 1, 1)
    deeper = _activate(standardise(hidden) @ mixing + randn(streams, 1, width) * 0.5)
    hidden = torch.where(coin(0.4, streams, 1, 1), deeper, hidden)
    unit_scale = torch.exp(randn(streams, width, 1) * rand(streams, 1, 1) * 1.5)
    return hidden @ (randn(streams, width, outputs) * unit_scale)


def _random_tree(x: Tensor, relevance: Tensor, outputs: int, depth: int) -> Tensor:
    """Nodes have up to three cuts on one column, so they split it into two to four ranges."""
    streams, rows, columns = x.shape
    nodes = 1021  # a path is hashed to a node, which keeps deep trees small
    column = (relevance.clamp_min(1e-20).log() + gumbel(streams, nodes, columns)).argmax(-1)
    cut_cell = torch.randint(rows, (streams, nodes, 3)) * columns + column[..., None]
    cuts = x.flatten(1).gather(1, cut_cell.flatten(1)).view(streams, nodes, 3) * 0.8
    extra_cut = rand(streams, nodes, 1) < rand(streams, 1, 1) * 2 - 0.7
    cuts = torch.where(extra_cut | (torch.arange(3) == 0), cuts, torch.inf)
    is_leaf = rand(streams, nodes) < rand(streams, 1) * 0.3
    max_depth = torch.randint(1, depth + 1, (streams, 1))
    value, inherited = randn(streams, nodes, outputs), rand(streams, 1, 1) * coin(0.5, streams, 1, 1)

    node, score = torch.ones(streams, rows, dtype=torch.long), torch.zeros(())
    for level in range(depth):
        branch = (x.gather(2, column.gather(1, node)[..., None]) > take_rows(cuts, node)).sum(-1)
        stopped = (level >= max_depth) | (is_leaf.gather(1, node) & (level > 1))
        node = torch.where(stopped, node, (4 * node + branch) % nodes)
        score = score * inherited + take_rows(value, node)
    return score


def linear(x: Tensor, outputs: int) -> Tensor:
    streams, _, columns = x.shape
    return (x * column_relevance(streams, columns)) @ randn(streams, columns, outputs)


def network(x: Tensor, outputs: int) -> Tensor:
    return random_network(x * column_relevance(len(x), x.shape[-1]), outputs)


def tree(x: Tensor, outputs: int) -> Tensor:
    return _random_tree(x, column_relevance(len(x), x.shape[-1]), outputs, depth=6)


def oblique(x: Tensor, outputs: int) -> Tensor:
    """A shallow tree that may also cut along sums of columns, plus a smooth term."""
    streams, _, columns = x.shape
    relevance = column_relevance(streams, columns)
    sums = standardise((x * relevance) @ (randn(streams, columns, 4) * coin(0.6, streams, columns, 4)))
    candidates = torch.cat([relevance, rand(streams, 1, 4) * 0.5], -1)
    steps = _random_tree(torch.cat([x, sums], -1), candidates, outputs, depth=3)
    smooth_share = rand(streams, 1, 1) * coin(0.5, streams, 1, 1)
    return standardise(steps) + standardise(random_network(x * relevance, outputs)) * smooth_share


def prototypes(x: Tensor, outputs: int) -> Tensor:
    streams, rows, columns = x.shape
    x = x * column_relevance(streams, columns)
    centres = take_rows(x, torch.randint(rows, (streams, 48)))
    unused = torch.arange(48) >= log_uniform(4, 48, streams, 1, 1)
    closeness = 2 * x @ centres.mT - (centres.square().sum(-1)[:, None] + 1e4 * unused)
    return (closeness * log_uniform(2, 50, streams, 1, 1)).softmax(-1) @ randn(streams, 48, outputs)


def waves(x: Tensor, outputs: int, count: int = 48) -> Tensor:
    """A sum of smooth effects, each of one column or a few."""
    streams, _, columns = x.shape
    order = log_uniform(1, 4, streams, 1, 1) * rand(streams, 1, count) + 1
    ranks = column_relevance(streams, columns).mT.clamp_min(1e-20).log() + gumbel(streams, columns, count)
    is_read = (-ranks).argsort(1).argsort(1) < order.long()
    frequency = log_uniform(0.3, 2, streams, 1, 1) * log_uniform(0.4, 2.5, streams, 1, count)
    phases = x @ (randn(streams, columns, count) * is_read * frequency) + rand(streams, 1, count) * 7
    sizes = torch.exp(randn(streams, count, 1) * rand(streams, 1, 1) * 1.5) / frequency.mT
    return phases.sin() @ (randn(streams, count, outputs) * sizes)


RULES = {rule.__name__: rule for rule in (linear, network, tree, oblique, prototypes, waves)}
