"""Turns data in the forms that users have into the few that `src/python/arguments.rs` takes."""

import itertools
import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from ._errors import InvalidError


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


Path: TypeAlias = str | os.PathLike[str]
Bytes: TypeAlias = bytes | bytearray | memoryview
Data: TypeAlias = Path | SupportsArray | Iterable[Any] | Callable[[], Iterable[Any]]

# An input's name or position; none leaves it to the data to say.
Key: TypeAlias = str | int | None
# NumPy's name for the type, the shape, and the elements.
Array: TypeAlias = tuple[str, tuple[int, ...], Any]
# A file or folder, an array whose first axis runs over samples, or one array for each sample.
Source: TypeAlias = Path | Array | list[Array]

MOST_THREADS = 1024


@dataclass
class Request:
    sources: list[tuple[Key, Source]]
    labels: Source | None
    samples: int | None
    threads: int
    options: str


def request(data: Data | None, options: Mapping[str, Any]) -> Request:
    given = {name: value for name, value in options.items() if value is not None}
    samples, threads = _count(given, "samples", 2**32), _count(given, "threads", MOST_THREADS)
    labels = given.pop("labels", None)
    return Request(
        labels=labels if labels is None or _is_path(labels) else _array(labels),
        samples=samples,
        threads=threads or 0,
        options=json.dumps(given, default=_plain, allow_nan=False),
        sources=[] if data is None else _sources(data, None, samples),
    )


def _count(options: dict[str, Any], name: str, most: int) -> int | None:
    if name not in options:
        return None
    count = operator.index(options.pop(name))
    if not 1 <= count <= most:
        raise InvalidError(f"{name}: {count} is not between 1 and {most}")
    return count


def _plain(value: Any) -> Any:
    """A path or a NumPy value, in types that JSON has."""
    if _is_path(value):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"an option cannot be of type {type(value).__name__}")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _sources(data: Any, key: Key, limit: int | None) -> list[tuple[Key, Source]]:
    if _is_path(data):
        return [(key, data)]
    if hasattr(data, "__array__"):
        return [(key, _array(data))]
    if isinstance(data, Mapping) and key is None:
        sources = [s for name, part in data.items() for s in _sources(part, _key(name), limit)]
    elif isinstance(data, Iterable) and not isinstance(data, Bytes):
        sources = _collected(data, key, limit)
    elif callable(data):
        return _sources(data(), key, limit)
    else:
        raise TypeError(
            "data must be a path, an array, a dict of those, an iterable of samples or a function "
            f"that returns one, not {type(data).__name__}"
        )
    if not sources:
        raise InvalidError("the data holds no samples; a generator can be used only once")
    return sources


def _collected(samples: Iterable[Any], key: Key, limit: int | None) -> list[tuple[Key, Source]]:
    # A generator may refill one array for every sample, and may never end.
    copy = not isinstance(samples, list | tuple)
    paths: list[tuple[Key, Source]] = []
    arrays: dict[Key, list[Array]] = {}
    for sample in samples if isinstance(samples, Sized) else itertools.islice(samples, limit):
        for name, value in _inputs(sample) if key is None else [(key, sample)]:
            if _is_path(value):
                paths.append((name, value))
            else:
                arrays.setdefault(name, []).append(_array(value, copy))
    if paths and arrays:
        raise InvalidError("the samples must be all paths or all arrays")
    return paths or list(arrays.items())


def _inputs(sample: Any) -> Iterable[tuple[Key, Any]]:
    """One sample's values, in any form that TensorFlow's `representative_dataset` may yield."""
    match sample:
        case Mapping():
            return [(_key(name), value) for name, value in sample.items()]
        case [str(signature), Mapping() as values]:
            return [(f"{signature}/{name}", value) for name, value in values.items()]
        case list() | tuple() if not all(isinstance(value, int | float) for value in sample):
            return enumerate(sample)
        case _:
            return [(None, sample)]


def _key(name: object) -> Key:
    if isinstance(name, str) or (isinstance(name, int) and name >= 0):
        return name
    raise TypeError(f"an input is given by its name or its position, not by {name!r}")


def _array(value: Any, copy: bool = False) -> Array:
    # Imported late, as the `quantize` command has no use for it.
    import numpy as np

    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise InvalidError(f"expected an array of numbers, found one of {array.dtype}")
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=copy)
    return array.dtype.name, array.shape, array.reshape(-1).view(np.uint8)
