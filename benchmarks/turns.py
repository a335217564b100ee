"""Prepare problems side by side, each in a process of its own, and then time them one at a time.

A problem that fails, hangs or faults the card thus costs only its own row.
"""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Row = dict[str, Any]
"""A row has a problem's figures, or under `failed` the cause of their absence."""
Prepare = Callable[[str, Path], Callable[[], Row]]
"""This takes a problem's name and a scratch folder, and returns the function that times it."""

CACHES = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
NO_CACHES = {"MIXR_CACHE": "", "MIXR_TUNING": "", "CUDA_CACHE_DISABLE": "1"}
SECONDS_TO_EXIT = 2
SLOW_IMPORTS = ["onnxscript.optimizer", "timm", "torch._dynamo", "transformers.modeling_utils"]
"""Each process is forked from one that has imported these, and has not touched the card."""


def take_turns(
    names: Sequence[str], prepare: Prepare, jobs: int, seconds: float, imports: Sequence[str] = ()
) -> Iterator[tuple[str, Row]]:
    """Yield each problem's row. Each may take so many seconds to prepare, and again to be timed."""
    multiprocessing.get_context("forkserver").set_forkserver_preload([*imports] or SLOW_IMPORTS)
    for start in range(0, len(names), jobs):
        with tempfile.TemporaryDirectory(prefix="mixr-benchmark-") as scratch:
            yield from _run_round(names[start : start + jobs], prepare, Path(scratch), seconds)


def _run_round(
    names: Sequence[str], prepare: Prepare, scratch: Path, seconds: float
) -> Iterator[tuple[str, Row]]:
    context, pipes, processes = multiprocessing.get_context("forkserver"), {}, {}
    try:
        for name in names:
            pipes[name], theirs = context.Pipe()
            processes[name] = context.Process(
                target=_serve, args=(prepare, name, scratch / name, theirs)
            )
            processes[name].start()
            theirs.close()
        deadline, ready = time.monotonic() + seconds, []
        for name in names:
            if "failed" in (row := _receive(pipes[name], deadline - time.monotonic())):
                processes[name].kill()
                yield name, row
            else:
                ready.append(name)
        for name in ready:
            if "failed" in (row := _receive(pipes[name], seconds, request="time it")):
                processes[name].kill()
            yield name, row
    finally:
        for pipe in pipes.values():
            pipe.close()
        deadline = time.monotonic() + SECONDS_TO_EXIT
        for process in processes.values():
            process.join(max(0, deadline - time.monotonic()))
            process.kill()


def _receive(pipe: Connection, seconds: float, request: str | None = None) -> Row:
    try:
        if request:
            pipe.send(request)
        return pipe.recv() if pipe.poll(max(seconds, 0)) else {"failed": "it ran out of time"}
    except (EOFError, OSError):
        return {"failed": "its process died"}


def _serve(prepare: Prepare, name: str, folder: Path, pipe: Connection) -> None:
    folder.mkdir()
    os.environ |= dict.fromkeys(CACHES, str(folder)) | NO_CACHES
    try:
        measure = prepare(name, folder)
        pipe.send({})
        pipe.recv()
        pipe.send(measure())
        pipe.poll(None)  # Its exit would disturb the timing of the next, so it waits for the rest.
    except Exception as error:
        pipe.send({"failed": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"})
