"""Compares `quantize run` with a real runtime, on any .tflite file.

    python tests/compare.py float.tflite --data test.npz --runtime xnnpack --min-sqnr 80
    python tests/compare.py int8.tflite --data test.npz --runtime reference micro

Every value must be equal unless `--min-sqnr` is given. The exit status is 1 if an output fails.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}
MICRO_ARENA_BYTES = 256 << 20

# By the name that an .npz file uses.
Arrays = dict[str, np.ndarray]
Details = dict[str, dict[str, Any]]


@dataclass
class Entry:
    """A signature, or the first subgraph of a file that has none."""

    key: str | None
    inputs: Details
    outputs: Details

    def samples(self, data: Arrays) -> Iterator[Arrays]:
        for row in zip(*(data[name] for name in self.inputs), strict=True):
            yield dict(zip(self.inputs, map(np.asarray, row), strict=True))


def entries(model: Path) -> list[Entry]:
    interpreter = Interpreter(str(model))
    keys = list(interpreter.get_signature_list())
    if not keys:
        sides = interpreter.get_input_details(), interpreter.get_output_details()
        return [Entry(None, *({d["name"]: d for d in side} for side in sides))]

    def entry(key: str) -> Entry:
        runner, prefix = interpreter.get_signature_runner(key), f"{key}/" if keys[1:] else ""
        sides = runner.get_input_details(), runner.get_output_details()
        return Entry(key, *({prefix + n: d | {"port": n} for n, d in s.items()} for s in sides))

    return [entry(key) for key in keys]


def typed_inputs(inputs: Details, path: Path | None, count: int) -> Arrays:
    """Samples in each input's own type, so that both sides start from the same bits."""
    stored = dict(np.load(path)) if path else {}
    if len(stored) == len(inputs) == 1:
        stored = dict(zip(inputs, stored.values(), strict=True))
    random, result = np.random.default_rng(0), {}
    for name, detail in inputs.items():
        values = stored[name][:count] if path else random.random((count, *detail["shape"])) * 2 - 1
        scale, zero_point = detail["quantization"]
        if scale and values.dtype.kind == "f":
            limits = np.iinfo(detail["dtype"])
            values = (np.round(values / scale) + zero_point).clip(limits.min, limits.max)
        if values.ndim == len(detail["shape"]):
            values = values[:, None]
        result[name] = values.astype(detail["dtype"])
    return result


def run_litert(model: Path, runtime: str, entry: Entry, data: Arrays) -> Iterator[Arrays]:
    interpreter = Interpreter(
        str(model), num_threads=1, experimental_op_resolver_type=RESOLVERS[runtime]
    )
    for sample in entry.samples(data):
        if entry.key is not None:
            runner = interpreter.get_signature_runner(entry.key)
            found = runner(**{entry.inputs[name]["port"]: x for name, x in sample.items()})
            del runner
            yield {name: found[detail["port"]] for name, detail in entry.outputs.items()}
        else:
            for name, x in sample.items():
                interpreter.resize_tensor_input(entry.inputs[name]["index"], x.shape)
            interpreter.allocate_tensors()
            for name, x in sample.items():
                interpreter.set_tensor(entry.inputs[name]["index"], x)
            interpreter.invoke()
            yield {name: interpreter.get_tensor(d["index"]) for name, d in entry.outputs.items()}
        interpreter.reset_all_variables()


def run_micro(model: Path, entry: Entry, data: Arrays) -> Iterator[Arrays]:
    # Imported here, as some platforms have no wheel of it.
    from tflite_micro.python.tflite_micro import runtime

    litert = Interpreter(str(model))
    inputs = [detail["index"] for detail in litert.get_input_details()]
    outputs = [detail["index"] for detail in litert.get_output_details()]
    micro = runtime.Interpreter.from_file(str(model), arena_size=MICRO_ARENA_BYTES)
    has_resources = any(op["op_name"] == "VAR_HANDLE" for op in litert._get_ops_details())
    for sample in entry.samples(data):
        for name, x in sample.items():
            micro.set_input(x, inputs.index(entry.inputs[name]["index"]))
        micro.invoke()
        yield {
            n: micro.get_output(outputs.index(d["index"])).copy() for n, d in entry.outputs.items()
        }
        # As in `quantize run`, recurrent state starts afresh and resource variables carry over.
        if not has_resources:
            micro.reset()


def run_ours(binary: str, model: Path, runtime: str, data: Arrays) -> Arrays:
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        np.savez(inputs, allow_pickle=False, **data)
        kernels = "micro" if runtime == "micro" else "reference"
        command = [binary, "run", str(model), "--data", str(inputs), "-o", str(outputs)]
        subprocess.run([*command, "--kernels", kernels, "--quiet"], check=True)
        return dict(np.load(outputs))


def judge(found: np.ndarray, expected: np.ndarray, least: float | None) -> tuple[bool, str]:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False, f"{found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
    differ = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    verdict = f"{differ.sum()} of {differ.size} values differ"
    if not differ.any():
        return True, verdict
    signal = np.square(expected[np.isfinite(expected)].astype(float)).sum()
    noise = np.square(found[differ].astype(float) - expected[differ].astype(float)).sum()
    sqnr = 10 * np.log10(signal / noise)
    return least is not None and sqnr >= least, f"{verdict}, SQNR {sqnr:.1f} dB"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, help="an .npz of samples; by default random values")
    parser.add_argument("--samples", type=int, default=8, help="how many to use")
    parser.add_argument(
        "--runtime", nargs="+", choices=[*RESOLVERS, "micro"], default=["reference"]
    )
    parser.add_argument(
        "--min-sqnr", type=float, metavar="DB", help="accept differences this small"
    )
    parser.add_argument("--quantize", default="target/release/quantize", help="the binary to test")
    arguments = parser.parse_args()

    model, ways_in = arguments.model, entries(arguments.model)
    inputs = {name: detail for entry in ways_in for name, detail in entry.inputs.items()}
    data, failures = typed_inputs(inputs, arguments.data, arguments.samples), 0
    for runtime in arguments.runtime:
        ours = run_ours(arguments.quantize, model, runtime, data)
        for entry in ways_in:
            if runtime == "micro":
                theirs = list(run_micro(model, entry, data))
            else:
                theirs = list(run_litert(model, runtime, entry, data))
            for name in entry.outputs:
                expected = np.stack([outputs[name] for outputs in theirs])
                passed, verdict = judge(ours[name], expected, arguments.min_sqnr)
                print("ok  " if passed else "FAIL", f"{model} on {runtime}, {name!r}: {verdict}")
                failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
