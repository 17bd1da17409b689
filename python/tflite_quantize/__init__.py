"""Post-training quantization and regression checks for TFLite/LiteRT models.

    small = tflite_quantize.quantize("model.tflite", calibration=images)
    small.save("small.tflite")
    assert tflite_quantize.check("model.tflite", small, test_images, min_sqnr=20)

A model is a path or bytes. Data is a path, an array whose first axis runs over samples, a dict of
those by input, an iterable of samples, or a function that returns one, such as TensorFlow's
`representative_dataset`. Options are those of the `quantize` command, with `_` for `-`.
"""

import math
import warnings
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from . import _native
from ._arguments import Bytes, Data, Path, request
from ._errors import (
    BudgetError,
    Error,
    FileError,
    InvalidError,
    QuantizationWarning,
    UnsupportedError,
)
from ._keywords import CheckOptions, DataOptions, QuantizeOptions, RunOptions
from ._results import Check, Quantized, Result

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "BudgetError",
    "Check",
    "Data",
    "Error",
    "FileError",
    "InvalidError",
    "Model",
    "QuantizationWarning",
    "Quantized",
    "Result",
    "UnsupportedError",
    "calibrate",
    "check",
    "inspect",
    "quantize",
    "run",
]
__version__ = _native.VERSION

Model: TypeAlias = Path | Bytes | Quantized


def quantize(
    model: Model, calibration: Data | None = None, **options: Unpack[QuantizeOptions]
) -> Quantized:
    """Quantizes a `.tflite` model or a `.litertlm` bundle.

    Without `calibration` only the weights are quantized ahead of time. A result that is in doubt
    comes with a `QuantizationWarning`; a budget that cannot be met raises `BudgetError`.
    """
    quantized = Quantized(_native.quantize(_file(model), request(calibration, options)))
    for warning in quantized.summary["warnings"]:
        warnings.warn(warning, QuantizationWarning, stacklevel=2)
    return quantized


def check(
    reference: Model,
    candidate: Model,
    data: Data,
    *,
    section: str | None = None,
    **options: Unpack[CheckOptions],
) -> Check:
    """Measures how `candidate` differs from `reference`. A missed gate makes the result false."""
    models = _file(reference, section), _file(candidate)
    return Check._parse(_native.check(*models, request(data, options)))


def run(
    model: Model, data: Data, *, section: str | None = None, **options: Unpack[RunOptions]
) -> "dict[str, NDArray[Any]]":
    """Runs a model on the reference kernels.

    Each output is an array of shape `[samples, *output shape]` in the output's own type. If its
    shape varies between samples, it is an array of objects, with one array for each sample.
    """
    printed, outputs = _native.run(_file(model, section), request(data, options))
    described = Result._parse(printed)["outputs"]
    return {each["name"]: _stacked(each["dtype"], *outputs[each["name"]]) for each in described}


def calibrate(
    model: Model, calibration: Data, output: Path, **options: Unpack[DataOptions]
) -> Result:
    """Saves the statistics of a float model to `output`, for `quantize(statistics=...)`."""
    return Result._parse(_native.calibrate(_file(model), request(calibration, options), output))


def inspect(model: Model, *, section: str | None = None) -> Result:
    """Says what is in a file, and where it can run."""
    return Result._parse(_native.inspect(_file(model, section)))


def _file(model: Model, section: str | None = None) -> tuple[Path | Bytes, str | None]:
    if isinstance(model, Quantized):
        return bytes(model), section
    if isinstance(model, str | Bytes) or hasattr(model, "__fspath__"):
        return model, section
    raise TypeError(
        f"a model is the path or the bytes of a .tflite file, not {type(model).__name__}"
    )


def _stacked(dtype: str, shapes: list[list[int]], elements: bytearray) -> "NDArray[Any]":
    import numpy as np

    flat = np.frombuffer(elements, dtype)
    if all(shape == shapes[0] for shape in shapes):
        return flat.reshape(len(shapes), *shapes[0])
    pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes[:-1]]))
    return np.fromiter(map(np.reshape, pieces, shapes), object, len(shapes))
