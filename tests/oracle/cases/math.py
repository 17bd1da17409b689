"""Elementwise operators, reductions, conversions and resizing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from .. import Case, Tensor, const, feed, literal, options, out

INF = float("inf")
SHAPE_PAIRS = [
    ([3, 11], [3, 11]),
    ([2, 3, 5], [5]),
    ([2, 3, 5], [2, 3, 1]),
    ([], [19]),
    ([2, 1, 3, 1], [1, 3, 1, 2]),
]
CODES = ["int8", "uint8", "int16"]
PROBABILITY = {"int8": (1 / 256, -128), "uint8": (1 / 256, 0), "int16": (2**-15, 0)}
SIGNED_UNIT = {"int8": (1 / 128, 0), "uint8": (1 / 128, 128), "int16": (2**-15, 0)}


def grid(dtype: str, low: float, high: float) -> tuple[str, float, int]:
    """The type, scale and zero point that cover a range."""
    if dtype == "int16":
        return dtype, max(-low, high) / 32767, 0
    scale = (high - low) / 255
    return dtype, scale, round(-low / scale) + int(np.iinfo(dtype).min)


def sweep(dtype: str, scale: float, zero: int) -> Tensor:
    """Every 8-bit code, or int16 codes of all magnitudes."""
    if dtype == "int16":
        magnitudes = np.geomspace(1, 32767, 60).round()
        codes = np.concatenate([[0, -32768], magnitudes, -magnitudes])
    else:
        codes = np.arange(256) + np.iinfo(dtype).min
    return feed(codes.shape, dtype, scale, zero, data=codes)


def floats(*values: float) -> Tensor:
    return feed([len(values)], data=values)


def fused(op: str, activation: str = "NONE") -> Any:
    extra = {"pot_scale_int16": False} if op in ("ADD", "SUB") else {}
    return options(op.title(), fused_activation_function=activation, **extra)


def cases() -> Iterator[Case]:
    for group in arithmetic, logic, activations, functions, normalizations, reductions:
        yield from group()
    yield from conversions()
    yield from resizes()


def arithmetic() -> Iterator[Case]:
    activations = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1", "NONE"]
    for op in "ADD", "SUB", "MUL", "DIV":
        for i, ((a, b), activation) in enumerate(zip(SHAPE_PAIRS, activations, strict=True)):
            second, table = const if i % 2 else feed, fused(op, activation)
            yield Case(op, [feed(a), second(b, span=(0.5, 2))], out(), table)
            for dtype in CODES if op != "DIV" else []:
                x, y = grid(dtype, -1.3 - i, 2.1), grid(dtype, -0.7, 0.31 * 3**i)
                z = grid(dtype, -2.2 - i, 1.7 * 2**i)
                yield Case(op, [feed(a, *x), second(b, *y)], out(*z), table)
        for dtype in "int32", "int64" if op != "DIV" else "int32":
            pair = [feed([2, 5], dtype), feed([5], dtype, span=(-9, -1))]
            yield Case(op, pair, out(dtype), fused(op))
        yield Case(op, [feed([2, 1, 2, 1, 3]), feed([2, 1, 2, 3], span=(1, 2))], out(), fused(op))
    for dtype in "int8", "uint8":
        x, y = grid(dtype, -4, 4), grid(dtype, 0, 2)
        pair = [feed([60], *x, span=(20, 100)), feed([60], *y, span=(40, 127))]
        yield Case("DIV", pair, out(*grid(dtype, -7, 3)), fused("DIV"))
    for op, form in product(["MUL", "MAXIMUM"], [("float32",), grid("int8", -2, 2)]):
        pair = [feed([2, 1, 2, 1, 2, 1, 2], *form), feed([2, 1, 2, 1, 2, 2], *form)]
        yield Case(op, pair, out(*form), label="deep")
    for op in "ADD", "SUB":
        pair = [feed([40], "int16", 2**-12), feed([40], "int16", 2**-10)]
        yield Case(op, pair, out("int16", 2**-10), options(op.title()), label="pot")
    masks = floats(0, -INF, -3.4e38, 0, INF)
    yield Case("ADD", [feed([2, 5]), masks], out(), fused("ADD"), oracle="xnnpack", micro=False)
    yield Case("ADD", [feed([0, 3]), feed([3])], out(), fused("ADD"), micro=False, label="empty")
    pair = [feed([2, 3], "complex64"), feed([3], "complex64")]
    yield Case("MUL", pair, out("complex64"), fused("MUL"))

    for i, (a, b) in enumerate(SHAPE_PAIRS[::2]):
        for op in "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM":
            yield Case(op, [feed(a), feed(b)], out())
        for op in "FLOOR_DIV", "FLOOR_MOD":
            yield Case(op, [feed(a, span=(-9, 9)), feed(b)], out())
        yield Case("POW", [feed(a, span=(0.1, 3)), feed(b)], out())
        for dtype, oracle in ("int8", "reference"), ("int16", "micro"):
            pair = [feed(a, *grid(dtype, -1, 2 + i)), feed(b, *grid(dtype, -3, 1))]
            result = out(*grid(dtype, 0, 20), shape=np.broadcast_shapes(a, b))
            yield Case("SQUARED_DIFFERENCE", pair, result, oracle=oracle)
    for op, dtype in product(["MAXIMUM", "MINIMUM"], CODES):
        x = grid(dtype, -1, 2)
        yield Case(op, [feed([3, 7], *x), feed([7], *x)], out(*x))
    for op in "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD":
        yield Case(op, [feed([3, 4], "int32"), literal([7, -7, 2, -1])], out("int32"))
    for exponent in 2.0, 3.0:
        yield Case("POW", [feed([19]), literal(exponent, "float32")], out())
    yield Case("POW", [feed([4], "int32", span=(-5, 5)), literal([0, 1, 2, 7])], out("int32"))
    yield Case("ATAN2", [feed([19]), feed([19])], out())
    for dtype in "float32", "int32":
        yield Case("ADD_N", [feed([3, 5], dtype)] * 3, out(dtype))
    terms = [feed([3, 9], "int8", 0.02)] * 3
    yield Case("ADD_N", terms, out("int8", 0.047, 5), oracle="micro")
    for op, dtype in product(["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"], ["float32", "int32"]):
        yield Case(f"STABLEHLO_{op}", [feed([2, 5], dtype)] * 2, out(dtype))


def logic() -> Iterator[Case]:
    for op in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
        special = floats(0, 1, -INF, float("nan"))
        yield Case(op, [replace(special, shape=[4, 1]), special], out("bool"), label="special")
        yield Case(op, [feed([3, 7]), feed([7])], out("bool"))
        for dtype in "int32", "int64":
            yield Case(op, [feed([9], dtype, span=(0, 2)), literal(1, dtype)], out("bool"))
        for dtype, scale in ("int8", 0.0005), ("int8", 0.02), ("uint8", 0.3):
            x, y = feed([9, 1], dtype, scale, 3, span=(0, 12)), feed([7], dtype, 2 * scale, 1)
            yield Case(op, [x, replace(y, span=(0, 6))], out("bool"))
        x = feed([19], "int16", 0.01, span=(-2, 2))
        yield Case(op, [x, x], out("bool"), micro=False)
    for op in "LOGICAL_AND", "LOGICAL_OR", "EQUAL":
        yield Case(op, [feed([3, 1, 5], "bool"), feed([2, 5], "bool")], out("bool"))
    yield Case("LOGICAL_NOT", [feed([9], "bool")], out("bool"))
    for dtype in "int8", "uint16", "int32", "uint32":
        yield Case("BITWISE_XOR", [feed([2, 5], dtype), feed([5], dtype)], out(dtype))
        distances = literal([0, 1, 3, 7, 40], dtype)
        yield Case("RIGHT_SHIFT", [feed([2, 5], dtype), distances], out(dtype))
    for op in "STABLEHLO_AND", "STABLEHLO_SHIFT_LEFT":
        pair = [feed([9], "int32"), feed([9], "int32", span=(0, 15))]
        yield Case(op, pair, out("int32"), oracle="builtin")
    for form in [("float32",), ("int64",), ("bool",), grid("int8", -1, 2), grid("int16", -1, 2)]:
        for mask in [3, 3], [3]:
            yield Case("SELECT", [feed(mask, "bool"), *[feed([3, 3], *form)] * 2], out(*form))
        operands = [feed([2, 1, 5], "bool"), feed([3, 1], *form), const([5], *form)]
        yield Case("SELECT_V2", operands, out(*form))


def activations() -> Iterator[Case]:
    extremes = floats(0, 1e-6, -1e-4, 0.3, -0.9, 5, -7, 20, -30, 95, -110)
    tables = {
        "LEAKY_RELU": [options("LeakyRelu", alpha=alpha) for alpha in (0.2, 1.7)],
        "GELU": [options("Gelu", approximate=approximate) for approximate in (False, True)],
    }
    free = {
        "RELU": CODES,
        "RELU6": CODES,
        "RELU_N1_TO_1": CODES[:2],
        "RELU_0_TO_1": CODES[:2],
        "LEAKY_RELU": CODES,
        "ELU": ["int8"],
        "GELU": CODES,
        "HARD_SWISH": CODES[:2],
        "LOGISTIC": [],
        "TANH": [],
    }
    for op, dtypes in free.items():
        oracle = "builtin" if op == "ELU" else "reference"
        for table in tables.get(op, [None]):
            yield Case(op, [feed([2, 19], span=(-7, 7))], out(), table, oracle=oracle)
            yield Case(op, [extremes], out(), table, oracle=oracle, label="extremes")
            for dtype, top in product(dtypes, [0.8, 7.3, 41]):
                x, y = (
                    sweep(*grid(dtype, -0.7 * top, top)),
                    out(*grid(dtype, -0.2 * top, 0.9 * top)),
                )
                yield Case(op, [x], y, table, oracle=oracle, micro=op != "RELU6")
    for dtype in "int8", "int16":
        same = grid(dtype, -3, 8)
        yield Case("RELU6", [sweep(*same)], out(*same), label="same")
    for op, outputs in ("LOGISTIC", PROBABILITY), ("TANH", SIGNED_UNIT):
        yield Case(op, [floats(INF, -INF, -3.4e38)], out(), label="infinite")
        for dtype, top in product(CODES, [0.6, 3.1, 8, 16, 55]):
            yield Case(op, [sweep(*grid(dtype, -top, 0.8 * top))], out(dtype, *outputs[dtype]))
    for slopes in [5], [3, 1, 5], [2, 3, 2, 5]:
        yield Case("PRELU", [feed([2, 3, 2, 5]), const(slopes)], out())
        for dtype in CODES:
            alpha = const(slopes, *grid("uint8" if dtype == "uint8" else "int8", -0.4, 1.1))
            x = feed([2, 3, 2, 5], *grid(dtype, -3, 2))
            yield Case("PRELU", [x, alpha], out(*grid(dtype, -2.5, 2.1)))


def functions() -> Iterator[Case]:
    halves = floats(0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.2, -3.7, 1e9)
    for op in "ABS", "NEG", "SIGN", "SQUARE", "EXP", "SIN", "COS", "FLOOR", "CEIL", "ROUND":
        oracle = "builtin" if op in ("CEIL", "ROUND") else "reference"
        yield Case(op, [feed([2, 11], span=(-4, 4))], out(), oracle=oracle)
        yield Case(op, [halves], out(), oracle=oracle, label="extremes")
    yield Case("EXP", [floats(-INF, -3.4e38, -100, 0, 88.5, 89, INF)], out(), label="infinite")
    for op in "LOG", "SQRT", "RSQRT":
        yield Case(op, [feed([2, 11], span=(0.01, 9))], out())
        yield Case(op, [floats(0, 1e-30, 1e30, INF)], out(), label="extremes")
    for op in "ABS", "NEG", "SIGN":
        yield Case(op, [feed([9], "int32")], out("int32"))
    for dtype, top in product(["int8", "int16"], [0.9, 4.2, 11]):
        signed, positive = sweep(*grid(dtype, -top, top / 2)), sweep(*grid(dtype, 0, top))
        if dtype == "int16":
            positive = replace(positive, data=np.abs(positive.data).clip(max=32767))
        yield Case("ABS", [signed], out(*grid(dtype, 0, 0.9 * top)))
        yield Case("EXP", [signed], out(*grid(dtype, 0, 2 ** (top / 2))))
        yield Case("LOG", [positive], out(*grid(dtype, -5, 2.5)))
        yield Case("SQRT", [positive], out(*grid(dtype, 0, top**0.5)))
        yield Case("RSQRT", [positive], out(*grid(dtype, 0, 9 / top**0.5)))
    x = feed([19], "int8", 0.1, span=(-127, 127))
    yield Case("NEG", [x], out("int8", 0.1))


def normalizations() -> Iterator[Case]:
    logs = {"int8": (1 / 16, 127), "uint8": (1 / 16, 255)}
    for shape, beta, top in ([7, 2], 1, 3), ([2, 2, 10], 0.6, 9), ([2, 37], 1, 40), ([150], 2, 0.7):
        table, norm = options("Softmax", beta=beta), options("L2Norm")
        yield Case("SOFTMAX", [feed(shape, span=(-top, top))], out(), table)
        yield Case("LOG_SOFTMAX", [feed(shape, span=(-top, top))], out())
        yield Case("L2_NORMALIZATION", [feed(shape)], out(), norm)
        for dtype in CODES:
            x = feed(shape, *grid(dtype, -top, 0.8 * top))
            yield Case("SOFTMAX", [x], out(dtype, *PROBABILITY[dtype]), table)
            if dtype == "int8":
                yield Case("SOFTMAX", [x], out("int16", 2**-16, -32768), table, label="wide")
            if dtype != "int16":
                yield Case("LOG_SOFTMAX", [x], out(dtype, *logs[dtype]))
                yield Case("L2_NORMALIZATION", [x], out(dtype, *SIGNED_UNIT[dtype]), norm)
    table, masked = options("Softmax", beta=1), floats(1, -INF, 2, -3.4e38, -1e9, 0)
    yield Case("SOFTMAX", [masked], out(), table, label="infinite")
    yield Case("SOFTMAX", [floats(-3.4e38, -3.4e38)], out(), table, label="infinite")
    yield Case("LOG_SOFTMAX", [masked], out(), label="infinite")
    flat, result = feed([600], "int8", 0.001, span=(0, 1)), out("int16", 2**-16, -32768)
    yield Case("SOFTMAX", [flat], result, table, oracle="builtin", micro=False, steps=1)
    flat = replace(flat, shape=[1100], data=np.zeros(1100))
    result = out("int8", *PROBABILITY["int8"])
    yield Case("SOFTMAX", [flat], result, table, oracle="builtin", micro=False)
    yield Case("L2_NORMALIZATION", [floats(0, 0, 0)], out(), options("L2Norm"), label="extremes")
    for radius in 0, 2, 20:
        table = options("LocalResponseNormalization", radius=radius, bias=2, alpha=0.3, beta=0.75)
        x = feed([1, 2, 2, 7])
        yield Case("LOCAL_RESPONSE_NORMALIZATION", [x], out(), table, oracle="builtin")


def reductions() -> Iterator[Case]:
    layouts = [
        ([1, 3, 5, 6], [1, 2], True),
        ([3, 35], [-1], False),
        ([2, 3, 2, 3], [0, 2, 2], False),
        ([2, 3, 4], [0, 1, 2], False),
    ]
    for shape, axes, keep_dims in layouts:
        table, axis = options("Reducer", keep_dims=keep_dims), literal(axes)
        for op in "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN":
            yield Case(op, [feed(shape), axis], out(), table)
        for dtype in CODES:
            x = grid(dtype, -1.1, 2.3)
            operands = [feed(shape, *x), axis]
            yield Case("MEAN", operands, out(*grid(dtype, -0.6, 1.3)), table)
            yield Case("MEAN", operands, out(*x), table, label="same")
            for op in "REDUCE_MAX", "REDUCE_MIN":
                yield Case(op, operands, out(*x), table)
            kept = [1 if i in np.mod(axes, len(shape)) else n for i, n in enumerate(shape)]
            result = kept if keep_dims else [n for n in kept if n > 1]
            total = out(*grid(dtype, -9, 31), shape=result)
            oracle = "reference" if dtype == "uint8" else "micro"
            yield Case("SUM", operands, total, table, oracle=oracle)
        yield Case("REDUCE_PROD", [feed(shape, span=(0.7, 1.3)), axis], out(), table)
    table = options("Reducer")
    for op in "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD":
        for dtype in "int32", "int64":
            yield Case(op, [feed([4, 3], dtype), literal(1)], out(dtype), table)
        nothing = literal(np.zeros(0))
        yield Case(op, [feed([2, 3]), nothing], out(), table, micro=False, label="no-axes")
    for op in "SUM", "REDUCE_PROD":
        yield Case(op, [feed([2, 0]), literal(1)], out(), table, micro=False, label="empty")
    masked = feed([2, 2], data=[-INF, -INF, 1, INF])
    for op in "REDUCE_MAX", "REDUCE_MIN":
        yield Case(op, [masked, literal(1)], out(), table, label="infinite")
    for dtype, axes in product(["int8", "int16"], [[1], [0, 2]]):
        operands = [feed([2, 3, 2], *grid(dtype, -1.5, 2)), literal(axes)]
        yield Case("REDUCE_PROD", operands, out(*grid(dtype, -3, 3)), table)
    for op in "REDUCE_ANY", "REDUCE_ALL":
        yield Case(op, [feed([9, 2], "bool"), literal([1])], out("bool"), table)
    forms = [("float32",), ("int32",), ("bool",), grid("int8", -1, 2), grid("uint8", -1, 2)]
    for op, form in product(["ARG_MAX", "ARG_MIN"], forms):
        for axis, index in (1, "int64"), (-1, "int32"):
            table = options(op.title().replace("_", ""), output_type=index.upper())
            yield Case(
                op, [feed([2, 4, 5], *form, span=(0, 1)), literal([axis])], out(index), table
            )
    for exclusive, reverse in product([False, True], repeat=2):
        table = options("Cumsum", exclusive=exclusive, reverse=reverse)
        for dtype, axis in ("float32", 1), ("int32", -1), ("int64", 0):
            yield Case("CUMSUM", [feed([2, 4, 3], dtype), literal(axis)], out(dtype), table)
        operands = [feed([3, 9], "int8", 0.02), literal(1)]
        yield Case("CUMSUM", operands, out("int8", 0.053, -7), table, oracle="micro")


def conversions() -> Iterator[Case]:
    ties = floats(*np.arange(-9, 10) * 0.125, 1000, -1000)
    channels = {"scale": [0.01, 0.02, 0.05], "zero": [0, 1, -1], "axis": 1}
    for dtype in CODES:
        x = grid(dtype, -1.3, 1.9)
        yield Case("QUANTIZE", [feed([3, 23])], out(*x))
        yield Case("QUANTIZE", [ties], out(dtype, 0.25), label="ties")
        yield Case("DEQUANTIZE", [feed([3, 9], *x)], out())
    pairs = [(a, b) for a, b in product(CODES, CODES) if (a, b) != ("int16", "uint8")]
    for (source, target), top in product(pairs, [0.7, 1.9, 5]):
        yield Case("QUANTIZE", [sweep(*grid(source, -1.3, 1.9))], out(*grid(target, -1.3, top)))
    yield Case("QUANTIZE", [feed([19], "int16", 0.01)], out("int32", 0.0003))
    for target in "int8", "int16":
        yield Case("QUANTIZE", [feed([19], "int32", 0.002)], out(*grid(target, -1.5, 2)))
    yield Case("QUANTIZE", [feed([2, 3, 4])], out("int8", **channels), micro=False)
    for dtype in "int8", "int4", "int2":
        yield Case("DEQUANTIZE", [const([3, 5], dtype, 0.1, 1)], out(), label=dtype)
        weights = const([3, 3, 3], dtype, **channels)
        yield Case("DEQUANTIZE", [weights], out(), micro=False, label=dtype)
    yield Case("DEQUANTIZE", [feed([2, 3, 2], "int8", **channels)], out(), micro=False)
    for operand in const, feed:
        yield Case("DEQUANTIZE", [operand([9], "float16")], out(), label="half")
    for low, high, bits in (-1, 1.5, 8), (0.2, 1.7, 4), (-1.9, 0.3, 16):
        table = options("FakeQuant", min=low, max=high, num_bits=bits)
        yield Case("FAKE_QUANT", [feed([23])], out(), table)
    for other in (
        "bool",
        "uint8",
        "int8",
        "int16",
        "uint16",
        "uint32",
        "int64",
        "float16",
        "float64",
    ):
        for common in "float32", "int32":
            yield Case("CAST", [feed([6], other)], out(common))
            yield Case("CAST", [feed([6], common, span=(0, 100))], out(other))
    for source, target in ("float32", "int32"), ("int32", "uint8"), ("complex64", "float32"):
        yield Case("CAST", [feed([9], source)], out(target))
    yield Case("CAST", [feed([5])], out("complex64"))


def resizes() -> Iterator[Case]:
    forms = [("float32",), *(grid(dtype, -1, 2) for dtype in CODES)]
    sizes = [([1, 2, 3, 2], [4, 6]), ([2, 3, 4, 1], [5, 3]), ([1, 5, 1, 3], [1, 2])]
    alignments = [(False, False), (True, False), (False, True)]
    for kind, form in product(["Bilinear", "NearestNeighbor"], forms):
        op = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        for (shape, size), (corners, centers) in product(sizes, alignments):
            table = options(f"Resize{kind}", align_corners=corners, half_pixel_centers=centers)
            yield Case(op, [feed(shape, *form), literal(size)], out(*form), table)
