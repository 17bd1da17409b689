"""Quantizes a folder's model, and scores the result on LiteRT.

A folder has `model.tflite`, `calibration.npz` and `test.npz`, whose arrays are named after the
inputs of the model's one signature or graph.
"""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass
class Result:
    """A job that exited with status 0."""

    summary: dict[str, Any]
    model: bytes

    @property
    def lower_bound_db(self) -> float:
        return float(min(one["lower_bound_db"] for one in self.summary["measurement"]["outputs"]))


def quantize(binary: Path, folder: Path, flags: list[str]) -> Result | None:
    """None if the job was refused, or missed its budget."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "out.tflite"
        command = [binary, folder / "model.tflite", "-o", out, "--json", "--threads", "1", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1, 2):
            raise RuntimeError(done.stderr)
        return None if done.returncode else Result(json.loads(done.stdout), out.read_bytes())


@cache
def load(path: Path) -> Arrays:
    return dict(np.load(path))


def outputs(model: bytes, data: Arrays, limit: int | None) -> list[NDArray[np.float64]]:
    """Each output, stacked over the samples. The borders must be float."""
    interpreter = Interpreter(model_content=model, num_threads=1)
    interpreter.allocate_tensors()
    inputs = {one["name"]: one["index"] for one in interpreter.get_input_details()}
    for key in interpreter.get_signature_list():
        details = interpreter.get_signature_runner(key).get_input_details()
        inputs |= {name: one["index"] for name, one in details.items()}
    indices = [one["index"] for one in interpreter.get_output_details()]
    results = []
    for sample in zip(*(array[:limit] for array in data.values()), strict=True):
        interpreter.reset_all_variables()
        for name, value in zip(data, sample, strict=True):
            interpreter.set_tensor(inputs[name], value)
        interpreter.invoke()
        results.append([interpreter.get_tensor(index) for index in indices])
    return [np.array(column, np.float64) for column in zip(*results, strict=True)]


@cache
def expected(folder: Path, limit: int | None) -> list[NDArray[np.float64]]:
    return outputs((folder / "model.tflite").read_bytes(), load(folder / "test.npz"), limit)


def sqnr_db(folder: Path, result: Result, limit: int | None = None) -> float:
    """That of the worst output, on the test set."""
    found = outputs(result.model, load(folder / "test.npz"), limit)
    pairs = zip(expected(folder, limit), found, strict=True)
    ratios = [np.square(want).sum() / (np.square(want - got).sum() + 1e-30) for want, got in pairs]
    return float(10 * np.log10(min(ratios)))
