"""Quantizes a generated float model of 5 GB, and holds the results to LiteRT and to a memory bound.

    python -m tests.large_model --quantize target/release/quantize

It needs Linux, 10 GB of disk under $TMPDIR, and some 12 GB of memory for LiteRT. Every layer has
its own weights and its own output, so one misplaced buffer shows. The exit status is 1 on a failure.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from .network import Network
from .usage import measure

WIDTH = 4096
PRIVATE_MB = 256
# A flatbuffer cannot be larger, so a file past this holds its buffers outside.
INLINE_BYTES = 2 << 30
# Each mode's options, and an SQNR a little under what it gives on uniform weights.
MODES = {
    "fp16": ("--weights fp16", 65),
    "int4": ("--weights int4", 20),
    "int4 in blocks": ("--weights int4 --block-size 32", 20),
}


def generate(path: Path, layers: int, sample: np.ndarray) -> np.ndarray:
    """Writes the model, and returns each layer's output for `sample`."""
    outputs, expected = [], []
    with path.open("wb") as file:
        network = Network(file, sample.shape)
        for _ in range(layers):
            weights = network.draw([WIDTH, WIDTH], WIDTH)
            outputs.append(network.dense(network.input, weights))
            expected.append(sample @ weights.T)
        network.finish(outputs)
    return np.concatenate(expected)


def worst_sqnr_db(model: Path, sample: np.ndarray, expected: np.ndarray) -> float:
    interpreter = Interpreter(str(model), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    interpreter.invoke()
    found = [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]
    noise = np.square(expected - np.concatenate(found)).sum(axis=1)
    return float(10 * np.log10(np.square(expected).sum(axis=1) / noise).min())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quantize", default="target/release/quantize", help="the binary")
    parser.add_argument("--layers", type=int, default=75, help="of 67 MB each")
    arguments, passed = parser.parse_args(), True
    sample = np.random.default_rng(1).uniform(-1, 1, (1, WIDTH)).astype(np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        original, small = Path(scratch, "float.tflite"), Path(scratch, "small.tflite")
        expected = generate(original, arguments.layers, sample)
        print(f"float: {original.stat().st_size / 1e6:.0f} MB", flush=True)
        for mode, (options, least_db) in MODES.items():
            usage = measure(arguments.quantize, original, "-o", small, "--quiet", *options.split())
            size, sqnr = small.stat().st_size, worst_sqnr_db(small, sample, expected)
            most_mb = PRIVATE_MB + (size / 1e6 if size < INLINE_BYTES else 0)
            holds = sqnr >= least_db and usage.private_mb <= most_mb
            passed &= holds
            print(
                f"{'pass' if holds else 'FAIL'} {mode}: {size / 1e6:.0f} MB in {usage.seconds:.1f} s,"
                f" {usage.private_mb:.0f} MB private (at most {most_mb:.0f}),"
                f" worst output {sqnr:.1f} dB (at least {least_db})",
                flush=True,
            )
            small.unlink()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
