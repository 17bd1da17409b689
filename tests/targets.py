"""Holds `--target micro` and `--target ethos-u` to the real TFLite Micro and to Arm's Vela.

    python tests/targets.py micro FOLDER...
    python tests/targets.py ethos-u FOLDER...

Each folder has `model.tflite`, `calibration.npz` and `test.npz`. On TFLite Micro, the int8 and the
int4 model must come within 1 dB of what `quantize check --kernels micro` says. Vela must put every
operator on the NPU. The exit status is 1 if a model fails.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from compare import entries, run_litert, run_micro, typed_inputs

SAMPLES = 200
TOLERANCE_DB = 1.0
ACCELERATORS = ["ethos-u55-128", "ethos-u85-256"]

# Whether a model passed, and the figures that say so.
Verdict = tuple[bool, str]


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, check=True, text=True
    ).stdout


def quantized(binary: str, folder: Path, scratch: Path, *options: str) -> Path:
    model, data = scratch / "quantized.tflite", folder / "calibration.npz"
    output_of(binary, folder / "model.tflite", "-o", model, "--calibration", data, *options)
    return model


def real_outputs(model: Path, samples: Path, runtime: str) -> dict[str, np.ndarray]:
    (entry,) = entries(model)
    data = typed_inputs(entry.inputs, samples, SAMPLES)
    run = (
        run_micro(model, entry, data)
        if runtime == "micro"
        else run_litert(model, runtime, entry, data)
    )
    rows, outputs = list(run), {}
    for name, detail in entry.outputs.items():
        scale, zero_point = detail["quantization"]
        outputs[name] = (np.array([row[name] for row in rows], float) - zero_point) * (scale or 1)
    return outputs


def sqnr_db(expected: np.ndarray, found: np.ndarray) -> float:
    return float(10 * np.log10(np.square(expected).sum() / np.square(expected - found).sum()))


def on_micro(binary: str, folder: Path, weights: str, scratch: Path) -> Verdict:
    original, samples = folder / "model.tflite", scratch / "samples.npz"
    model = quantized(binary, folder, scratch, "--target", "micro", "--weights", weights)
    np.savez(samples, **{name: x[:SAMPLES] for name, x in np.load(folder / "test.npz").items()})
    check = [binary, "check", original, model, "--data", samples, "--kernels", "micro", "--json"]
    claimed = json.loads(output_of(*check))["sqnr_db"]
    expected = real_outputs(original, samples, "reference")
    found = real_outputs(model, samples, "micro")
    measured = min(map(sqnr_db, expected.values(), found.values()))
    figures = f"{measured:.2f} dB on TFLite Micro, {claimed:.2f} dB by `check`"
    return abs(measured - claimed) <= TOLERANCE_DB, figures


def on_vela(binary: str, folder: Path, accelerator: str, scratch: Path) -> Verdict:
    model = quantized(binary, folder, scratch, "--target", "ethos-u")
    vela = [sys.executable, "-m", "ethosu.vela", model, "--output-dir", scratch]
    report = output_of(*vela, "--accelerator-config", accelerator)
    counts = dict(re.findall(r"(CPU|NPU) operators = (\d+)", report))
    cpu, npu = int(counts["CPU"]), int(counts["NPU"])
    return cpu == 0 and npu > 0, f"{npu} operators on the NPU, {cpu} on the CPU"


def attempt(trial: Callable[[Path], Verdict]) -> Verdict:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return trial(Path(scratch))
        except subprocess.CalledProcessError as error:
            return False, f"exit {error.returncode}: {(error.stderr or error.stdout).strip()}"
        except RuntimeError as error:
            return False, f"the runtime refuses it: {error}"


def main() -> int:
    targets = {"micro": (on_micro, ["int8", "int4"]), "ethos-u": (on_vela, ACCELERATORS)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=targets)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--quantize", default="target/release/quantize", help="the binary to test")
    arguments = parser.parse_args()

    (trial, variants), failures = targets[arguments.target], 0
    for folder in arguments.folders:
        for variant in variants:
            passed, figures = attempt(partial(trial, arguments.quantize, folder, variant))
            print("ok  " if passed else "FAIL", f"{folder.name}, {variant}: {figures}", flush=True)
            failures += not passed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
