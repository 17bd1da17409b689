"""Turns off one tuned rule at a time, and prints what that costs as a Markdown table.

    python -m benches.ablation FOLDER... [--rules NAME...]

Each rule is tried in the jobs that it can affect, on every model. A row gives the change in the
test set's SQNR, as a mean and at its worst and best, and the mean change in size. The numbers are
those of `src/quantizer/tuning.rs`. See `judging.py` for the folders.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from .judging import quantize, sqnr_db

JOBS = {
    "int8": "--calibration {data}",
    "strict": "--calibration {data} --integer-only",
    "few": "--calibration {data} --integer-only --samples 24",
    "one": "--calibration {data} --integer-only --samples 1",
    "int16": "--calibration {data} --activations int16 --samples 24",
    "int4": "--calibration {data} --weights int4",
    "blocks": "--calibration {data} --weights int4 --block-size 32",
    "dynamic": "--calibration {data} --activations dynamic",
    "no data": "",
}
# The value at which each rule does nothing, or the plainest one, and the job that shows it.
RULES = {
    "clip_weight": ("1e6", "strict"),
    "unseen_weight": ("0", "one"),
    "most_room": ("0", "one"),
    "wary_factor": ("1", "one"),
    "scarce_samples": ("0", "few"),
    "input_shrinkage": ("2", "strict"),
    "softmax_margin": ("1e6", "strict"),
    "int16_headroom": ("1", "int16"),
    "least_passing": ("0", "strict"),
    "least_channel_share": ("1e-6", "few"),
    "channel_reach": ("0", "few"),
    "weight_error_factor": ("1", "strict"),
    "relu6_headroom": ("1", "strict"),
    "smoothing_strength": ("0", "dynamic"),
    "sub_byte_smoothing_strength": ("0", "blocks"),
    "token_damping": ("0.01", "blocks"),
    "refit_step": ("1", "int4"),
    "scarcity_damping": ("0", "int4"),
    "gptq_scale_step": ("0", "int4"),
    "delicate_depth": ("0", "int4"),
    "int4_allowance": ("0", "int4"),
    "benefit_of_doubt": ("1", "few"),
    "small_layer_allowance": ("0", "no data"),
    "probed_allowance": ("0", "no data"),
    "refit_residue": ("1", "int8"),
    "node_cost": ("1e-9", "int8"),
    "floor_refit_db": ("1e6", "int8"),
    "trial_allowance": ("0", "int8"),
}


@cache
def outcome(binary: Path, folder: Path, job: str, tune: str, limit: int) -> tuple[float, int]:
    """The SQNR and the size."""
    flags = JOBS[job].format(data=folder / "calibration.npz").split()
    result = quantize(binary, folder, [*flags, *(["--tune", tune] if tune else [])])
    assert result, (folder, job, tune)
    return sqnr_db(folder, result, limit), len(result.model)


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn off one tuned rule at a time.")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--binary", type=Path, default=Path("target/release/quantize"))
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--limit", type=int, default=200, help="test samples for each model")
    args = parser.parse_args()
    print("| Rule | Set to | Job | Mean, dB | Worst | Best | Size |\n|---|---|---|--:|--:|--:|--:|")
    with ThreadPoolExecutor(2) as pool:
        for rule in args.rules:
            value, job = RULES[rule]
            cases = itertools.product(["", f"{rule}={value}"], args.folders)
            runs = [pool.submit(outcome, args.binary, f, job, t, args.limit) for t, f in cases]
            usual, without = np.array([run.result() for run in runs]).reshape(2, -1, 2)
            gains = without[:, 0] - usual[:, 0]
            growth = np.mean(without[:, 1] / usual[:, 1]) - 1
            figures = f"{gains.mean():+.1f} | {gains.min():+.1f} | {gains.max():+.1f}"
            print(f"| `{rule}` | {value} | {job} | {figures} | {growth:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
