"""Writes float models of any size with seeded random weights, holding one layer at a time."""

import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

# The flatbuffer is written last, into this much room before the buffers that it names by offset.
HEADER_BYTES = 1 << 20
ALIGNMENT = 16
RELU = schema.ActivationFunctionType.RELU


class Network:
    """A graph with one input. Tensors go by index, and `finish` completes the file."""

    def __init__(self, file: BinaryIO, input_shape: Sequence[int]) -> None:
        self.file, self.random = file, np.random.default_rng(0)
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(
            version=3, subgraphs=[self.graph], operatorCodes=[], buffers=[schema.BufferT()]
        )
        self.input = self.tensor(input_shape)
        file.seek(HEADER_BYTES)

    def shape(self, tensor: int) -> list[int]:
        return self.graph.tensors[tensor].shape

    def tensor(self, shape: Sequence[int], buffer: int = 0) -> int:
        index = len(self.graph.tensors)
        self.graph.tensors.append(schema.TensorT(list(shape), buffer=buffer, name=f"t{index}"))
        return index

    def constant(self, values: np.ndarray) -> int:
        self.file.write(bytes(-self.file.tell() % ALIGNMENT))
        self.model.buffers.append(schema.BufferT(offset=self.file.tell(), size=values.nbytes))
        self.file.write(values.data)
        return self.tensor(values.shape, len(self.model.buffers) - 1)

    def draw(self, shape: Sequence[int], fan_in: float) -> np.ndarray:
        """Uniform weights that keep the power of their input."""
        values = self.random.random(shape, np.float32)
        values -= 0.5
        values *= math.sqrt(12 / fan_in)
        return values

    def operator(self, name: str, options: Any, inputs: list[int], shape: Sequence[int]) -> int:
        code, output = getattr(schema.BuiltinOperator, name), self.tensor(shape)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, [output])
        table = type(options).__name__.removesuffix("T")
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        operator.builtinOptions = options
        self.model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code))
        self.graph.operators.append(operator)
        return output

    def layer(self, name: str, options: Any, x: int, weights: np.ndarray, channels: int) -> int:
        inputs = [x, self.constant(weights), self.constant(np.zeros(channels, np.float32))]
        return self.operator(name, options, inputs, [*self.shape(x)[:-1], channels])

    def dense(self, x: int, weights: np.ndarray) -> int:
        options = schema.FullyConnectedOptionsT(keepNumDims=True)
        return self.layer("FULLY_CONNECTED", options, x, weights, len(weights))

    def conv(self, x: int, channels: int, window: tuple[int, int]) -> int:
        shape = [channels, *window, self.shape(x)[-1]]
        # The ReLU takes half the power, which would make a deep model's signal vanish.
        weights = self.draw(shape, math.prod(shape[1:]) / 2)
        options = schema.Conv2DOptionsT(strideW=1, strideH=1, fusedActivationFunction=RELU)
        return self.layer("CONV_2D", options, x, weights, channels)

    def depthwise(self, x: int, window: tuple[int, int]) -> int:
        channels = self.shape(x)[-1]
        weights = self.draw([1, *window, channels], math.prod(window))
        options = schema.DepthwiseConv2DOptionsT(strideW=1, strideH=1, depthMultiplier=1)
        return self.layer("DEPTHWISE_CONV_2D", options, x, weights, channels)

    def add(self, a: int, b: int) -> int:
        return self.operator("ADD", schema.AddOptionsT(), [a, b], self.shape(a))

    def finish(self, outputs: list[int]) -> None:
        self.graph.inputs, self.graph.outputs = [self.input], outputs
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        header = builder.Output()
        assert len(header) <= HEADER_BYTES, "the graph would overwrite its weights"
        self.file.seek(0)
        self.file.write(header)
