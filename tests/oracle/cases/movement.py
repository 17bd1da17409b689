"""Operators that move elements without doing arithmetic on them."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from .. import Case, Tensor, feed, literal, options, out

Form = tuple[Any, ...]
FORMS: list[Form] = [("float32",), ("int8", 0.05, -7), ("int16", 0.001, 0)]
FLOAT, INT8, INT16 = FORMS


def cases() -> Iterator[Case]:
    for group, form in product([shapes, joins, slices, pads, rearrangements, gathers], FORMS):
        yield from group(form)
    yield from generators()


def moving(form: Form, op: str, shape: list[int], *operands: Any, **fields: Any) -> Case:
    """One input, followed by constants that are given as lists."""
    rest = [x if isinstance(x, Tensor) else literal(x) for x in operands]
    return Case(op, [feed(shape, *form), *rest], out(*form), **fields)


def shapes(form: Form) -> Iterator[Case]:
    case = partial(moving, form)
    yield case("RESHAPE", [2, 3, 4], [4, -1])
    yield case("RESHAPE", [2, 3, 4], options=options("Reshape", new_shape=[-1, 2, 2]))
    yield case("SQUEEZE", [1, 3, 1, 2], options=options("Squeeze"))
    yield case("SQUEEZE", [1, 3, 1, 2], options=options("Squeeze", squeeze_dims=[-2]))
    yield case("EXPAND_DIMS", [3, 2], -1)
    yield Case("SHAPE", [feed([2, 1, 3], *form)], out("int32"), options("Shape", out_type="INT32"))
    yield Case("RANK", [feed([2, 1, 3], *form)], out("int32"))


def joins(form: Form) -> Iterator[Case]:
    for axis in 0, 1, -1:
        parts = [feed(np.insert([2, 3], axis % 3, n).tolist(), *form) for n in (1, 4, 2)]
        yield Case("CONCATENATION", parts, out(*form), options("Concatenation", axis=axis))
        table = options("Pack", axis=axis, values_count=3)
        yield Case("PACK", [feed([2, 5], *form) for _ in range(3)], out(*form), table)
        cube, results = feed([3, 3, 3], *form), [out(*form) for _ in range(3)]
        yield Case("UNPACK", [cube], results, options("Unpack", axis=axis, num=3))
        yield Case("SPLIT", [literal(axis), cube], results, options("Split", num_splits=3))
        operands = [feed([5, 5, 5], *form), literal([1, -1, 2]), literal(axis)]
        yield Case("SPLIT_V", operands, results, options("SplitV", num_splits=3))


def slices(form: Form) -> Iterator[Case]:
    case = partial(moving, form)
    for shape, begin, size, result in [
        ([3, 4, 5], [1, 0, 2], [2, -1, 2], [2, 4, 2]),
        ([2, 2, 3, 2, 3], [0, 1, 1, 0, 1], [2, 1, 2, 2, -1], [2, 1, 2, 2, 2]),
    ]:
        operands = [feed(shape, *form), literal(begin), literal(size)]
        yield Case("SLICE", operands, out(*form, shape=result))
    for begin, end, step, masks in [
        ([0, 1, -4], [3, 9, -1], [2, 1, 2], {}),
        ([-1, 3, 0], [0, -9, 0], [-1, -2, -1], {"begin_mask": 4, "end_mask": 5}),
        ([1, -1, 0], [2, 0, 5], [1, 1, 3], {"shrink_axis_mask": 3}),
        ([0, 0, 1], [0, 0, 4], [1, 1, 2], {"ellipsis_mask": 1, "new_axis_mask": 2}),
        ([1, 1, 1], [2, 2, 3], [1, 1, 1], {"offset": True}),
    ]:
        table = options("StridedSlice", **masks)
        plain = not masks.keys() & {"ellipsis_mask", "offset"}
        yield case("STRIDED_SLICE", [3, 4, 5], begin, end, step, options=table, micro=plain)
    for start in [0, 1, 2], [-1, 9, 1]:
        yield case("DYNAMIC_UPDATE_SLICE", [2, 4, 5], feed([1, 2, 3], *form), start)


def pads(form: Form) -> Iterator[Case]:
    case, margins = partial(moving, form), [[0, 0], [1, 2], [2, 0], [0, 1]]
    yield case("PAD", [2, 3, 4, 3], margins)
    yield case("PAD", [2, 1, 2, 3, 2], [[1, 0], *margins])
    yield case("PADV2", [2, 3, 4, 3], margins, literal([5], *form))
    for mode in "REFLECT", "SYMMETRIC":
        yield case("MIRROR_PAD", [2, 3, 4, 3], margins, options=options("MirrorPad", mode=mode))
    if form is FLOAT:
        yield case("DILATE", [3, 4], [2, 3], literal(0.5, *form))
        for low, high, gaps in ([1, 0], [2, 1], [0, 2]), ([-1, -3], [1, -2], [1, 2]):
            margin = {"edge_padding_low": low, "edge_padding_high": high, "interior_padding": gaps}
            table = options("StablehloPad", **margin)
            yield case("STABLEHLO_PAD", [3, 4], literal(0.5, *form), options=table)


def rearrangements(form: Form) -> Iterator[Case]:
    case = partial(moving, form)
    yield case("TRANSPOSE", [17, 35], [1, 0])
    for order in [0, 3, 1, 2], [0, 2, 3, 1], [0, 2, 1, 3]:
        yield case("TRANSPOSE", [2, 3, 4, 5], order)
    yield case("TRANSPOSE", [2, 3, 1, 2, 3], [4, 2, 0, 3, 1])
    yield case("BROADCAST_TO", [3, 1], [2, 3, 4], version=2)
    yield case("TILE", [2, 1, 3], [2, 3, 2])
    yield case("REVERSE_V2", [2, 3, 4], [1])
    yield case("REVERSE_V2", [2, 3, 4], [1, 2])
    # TFLite Micro pads with the code 0, whatever the zero point.
    yield case("SPACE_TO_BATCH_ND", [2, 3, 5, 2], [2, 3], [[1, 0], [0, 1]], micro=form is FLOAT)
    yield case("SPACE_TO_BATCH_ND", [1, 8, 3], [4], [[0, 0]])
    yield case("BATCH_TO_SPACE_ND", [12, 2, 2, 2], [2, 3], [[1, 0], [0, 1]])
    yield case("BATCH_TO_SPACE_ND", [4, 3, 3], [4], [[2, 3]])
    if form is not INT16:
        yield case("SPACE_TO_DEPTH", [2, 4, 2, 3], options=options("SpaceToDepth", block_size=2))
        yield case("DEPTH_TO_SPACE", [2, 2, 3, 8], options=options("DepthToSpace", block_size=2))
    for along, batch in [] if form is INT8 else [(1, 0), (0, 1)]:
        table = options("ReverseSequence", seq_dim=along, batch_dim=batch)
        yield case("REVERSE_SEQUENCE", [4, 4, 2], [3, 0, 4, 2], options=table)


def gathers(form: Form) -> Iterator[Case]:
    case = partial(moving, form)
    for axis, batched, shape in (0, 0, [5]), (1, 0, []), (-1, 0, [2, 2]), (2, 1, [3, 2]):
        table = options("Gather", axis=axis, batch_dims=batched)
        yield case("GATHER", [3, 4, 5], feed(shape, "int32", span=(0, 2)), options=table)
    yield case("GATHER", [3, 4], feed([5], "int64", span=(0, 2)), options=options("Gather"))
    for shape in [4, 1], [2, 2, 2], [3]:
        yield case("GATHER_ND", [3, 4, 5], feed(shape, "int32", span=(0, 2)))


def generators() -> Iterator[Case]:
    for form in FORMS:
        yield Case("FILL", [literal([2, 3]), feed([], *form)], out(*form))
    for form, axis in product([FLOAT, INT8], [0, -1]):
        operands = [
            feed([2, 3], "int32", span=(-1, 4)),
            literal(4),
            feed([], *form),
            feed([], *form),
        ]
        yield Case("ONE_HOT", operands, out(*form), options("OneHot", axis=axis))
    for dtype, numbers in ("int32", [9, -2, -3]), ("int64", [0, 4, 1]), ("float32", [0.1, 2, 0.3]):
        yield Case("RANGE", [feed([], dtype, data=x) for x in numbers], out(dtype))
    yield Case("ZEROS_LIKE", [feed([2, 3])], out())
    pair = [feed([3], "int32", data=[2, 1, 4]), literal([3, 1])]
    yield Case("BROADCAST_ARGS", pair, out("int32"))
    for source, target in ("float32", "uint8"), ("int16", "int32"), ("float32", "int32"):
        yield Case("BITCAST", [feed([3, 2], source)], out(target))
