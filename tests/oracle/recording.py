"""What the runtimes make of a case, and the archive that keeps it.

An archive is a zip file of `index.json`, which lists the cases, and `data`, which holds their
models and tensors. Two large members compress far better than many small ones.
"""

import contextlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from . import runtimes
from .model import Arrays, Instance


@dataclass
class Recording:
    instance: Instance
    model: bytes
    # The outputs of each sample, for the roundings "reference" and perhaps "micro".
    expected: dict[str, list[Arrays]]


def run(instance: Instance, backend: str, model: bytes) -> list[Arrays]:
    outputs = len(schema.Model.GetRootAs(model).Subgraphs(0).OutputsAsNumpy())
    return runtimes.run(backend, model, instance.samples, outputs)


def record(instance: Instance) -> Recording:
    case = instance.case
    # TFLite Micro believes the shapes in the file, so LiteRT first corrects a guess at them.
    shapes = [case.operands[0].shape or () for _ in case.results]
    if callable(case.oracle):
        answers = [case.oracle(*instance.operands(sample)) for sample in instance.samples]
        expected = [
            [np.asarray(x, t.storage) for x, t in zip(answer, case.results, strict=True)]
            for answer in answers
        ]
    else:
        expected = run(instance, case.oracle, instance.build(shapes))
    if len(expected[0]) == len(shapes):
        shapes = [output.shape for output in expected[0]]
    recording = Recording(instance, instance.build(shapes), {"reference": expected})
    if case.micro:
        with contextlib.suppress(runtimes.Refused):
            recording.expected["micro"] = run(instance, "micro", recording.model)
    return recording


def error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest error: in steps for integers, and as `Case.tolerance` defines it for floats."""
    if found.shape != expected.shape:
        return np.inf
    if expected.dtype.kind in "iub":
        return float(np.abs(found.astype(float) - expected.astype(float)).max(initial=0))
    found, expected = found.astype(complex), expected.astype(complex)
    differ = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    ordinary = np.abs(expected[np.abs(expected) < 1e30])
    mean = ordinary.sum() / max(ordinary.size, 1)
    with np.errstate(all="ignore"):
        errors = np.abs(found - expected)[differ] / (np.abs(expected)[differ] + mean)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def survey(recording: Recording) -> dict[str, str]:
    """How far each back end is from the oracle, or why it gave no answer."""
    verdicts = {}
    for backend in runtimes.BACKENDS:
        try:
            found = run(recording.instance, backend, recording.model)
        except runtimes.Refused as refusal:
            verdicts[backend] = "crashes" if "it crashed" in str(refusal) else "refuses"
            continue
        runs = zip(found, recording.expected["reference"], strict=True)
        verdicts[backend] = f"{max(max(map(error, *pair)) for pair in runs):.2g}"
    return verdicts


def save(path: Path, recordings: list[Recording]) -> None:
    data, places = bytearray(), dict[bytes, list[int]]()

    def place(content: bytes) -> list[int]:
        if content not in places:
            places[content] = [len(data), len(data) + len(content)]
            data.extend(content)
        return places[content]

    def runs(samples: list[Arrays]) -> list[list[Any]]:
        return [[[x.shape, place(x.tobytes())] for x in sample] for sample in samples]

    # Models resemble each other, so they compress best side by side.
    models = [place(recording.model) for recording in recordings]
    index = [
        {
            "name": recording.instance.name,
            "model": model,
            "tolerance": recording.instance.case.tolerance,
            "steps": recording.instance.case.steps,
            "inputs": runs(recording.instance.samples),
            "expected": {rounding: runs(x) for rounding, x in recording.expected.items()},
        }
        for recording, model in zip(recordings, models, strict=True)
    ]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in ("index.json", json.dumps(index).encode()), ("data", bytes(data)):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)


def stale(path: Path, recordings: list[Recording]) -> list[str]:
    """The names of the cases whose saved recording is missing, left over or different."""
    with zipfile.ZipFile(path) as archive:
        saved = {entry["name"]: entry for entry in json.loads(archive.read("index.json"))}
        data = archive.read("data")

    def same(entries: list[list[Any]], live: list[Arrays], tolerance: float) -> bool:
        if list(map(len, entries)) != list(map(len, live)):
            return False
        return all(
            (tuple(shape), end - start) == (x.shape, x.nbytes)
            and error(np.frombuffer(data[start:end], x.dtype).reshape(shape), x) <= tolerance
            for sample in zip(entries, live, strict=True)
            for (shape, (start, end)), x in zip(*sample, strict=True)
        )

    def current(recording: Recording) -> bool:
        entry, case = saved.pop(recording.instance.name, None), recording.instance.case
        return (
            entry is not None
            and (entry["tolerance"], entry["steps"]) == (case.tolerance, case.steps)
            and data[slice(*entry["model"])] == recording.model
            and same(entry["inputs"], recording.instance.samples, 0)
            and entry["expected"].keys() == recording.expected.keys()
            and all(
                same(entry["expected"][rounding], live, max(case.tolerance, case.steps))
                for rounding, live in recording.expected.items()
            )
        )

    return [r.instance.name for r in recordings if not current(r)] + list(saved)
