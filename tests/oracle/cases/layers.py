"""Operators with weights, and pools."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product
from math import prod, sqrt
from typing import Any

import numpy as np

from .. import Case, Op, Tensor, const, feed, literal, options, out

ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
# The scale and zero point of activations.
INPUTS = {"int8": (0.0161, -9), "uint8": (0.0161, 119), "int16": (6.3e-5, 0)}
OUTPUTS = {"int8": (0.0537, 11), "uint8": (0.0537, 139), "int16": (2.3e-4, 0)}
# The reference kernels sum floats in another order, and hybrid ones may round an input otherwise.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Form:
    """The types of a layer."""

    activations: str = "float32"
    weights: str = "float32"
    per_channel: bool = False
    # The type of the bias, if it is not the usual one.
    bias: str | None = None

    @property
    def label(self) -> str:
        return "-".join(filter(None, [self.weights, "channel" * self.per_channel, self.bias]))

    @property
    def is_hybrid(self) -> bool:
        return self.activations == "float32" and self.weights != "float32"

    def operands(
        self, input_shape: Sequence[int], shape: Sequence[int], axis: int = 0
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The input, the weights, the bias and the output, scaled to give sums of about 2."""
        channels = shape[axis]
        reach = 3 / sqrt(prod(shape) / channels)
        if self.weights == "float32":
            return feed(input_shape), const(shape, span=(-reach, reach)), const([channels]), out()
        top = {"int2": 1, "int4": 7, "int16": 32767}.get(self.weights, 127)
        scale = reach / top * (np.linspace(0.4, 1.1, channels) if self.per_channel else 1)
        zero = 131 if self.weights == "uint8" else 0
        weights = const(shape, self.weights, scale, zero, axis=axis * self.per_channel)
        if self.is_hybrid:
            return feed(input_shape, span=(-1, 3)), weights, const([channels]), out()
        dtype, unit = self.activations, INPUTS[self.activations][0] * scale
        bias_type = self.bias or ("int64" if dtype == "int16" else "int32")
        most = 1 / np.max(unit)
        bias = const([channels], bias_type, unit, span=(-most, most))
        return feed(input_shape, dtype, *INPUTS[dtype]), weights, bias, out(dtype, *OUTPUTS[dtype])

    def bias_option(self) -> dict[str, str]:
        return {"quantized_bias_type": self.bias.upper()} if self.bias else {}

    def case(self, op: str, inputs: Sequence[Tensor | None], output: Tensor, table: object) -> Case:
        return Case(op, inputs, output, table, label=self.label, tolerance=TOLERANCE)


FLOAT, UINT8 = Form(), Form("uint8", "uint8")
INT8, INT16, HYBRID = (Form(dtype, "int8", True) for dtype in ("int8", "int16", "float32"))
NARROW_BIAS = replace(INT16, bias="int32")


def whole(form: Form) -> Form:
    return replace(form, per_channel=False)


def stored_as(weights: str, *forms: Form) -> list[Form]:
    return [replace(form, weights=weights) for form in forms]


def window(padding: str, strides: Sequence[int], dilations: Sequence[int] = ()) -> dict[str, Any]:
    axes = "dhw"[-len(strides) :]
    fields: dict[str, Any] = {f"stride_{a}": n for a, n in zip(axes, strides, strict=True)}
    fields |= {f"dilation_{a}_factor": n for a, n in zip(axes, dilations, strict=False)}
    return fields | {"padding": padding}


def dense() -> Iterator[Case]:
    plain = [INT8, whole(INT8), INT16, whole(INT16), HYBRID, whole(HYBRID)]
    forms = [FLOAT, UINT8, NARROW_BIAS, *plain, *stored_as("int4", *plain)]
    forms += stored_as("int2", INT8, INT16, HYBRID) + stored_as("int16", whole(NARROW_BIAS))
    shapes = [([3, 37], 19), ([2, 3, 8], 3), ([1, 32], 5)]
    for (form, (shape, outputs)), activation in zip(product(forms, shapes), cycle(ACTIVATIONS)):
        x, weights, bias, y = form.operands(shape, [outputs, shape[-1]])
        table = options(
            "FullyConnected",
            fused_activation_function=activation,
            keep_num_dims=len(shape) > 2,
            asymmetric_quantize_inputs=outputs > 3,
            **form.bias_option(),
        )
        yield form.case("FULLY_CONNECTED", [x, weights, bias if outputs != 5 else None], y, table)
    inputs = [feed([2, 3, 4]), feed([5, 12])]
    yield Case("FULLY_CONNECTED", inputs, out(), options("FullyConnected"), runs=2, label="fed")


