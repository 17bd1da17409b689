import json
import re
import runpy
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tflite_quantize as tq
from tflite_quantize import _keywords


@pytest.fixture(scope="module")
def small(model, images):
    return tq.quantize(model, images)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"weights": "int4", "threads": 1}, "--weights int4"),
        ({"target": "micro", "fast": True, "io": None}, "--target micro --fast"),
        ({"keep_float": "hidden", "samples": np.int64(50)}, "--keep-float hidden --samples 50"),
        ({"max_size": "1MB"}, "--max-size 1MB"),
        ({"max_size": 1e6, "min_sqnr": np.float32(20)}, "--max-size 1MB --min-sqnr 20"),
    ],
)
@pytest.mark.filterwarnings("ignore::tflite_quantize.QuantizationWarning")
def test_options_are_the_commands(options, flags, command, model, digits, images, tmp_path):
    out, data = tmp_path / "out.tflite", digits / "calibration.npz"
    printed = command(model, "-o", out, "--calibration", data, "--json", *flags.split())
    quantized = tq.quantize(model, images, **options)
    assert (bytes(quantized), quantized.summary) == (out.read_bytes(), json.loads(printed))


@pytest.mark.parametrize(
    ("job", "typed"),
    [([], "Quantize"), (["check"], "Check"), (["run"], "Run"), (["calibrate"], "Data")],
)
def test_the_types_list_every_option(job, typed, command):
    flags = re.findall(r"^ +(?:-\w, )?--([\w-]+)", command(*job, "-h").decode(), re.MULTILINE)
    not_keywords = "help version json quiet output calibration data section random junit report"
    expected = {flag.replace("-", "_") for flag in flags} - {*not_keywords.split(), "save_recipe"}
    assert set(getattr(_keywords, f"{typed}Options").__annotations__) == expected


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"wieghts": "int4"}, TypeError, "wieghts"),
        ({"weights": "int5"}, ValueError, "weights: .*int5.*int8"),
        ({"max_size": "large"}, ValueError, "max_size: `large` is not a size"),
        ({"normalize": "odd"}, ValueError, "normalize: `odd`"),
        ({"threads": 0}, ValueError, "threads: 0"),
        ({"max_size": 100}, tq.BudgetError, "100 B"),
    ],
)
def test_bad_options(options, kind, words, model, images):
    with pytest.raises(kind, match=words):
        tq.quantize(model, images, **options)


def test_bad_models():
    with pytest.raises(tq.InvalidError, match="not a TFLite model"):
        tq.quantize(b"GGUF")
    with pytest.raises(OSError, match=r"missing\.tflite"):
        tq.inspect("missing.tflite")
    with pytest.raises(TypeError, match="not object"):
        tq.quantize(object())


def test_doubts_become_warnings(model, images):
    with pytest.warns(tq.QuantizationWarning, match="dB") as caught:
        tq.quantize(model, images, fast=True, range="image=0,1000")
    assert caught[0].filename == __file__


def test_saved_files(small, model, images, tmp_path):
    small.save(tmp_path / "small.tflite")
    small.save_report(tmp_path / "page.html")
    small.save_recipe(tmp_path / "recipe.json")
    assert (tmp_path / "small.tflite").read_bytes() == bytes(small)
    assert "own_sqnr_db" in (tmp_path / "page.html").read_text(encoding="utf-8")
    replayed = tq.quantize(model, images, recipe=tmp_path / "recipe.json")
    assert replayed.summary["forms"] == small.summary["forms"]


def test_check(small, command, model, digits, tmp_path):
    data, labels = digits / "test.npz", digits / "labels.npy"
    small.save(path := tmp_path / "small.tflite")
    arguments = "check", model, path, "--data", data, "--labels", labels, "--max-drop", 2
    found = tq.check(model, small, data, labels=np.load(labels), max_drop=2)
    assert found and found == json.loads(command(*arguments, "--json"))
    assert str(found) == command(*arguments).decode().rstrip()
    assert not tq.check(model, small, data, min_sqnr=90, kernels="micro")
    command(*arguments, "--min-sqnr", 90, status=1)
    with pytest.raises(TypeError, match="min_snr"):
        tq.check(model, small, data, min_snr=20)


def test_run(command, model, digits, images, tmp_path):
    tq.quantize(model, images, io="int8").save(path := tmp_path / "small.tflite")
    command("run", path, "--data", digits / "calibration.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as expected:
        np.testing.assert_array_equal(
            tq.run(path, images)["scores"], expected["scores"], strict=True
        )


def test_outputs_of_different_shapes_stay_apart():
    short, long = tq._stacked("uint8", [[1, 2], [1, 3]], bytearray(range(5)))
    assert (short.tolist(), long.tolist()) == ([[0, 1]], [[2, 3, 4]])


def test_calibrate_and_inspect(model, images, command, tmp_path):
    assert tq.calibrate(model, images, tmp_path / "stats")["samples"] == len(images)
    tq.quantize(model, statistics=tmp_path / "stats").save(path := tmp_path / "small.tflite")
    assert tq.inspect(path) == json.loads(command("inspect", path, "--json"))


def test_ctrl_c_ends_a_job_while_other_threads_run(model, images, tmp_path):
    np.save(tmp_path / "many.npy", np.concatenate([images] * 100))
    hours_of_work = [tmp_path / "many.npy"] * 5000
    # A shell starts background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer can fire only if the job has released the GIL.
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        tq.check(model, model, hours_of_work)
    assert tq.check(model, model, images, min_sqnr=90)


def test_the_documented_example(digits, tmp_path, monkeypatch):
    page = (digits.parents[1] / "docs/python.md").read_text(encoding="utf-8")
    (tmp_path / "models").symlink_to(digits.parent)
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(page.split("```python")[1].split("```")[0])
    runpy.run_path("example.py")
    assert tq.inspect("small.tflite")
