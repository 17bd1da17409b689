"""The time and memory that a command takes, on Linux."""

import os
import re
import select
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

SAMPLING_SECONDS = 0.005


@dataclass
class Usage:
    seconds: float
    # The peak of RssAnon, which leaves out mapped files: the kernel can drop their pages.
    private_mb: float
    resident_mb: float


def measure(*command: object) -> Usage:
    """Runs the command to its end, and raises `CalledProcessError` if it fails."""
    start, peaks = time.perf_counter(), {"RssAnon": 0.0, "VmHWM": 0.0}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        # The descriptor becomes readable at the exit, so sampling does not blur the time.
        exited = os.pidfd_open(process.pid)
        while not select.select([exited], [], [], SAMPLING_SECONDS)[0]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for field, kib in re.findall(r"(RssAnon|VmHWM):\s*(\d+)", status):
                peaks[field] = max(peaks[field], int(kib) * 1024 / 1e6)
        seconds = time.perf_counter() - start
        os.close(exited)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Usage(seconds, peaks["RssAnon"], peaks["VmHWM"])
