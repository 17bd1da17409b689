"""The tests run on the installed package: `pip install .`, then `pytest`."""

import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

DIGITS = Path(__file__).parents[2] / "models/digits"


@pytest.fixture(scope="session")
def digits():
    return DIGITS


@pytest.fixture(scope="session")
def model():
    return DIGITS / "model.tflite"


@pytest.fixture(scope="session")
def images():
    return np.load(DIGITS / "calibration.npz")["image"]


@pytest.fixture(scope="session")
def command():
    """Runs the `quantize` that the package installed, and returns its standard output."""

    def run(*arguments, status=0):
        program = Path(sysconfig.get_path("scripts"), "quantize")
        done = subprocess.run([program, *map(str, arguments)], capture_output=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout

    return run
