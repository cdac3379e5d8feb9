"""Rewrites an ONNX graph of fixed sizes without its axes of length one.

A step has one stream and one row, so a quarter of its operations only add or drop such axes, and each costs
as much as a small sum.
"""

import math
from itertools import dropwhile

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
AXIS_ATTRIBUTE = {"Concat": 0, "Split": 0, "Gather": 0, "Softmax": -1, "LogSoftmax": -1}  # with its default
AXIS_INPUT = {
    "ReduceSum": 1,
    "ReduceMean": 1,
    "ReduceMax": 1,
    "ReduceMin": 1,
    "Slice": 3,
}  # with its position


def _squeezed(dims: Dims) -> Dims:
    """A single number keeps one axis, along which it can be joined to others."""
    return tuple(dim for dim in dims if dim != 1) or (1,)


def _aligned(dims: Dims, target: Dims) -> Dims:
    """What broadcasts to the squeezed target as `dims` does to the target."""
    pairs = zip((1,) * (len(target) - len(dims)) + dims, target, strict=True)
    kept = [dim for dim, whole in pairs if whole != 1]
    return tuple(dropwhile(lambda dim: dim == 1, kept)) or (1,)


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list[onnx.NodeProto]()
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.dims = {name: tuple(tensor.dims) for name, tensor in self.constants.items()}  # as traced
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.dims[value.name] = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        self.held = {name: (name, dims) for name, dims in self.dims.items()}  # by which tensor, and its shape

    def constant(self, *values: int) -> str:
        if (name := f"integers{values}") not in self.constants:
            self.constants[name] = numpy_helper.from_array(np.array(values, np.int64), name)
            self.graph.initializer.append(self.constants[name])
        return name

    def view(self, name: str, dims: Dims) -> str:
        source, held = self.held[name]
        if held != dims and (viewed := f"{source}{dims}") not in self.held:
            self.held[viewed] = source, held
            self.nodes.append(helper.make_node("Reshape", [source, self.constant(*dims)], [viewed]))
        return source if held == dims else viewed

    def add(self, node: onnx.NodeProto) -> None:
        kind, first, result = node.op_type, self.dims[node.input[0]], self.dims[node.output[0]]
        inputs = [self.dims.get(name, ()) for name in node.input]
        outputs = [self.dims[name] for name in node.output]
        attributes = {attribute.name: attribute for attribute in node.attribute}
        used, axes, perm = [axis for axis, dim in enumerate(first) if dim != 1], [], []
        if kind == "Transpose":
            perm = [used.index(axis) for axis in attributes["perm"].ints if axis in used]
        elif kind in AXIS_ATTRIBUTE:
            axes = [attributes["axis"].i if "axis" in attributes else AXIS_ATTRIBUTE[kind]]
        elif kind in AXIS_INPUT and len(node.input) > AXIS_INPUT[kind]:
            axes = numpy_helper.to_array(self.constants[node.input[AXIS_INPUT[kind]]]).tolist()

        if (kind in VIEWS and math.prod(first) == math.prod(result)) or (
            kind == "Transpose" and perm == sorted(perm)
        ):
            self.held[node.output[0]] = self.held[node.input[0]]
            return
        if kind == "Transpose":
            attributes["perm"].ints[:], inputs, outputs = perm, [_squeezed(first)], [_squeezed(result)]
        elif kind == "Expand":
            inputs, outputs = [_aligned(first, result)], [_squeezed(result)]
            node.input[1] = self.constant(*outputs[0])
        elif kind in ELEMENTWISE:
            inputs = [_aligned(dims, result) for dims in inputs[: 1 if kind == "Clip" else None]]
            large = {
                self.held[name][1] for name, dims in zip(node.input, inputs, strict=False) if dims != (1,)
            }
            if len(large) == 1 and {*inputs} <= {(1,), _squeezed(result)}:  # any shape will do
                inputs = [dims if dims == (1,) else min(large) for dims in inputs]
            outputs = [np.broadcast_shapes(*inputs)]
        elif kind == "MatMul" and min(map(len, inputs)) > 1:
            if math.prod(result[:-2]) > 1:
                inputs = [_aligned(dims[:-2], result[:-2]) + dims[-2:] for dims in inputs]
                outputs = [_squeezed(result[:-2]) + result[-2:]]
            else:  # the second stays a matrix: ONNX Runtime 1.32 gets a transpose times a vector wrong
                start = -1 if first[-2] == 1 else -2
                inputs, outputs = [first[start:], inputs[1][-2:]], [result[start:]]
        elif len(axes) == 1 and 0 <= len(first) - len(result) <= 1:
            axis = axes[0] % len(first)
            kept = sorted({*used, axis})

            def narrowed(dims: Dims) -> Dims:
                if len(dims) < len(first):  # the operation drops its axis
                    return tuple(first[index] for index in kept if index != axis)
                return tuple(dims[index] for index in kept)

            inputs = list(map(narrowed, inputs if kind == "Concat" else inputs[:1]))
            outputs = list(map(narrowed, outputs))
            if kind in AXIS_INPUT:
                node.input[AXIS_INPUT[kind]] = self.constant(kept.index(axis))
            else:
                if "axis" in attributes:
                    node.attribute.remove(attributes["axis"])
                node.attribute.append(helper.make_attribute("axis", kept.index(axis)))

        for index, name in enumerate(list(node.input)):
            if name in self.dims:
                node.input[index] = self.view(name, inputs[index] if index < len(inputs) else self.dims[name])
        self.held |= {name: (name, dims) for name, dims in zip(node.output, outputs, strict=True)}
        self.nodes.append(node)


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
    graph.CopyFrom(
        helper.make_graph(rewriter.nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    return model
