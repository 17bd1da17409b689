"""Records what the real runtimes compute for each case. See README.md."""

import argparse
import importlib
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .model import Instance
from .recording import Recording, record, save, stale, survey
from .runtimes import Refused

HERE = Path(__file__).parent
EXPORTED_SAMPLES = {"calibration": 64, "test": 32}


def instances(family: str) -> Iterator[Instance]:
    """The cases of a family, numbered within each operator and type."""
    seen = Counter[str]()
    for case in importlib.import_module(f".cases.{family}", __package__).cases():
        data = next((t for t in case.operands if t.role == "input"), case.results[0])
        stem = "-".join(filter(None, [case.op, data.dtype, case.label]))
        seen[stem] += 1
        yield Instance(f"{stem}-{seen[stem]}", case)


def export(recording: Recording, folder: Path) -> None:
    """Writes a float case as a model with samples to calibrate and to test on."""
    instance, case = recording.instance, recording.instance.case
    names = [f"input_{i}" for i, t in enumerate(case.operands) if t.role == "input"]
    is_float = any(t.dtype == "float32" for t in case.operands)
    if not names or not is_float or any(t.scale is not None for t in case.operands):
        return
    folder /= instance.name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.tflite").write_bytes(recording.model)
    for purpose, count in EXPORTED_SAMPLES.items():
        columns = zip(*(instance.sample() for _ in range(count)), strict=True)
        arrays = {name: np.stack(column) for name, column in zip(names, columns, strict=True)}
        np.savez(folder / f"{purpose}.npz", allow_pickle=False, **arrays)


def process(family: str, arguments: argparse.Namespace) -> list[str]:
    """Does what the command line asks for one family, and returns what went wrong."""
    recordings, failures = [], []
    for instance in instances(family):
        if not re.search(arguments.only or "", instance.name):
            continue
        try:
            recordings.append(record(instance))
        except Refused as refusal:
            failures.append(f"{instance.name}: {instance.case.oracle} gave no answer: {refusal}")
    archive = HERE / "recorded" / f"{family}.zip"
    if arguments.survey:
        for recording in recordings:
            verdicts = (f"{backend} {verdict:8}" for backend, verdict in survey(recording).items())
            print(f"{recording.instance.name:44}", *verdicts)
    elif arguments.export:
        for recording in recordings:
            export(recording, arguments.export)
    elif arguments.check:
        failures += [f"{name}: the recording is out of date" for name in stale(archive, recordings)]
    else:
        archive.parent.mkdir(exist_ok=True)
        save(archive, recordings)
        print(f"{family}: {len(recordings)} cases in {archive.stat().st_size // 1000} kB")
    return failures


def main() -> int:
    families = sorted(path.stem for path in (HERE / "cases").glob("[a-z]*.py"))
    parser = argparse.ArgumentParser(prog="python -m tests.oracle", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(families)}; default all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="compare recordings with the runtimes")
    mode.add_argument("--survey", action="store_true", help="print the error of every back end")
    mode.add_argument("--export", type=Path, metavar="DIR", help="write float cases with samples")
    parser.add_argument("--only", metavar="REGEX", help="the cases to survey or export")
    arguments = parser.parse_args()
    if arguments.only and not (arguments.survey or arguments.export):
        parser.error("--only needs --survey or --export, as an archive holds a whole family")
    failures = [f for family in arguments.families or families for f in process(family, arguments)]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
