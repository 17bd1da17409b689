"""Times each command, and prints its wall time and peak memory as Markdown tables.

    python -m benches.commands FOLDER...                     every part
    python -m benches.commands FOLDER --parts models --jobs int8 run
    python -m benches.commands --parts shapes samples layers

Each folder has `model.tflite` and `calibration.npz`. It needs Linux, LiteRT, Pillow and an idle
machine. Private memory is RssAnon; resident memory also counts mapped files. The exit status is 1
if one thread and two give different bytes.
"""

import argparse
import filecmp
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from tests.network import Network
from tests.usage import Usage, measure

CALIBRATED = "{model} -o {out} --calibration {data}"
JOBS = {
    "dynamic": "{model} -o {out}",
    "weight-only": "{model} -o {out} --activations float",
    "fp16": "{model} -o {out} --weights fp16",
    "int4-block": "{model} -o {out} --weights int4 --block-size 32",
    "int8-fast": f"{CALIBRATED} --fast",
    "int8": CALIBRATED,
    "int16x8": f"{CALIBRATED} --activations int16",
    "int4": f"{CALIBRATED} --weights int4",
    "int4-block-data": f"{CALIBRATED} --weights int4 --block-size 32",
    "budget": f"{CALIBRATED} --min-sqnr 20",
    "images": "{model} -o {out} --calibration {photos} --normalize imagenet --fast",
    "calibrate": "calibrate {model} --calibration {data} -o {out}",
    "check": "check {model} {small} --data {data}",
    "run": "run {model} --data {data} -o {out}",
}
SCALED_JOBS = ["int8-fast", "int8", "int4", "check"]
PARTS = ["models", "shapes", "samples", "layers"]
PHOTO_SIZE = (500, 375)

Block = Callable[[Network, int], int]


def bottleneck(network: Network, x: int) -> int:
    wide = network.depthwise(network.conv(x, 107, (1, 1)), (5, 5))
    return network.conv(wide, 19, (1, 1))


def perceptron(network: Network, x: int) -> int:
    width = network.shape(x)[-1]
    hidden = network.dense(x, network.draw([1009, width], width))
    return network.add(x, network.dense(hidden, network.draw([width, 1009], 1009)))


# An input and a block to repeat. Few of the sizes divide into SIMD lanes or tiles.
SHAPES: dict[str, tuple[list[int], Block]] = {
    "odd convolutions": ([1, 45, 37, 3], lambda network, x: network.conv(x, 43, (3, 3))),
    "bottlenecks": ([1, 51, 29, 3], bottleneck),
    "few channels": ([1, 181, 239, 1], lambda network, x: network.conv(x, 5, (3, 3))),
    "long signal": ([1, 1, 4001, 2], lambda network, x: network.conv(x, 27, (1, 11))),
    "tokens": ([1, 77, 331], perceptron),
    "one row": ([1, 1531], perceptron),
}


@dataclass
class Subject:
    name: str
    model: Path
    data: Path

    def samples(self) -> list[dict[str, np.ndarray]]:
        arrays = dict(np.load(self.data))
        return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def generate(folder: Path, shape: str, blocks: int, samples: int) -> Subject:
    (input_shape, block), stem = SHAPES[shape], f"{blocks}-{samples}"
    subject = Subject(shape, folder / f"{stem}.tflite", folder / f"{stem}.npz")
    with subject.model.open("wb") as file:
        network = Network(file, input_shape)
        x = network.input
        for _ in range(blocks):
            x = block(network, x)
        network.finish([x])
    np.savez(subject.data, x=network.random.standard_normal((samples, *input_shape), np.float32))
    return subject


