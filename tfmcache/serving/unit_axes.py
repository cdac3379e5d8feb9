"""Rewrites an ONNX graph of fixed sizes without its axes of length one.

A step has one stream and one row, so a quarter of its operations only add or drop such axes, and each costs
as much as a small sum. Joins that are only joined again, or taken apart, go too.
"""

import math
from collections.abc import Iterable
from itertools import dropwhile
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Dims = tuple[int, ...]

VIEWS = {"Reshape", "Unsqueeze", "Squeeze", "Flatten", "Identity", "Expand"}  # if the size stays
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sign", "Sqrt", "Exp", "Log", "Erf", "Tanh"),
    *("Sigmoid", "Relu", "Clip", "Cast", "Where", "And", "Equal", "Less", "Greater", "LessOrEqual"),
    *("GreaterOrEqual", "Min", "Max", "Sin", "Cos", "IsNaN", "Reciprocal", "Not", "Or"),
}
SELECTIONS = {"Concat", "Split", "Gather", "Slice", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}
AXIS_ATTRIBUTE = dict.fromkeys(["Concat", "Split", "Gather"], 0)  # with its default
AXIS_ATTRIBUTE |= dict.fromkeys(["Softmax", "LogSoftmax", "LayerNormalization"], -1)
AXIS_INPUT = dict.fromkeys(SELECTIONS - AXIS_ATTRIBUTE.keys(), 1) | {"Slice": 3}  # with its position
SINGLE = (1, 1)


def _matrix(dims: Iterable[int]) -> Dims:
    """At least two axes: products, stacks and their parts then need no other shape."""
    return (1,) * (2 - len(dims := tuple(dims))) + dims


def _squeezed(dims: Dims) -> Dims:
    return _matrix(dim for dim in dims if dim != 1)


def _aligned(dims: Dims, target: Dims) -> Dims:
    """What broadcasts to the target, without its unit axes, as `dims` does to the target."""
    pairs = zip((1,) * (len(target) - len(dims)) + dims, target, strict=True)
    return tuple(dropwhile(lambda dim: dim == 1, (dim for dim, whole in pairs if whole != 1)))


