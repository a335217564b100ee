"""Long-lived worker processes, for work that can abort or hang. Each message is one line of JSON.

They are plain subprocesses: `multiprocessing` would import the user's script again, and cannot
start inside a daemon.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]


class Worker:
    """`python -m module`, where the module calls `serve`."""

    def __init__(self, module: str) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process.
        paths = [str(Path(__file__).parents[1]), *sys.path]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            start_new_session=True,  # Ctrl-C is for the parent, which then stops it.
        )

    def ask(self, request: Message, seconds: float | None = None) -> Message:
        """If it dies, or is killed for taking longer than `seconds`, the reply has an `error`."""
        assert self.process.stdin and self.process.stdout
        late = threading.Event()
        watch = threading.Timer(seconds or 0, lambda: (late.set(), self.process.kill()))
        watch.daemon = True
        try:
            if seconds:
                watch.start()
            with suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
            reply = self.process.stdout.readline()
        finally:
            watch.cancel()
        if late.is_set():
            return {"error": f"it did not end within {seconds:g} s"}
        if reply.endswith(b"\n"):
            return json.loads(reply)
        status, _ = self.process.wait(), self.log.seek(0)
        return {"error": f"its process died (status {status}) {self.log.read().decode()}".strip()}

    def stop(self) -> None:
        self.process.kill()
        with suppress(BrokenPipeError), self.process:
            self.log.close()


def serve(answer: Callable[..., Message], *expected: type[Exception]) -> None:
    """Answer requests until the parent goes. An `expected` fault is the reply's `error`."""
    for line in sys.stdin:
        try:
            reply = answer(**json.loads(line))
        except expected as fault:
            reply = {"error": str(fault)}
        print(json.dumps(reply), flush=True)
