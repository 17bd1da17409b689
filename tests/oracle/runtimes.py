"""Runs a model on a real runtime, in a child process, as runtimes abort on what they dislike."""

import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection

from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro.python.tflite_micro import runtime as micro

from .model import Arrays

RESOLVERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}
BACKENDS = [*RESOLVERS, "micro"]
PATIENCE_SECONDS = 30


class Refused(Exception):
    """The runtime returned an error, crashed or hung."""


def run(backend: str, model: bytes, samples: list[Arrays], outputs: int) -> list[Arrays]:
    """The outputs for each sample, with state carried from one to the next."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.TemporaryFile() as log:
        arguments = (sender, log.fileno(), backend, model, samples, outputs)
        child = context.Process(target=serve, args=arguments)
        child.start()
        sender.close()
        try:
            answer = receiver.recv() if receiver.poll(PATIENCE_SECONDS) else "it hung"
        except EOFError:
            answer = "it crashed"
        child.kill()
        child.join()
        if isinstance(answer, str):
            log.seek(0)
            raise Refused(" ".join(f"{answer} {log.read().decode(errors='replace')}".split()))
        return answer


def serve(
    sender: Connection, log: int, backend: str, model: bytes, samples: list[Arrays], outputs: int
) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        if backend == "micro":
            sender.send(run_micro(model, samples, outputs))
        else:
            sender.send(run_litert(backend, model, samples))
    except (RuntimeError, ValueError) as error:
        sender.send(str(error))


def run_litert(backend: str, model: bytes, samples: list[Arrays]) -> list[Arrays]:
    interpreter = Interpreter(
        model_content=model, num_threads=1, experimental_op_resolver_type=RESOLVERS[backend]
    )
    interpreter.allocate_tensors()
    results = []
    for sample in samples:
        for detail, values in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(detail["index"], values)
        interpreter.invoke()
        outputs = interpreter.get_output_details()
        results.append([interpreter.get_tensor(detail["index"]) for detail in outputs])
    return results


def run_micro(model: bytes, samples: list[Arrays], outputs: int) -> list[Arrays]:
    interpreter = micro.Interpreter.from_bytes(model, arena_size=1 << 22)
    results = []
    for sample in samples:
        for index, values in enumerate(sample):
            interpreter.set_input(values, index)
        interpreter.invoke()
        results.append([interpreter.get_output(index).copy() for index in range(outputs)])
    return results
