"""Scattering, searching, sparse constants, detection, Fourier transforms and random numbers."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from .. import Case, Graph, Op, const, feed, literal, options, out
from .movement import FLOAT, FORMS, INT8


def cases() -> Iterator[Case]:
    for group in scatters, windows, searches, sparse, suppressions, detectors, spectra, draws:
        yield from group()


def scatters() -> Iterator[Case]:
    for form, (indices, updates) in product([FLOAT, ("int8", 0.1, 0)], [(1, [4]), (2, [])]):
        places = feed([5, indices], "int32", span=(0, 2))
        operands = [places, feed([5, *updates], *form, span=(-20, 20)), literal([3, 4])]
        yield Case("SCATTER_ND", operands, out(*form))
    for form in FORMS:
        yield Case("MATRIX_DIAG", [feed([2, 3], *form[:2])], out(*form[:2]))
        for shape in [2, 3, 4], [2, 4, 3]:
            yield Case("MATRIX_SET_DIAG", [feed(shape, *form), feed([2, 3], *form)], out(*form))
    layouts = [([[0, 1], [2, 3]], [3, 4], [2]), ([1, 4, 5], [7], []), (2, [4], [])]
    for form, (places, shape, values) in product([FLOAT, INT8], layouts):
        operands = [literal(places), literal(shape), feed(values, *form), feed([], *form)]
        yield Case("SPARSE_TO_DENSE", operands, out(*form), options("SparseToDense"))
    for dtype in "float32", "int32":
        data = feed([5, 3], dtype, span=(-9, 9))
        yield Case("SEGMENT_SUM", [data, literal([0, 0, 1, 2, 2])], out(dtype), oracle="builtin")
        for name in "SUM", "PROD", "MAX", "MIN":
            operands = [data, literal([2, -1, 0, 2, 0]), literal(4)]
            yield Case(f"UNSORTED_SEGMENT_{name}", operands, out(dtype))


def windows() -> Iterator[Case]:
    def squares(table: np.ndarray, starts: np.ndarray) -> list[Any]:
        return [[table[min(i, 2), min(j, 2) :][:2, :2] for j, i in starts]]

    # LiteRT fails on starts out of range, and on indices or offsets in an unusual place.
    for offsets, collapsed, starts, vector_axis, sizes, shape, oracle in [
        ([1, 2], [0], [0], 1, [1, 4, 5], [6, 1], "reference"),
        ([2], [0, 1], [1, 0], 2, [1, 1, 3], [2, 3, 2], "reference"),
        ([1, 2], [0], [1, 0], 1, [1, 2, 2], [6, 2], squares),
        ([0, 2], [1], [1], 1, [3, 1, 5], [4], lambda x, i: [x[:, i]]),
        ([1], [0, 2], [2, 0], 0, [1, 3, 1], [2, 5], lambda x, i: [x[i[1], :3, i[0]]]),
    ]:
        table = options(
            "StablehloGather",
            offset_dims=offsets,
            collapsed_slice_dims=collapsed,
            start_index_map=starts,
            index_vector_dim=vector_axis,
            slice_sizes=sizes,
        )
        operands = [feed([3, 4, 5]), feed(shape, "int32", span=(0, 4 if oracle is squares else 2))]
        yield Case("STABLEHLO_GATHER", operands, out(), table, oracle=oracle)
    layouts = [([1, 2], [0], [0], [4, 1], [4, 4, 5]), ([0, 2], [0], [1, 0], [5, 2], [2, 5, 3])]
    for name, layout in product(["", "ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"], layouts):
        within, inserted, starts, indices, updates = layout
        a, b, result = (out(shape=[]) for _ in range(3))
        ops = [Op(f"STABLEHLO_{name}", [a, b], result)] if name else []
        table = options(
            "StablehloScatter",
            update_window_dims=within,
            inserted_window_dims=inserted,
            scatter_dims_to_operand_dims=starts,
            index_vector_dim=1,
            update_computation_subgraph_index=1,
        )
        places = feed(indices, "int32", span=(0, 3))
        body = Graph([a, b], ops, [result if name else b])
        operands = [feed([3, 4, 5]), places, feed(updates)]
        yield Case("STABLEHLO_SCATTER", operands, out(), table, callees=[body], label=name)
    for name in "ADD", "MUL", "MINIMUM", "MAXIMUM":
        table = options("ReduceWindow", reduce_function=getattr(schema.ReduceWindowFunction, name))
        window = [literal(numbers, "int64") for numbers in ([2, 3], [2, 1], [1, 2])]
        yield Case("REDUCE_WINDOW", [feed([5, 7]), literal(0.5, "float32"), *window], out(), table)


def searches() -> Iterator[Case]:
    for form in [*FORMS, ("int32",)]:
        tied = feed([2, 3, 9], *form, span=(-3, 3))
        for count in 1, 4, 9:
            yield Case("TOPK_V2", [tied, literal(count)], [out(*form), out("int32")])
        repeats = feed([8], *form, data=[3, -1, 3, 0, 7, -1, -1, 2])
        yield Case("UNIQUE", [repeats], [out(*form), out("int32")], options("Unique"))
    yield Case("WHERE", [feed([3, 4, 2], "bool")], out("int64"))
    yield Case("WHERE", [feed([5], data=[0, -0.0, 1e-9, -2, 0])], out("int64"))
    table = options("Bucketize", boundaries=[-1, 0, 0.5])
    for dtype in "float32", "int32":
        yield Case("BUCKETIZE", [feed([4, 5], dtype, span=(-2, 2))], out("int32"), table)


def make_sparse(values: np.ndarray, block: int) -> Callable[[Any], None]:
    """Stores the constant matrix as rows of those blocks of `1 x block` that are not zero."""

    def level(size: int, *vectors: Any) -> Any:
        result = schema.DimensionMetadataT()
        result.denseSize = size
        if vectors:
            result.format = schema.DimensionType.SPARSE_CSR
            result.arraySegmentsType = result.arrayIndicesType = (
                schema.SparseIndexVector.Int32Vector
            )
            result.arraySegments, result.arrayIndices = schema.Int32VectorT(), schema.Int32VectorT()
            result.arraySegments.values, result.arrayIndices.values = (v.tolist() for v in vectors)
        return result

    def edit(model: Any) -> None:
        tensor = next(t for t in model.subgraphs[0].tensors if t.buffer)
        blocks = values.reshape(len(values), -1, block)
        kept = blocks.any(axis=2)
        starts = np.concatenate([[0], kept.sum(axis=1).cumsum()])
        levels = [level(len(values)), level(0, starts, kept.nonzero()[1])]
        tensor.sparsity = sparsity = schema.SparsityParametersT()
        sparsity.dimMetadata = levels + [level(block)] * (block > 1)
        sparsity.traversalOrder = list(range(len(sparsity.dimMetadata)))
        sparsity.blockMap = [1] if block > 1 else None
        model.buffers[tensor.buffer].data = np.frombuffer(blocks[kept].tobytes(), np.uint8)

    return edit


def sparse() -> Iterator[Case]:
    random = np.random.RandomState(0)
    matrix = random.randint(-9, 9, (5, 12)) * random.randint(0, 2, (5, 3)).repeat(4, axis=1)
    for block in 1, 4:
        for form in FLOAT, ("float16",), ("int8", 0.1, 0):
            edit = make_sparse(matrix.astype(form[0]), block)
            yield Case("DENSIFY", [literal(matrix, *form)], out(*form), edit=edit, oracle="builtin")
        operands = [feed([2, 12]), literal(matrix, "float32"), const([5])]
        edit, table = make_sparse(matrix.astype("float32"), block), options("FullyConnected")
        yield Case("FULLY_CONNECTED", operands, out(), table, version=8, edit=edit, micro=False)


def suppressions() -> Iterator[Case]:
    for most, sigma in product([4, 30], [None, 0.0, 0.3]):
        limits = [literal(x, "float32") for x in (0.3, 0.2, sigma) if x is not None]
        operands = [feed([24, 4], span=(0, 1)), feed([24], span=(0, 1)), literal(most), *limits]
        if sigma is None:
            yield Case("NON_MAX_SUPPRESSION_V4", operands, [out("int32"), out("int32")])
        else:
            yield Case("NON_MAX_SUPPRESSION_V5", operands, [out("int32"), out(), out("int32")])


def detectors() -> Iterator[Case]:
    for regular, per_detection, codes in product([False, True], [1, 2], [False, True]):
        if regular and per_detection > 1:
            continue
        settings = {
            "max_detections": 5,
            "max_classes_per_detection": per_detection,
            "detections_per_class": 3,
            "use_regular_nms": regular,
            "nms_score_threshold": 0.1,
            "nms_iou_threshold": 0.4,
            "num_classes": 3,
        }
        scales = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
        operands = [
            feed([1, 30, 4], "uint8", 0.02, 128) if codes else feed([1, 30, 4]),
            feed([1, 30, 4], "uint8", 1 / 256) if codes else feed([1, 30, 4], span=(0, 1)),
            const([30, 4], "uint8", 1 / 256) if codes else const([30, 4], span=(0.2, 0.8)),
        ]
        table, outputs = bytes(flexbuffers.Dumps(settings | scales)), [out() for _ in range(4)]
        # TFLite Micro spreads the classes of one detection differently.
        micro = per_detection == 1
        yield Case("TFLite_Detection_PostProcess", operands, outputs, table, micro=micro)


def spectra() -> Iterator[Case]:
    for shape, lengths in ([3, 1, 50], [1, 64]), ([2, 5, 9], [4, 8]), ([3, 3], [8, 2]):
        yield Case("RFFT2D", [feed(shape), literal(lengths)], out("complex64"))
    for op in "REAL", "IMAG", "COMPLEX_ABS":
        yield Case(op, [feed([2, 7], "complex64")], out())


def draws() -> Iterator[Case]:
    seeds = options("Random", seed=2**40 + 7, seed2=-3)
    for op in "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL":
        yield Case(op, [feed([2], "int32", data=[3, 7])], out(), seeds)
    for dtype in "int32", "int64":
        yield Case("MULTINOMIAL", [feed([3, 6]), literal(9)], out(dtype), seeds)
    for name, dtype in product(["DEFAULT", "PHILOX", "THREEFRY"], ["uint32", "uint64"]):
        table = options("StablehloRngBitGenerator", algorithm=getattr(schema.RngAlgorithm, name))
        state = feed([2], "uint64", data=[2**50 + 11, 2**32 - 2])
        outputs = [out("uint64", shape=[2]), out(dtype, shape=[3, 3])]
        yield Case("STABLEHLO_RNG_BIT_GENERATOR", [state], outputs, table, label=name)
