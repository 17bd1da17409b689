"""LSTM, RNN and SVDF, in float, hybrid and integer forms."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from .. import Case, Tensor, const, feed, options, out, state

BATCH, STEPS, INPUTS, CELLS, PROJECTED, EXTRA = 2, 5, 6, 7, 4, 3
VARIANTS = ["", "coupled", "peephole", "projection", "norm", "coupled-peephole-projection-norm"]
# Hybrid kernels round each input vector, and one flipped code moves a result this far.
HYBRID_TOLERANCE = 0.03
Operands = list[Tensor | None]


def cases() -> Iterator[Case]:
    for group in float_lstms, integer_lstms, bidirectional_lstms, rnns, svdfs:
        yield from group()


def weights(shape: list[int], form: str) -> Tensor:
    return const(shape, span=(-0.6, 0.6)) if form == "float" else const(shape, "int8", 0.005)


def judged(form: str) -> dict[str, Any]:
    """How a case with float data is compared."""
    exact = form == "float"
    return {"runs": 2, "micro": exact, "tolerance": 1e-4 if exact else HYBRID_TOLERANCE}


def sequence(width: int, time_major: bool) -> list[int]:
    return [STEPS, BATCH, width] if time_major else [BATCH, STEPS, width]


def width_of(variant: str) -> int:
    return PROJECTED if "projection" in variant else CELLS


def gates(variant: str, operand: Tensor, count: int = 4) -> Operands:
    return [None if "coupled" in variant else operand] + [operand] * (count - 1)


def optional(variant: str, feature: str, operands: Operands) -> Operands:
    return operands if feature in variant else [None] * len(operands)


def cell(variant: str, form: str, inputs: int = INPUTS) -> Operands:
    """The weights and biases of one direction of an LSTM with float data."""
    width = width_of(variant)
    return [
        *gates(variant, weights([CELLS, inputs], form)),
        *gates(variant, weights([CELLS, width], form)),
        *optional(variant, "peephole", gates(variant, weights([CELLS], form), 3)),
        *gates(variant, const([CELLS])),
        *optional(variant, "projection", [weights([width, CELLS], form), const([width])]),
    ]


def float_lstms() -> Iterator[Case]:
    forms = ["float", "symmetric", "asymmetric"]
    for (i, variant), form in product(enumerate(VARIANTS), forms):
        operands = [
            *cell(variant, form),
            state([BATCH, width_of(variant)]),
            state([BATCH, CELLS]),
            *optional(variant, "norm", gates(variant, const([CELLS], span=(0.5, 1)))),
        ]
        fields = {
            "fused_activation_function": "RELU6" if i == 1 else "TANH",
            "cell_clip": 0.8 * (i % 2),
            "proj_clip": 1.5 * (i % 2),
            "asymmetric_quantize_inputs": form == "asymmetric",
        }
        rest = judged(form) | {"label": "-".join(filter(None, [form, variant]))}
        rest["micro"] &= not variant
        yield Case(
            "LSTM", [feed([BATCH, INPUTS]), *operands], out(), options("LSTM", **fields), **rest
        )
        table = options("UnidirectionalSequenceLSTM", time_major=i % 2 == 1, **fields)
        data = feed(sequence(INPUTS, i % 2 == 1))
        yield Case("UNIDIRECTIONAL_SEQUENCE_LSTM", [data, *operands], out(), table, **rest)


def integer_lstm(op: str, variant: str, dtype: str, fraction: int, clip: float) -> Case:
    width, wide = width_of(variant), dtype == "int16"
    data, hidden = ((2**-14, 0), (2**-15, 0)) if wide else ((0.015, -9), (0.0071, 4))
    most = 2**21 if wide else 2**13
    bias = const([CELLS], "int64" if wide else "int32", data[0] * 0.005, span=(-most, most))
    projection = [const([width, CELLS], "int8", 0.006), const([width], "int32", 0.006 / 128)]
    time_major = op != "LSTM" and fraction % 2 == 0
    shape = [BATCH, INPUTS] if op == "LSTM" else sequence(INPUTS, time_major)
    operands = [
        feed(shape, dtype, *data),
        *gates(variant, const([CELLS, INPUTS], "int8", 0.005)),
        *gates(variant, const([CELLS, width], "int8", 0.007)),
        *optional(variant, "peephole", gates(variant, const([CELLS], "int16", 2e-5), 3)),
        *gates(variant, bias),
        *optional(variant, "projection", projection),
        state([BATCH, width], dtype, *hidden),
        state([BATCH, CELLS], "int16", 2.0**-fraction),
        *optional(variant, "norm", gates(variant, const([CELLS], "int16", 4e-5))),
    ]
    unprojected = (1 / 128, 0) if "projection" in variant else hidden
    intermediates = [out("int16", 3e-4, shape=[0])] * 4 + [out(dtype, *unprojected, shape=[0])]
    fields = {"fused_activation_function": "TANH", "cell_clip": clip}
    if op == "LSTM":
        table = options("LSTM", **fields)
    else:
        table = options("UnidirectionalSequenceLSTM", time_major=time_major, **fields)
    result = out(dtype, *hidden, shape=[*shape[:-1], width])
    oracle = "micro" if wide else "reference"
    rest = {"oracle": oracle, "micro": not variant, "runs": 3, "label": variant}
    return Case(op, operands, result, table, intermediates, **rest)


def integer_lstms() -> Iterator[Case]:
    for op, variant in product(["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"], VARIANTS):
        # LiteRT is wrong where peepholes meet a projection.
        yield integer_lstm(op, variant.replace("peephole-", ""), "int8", 11, 0.0)
    for dtype, fraction in product(["int8", "int16"], range(9, 16)):
        clip = 0.7 if fraction % 3 == 0 else 0.0
        yield integer_lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", "", dtype, fraction, clip)


def bidirectional_lstms() -> Iterator[Case]:
    variants = ["", "coupled-peephole-projection", "extra", "second"]
    for (i, variant), form in product(enumerate(variants), ["float", "asymmetric"]):
        # LiteRT is wrong if it merges sequences that are not time-major.
        time_major, merged, second = i % 2 == 0, i == 2, variant in ("extra", "second")
        operands = [
            feed(sequence(INPUTS, time_major)),
            *cell(variant, form) * 2,
            *[state([BATCH, width_of(variant)]), state([BATCH, CELLS])] * 2,
            feed(sequence(INPUTS, time_major)) if second else None,
            *optional(variant, "extra", [weights([CELLS, INPUTS], form)] * 8),
        ]
        table = options(
            "BidirectionalSequenceLSTM",
            fused_activation_function="TANH",
            time_major=time_major,
            merge_outputs=merged,
            asymmetric_quantize_inputs=True,
        )
        outputs = [out()] * (1 if merged else 2)
        label = "-".join(filter(None, [form, variant]))
        yield Case(
            "BIDIRECTIONAL_SEQUENCE_LSTM", operands, outputs, table, label=label, **judged(form)
        )


def rnns() -> Iterator[Case]:
    for i, form in enumerate(["float", "symmetric", "asymmetric", "float"]):
        time_major, merged, extra = i < 2, i < 3, i == 3
        matrices = [weights([CELLS, INPUTS], form), weights([CELLS, CELLS], form)]
        operands = [*matrices, const([CELLS]), state([BATCH, CELLS])]
        fields = {
            "fused_activation_function": "TANH" if i else "RELU",
            "asymmetric_quantize_inputs": form == "asymmetric",
        }
        rest, data = judged(form) | {"label": form}, feed(sequence(INPUTS, time_major))
        yield Case(
            "RNN", [feed([BATCH, INPUTS]), *operands], out(), options("RNN", **fields), **rest
        )
        table = options("SequenceRNN", time_major=time_major, **fields)
        yield Case("UNIDIRECTIONAL_SEQUENCE_RNN", [data, *operands], out(), table, **rest)
        second = [feed(sequence(EXTRA, time_major)), *[weights([CELLS, EXTRA], form)] * 2]
        if time_major and form != "float":
            continue  # LiteRT is wrong in both directions.
        operands = [data, *operands * 2, *(second if extra else [None] * 3)]
        table = options(
            "BidirectionalSequenceRNN", time_major=time_major, merge_outputs=merged, **fields
        )
        yield Case("BIDIRECTIONAL_SEQUENCE_RNN", operands, [out()] * (2 - merged), table, **rest)


def svdfs() -> Iterator[Case]:
    units, depth = 5, 4
    for rank in 1, 2:
        filters = units * rank
        features, time, memory = [filters, INPUTS], [filters, depth], [BATCH, filters * depth]
        for form in "float", "symmetric", "asymmetric":
            matrices = [weights(features, form), weights(time, form)]
            operands = [feed([BATCH, INPUTS]), *matrices, const([units]), state(memory)]
            table = options(
                "SVDF",
                rank=rank,
                fused_activation_function="RELU" if rank == 1 else "NONE",
                asymmetric_quantize_inputs=form == "asymmetric",
            )
            yield Case("SVDF", operands, out(), table, label=form, **judged(form) | {"runs": 6})
        operands = [
            feed([BATCH, INPUTS], "int8", 0.015, -9),
            const(features, "int8", 0.005),
            const(time, "int16", 2e-4, span=(-3000, 3000)),
            const([units], "int32", 2e-4 * 3e-4, span=(-(2**22), 2**22)),
            state(memory, "int16", 3e-4),
        ]
        table = options("SVDF", rank=rank, fused_activation_function="RELU")
        yield Case("SVDF", operands, out("int8", 0.02, -20), table, runs=6)
