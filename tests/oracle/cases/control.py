"""Subgraph calls and resource variables."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from .. import Case, Graph, Op, Tensor, const, feed, literal, options, out

SHAPE = [2, 3]
FORMS = [("float32",), ("int8", 0.05, -3)]
Form = tuple[Any, ...]


def cases() -> Iterator[Case]:
    for group in branches, loops, variables, composites, windows:
        yield from group()


def value(form: Form) -> Tensor:
    return out(*form, shape=SHAPE)


def binary(op: str, a: Tensor, b: Tensor, result: Tensor) -> Op:
    return Op(op, [a, b], result, options(op.title()))


def function(op: str, form: Form) -> Graph:
    a, b, result = value(form), value(form), value(form)
    return Graph([a, b], [binary(op, a, b, result)], [result])


def branches() -> Iterator[Case]:
    table = options("If", then_subgraph_index=1, else_subgraph_index=2)
    for form, taken in product(FORMS, [False, True]):
        operands = [feed([1], "bool", data=taken), feed(SHAPE, *form), const(SHAPE, *form)]
        callees = [function("ADD", form), function("MUL", form)]
        yield Case("IF", operands, value(form), table, callees=callees)
    # An index out of range takes the last branch.
    table = options("StablehloCase", branch_subgraph_indices=[1, 2, 3])
    callees = [function(op, FORMS[0]) for op in ("ADD", "MUL", "SUB")]
    for index in -1, 0, 1, 7:
        operands = [feed([], "int32", data=index), feed(SHAPE), feed(SHAPE)]
        result = value(FORMS[0])
        yield Case("STABLEHLO_CASE", operands, result, table, callees=callees, oracle="builtin")


def counted(turns: int, start: Tensor, state: Tensor, step: Op, **fields: Any) -> Case:
    """A loop whose `step` turns `state` into the next one."""
    count, following = out("int32", shape=[]), out("int32", shape=[])
    go_on = out("bool", shape=[])
    condition = Graph([count, state], [Op("LESS", [count, literal(turns)], go_on)], [go_on])
    increment = binary("ADD", count, literal(1), following)
    body = Graph([count, state], [increment, step], [following, *step.results])
    table = options("While", cond_subgraph_index=1, body_subgraph_index=2)
    operands = [feed([], "int32", data=0), start]
    results = [following, out(state.dtype, state.scale, state.zero)]
    return Case("WHILE", operands, results, table, callees=[condition, body], **fields)


def loops() -> Iterator[Case]:
    for form, turns in product(FORMS, [0, 1, 5]):
        state = value(form)
        step = binary("ADD", state, const([3], *form, span=(-9, 9)), value(form))
        yield counted(turns, feed(SHAPE, *form), state, step)
    state = value(FORMS[0])
    step = Op("CONCATENATION", [state, state], out(shape=[4, 3]), options("Concatenation"))
    yield counted(3, feed(SHAPE), state, step, micro=False, label="growing")


def variables() -> Iterator[Case]:
    def open_variable(name: str) -> Op:
        table = options("VarHandle", container="", shared_name=name)
        return Op("VAR_HANDLE", [], out("resource", shape=[]), table)

    for form in FORMS:
        total, last = open_variable("total"), open_variable("last")
        (to_total,), (to_last,) = total.results, last.results
        fills = [Op("ASSIGN_VARIABLE", [to, const(SHAPE, *form)], []) for to in (to_total, to_last)]
        old, new, previous = value(form), value(form), value(form)
        before = [
            Op("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=1)),
            last,
            total,
            Op("READ_VARIABLE", [to_total], old),
            Op("READ_VARIABLE", [to_last], previous),
            binary("ADD", old, feed(SHAPE, *form), new),
            Op("ASSIGN_VARIABLE", [to_total, new], []),
            Op("ASSIGN_VARIABLE", [to_last, old], []),
        ]
        fields = {"before": before, "callees": [Graph([], [total, last, *fills], [])], "runs": 4}
        yield Case("SUB", [new, previous], value(form), options("Sub"), label="variables", **fields)


def composites() -> Iterator[Case]:
    def calling(index: int) -> Any:
        fields = {"decomposition_subgraph_index": index, "composite_attributes": [0]}
        return options("StableHLOComposite", name="test.composite", **fields)

    op = "STABLEHLO_COMPOSITE"
    for form in FORMS:
        operands, inner = [feed(SHAPE, *form), const(SHAPE, *form)], function("MUL", form)
        yield Case(op, operands, value(form), calling(1), callees=[inner], oracle="builtin")
        a, b, product, difference = (value(form) for _ in range(4))
        steps = [Op(op, [a, b], product, calling(2)), binary("SUB", product, a, difference)]
        callees, results = [Graph([a, b], steps, [difference, product]), inner], [value(form)] * 2
        yield Case(op, operands, results, calling(1), callees=callees, oracle="builtin")


def windows() -> Iterator[Case]:
    plain = {"window_strides": [1, 1], "base_dilations": [1, 1], "window_dilations": [1, 1]}
    layouts = [
        {"window_dimensions": [2, 3], "padding": [0, 0, 0, 0]},
        {"window_dimensions": [1, 7], "padding": [0, 0, 6, 0]},
        {"window_dimensions": [3, 2], "padding": [1, 2, -1, 1], "window_strides": [2, 3]},
        {"window_dimensions": [2, 2], "padding": [2, 0, 0, -2], "base_dilations": [2, 3]},
        {"window_dimensions": [2, 3], "padding": [0, 1, 1, 1], "window_dilations": [3, 2]},
    ]
    bodies = [("ADD", "float32", 0), ("MAXIMUM", "float32", -1), ("MULTIPLY", "int32", 1)]
    for layout, (op, dtype, start) in product(layouts, bodies):
        a, b, result = (out(dtype, shape=[]) for _ in range(3))
        body = Graph([a, b], [Op(f"STABLEHLO_{op}", [a, b], result)], [result])
        table = options("StablehloReduceWindow", body_subgraph_index=1, **plain | layout)
        operands = [feed([4, 7], dtype, span=(-3, 3)), literal(start, dtype)]
        yield Case("STABLEHLO_REDUCE_WINDOW", operands, out(dtype), table, callees=[body])
