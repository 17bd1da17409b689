"""The words that a case is written in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema

PACKED_BITS = {"int4": 4, "int2": 2}
ENUMS = (schema.Padding, schema.ActivationFunctionType, schema.TensorType, schema.MirrorPadMode)


@dataclass(frozen=True)
class Tensor:
    """One operand. Make it with `feed`, `const`, `literal`, `state` or `out`."""

    role: Literal["input", "constant", "variable", "output"]
    shape: Sequence[int] | None
    dtype: str = "float32"
    # One number, or one for each slice along `axis`.
    scale: Any = None
    zero: Any = 0
    axis: int = 0
    # With a block size, `scale` holds a number for each block of the last axis.
    block: int | None = None
    # The least and greatest of random values: by default -2 and 2, or every code of a narrow type.
    span: tuple[float, float] | None = None
    # Values to use in place of random ones.
    data: Any = None

    @property
    def storage(self) -> np.dtype:
        """The NumPy type of the values, before any packing."""
        if self.dtype == "bfloat16":
            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype("int8" if self.dtype in PACKED_BITS else self.dtype)

    def draw(self, random: np.random.RandomState) -> np.ndarray:
        shape = tuple(self.shape or ())
        if self.data is not None:
            return np.asarray(self.data).astype(self.storage).reshape(shape)
        if self.storage.kind in "iub":
            low, high = self.span or self.codes()
            return random.randint(int(low), int(high) + 1, shape, np.int64).astype(self.storage)
        # Short mantissas compress well.
        parts = random.uniform(*(self.span or (-2, 2)), (2, *shape)).astype(np.float16)
        real, imaginary = parts.astype(np.float32)
        return np.asarray(real + 1j * imaginary if self.storage.kind == "c" else real, self.storage)

    def codes(self) -> tuple[int, int]:
        if self.dtype == "bool":
            return 0, 1
        bits = PACKED_BITS.get(self.dtype, 8 * self.storage.itemsize)
        top = 2 ** (bits - 1) - 1 if bits <= 16 else 1000
        if self.storage.kind == "u":
            return 0, 2 * top + 1
        # Weights leave out the lowest code, which some kernels get wrong.
        return -top - (self.role == "input"), top


def feed(shape: Sequence[int], *args: Any, **fields: Any) -> Tensor:
    """An input of the model: `feed([2, 3])` or `feed([2, 3], "int8", scale, zero)`."""
    return Tensor("input", shape, *args, **fields)


def const(shape: Sequence[int], *args: Any, **fields: Any) -> Tensor:
    """A constant with random values, unless `data` is given."""
    return Tensor("constant", shape, *args, **fields)


def literal(data: Any, dtype: str = "int32", *args: Any, **fields: Any) -> Tensor:
    """A constant with the given values, such as a shape or an axis."""
    return const(np.shape(data), dtype, *args, data=data, **fields)


def state(shape: Sequence[int], *args: Any, **fields: Any) -> Tensor:
    """A variable tensor, which its operator updates in place."""
    return Tensor("variable", shape, *args, **fields)


def out(*args: Any, shape: Sequence[int] | None = None, **fields: Any) -> Tensor:
    """An output or an intermediate. Without `shape`, LiteRT works the shape out."""
    return Tensor("output", shape, *args, **fields)


def options(table: str, **fields: Any) -> Any:
    """An options table, in the schema's words: `options("Pool2D", padding="SAME", stride_w=2)`."""
    result = getattr(schema, f"{table}OptionsT")()
    attributes = {name.lower(): name for name in vars(result)}
    for field, value in fields.items():
        if isinstance(value, str):
            value = next((getattr(e, value) for e in ENUMS if hasattr(e, value)), value)
        setattr(result, attributes[field.replace("_", "")], value)
    return result


@dataclass(frozen=True)
class Op:
    """One operator. An input that is the very `out()` of an earlier operator reads its result."""

    # A builtin's name, or a custom code.
    op: str
    # None stands for an optional input that is left out.
    inputs: Sequence[Tensor | None]
    outputs: Tensor | Sequence[Tensor]
    # The result of `options`, or the bytes of custom options.
    options: Any = None
    intermediates: Sequence[Tensor] = ()
    version: int = 1

    @property
    def results(self) -> Sequence[Tensor]:
        return [self.outputs] if isinstance(self.outputs, Tensor) else self.outputs


@dataclass(frozen=True)
class Graph:
    """A subgraph to call. Its parameters are made with `out()`, as its caller writes them."""

    inputs: Sequence[Tensor]
    ops: Sequence[Op]
    outputs: Sequence[Tensor]


@dataclass(frozen=True)
class Case(Op):
    """The operator that writes a model's outputs, and who is trusted to compute them."""

    # Operators that run first.
    before: Sequence[Op] = ()
    # The subgraphs from index 1 on.
    callees: Sequence[Graph] = ()
    # Whose outputs the reference rounding must give: "reference", "builtin", "xnnpack", "micro",
    # or a function from the arrays of all inputs, constants too, to the list of outputs.
    oracle: str | Callable[..., Sequence[np.ndarray]] = "reference"
    # Whether the micro rounding must give TFLite Micro's outputs, if that runs the model at all.
    micro: bool = True
    # The error allowed in a float, as a share of its magnitude plus the tensor's mean magnitude.
    tolerance: float = 1e-5
    # The error allowed in an integer.
    steps: int = 0
    # How many samples to run in turn, with state carried from one to the next.
    runs: int = 1
    # Changes the finished `ModelT`, for what the other fields cannot say.
    edit: Callable[[Any], None] | None = None
    # Goes into the case's name.
    label: str = ""

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for op in [*self.before, self] for tensor in op.inputs if tensor]
