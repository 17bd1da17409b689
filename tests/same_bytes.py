"""Shows that two builds of `quantize` behave alike, as a refactoring must leave them.

usage: python -m tests.same_bytes OLD_BINARY NEW_BINARY [FOLDER ...]

Both binaries run each job in a folder of their own. The files that they write, their `--json` output,
their messages and their exit status must be equal. The corpus is the digits model under every kind of
option, and a few jobs on each FOLDER that holds `model.tflite`, `calibration.npz` and `test.npz`.
No hashes are stored, since float results may depend on the CPU.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DIGITS = Path(__file__).resolve().parent.parent / "models/digits"

WITHOUT_SAMPLES = [
    "",
    "--weights int4",
    "--weights fp16",
    "--weights int4 --block-size 32",
    "--activations float --per-tensor",
    "--recipe dynamic_wi4_afp32",
    "--max-size 35kB",
    "--integer-only",
]
WITH_SAMPLES = [
    "",
    "--fast",
    "--weights int4",
    "--target micro",
    "--min-sqnr 30",
    # The rest is for the digits alone.
    "--samples 5",
    "--samples 24",
    "--weights int2",
    "--weights int4 --block-size 32",
    "--activations int8 --per-tensor",
    "--activations int16 --io int16",
    "--activations dynamic",
    "--activations float",
    "--integer-only --io uint8,int8",
    "--integer-only --min-sqnr 40",
    "--target ethos-u",
    "--min-sqnr 55",
    "--min-sqnr 95",
    "--max-size 30kB",
    "--max-size 1kB",
    "--ranges minmax",
    "--ranges percentile:99.9",
    "--ranges entropy",
    "--range image=0,2",
    "--keep-float hidden",
    "--recipe static_wi8_ai16",
    "--report page.html",
]
SHARED_JOBS = 5


def jobs(folder: Path) -> Iterator[list[str]]:
    """Sequences of commands. Later ones may read what earlier ones wrote."""
    model = folder / "model.tflite"
    samples = f"--calibration {folder / 'calibration.npz'}"
    quantize = f"{model} -o out.tflite --save-recipe recipe.json"
    check = f"check {model} out.tflite --data {folder / 'test.npz'} --samples 16"
    is_digits = folder == DIGITS
    for flags in WITHOUT_SAMPLES if is_digits else WITHOUT_SAMPLES[:2]:
        yield [f"{quantize} {flags}", "inspect out.tflite"]
    for flags in WITH_SAMPLES if is_digits else WITH_SAMPLES[:SHARED_JOBS]:
        yield [f"{quantize} {samples} {flags}", check]
    yield [
        f"calibrate {model} {samples} -o saved.stats",
        f"{quantize} --statistics saved.stats",
        f"{check} --layers --min-sqnr 20",
        f"run out.tflite --data {folder / 'test.npz'} --samples 4 -o outputs.npz",
    ]
    if is_digits:
        labelled = f"--calibration {folder / 'test.npz'} --labels {folder / 'labels.npy'}"
        yield [f"{quantize} {labelled} --max-drop 3"]


def behaviour(binary: Path, commands: list[str]) -> dict[str, object]:
    """All that a user could see of these commands."""
    seen: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for at, command in enumerate(commands):
            arguments = [str(binary), *command.split(), "--json", "--threads", "1"]
            done = subprocess.run(arguments, cwd=scratch, capture_output=True, check=False)
            seen[f"the exit status of command {at}"] = done.returncode
            seen[f"the output of command {at}"] = done.stdout
            seen[f"the messages of command {at}"] = done.stderr
        for path in Path(scratch).iterdir():
            seen[path.name] = hashlib.sha256(path.read_bytes()).digest()
    return seen


def differences(old: Path, new: Path, commands: list[str]) -> list[str]:
    before = behaviour(old, commands)
    after = behaviour(new, commands)
    return sorted(key for key in before | after if before.get(key) != after.get(key))


def main() -> int:
    parser = argparse.ArgumentParser(description="Show that two builds behave alike.")
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("folders", type=Path, nargs="*")
    args = parser.parse_args()
    folders = [DIGITS, *(folder.resolve() for folder in args.folders)]
    corpus = [job for folder in folders for job in jobs(folder)]
    old = args.old.resolve()
    new = args.new.resolve()
    failed = 0
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda job: differences(old, new, job), corpus)
        for job, found in zip(corpus, results, strict=True):
            if found:
                failed += 1
                print(f"quantize {job[0]}\n  differs in {', '.join(found)}", flush=True)
    print(f"{len(corpus) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
