"""The keyword arguments, for editors and type checkers.

They are defined and checked in Rust. A test holds these lists to the command line's.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from ._arguments import Path


class DataOptions(TypedDict, total=False):
    samples: int | None
    labels: Any
    normalize: str | None
    resize: str
    bgr: bool
    threads: int | None


class Budgets(TypedDict, total=False):
    min_sqnr: float | None
    max_drop: float | None
    max_size: float | str | None


class QuantizeOptions(DataOptions, Budgets, total=False):
    weights: Literal["int8", "int4", "int2", "fp16"] | None
    activations: Literal["auto", "int8", "int16", "dynamic", "float"]
    block_size: int | None
    per_tensor: bool
    keep_float: str | Sequence[str]
    recipe: Path | None
    target: Literal["litert", "micro", "ethos-u"]
    integer_only: bool
    io: str | None
    fast: bool
    ranges: str | None
    range: str | Sequence[str]
    statistics: Path | Sequence[Path]


class RunOptions(DataOptions, total=False):
    kernels: Literal["reference", "micro"]


class CheckOptions(RunOptions, Budgets, total=False):
    layers: bool
    min_agreement: float | None
