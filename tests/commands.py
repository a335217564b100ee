"""Run mixr's commands in this process, which is far quicker than starting each."""

import importlib
import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from mixr.tools.process import STOPS

MODULES = {"mixr": "cli.main", "mixr-translate": "cli.translate"}


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def run(line, text=""):
    """Run one command line, with `text` on its standard input."""
    name, *arguments = shlex.split(line)
    module = MODULES.get(name, f"rocmlir.{name.removeprefix('mixr-')}")
    tool = importlib.import_module(f"mixr.tools.{module}")
    stdin = io.TextIOWrapper(io.BytesIO(text.encode()))
    out, err = (
        io.TextIOWrapper(io.BytesIO(), errors="backslashreplace", write_through=True),
        io.StringIO(),
    )
    with mock.patch("sys.stdin", stdin), redirect_stdout(out), redirect_stderr(err):
        status = tool.main(arguments)
    return Outcome(status, out.buffer.getvalue().decode(), err.getvalue())


def pipe(line, text=""):
    """Return the output of commands joined by `|`. Each must succeed."""
    for stage in line.split("|"):
        outcome = run(stage, text)
        assert outcome.status == 0, f"{stage}\n{outcome.err}{outcome.out[:2000]}"
        text = outcome.out
    return text


def refusal(line, text=""):
    """Return the one message with which a command refuses its input."""
    outcome = run(line, text)
    assert outcome.status == 1, outcome
    assert outcome.err.count("\n") == 1 and "error: " in outcome.err, outcome.err
    assert "bug in mixr" not in outcome.err, outcome.err
    return outcome.err


@contextmanager
def start_process(line, **environment):
    """Start a command as a process of its own, to which a test can send signals."""
    name, *arguments = shlex.split(line)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        [shutil.which(name, path=path), *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        # A test run in the background inherits signals that are ignored.
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in STOPS],
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("it never happened")


def runner(device):
    return "mixr-runner --simulate" if device.simulate else "mixr-runner"


def printed(output):
    """Return each buffer that the runner printed."""
    return [np.array(row.split(","), float) for row in re.findall(r"data = \n\[(.*)\]", output)]
