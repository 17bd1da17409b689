"""What the jobs return."""

import json
import logging
from typing import Any, Self

from . import _native
from ._arguments import Path

log = logging.getLogger("tflite_quantize")


class Result(dict[str, Any]):
    """The object that the command prints with `--json`. `str` gives what it prints without."""

    _text: str

    @classmethod
    def _parse(cls, printed: tuple[str, str]) -> Self:
        result = cls(json.loads(printed[0]))
        result._text = printed[1].rstrip()
        for notice in result["notices"]:
            log.info("%s", notice)
        return result

    def __str__(self) -> str:
        return self._text


class Check(Result):
    """The scores of a regression check. It is true only if every gate was met."""

    def __bool__(self) -> bool:
        return bool(self["passed"])


class Quantized:
    """A quantized model. `bytes` of it gives the file, and other jobs take it as it is."""

    summary: Result
    """The size, the forms and the measured error."""

    def __init__(self, native: _native.Quantized) -> None:
        self._native = native
        self.summary = Result._parse(native.summary())

    def __bytes__(self) -> bytes:
        return self._native.contents()

    def __str__(self) -> str:
        return str(self.summary)

    def __repr__(self) -> str:
        return f"<Quantized: {self.summary['bytes']} bytes, {self.summary['forms']}>"

    def save(self, path: Path) -> None:
        """Writes the model, whole or not at all."""
        self._native.save(path)

    def save_recipe(self, path: Path) -> None:
        """Writes the forms that were chosen, for `recipe=`."""
        self._native.save_recipe(path)

    def save_report(self, path: Path) -> None:
        """Writes a web page on the result. It reads the calibration data again."""
        self._native.save_report(path)
