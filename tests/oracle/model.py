"""Turns a case into a .tflite file and its samples."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .case import PACKED_BITS, Case, Graph, Op, Tensor, const

Arrays = list[np.ndarray]


class Instance:
    """A case with its random values drawn. They depend only on its name."""

    def __init__(self, name: str, case: Case) -> None:
        self.name, self.case = name, case
        self.random = np.random.RandomState(zlib.crc32(name.encode()))
        self.inputs = [
            replace(t, data=t.draw(self.random)) if t and t.role == "constant" else t
            for t in case.inputs
        ]
        self.samples = [self.sample() for _ in range(case.runs)]

    def sample(self) -> Arrays:
        return [t.draw(self.random) for t in self.case.operands if t.role == "input"]

    def operands(self, sample: Arrays) -> list[np.ndarray | None]:
        """Every input of the operator, constants included."""
        fed = iter(sample)
        return [t and (next(fed) if t.role == "input" else t.data) for t in self.inputs]

    def build(self, shapes: Sequence[Sequence[int]]) -> bytes:
        """The model, with `shapes` for the outputs that state none."""
        case, model = self.case, schema.ModelT()
        model.version, model.buffers = 3, [schema.BufferT()]
        model.subgraphs, model.operatorCodes = [], []
        results = [
            replace(t, shape=shape) if t.shape is None else t
            for t, shape in zip(case.results, shapes, strict=True)
        ]
        last = replace(case, inputs=self.inputs, outputs=results)
        main = add_graph(model, Graph([], [*case.before, last], []))
        main.outputs = list(main.operators[-1].outputs)
        for callee in case.callees:
            add_graph(model, callee)
        if case.edit:
            case.edit(model)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def add_graph(model: Any, spec: Graph) -> Any:
    graph, written = schema.SubGraphT(), dict[int, int]()
    graph.tensors, graph.operators = [], []
    model.subgraphs.append(graph)

    def write(tensor: Tensor) -> int:
        written[id(tensor)] = add_tensor(model, tensor)
        return written[id(tensor)]

    def read(tensor: Tensor | None) -> int:
        if tensor is None:
            return -1
        return written[id(tensor)] if tensor.role == "output" else add_tensor(model, tensor)

    graph.inputs = [write(t) for t in spec.inputs]
    for op in spec.ops:
        operator = schema.OperatorT()
        operator.opcodeIndex = len(model.operatorCodes)
        model.operatorCodes.append(operator_code(op))
        operator.inputs = [read(t) for t in op.inputs]
        operator.outputs = [write(t) for t in op.results]
        operator.intermediates = [write(t) for t in op.intermediates] or None
        set_options(operator, op.options)
        graph.operators.append(operator)
    graph.outputs = [read(t) for t in spec.outputs]
    return graph


def operator_code(op: Op) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, op.op, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode, code.version = min(code.builtinCode, 127), op.version
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode = op.op
    return code


def set_options(operator: Any, options: Any) -> None:
    table = type(options).__name__.removesuffix("T")
    if hasattr(schema.BuiltinOptions, table):
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        operator.builtinOptions = options
    elif hasattr(schema.BuiltinOptions2, table):
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
        operator.builtinOptions2 = options
    elif options is not None:
        operator.customOptions = list(options)


def add_tensor(model: Any, spec: Tensor) -> int:
    graph, tensor = model.subgraphs[-1], schema.TensorT()
    tensor.quantization = quantization(model, spec)
    index = len(graph.tensors)
    graph.tensors.append(tensor)
    tensor.name, tensor.type = (
        f"{spec.role}_{index}",
        getattr(schema.TensorType, spec.dtype.upper()),
    )
    tensor.shape, tensor.isVariable = list(spec.shape or ()), spec.role == "variable"
    if spec.role == "input":
        graph.inputs.append(index)
    elif spec.role == "constant" and np.prod(tensor.shape):
        values = spec.draw(np.random.RandomState(index))
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = stored(values, PACKED_BITS.get(spec.dtype))
    return index


def quantization(model: Any, spec: Tensor) -> Any:
    if spec.scale is None:
        return None
    result = schema.QuantizationParametersT()
    if spec.block:
        scales = np.asarray(spec.scale, np.float16)
        result.detailsType = schema.QuantizationDetails.BlockwiseQuantization
        result.details = schema.BlockwiseQuantizationT()
        result.details.scales = add_tensor(model, const(scales.shape, "float16", data=scales))
        result.details.zeroPoints, result.details.blockSize = -1, spec.block
    else:
        result.scale = np.atleast_1d(spec.scale).astype(np.float32)
        result.zeroPoint = np.broadcast_to(spec.zero, result.scale.shape).astype(np.int64)
        result.quantizedDimension = spec.axis
    return result


def stored(values: np.ndarray, bits: int | None) -> np.ndarray:
    """The bytes of `values`, packed if each has only `bits` bits."""
    raw = np.frombuffer(values.tobytes(), np.uint8)
    if bits is None:
        return raw
    low_bits = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(low_bits, bitorder="little")
