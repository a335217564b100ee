"""The thread pool, packed weights, and the memory of results."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nets import Net, assert_near, normal_inputs, peer

import mixr
from mixr.targets.threads import read_cpu_quota

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def model():
    net = Net()
    x = net.input("x", (300, 96))
    for _ in range(3):
        x = net.LayerNormalization(net.MatMul(x, net.weight(96, 96)), net.weight(96))
    return net.model(x)


@pytest.fixture(scope="module")
def program(model):
    return mixr.compile(model, "cpu")


@pytest.fixture(scope="module")
def x(model):
    return normal_inputs(model)["x"]


def script(program, tmp_path, body, before="", **environment):
    """What it prints, in a process where `run()` calls the program and `new()` lists its threads."""
    program.save(tmp_path / "p.mixr")
    head = f"""
        import os, time, numpy as np, mixr
        {before}
        old = set(os.listdir("/proc/self/task"))
        new = lambda: set(os.listdir("/proc/self/task")) - old
        program = mixr.load({str(tmp_path / "p.mixr")!r})
        run = lambda: program(np.ones((300, 96), "f4"))[0]
        first = run()
    """
    code = textwrap.dedent(head) + textwrap.dedent(body)
    given = os.environ | {"MIXR_THREADS": ""} | environment
    return subprocess.check_output([sys.executable, "-c", code], env=given, text=True, timeout=60)


def test_any_number_of_threads_gives_the_same_bits(program, model, x, monkeypatch):
    results = []
    for threads in 1, 2, 3, 7:
        monkeypatch.setenv("MIXR_THREADS", str(threads))
        results += [program(x)[0] for _ in range(50)]
    assert_near(results[:1], peer(model, {"x": x}), 1e-5)
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize("given", ["0", "many", "-2", "100000"])
def test_a_bad_thread_count_is_refused(given, program, x, monkeypatch):
    monkeypatch.setenv("MIXR_THREADS", given)
    with pytest.raises(mixr.Error, match=f"MIXR_THREADS .* '{given}'"):
        program(x)


@on_linux
def test_workers_are_native_and_sleep_when_idle(program, tmp_path):
    body = """
        import threading
        for _ in range(200):
            run()
        states = lambda: {open(f"/proc/self/task/{t}/stat").read().split()[2] for t in new()}
        while states() != {"S"}:
            time.sleep(0.01)
        print(len(new()), threading.active_count(), (run() == first).all())
    """
    assert script(program, tmp_path, body, MIXR_THREADS="4") == "3 1 True\n"


@on_linux
def test_one_allowed_core_starts_no_worker(program, tmp_path):
    before = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert script(program, tmp_path, "print(len(new()))", before) == "0\n"


@on_linux
def test_a_fork_gets_a_pool_of_its_own(program, tmp_path):
    body = """
        import threading, warnings
        warnings.simplefilter("ignore")
        def keep_running():
            while not done:
                run()
        done, busy = False, threading.Thread(target=keep_running)
        busy.start()
        for _ in range(5):
            if not os.fork():
                right = (run() == first).all() and len(os.listdir("/proc/self/task")) == 3
                os._exit(0 if right else 1)
            print(os.wait()[1], end=" ", flush=True)
        done = True
        busy.join()
        print((run() == first).all())
    """
    assert script(program, tmp_path, body, MIXR_THREADS="3") == "0 0 0 0 0 True\n"


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "800000 100000", "a/b/cpu.max": "5000 100000"}, 1),
        ("4:cpu,cpuacct:/pod", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
        ("5:memory:/\n0::/gone", {}, None),
    ],
)
def test_a_cgroup_quota_limits_the_cores(membership, files, cores, tmp_path):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == cores


def test_several_python_threads_run_one_program(program, x):
    inputs = [x * (i + 1) for i in range(4)]
    expected = [program(each)[0] for each in inputs]

    def all_right(i):
        return all(np.array_equal(program(inputs[i])[0], expected[i]) for _ in range(200))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(all_right, range(4)))


def test_no_python_runs_between_kernels(program, x):
    net = Net()
    short = mixr.compile(net.model(net.Relu(net.input("x", x.shape))), "cpu")

    def python_calls(each):
        each(x), each(x)
        events = []
        sys.setprofile(lambda frame, event, _: events.append(event))
        each(x)
        sys.setprofile(None)
        return events.count("call")

    assert len(program.kernels) == 6 and python_calls(program) == python_calls(short)


def test_weights_are_packed_by_the_compile_and_by_a_load(model, x, tmp_path):
    program = mixr.compile(model, "cpu")
    program.save(tmp_path / "p.mixr")
    loaded = mixr.load(tmp_path / "p.mixr")
    assert len(program._plan.init_launches) == 3
    assert "_device" in vars(program) and "_device" in vars(loaded)
    assert np.array_equal(loaded(x)[0], program(x)[0])


def address(array):
    return array.ctypes.data


def test_the_memory_of_a_dropped_result_serves_again(program, x):
    seen = set()
    for _ in range(20):
        (result,) = program(x)
        seen.add(address(result))
        assert result.flags.writeable and result.flags.c_contiguous
    assert len(seen) <= 2


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: y,
        lambda y: y[3:, 5].T,
        lambda y: y.base,
        lambda y: y.view("i4").reshape(-1),
        memoryview,
        np.from_dlpack,
    ],
)
def test_a_result_that_is_held_in_any_way_is_never_overwritten(hold, program, x):
    held = hold(program(x)[0])
    copy = np.array(held)
    for i in range(5):
        program(x * -i)
    assert np.array_equal(held, copy)


def test_a_result_can_be_the_next_input(program, x):
    y = z = x
    for _ in range(5):
        (y,), z = program(y), program(z)[0].copy()
    assert np.array_equal(y, z)