def _get(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _set(node: onnx.NodeProto, name: str, value: Any) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute(name, value)])


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, dict[str, onnx.NodeProto]()  # by their first output
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.dims = {name: tuple(tensor.dims) for name, tensor in self.constants.items()}  # as traced
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.dims[value.name] = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        self.held = {name: (name, dims) for name, dims in self.dims.items()}  # by which tensor, and its shape
        equal = dict[Any, str]()  # so that ONNX Runtime finds the operations that are equal
        for name, tensor in self.constants.items():
            self.held[name] = self.held[
                equal.setdefault((tensor.data_type, self._values(name).tobytes()), name)
            ]

    def constant(self, *values: int) -> str:
        if (name := f"integers{values}") not in self.constants:
            self.constants[name] = numpy_helper.from_array(np.array(values, np.int64), name)
            self.graph.initializer.append(self.constants[name])
        return name

    def view(self, name: str, dims: Dims) -> str:
        source, held = self.held[name]
        if held != dims and (viewed := f"{source}{dims}") not in self.held:
            self.held[viewed] = source, held
            self.nodes[viewed] = helper.make_node("Reshape", [source, self.constant(*dims)], [viewed])
        return source if held == dims else viewed

    def add(self, node: onnx.NodeProto) -> None:
        kind, first, result = node.op_type, self.dims[node.input[0]], self.dims[node.output[0]]
        used = [axis for axis, dim in enumerate(first) if dim != 1]
        perm = [used.index(axis) for axis in _get(node, "perm", []) if axis in used]
        picks = kind == "Gather" and self.dims[node.input[1]] != ()  # and may reorder
        is_view = kind in VIEWS | SELECTIONS and math.prod(first) == math.prod(result) and not picks
        if is_view or (kind == "Transpose" and perm == sorted(perm)):
            self.held[node.output[0]] = self.held[node.input[0]]
            return

        inputs, outputs = ([self.dims.get(name, ()) for name in names] for names in (node.input, node.output))
        if kind == "Transpose":
            _set(node, "perm", perm)
            inputs, outputs = [_squeezed(first)], [_squeezed(result)]
        elif kind == "Expand":
            inputs, outputs = [_matrix(_aligned(first, result))], [_squeezed(result)]
            node.input[1] = self.constant(*outputs[0])
        elif kind in ELEMENTWISE:
            inputs = [_matrix(_aligned(dims, result)) for dims in inputs[: 1 if kind == "Clip" else None]]
            large = {self.held[n][1] for n, dims in zip(node.input, inputs, strict=False) if dims != SINGLE}
            if len(large) == 1 and {*inputs} <= {SINGLE, _squeezed(result)}:  # any shape will do
                inputs = [dims if dims == SINGLE else min(large) for dims in inputs]
            # A plain number stays one, or ONNX Runtime would not fuse it.
            inputs = [dims if self.held[n][1] else () for n, dims in zip(node.input, inputs, strict=False)]
            outputs = [np.broadcast_shapes(*inputs)]
        elif kind == "MatMul" and min(map(len, inputs)) > 1:
            inputs = [_aligned(dims[:-2], result[:-2]) + dims[-2:] for dims in inputs]
            outputs = [_aligned(result[:-2], result[:-2]) + result[-2:]]
            if len(outputs[0]) == 2 and result[-1] == 1:  # as a row, which is how vectors are held
                node = helper.make_node("Gemm", node.input[::-1], node.output, transB=1)
                inputs, outputs = [inputs[1][::-1], inputs[0]], [outputs[0][::-1]]
        elif not picks and (narrowed := self._along_one_axis(node, inputs, outputs)):
            inputs, outputs = narrowed

        for index, name in enumerate(list(node.input)):
            if name in self.dims:
                node.input[index] = self.view(name, inputs[index] if index < len(inputs) else self.dims[name])
        self.held |= {name: (name, dims) for name, dims in zip(node.output, outputs, strict=True)}
        self.nodes[node.output[0]] = node
        self._skip_joins(node)

    def _along_one_axis(
        self, node: onnx.NodeProto, inputs: list[Dims], outputs: list[Dims]
    ) -> tuple[list[Dims], list[Dims]] | None:
        kind, first, axes = node.op_type, inputs[0], []
        if kind in AXIS_ATTRIBUTE:
            axes = [_get(node, "axis", AXIS_ATTRIBUTE[kind])]
        elif kind in AXIS_INPUT and len(node.input) > AXIS_INPUT[kind]:
            axes = self._values(node.input[AXIS_INPUT[kind]]).tolist()
        if len(axes) != 1 or (kind == "LayerNormalization" and axes != [-1]):
            return None
        axis = axes[0] % len(first)
        if len(outputs[0]) < len(first):  # it is to keep the axis that it dropped
            outputs = [(*first[:axis], 1, *first[axis + 1 :])]
            if kind == "Gather":
                node.input[1] = self.constant(int(self._values(node.input[1])))
            else:
                _set(node, "keepdims", 1)
        kept = [index for index, dim in enumerate(first) if dim != 1 or index == axis]
        if kind in AXIS_INPUT:
            node.input[AXIS_INPUT[kind]] = self.constant(kept.index(axis) - len(kept))
        else:
            _set(node, "axis", kept.index(axis) - len(kept))
        inputs = inputs if kind == "Concat" else inputs[:1]
        narrow = ([_matrix(dims[index] for index in kept) for dims in side] for side in (inputs, outputs))
        return next(narrow), next(narrow)

    def _values(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def _skip_joins(self, node: onnx.NodeProto) -> None:
        """A join of joins is one, and a row of a stack is what was stacked."""

        def parts(name: str) -> list[str]:
            join = self.nodes.get(name)
            is_alike = join and join.op_type == "Concat" and _get(join, "axis") == _get(node, "axis")
            return list(self.nodes[name].input) if is_alike else [name]

        if node.op_type == "Concat":
            node.input[:] = [part for name in node.input for part in parts(name)]
        elif node.op_type == "Gather" and node.input[1].startswith("integers"):
            stacked, dims = parts(node.input[0]), self.held[node.input[0]][1]
            if 1 < len(stacked) == dims[_get(node, "axis")]:
                self.held[node.output[0]] = self.held[stacked[self._values(node.input[1]).item()]]

    def needed(self, outputs: Iterable[str]) -> list[onnx.NodeProto]:
        names, nodes = set(outputs), []
        for node in reversed(self.nodes.values()):
            if names.intersection(node.output):
                names.update(node.input)
                nodes.append(node)
        return nodes[::-1]


def drop_unit_axes(path: str) -> onnx.ModelProto:
    """The inputs lose theirs too. The outputs keep their shapes."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True)
    graph, rewriter = model.graph, _Rewriter(model.graph)
    for value in graph.input:
        rewriter.held[value.name] = value.name, (dims := _squeezed(rewriter.dims[value.name]))
        value.CopyFrom(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, dims))
    for node in graph.node:
        rewriter.add(node)
    for value in graph.output:
        value.name = rewriter.view(value.name, rewriter.dims[value.name])
    nodes = rewriter.needed(value.name for value in graph.output)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model
