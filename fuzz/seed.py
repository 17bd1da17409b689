"""Fills fuzz/corpus with sound files for the fuzzers to start from."""

import json
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).parent


def models() -> Iterator[bytes]:
    for path in sorted(HERE.parent.glob("tests/oracle/recorded/*.zip")):
        with zipfile.ZipFile(path) as archive:
            data = archive.read("data")
            for case in json.loads(archive.read("index.json")):
                yield data[slice(*case["model"])]


def bundle(model: bytes) -> bytes:
    """A bundle of one model. In its header, each table follows its own list of field offsets."""
    begin = 112
    root = struct.pack("<I4HiI", 12, 8, 8, 0, 4, 8, 12)
    listing = struct.pack("<4HiI", 6, 8, 4, 0, 8, 4)
    entries = struct.pack("<II", 1, 16)
    entry = struct.pack("<6HiIQQ", 12, 24, 0, 8, 16, 4, 12, 3, begin, begin + len(model))
    return struct.pack("<8sI12xQ", b"LITERTLM", 1, begin) + root + listing + entries + entry + model


def recipes() -> Iterator[bytes]:
    weights = {"num_bits": 4, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT"}
    activations = {"num_bits": 8, "symmetric": False, "granularity": "TENSORWISE", "dtype": "INT"}
    dynamic = {"weight_tensor_config": weights, "compute_precision": "INTEGER"}
    forms = [
        dynamic,
        dynamic | {"activation_tensor_config": activations, "min_weight_elements": 16},
        dynamic | {"weight_tensor_config": weights | {"granularity": "BLOCKWISE_32"}},
        dynamic | {"compute_precision": "FLOAT", "explicit_dequantize": True},
    ]
    skip = {"regex": "(?!a)[b-d]+;$", "operation": "CONV_2D", "algorithm_key": "no_quantize"}
    for form in forms:
        rule = {"regex": ".*", "operation": "*", "algorithm_key": "min_max_uniform_quantize"}
        rules = [rule | {"op_config": form}, skip]
        yield json.dumps(rules).encode()
        yield json.dumps({"default": rules}).encode()


def main() -> None:
    corpora = {
        "model": models(),
        "bundle": [bundle(next(models()))],
        "recipe": recipes(),
        "statistics": [b'{"model_qsvs": {"x": {"min": [[-Infinity]], "max": [1.5]}}}'],
    }
    for target, files in corpora.items():
        folder = HERE / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(files):
            (folder / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main()
