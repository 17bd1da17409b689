"""Runs the files that the pipeline's tests wrote on the real runtimes of their targets.

    QUANTIZE_KEEP_WRITTEN=written cargo test --lib pipeline::tests
    python -m tests.oracle.written written

Each back end must accept each file, and agree with the first one on it.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from .model import Arrays
from .runtimes import Refused, run

BACKENDS = {
    ".litert": ["builtin", "xnnpack", "reference"],
    ".blocks": ["builtin", "xnnpack"],
    ".micro": ["builtin", "micro"],
}
SAMPLES = 16
# Back ends round differently, which costs a few steps; a wrong kernel costs far more.
LEAST_AGREEMENT_DB = 18.0


def samples(folder: Path, inputs: list[dict]) -> list[Arrays]:
    """The saved samples, in the types that the quantized model takes."""
    columns = []
    for position, detail in enumerate(inputs):
        dtype, (scale, zero_point) = detail["dtype"], detail["quantization"]
        stored = np.fromfile(folder / f"input_{position}.bin", np.float32 if scale else dtype)
        if scale:
            limits = np.iinfo(dtype)
            stored = np.clip(np.round(stored / scale) + zero_point, limits.min, limits.max)
        columns.append(stored.astype(dtype).reshape(SAMPLES, *detail["shape"]))
    return [list(sample) for sample in zip(*columns, strict=True)]


def faults(folder: Path) -> list[str]:
    model = (folder / "model.tflite").read_bytes()
    interpreter = Interpreter(model_content=model)
    inputs = samples(folder, interpreter.get_input_details())
    details = interpreter.get_output_details()
    found, first = [], None
    for backend in BACKENDS[folder.suffix]:
        try:
            results = run(backend, model, inputs, len(details))
        except Refused as error:
            found.append(f"{backend}: {error}")
            continue
        outputs = [np.array(output, float) for output in zip(*results, strict=True)]
        first = first or outputs
        for want, got, detail in zip(first, outputs, details, strict=True):
            # Indices differ widely wherever two scores are close.
            if detail["dtype"] == np.int32:
                continue
            zero_point = detail["quantization"][1]
            signal, noise = np.sum((want - zero_point) ** 2), np.sum((want - got) ** 2)
            if not noise * 10 ** (LEAST_AGREEMENT_DB / 10) <= signal:
                found.append(f"{backend}: agrees to {10 * np.log10(signal / noise):.1f} dB")
    return found


def main() -> int:
    folders = sorted(Path(sys.argv[1]).iterdir())
    found = [f"{folder.name}: {fault}" for folder in folders for fault in faults(folder)]
    print(*found, f"{len(found)} faults in {len(folders)} files", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
