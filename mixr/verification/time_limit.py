"""Stop Python code that runs for too long, from any thread and without a signal handler."""

import contextvars
import ctypes
import threading
from collections.abc import Callable


class OutOfTime(Exception):
    """The work did not end within its time limit."""

    pass


def run_within(seconds: float, work: Callable[[], None]) -> None:
    """Do the work in a thread, which is told to exit at the limit, or if the caller is interrupted."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            errors.append(error)
        except SystemExit:
            errors.append(OutOfTime(f"it was stopped after {seconds:g} s"))

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The system has no memory for its stack.
        raise MemoryError from None
    try:
        thread.join(seconds)
    finally:
        if thread.is_alive() and thread.ident:
            stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
            stop(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    thread.join()
    if errors:
        raise errors[0]
