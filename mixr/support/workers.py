"""Work that can abort or hang runs in long-lived worker processes. Each message is a line of JSON.

The workers are plain subprocesses: `multiprocessing` would import the user's script again, and
cannot start inside a daemon.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from mixr.support import forks
from mixr.support.errors import Error, describe_os_error

Message = dict[str, Any]
MAX_TIMEOUT = 365 * 86400
"""This is a year, in seconds. A timer overflows on far longer waits."""


class Worker:
    """A worker is the process `python -m module`, where the module calls `serve`."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), *sys.path]))
        try:
            self.log = _open_log()
            # Popen waits for a pipe to close, and a child that was forked meanwhile would hold it.
            with forks.fork_guard:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self.log,
                    env={**os.environ, **(environment or {}), "PYTHONPATH": paths},
                    start_new_session=True,  # Ctrl-C is for the parent, which then stops it.
                )
        except OSError as error:
            raise Error(f"cannot start a worker process: {describe_os_error(error)}") from None

    def request(self, request: Message, seconds: float | None = None) -> Message:
        """Send a request and wait for its reply.

        If the worker dies, or is killed after `seconds`, the reply has an `error`. If it died by
        itself, the reply also has `died`.
        """
        assert self.process.stdin and self.process.stdout
        timed_out = threading.Event()

        def kill() -> None:
            timed_out.set()
            self.process.kill()

        watchdog = threading.Timer(min(seconds or 0, MAX_TIMEOUT), kill)
        watchdog.daemon = True
        try:
            if seconds:
                watchdog.start()
            with suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
            reply = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if timed_out.is_set():
            return {"error": f"it did not end within {seconds:g} s"}
        return json.loads(reply) if reply.endswith(b"\n") else self._describe_exit()

    def _describe_exit(self) -> Message:
        status = self.process.wait()
        self.log.seek(0)
        cause = signal.strsignal(-status) if status < 0 else f"status {status}"
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        # LLVM gives its reason first, and Python last.
        message = next((line for line in lines if "LLVM ERROR" in line), "".join(lines[-1:]))
        return {"error": f"its process died ({cause}) {message[:300]}".strip(), "died": True}

    def stop(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            self.log.close()


def _open_log() -> IO[bytes]:
    """Open a file for a worker's stderr, in memory if possible, so that compiling needs no disk."""
    with suppress(AttributeError, OSError):
        return open(os.memfd_create("mixr worker"), "w+b")
    return tempfile.TemporaryFile()


def serve(answer: Callable[..., Message], *expected: type[Exception]) -> None:
    """Call `answer` for each request. Exit as soon as the parent does, even in the midst of one.

    An exception of an `expected` type becomes the reply's `error`.
    """
    requests, replies = SimpleQueue[bytes](), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # What a library prints must not be taken for a reply.
    request_stream = open(os.dup(0), "rb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Reading /dev/stdin must not take a request.

    def listen() -> None:
        for line in request_stream:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            reply = answer(**json.loads(requests.get()))
        except expected as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)