def write_photos(folder: Path, count: int) -> None:
    """Smooth colours with some grain, which take about as long to decode as photographs."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 224, (12, 16, 3), np.uint8))
        pixels = np.asarray(coarse.resize(PHOTO_SIZE))
        grain = random.integers(0, 16, pixels.shape, np.uint8)
        Image.fromarray(pixels.clip(0, 239) + grain).save(folder / f"{index}.jpg", quality=90)


def takes_photos(subject: Subject) -> bool:
    first, *others = Interpreter(str(subject.model)).get_input_details()
    shape = list(first["shape"])
    return not others and len(shape) == 4 and 3 in (shape[1], shape[3])


def xnnpack_seconds(subject: Subject, threads: int) -> float:
    """Loading and a float pass. As in `quantize run`, each thread takes whole samples."""

    def work(samples: list[dict[str, np.ndarray]]) -> None:
        interpreter = Interpreter(str(subject.model), num_threads=1)
        interpreter.allocate_tensors()
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        if len(inputs) == 1:
            ports = dict.fromkeys(samples[0], inputs[0])
        else:
            ports = interpreter.get_signature_runner().get_input_details()
        for sample in samples:
            for name, x in sample.items():
                port = ports[name]
                interpreter.set_tensor(port["index"], x.reshape(port["shape"]))
            interpreter.invoke()
            for output in outputs:
                interpreter.get_tensor(output["index"])

    samples, start = subject.samples(), time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, [samples[first::threads] for first in range(threads)]))
    return time.perf_counter() - start


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


@dataclass
class Bench:
    binary: str
    scratch: Path
    jobs: list[str]
    repeats: int

    def output(self, threads: int) -> Path:
        return self.scratch / f"out-{threads}"

    def prepare(self, job: str, subject: Subject) -> None:
        """Makes the files that the job reads, besides the subject's own."""
        if job == "check":
            small, options = self.scratch / "small", ["--fast", "--quiet"]
            measure(
                self.binary, subject.model, "-o", small, "--calibration", subject.data, *options
            )
        elif job == "images":
            photos = self.scratch / "photos"
            for stale in photos.glob("*.jpg"):
                stale.unlink()
            write_photos(photos, len(subject.samples()))

    def time(self, job: str, subject: Subject, threads: int) -> Usage:
        paths = {name: self.scratch / name for name in ("small", "photos")}
        paths |= {"model": subject.model, "data": subject.data, "out": self.output(threads)}
        arguments = [word.format(**paths) for word in JOBS[job].split()]
        command = self.binary, *arguments, "--quiet", "--threads", threads
        return min((measure(*command) for _ in range(self.repeats)), key=lambda run: run.seconds)

    def commands(self, title: str, subjects: Iterable[Subject]) -> bool:
        """Returns whether the thread count left every output the same."""
        columns = "1 thread, s", "2 threads, s", "Speed-up", "Private MB", "Resident MB", "Bytes"
        heading(title, "Model", "Job", *columns, "Time over XNNPACK's, 1 and 2 threads")
        all_same = True
        for subject in subjects:
            for job in (job for job in self.jobs if job != "images" or takes_photos(subject)):
                self.prepare(job, subject)
                one, two = (self.time(job, subject, threads) for threads in (1, 2))
                verdict = ""
                if "{out}" in JOBS[job]:
                    filecmp.clear_cache()
                    same = filecmp.cmp(self.output(1), self.output(2), shallow=False)
                    verdict, all_same = "same" if same else "DIFFERENT", all_same and same
                times = [f"{x:.2f}" for x in (one.seconds, two.seconds, one.seconds / two.seconds)]
                memory = round(two.private_mb), round(two.resident_mb)
                ratios = self.against_xnnpack(subject, one, two) if job == "run" else ""
                row(subject.name, job, *times, *memory, verdict, ratios)
        return all_same

    def against_xnnpack(self, subject: Subject, *runs: Usage) -> str:
        ratios = (
            run.seconds / min(xnnpack_seconds(subject, threads) for _ in range(self.repeats))
            for threads, run in enumerate(runs, 1)
        )
        return ", ".join(f"{ratio:.2f}" for ratio in ratios)

    def growth(self, title: str, *subjects: Subject) -> None:
        heading(title, "Job", "Seconds", "Ratio", "Private MB", "Ratio")
        for job in (job for job in self.jobs if job in SCALED_JOBS):
            runs = []
            for subject in subjects:
                self.prepare(job, subject)
                runs.append(self.time(job, subject, 2))
            few, many = runs
            row(
                job,
                f"{few.seconds:.2f} to {many.seconds:.2f}",
                f"{many.seconds / few.seconds:.1f}",
                f"{few.private_mb:.0f} to {many.private_mb:.0f}",
                f"{many.private_mb / (few.private_mb or math.nan):.2f}",
            )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--quantize", default="target/release/quantize", help="the binary")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=1, help="report the fastest of this many")
    parser.add_argument("--blocks", type=int, default=4, help="the depth of generated models")
    # By default, enough to fill the refit's working set, after which memory should stop growing.
    parser.add_argument("--samples", type=int, default=400, help="for generated models")
    return parser.parse_args()


def main() -> int:
    arguments, same = parse_arguments(), True
    parts, blocks, samples = arguments.parts, arguments.blocks, arguments.samples
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        bench = Bench(arguments.quantize, scratch, arguments.jobs, arguments.repeats)
        if "models" in parts and arguments.folders:
            given = (
                Subject(folder.name, folder / "model.tflite", folder / "calibration.npz")
                for folder in arguments.folders
            )
            same &= bench.commands("Models", given)
        if "shapes" in parts:
            generated = (generate(scratch, shape, blocks, samples) for shape in SHAPES)
            same &= bench.commands("Generated models", generated)
        sizes = {"samples": (blocks, 10 * samples), "layers": (10 * blocks, samples)}
        for part in (part for part in sizes if part in parts):
            pair = (generate(scratch, "bottlenecks", *s) for s in ((blocks, samples), sizes[part]))
            bench.growth(f"Ten times the {part}", *pair)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
