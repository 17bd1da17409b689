"""Counts how often what `quantize` promises holds on test data, and prints Markdown tables.

    python -m benches.promises FOLDER...                 budgets and bounds
    python -m benches.promises FOLDER... --parts bounds

budgets  `--min-sqnr` 12 dB under, 4 under and 2 over what int8 reaches, on random subsets of the
         calibration samples. At least 90% of the jobs that succeed must hold, and none of the
         easiest ones on the most samples may be refused.
bounds   The default job's lower bound may be at most 1 dB above the test set's figure.

The exit status is 1 if either fails. See `judging.py` for the folders.
"""

import argparse
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .judging import load, quantize, sqnr_db

COUNTS = [30, 60, 100]
OFFSETS_DB = [-12, -4, 2]
LEAST_SHARE = 0.9
TOLERANCE_DB = 1


@dataclass
class Run:
    folder: Path
    count: int
    offset_db: int
    surplus_db: float | None
    """Over the budget, on the test set. None if the job was refused."""


def calibration(folder: Path) -> list[str]:
    return ["--calibration", str(folder / "calibration.npz")]


def budget_runs(binary: Path, folder: Path, subsets: int) -> list[Run]:
    int8 = quantize(binary, folder, calibration(folder))
    assert int8
    reached_db = sqnr_db(folder, int8)
    arrays = load(folder / "calibration.npz")
    total = len(next(iter(arrays.values())))
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "subset.npz"
        for count, seed in itertools.product(COUNTS, range(subsets)):
            picks = np.random.default_rng([count, seed]).permutation(total)[:count]
            np.savez(path, **{name: array[picks] for name, array in arrays.items()})
            for offset_db in OFFSETS_DB:
                budget_db = round(reached_db + offset_db, 1)
                flags = ["--calibration", str(path), "--min-sqnr", str(budget_db)]
                result = quantize(binary, folder, flags)
                surplus_db = sqnr_db(folder, result) - budget_db if result else None
                runs.append(Run(folder, count, offset_db, surplus_db))
    return runs


def budgets(binary: Path, folders: list[Path], subsets: int) -> bool:
    with ThreadPoolExecutor() as pool:
        by_model = list(pool.map(lambda folder: budget_runs(binary, folder, subsets), folders))
    every = list(itertools.chain(*by_model))
    print("| Model | Jobs | Refused | Held | Median surplus, dB |\n|---|--:|--:|--:|--:|")
    names = [f"`{folder.name}`" for folder in folders]
    for name, runs in zip([*names, "All"], [*by_model, every], strict=True):
        surpluses = np.array([run.surplus_db for run in runs if run.surplus_db is not None])
        refused = len(runs) - len(surpluses)
        held = (surpluses >= 0).sum()
        print(f"| {name} | {len(runs)} | {refused} | {held} | {np.median(surpluses):.1f} |")
    easy = [run for run in every if (run.count, run.offset_db) == (COUNTS[-1], OFFSETS_DB[0])]
    return held >= LEAST_SHARE * len(surpluses) and all(run.surplus_db is not None for run in easy)


def bounds(binary: Path, folders: list[Path]) -> bool:
    print("| Model | Lower bound, dB | Test set, dB |\n|---|--:|--:|")
    excesses = []
    for folder in folders:
        result = quantize(binary, folder, calibration(folder))
        assert result
        truth_db = sqnr_db(folder, result)
        excesses.append(result.lower_bound_db - truth_db)
        print(f"| `{folder.name}` | {result.lower_bound_db:.1f} | {truth_db:.1f} |", flush=True)
    return max(excesses) <= TOLERANCE_DB


def main() -> int:
    parser = argparse.ArgumentParser(description="Count how often promises hold.")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--binary", type=Path, default=Path("target/release/quantize"))
    parser.add_argument("--parts", nargs="+", default=["budgets", "bounds"])
    parser.add_argument("--subsets", type=int, default=2, help="for each number of samples")
    args = parser.parse_args()
    held = []
    if "budgets" in args.parts:
        held.append(budgets(args.binary, args.folders, args.subsets))
    if "bounds" in args.parts:
        held.append(bounds(args.binary, args.folders))
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
