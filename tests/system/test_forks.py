"""A child works, whatever another thread of its parent was doing at the fork."""

import os
import subprocess
import sys
import textwrap

import onnx
import pytest
from nets import Net

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import os, signal, sys, threading, time, warnings
import numpy as np
import mixr

warnings.simplefilter("ignore")
program, inside = mixr.compile("model.onnx", "cpu"), threading.Event()

def is_right(length):
    x = np.arange(length, dtype=np.float32)
    return bool((program(x)[0] == -x).all())

def linger():
    '''Stay where the other thread is, long enough for the fork to come.'''
    if threading.current_thread() is not threading.main_thread() and not inside.is_set():
        inside.set()
        time.sleep(0.5)

def linger_in(holder, name):
    original = getattr(holder, name)
    setattr(holder, name, lambda *given, **named: linger() or original(*given, **named))

def fork(length):
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(0 if is_right(length) and is_right(length + 1) else 1)
    return os.waitpid(child, 0)[1]
"""
FORK_ONCE = """
results = []
(other := threading.Thread(target=lambda: results.append(is_right(5)))).start()
assert inside.wait(60)
status = fork(5)
other.join()
print(status, results)
"""
PLACES = {
    "compiling a new shape": """
        from mixr.compiler.sources import Source
        linger_in(Source, "compile_graph")
    """,
    "waiting for LLVM": """
        linger_in(mixr.support.workers.Worker, "request")
    """,
    "loading the code": """
        from mixr.runtime.cpu.linker import Linker
        linger_in(Linker, "link")
    """,
    "in a call of llvmlite": """
        import llvmlite.binding
        llvmlite.binding.ffi.register_lock_callback(linger, lambda: None)
    """,
    "importing a module": """
        sys.addaudithook(
            lambda event, given: event == "import" and given[0].endswith("cpu.pool") and linger()
        )
    """,
}


@pytest.fixture
def run_script(tmp_path):
    net = Net()
    onnx.save(net.model(net.Neg(net.input("x", ["length"]))), tmp_path / "model.onnx")

    def run(*parts):
        script = "".join(map(textwrap.dedent, [PRELUDE, *parts]))
        options = {"cwd": tmp_path, "env": os.environ | {"MIXR_CACHE": ""}, "timeout": 200}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.mark.parametrize("place", PLACES)
def test_a_fork_while_another_thread_is(place, run_script):
    assert run_script(PLACES[place], FORK_ONCE) == "0 [True]\n"


def test_forks_at_any_moment(run_script, request):
    count = 60 if request.config.getoption("--full") else 4
    body = f"""
        results, done = [], False
        def compile_new_shapes():
            while not done:
                results.append(is_right(100 + len(results)))
        (other := threading.Thread(target=compile_new_shapes)).start()
        statuses = {{time.sleep(0.013 * (n % 7)) or fork(n + 1) for n in range({count})}}
        done = True
        other.join()
        print(statuses, set(results))
    """
    assert run_script(body) == "{0} {True}\n"