def blockwise() -> Iterator[Case]:
    for block, asymmetric in [(32, True), (16, False)]:
        scales = np.linspace(0.01, 0.05, 8 * 64 // block).reshape(8, -1)
        weights = const([8, 64], "int4", scales, block=block, span=(-8, 7))
        table = options("FullyConnected", asymmetric_quantize_inputs=asymmetric)
        inputs = [feed([3, 64]), weights, const([8])]
        # The builtin kernel quantizes its input in a way of its own.
        trust = {"oracle": "builtin", "tolerance": 0.03}
        yield Case("FULLY_CONNECTED", inputs, out(), table, label="blockwise", **trust)


def convolutions() -> Iterator[Case]:
    forms = [FLOAT, UINT8, INT8, whole(INT8), INT16, NARROW_BIAS, HYBRID, whole(HYBRID)]
    forms += stored_as("int4", INT8, INT16, HYBRID)
    shapes = [
        ([1, 5, 7, 3], [5, 3, 3, 3], window("SAME", [2, 2], [1, 1])),
        ([2, 6, 5, 2], [3, 2, 3, 2], window("SAME", [1, 1], [2, 3])),
        ([1, 7, 4, 5], [17, 4, 1, 5], window("VALID", [3, 2], [1, 1])),
        ([1, 2, 3, 9], [4, 1, 1, 9], window("VALID", [1, 1], [1, 1])),
        ([1, 4, 3, 6], [4, 3, 3, 3], window("SAME", [1, 1], [1, 1])),
    ]
    for (form, (image, shape, steps)), fused in zip(product(forms, shapes), cycle(ACTIVATIONS)):
        *inputs, y = form.operands(image, shape)
        table = options("Conv2D", fused_activation_function=fused, **steps, **form.bias_option())
        if image[-1] == shape[-1] or form != whole(HYBRID):
            yield form.case("CONV_2D", inputs, y, table)
    # Large enough for Winograd's form.
    *inputs, y = FLOAT.operands([1, 9, 10, 16], [16, 3, 3, 16])
    yield FLOAT.case("CONV_2D", inputs, y, options("Conv2D", **window("SAME", [1, 1], [1, 1])))


def half_precision() -> Iterator[Case]:
    weights = out(shape=[3, 2, 2, 5])
    before = [Op("DEQUANTIZE", [const(weights.shape, "float16")], weights, version=3)]
    table = options("Conv2D", **window("VALID", [1, 1], [1, 1]))
    inputs = [feed([1, 3, 4, 5]), weights, const([3])]
    yield Case("CONV_2D", inputs, out(), table, before=before, runs=2, label="float16")


def depthwise() -> Iterator[Case]:
    forms = [FLOAT, UINT8, INT8, whole(INT8), INT16, HYBRID, *stored_as("int4", INT8)]
    shapes = [
        ([1, 4, 5, 17], [1, 3, 3, 17], window("SAME", [1, 1], [1, 1])),
        ([2, 7, 6, 3], [1, 5, 5, 3], window("SAME", [2, 2], [1, 1])),
        ([1, 6, 7, 2], [1, 2, 3, 6], window("VALID", [1, 1], [3, 2])),
        ([1, 5, 8, 1], [1, 3, 2, 4], window("VALID", [2, 3], [1, 1])),
        ([1, 3, 3, 40], [1, 3, 3, 40], window("SAME", [2, 2], [1, 1])),
    ]
    for (form, (image, shape, steps)), fused in zip(product(forms, shapes), cycle(ACTIVATIONS)):
        *inputs, y = form.operands(image, shape, axis=3)
        fields = {"fused_activation_function": fused, "depth_multiplier": shape[3] // image[3]}
        table = options("DepthwiseConv2D", **fields, **steps)
        yield form.case("DEPTHWISE_CONV_2D", inputs, y, table)


def transposed() -> Iterator[Case]:
    forms = [FLOAT, UINT8, INT8, whole(INT8), INT16, HYBRID, whole(HYBRID)]
    shapes = [
        ([1, 3, 4, 5], [3, 3, 3, 5], [1, 6, 7, 3], window("SAME", [2, 2])),
        ([2, 2, 3, 2], [4, 2, 4, 2], [2, 5, 6, 4], window("VALID", [3, 1])),
        ([1, 3, 2, 3], [2, 4, 4, 3], [1, 6, 4, 2], window("SAME", [2, 2])),
    ]
    for (form, sizes), fused in zip(product(forms, shapes), cycle(ACTIVATIONS)):
        image, shape, wanted, steps = sizes
        x, weights, bias, y = form.operands(image, shape)
        inputs = [literal(wanted), weights, x] + [bias] * (shape[0] > 2)
        table = options("TransposeConv", fused_activation_function=fused, **steps)
        yield form.case("TRANSPOSE_CONV", inputs, y, table)
    inputs = [feed([1, 3, 4, 5]), const([2, 2, 2, 5]), const([2])]
    same, y = struct.pack("<3i", 1, 2, 2), out(shape=[1, 6, 8, 2])
    yield Case("Convolution2DTransposeBias", inputs, y, same, oracle="xnnpack")


def volumes() -> Iterator[Case]:
    for steps in window("SAME", [2, 1, 2], [1, 1, 1]), window("VALID", [1, 1, 1], [2, 1, 2]):
        inputs = [feed([2, 3, 4, 5, 2]), const([2, 3, 2, 2, 3]), const([3])]
        table = options("Conv3D", fused_activation_function="RELU6", **steps)
        yield FLOAT.case("CONV_3D", inputs, out(), table)
    for padding, wanted in ("SAME", [1, 4, 3, 4, 3]), ("VALID", [1, 4, 5, 4, 3]):
        inputs = [literal(wanted), const([2, 3, 2, 3, 2]), feed([1, 2, 3, 2, 2]), const([3])]
        table = options("Conv3D", **window(padding, [2, 1, 2], [1, 1, 1]))
        yield FLOAT.case("CONV_3D_TRANSPOSE", inputs, out(), table)


def products() -> Iterator[Case]:
    forms = [FLOAT, whole(INT8), whole(INT16), Form("int16", "int16"), HYBRID, whole(HYBRID)]
    stacks = [([2], []), ([2, 1], [1, 3]), ([], [2])]
    turns = list(product([False, True], repeat=2))
    for (form, (left, right)), (adj_x, adj_y) in zip(product(forms, stacks), cycle(turns)):
        rows, columns = [3, 9][:: 1 - 2 * adj_x], [9, 5][:: 1 - 2 * adj_y]
        x, weights, _, y = form.operands(left + rows, right + columns, len(right) + 1 - adj_y)
        if left and right and not form.is_hybrid:
            weights = replace(weights, role="input", zero=7 * (form.activations == "int8"))
        fields = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": bool(left)}
        yield form.case("BATCH_MATMUL", [x, weights], y, options("BatchMatMul", **fields))


def lookups() -> Iterator[Case]:
    ids, scales = feed([5], "int32", span=(0, 6)), np.linspace(0.01, 0.07, 7)
    yield Case("EMBEDDING_LOOKUP", [ids, const([7, 3, 2])], out(), label="float32")
    yield Case("EMBEDDING_LOOKUP", [ids, const([7, 5], "int8", 0.1)], out("int8", 0.1))
    for dtype, scale in product(["int8", "int4", "int2"], [0.03, scales]):
        inputs, micro = [ids, const([7, 12], dtype, scale)], dtype == "int8" and scale is not scales
        yield Case("EMBEDDING_LOOKUP", inputs, out(), micro=micro, label=dtype)
    for dtype in "int4", "int2":
        table = const([7, 64], dtype, np.outer(scales, [1, 3]), block=32)
        yield Case("EMBEDDING_LOOKUP", [ids, table], out(), label="blockwise")


def pools() -> Iterator[Case]:
    kinds = [*product(["AVERAGE_POOL_2D", "MAX_POOL_2D"], [None, *INPUTS]), ("L2_POOL_2D", None)]
    shapes = [
        ([1, 7, 6, 3], [3, 3], window("SAME", [2, 2])),
        ([2, 5, 7, 2], [2, 4], window("VALID", [1, 3])),
        ([1, 3, 4, 19], [3, 4], window("VALID", [1, 1])),
    ]
    for ((op, dtype), sizes), fused in zip(product(kinds, shapes), cycle(ACTIVATIONS)):
        image, (height, width), steps = sizes
        grid = (dtype, *INPUTS[dtype]) if dtype else ()
        fields = {"filter_height": height, "filter_width": width, **steps}
        table = options("Pool2D", fused_activation_function=fused, **fields)
        yield Case(op, [feed(image, *grid)], out(*grid), table)


def cases() -> Iterator[Case]:
    groups: list[Callable[[], Iterator[Case]]] = [dense, blockwise, convolutions, half_precision]
    for group in [*groups, depthwise, transposed, volumes, products, lookups, pools]:
        yield from group()
