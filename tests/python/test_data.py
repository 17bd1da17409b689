import itertools
import tracemalloc

import numpy as np
import pytest

import tflite_quantize as tq


class Foreign:
    """A tensor of another framework."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def refilled(images):
    sample = np.empty_like(images[0])
    for image in images:
        sample[...] = image
        yield [sample]


FORMS = {
    "array": lambda x: x,
    "Fortran order": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=0)[::2],
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(float),
    "foreign array": Foreign,
    "by name": lambda x: {"image": x},
    "by position": lambda x: {0: x},
    "samples by name": lambda x: {"image": list(x)},
    "list": list,
    "iterator": iter,
    "plain numbers": lambda x: x.reshape(len(x), -1).tolist(),
    "function of lists": lambda x: lambda: ([one] for one in x),
    "function of tuples": lambda x: lambda: ((Foreign(one),) for one in x),
    "function of dicts": lambda x: lambda: ({"image": one} for one in x),
    "function of signatures": lambda x: lambda: (("serving_default", {"image": one}) for one in x),
    "one array refilled": refilled,
}


@pytest.fixture(scope="module")
def expected(command, model, digits):
    return command(model, "-o", "/dev/stdout", "--calibration", digits / "calibration.npz")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_bytes_of_the_command(form, model, images, expected):
    assert bytes(tq.quantize(model, calibration=FORMS[form](images))) == expected


def test_paths(model, digits, images, expected, tmp_path):
    whole, halves = digits / "calibration.npz", [tmp_path / "a.npy", tmp_path / "b.npy"]
    for path, half in zip(halves, np.split(images, 2), strict=True):
        np.save(path, half)
    with np.load(whole) as archive:
        for data in whole, str(whole), {"image": whole}, halves, archive:
            assert bytes(tq.quantize(model, data)) == expected


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_models_in_memory(kind, model, images, expected):
    assert bytes(tq.quantize(kind(model.read_bytes()), images)) == expected


def test_arrays_are_not_copied(model, images):
    many = np.tile(images, (100, *[1] * (images.ndim - 1)))
    tracemalloc.start()
    tq.run(model, many, samples=4)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < many.nbytes / 10


def test_samples_ends_an_endless_generator(model, images):
    (scores,) = tq.run(model, itertools.cycle(images), samples=300).values()
    assert len(scores) == 300


def test_a_generators_exception_comes_through(model, images):
    def broken():
        yield [images[0]]
        raise KeyError("lost")

    with pytest.raises(KeyError, match="lost"):
        tq.quantize(model, broken)


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        (7, TypeError, "not int"),
        (b"bytes", TypeError, "not bytes"),
        ({1.5: np.zeros(1)}, TypeError, "name or its position"),
        (iter([]), tq.InvalidError, "no samples"),
        ({}, tq.InvalidError, "no samples"),
        (np.zeros((0, 8, 8, 1)), tq.InvalidError, "no samples"),
        (np.zeros((3, 9, 9)), tq.InvalidError, r"takes \[., 8, 8, 1\]"),
        (np.array(["a"]), tq.InvalidError, "array of numbers"),
        ({"picture": np.zeros((3, 8, 8, 1))}, tq.InvalidError, "`picture` is not among"),
        ("missing.npz", tq.FileError, "missing.npz"),
    ],
)
def test_bad_data(data, kind, words, model):
    with pytest.raises(kind, match=words):
        tq.quantize(model, data)
