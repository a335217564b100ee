"""Run a command as a process. However it is stopped, it ends with one line and a status.

Nothing slow is imported here, so that this holds while the rest is still loading.
"""

import gc
import importlib
import io
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial

GRACE_SECONDS = 2
"""A command has this long to clean up after a signal. Leaving sooner loses no file."""
STOPS = {signal.SIGINT: "interrupted", signal.SIGTERM: "terminated"}
if sys.platform != "win32":
    STOPS[signal.SIGHUP] = "hung up"
CLOSED_PIPE = 141


class _Ending:
    """An ending reports why the process stops. Only the first cause is told."""

    def __init__(self, name: str):
        self.name, self.status, self._told = name, 0, threading.Lock()

    def tell(self, message: str, status: int) -> int:
        if self._told.acquire(blocking=False):
            self.status = status
            with suppress(OSError):
                os.write(2, f"{self.name}: {message}\n".encode(errors="backslashreplace"))
        return self.status

    def watch_signals(self) -> None:
        """Stop on a signal, even inside a kernel, where Python would not handle it."""

        def stop(number: int, _: object) -> None:
            if not self.status:
                self.tell(STOPS[signal.Signals(number)], 128 + number)
                raise KeyboardInterrupt

        def watch() -> None:
            while (number := receiver.recv(1)[0]) not in STOPS:
                pass
            time.sleep(GRACE_SECONDS)
            os._exit(self.tell(STOPS[signal.Signals(number)], 128 + number))

        def report_unraisable(error: "sys.UnraisableHookArgs") -> None:
            if not self.status:
                sys.__unraisablehook__(error)

        receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        signal.set_wakeup_fd(self._sender.fileno())
        for number in STOPS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, stop)
        sys.unraisablehook = report_unraisable
        threading.Thread(target=watch, daemon=True).start()


def _fit_address_space() -> None:
    """Limit BLAS threads under `ulimit -v`. Each reserves about 100 MB, or the process exits."""
    with suppress(ImportError):
        import resource

        if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(1, most >> 30)))


def _drop_output() -> None:
    """Discard standard output, or Python would try to flush it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _run(name: str, module: str) -> int:
    ending = _Ending(name)
    try:
        if sys.stderr is None:  # Otherwise `print` would send notes to standard output.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            sys.stderr = open(2, "w")  # noqa: SIM115
        ending.watch_signals()
        if sys.stdout is None:
            return ending.tell("error: standard output is closed", 1)
        if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a name's letters.
            sys.stdout.reconfigure(errors="backslashreplace")
        _fit_address_space()
        # A command mostly builds classes and IR that live until it ends, so collections only cost.
        gc.set_threshold(50_000)
        try:
            status = importlib.import_module(f"mixr.tools.{module}").main()
        finally:
            gc.freeze()
        try:
            sys.stdout.flush()
        except OSError:
            if not status:
                raise
            _drop_output()  # The command has met this error already, and said so.
        return ending.status or status
    except BaseException as error:
        if isinstance(error, BrokenPipeError):
            ending.tell("error: the pipe was closed before all of the output was read", CLOSED_PIPE)
        elif isinstance(error, OSError | ImportError | MemoryError):
            ending.tell(f"error: {' '.join(str(error).split())[-300:] or 'out of memory'}", 1)
        elif not ending.status:  # After a signal, an import may raise anything.
            raise
        if isinstance(error, OSError):
            _drop_output()
        return ending.status


main = partial(_run, "mixr", "cli.main")
translate = partial(_run, "mixr-translate", "cli.translate")
opt, gen, driver, runner = (
    partial(_run, f"mixr-{tool}", f"rocmlir.{tool}") for tool in ("opt", "gen", "driver", "runner")
)
